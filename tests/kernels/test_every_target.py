"""The portable kernels compile for every card, with the tiles that they would use, and fit."""

import re
from unittest import mock

import pytest
import torch

from nibble.configs import tiles
from nibble.kernels.elementwise import norm
from nibble.kernels.gemm.dequant import dense_gemv, heuristics, layers
from nibble.kernels.lm_head import bounds, gemv, screen
from nibble.kernels.moe import router
from nibble.kernels.sampling.state import SamplerInputs
from nibble.kernels.specs import FeedForward, Router
from tests.kernels.offline import TARGETS, compile_launches
from tests.kernels.sampling import test_sampling
from tests.kernels.weights import random_weight
from tests.support import WORKSPACE

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("target", TARGETS)]

TENSOR_CORES = r"mma\.sync|wgmma\.mma|tcgen05\.mma|HGMMA|v_mfma"
# Each way of unpacking, in the type that its checkpoints usually have.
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
    layer = layers.Experts(FeedForward(*weights), range(128), 128, torch.bfloat16, WORKSPACE)
    for n in token_counts:
        layer(empty(n, 2048), empty(n, 8, dtype=torch.int32), empty(n, 8, dtype=torch.float32))


def dense(kind, dtype, token_counts):
    weight = random_weight(kind, 5120, 2048, dtype=dtype, device="meta")
    layer = layers.Linear([weight], [None], dtype, WORKSPACE)
    for n in token_counts:
        layer(empty(n, 2048, dtype=dtype))


def launches(target):
    shipped = tiles.TunedTiles(target)
    with mock.patch.object(heuristics, "tuned_tiles", lambda device: shipped):
        experts("nvfp4", [1, 64, 4096])
        experts("plain", [4096])  # the most shared memory
        dense("nvfp4", torch.bfloat16, [32, 64])
        dense("int4-act-order", torch.float16, [64])
        for kind, dtype in DENSE.items():
            dense(kind, dtype, [1, 4096])


def test_dequant_compiles_to_tensor_core_code_that_fits_shared_memory(target):
    kernels = compile_launches(launches, target, target)
    gemms = [kernel for kernel in kernels if kernel.name.endswith(("_gemm", "_gemv"))]
    assert len(gemms) == (17 if target == "sm_90" else 19)  # two are fused on Hopper
    assert [kernel for kernel in kernels if not kernel.fits] == []
    for kernel in gemms:
        assert re.search(TENSOR_CORES, kernel.asm.get("ptx") or kernel.sass), kernel


def small_launches():
    choice_bias = empty(256, dtype=torch.float32)
    grouped = Router(empty(256, 2048), 8, "sigmoid", True, None, choice_bias, 8, 4)
    for n in (1, 300):
        norm.rms_norm(empty(n, 2048), empty(2048), 1e-6, empty(n, 2048))
        router.route(empty(n, 2048), grouped, WORKSPACE)
    dense_gemv.launch(empty(1, 2048), empty(64, 2048), None)
    test_sampling.launches()


def test_norm_routing_and_sampling_compile_and_fit_shared_memory(target):
    kernels = compile_launches(small_launches, target)
    assert len({kernel.name for kernel in kernels}) == 7
    assert [kernel for kernel in kernels if not kernel.fits] == []


def lm_head_launches():
    n, k = 201_088, 2880  # gpt-oss's
    per_row, weight = empty(n, dtype=torch.float32), empty(n, k)
    copy = bounds.Int8Copy(empty(n, k, dtype=torch.int8), per_row, per_row)
    for count in (1, gemv.MAX_SEQS):
        rows, token_state = empty(count, dtype=torch.int32), empty(count, n, dtype=torch.int32)
        sampler = SamplerInputs(rows, rows, None, empty(count, dtype=torch.float64), token_state)
        screen.screened_logits(empty(count, k), weight, copy, 0, sampler, WORKSPACE)
    gemv.multiply(empty(1, k), weight)


def test_the_lm_head_compiles_without_spills_and_screening_shares_the_full_heads_kernel(target):
    kernels = compile_launches(lm_head_launches, target)
    assert len({kernel.name for kernel in kernels}) == 5
    assert [kernel for kernel in kernels if kernel.spilled_bytes or not kernel.fits] == []
    alone, batched, full = (kernel.asm for kernel in kernels if kernel.name == "_lm_head_gemv")
    assert alone == batched == full
