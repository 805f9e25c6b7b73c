"""The portable kernels compile for every card, with the tiles that they would use, and fit."""

from unittest import mock

import pytest
import torch

from nibble.configs import tiles
from nibble.kernels.elementwise import norm
from nibble.kernels.gemm.dequant import dense_gemv, heuristics
from nibble.kernels.lm_head import bounds, gemv, screen
from nibble.kernels.moe import router
from nibble.kernels.sampling.state import SamplerInputs
from nibble.kernels.specs import Router
from tests.kernels.model_layers import MODELS, Dense, empty
from tests.kernels.offline import MMA, TARGETS, compile_launches
from tests.kernels.sampling import test_sampling
from tests.support import WORKSPACE

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("target", TARGETS)]

# The other ways of unpacking, with the tokens that take the most shared memory or the most care.
OTHER_FORMATS = {
    Dense("int8-asymmetric", 5120, 2048, torch.float16): 1,
    Dense("int4-act-order", 5120, 2048, torch.float16): 64,
    Dense("fp8-block", 5120, 2048): 4096,
}


def launches(target):
    """Neighbouring cards take turns at decoding one stream and a batch, to keep this quick."""
    shipped = tiles.TunedTiles(target)
    with mock.patch.object(heuristics, "tuned_tiles", lambda device: shipped):
        for turn, (experts, dense) in enumerate(MODELS.values(), TARGETS.index(target)):
            launch = experts.build()
            launch(1 if turn % 2 else 32)
            launch(8192)
            dense.build()(16)
        for dense, tokens in OTHER_FORMATS.items():
            dense.build()(tokens)


def test_the_gemms_of_four_families_use_the_cards_own_mma_and_spill_nothing(target):
    kernels = compile_launches(launches, target, target)
    gemms = [kernel for kernel in kernels if kernel.name.endswith(("_gemm", "_gemv"))]
    assert len(gemms) == 23 or target == "sm_90"  # Hopper fuses some.
    assert [kernel for kernel in kernels if not kernel.fits] == []
    assert [kernel for kernel in kernels[: -len(OTHER_FORMATS)] if kernel.spilled_bytes] == []
    assert [k for k in gemms if not k.has(MMA[target]) and k.name != "sm90_gemv"] == []
    converts = [kernel for kernel in gemms if kernel.has("v_cvt_scalef32_pk_bf16_fp4")]
    assert len(converts) == (4 if target == "gfx950" else 0)  # gpt-oss's experts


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
