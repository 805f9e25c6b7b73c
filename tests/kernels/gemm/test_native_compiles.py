"""What the compiler makes of the W4A4 kernels, at real sizes, for absent GPUs."""

import re
from dataclasses import replace

import pytest
import torch

from nibble.configs.gpus import architecture
from nibble.kernels.gemm.native import layers
from nibble.kernels.specs import Activation, FeedForward
from tests.kernels.offline import compile_launches
from tests.kernels.weights import random_weight
from tests.support import WORKSPACE

pytestmark = pytest.mark.slow

TENSOR_MEMORY = r"tcgen05\.mma\S+mxf4\S+block_scale"
IN_REGISTERS = r"mma\.sync\S+mxf4\S+block_scale\S+e2m1\.e2m1"
INSTRUCTIONS = {
    **dict.fromkeys(["sm_100", "sm_103", "sm_110"], TENSOR_MEMORY),
    **dict.fromkeys(["sm_120", "sm_121"], IN_REGISTERS),
    "gfx950": r"v_mfma_scale_f32_\w+_f8f6f4",
}


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def w4a4(kind, *shape):
    return replace(random_weight(kind, *shape, device="meta"), activation_bits=4)


def experts(kind, num_tokens, top_k, hidden, width, gated):
    gate, up = (w4a4(kind, 128, width, hidden) for _ in range(2))
    activation = Activation("silu" if gated else "relu2")
    spec = FeedForward(gate if gated else None, up, w4a4(kind, 128, hidden, width), activation)
    routes = (empty(num_tokens, top_k, dtype=dtype) for dtype in (torch.int32, torch.float32))
    layers.Experts(spec, range(128), 128, torch.bfloat16, WORKSPACE)(
        empty(num_tokens, hidden), *routes
    )


def launches(kind):
    """The largest tiles, three quantizing their outputs, and small ones with a ragged, split K."""
    experts(kind, 8192, 8, 4096, 768, gated=True)
    experts(kind, 8192, 8, 2048, 768, gated=True)
    experts(kind, 8192, 6, 2688, 1856, gated=False)
    experts(kind, 1, 6, 2688, 1856, gated=False)
    linear = layers.Linear([w4a4(kind, 2880, 2880)], [empty(2880)], torch.bfloat16, WORKSPACE)
    for num_tokens in (8, 16, 64):
        linear(empty(num_tokens, 2880))


@pytest.mark.parametrize(
    ("gpu", "kind"),
    [(gpu, str(kind)) for gpu in INSTRUCTIONS for kind in architecture(gpu).block_scaled],
)
def test_the_mma_is_the_block_scaled_instruction_and_fits(gpu, kind):
    kernels = compile_launches(launches, gpu, kind)
    assert all(kernel.fits for kernel in kernels), kernels
    gemms = [kernel for kernel in kernels if kernel.name.startswith("block_scaled_gemm")]
    assert len(gemms) == 11
    for kernel in gemms:
        assert re.search(INSTRUCTIONS[gpu], kernel.asm.get("ptx") or kernel.sass), kernel
        allowed = 24 if kind == "mxfp4" else 8 if gpu == "sm_121" else 0
        assert kernel.spilled_bytes <= allowed, kernel
        if gpu.startswith("sm_"):  # both operands and their scales are pipelined
            loops = re.findall(r"scf\.for(?:(?!scf\.for).)*?scf\.yield", kernel.asm["ttgir"], re.S)
            (loop,) = (loop for loop in loops if "mma_scaled" in loop or "dot_scaled" in loop)
            assert loop.count("copy_global_to_local") == 4, kernel
            if INSTRUCTIONS[gpu] == TENSOR_MEMORY and kernel in gemms[:4]:
                # With no scale in registers, an MMA has no barrier of its own to be waited on.
                assert loop.count("async_tma_copy") == 3, kernel
                assert not re.search("local_load|init_barrier", loop), kernel
