"""The kernels of sparse attention and of residual streams, against their torch twins."""

import pytest
import torch

from nibble.kernels.attention.sparse import launcher, top_k
from nibble.kernels.dispatch import registry
from nibble.kernels.dispatch.operations import Operations
from nibble.kernels.dispatch.probes.case import StepLimits
from nibble.kernels.dispatch.probes.operation import BoundProbe, Step
from nibble.kernels.sparse_specs import PagedCache, Selection, TokenRows
from tests.kernels.attention.sparse_cases import probes
from tests.support import DEVICE

NAMES = list(probes("meta", torch.float16, real=False))
WITH_FP8 = ["window", "overlapping", "latent", "blocks", "picked entries"]
STEPS = [
    Step((1, 1), (128, 3), padding=1),
    Step((3, 1, 3), (3, 41, 97), padding=1),
    Step((1,) * 4, (63, 64, 1, 2), padding=2, run_len=2),
]


def operations(dtype):
    return Operations(DEVICE, dtype, registry.OPERATIONS)


def check_tiny(name, steps, fp8=None):
    probe = probes(DEVICE, torch.float16, False, fp8, positions=200)[name]
    for step in steps:
        case = BoundProbe(probe, operations(torch.float16)).case(step, page_size=16)
        assert case.error() < (0.02 if fp8 else 0.003), case.description


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_decode_mixed_and_verify_steps_match_the_twin(name):
    check_tiny(name, STEPS)


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_FP8)
def test_an_fp8_cache_matches_the_twin(name):
    check_tiny(name, STEPS[:1], torch.float8_e4m3fn)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "fp8"),
    [(name, None) for name in NAMES] + [(name, torch.float8_e4m3fn) for name in WITH_FP8],
)
def test_real_sizes_pass_the_self_check(name, fp8):
    probe = probes(DEVICE, torch.bfloat16, True, fp8)[name]
    for case in BoundProbe(probe, operations(torch.bfloat16)).cases(StepLimits(2048, 16, 50_000)):
        assert case.error() <= probe.kernel.tolerance, case.description


@pytest.mark.slow
@pytest.mark.parametrize("name", ["latent", "grouped", "picked entries"])
@pytest.mark.parametrize("sms", [1, 64], ids=["one split", "several"])
def test_a_query_that_is_nan_spoils_its_own_token_and_no_other(name, sms, monkeypatch):
    attend, ops = launcher._attend, operations(torch.float16)

    def spoiling(q, *arguments):
        q[1] = torch.nan
        return attend(q, *arguments)

    monkeypatch.setattr(launcher, "_attend", spoiling)
    monkeypatch.setattr(launcher, "num_sms", lambda device: sms)
    probe = probes(DEVICE, torch.float16, False, None, positions=200)[name]
    out = probe.prepare(ops, Step((3,), (97,)), 16).launch(ops)
    assert out.isnan().any(1).tolist() == [False, True, False]


def picked(scores, count):
    """What the kernels pick from rows of scores, which one key of one channel gives each."""
    rows, length = scores.shape
    keys = torch.stack([scores, -scores], 2).view(-1, 1, 1, 16, 2).to(DEVICE)
    table = torch.arange(len(keys), dtype=torch.int32, device=DEVICE).view(rows, -1)
    ids = torch.arange(rows, dtype=torch.int32, device=DEVICE)
    tokens, cache = TokenRows(ids, torch.full_like(ids, length), True), PagedCache(keys, table)
    q = torch.eye(2, device=DEVICE).repeat(rows, 1, 1)
    weights = torch.tensor([[1.0, -1.0]] * rows, device=DEVICE)
    picks = operations(torch.float32).pick(q, weights, cache, cache, tokens, Selection(count))
    return (picks.slots[:, 0] % length).tolist()


def test_the_top_k_is_exact_and_takes_the_earlier_of_equal_scores(monkeypatch):
    monkeypatch.setattr(top_k, "block_size", lambda count: 32)
    monkeypatch.setattr(top_k, "MAX_ROWS", 4)  # The rows then take two launches.
    ramp = torch.arange(112.0)
    scores = torch.stack(
        [
            torch.randn(112),
            torch.zeros(112),
            ramp,
            -ramp * 1e30,
            torch.randn(112).round(),
            (ramp % 32 < 4) * ramp,  # The best share a few columns, so their bound is poor.
        ]
    )
    best = scores.argsort(dim=1, descending=True, stable=True)[:, :7]
    assert picked(scores, 7) == best.sort().values.tolist()
