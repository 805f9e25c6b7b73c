"""A scheduler with a runner that has no model, and checks every read of the cache."""

import random
import struct
from collections import defaultdict, deque
from types import SimpleNamespace

import pytest

from nibble.engine.ipc import codec
from nibble.engine.ipc.protocol import Request, Sampling
from nibble.engine.scheduler.draft_policy import DraftPolicy
from nibble.engine.scheduler.scheduler import Scheduler
from nibble.engine.scheduler.step import CacheGroup, HostPool, Limits, Result

VOCAB = 5
BAD = 99  # after this token the logits are not finite
MATCHER = SimpleNamespace(idle=False, free_until=None)  # all that the scheduler reads of a grammar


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
    """A slot of its cache holds all the tokens up to its own, as keys and values do in effect.

    So does a recurrent state.
    """

    def __init__(self, limits, num_pages, max_drafts):
        self.limits, self.num_pages, self.max_drafts = limits, num_pages, max_drafts
        self.accepted, self.rng = [], random.Random(0)
        self.table, self.slots, self.texts, self.sampled = {}, {}, {}, []
        self.states = {-1: []}

    def slot(self, group, row, position):
        index, offset = divmod(position, self.limits.page_size)
        cell = (group * self.limits.max_num_seqs + row) * self.limits.table_width + index
        assert 0 <= self.table[cell] < list(self.num_pages.values())[group]
        return group, self.table[cell], offset

    def run(self, step, undrafted=()):
        step = codec.decode(codec.encode(step))
        assert sum(step.query_lens) == len(step.tokens) <= self.limits.max_num_batched_tokens
        assert len(set(step.rows)) == len(step.rows) and min(step.query_lens) > 0
        assert len(set(step.table_indices)) == len(step.table_indices)
        self.table.update(zip(step.table_indices, step.table_pages, strict=True))
        for new in step.admissions:
            self.texts[new.row] = new.prompt_ids + new.output_ids
        if step.num_drafts:
            self.accept_drafts(step, undrafted)
        else:
            assert not any(token < 0 and self.accepted[~token] for token in step.tokens)
            self.accepted = [0] * len(step.sample_indices)
        tokens = iter(self.sampled[~token] if token < 0 else token for token in step.tokens)
        chunks, written, contexts = (
            list(zip(step.rows, step.query_lens, step.seq_lens, strict=True)),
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
            for group, window in enumerate(each.window for each in self.num_pages):
                for position in range(max(0, length - count + 1 - (window or 10**9)), length):
                    held = self.slots[self.slot(group, row, position)]
                    assert held == self.texts[row][: position + 1]
        if self.limits.num_state_slots:
            self.recur(step)

        texts = [self.texts[step.rows[i]][: step.seq_lens[i]] for i in step.sample_indices]
        samples = [
            [*text[len(text) - accepted :], next_token(text)]
            for text, accepted in zip(texts, self.accepted, strict=True)
        ]
        self.sampled = [max(0, sample[-1]) for sample in samples]
        scores = [  # the "logprob" of a token is its position, and the "rank" its id
            b"".join(
                struct.pack("=fi", len(contexts[s.first + i]), t) for i, t in enumerate(s.targets)
            )
            for s in step.prompt_logprobs
        ]
        return Result(samples, {}, scores)

    def recur(self, step):
        assert len(set(step.write_state_slots)) == len(step.write_state_slots)
        chunks = (
            step.rows,
            step.query_lens,
            step.seq_lens,
            step.read_state_slots,
            step.write_state_slots,
        )
        for row, count, length, source, target in zip(*chunks, strict=True):
            assert 0 <= target < self.limits.num_state_slots
            assert source == target or source not in step.write_state_slots
            assert self.states[source] == self.texts[row][: length - count]
            self.states[target] = self.texts[row][:length]

    def accept_drafts(self, step, undrafted):
        """Rewrite a verify step as chunks of its accepted tokens, and spoil the later slots."""
        assert step.sample_indices == list(range(len(step.tokens))) and not step.admissions
        tokens, accepted = [], []
        for i, (row, token) in enumerate(zip(step.rows, step.tokens, strict=True)):
            start = step.seq_lens[i] - 1 + (self.accepted[~token] if token < 0 else 0)
            text = [*self.texts[row][:start], self.sampled[~token] if token < 0 else token]
            count = 0 if i in undrafted or BAD in text else self.rng.randint(0, step.num_drafts)
            for _ in range(count):
                text.append(next_token(text))
            assert start + self.max_drafts < self.limits.max_model_len
            for position in range(start, start + self.max_drafts + 1):
                for group in range(len(self.num_pages)):
                    self.slots[self.slot(group, row, position)] = "rejected"
            tokens += text[start:]
            accepted.append(count)
            step.query_lens[i], step.seq_lens[i] = count + 1, len(text)
        step.tokens, self.accepted = tokens, accepted


class FakeCopier:
    """Runs transfers in order, a page at a time, as early or as late as the steps allow."""

    def __init__(self, runner):
        self.runner, self.rng = runner, random.Random(0)
        self.host, self.queue = {}, deque()
        self.num_launched = self.num_complete = 0
        self.speed = 10**9  # the most pages that it copies between two steps

    def run(self, transfer):
        transfer = codec.decode(codec.encode(transfer))
        for copy, pools in [(self.store, transfer.stores), (self.load, transfer.loads)]:
            for pool, pages in enumerate(pools):
                self.queue += [(copy, pool, *pair) for pair in pages.items()]
        if transfer.has_copies:
            self.num_launched += 1
            self.queue.append(None)
        assert transfer.wait_for <= self.num_launched
        while self.num_complete < transfer.wait_for:
            self.copy_next()

    def advance(self):
        for _ in range(min(len(self.queue), self.rng.randint(0, self.speed))):
            self.copy_next()

    def copy_next(self):
        if entry := self.queue.popleft():
            entry[0](*entry[1:])
        else:
            self.num_complete += 1

    def cells(self, pool, page):
        if pool == len(self.runner.num_pages):
            return self.runner.states, [page]
        return self.runner.slots, [(pool, page, i) for i in range(self.runner.limits.page_size)]

    def store(self, pool, host, device):
        memory, cells = self.cells(pool, device)
        self.host[pool, host] = [memory[cell] for cell in cells]

    def load(self, pool, host, device):
        memory, cells = self.cells(pool, device)
        memory.update(zip(cells, self.host[pool, host], strict=True))


class Harness:
    scheduler_class = Scheduler

    def __init__(
        self,
        pages=None,
        rows=4,
        budget=32,
        page_size=4,
        caching=True,
        drafts=0,
        slots=0,
        context=128,
        host=None,
    ):
        limits = Limits(context, rows, budget, page_size, num_state_slots=slots)
        by_window = pages or {None: 100}
        pages = {CacheGroup(f"window_{size}", size): count for size, count in by_window.items()}
        self.policy = DraftPolicy({rows: [drafts]}, drafts, adaptive=False) if drafts else None
        host_pools = host and [HostPool(size, 1) for size in host]
        self.scheduler = self.scheduler_class(limits, pages, caching, self.policy, host_pools)
        self.runner = FakeRunner(limits, pages, drafts)
        self.copier = FakeCopier(self.runner)
        self.after_schedule = lambda: None
        self.in_flight = None
        self.is_late = lambda: False  # whether a grammar's mask is
        self.num_steps = 0
        self.tokens, self.cached, self.scores, self.ends = defaultdict(list), {}, {}, {}

    def add(
        self, request_id, prompt, max_tokens=1, salt=None, priority=0, matcher=None, **sampling
    ):
        request = Request(
            request_id, list(prompt), Sampling(max_tokens, **sampling), salt, priority
        )
        self.scheduler.add(request, matcher)
        return request

    def schedule(self):
        self.scheduler.complete_transfers(self.copier.num_complete)
        plan, tier = self.scheduler.schedule(), self.scheduler.host_tier
        if tier and (transfer := tier.take_transfer()):
            self.copier.run(transfer)
        self.copier.advance()
        self.after_schedule()
        return plan

    def step(self, overlap=True):
        plan = self.schedule()
        for sample, seq in enumerate(plan.sampling_seqs if plan else []):
            if seq.matcher and not seq.matcher.idle:
                plan.undrafted_samples.add(sample)
        launched = plan and (plan, self.runner.run(plan.step, plan.undrafted_samples))
        self.num_steps += bool(plan)
        if self.in_flight:
            self.scheduler.update(*self.in_flight)
        for sample, seq in enumerate(plan.sampling_seqs if plan else []):
            if seq.matcher and not seq.matcher.idle and not seq.ended and self.is_late():
                self.scheduler.cancel_sample(plan, sample)
        if launched and not overlap:
            self.scheduler.update(*launched)
        self.in_flight = launched if overlap else None
        self.read_outputs()
        return plan and plan.step

    def read_outputs(self):
        if report := self.scheduler.take_outputs():
            assert not self.ends.keys() & {*report.tokens, *report.finished, *report.errors}
            assert not self.cached.keys() & report.scheduled.keys()
            for request_id, tokens in report.tokens.items():
                self.tokens[request_id] += tokens
            self.cached |= report.scheduled
            for request_id, packed in report.prompt_logprobs.items():
                self.scores[request_id] = list(struct.iter_unpack("=fi", packed))
            self.ends |= report.finished | dict.fromkeys(report.errors, "error")

    def drain(self, overlap=True):
        for _ in range(20_000):
            self.step(overlap)
            tier = self.scheduler.host_tier
            if not (self.scheduler.sequences or self.in_flight or (tier and tier.is_busy)):
                assert self.held() == [0] * len(self.held())
                return
        pytest.fail("a request never ended")

    @property
    def pools(self):
        tier = self.scheduler.host_tier
        return [*self.scheduler.cache.all_pools, *(tier.pools if tier else [])]

    def held(self):
        return [pool.size - pool.num_free + pool.num_promised for pool in self.pools]
