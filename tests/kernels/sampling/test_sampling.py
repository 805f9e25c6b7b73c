"""The kernels and their twin use the same random bits, so they must sample the same tokens."""

import math
import random

import pytest
import torch

from nibble.engine.ipc.protocol import Sampling
from nibble.engine.worker.runner.sampler import Sampler
from nibble.kernels.dispatch.backend import Backend
from nibble.kernels.sampling import sample
from nibble.kernels.sampling.state import MAX_COUNT, Settings
from tests.kernels.offline import compile_launches
from tests.support import DEVICE, HALF_DTYPES, ON_GPU

VOCAB = 151_936 if ON_GPU else 4_115  # the small one ends inside a chunk, a group and a mask word
DTYPE = HALF_DTYPES[0]
STEPS = 6 if ON_GPU else 1  # the interpreter takes a tenth of a second for each sample

FILTERS = [
    {"temperature": 0.0},
    {"temperature": 0.7},
    {"temperature": 2e-5},
    {"temperature": 1e30, "top_p": 0.5},
    {"top_p": 0.9},
    {"top_p": 0.05},
    {"top_p": 1e-60},
    {"min_p": 0.3},
    {"min_p": 1.0},
    {"min_p": 0.05, "top_p": 0.4},
    {"top_k": 2},
    {"top_k": 40, "top_p": 0.6, "temperature": 3.0},
    {"top_k": 3000, "temperature": 50.0},
    {"top_k": 500, "min_p": 0.5, "top_p": 0.7},
]


def ints(values, device=DEVICE):
    return torch.tensor(list(values), dtype=torch.int32, device=device)


class Pair:
    """The kernels beside the twin, on one row for each of the settings."""

    def __init__(self, settings, vocab=VOCAB, prompt=(1, 2, 3), output=()):
        self.count = len(settings)
        self.rows = list(reversed(range(self.count)))
        entries = [
            (row, Sampling(99, **{"seed": row, "temperature": 1.0} | own), prompt, output)
            for row, own in zip(self.rows, settings, strict=True)
        ]
        self.kernels = Sampler(self.count, vocab, Backend(DEVICE, DTYPE, triton=True))
        self.twin = Sampler(self.count, vocab, Backend(torch.device("cpu"), DTYPE, triton=False))
        self.kernels.admit(entries)
        self.twin.admit(entries)

    def expected(self, logits, length, masks=None):
        rows, lengths = ints(self.rows, "cpu"), ints([length] * self.count, "cpu")
        return self.twin.sample(logits, rows, lengths, masks).tolist()

    def sample(self, logits, length=3, masks=None):
        there = logits.to(DEVICE, copy=True)
        bits = None if masks is None else masks.to(DEVICE)
        tokens = self.kernels.sample(there, ints(self.rows), ints([length] * self.count), bits)
        assert tokens.tolist() == self.expected(logits, length, masks)
        torch.testing.assert_close(there.cpu(), logits, rtol=0, atol=0, equal_nan=True)
        return tokens.tolist()


def allowing(token_lists, vocab=VOCAB):
    words = torch.zeros(len(token_lists), -(-vocab // 32), dtype=torch.int64)
    for row, tokens in enumerate(token_lists):
        tokens = torch.tensor(sorted(set(tokens)), dtype=torch.int64)
        words[row].index_add_(0, tokens // 32, 1 << tokens % 32)
    return words.int()


def shaped(kind, count, vocab=VOCAB):
    noise = torch.randn(count, vocab)
    if kind == "peaked":  # as in a real vocabulary, the likely tokens stand together
        noise -= 2 * torch.arange(1, vocab + 1).log()
    return (noise.round() if kind == "tied" else noise).to(DTYPE)


@pytest.mark.parametrize("kind", ["flat", "peaked", "tied"])
def test_every_mix_of_filters_samples_what_the_twin_samples(kind):
    pair = Pair(FILTERS)
    for step in range(STEPS):
        pair.sample(shaped(kind, pair.count), length=len(kind) + step)


def test_no_mix_of_filters_samples_a_token_that_is_not_allowed():
    allowed = [5, 6, VOCAB - 1]
    pair = Pair([own | {"allowed_token_ids": allowed} for own in FILTERS])
    assert set(pair.sample(shaped("peaked", pair.count))) <= set(allowed)


def test_a_list_of_several_tiles_in_float32_with_an_odd_stride():
    vocab = 49_155 if ON_GPU else 8_301
    pair = Pair([{"top_p": 0.3}, {"top_k": vocab // 2, "top_p": 0.5, "temperature": 9.0}], vocab)
    for step in range(STEPS):
        pair.sample(torch.randn(2, vocab), length=step)


def test_top_k_ends_at_exactly_the_kth_token():
    # Find a seed for which the k-th token is sampled, and one for which the next would if it could.
    logits, k = torch.full((1, VOCAB), -9.0, dtype=DTYPE), 6
    ladder = [70, 71, 72, 2100, 73, 74, 75]  # more of them than groups
    logits[0, ladder] = torch.linspace(2, 1, k + 1).to(DTYPE)
    wider = Pair([{"top_k": k + 1}] * 64).expected(logits.expand(64, -1), 3)
    seeds = [63 - wider.index(token) for token in ladder[-2:]]
    last, beyond = Pair([{"top_k": k, "seed": seed} for seed in seeds]).sample(logits.repeat(2, 1))
    assert last == ladder[k - 1]
    assert beyond in ladder[:k]


def test_penalties_bias_and_min_tokens_follow_the_tokens_sampled():
    likely = [5, 64, 2047, 2048, VOCAB - 1]
    settings = [
        {"temperature": 0.0, "repetition_penalty": 1.9},
        {"temperature": 0.0, "presence_penalty": 2.0, "logit_bias": {7: 8.5, 5: -0.3}},
        {"temperature": 0.0, "min_tokens": 3, "stop_token_ids": likely},
        {"temperature": 0.3, "frequency_penalty": 1.1, "top_k": 3, "top_p": 0.9},
        {"temperature": 0.0, "repetition_penalty": 1e30},
    ]
    pair = Pair(settings, prompt=[64, 9], output=[2047])
    logits = -shaped("flat", 1).abs().repeat(pair.count, 1)
    logits[:, likely] = torch.tensor([8.0, 9.0, 8.5, 7.5, 7.0]).to(DTYPE)
    steps = [pair.sample(logits, length) for length in range(3, 7)]
    assert [tokens[2] in likely for tokens in steps] == [False, False, True, True]
    assert len({tokens[0] for tokens in steps}) > 2


def test_a_saturated_count_stays_saturated():
    pair = Pair([{"temperature": 0.0, "frequency_penalty": -1.0}], output=[9] * MAX_COUNT)
    assert [pair.sample(shaped("flat", 1)) for _ in range(2)] == [[9], [9]]


def test_only_allowed_tokens_are_sampled():
    rng = random.Random(0)
    cases = [
        ({"temperature": 0.0}, [31, 32, 63, VOCAB - 1]),
        ({"top_p": 0.5}, rng.sample(range(VOCAB), 900)),
        ({"top_k": 50, "top_p": 0.9}, [3, 2050, 2051]),
        ({"min_p": 0.1}, [VOCAB - 1]),
        ({"min_tokens": 9, "stop_token_ids": [40], "top_p": 0.5}, [40]),
    ]
    pair, masks = Pair([own for own, _ in cases]), allowing([tokens for _, tokens in cases])
    for step in range(STEPS):
        tokens = pair.sample(shaped("flat", pair.count), 3 + step, masks)
        assert all(token in allowed for token, (_, allowed) in zip(tokens, cases, strict=True))


def test_padding_an_empty_mask_and_bad_logits_change_nothing():
    pair = Pair([{"presence_penalty": 2.0, "temperature": t} for t in (0.0, 0.01, 0.0, 0.01, 0.01)])
    good = torch.zeros(pair.count, VOCAB, dtype=DTYPE)
    good[:, :2] = torch.tensor([2.0, 1.0])
    bad = good.clone()
    bad[2, -1], bad[3, 2500], bad[4, 0] = math.nan, math.inf, -math.inf
    masks = allowing([[0], [], [0], [0], [0]])
    row, pair.rows[0] = pair.rows[0], -1
    assert pair.sample(bad, masks=masks) == [0, 0, -1, -1, -1]
    pair.rows[0] = row
    assert pair.sample(good) == [0] * 5


@pytest.mark.gpu
def test_one_graph_serves_settings_admitted_after_its_capture():
    count = 4 * len(FILTERS)
    captured = Pair([{"temperature": 0.0}] * count)
    logits, rows, lengths = shaped("flat", count), ints(captured.rows), ints([3] * count)
    there, graph = logits.to(DEVICE), torch.cuda.CUDAGraph()
    captured.sample(logits)
    with torch.cuda.graph(graph):
        tokens = captured.kernels.sample(there, rows, lengths)
    entries = [
        (row, Sampling(9, row, **{"temperature": 1.0} | own, presence_penalty=row % 3), [1], [])
        for row, own in enumerate(FILTERS * 4)
    ]
    captured.twin.admit(entries)
    torch.cuda.set_sync_debug_mode("error")
    try:
        captured.kernels.admit(entries)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for _ in range(3):
        graph.replay()
        assert tokens.tolist() == captured.expected(logits, 3)


def launches():
    def empty(*shape, dtype=torch.int32):
        return torch.empty(*shape, dtype=dtype, device="meta")

    vocab = 201_088
    state = empty(256, len(Settings._fields), dtype=torch.float64), empty(256, vocab)
    for count, masks in [(1, None), (32, empty(32, vocab // 32))]:
        logits = empty(count, vocab, dtype=torch.bfloat16)
        sample.sample(logits, empty(count), empty(count), masks, *state)


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["sm_90", "gfx942"])
def test_one_compilation_serves_every_batch_with_or_without_masks(gpu):
    kernels = compile_launches(launches, gpu)
    assert len({kernel.sass for kernel in kernels}) == 2
    assert all(kernel.fits and kernel.spilled_bytes <= 128 for kernel in kernels)
