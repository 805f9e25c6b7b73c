"""The scheduler: it decides which tokens each step computes, and turns results into outputs."""

import bisect
import itertools
import time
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
from nibble.engine.scheduler.draft_policy import DraftPolicy
from nibble.engine.scheduler.host_tier import HostTier
from nibble.engine.scheduler.kv_cache import KVCacheManager
from nibble.engine.scheduler.kv_events import KVEventLog
from nibble.engine.scheduler.sequence import Sequence
from nibble.engine.scheduler.step import (
    Admission,
    CacheGroup,
    HostPool,
    Limits,
    PromptLogprobsSpan,
    Result,
    Step,
)

NOT_FINITE = (
    "the model's logits for this request are not finite; "
    "if it runs in float16, use --dtype bfloat16, which does not overflow"
)
# A step's prompt logprobs pass through pinned memory, 8 bytes for each top logprob. Chunks are
# shortened to stay within this many, but each sequence still gets one token.
MAX_PROMPT_LOGPROBS_PER_STEP = 1 << 22
_order = attrgetter("order")


@dataclass
class Plan:
    """A step, and the sequences to which its results belong. It stays on rank 0."""

    step: Step = field(default_factory=Step)
    sampling_seqs: list[Sequence] = field(default_factory=list)  # one for each sample
    prompt_logprobs_seqs: list[Sequence] = field(default_factory=list)  # one for each span
    cancelled_samples: set[int] = field(default_factory=set)  # samples whose results are ignored
    undrafted_samples: set[int] = field(default_factory=set)  # their masks rule out every draft
    budget_exhausted: bool = False  # the token budget has cut a chunk short
    sets_pace: bool = True  # False if it is padded further, to another replica's size
    scheduled_at: float = field(default_factory=time.perf_counter)


class Scheduler:
    """Continuous batching with chunked prefill, prefix caching and preemption.

    `schedule` may run one step ahead of `update`. With a `draft_policy`, a step in which every
    sequence decodes may be a verify step. Only another verify step runs ahead of one, so admission,
    prefill and preemption always work with exact lengths.
    """

    def __init__(
        self,
        limits: Limits,
        num_pages: Mapping[CacheGroup, int],
        prefix_caching: bool,
        draft_policy: DraftPolicy | None = None,
        host_pools: list[HostPool] | None = None,
    ) -> None:
        self.cache = KVCacheManager(limits, num_pages, prefix_caching)
        self.host_tier = HostTier(self.cache, host_pools) if host_pools else None
        self.sequences: dict[int, Sequence] = {}
        self._limits = limits
        self._running: list[Sequence] = []  # both are sorted by priority, then by arrival
        self._waiting: list[Sequence] = []
        self._held: set[Sequence] = set()  # those that a pipeline leaves out of this step
        self._free_rows = list(reversed(range(limits.max_running)))
        self._arrivals = itertools.count()
        # The waiting sequence that last did not fit, and each pool's free pages at that time.
        self._blocked: tuple[Sequence, list[int]] | None = None
        self._num_preemptions = self._num_queries = self._num_hits = 0
        self._outputs = EngineOutputs(SchedulerStats())
        self.draft_policy = draft_policy
        self._num_verifying = 0  # verify steps in flight
        self._updated_at = 0.0
        self._num_drafts = self._num_draft_tokens = 0
        self._num_accepted = [0] * draft_policy.max_drafts if draft_policy else []  # by position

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
        self._outputs.errors[request_id] = failure
        self.abort(request_id)

    def finish(self, seq: Sequence, reason: str) -> None:
        self._outputs.finished[seq.id] = reason
        self._end(seq)

    def reset_prefix_cache(self) -> None:
        self.cache.reset_prefix_cache()
        if self.host_tier:
            self.host_tier.evict_all()

    def start_event_log(self) -> KVEventLog:
        """Record KV events from now on. The caller takes them after every `schedule`."""
        pools, tier = self.cache.pools, self.host_tier
        group = next((index for index, pool in enumerate(pools) if pool.window is None), 0)
        host = tier.pools[group] if tier else None
        self.cache.events = KVEventLog(pools[group], host, self._limits.page_size)
        return self.cache.events

    def complete_transfers(self, count: int) -> None:
        """Note that the host tier's first `count` transfers are complete."""
        if self.host_tier and self.host_tier.complete(count):
            self._blocked = None

    def schedule(self) -> Plan | None:
        """Plan the next step. Return None if there is none, or a result must be read first."""
        if self.draft_policy and (seqs := self.verify_candidates()):
            count = self.draft_policy.choose(len(seqs))
            if count and (ends := self.room_to_verify(seqs)):
                return self.schedule_verify(ends, count)
        return None if self.is_verifying else self.schedule_plain()

    @property
    def is_verifying(self) -> bool:
        """Whether a verify step is in flight."""
        return self._num_verifying > 0

    def schedule_plain(self) -> Plan | None:
        """Plan a step that verifies no drafts. The caller has checked `is_verifying`."""
        plan, budget = Plan(), self._limits.max_num_batched_tokens
        if any(seq.prompt_len < seq.num_known < seq.max_len for seq in self._running):
            budget = min(budget, self._limits.max_tokens_while_decoding or budget)
        if self._schedule_running(plan, budget):
            self._schedule_waiting(plan, budget)
        if self.draft_policy and self.draft_policy.is_hopeless:
            plan.step.skips_draft_model = only_decodes(plan.step)
        return plan if plan.step.rows else None

    def cancel_sample(self, plan: Plan, sample: int) -> None:
        """Cancel a sample of the newest plan. A later step computes its input token again."""
        seq = plan.sampling_seqs[sample]
        plan.cancelled_samples.add(sample)
        seq.allocated_len = max(seq.allocated_len, seq.num_computed)  # that token has its page
        seq.num_known -= 1
        if not self.cache.states:
            seq.num_computed -= 1
        elif not self.cache.states.rewind(seq):
            self._preempt(seq)

    def update(self, plan: Plan, result: Result) -> None:
        if self.draft_policy:
            self._record_step(self.draft_policy, plan, result)
        if plan.step.num_drafts:
            self._confirm_lengths(plan, result)
        for seq, packed in zip(plan.prompt_logprobs_seqs, result.prompt_logprobs, strict=True):
            seq.prompt_logprobs.append(packed)
        for sample, seq in enumerate(plan.sampling_seqs):
            if not seq.ended and sample not in plan.cancelled_samples:
                self._append_tokens(seq, result.tokens[sample], result.logprobs.get(sample, []))

    @property
    def stats(self) -> SchedulerStats:
        stats = SchedulerStats(
            len(self._running),
            len(self._waiting),
            self.cache.usage,
            self._num_preemptions,
            self._num_queries,
            self._num_hits,
            num_drafts=self._num_drafts,
            num_draft_tokens=self._num_draft_tokens,
            num_accepted_per_position=list(self._num_accepted),
        )
        return self.host_tier.add_stats(stats) if self.host_tier else stats

    def take_outputs(self) -> EngineOutputs | None:
        """Return what has happened since the last call, or None if nothing has."""
        stats = self.stats
        outputs, self._outputs = self._outputs, EngineOutputs(stats)
        changed = outputs.tokens or outputs.scheduled or outputs.finished or outputs.errors
        return replace(outputs, stats=stats) if changed or outputs.stats != stats else None

    def verify_candidates(self) -> list[Sequence] | None:
        """Return the sequences that a verify step would hold, or None if one could be admitted."""
        waiting = itertools.islice(self._waiting, len(self._free_rows))
        first = next((seq for seq in waiting if not self._is_loading(seq)), None)
        if first and not self._is_blocked(first):
            return None
        return [seq for seq in self._running if seq.num_known < seq.max_len and not seq.paused]

    def room_to_verify(self, seqs: list[Sequence]) -> dict[Sequence, int] | None:
        """Return the length that each may reach, or None if that needs prefill or preemption."""
        policy = self.draft_policy
        if not policy or any(seq.num_known > seq.num_computed + 1 for seq in seqs):
            return None
        # A block drafter writes its whole block, however few of its drafts are verified.
        ends = {seq: seq.num_known + seq.num_unverified + policy.max_drafts for seq in seqs}
        fits = max(ends.values(), default=0) <= self._limits.max_model_len
        return ends if fits and self.cache.has_room(ends) else None

    def schedule_verify(self, ends: Mapping[Sequence, int], count: int) -> Plan:
        """Plan a step that verifies `count` drafts, with what `room_to_verify` has returned."""
        plan = Plan(Step(num_drafts=count))
        for seq, end in ends.items():
            if end > seq.allocated_len:
                self.cache.extend(seq, end, plan.step)
            self._add_chunk(plan, seq, seq.num_known)
            seq.num_unverified += count
        self._num_verifying += 1
        return plan

    def _confirm_lengths(self, plan: Plan, result: Result) -> None:
        """Add a verify step's accepted drafts to its sequences' lengths, and to the statistics."""
        self._num_verifying -= 1
        count = plan.step.num_drafts
        for sample, (seq, tokens) in enumerate(zip(plan.sampling_seqs, result.tokens, strict=True)):
            seq.num_unverified -= count
            if seq.ended or sample in plan.undrafted_samples:
                continue
            accepted = len(tokens) - 1
            seq.num_known += accepted
            seq.num_computed += accepted
            seq.chunk_start += accepted
            self._num_drafts += 1
            self._num_draft_tokens += count
            for position in range(accepted):
                self._num_accepted[position] += 1

    def _record_step(self, policy: DraftPolicy, plan: Plan, result: Result) -> None:
        started, self._updated_at = max(plan.scheduled_at, self._updated_at), time.perf_counter()
        if only_decodes(plan.step) and plan.sets_pace:
            outcomes = list(zip(plan.sampling_seqs, result.tokens, strict=True))
            record_outcomes(policy, plan.step, outcomes, self._updated_at - started)

    def _schedule_running(self, plan: Plan, budget: int) -> bool:
        """Schedule a chunk of every running sequence. Return False if any had to be preempted."""
        step, running = plan.step, self._running
        all_fit = True
        for index, seq in enumerate(running):  # preemption shortens the list from its end
            if seq.num_known >= seq.max_len or seq.paused or seq in self._held:
                continue  # its final token is in flight, or it waits for a grammar mask
            count = seq.num_known - seq.num_computed
            if count > 1:  # a prefill leaves one token of the budget to each sequence after it
                reserved = len(step.tokens) + len(running) - index - 1
                count = self._chunk_size(plan, seq, budget - reserved)
            length = seq.num_computed + count
            while length > seq.allocated_len and not self.cache.extend(seq, length, step):
                all_fit = False
                self._preempt(last := running[-1])
                if last is seq:
                    return False
            self._add_chunk(plan, seq, length)
        return all_fit

    def _chunk_size(self, plan: Plan, seq: Sequence, room: int) -> int:
        end = next((n for n in seq.checkpoint_lengths if n > seq.num_computed), seq.num_known)
        wanted = end - seq.num_computed
        top = seq.sampling.prompt_logprobs
        if top and seq.num_scheduled_prompt_logprobs < seq.num_prompt_logprobs:
            taken = sum(len(span.targets) * span.top for span in plan.step.prompt_logprobs)
            wanted = min(wanted, max(1, (MAX_PROMPT_LOGPROBS_PER_STEP - taken) // top))
        if wanted <= room:
            return wanted
        plan.budget_exhausted = True
        return self.cache.states.align_chunk(seq, room) if self.cache.states else room

    def _preempt(self, seq: Sequence) -> None:
        self._stop_running(seq)
        bisect.insort(self._waiting, seq, key=_order)
        self._num_preemptions += 1

    def _schedule_waiting(self, plan: Plan, budget: int) -> None:
        step, states = plan.step, self.cache.states
        # Sequences that wait for a mask, a checkpoint or a load are skipped. Each keeps a row.
        skipped = 0
        while skipped < min(len(self._waiting), len(self._free_rows)):
            seq = self._waiting[skipped]
            is_full = plan.budget_exhausted or len(step.tokens) >= budget
            if is_full and not self.host_tier:  # A load starts even if this step has no room.
                return
            if seq.paused or (states and states.is_checkpoint_planned(seq)) or self._load(seq):
                skipped += 1
                continue
            if is_full or not self._try_admit(seq, step):
                return
            seq.num_loads = 0
            del self._waiting[skipped]
            bisect.insort(self._running, seq, key=_order)
            if not seq.started:
                seq.start()
                self._outputs.scheduled[seq.id] = seq.num_computed
                self._num_queries += seq.prompt_len
                from_host = self.host_tier.count_hits(seq) if self.host_tier else 0
                self._num_hits += seq.num_computed - from_host
            prompt, output = seq.tokens[: seq.prompt_len], seq.tokens[seq.prompt_len :]
            step.admissions.append(Admission(self._free_rows.pop(), seq.sampling, prompt, output))
            length = seq.num_computed + self._chunk_size(plan, seq, budget - len(step.tokens))
            extended = self.cache.extend(seq, length, step)
            assert extended
            self._add_chunk(plan, seq, length)

    def _is_loading(self, seq: Sequence) -> bool:
        return self.host_tier is not None and self.host_tier.is_loading(seq)

    def _load(self, seq: Sequence) -> bool:
        """Return whether `seq` should wait for its prefix, which this may start to load."""
        if self.host_tier is None:
            return False
        return self._is_loading(seq) or (
            not self._is_blocked(seq) and self.host_tier.load_prefix(seq)
        )

    def _try_admit(self, seq: Sequence, step: Step) -> bool:
        # Looking up a long prompt is slow, so one that did not fit waits until there is more room.
        if self._is_blocked(seq):
            return False
        free = [pool.num_free for pool in self.cache.all_pools]
        admitted = self.cache.admit(seq, self._free_rows[-1], step)
        self._blocked = None if admitted else (seq, free)
        return admitted

    def _is_blocked(self, seq: Sequence) -> bool:
        if not self._blocked or self._blocked[0] is not seq:
            return False
        return all(map(le, (pool.num_free for pool in self.cache.all_pools), self._blocked[1]))

    def _add_chunk(self, plan: Plan, seq: Sequence, length: int) -> None:
        step, start = plan.step, seq.num_computed
        assert seq.row is not None
        if seq.num_scheduled_prompt_logprobs < seq.num_prompt_logprobs:
            self._add_prompt_logprobs(plan, seq, min(length, seq.num_prompt_logprobs))
        if self.cache.states:
            self.cache.states.advance(seq, step)
        step.tokens += seq.tokens[start:length]
        if length > len(seq.tokens):
            step.tokens.append(~seq.last_sample)
        seq.num_computed = length
        if length == seq.num_known:
            seq.num_known += 1
            seq.last_sample = len(step.sample_indices)
            step.sample_indices.append(len(step.rows))
            plan.sampling_seqs.append(seq)
            if seq.sampling.logprobs is not None:
                step.logprobs[seq.last_sample] = seq.sampling.logprobs
            if seq.matcher is not None and not seq.matcher.idle:
                step.has_masks = True
        elif length < len(seq.tokens):
            step.next_tokens[len(step.rows)] = seq.tokens[length]
        step.rows.append(seq.row)
        step.query_lens.append(length - start)
        step.seq_lens.append(length)

    def _add_prompt_logprobs(self, plan: Plan, seq: Sequence, end: int) -> None:
        if targets := seq.tokens[seq.num_scheduled_prompt_logprobs + 1 : end + 1]:
            first = len(plan.step.tokens) + seq.num_scheduled_prompt_logprobs - seq.num_computed
            plan.step.prompt_logprobs.append(
                PromptLogprobsSpan(first, targets, seq.sampling.prompt_logprobs or 0)
            )
            plan.prompt_logprobs_seqs.append(seq)
            seq.num_scheduled_prompt_logprobs = end

    def _append_tokens(
        self, seq: Sequence, tokens: list[int], logprobs: list[TokenLogprobs]
    ) -> None:
        outputs, before = self._outputs, len(seq.tokens)
        reason = None
        for token in tokens:
            if token < 0:
                outputs.errors[seq.id] = RequestFailure(NOT_FINITE)
                self._end(seq, corrupt=True)
                return
            seq.tokens.append(token)
            if token in seq.stop_ids or len(seq.tokens) == seq.max_len:
                reason = "stop" if token in seq.stop_ids else "length"
                break
        added = seq.tokens[before:]
        outputs.tokens.setdefault(seq.id, []).extend(added)
        if logprobs:
            top = seq.sampling.logprobs
            outputs.logprobs.setdefault(seq.id, []).extend(
                TokenLogprobs(one.logprob, one.rank, one.top_ids[:top], one.top_logprobs[:top])
                for one in logprobs[: len(added)]
            )
        if before == seq.prompt_len and seq.sampling.prompt_logprobs is not None:
            outputs.prompt_logprobs[seq.id], seq.prompt_logprobs = b"".join(seq.prompt_logprobs), []
        if reason:
            self.finish(seq, reason)

    def _end(self, seq: Sequence, corrupt: bool = False) -> None:
        seq.ended = True
        del self.sequences[seq.id]
        if seq.row is None:
            del self._waiting[bisect.bisect_left(self._waiting, seq.order, key=_order)]
        else:
            self._stop_running(seq, corrupt)

    def _stop_running(self, seq: Sequence, corrupt: bool = False) -> None:
        assert seq.row is not None
        del self._running[bisect.bisect_left(self._running, seq.order, key=_order)]
        self.cache.release(seq, corrupt)
        if corrupt and self.host_tier:
            self.host_tier.evict(seq.page_hashes)
        self._free_rows.append(seq.row)
        seq.row = None


def only_decodes(step: Step) -> bool:
    return len(step.tokens) == len(step.sample_indices) and not step.admissions


def record_outcomes(
    policy: DraftPolicy, step: Step, outcomes: list[tuple[Sequence, list[int]]], seconds: float
) -> None:
    """Tell the policy of a step in which each of these sequences gained these tokens."""
    accepted = [len(tokens) - 1 for seq, tokens in outcomes if not seq.is_constrained]
    policy.record(step.num_drafts, accepted, seconds, len(outcomes) - len(accepted))
