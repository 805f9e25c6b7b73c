"""`dequant` compiles for every card, with the tiles that it would use there, and fits."""

from unittest import mock

import pytest
import torch
import triton

from nibble.configs import tiles
from nibble.kernels.dequant import choice, layers
from nibble.kernels.specs import FeedForward
from tests.kernels.offline import compile_launches
from tests.kernels.weights import random_weight

TARGETS = ["sm_80", "sm_90", "sm_100", "sm_110", "sm_120", "sm_121", "gfx942", "gfx950"]
# Each way of decoding, in the type that its checkpoints usually have.
DENSE = {
    "mxfp4": torch.bfloat16,
    "int4": torch.float16,
    "int8-asymmetric": torch.float16,
    "fp8-block": torch.bfloat16,
}


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def experts(kind, token_counts):
    """A layer of Qwen3-30B-A3B."""
    shapes = (768, 2048), (768, 2048), (2048, 768)
    weights = (random_weight(kind, 128, *shape, device="meta") for shape in shapes)
    layer = layers.Experts(FeedForward(*weights), range(128), 128, torch.bfloat16)
    for n in token_counts:
        layer(empty(n, 2048), empty(n, 8, dtype=torch.int32), empty(n, 8, dtype=torch.float32))


def dense(kind, dtype, token_counts):
    weight = random_weight(kind, 5120, 2048, dtype=dtype, device="meta")
    layer = layers.Linear([weight], [None], dtype)
    for n in token_counts:
        layer(empty(n, 2048, dtype=dtype))


def launches(target):
    shipped = tiles.read(tiles.SHIPPED / f"{target}.json")
    with mock.patch.object(choice, "_table", lambda device: shipped):
        experts("nvfp4", [1, 64, 4096])
        experts("plain", [4096])  # the most shared memory
        dense("nvfp4", torch.bfloat16, [32, 64])
        dense("int4-act-order", torch.float16, [64])
        for kind, dtype in DENSE.items():
            dense(kind, dtype, [1, 4096])


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_dequant_compiles_to_tensor_core_code_that_fits_shared_memory(target):
    if target == "sm_110" and triton.__version__.startswith("3.6"):
        pytest.skip("the assembler of Triton 3.6 does not know sm_110")
    kernels = compile_launches(launches, target, target)
    products = [kernel for kernel in kernels if kernel.name.startswith("by_")]
    assert len(products) == 19
    assert [kernel for kernel in kernels if not kernel.fits] == []
    instruction = "v_mfma" if target.startswith("gfx") else "MMA"
    assert [kernel for kernel in products if instruction not in kernel.sass] == []
