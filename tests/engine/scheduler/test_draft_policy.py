"""The adaptive draft count, on a simulated device whose steps cost what a table says."""

import random

import pytest

from nibble.engine.scheduler.draft_policy import SWITCH_COST, DraftPolicy
from tests.engine.scheduler.harness import Harness, expected_output

COUNTS = {1: [1, 3], 32: [1, 3], 256: [1, 3], 512: []}
CHEAP, DEAR = {0: 1.0, 1: 1.2, 3: 1.5}, {0: 1.0, 1: 2.0, 3: 4.0}


def speed(policy, num_seqs, chance, costs, steps=3000):
    """Return a sequence's tokens per unit of time. Each count is chosen a step ahead."""
    rng, tokens, time, count = random.Random(0), 0, 0.0, policy.choose(num_seqs)
    for _ in range(steps):
        following = policy.choose(num_seqs)
        accepted = [
            next((n for n in range(count) if rng.random() >= chance), count)
            for _ in range(num_seqs)
        ]
        seconds = costs[count] * rng.uniform(0.95, 1.05)
        policy.record(count, accepted, seconds)
        tokens += 1 + sum(accepted) / num_seqs
        time += seconds + SWITCH_COST * (count > following == 0)
        count = following
    return tokens / time


def best_speed(chance, costs):
    return max(sum(chance**n for n in range(count + 1)) / costs[count] for count in costs)


@pytest.mark.parametrize("costs", [CHEAP, DEAR])
@pytest.mark.parametrize("chance", [0, 0.4, 0.8, 1])
@pytest.mark.parametrize("num_seqs", [1, 20])
def test_it_stays_near_the_best_count_and_is_never_3_percent_slower(num_seqs, chance, costs):
    reached = speed(DraftPolicy(COUNTS, 3, adaptive=True), num_seqs, chance, costs)
    assert reached > max(0.97, 0.94 * best_speed(chance, costs))


def test_it_follows_a_change_in_acceptance_and_judges_each_batch_size_apart():
    policy = DraftPolicy(COUNTS, 3, adaptive=True)
    for chance in (0, 0.9, 0):
        assert speed(policy, 1, chance, CHEAP) > 0.93 * best_speed(chance, CHEAP)
    assert speed(policy, 100, 0.7, DEAR, steps=1000) > 0.97
    assert speed(policy, 1, 0.7, CHEAP) > 0.94 * best_speed(0.7, CHEAP)


def test_what_a_large_batch_accepted_does_not_blind_it_to_the_next_request():
    policy = DraftPolicy(COUNTS, 3, adaptive=True)
    speed(policy, 200, 0.9, CHEAP, steps=50)
    assert speed(policy, 1, 0, CHEAP, steps=300) > 0.94


def test_constrained_sequences_stop_the_drafting_but_do_not_count_against_the_draft():
    policy = DraftPolicy(COUNTS, 3, adaptive=True)
    speed(policy, 1, 0.9, CHEAP, steps=100)
    counts = []
    for _ in range(200):
        counts.append(count := policy.choose(1))
        policy.record(count, [], CHEAP[count], num_constrained=1)
    assert counts.count(0) > 180
    assert speed(policy, 1, 0.9, CHEAP, steps=20) > 0.75 * best_speed(0.9, CHEAP)


def test_a_pinned_count_stays_wherever_the_runner_has_it():
    policy = DraftPolicy(COUNTS, 3, adaptive=False)
    assert speed(policy, 1, 0, DEAR, steps=200) == pytest.approx(0.25, rel=0.02)
    assert [policy.choose(num_seqs) for num_seqs in (1, 256, 257)] == [3, 3, 0]


def test_verify_steps_run_ahead_of_their_results_and_are_counted():
    harness = Harness(drafts=3)
    request = harness.add(0, [1, 2, 3], 100)
    steps = [harness.step() for _ in range(20)]
    assert [(step.num_drafts, step.tokens) for step in steps[1:]] == [(3, [~0])] * 19
    stats = harness.scheduler.stats
    assert (stats.num_drafts, stats.num_draft_tokens) == (18, 54)
    assert len(harness.tokens[0]) == 19 + sum(stats.num_accepted_per_position) > 30
    harness.drain()
    assert harness.tokens[0] == expected_output(request)


def test_a_queue_that_cannot_be_admitted_does_not_stop_the_drafting():
    for options in ({"rows": 1}, {"pages": {None: 25}}):
        harness = Harness(drafts=3, **options)
        harness.add(0, [1] * 30, 50)
        harness.add(1, [2] * 90, 5)
        assert all(step.num_drafts for step in [harness.step() for _ in range(8)][2:])


def test_a_draft_model_skips_decode_steps_only_while_it_is_hardly_ever_right():
    harness = Harness(drafts=3)
    policy = harness.scheduler.draft_policy = DraftPolicy(COUNTS, 3, adaptive=True)
    speed(policy, 1, 0.5, DEAR)
    assert not policy.is_hopeless
    speed(policy, 1, 0, CHEAP)
    policy.choose = lambda _: 0
    harness.add(0, [1] * 40, 9)
    assert [harness.step().skips_draft_model for _ in range(4)] == [False, False, True, True]
    del policy.choose
    speed(policy, 1, 0.3, CHEAP)
    assert not policy.is_hopeless
