"""Speculative decoding in a pipeline, where only the last stage has the proposer.

The first stage needs the drafts before the last one runs. So a verify step ends, and does not
begin, with proposing. Its result carries those drafts to rank 0, and the next `Step` has them.
"""

from collections.abc import Hashable, Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from nibble.engine.layers.decoder import Model
from nibble.engine.scheduler.step import ANY_TOKEN, CacheGroup, Limits, Masks, Result, Step
from nibble.engine.worker.runner.buckets import Bucket
from nibble.engine.worker.runner.cuda_graphs import Call
from nibble.engine.worker.runner.model_runner import ModelRunner, PendingResult, SampleVariant
from nibble.engine.worker.speculation import states
from nibble.engine.worker.speculation.lookahead import Lookahead
from nibble.engine.worker.speculation.proposer import Observation, Proposer, Speculation
from nibble.engine.worker.speculation.runner import (
    PendingVerification,
    SpeculativeRunner,
    VerifyBucket,
)


class RemoteProposer(Proposer):
    """The last stage's proposer as the other stages see it: they only pass its taps on."""

    def __init__(self, taps: tuple[int, ...] = ()) -> None:
        self.taps = taps

    def allocate(self, limits: Limits) -> None:
        pass

    def observe(self, step: Observation) -> None:
        raise RuntimeError("only the last stage observes")

    def propose(self, ahead: Lookahead, count: int) -> Tensor:
        raise RuntimeError("only the last stage proposes")


class _PendingDrafts(PendingVerification):
    """A row of `tokens` has K drafts for the next step, and then a `PendingVerification`'s."""

    def read(self) -> Result:
        assert self.tokens is not None
        count = self.tokens.shape[1] // 2 - 1
        result = PendingVerification.read(replace(self, tokens=self.tokens[:, count:]))
        return replace(result, drafts=self.tokens[:, :count].tolist())


class PipelinedSpeculativeRunner(SpeculativeRunner):
    def __init__(
        self,
        model: Model,
        limits: Limits,
        num_pages: Mapping[CacheGroup, int],
        padded: bool,
        speculation: Speculation,
    ) -> None:
        super().__init__(model, limits, num_pages, padded, speculation)
        self._drafts = self._masks.new_zeros(limits.max_num_seqs, speculation.max_drafts)

    def forward(self, step: Step, bucket: Bucket | None = None) -> None:
        super().forward(step, bucket)
        if step.drafts:
            drafts = np.zeros((len(step.drafts), self.speculation.max_drafts), np.int32)
            for row, own in zip(drafts, step.drafts, strict=True):
                row[: len(own)] = own
            self._drafts[: len(drafts)].copy_(self._upload(drafts))

    def sample(
        self, step: Step, masks: Masks | None = None, variant: SampleVariant | None = None
    ) -> PendingResult:
        if self.model.stage.is_last:
            return super().sample(step, _without_undrafted(step, masks), variant)
        if step.num_drafts:
            self._draft_inputs.upload(step, self._bucket, None, follows_verify=False)
            bucket = VerifyBucket(self._bucket.num_seqs, step.num_drafts)
            self.graphs.run(bucket, lambda: self._verify(bucket))
        return ModelRunner.sample(self, step)

    def _screens(self, num_tokens: int) -> bool:
        return False  # All stages must have the same buckets, and only the last has an LM head.

    def _graph_calls(self) -> dict[Hashable, Call]:
        calls = super()._graph_calls()
        if not self.model.stage.is_last:
            for bucket in self.buckets.small():
                del calls["observe", bucket]
        return calls

    def _launch_verify(
        self, step: Step, masks: Masks | None, variant: SampleVariant | None
    ) -> PendingResult:
        pending = super()._launch_verify(step, masks, variant)
        return _PendingDrafts(pending.tokens, pending.logprobs, [], pending.done)

    def _drafts_to_verify(self, ahead: Lookahead, bucket: VerifyBucket) -> Tensor:
        return self._drafts[: bucket.num_seqs, : bucket.num_drafts]

    def _verify(self, bucket: VerifyBucket) -> tuple[Tensor, ...]:
        decode = Bucket(bucket.num_seqs, bucket.num_seqs, True)
        if not self.model.stage.is_last:
            _, _, batch, _ = self._run_drafts(bucket)
            if self.limits.num_state_slots:
                kept = self._accepted.new_ones(bucket.num_seqs)
                self._pass_back(self.model.ranks.next_stage.broadcast(kept, source=1))
                write_slots = self._inputs.view("write_state_slots", bucket.num_seqs)
                commits = states.commits(batch, write_slots, kept)
                kept.zero_()  # `commits` asks for a launch before its own.
                for commit in commits:
                    commit()
            return ()
        outcome, tokens, logits = super()._verify(bucket)
        kept = outcome[:, -1].contiguous()
        if self.limits.num_state_slots:
            self._pass_back(kept)
        is_padding = self._inputs.view("seq_lens", bucket.num_seqs) == 0
        ahead = Lookahead(
            self._inputs.view("sampled_tokens", bucket.num_seqs),
            self._inputs.batch(decode, self.caches),
            kept.masked_fill(is_padding, 0),
            self._draft_inputs.view("rows", bucket.num_seqs),
            self.speculation.max_drafts + 1,
            self.limits.page_size,
        )
        drafts = self._valid_ids(self._proposer.propose(ahead, bucket.num_drafts))
        return torch.column_stack([drafts.int(), outcome]), tokens, logits

    def _pass_back(self, kept: Tensor) -> None:
        """Tell the stage before how many tokens each sequence keeps, for its recurrent states."""
        self.model.ranks.previous_stage.broadcast(kept, source=1)


def _without_undrafted(step: Step, masks: Masks | None) -> Masks | None:
    """Return masks under which a sequence without drafts accepts none of its zeros."""
    undrafted = {sample: ANY_TOKEN for sample, drafts in enumerate(step.drafts) if not drafts}
    if not undrafted:
        return masks
    masks = masks or Masks([], b"")
    return replace(masks, last_tokens=masks.last_tokens | undrafted)
