import math
from dataclasses import dataclass, replace
from itertools import accumulate

import pytest
import torch
from torch import Tensor

from nibble.kernels.recurrent import delta
from nibble.kernels.reference import delta as twin
from nibble.kernels.specs import DeltaRule, RecurrentMetadata, StateSpec
from tests.support import DEVICE, HALF_DTYPES, distance

LIMITS = {torch.float32: 5e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}
HALF = HALF_DTYPES[0]
# heads, value_dim, key_dim, group_size, head_offset; for KDA also the decay's lower bound
SMALL, ODD, QWEN = (1, 16, 16, 2, 0), (2, 21, 7, 3, 2), (1, 128, 128, 2, 0)
KDA, ODD_KDA, KIMI = (*SMALL, None), (*ODD, -5.0), (1, 128, 128, 1, 0, None)
BOTH = pytest.mark.parametrize("rule", [delta.delta_rule, twin.delta_rule], ids=["triton", "twin"])


@dataclass
class Step:
    q: Tensor
    k: Tensor
    v: Tensor
    a: Tensor
    b: Tensor
    state: Tensor
    metadata: RecurrentMetadata
    spec: DeltaRule

    def run(self, rule):
        return rule(*vars(self).values())


def make(counts, sizes=SMALL, dtype=HALF, read_slots=None, padding=0):
    """Sequence i writes slot i, and reads it unless `read_slots` are given. One slot is spare."""
    heads, value_dim, key_dim, group, offset, *kda = sizes
    gates = (heads, key_dim) if kda else (heads,)
    key_width = ((heads - 1 + offset) // group + 1) * key_dim
    widths = [key_width, key_width, heads * value_dim, math.prod(gates), heads]
    projected = torch.randn(sum(counts) + padding, -(-sum(widths) // 16) * 16).to(DEVICE, dtype)
    projected[sum(counts) :] = torch.nan
    q, k, v, a, b = projected[:, : sum(widths)].split(widths, 1)
    layer = StateSpec(3, 4, heads, value_dim, key_dim)
    state = layer.split(torch.randn(layer.shape(len(counts) + 1)).to(DEVICE))[1]
    write_slots = [i if count else -1 for i, count in enumerate(counts)]
    lists = [0, *accumulate(counts)], read_slots or write_slots, write_slots
    arrays = (torch.tensor(items, dtype=torch.int32, device=DEVICE) for items in lists)
    a_log, dt_bias = torch.linspace(-4, 0, heads), torch.linspace(-1, -2, math.prod(gates))
    return Step(
        *(x.unflatten(1, (-1, width)) for x, width in [(q, key_dim), (k, key_dim), (v, value_dim)]),
        a.unflatten(1, gates),
        b,
        state,
        RecurrentMetadata(*arrays, decode_only=max(counts) == 1 and counts == sorted(counts)[::-1]),
        DeltaRule(a_log.to(DEVICE), dt_bias.view(gates).to(DEVICE), group, offset, 1e-6, *kda),
    )


def by_definition(step):
    """The outputs and all states, token by token in float64."""
    q, k, v, a, b, saved = (x.double().cpu() for x in list(vars(step).values())[:6])
    spec, starts = step.spec, step.metadata.query_start_loc.tolist()
    shared = (torch.arange(v.shape[1]) + spec.head_offset) // spec.group_size
    q, k = ((x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt())[:, shared] for x in (q, k))
    rate, gates = spec.a_log.cpu().double().exp()[:, None], a + spec.dt_bias.cpu()
    gates = gates.view(*b.shape, -1)
    decay = torch.exp(-rate * torch.logaddexp(gates, torch.zeros_like(gates)))
    if spec.lower_bound:
        decay = torch.exp(spec.lower_bound / (1 + torch.exp(-rate * gates)))
    out, after = torch.zeros_like(v), saved.clone()
    for i, read_slot in enumerate(step.metadata.read_slots.tolist()):
        state = saved[read_slot] if read_slot >= 0 else torch.zeros_like(saved[0])
        for t in range(starts[i], starts[i + 1]):
            state = state * decay[t, :, None]
            delta = b[t, :, None].sigmoid() * (v[t] - torch.einsum("hvk,hk->hv", state, k[t]))
            state = state + torch.einsum("hv,hk->hvk", delta, k[t])
            out[t] = torch.einsum("hvk,hk->hv", state, q[t]) / q.shape[2] ** 0.5
            after[i] = state
    return out.flatten(1), after


def assert_follows_definition(step, rule, slack=1):
    expected, states = by_definition(step)
    out, starts = step.run(rule), step.metadata.query_start_loc.tolist()
    assert out.dtype == step.v.dtype
    limit = slack * LIMITS[out.dtype]
    for i, state in enumerate(states):
        if i + 1 < len(starts) and starts[i] < starts[i + 1]:
            own = slice(starts[i], starts[i + 1])
            assert distance(out[own], expected[own]) < limit, i
            assert distance(step.state[i], state) < limit, i
        else:
            assert torch.equal(step.state[i].double().cpu(), state), i
    assert not out[starts[-1] :].any()


@pytest.fixture(autouse=True)
def hoppers_tiles(monkeypatch):
    """The interpreter takes the tiles of the H100; float32 still has the smallest."""
    if DEVICE.type == "cpu":
        monkeypatch.setattr(delta, "nvidia_arch", lambda device: 90)


@BOTH
@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [(ODD, torch.float32), (ODD, HALF), *((QWEN, dtype) for dtype in HALF_DTYPES)],
    ids=str,
)
def test_a_mixed_step_follows_the_definition(rule, sizes, dtype):
    assert_follows_definition(make([1, 65, 2, 0, 1, 64, 0], sizes, dtype, padding=9), rule)


@BOTH
@pytest.mark.parametrize(("sizes", "dtype"), [(ODD, torch.float32), (QWEN, HALF)], ids=str)
def test_a_padded_decoding_step_follows_the_definition(rule, sizes, dtype):
    step = make([1, 1, 1, 0, 0], sizes, dtype, padding=2)
    assert step.metadata.decode_only
    assert_follows_definition(step, rule)


@pytest.mark.parametrize("run_len", [4, 9])  # The prefill kernels take the second.
@pytest.mark.parametrize(("sizes", "dtype"), [(ODD, torch.float32), (SMALL, HALF)], ids=str)
def test_a_verify_step_follows_the_definition_and_may_leave_a_state_alone(sizes, dtype, run_len):
    step = make([run_len, 1, 0, 3, 0], sizes, dtype, padding=2)
    step.metadata = replace(step.metadata, run_len=run_len)
    expected = step.state.clone()
    again = replace(step, state=expected.clone(), metadata=replace(step.metadata, states_only=True))
    assert_follows_definition(step, delta.delta_rule)
    expected[[0, 3]] = step.state[[0, 3]]
    again.metadata.write_slots[1] = -1
    again.run(delta.delta_rule)
    torch.testing.assert_close(again.state, expected)


@BOTH
def test_a_new_sequence_ignores_its_slot_and_several_may_start_from_one_saved_state(rule):
    step = make([1, 70, 1, 3, 1, 5], read_slots=[-1, -1, 6, 6, 6, 6])
    step.state[:6] = torch.nan
    assert_follows_definition(step, rule)


@BOTH
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_sequence_that_has_gone_wrong_spoils_no_other(rule):
    step = make([5, 3, 1, 4])
    expected, _ = by_definition(step)
    for x in step.q, step.k, step.v, step.a, step.b:
        x[5:9] = torch.nan
    others = [*range(5), *range(9, 13)]
    assert distance(step.run(rule)[others], expected[others]) < LIMITS[HALF]


@BOTH
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize(("a", "beta_logit"), [(-30, 0), (-30, 3), (-30, 20), (0, 20)])
def test_a_repeated_token_does_not_upset_the_solve(rule, a, beta_logit, dtype):
    step = make([70], QWEN, dtype, read_slots=[-1])
    step.k[1:], step.v[1:], step.a[:], step.b[:] = step.k[0], step.v[0], a, beta_logit
    step.q[:] = step.k
    assert_follows_definition(step, rule, slack=2)


@BOTH
@pytest.mark.parametrize(("sizes", "dtype"), [(ODD, torch.float32), (SMALL, HALF)], ids=str)
def test_tokens_that_forget_everything_may_lie_among_tokens_that_forget_nothing(rule, sizes, dtype):
    step = make([70, 1, 1], sizes, dtype)
    step.a[:] = torch.where(torch.rand(step.a.shape) < 0.2, 6e4, -12.0)
    step.a[-2:] = torch.tensor([[6e4], [-12.0]])
    assert_follows_definition(step, rule)


@BOTH
def test_float16_holds_huge_values_and_states_and_keys_of_any_length(rule):
    step = make([70, 1], QWEN, torch.float16)
    step.v[:] = step.v.sign() * 6e4
    step.state *= 5e4
    for x in step.q, step.k:
        x[::3] *= 1e4
        x[1::3] *= 1e-4
    step.k[5] = 0
    assert_follows_definition(step, rule)


@pytest.mark.slow
@BOTH
def test_prompts_are_found_among_hundreds_of_sequences(rule):
    assert_follows_definition(make([3, *[0] * 520, 70, 1, 2], (1, 8, 16, 1, 0)), rule)


def test_programs_take_several_sequences_each(monkeypatch):
    monkeypatch.setattr(delta, "_grid", lambda blocks, *_: (blocks, 2))
    assert_follows_definition(make([2, 66, 1, 1, 1, 3, 1, 130, 0], padding=5), delta.delta_rule)


def test_the_tiles_of_other_cards_follow_the_definition(monkeypatch):
    monkeypatch.setattr(delta, "nvidia_arch", lambda device: 120)
    assert_follows_definition(make([70, 2], QWEN), delta.delta_rule)


@BOTH
@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        pytest.param(ODD_KDA, torch.float32, marks=pytest.mark.slow),
        *((KIMI, dtype) for dtype in HALF_DTYPES),
    ],
    ids=str,
)
def test_kda_follows_the_definition_in_a_mixed_step(rule, sizes, dtype):
    assert_follows_definition(make([1, 37, 0], sizes, dtype, padding=1), rule)


@pytest.mark.slow
def test_kda_follows_the_definition_in_a_verify_step():
    step = make([3, 1, 0], ODD_KDA, padding=1)
    step.metadata = replace(step.metadata, run_len=3)
    assert_follows_definition(step, delta.delta_rule)


@pytest.mark.slow
@BOTH
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
def test_kda_takes_a_repeated_key_whose_channels_forget_everything_or_nothing(rule, dtype):
    step = make([40], KIMI, dtype)
    step.k[1:], step.b[:], step.a[:] = step.k[0], 20, -30
    step.a[..., :16] = torch.where(torch.rand(40, 1, 16) < 0.5, 6e4, -12.0)
    assert_follows_definition(step, rule, slack=2)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_kda_keeps_sequences_apart_when_programs_take_several(monkeypatch):
    monkeypatch.setattr(delta, "_grid", lambda blocks, *_: (blocks, 2))
    step = make([2, 33, 3, 1, 70, 2], KDA)
    expected, _ = by_definition(step)
    for x in step.q, step.k, step.v, step.a, step.b:
        x[35:39] = torch.nan
    others = [*range(35), *range(39, 111)]
    assert distance(step.run(delta.delta_rule)[others], expected[others]) < LIMITS[HALF]


@BOTH
def test_a_rank_may_hold_no_heads(rule):
    assert make([3, 1], (0, 16, 16, 2, 1)).run(rule).shape == (4, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("grouping", [(2, 0), (1, 0, None)], ids=["qwen", "kimi"])
def test_a_long_step_matches_the_twin_and_gives_the_same_bits_again(grouping):
    step = make([*[1] * 200, 6000, *[37] * 50], (32, 128, 128, *grouping))
    reruns = [replace(step, state=step.state.clone()) for _ in range(3)]
    expected, outs = step.run(twin.delta_rule), [rerun.run(delta.delta_rule) for rerun in reruns]
    assert distance(outs[0], expected) < LIMITS[HALF]
    assert distance(reruns[0].state[190:210], step.state[190:210]) < LIMITS[HALF]
    for out, rerun in zip(outs[1:], reruns[1:], strict=True):
        assert torch.equal(out, outs[0])
        assert torch.equal(rerun.state, reruns[0].state)


@pytest.mark.gpu
def test_a_slot_may_lie_past_two_billion_elements():
    step = make([1, 0, 3])
    stride = 2**30 + 32
    far = torch.empty(2 * stride + step.state[0].numel(), device=DEVICE)
    far = far.as_strided((3, *step.state.shape[1:]), (stride, *step.state.stride()[1:]))
    for counts in [1, 0, 3], [3, 0, 1]:
        step = make(counts)
        assert_follows_definition(replace(step, state=far.copy_(step.state[:3])), delta.delta_rule)
