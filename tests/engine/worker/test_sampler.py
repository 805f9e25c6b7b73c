"""The meaning of each setting, on the torch path. tests/kernels holds the kernels to that path."""

import math
from dataclasses import replace

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from nibble.engine.ipc.protocol import Sampling
from nibble.engine.worker.runner.sampler import Sampler
from nibble.kernels.dispatch.backend import Backend
from nibble.kernels.sampling.state import MAX_COUNT

CPU = Backend(torch.device("cpu"), torch.float32)


def ints(values):
    return torch.tensor(list(values), dtype=torch.int32)


def generate(logits, count, prompt=(0,), output=(), mask=None, **settings):
    """What one sequence samples from the same logits again and again."""
    logits = torch.as_tensor(logits, dtype=torch.float32)[None]
    sampler = Sampler(2, logits.shape[1], CPU)
    sampler.admit([(1, Sampling(count, **settings), prompt, output)])
    masks = None if mask is None else ints([mask])[None]
    start = len(prompt) + len(output)
    lengths = range(start, start + count)
    return [int(sampler.sample(logits, ints([1]), ints([n]), masks)) for n in lengths]


def assert_distributed(tokens, probabilities):
    """A chi-square test that a true sample fails about once in 10,000 times."""
    counts = torch.bincount(torch.tensor(tokens), minlength=len(probabilities))
    possible = probabilities > 0
    assert not counts[~possible].any()
    expected = probabilities[possible] * len(tokens)
    statistic = ((counts[possible] - expected) ** 2 / expected).sum()
    assert torch.special.gammaincc((possible.sum() - 1) / 2, statistic / 2) > 1e-4


@pytest.mark.parametrize(
    ("settings", "filters"),
    [
        ({}, []),
        ({"top_k": 5}, [TopKLogitsWarper(5)]),
        ({"top_p": 0.7}, [TopPLogitsWarper(0.7)]),
        ({"min_p": 0.2}, [MinPLogitsWarper(0.2)]),
        (
            {"min_p": 0.1, "top_k": 9, "top_p": 0.8},
            [MinPLogitsWarper(0.1), TopKLogitsWarper(9), TopPLogitsWarper(0.8)],
        ),
    ],
)
def test_samples_follow_the_distribution_that_transformers_filters_leave(settings, filters):
    logits = torch.randn(24)
    expected = logits[None] / 1.3
    for warp in filters:
        expected = warp(None, expected)
    assert_distributed(generate(logits, 2500, temperature=1.3, **settings), expected[0].softmax(0))


def test_neighbouring_seeds_and_positions_sample_independently():
    count, rows = 1500, ints(range(1500))
    sampler = Sampler(count, 4, CPU)
    sampler.admit([(row, Sampling(9, seed=row, temperature=1.0), [0], []) for row in range(count)])
    now, then = (sampler.sample(torch.zeros(count, 4), rows, ints([n] * count)) for n in (7, 8))
    for other in (then, now.roll(1), then.roll(1)):
        assert_distributed((4 * now + other).tolist(), torch.full((16,), 1 / 16))


def test_a_preempted_sequence_goes_on_as_it_would_have():
    logits = torch.randn(30)
    settings = {"temperature": 1.0, "seed": 2**63 - 1, "top_p": 0.9, "frequency_penalty": 0.7}
    settings |= {"repetition_penalty": 1.5, "min_tokens": 25, "stop_token_ids": [3, 4, 5]}
    whole = generate(logits, 40, [1, 2], **settings)
    assert generate(logits, 20, [1, 2], whole[:20], **settings) == whole[20:]


def test_repetition_counts_the_prompt_and_the_other_penalties_do_not():
    logits = [3.0, 2.0, -1.0]
    assert generate(logits, 2, repetition_penalty=2.0) == [1, 0]
    assert generate([-1.0, -1.5], 1, repetition_penalty=2.0) == [1]
    assert generate(logits, 4, presence_penalty=1.5) == [0, 1, 0, 0]
    assert generate(logits, 4, frequency_penalty=0.75) == [0, 0, 1, 0]


def test_bias_comes_before_the_repetition_penalty():
    assert generate([0.0, 2.5], 1, logit_bias={0: 4.0}, repetition_penalty=2.0) == [1]


def test_every_token_may_have_its_own_bias():
    bias = {token: -100 + token / 25 for token in range(5000)}
    tokens = generate(torch.zeros(5000), 3, logit_bias=bias, presence_penalty=2.0)
    assert tokens == [4999, 4998, 4997]


def test_stop_tokens_wait_for_min_tokens_whatever_their_bias():
    settings = {"min_tokens": 2, "stop_token_ids": [0, 2], "logit_bias": {2: 100.0}}
    assert generate([5.0, 0.0, 1.0], 3, [1, 1, 1], **settings) == [1, 1, 2]


def test_a_mask_outranks_bias_and_min_tokens():
    settings = {"min_tokens": 5, "stop_token_ids": [1], "logit_bias": {0: 100.0}}
    assert generate([0.0, 0.0, 0.0], 3, mask=0b010, temperature=1.0, **settings) == [1, 1, 1]


def test_a_saturated_count_does_not_overflow_into_the_other_bits():
    tokens = generate([0.0, 1.0], 3, output=[0] * (MAX_COUNT + 5), frequency_penalty=-1.0)
    assert tokens == [0, 0, 0]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1e-300},
        {"temperature": 2e-5},
        {"temperature": 1e300, "top_k": 1},
        {"temperature": 1.0, "top_p": 1e-300},
        {"temperature": 1.0, "min_p": 1.0},
        {"temperature": 1.0, "repetition_penalty": 1e-300, "prompt": [2]},
    ],
)
def test_extreme_settings_tend_to_greedy(settings):
    assert generate([29.0, -30.0, 30.0, 29.9], 20, **settings) == [2] * 20


def test_top_k_keeps_ties_and_top_p_takes_them_by_id():
    logits = [1.0, 0.0, 1.0, 1.0, 1.0]
    assert set(generate(logits, 60, temperature=1.0, top_k=2)) == {0, 2, 3, 4}
    assert set(generate(logits, 60, temperature=1.0, top_p=0.4)) == {0, 2}


def test_a_row_forgets_its_last_sequence():
    sampler, logits = Sampler(1, 3, CPU), torch.tensor([[2.0, 1.0, 0.0]])
    plain = Sampling(9)
    for sampling, token in [
        (replace(plain, logit_bias={2: 9.0}), 2),
        (plain, 0),
        (replace(plain, presence_penalty=2.0), 0),
        (replace(plain, presence_penalty=2.0), 0),
    ]:
        sampler.admit([(0, sampling, [1], [])])
        assert sampler.sample(logits, ints([0]), ints([1])).tolist() == [token]


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_logits_that_are_not_finite_give_minus_one(bad):
    assert generate([0.0, bad], 1) == generate([0.0, bad], 1, temperature=1.0) == [-1]


def test_only_allowed_tokens_are_sampled_whatever_favours_the_others():
    logits = torch.tensor([500.0, 0.0, 1.0, 500.0, 500.0])
    others = {"logit_bias": {3: 100.0}, "repetition_penalty": 1.0001, "top_k": 4}
    tokens = generate(logits, 400, temperature=1.0, allowed_token_ids=[1, 2], **others)
    assert_distributed(tokens, logits.masked_fill(logits > 1, -math.inf).softmax(0))
