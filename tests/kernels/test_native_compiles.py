"""What the compiler makes of the W4A4 kernels, at real sizes, for absent GPUs."""

import functools
import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import triton

from nibble.configs.gpus import architecture
from nibble.kernels.native import layers
from nibble.kernels.specs import FeedForward
from tests.kernels.offline import compile_launches
from tests.kernels.weights import random_weight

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


def launches(kind):
    """The tallest tile, rounding its outputs; and the shortest, with a ragged K that is split."""
    spec = FeedForward(*(w4a4(kind, 128, *s) for s in [(768, 2048), (768, 2048), (2048, 768)]))
    routes = empty(2048, 8, dtype=torch.int32), empty(2048, 8, dtype=torch.float32)
    layers.Experts(spec, range(128), 128, torch.bfloat16)(empty(2048, 2048), *routes)
    layers.Linear([w4a4(kind, 2880, 2880)], [empty(2880)], torch.bfloat16)(empty(1, 2880))


def numbers(version):
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


@pytest.fixture(scope="module")
def other_triton(tmp_path_factory):
    """Installs a version in a folder of its own, for a card whose image has a newer one."""

    @functools.cache
    def install(version):
        pytest.importorskip("uv", reason=f"uv is needed to install Triton {version}")
        folder = tmp_path_factory.mktemp("triton")
        command = [sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable]
        command += ["--no-cache", "--no-deps", "--target", folder, f"triton=={version}"]
        subprocess.run(command, check=True)
        return str(folder)

    return install


@pytest.mark.parametrize(
    ("gpu", "kind"),
    [(gpu, str(kind)) for gpu in INSTRUCTIONS for kind in architecture(gpu).block_scaled],
)
def test_the_product_is_the_block_scaled_instruction_and_fits(gpu, kind, other_triton, monkeypatch):
    since = architecture(gpu).since_triton
    if numbers(triton.__version__) < numbers(since):
        monkeypatch.setenv("PYTHONPATH", other_triton(since), prepend=os.pathsep)
    kernels = compile_launches(launches, gpu, kind)
    assert all(kernel.fits for kernel in kernels), kernels
    products = [kernel for kernel in kernels if kernel.name == "scaled_product"]
    assert len(products) == 3
    for kernel in products:
        assert re.search(INSTRUCTIONS[gpu], kernel.asm.get("ptx") or kernel.sass), kernel
        assert kernel.spilled_bytes < 256, kernel
        if gpu.startswith("sm_"):  # both operands and their scales are loaded turns ahead
            loop = re.search(r"scf\.for.*?scf\.yield", kernel.asm["ttgir"], re.DOTALL)[0]
            assert loop.count("async_copy_global_to_local") == 4, kernel
