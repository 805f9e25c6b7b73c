"""The scheduler of a pipeline, which has a step in flight for each stage."""

import itertools
import time
from collections import deque

from nibble.engine.scheduler.draft_policy import DraftPolicy
from nibble.engine.scheduler.scheduler import Plan, Scheduler, only_decodes, record_outcomes
from nibble.engine.scheduler.sequence import Sequence
from nibble.engine.scheduler.step import Result, Step


class PipelineScheduler(Scheduler):
    """Spreads the decoding sequences over as many micro-batches as there are stages.

    The first stage embeds what the last one samples, so tokens and drafts pass through the host. A
    sequence is not scheduled while its sample is in flight, and so every length in a step is exact.
    The chunks of a prompt need no result, and follow each other through the stages.
    """

    def set_stages(self, count: int) -> None:
        self._num_stages = count
        self._sampling: set[Sequence] = set()  # those with a sample in flight
        self._policy_sizes: deque[int] = deque()  # for each step in flight; see `_record_step`

    def schedule(self) -> Plan | None:
        decoding = [
            seq for seq in self._running if seq.prompt_len < seq.num_known and not seq.paused
        ]
        ready = [seq for seq in decoding if seq not in self._sampling]
        share = -(-len(decoding) // self._num_stages)
        # With recurrent layers, each stage waits at the end of a verify step to learn how many
        # drafts were accepted. Such steps cannot overlap, so one takes all the sequences.
        is_serial = self.cache.states is not None
        self._held = self._sampling.union(ready[share:])
        size = len(decoding) if is_serial else len(ready[:share])
        count = self._num_drafts_to_verify(size)
        if count and is_serial and self._policy_sizes:
            return None
        plan = self._try_verify(ready[:size], count) if count else None
        if plan := plan or self.schedule_plain():
            self._sampling.update(plan.sampling_seqs)
            self._policy_sizes.append(size)
        return plan

    def update(self, plan: Plan, result: Result) -> None:
        super().update(plan, result)
        self._policy_sizes.popleft()
        self._sampling.difference_update(plan.sampling_seqs)
        for sample, seq in enumerate(plan.sampling_seqs):
            has_drafts = result.drafts and sample not in plan.cancelled_samples
            seq.drafts = result.drafts[sample] if has_drafts else []
            if seq.row is None:  # Another micro-batch may have preempted it during a verify step.
                seq.num_computed = 0

    def _num_drafts_to_verify(self, num_seqs: int) -> int:
        """Return the policy's choice, or 0 if there is a prompt to compute."""
        if not (self.draft_policy and num_seqs) or self.verify_candidates() is None:
            return 0
        prefills = any(seq.num_known > seq.num_computed + 1 for seq in self._running)
        return 0 if prefills else self.draft_policy.choose(num_seqs)

    def _try_verify(self, seqs: list[Sequence], count: int) -> Plan | None:
        """Plan a verify step. It ends with drafting for the next, which needs room too."""
        assert self.draft_policy
        ends = {seq: seq.num_known + count + 1 + self.draft_policy.max_drafts for seq in seqs}
        if not ends or max(ends.values()) > self._limits.max_model_len:
            return None
        if not self.cache.has_room(ends):
            return None
        plan = self.schedule_verify(ends, count)
        plan.step.drafts = [seq.drafts[:count] for seq in seqs]
        plan.undrafted_samples = {sample for sample, seq in enumerate(seqs) if not seq.drafts}
        return plan

    def _try_admit(self, seq: Sequence, step: Step) -> bool:
        return seq not in self._sampling and super()._try_admit(seq, step)

    def _record_step(self, policy: DraftPolicy, plan: Plan, result: Result) -> None:
        """Tell the policy how long a sequence waits for a step, at the size it was asked about."""
        step = plan.step
        if not only_decodes(step):
            return
        outcomes = list(zip(plan.sampling_seqs, result.tokens, strict=True))
        if step.num_drafts:  # A sequence's first verify step only fetches its drafts.
            pairs = zip(outcomes, step.drafts, strict=True)
            outcomes = [outcome for outcome, drafts in pairs if len(drafts) == step.num_drafts]
        outcomes = list(itertools.islice(itertools.cycle(outcomes), self._policy_sizes[0]))
        record_outcomes(policy, step, outcomes, time.perf_counter() - plan.scheduled_at)
