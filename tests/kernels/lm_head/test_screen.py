"""A screened LM head gives the sampler the very tokens that the full head gives it."""

from functools import partial

import pytest
import torch

from nibble.engine.ipc.protocol import Sampling
from nibble.engine.worker.runner.sampler import Sampler
from nibble.kernels.dispatch.backend import Backend
from nibble.kernels.elementwise import gates
from nibble.kernels.lm_head import bounds, gemv, screen, survivors
from tests.support import DEVICE, HALF_DTYPES, ON_GPU, WORKSPACE, distance

VOCAB, HIDDEN = (50_021, 2880) if ON_GPU else (2101, 48)  # Neither is a whole number of tiles.
POSITIONS = 100 if ON_GPU else 1
FEW_SURVIVORS = [
    {},
    {"temperature": 1.0},
    {"temperature": 0.8, "top_k": 5, "top_p": 0.9},
    {"temperature": 0.8, "min_p": 0.2, "top_p": 0.9},
    {"repetition_penalty": 3.0, "frequency_penalty": 1.0, "logit_bias": {7: 9.0, 2100: 8.0}},
    {"temperature": 30.0, "presence_penalty": -2.0},
    {"temperature": 0.7, "top_k": 9, "allowed_token_ids": [3, 900, 2050]},
    {"temperature": 1e-4},
]

pytestmark = pytest.mark.parametrize("dtype", HALF_DTYPES)


@pytest.fixture(autouse=True)
def large_tiles(monkeypatch):
    """The interpreter's time goes with the number of programs."""
    if not ON_GPU:
        for module in (bounds, gemv):
            monkeypatch.setattr(module, "_TILE", {"BLOCK_N": 512, "BLOCK_K": 32})


def random(*shape, dtype, std=1.0, unit=2**-4):
    """The interpreter's order of summation depends on a row's place, so there sums are exact."""
    values = std * torch.randn(shape, device=DEVICE)
    return (values if ON_GPU else (values / unit).round() * unit).to(dtype)


def random_head(dtype, size=3.0):
    return random(VOCAB, HIDDEN, dtype=dtype, std=size * HIDDEN**-0.5, unit=2**-12)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def admitted(settings, dtype):
    sampler = Sampler(len(settings), VOCAB, Backend(DEVICE, dtype))
    prompt = list(range(0, VOCAB, 2))
    sampler.admit([(i, Sampling(999, i, **s), prompt, [5, 5]) for i, s in enumerate(settings)])
    return sampler


def compare(weight, settings, make_x, masks=None, cuts=(), rows=None):
    """Assert that screening shards cut at `cuts` changes no token. Return the last tokens."""
    shards = list(zip([0, *cuts], weight.tensor_split(list(cuts)), strict=True))
    copies = [bounds.quantize(shard) for _, shard in shards]
    screened, full = (admitted(settings, weight.dtype) for _ in range(2))
    rows = ints(rows or range(len(settings)))
    for position in range(POSITIONS):
        x, inputs = make_x(), (rows, torch.full_like(rows, 100 + position), masks)
        parts = [
            screen.screened_logits(x, shard, copy, first, screened.inputs(*inputs), WORKSPACE)
            for (first, shard), copy in zip(shards, copies, strict=True)
        ]
        tokens = screened.sample(torch.cat(parts, 1), *inputs).tolist()
        assert tokens == full.sample(gemv.multiply(x, weight), *inputs).tolist()
    return tokens


@pytest.mark.parametrize("count", [1, gemv.MAX_SEQS])
def test_the_gemv_is_right_and_gives_listed_rows_the_same_bits(dtype, count):
    x, weight = random(count, HIDDEN, dtype=dtype), random_head(dtype)
    full, out = gemv.multiply(x, weight), x.new_zeros(count, VOCAB)
    assert distance(full, x.double() @ weight.double().T) < 0.003
    listed, others = torch.randperm(VOCAB).split([VOCAB - 30, 30])
    gemv.multiply_listed(x, weight, ints([len(listed), *listed.tolist(), *others.tolist()]), out)
    assert out[:, listed].equal(full[:, listed]) and not out[:, others].any()


def test_the_bounds_hold_even_for_the_worst_hidden_states(dtype):
    weight = random_head(dtype)
    weight[8] = 0
    weight[9, 0] = 50  # An outlier rounds the rest of its row away.
    weight[10] = torch.arange(HIDDEN) % 2 * 127 / 64  # The copy is exact; only x is rounded.
    copy = bounds.quantize(weight)
    errors = weight.float() - copy.codes * copy.scale[:, None]
    x = random(gemv.MAX_SEQS, HIDDEN, dtype=dtype)
    x[:4] = errors[:4] * ints([[900], [-900], [9], [-9]])  # Cauchy-Schwarz is then an equality.
    x[4], x[5], x[6] = 0, x[5] * 1e-6, 0.015
    x[6, 0] = 1000  # All else is rounded away.
    lower, upper = bounds.bound_logits(x, copy)
    full = gemv.multiply(x, weight)
    assert (lower <= full).all() and (full <= upper).all()
    assert upper[0, 0] - full[0, 0] < 0.15 * (upper[0, 0] - lower[0, 0])


@pytest.mark.parametrize(("masked", "cuts"), [(False, ()), (True, (1000,))])
def test_every_setting_gives_the_full_heads_tokens_among_near_ties(dtype, masked, cuts):
    # Many rows are equal, and many others differ by less than the copy can tell.
    weight = random_head(dtype)[torch.randint(VOCAB // 8, (VOCAB,))]
    weight[::2] += random_head(dtype, 0.01)[::2]
    masks = torch.randint(-(2**31), 2**31, (8, -(-VOCAB // 32))).int().to(DEVICE)
    masks[6] = -1
    masks = masks if masked else None
    compare(weight, FEW_SURVIVORS, lambda: random(8, HIDDEN, dtype=dtype), masks, cuts)


def test_a_sequence_alone_has_few_survivors_unless_it_needs_the_whole_sum(dtype):
    settings = [*FEW_SURVIVORS[:4], {"temperature": 1.0, "top_p": 0.9}]
    sampler, x = admitted(settings, dtype), random(1, HIDDEN, dtype=dtype)
    lower, upper = bounds.bound_logits(x, bounds.quantize(random_head(dtype)))
    inputs = (sampler.inputs(ints([row]), ints([9]), None) for row in range(5))
    counts = [int(survivors.list_survivors(lower, upper, 0, each, WORKSPACE)[0]) for each in inputs]
    assert 0 < min(counts) and max(counts[:4]) < VOCAB / 50 and counts[4] == VOCAB
    assert sampler.screenable == [True] * 4 + [False]


def test_it_is_right_when_all_rows_tie_and_the_first_sample_is_padding(dtype):
    weight = random_head(dtype)[:1].repeat(VOCAB, 1)
    settings = [{}, {"temperature": 1.0, "top_k": 5}, {"temperature": 1.0, "top_p": 0.5}]
    tokens = compare(weight, settings, lambda: random(4, HIDDEN, dtype=dtype), rows=[-1, 0, 1, 2])
    assert tokens[:2] == [0, 0]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in the interpreter
def test_a_logit_that_is_not_finite_is_reported_though_it_could_not_win(dtype):
    weight, x = random_head(dtype), random(4, HIDDEN, dtype=dtype)
    weight[77, 0] = -torch.finfo(dtype).max / 2
    x[:, 0], x[2, 5], x[3, 5] = ints([0, 4, 0, 0]), torch.nan, torch.inf
    tokens = compare(weight, [{}] * 4, lambda: x)
    assert tokens[0] >= 0 and tokens[1:] == [-1] * 3


@pytest.mark.slow
def test_under_a_soft_cap_it_gives_the_full_heads_tokens(dtype):
    weight, x = random_head(dtype), random(3, HIDDEN, dtype=dtype)
    settings = [{}, {"temperature": 1.0}, {"temperature": 1.0, "min_p": 0.2}]
    screened, full = (admitted(settings, dtype) for _ in range(2))
    cap, inputs = partial(gates.soft_cap, cap=4.0), (ints([0, 1, 2]), ints([9] * 3), None)
    head = weight, bounds.quantize(weight), 0
    logits = cap(screen.screened_logits(x, *head, screened.inputs(*inputs), WORKSPACE, cap))
    exact = cap(gemv.multiply(x, weight))
    assert screened.sample(logits, *inputs).equal(full.sample(exact, *inputs))
    within_min_p = exact[2] > exact[2].max() - 1.6
    assert logits[2, within_min_p].equal(exact[2, within_min_p]) and not logits.equal(exact)
