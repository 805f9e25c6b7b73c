"""What the compilers make of the W8A8 kernels, at real sizes, for absent GPUs."""

import re

import pytest
import torch

from nibble.configs.gpus import architecture
from nibble.kernels.gemm.fp8 import activations, layers
from tests.kernels.gemm.fp8_cases import feed_forward, random_routes, tokens
from tests.kernels.offline import TARGETS, compile_launches
from tests.support import WORKSPACE

pytestmark = pytest.mark.slow

IN_REGISTERS = r"mma\.sync\S+e4m3\.e4m3"
INSTRUCTIONS = {
    "sm_89": IN_REGISTERS,
    "sm_90": r"wgmma\.mma_async\S+e4m3\.e4m3",
    **dict.fromkeys(["sm_100", "sm_110"], r"tcgen05\.mma\S+f8f6f4"),
    **dict.fromkeys(["sm_120", "sm_121"], IN_REGISTERS),
    "gfx942": r"v_mfma_f32_\w+_fp8_fp8",
    "gfx950": r"v_mfma\w+(f8f6f4|fp8_fp8)",
}


def experts(fnuz, disabled, kind="block", **options):
    activations.uses_fnuz = lambda device: fnuz  # This runs in a process of its own.
    spec = feed_forward(kind, 128, hidden=2048, width=768, device="meta", **options)
    layer = layers.Experts(spec, range(128), 128, torch.bfloat16, WORKSPACE, frozenset(disabled))
    layer(tokens(8192, 2048, torch.bfloat16, "meta"), *random_routes(8192, 128, 8, "meta"))


@pytest.mark.parametrize("gpu", ["sm_89", *(gpu for gpu in TARGETS if architecture(gpu).fp8)])
def test_the_triton_kernel_uses_the_fp8_instruction_and_fits(gpu):
    kernels = compile_launches(experts, gpu, gpu == "gfx942", ["sm90_fp8_gemm"])
    assert all(kernel.fits and not kernel.spilled_bytes for kernel in kernels), kernels
    gemms = [kernel for kernel in kernels if kernel.name == "fp8_grouped_gemm"]
    assert len(gemms) == 2 and sum(kernel.name == "quantize_fp8" for kernel in kernels) == 1
    for kernel in gemms:
        assert re.search(INSTRUCTIONS[gpu], kernel.asm.get("ptx") or kernel.sass), kernel


def test_hoppers_kernel_runs_up_and_down_in_one_launch_with_asynchronous_fp8_wgmma():
    kernels = compile_launches(experts, "sm_90", False, [])
    (kernel,) = (kernel for kernel in kernels if "gemm" in kernel.name)
    assert kernel.name == "sm90_fp8_gemm" and kernel.fits and not kernel.spilled_bytes, kernel
    # A wait after every MMA would mean that ptxas has serialized them.
    assert len(re.findall(r"QGMMA\S+E4M3", kernel.sass)) == 4 * kernel.sass.count(
        "WARPGROUP.DEPBAR"
    )
