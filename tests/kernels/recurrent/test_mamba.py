"""The convolution, Mamba-2 and the gated norm: kernels and twins against plain loops in float64."""

from dataclasses import replace
from itertools import accumulate, pairwise

import pytest
import torch
import torch.nn.functional as F

from nibble.kernels.dispatch.backend import Backend
from nibble.kernels.recurrent import mamba
from nibble.kernels.specs import Convolution, GatedNorm, Mamba, RecurrentMetadata, StateSpec
from tests.support import DEVICE, HALF_DTYPES, ON_GPU, distance

LIMITS = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
HALF = HALF_DTYPES[0]
NUM_SLOTS, SAVED, POISONED = 12, 10, 11
# Tokens, read slot and write slot. Fresh slots hold NaN, as does the last, which -1 would name.
MIXED = [
    (1, 0, 0),
    (65, -1, 1),
    (0, -1, -1),
    (2, 2, 2),
    (3, SAVED, 3),
    (1, -1, 4),
    (130, SAVED, 5),
    (1, SAVED, 6),
    (2, -1, 7),
    (64, 8, 8),
    (0, 0, -1),
]
DECODING = [(1, 3, 3), (1, -1, 0), (1, SAVED, 2), (1, SAVED, 5), (0, -1, -1), (0, 0, -1)]
VERIFY = [(6, 3, -1), (2, 0, 0), (4, -1, -1), (6, SAVED, 2), (0, -1, -1), (1, 5, 5), (0, 0, -1)]
steps = pytest.mark.parametrize(
    "sequences", [MIXED, DECODING, VERIFY], ids=["mixed", "decoding", "verify"]
)


@pytest.fixture(params=["kernel", "twin"])
def backend(request):
    return Backend(DEVICE, torch.float32, triton=request.param == "kernel")


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def describe(sequences):
    counts, read_slots, write_slots = zip(*sequences, strict=True)
    columns = [0, *accumulate(counts)], read_slots, write_slots
    tensors = (torch.tensor(each, dtype=torch.int32, device=DEVICE) for each in columns)
    run_len = max(counts) if sequences is VERIFY else 1
    return RecurrentMetadata(*tensors, decode_only=max(counts) == 1, run_len=run_len)


def projection(sequences, widths, dtype):
    """Views of one matrix, whose last two tokens are padding."""
    whole = normal(sum(count for count, _, _ in sequences) + 2, sum(widths), dtype=dtype)
    whole[-2:] = torch.nan
    return whole.split(widths, 1)


def used_cache(spec, sequences):
    cache = normal(*spec.shape(NUM_SLOTS))
    cache[
        [
            POISONED,
            *(write_slot for _, read_slot, write_slot in sequences if read_slot != write_slot),
        ]
    ] = torch.nan
    return cache


def token_by_token(advance, sequences, saved, shape):
    """Outputs and saved states, where `advance(state, token)` gives the next state and a row."""
    out, before = torch.zeros(shape, dtype=torch.float64), saved.double().cpu()
    after, start = before.clone(), 0
    for count, read_slot, write_slot in sequences:
        state = before[read_slot] if read_slot >= 0 else torch.zeros_like(before[0])
        for token in range(start, start + count):
            state, out[token] = advance(state, token)
        if count and write_slot >= 0:
            after[write_slot] = state
        start += count
    return out, after


def plain_convolution(x, conv_state, sequences, spec):
    x, weight = x.double().cpu(), spec.weight.double().cpu()
    bias = 0 if spec.bias is None else spec.bias.double().cpu()

    def advance(state, token):
        window = torch.cat([state, x[token, None]])
        return window[1:], F.silu((window * weight).sum(0) + bias)

    return token_by_token(advance, sequences, conv_state, x.shape)


def plain_mamba(inputs, state, sequences, spec):
    x, b, c, dt, a, d, bias = (t.double().cpu() for t in (*inputs, spec.a, spec.d, spec.dt_bias))
    groups = [(head + spec.head_offset) // spec.group_size for head in range(x.shape[1])]

    def advance(state, token):
        step = F.softplus(dt[token] + bias).clamp(*spec.dt_limits)[:, None, None]
        written = x[token, :, :, None] * b[token, groups, None, :]
        state = state * (step * a[:, None, None]).exp() + step * written
        y = (state * c[token, groups, None, :]).sum(2) + d[:, None] * x[token]
        return state, y.flatten()

    return token_by_token(advance, sequences, state, x.flatten(1).shape)


def mamba_case(sequences, dtype, heads=3, dim=20, state_dim=24, group_size=2, offset=1):
    """Inputs, a used state and a spec, with decays that last from a token or two to hundreds."""
    groups = -(-(heads + offset) // group_size)
    widths = [heads * dim, groups * state_dim, groups * state_dim, heads, -heads % 16]
    x, b, c, dt, _ = projection(sequences, widths, dtype)
    b, c = (each.unflatten(1, (groups, state_dim)) for each in (b, c))
    state_spec = StateSpec(5, 4, heads, dim, state_dim)
    rates = -torch.logspace(-1.5, 1.5, heads, device=DEVICE)
    spec = Mamba(rates, normal(heads), normal(heads) - 3, group_size, offset)
    state = state_spec.split(used_cache(state_spec, sequences))[1]
    return (x.unflatten(1, (heads, dim)), b, c, dt), state, spec


def check_mamba(backend, inputs, state, sequences, spec):
    limit, (expected, after) = LIMITS[inputs[0].dtype], plain_mamba(inputs, state, sequences, spec)
    out = backend.mamba(*inputs, state, describe(sequences), spec)
    for start, end in pairwise(describe(sequences).query_start_loc.unique().tolist()):
        assert distance(out[start:end], expected[start:end]) < limit, start
    assert not out[-2:].any()
    written = {write_slot for count, _, write_slot in sequences if count}
    for slot in range(NUM_SLOTS):
        if slot in written:
            assert distance(state[slot], after[slot]) < limit, slot
        else:
            assert_same(state[slot], after[slot])
    return out


def assert_same(got, expected):
    torch.testing.assert_close(got.cpu(), expected.to(got).cpu(), rtol=0, atol=0, equal_nan=True)


@steps
@pytest.mark.parametrize(
    ("width", "taps", "biased", "dtype"),
    [(528, 4, True, HALF), (37, 2, False, torch.float32), (5, 1, True, HALF), (9, 5, False, HALF)],
)
def test_the_convolution_continues_from_its_conv_state(
    backend, sequences, width, taps, biased, dtype
):
    _, x = projection(sequences, [16, width], dtype)
    spec = Convolution(normal(taps, width, dtype=dtype), normal(width) if biased else None)
    state_spec = StateSpec(width, taps, 1, 2, 3)
    conv_state, state = state_spec.split(used_cache(state_spec, sequences))
    (expected, after), untouched = plain_convolution(x, conv_state, sequences, spec), state.clone()
    out = backend.convolve(x, conv_state, describe(sequences), spec)
    torch.testing.assert_close(out.double().cpu(), expected, rtol=LIMITS[dtype], atol=1e-5)
    assert_same(conv_state, after)
    assert_same(state, untouched)


@steps
@pytest.mark.parametrize("dtype", [*HALF_DTYPES, torch.float32])
def test_mamba_equals_its_recurrence_at_odd_sizes(backend, sequences, dtype):
    inputs, state, spec = mamba_case(sequences, dtype)
    check_mamba(backend, inputs, state, sequences, spec)


@steps
def test_mamba_equals_its_recurrence_at_real_sizes_and_repeats_its_bits(backend, sequences):
    inputs, state, spec = mamba_case(sequences, HALF, 2, 64, 128, group_size=8, offset=0)
    again = state.clone()
    out = check_mamba(backend, inputs, state, sequences, spec)
    assert_same(backend.mamba(*inputs, again, describe(sequences), spec), out)
    assert_same(again, state)


@pytest.mark.parametrize("longest", [21, 22])  # of 28 and 29 tokens: at the limit, and past it
def test_a_prompt_with_tiles_of_its_own_is_scanned_once(monkeypatch, longest):
    if not ON_GPU:
        tiles = mamba.Tiles(64, 4, 64), mamba.Tiles(32, 4, 64)
        monkeypatch.setattr(mamba, "chunk_tiles", lambda *_: tiles)
    sequences = [(1, 0, 0), (4, 1, 1), (longest, 2, 2)]
    inputs, state, spec = mamba_case(sequences, HALF, 2, 64, 128, group_size=8, offset=0)
    check_mamba(Backend(DEVICE, HALF, triton=True), inputs, state, sequences, spec)


def test_time_steps_keep_to_their_limits(backend):
    sequences = [(1, 0, 0), (20, 1, 1)]
    inputs, state, spec = mamba_case(sequences, HALF, 2, 1, 3)
    check_mamba(backend, inputs, state, sequences, replace(spec, dt_limits=(0.04, 0.06)))


@pytest.mark.parametrize("bias", [-14.0, 100.0])
def test_tiny_and_huge_time_steps_keep_their_precision(backend, bias):
    sequences = [(1, -1, 0), (20, -1, 1)]
    inputs, state, spec = mamba_case(sequences, torch.float32)
    check_mamba(backend, inputs, state, sequences, replace(spec, dt_bias=spec.dt_bias * 0 + bias))


def test_float16_does_not_overflow_before_the_norm(backend):
    sequences = [(1, 0, 0), (70, 1, 1)]
    inputs, state, spec = mamba_case(sequences, torch.float16)
    for each in inputs[:3]:
        each *= 3000
    out = check_mamba(backend, inputs, state, sequences, spec)
    assert min(out.max(), state[0].max(), state[1].max()) > 65504
    norm = GatedNorm(normal(60), 1e-5, 30, 2, gate_first=True)
    normed = backend.gated_norm(out, normal(*out.shape, dtype=torch.float16), norm)
    assert normed.dtype == torch.float16 and normed.isfinite().all()


def test_a_long_prompt_is_found_behind_many_sequences(backend, monkeypatch):
    monkeypatch.setattr(mamba, "num_sms", lambda device: 0)  # one program looks at them all
    sequences = [(0, -1, -1)] * 15 + [(1, 0, 0)] + [(0, -1, -1)] * 130 + [(1030, 1, 1), (2, 2, 2)]
    inputs, state, spec = mamba_case(sequences, HALF, 1, 4, 4)
    check_mamba(backend, inputs, state, sequences, spec)


def test_slots_may_lie_past_32_bits():
    """On the CPU, memory that is never touched is never mapped."""
    backend, state_spec = Backend(DEVICE, HALF, triton=True), StateSpec(60, 4, 3, 20, 24)
    far = 2**31 // state_spec.shape(1)[1] + 1
    conv_state, state = state_spec.split(torch.empty(state_spec.shape(far + 2), device=DEVICE))
    inputs, _, spec = mamba_case([(6, 0, 0)], HALF)
    filters, results = Convolution(normal(4, 60, dtype=HALF)), []
    for slot in (0, far):
        for first, second in ((-1, -1), (slot, slot + 1)):
            step = describe([(1, first, slot), (5, second, slot + 1)])
            convolved = backend.convolve(inputs[0].flatten(1), conv_state, step, filters)
            scanned = backend.mamba(*inputs, state, step, spec)
        results.append((convolved, scanned, conv_state[slot : slot + 2], state[slot : slot + 2]))
    for near, distant in zip(*results, strict=True):
        assert torch.equal(near, distant)


def test_a_rank_without_heads_gets_empty_rows(backend):
    state_spec, step, nothing = StateSpec(0, 4, 0, 8, 16), describe([(3, -1, 0)]), normal(0)
    conv_state, state = state_spec.split(normal(*state_spec.shape(2)))
    assert backend.convolve(normal(3, 0), conv_state, step, Convolution(normal(4, 0))).shape == (
        3,
        0,
    )
    inputs = normal(3, 0, 8), normal(3, 0, 16), normal(3, 0, 16), normal(3, 0)
    assert backend.mamba(*inputs, state, step, Mamba(nothing, nothing, nothing, 2)).shape == (3, 0)


def plain_norm(x, z, spec):
    x, gate = x.double(), F.silu(z.double())
    groups = (x * gate if spec.gate_first else x).unflatten(1, (-1, spec.group_size))
    normed = F.rms_norm(groups, [spec.group_size], eps=spec.eps).flatten(1) * spec.weight
    return normed if spec.gate_first else normed * gate


@pytest.mark.parametrize(
    ("size", "count", "gate_first"),
    [(512, 3, True), (128, 9, False), (7, 5, True), (1100, 1, True)],
)
def test_the_gated_norm_takes_each_group_by_itself(backend, size, count, gate_first):
    x, z = normal(3, 2 * size * count, dtype=HALF).chunk(2, 1)
    x[0] *= 1e-2  # so that eps counts
    spec = GatedNorm(normal(size * count, dtype=HALF), 1e-4, size, count, gate_first)
    for got, expected in zip(backend.gated_norm(x, z, spec), plain_norm(x, z, spec), strict=True):
        assert distance(got, expected) < LIMITS[HALF]


def test_ranks_may_cut_through_norm_groups(backend):
    x, z, whole = normal(2, 1800), normal(2, 1800), GatedNorm(normal(1800), 1e-5, 600, 3, True)
    ranks = [
        (x[:, low:high], z[:, low:high], replace(whole, weight=whole.weight[low:high], start=low))
        for low, high in pairwise([0, 700, 1800, 1800])
    ]
    squares = sum(backend.gated_squares(*rank) for rank in ranks)
    out = torch.cat([backend.gated_norm(*rank, squares) for rank in ranks], 1)
    assert distance(out, plain_norm(x, z, whole)) < LIMITS[torch.float32]


def test_a_scan_for_the_states_only_leaves_the_same_states(backend):
    inputs, state, spec = mamba_case(VERIFY, torch.float32)
    expected, metadata = state.clone(), describe(VERIFY)
    backend.mamba(*inputs, expected, metadata, spec)
    backend.mamba(*inputs, state, replace(metadata, states_only=True), spec)
    torch.testing.assert_close(state, expected, equal_nan=True)
