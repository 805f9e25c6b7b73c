"""The model runner with speculative decoding.

A verify step is one CUDA graph: propose, run the model over the drafts, sample, and let the
proposer observe. Any other step runs as it does without speculation, and is then observed.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from nibble.engine.layers.batch import Batch
from nibble.engine.layers.decoder import Model, Taps
from nibble.engine.scheduler.draft_policy import DraftPolicy
from nibble.engine.scheduler.step import ANY_TOKEN, CacheGroup, Limits, Masks, Result, Step
from nibble.engine.worker.runner import logprobs
from nibble.engine.worker.runner.buckets import Bucket, Buckets, round_up
from nibble.engine.worker.runner.cuda_graphs import Call
from nibble.engine.worker.runner.model_runner import ModelRunner, PendingResult, SampleVariant
from nibble.engine.worker.speculation import states
from nibble.engine.worker.speculation.accept import Acceptor
from nibble.engine.worker.speculation.inputs import DraftInputs
from nibble.engine.worker.speculation.lookahead import Lookahead
from nibble.engine.worker.speculation.proposer import Observation, Speculation

# A larger verify step is bound by arithmetic, so it gains little, and its logits take much memory.
MAX_VERIFY_TOKENS = 1024


@dataclass(frozen=True)
class VerifyBucket:
    """The padded size of a verify step, which decides its CUDA graph."""

    num_seqs: int
    num_drafts: int
    screened: bool = False  # whether the LM head computes only the logits that can affect a sample

    @property
    def num_tokens(self) -> int:
        return self.num_seqs * (1 + self.num_drafts)


class PendingVerification(PendingResult):
    """A verify step's results. A row of `tokens` has each position's, then how many are kept."""

    def read(self) -> Result:
        self.wait()
        assert self.tokens is not None
        tokens, width = [row[: row[-1]] for row in self.tokens.tolist()], self.tokens.shape[1] - 1
        result = Result(tokens)
        for indices, pieces in self.logprobs:
            for index, entry in zip(indices, logprobs.unpack(pieces), strict=True):
                result.logprobs.setdefault(index // width, []).append(entry)
        return result


class SpeculativeRunner(ModelRunner):
    def __init__(
        self,
        model: Model,
        limits: Limits,
        num_pages: Mapping[CacheGroup, int],
        padded: bool,
        speculation: Speculation,
    ) -> None:
        super().__init__(model, limits, num_pages, padded)
        self.speculation, self._proposer = speculation, speculation.proposer
        self._proposer.allocate(limits)
        self._draft_counts = {
            size: _draft_counts(speculation, limits, size) for size in self.buckets.sample_sizes
        }
        self._draft_inputs = DraftInputs(limits, self.device)
        self._acceptor = Acceptor(self._sampler, speculation)
        shape = round_up(limits.max_num_batched_tokens, 16), len(self._proposer.taps)
        self._states = self._hidden.new_zeros(*shape, model.hidden_size)
        # The drafts that each sample of the last verify step accepted. The last entry stays 0.
        self._accepted = self._masks.new_zeros(limits.max_num_seqs + 1)
        self._bucket = Bucket(1, 1, True)  # of the last step
        self._has_verified = False  # in the last step

    def draft_policy(self) -> DraftPolicy:
        """Return a policy for the scheduler that asks only for verify steps with a bucket."""
        speculation = self.speculation
        return DraftPolicy(self._draft_counts, speculation.max_drafts, speculation.adaptive)

    def verify_buckets(self) -> list[VerifyBucket]:
        """Return every bucket that a padded verify step can have, the smallest first."""
        buckets = [VerifyBucket(n, k) for n, counts in self._draft_counts.items() for k in counts]
        buckets += [replace(b, screened=True) for b in buckets if self._screens(b.num_tokens)]
        return sorted(buckets, key=lambda bucket: bucket.num_tokens)

    def forward(self, step: Step, bucket: Bucket | None = None) -> None:
        """Launch the forward pass, or only upload a verify step, which `sample` launches whole."""
        self._bucket = bucket = bucket or self.buckets.of(step)
        if step.num_drafts:
            self._inputs.upload(step, bucket)
        else:
            super().forward(step, bucket)
            self._proposer.admit(step.admissions)

    def sample(
        self, step: Step, masks: Masks | None = None, variant: SampleVariant | None = None
    ) -> PendingResult:
        follows_verify, self._has_verified = self._has_verified, step.num_drafts > 0
        if step.skips_draft_model and self._proposer.taps:
            return super().sample(step, masks, variant)
        self._draft_inputs.upload(step, self._bucket, masks, follows_verify)
        if step.num_drafts:
            return self._launch_verify(step, masks, variant)
        pending = super().sample(step, masks, variant)
        self.graphs.run(("observe", self._bucket), partial(self._observe, self._bucket))
        return replace(pending, done=self._record_event())

    def _screens(self, num_tokens: int) -> bool:
        """Whether a verify step may screen. Replicas' do not, as all must replay one graph."""
        return self.model.num_replicas == 1 and self._can_screen(num_tokens)

    def _graph_calls(self) -> dict[Hashable, Call]:
        calls: dict[Hashable, Call] = {
            bucket: partial(self._verify, bucket) for bucket in reversed(self.verify_buckets())
        }
        calls |= super()._graph_calls()
        for bucket in sorted(self.buckets.small(), reverse=True):
            calls["observe", bucket] = partial(self._observe, bucket)
        return calls

    def _run_model(self, tokens: Tensor, batch: Batch) -> Tensor:
        taps = Taps(self._proposer.taps, self._states[: len(tokens)])
        return self.model.forward(tokens, batch, taps)

    def _observe(self, bucket: Bucket) -> tuple[()]:
        """Show the proposer a step that verified nothing."""
        view, size = self._draft_inputs.view, bucket.num_seqs
        next_tokens = view("next_tokens", bucket.num_tokens + 1)  # Padding writes to the last.
        sampled = self._valid_ids(self._inputs.view("sampled_tokens", size))
        next_tokens[view("logits_indices", size)] = sampled
        observation = Observation(
            self._inputs.batch(bucket, self.caches),
            self._states[: bucket.num_tokens].flatten(1),
            next_tokens[:-1],
            view("rows", size),
            view("last", size),
            self._inputs.view("seq_lens", size),
        )
        self._proposer.observe(observation)
        return ()

    def _launch_verify(
        self, step: Step, masks: Masks | None, variant: SampleVariant | None
    ) -> PendingResult:
        size, width = self._bucket.num_seqs, step.num_drafts + 1
        variant = variant or self._variant_of(step, masks)
        # Screening sees all positions at once, before any of their tokens is counted for penalties.
        screened = (
            variant.screened
            and self._screens(size * width)
            and not variant.masked
            and not any(self._sampler.penalized[row] for row in step.rows)
        )
        bucket = VerifyBucket(size, step.num_drafts, screened)
        if masks and masks.samples:
            self._upload_masks(masks, size)
        else:
            self._masks[:size].fill_(-1)
        outcome, tokens, logits = self.graphs.run(bucket, partial(self._verify, bucket))
        counts = {i * width + j: top for i, top in step.logprobs.items() for j in range(width)}
        pieces = list(self._logprobs_of(logits, tokens, counts)) if self.returns_logprobs else []
        on_host = outcome[: len(step.rows)].to("cpu", non_blocking=True)
        return PendingVerification(on_host, pieces, [], self._record_event())

    def _verify(self, bucket: VerifyBucket) -> tuple[Tensor, ...]:
        """Return the rows of a `PendingVerification`, and each position's token and logits."""
        size, width = bucket.num_seqs, bucket.num_drafts + 1
        ahead, drafts, batch, hidden = self._run_drafts(bucket)
        rows, screen_for = self._inputs.view("sample_rows", size), None
        if bucket.screened:
            lengths = ahead.lengths[:width].T.flatten()
            screen_for = self._sampler.inputs(
                torch.column_stack([rows] * width).flatten(), lengths, None
            )
        logits = self.model.logits(hidden, screen_for)
        last_tokens = self._draft_inputs.view("last_tokens", size)[:, None]
        sampled, kept = self._acceptor.sample(
            logits.unflatten(0, (size, width)),
            drafts.masked_fill((drafts == last_tokens) | (last_tokens == ANY_TOKEN), -2),
            rows,
            ahead.lengths,
            self._masks[:size],
        )
        commits = states.commits(batch, self._inputs.view("write_state_slots", size), kept)
        tokens, accepted = self._valid_ids(sampled).flatten(), self._accepted[:size]
        torch.sub(kept, 1, out=accepted)
        last = accepted + torch.arange(0, len(tokens), width, dtype=kept.dtype, device=self.device)
        torch.index_select(tokens, 0, last, out=self._inputs.view("sampled_tokens", size))
        for commit in commits:
            commit()
        taps = self._states[: len(tokens)].flatten(1)
        self._proposer.observe(
            Observation(batch, taps, tokens, ahead.rows, last, ahead.positions + kept)
        )
        return torch.column_stack([sampled, kept]), tokens, logits

    def _run_drafts(self, bucket: VerifyBucket) -> tuple[Lookahead, Tensor, Batch, Tensor]:
        """Run the model over the drafts. Return them too, and last its hidden states."""
        size, width = bucket.num_seqs, bucket.num_drafts + 1
        ahead = self._look_ahead(Bucket(size, size, True))
        drafts = self._drafts_to_verify(ahead, bucket)
        batch = ahead.batch(0, width)
        if self.limits.num_state_slots:
            batch = states.without_writes(batch, width)
        hidden = self._run_model(torch.column_stack([ahead.tokens, drafts]).flatten(), batch)
        return ahead, drafts, batch, hidden

    def _drafts_to_verify(self, ahead: Lookahead, bucket: VerifyBucket) -> Tensor:
        return self._valid_ids(self._proposer.propose(ahead, bucket.num_drafts))

    def _look_ahead(self, decode: Bucket) -> Lookahead:
        view, size = self._draft_inputs.view, decode.num_seqs
        return Lookahead(
            self._inputs.tokens(decode),
            self._inputs.batch(decode, self.caches),
            self._accepted.index_select(0, view("previous_samples", size)),
            view("rows", size),
            self.speculation.max_drafts + 1,
            self.limits.page_size,
        )

    def _valid_ids(self, tokens: Tensor) -> Tensor:
        """Make tokens safe to embed. The sampler may give -1, and the compile pass anything."""
        return tokens.clamp(0, self.model.vocab_size - 1)


def run_lens(speculation: Speculation, limits: Limits) -> tuple[int, ...]:
    """Return the tokens that a sequence can have in a verify step, or in a block drafter's pass."""
    sizes = Buckets(limits, padded=True).sample_sizes
    counts = {count for size in sizes for count in _draft_counts(speculation, limits, size)}
    return tuple(count + 1 for count in sorted({*counts, speculation.max_drafts}))


def _draft_counts(speculation: Speculation, limits: Limits, num_seqs: int) -> list[int]:
    """Return the numbers of drafts that get a graph at a padded batch size: k, k / 2, ..., 1."""
    if speculation.max_drafts >= limits.max_model_len:
        return []
    room = min(MAX_VERIFY_TOKENS, limits.max_num_batched_tokens) // num_seqs - 1
    most = max(0, min(speculation.max_drafts, room))
    counts = [most >> halvings for halvings in range(most.bit_length())]
    return counts if speculation.adaptive else counts[:1]
