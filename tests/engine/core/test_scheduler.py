"""The scheduler and its pages, against a runner that checks every read of the cache."""

import random
import subprocess
import sys
from collections import defaultdict

import pytest

from nibble.engine import wire
from nibble.engine.core.scheduler import Scheduler
from nibble.engine.core.step import Limits, Result
from nibble.engine.protocol import Request, Sampling, TokenLogprobs

VOCAB = 5
BAD = 99  # after this token the logits are not finite


def next_token(tokens):
    return -1 if BAD in tokens else hash(tuple(tokens)) % VOCAB


def expected_output(request):
    tokens = list(request.prompt_token_ids)
    for _ in range(request.sampling.max_tokens):
        tokens.append(next_token(tokens))
        if tokens[-1] in request.sampling.stop_token_ids:
            break
    return tokens[len(request.prompt_token_ids) :]


class FakeRunner:
    """A slot of its cache holds all the tokens up to its own, as keys and values do in effect."""

    def __init__(self, limits, num_pages, tokens_per_draw):
        self.limits, self.num_pages, self.tokens_per_draw = limits, num_pages, tokens_per_draw
        self.table, self.slots, self.texts, self.drawn = {}, {}, {}, []

    def slot(self, group, row, position):
        index, offset = divmod(position, self.limits.page_size)
        cell = (group * self.limits.max_num_seqs + row) * self.limits.table_width + index
        assert 0 <= self.table[cell] < list(self.num_pages.values())[group]
        return group, self.table[cell], offset

    def run(self, step):
        step = wire.decode(wire.encode(step))
        assert sum(step.counts) == len(step.tokens) <= self.limits.max_num_batched_tokens
        assert len(set(step.rows)) == len(step.rows) and min(step.counts) > 0
        assert len(set(step.table_cells)) == len(step.table_cells)
        self.table.update(zip(step.table_cells, step.table_pages, strict=True))
        for new in step.admissions:
            self.texts[new.row] = new.prompt_ids + new.output_ids
        tokens = iter(self.drawn[~token] if token < 0 else token for token in step.tokens)
        chunks, written, contexts = (
            list(zip(step.rows, step.counts, step.lengths, strict=True)),
            {},
            [],
        )
        for row, count, length in chunks:
            self.texts[row][length - count : length] = [next(tokens) for _ in range(count)]
            for position in range(length - count, length):
                contexts.append(self.texts[row][: position + 1])
                for group in range(len(self.num_pages)):
                    assert self.slot(group, row, position) not in written
                    written[self.slot(group, row, position)] = contexts[-1]
        self.slots |= written
        for row, count, length in chunks:
            for group, window in enumerate(self.num_pages):
                for position in range(max(0, length - count + 1 - (window or 10**9)), length):
                    held = self.slots[self.slot(group, row, position)]
                    assert held == self.texts[row][: position + 1]

        draws = [self.draw(self.texts[step.rows[i]][: step.lengths[i]]) for i in step.draws]
        self.drawn = [max(0, draw[0]) for draw in draws]
        scores = [  # the "logprob" of a token is its position, and the "rank" its id
            [TokenLogprobs(len(contexts[s.first + i]), t, [], []) for i, t in enumerate(s.targets)]
            for s in step.scorings
        ]
        return Result(draws, [], scores)

    def draw(self, text):
        for _ in range(self.tokens_per_draw):
            text = [*text, next_token(text)]
        return text[-self.tokens_per_draw :]


class Harness:
    def __init__(self, pages=None, rows=4, budget=32, page_size=4, caching=True, tokens_per_draw=1):
        limits, pages = Limits(128, rows, budget, page_size), pages or {None: 100}
        self.scheduler = Scheduler(limits, pages, caching)
        self.runner = FakeRunner(limits, pages, tokens_per_draw)
        self.in_flight = None
        self.tokens, self.cached, self.scores, self.ends = defaultdict(list), {}, {}, {}

    def add(self, request_id, prompt, max_tokens=1, salt=None, priority=0, **sampling):
        request = Request(
            request_id, list(prompt), Sampling(max_tokens, **sampling), salt, priority
        )
        self.scheduler.add(request)
        return request

    def step(self, overlap=True):
        plan = self.scheduler.schedule()
        launched = plan and (plan, self.runner.run(plan.step))
        for done in (self.in_flight, None if overlap else launched):
            if done:
                self.scheduler.update(*done)
        self.in_flight = launched if overlap else None
        if report := self.scheduler.take_report():
            assert not self.ends.keys() & {*report.tokens, *report.finished, *report.errors}
            assert not self.cached.keys() & report.started.keys()
            for request_id, tokens in report.tokens.items():
                self.tokens[request_id] += tokens
            self.cached |= report.started
            self.scores |= report.prompt_logprobs
            self.ends |= report.finished | dict.fromkeys(report.errors, "error")
        return plan and plan.step

    def drain(self, overlap=True):
        for _ in range(20_000):
            self.step(overlap)
            if not self.scheduler.sequences and not self.in_flight:
                assert self.held() == [0] * len(self.held())
                return
        pytest.fail("a request never ended")

    def held(self):
        return [pool.size - pool.num_free for pool in self.scheduler.cache.pools]


@pytest.mark.parametrize("seed", range(150))
def test_under_any_traffic_every_request_ends_right_and_no_page_leaks(seed):
    rng = random.Random(seed)
    page_size, rows, overlap = rng.choice([1, 4, 8]), rng.randint(1, 6), rng.random() < 0.8
    windows = rng.choice([[None], [None, 6], [1, None], [9], [3, None, 17]])
    harness = Harness(
        {window: rng.choice([40, 64, 100, 400]) // page_size for window in windows},
        rows,
        budget=rng.randint(rows, 30),
        page_size=page_size,
        caching=rng.random() < 0.8,
        tokens_per_draw=rng.choice([1, 1, 1, 3]),
    )
    requests, aborted, texts = [], set(), [[]]
    for request_id in range(30):
        stem = rng.choice(texts)[: rng.randint(0, 40)]
        request = harness.add(
            request_id,
            stem + rng.choices(range(VOCAB), k=rng.randint(not stem, 12)),
            max_tokens=rng.randint(1, 25),
            salt=rng.choice([None, None, "a"]),
            priority=rng.choice([0, 0, -1, 1]),
            stop_token_ids=rng.choice([[], [], [0]]),
            prompt_logprobs=rng.choice([None, None, 0]),
        )
        requests.append(request)
        texts.append(request.prompt_token_ids + expected_output(request))
        for _ in range(rng.choice([0, 0, 1, 2, 9])):
            harness.step(overlap)
        if rng.random() < 0.2:
            aborted.add(victim := rng.randint(max(0, request_id - 5), request_id))
            harness.scheduler.abort(victim)
        if rng.random() < 0.03:
            harness.scheduler.cache.forget_prefixes()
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
                scores = [(one.logprob, one.rank) for one in harness.scores[request.id]]
                assert scores == list(enumerate(ids))[1:]
    for pool in harness.scheduler.cache.pools:
        assert sorted(pool.take() for _ in range(pool.size)) == list(range(pool.size))


def test_a_long_prompt_leaves_every_stream_its_token_whatever_its_priority():
    harness = Harness(budget=16)
    for request_id in range(3):
        harness.add(request_id, [request_id], max_tokens=50)
    harness.step()
    harness.add(3, [1] * 100, priority=-1)
    assert [sorted(harness.step().counts) for _ in range(7)] == [[1, 1, 1, 13]] * 7


def test_prompts_take_smaller_steps_only_while_a_stream_is_running():
    limits = Limits(400, 4, 64, 4, max_tokens_beside_streams=16)
    scheduler = Scheduler(limits, {None: 200}, prefix_caching=False)
    for request_id, length in enumerate([8, 300]):
        scheduler.add(Request(request_id, [1] * length, Sampling(max_tokens=3)))
    sizes = []
    for _ in range(4):
        plan = scheduler.schedule()
        scheduler.update(plan, Result([[0]] * len(plan.drawing), [], []))
        sizes.append(plan.step.counts)
    assert sizes == [[8, 56], [1, 15], [1, 15], [64]]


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
    assert list(harness.ends) == [1, 0] and harness.scheduler.load.num_preemptions > 0


def test_an_abort_frees_pages_at_once_with_a_step_in_flight():
    harness = Harness()
    harness.add(0, [1] * 9, max_tokens=9)
    harness.step()
    assert harness.held() == [3] and harness.in_flight
    harness.scheduler.abort(0)
    assert harness.scheduler.take_report().load.cache_usage == 0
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
    assert harness.scheduler.load.prefix_cache_hits == 40


def test_the_prefix_unused_for_longest_is_evicted_first_and_from_its_end():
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
    code = "import sys, nibble.engine.core.scheduler; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
