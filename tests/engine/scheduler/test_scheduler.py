"""The scheduler and its pages, against a runner that checks every read of the cache."""

import random
import subprocess
import sys
from types import SimpleNamespace

import pytest

from nibble.engine.ipc.protocol import Request, Sampling
from nibble.engine.scheduler.scheduler import Scheduler
from nibble.engine.scheduler.step import CacheGroup, Limits, Result
from tests.engine.scheduler.harness import BAD, MATCHER, VOCAB, Harness, expected_output

MAX_PROMPT_LOGPROBS = "nibble.engine.scheduler.scheduler.MAX_PROMPT_LOGPROBS_PER_STEP"


@pytest.mark.parametrize("seed", range(300))
def test_under_any_traffic_every_request_ends_right_and_nothing_leaks(seed, monkeypatch):
    check_random_traffic(seed, monkeypatch)


def check_random_traffic(seed, monkeypatch, build=Harness):
    monkeypatch.setattr(MAX_PROMPT_LOGPROBS, 20)
    rng = random.Random(seed)
    page_size, rows, overlap = rng.choice([1, 4, 8]), rng.randint(1, 6), rng.random() < 0.8
    windows = rng.choice([[None], [None, 6], [1, None], [9], [3, None, 17]])
    harness = build(
        {window: rng.choice([40, 64, 100, 400]) // page_size for window in windows},
        rows,
        budget=rng.randint(rows, 30),
        page_size=page_size,
        caching=rng.random() < 0.8,
        drafts=rng.choice([0, 0, 1, 5]),
        slots=seed % 2 * rng.choice([1, 2, 3, rows + 2, 12, 200]),
    )
    if harness.policy and rng.random() < 0.5:
        harness.policy.choose = lambda _: rng.randint(0, harness.policy.max_drafts)
    harness.is_late = lambda: rng.random() < 0.15
    requests, aborted, texts = [], set(), [[]]
    sometimes_idle = SimpleNamespace(idle=True, free_until=None)
    for request_id in range(30):
        stem = rng.choice(texts)[: rng.randint(0, 60)]
        request = harness.add(
            request_id,
            stem + rng.choices(range(VOCAB), k=rng.randint(not stem, 12)),
            max_tokens=rng.randint(1, 25),
            salt=rng.choice([None, None, "a"]),
            priority=rng.choice([0, 0, -1, 1]),
            stop_token_ids=rng.choice([[], [], [0]]),
            prompt_logprobs=rng.choice([None, None, 0, 3]),
            matcher=rng.choice([None, None, None, MATCHER, sometimes_idle]),
        )
        requests.append(request)
        texts.append(request.prompt_token_ids + expected_output(request))
        for _ in range(rng.choice([0, 0, 1, 2, 9])):
            sometimes_idle.idle = rng.random() < 0.6
            harness.step(overlap)
        if rng.random() < 0.2:
            aborted.add(victim := rng.randint(max(0, request_id - 5), request_id))
            harness.scheduler.abort(victim)
        if rng.random() < 0.03:
            harness.scheduler.reset_prefix_cache()
    harness.drain(overlap)

    for request in requests:
        ids, got, expected = (
            request.prompt_token_ids,
            harness.tokens[request.id],
            expected_output(request),
        )
        if harness.ends.get(request.id) == "error":
            assert len(ids) + request.sampling.max_tokens > 40 and not got
        elif request.id in aborted:
            assert got == expected[: len(got)]
        else:
            stopped = expected[-1] in request.sampling.stop_token_ids
            assert (got, harness.ends[request.id]) == (expected, "stop" if stopped else "length")
            if request.sampling.prompt_logprobs is not None:
                assert harness.scores[request.id] == list(enumerate(ids))[1:]
    for pool in harness.pools:
        assert sorted(pool.allocate() for _ in range(pool.size)) == list(range(pool.size))
    return harness


def test_a_long_prompt_leaves_every_decoding_sequence_its_token_whatever_its_priority():
    harness = Harness(budget=16)
    for request_id in range(3):
        harness.add(request_id, [request_id], max_tokens=50)
    harness.step()
    harness.add(3, [1] * 100, priority=-1)
    assert [sorted(harness.step().query_lens) for _ in range(7)] == [[1, 1, 1, 13]] * 7


def test_prompts_take_smaller_steps_only_while_a_sequence_is_decoding():
    limits = Limits(400, 4, 64, 4, max_tokens_while_decoding=16)
    scheduler = Scheduler(limits, {CacheGroup(): 200}, prefix_caching=False)
    for request_id, length in enumerate([8, 300]):
        scheduler.add(Request(request_id, [1] * length, Sampling(max_tokens=3)))
    sizes = []
    for _ in range(4):
        plan = scheduler.schedule()
        scheduler.update(plan, Result([[0]] * len(plan.sampling_seqs)))
        sizes.append(plan.step.query_lens)
    assert sizes == [[8, 56], [1, 15], [1, 15], [64]]


def test_a_step_has_a_bounded_number_of_prompt_logprobs_and_other_prompts_go_on(monkeypatch):
    monkeypatch.setattr(MAX_PROMPT_LOGPROBS, 500)
    harness = Harness()
    for request_id, top in enumerate([100, 100, None]):
        harness.add(request_id, [request_id] * 20, prompt_logprobs=top)
    assert harness.step().query_lens == [5, 1, 20]
    harness.drain()
    assert [len(harness.scores[request_id]) for request_id in (0, 1)] == [19, 19]


def test_lower_priority_numbers_run_first_and_then_earlier_arrivals():
    harness = Harness(rows=1)
    for request_id, priority in enumerate([1, 0, -5, 0]):
        harness.add(request_id, [1, 2], priority=priority)
    harness.drain()
    assert list(harness.ends) == [2, 1, 3, 0]


def test_the_least_urgent_sequence_is_the_one_preempted():
    harness = Harness({None: 8})
    harness.add(0, [1], max_tokens=28, priority=1)
    harness.step()
    harness.add(1, [2], max_tokens=28)
    harness.drain()
    assert list(harness.ends) == [1, 0] and harness.scheduler.stats.num_preemptions > 0


def test_an_abort_frees_pages_at_once_with_a_step_in_flight():
    harness = Harness()
    harness.add(0, [1] * 9, max_tokens=9)
    harness.step()
    assert harness.held() == [3] and harness.in_flight
    harness.scheduler.abort(0)
    assert harness.scheduler.take_outputs().stats.cache_usage == 0
    harness.drain()
    assert not harness.tokens and not harness.ends


@pytest.mark.parametrize(("length", "max_tokens"), [(0, 1), (1, 0), (30, 4), (120, 9)])
def test_a_request_that_can_never_run_is_refused(length, max_tokens):
    harness = Harness({None: 8 if length < 100 else 100})
    harness.add(0, [1] * length, max_tokens)
    harness.add(1, [1] * 30, 3)
    harness.drain()
    assert harness.ends == {0: "error", 1: "length"}


def test_no_step_is_scheduled_past_max_tokens():
    harness = Harness()
    harness.add(0, [1, 2], max_tokens=3)
    assert [bool(harness.step()) for _ in range(4)] == [True, True, True, False]


def test_only_the_same_salt_shares_a_prefix():
    harness = Harness()
    salts = [None, "", "None", "a", "\ud800"]
    for request_id, salt in enumerate(salts * 2):
        harness.add(request_id, [1] * 9, salt=salt)
    harness.drain()
    assert list(harness.cached.values()) == [0] * 5 + [8] * 5
    assert harness.scheduler.stats.prefix_cache_hits == 40


def test_the_least_recently_used_prefix_is_evicted_first_and_from_its_end():
    harness = Harness({None: 6})
    for request_id, (token, length) in enumerate([(1, 9), (2, 9), (1, 9), (3, 9), (1, 9), (2, 9)]):
        harness.add(request_id, [token] * length)
        harness.drain()
    assert list(harness.cached.values()) == [0, 0, 8, 0, 8, 4]


def test_a_window_frees_the_pages_behind_it_and_still_gives_prefix_hits():
    harness = Harness({None: 100, 8: 100}, budget=64)
    first = harness.add(0, [1, 2, 3] * 20, max_tokens=40)
    harness.step()
    for _ in range(38):
        harness.step()
        assert harness.held()[1] <= 3 < harness.held()[0]
    harness.drain()
    harness.add(1, first.prompt_token_ids + harness.tokens[0])
    harness.drain()
    assert harness.cached[1] == 96


def test_pages_of_a_request_whose_logits_were_not_finite_are_not_reused():
    harness = Harness()
    harness.add(0, [1] * 8 + [BAD], max_tokens=5)
    harness.drain()
    harness.add(1, [1] * 9)
    harness.drain()
    assert (harness.ends, harness.cached[1]) == ({0: "error", 1: "length"}, 0)


def test_the_scheduler_needs_no_torch():
    code = "import sys, nibble.engine.scheduler.scheduler; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
