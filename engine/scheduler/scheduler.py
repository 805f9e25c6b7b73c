"""Decides which tokens each step computes, and turns the results into reports."""

import bisect
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from operator import attrgetter, le

from nibble.engine.grammar.matcher import Matcher
from nibble.engine.ipc.protocol import (
    EngineOutputs,
    Request,
    RequestFailure,
    SchedulerStats,
    TokenLogprobs,
)
from nibble.engine.scheduler.kv_cache import PagedCache
from nibble.engine.scheduler.sequence import Sequence
from nibble.engine.scheduler.step import Admission, CacheGroup, Limits, Result, Scoring, Step

NOT_FINITE = (
    "the model's logits for this request are not finite; "
    "if it runs in float16, use --dtype bfloat16, which does not overflow"
)
_order = attrgetter("order")


@dataclass
class Plan:
    """A step, and whose its results are."""

    step: Step = field(default_factory=Step)
    drawing: list[Sequence] = field(default_factory=list)
    scored: list[Sequence] = field(default_factory=list)
    withdrawn: set[int] = field(default_factory=set)  # draws whose results are void
    full: bool = False  # the budget has cut a chunk short


class Scheduler:
    """`schedule` may run one step ahead of `update`."""

    def __init__(
        self, limits: Limits, num_pages: Mapping[CacheGroup, int], prefix_caching: bool
    ) -> None:
        self.cache = PagedCache(limits, num_pages, prefix_caching)
        self.sequences: dict[int, Sequence] = {}
        self._limits = limits
        self._running: list[Sequence] = []  # both by priority, then by arrival
        self._waiting: list[Sequence] = []
        self._free_rows = list(reversed(range(limits.max_running)))
        self._arrivals = itertools.count()
        self._blocked: tuple[Sequence, list[int]] | None = None  # and the free pages it met
        self._num_preemptions = self._num_queries = self._num_hits = 0
        self._report = EngineOutputs(SchedulerStats())

    def add(self, request: Request, matcher: Matcher | None = None) -> None:
        seq = Sequence(request, next(self._arrivals), matcher)
        if not 0 < seq.prompt_len < seq.max_len:
            self.fail(seq.id, "a request needs at least one token of prompt and one of output")
        elif seq.max_len > self._limits.max_model_len or not self.cache.could_hold(seq.max_len - 1):
            self.fail(
                seq.id,
                f"{seq.prompt_len} tokens of prompt and {seq.sampling.max_tokens} of output do not "
                "fit the context or the KV cache; shorten the prompt or lower max_tokens",
            )
        else:
            self.sequences[seq.id] = seq
            bisect.insort(self._waiting, seq, key=_order)

    def abort(self, request_id: int) -> None:
        if seq := self.sequences.get(request_id):
            self._end(seq)

    def fail(self, request_id: int, reason: str | RequestFailure) -> None:
        failure = RequestFailure(reason) if isinstance(reason, str) else reason
        self._report.errors[request_id] = failure
        self.abort(request_id)

    def finish(self, seq: Sequence, reason: str) -> None:
        self._report.finished[seq.id] = reason
        self._end(seq)

    def schedule(self) -> Plan | None:
        plan, budget = Plan(), self._limits.max_num_batched_tokens
        if any(seq.prompt_len < seq.num_known < seq.max_len for seq in self._running):
            budget = min(budget, self._limits.max_tokens_beside_streams or budget)
        if self._advance_running(plan, budget):
            self._admit_waiting(plan, budget)
        return plan if plan.step.rows else None

    def withdraw(self, plan: Plan, draw: int) -> None:
        """Take back a draw of the newest plan. A later step computes the token before it again."""
        seq = plan.drawing[draw]
        plan.withdrawn.add(draw)
        seq.settled_len = max(seq.settled_len, seq.num_computed)  # that token has its page
        seq.num_known -= 1
        if not self.cache.states:
            seq.num_computed -= 1
        elif not self.cache.states.rewind(seq):
            self._preempt(seq)

    def update(self, plan: Plan, result: Result) -> None:
        step = plan.step
        for seq, scores in zip(plan.scored, result.scores, strict=True):
            seq.scores += scores
        for draw, seq in enumerate(plan.drawing):
            if seq.ended or draw in plan.withdrawn:
                continue
            # A draw is stale if the step before gave several tokens, and so passed its position.
            if len(seq.tokens) == step.lengths[step.draws[draw]]:
                logprobs = [] if seq.sampling.logprobs is None else result.logprobs[draw]
                self._append(seq, result.tokens[draw], logprobs)

    @property
    def stats(self) -> SchedulerStats:
        return SchedulerStats(
            len(self._running),
            len(self._waiting),
            self.cache.usage,
            self._num_preemptions,
            self._num_queries,
            self._num_hits,
        )

    def take_report(self) -> EngineOutputs | None:
        """What has happened since the last report, if anything."""
        stats = self.stats
        report, self._report = self._report, EngineOutputs(stats)
        news = report.tokens or report.scheduled or report.finished or report.errors
        return replace(report, stats=stats) if news or report.stats != stats else None

    def _advance_running(self, plan: Plan, budget: int) -> bool:
        """Give every running sequence its chunk. False if the cache was too full for that."""
        step, running = plan.step, self._running
        roomy = True
        for index, seq in enumerate(running):  # preemption shortens the list from its end
            if seq.num_known >= seq.max_len or seq.paused:
                continue  # its last token is on the way, or its mask
            count = seq.num_known - seq.num_computed
            if count > 1:  # a prompt leaves one token of the budget to each sequence behind it
                spoken_for = len(step.tokens) + len(running) - index - 1
                count = self._chunk_size(plan, seq, budget - spoken_for)
            length = seq.num_computed + count
            while length > seq.settled_len and not self.cache.extend(seq, length, step):
                roomy = False
                self._preempt(last := running[-1])
                if last is seq:
                    return False
            self._add_chunk(plan, seq, length)
        return roomy

    def _chunk_size(self, plan: Plan, seq: Sequence, room: int) -> int:
        end = next((stop for stop in seq.stops if stop > seq.num_computed), seq.num_known)
        wanted = end - seq.num_computed
        if wanted <= room:
            return wanted
        plan.full = True
        return self.cache.states.trim(seq, room) if self.cache.states else room

    def _preempt(self, seq: Sequence) -> None:
        self._vacate(seq)
        bisect.insort(self._waiting, seq, key=_order)
        self._num_preemptions += 1

    def _admit_waiting(self, plan: Plan, budget: int) -> None:
        step, states = plan.step, self.cache.states
        passed = 0  # these will do better in a later step, and a row is kept for each
        while passed < min(len(self._waiting), len(self._free_rows)):
            seq = self._waiting[passed]
            if plan.full or len(step.tokens) >= budget:
                return
            if seq.paused or (states and states.is_coming(seq)):
                passed += 1
                continue
            if not self._take_pages(seq, step):
                return
            del self._waiting[passed]
            bisect.insort(self._running, seq, key=_order)
            prompt, output = seq.tokens[: seq.prompt_len], seq.tokens[seq.prompt_len :]
            step.admissions.append(Admission(self._free_rows.pop(), seq.sampling, prompt, output))
            if not seq.started:
                seq.started = True
                self._report.scheduled[seq.id] = seq.num_computed
                self._num_queries += seq.prompt_len
                self._num_hits += seq.num_computed
            length = seq.num_computed + self._chunk_size(plan, seq, budget - len(step.tokens))
            extended = self.cache.extend(seq, length, step)
            assert extended
            self._add_chunk(plan, seq, length)

    def _take_pages(self, seq: Sequence, step: Step) -> bool:
        free = [pool.num_free for pool in self.cache.all_pools]
        # Looking up a long prompt is slow, so one that did not fit waits until there is more room.
        if self._blocked and self._blocked[0] is seq and all(map(le, free, self._blocked[1])):
            return False
        admitted = self.cache.admit(seq, self._free_rows[-1], step)
        self._blocked = None if admitted else (seq, free)
        return admitted

    def _add_chunk(self, plan: Plan, seq: Sequence, length: int) -> None:
        step, start = plan.step, seq.num_computed
        assert seq.row is not None
        if seq.num_scored < seq.num_to_score:
            self._add_scoring(plan, seq, min(length, seq.num_to_score))
        if self.cache.states:
            self.cache.states.advance(seq, step)
        step.tokens += seq.tokens[start:length]
        if length > len(seq.tokens):
            step.tokens.append(~seq.draw)
        seq.num_computed = length
        if length == seq.num_known:
            seq.num_known += 1
            seq.draw = len(step.draws)
            step.draws.append(len(step.rows))
            plan.drawing.append(seq)
            if seq.sampling.logprobs is not None:
                step.logprobs = max(step.logprobs or 0, seq.sampling.logprobs)
            if seq.matcher is not None:
                step.masked = True
        step.rows.append(seq.row)
        step.counts.append(length - start)
        step.lengths.append(length)

    def _add_scoring(self, plan: Plan, seq: Sequence, end: int) -> None:
        if targets := seq.tokens[seq.num_scored + 1 : end + 1]:
            first = len(plan.step.tokens) + seq.num_scored - seq.num_computed
            plan.step.scorings.append(Scoring(first, targets, seq.sampling.prompt_logprobs or 0))
            plan.scored.append(seq)
            seq.num_scored = end

    def _append(self, seq: Sequence, tokens: list[int], logprobs: list[TokenLogprobs]) -> None:
        report, before = self._report, len(seq.tokens)
        reason = None
        for token in tokens:
            if token < 0:
                report.errors[seq.id] = RequestFailure(NOT_FINITE)
                self._end(seq, spoiled=True)
                return
            seq.tokens.append(token)
            if token in seq.stop_ids or len(seq.tokens) == seq.max_len:
                reason = "stop" if token in seq.stop_ids else "length"
                break
        added = seq.tokens[before:]
        seq.num_known = max(seq.num_known, len(seq.tokens))
        report.tokens.setdefault(seq.id, []).extend(added)
        if logprobs:
            top = seq.sampling.logprobs
            report.logprobs.setdefault(seq.id, []).extend(
                TokenLogprobs(one.logprob, one.rank, one.top_ids[:top], one.top_logprobs[:top])
                for one in logprobs[: len(added)]
            )
        if before == seq.prompt_len and seq.sampling.prompt_logprobs is not None:
            report.prompt_logprobs[seq.id], seq.scores = seq.scores, []
        if reason:
            self.finish(seq, reason)

    def _end(self, seq: Sequence, spoiled: bool = False) -> None:
        seq.ended = True
        del self.sequences[seq.id]
        if seq.row is None:
            del self._waiting[bisect.bisect_left(self._waiting, seq.order, key=_order)]
        else:
            self._vacate(seq, spoiled)

    def _vacate(self, seq: Sequence, spoiled: bool = False) -> None:
        assert seq.row is not None
        del self._running[bisect.bisect_left(self._running, seq.order, key=_order)]
        self.cache.release(seq, spoiled)
        self._free_rows.append(seq.row)
        seq.row = None
