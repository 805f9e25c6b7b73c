"""The model runner: it runs steps on one rank's device. Only `PendingResult.wait` ever blocks."""

import copy
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nibble.engine.layers.batch import Batch
from nibble.engine.layers.decoder import Model
from nibble.engine.scheduler.step import CacheGroup, Limits, Masks, PromptLogprobsSpan, Result, Step
from nibble.engine.worker.runner import logprobs
from nibble.engine.worker.runner.buckets import Bucket, Buckets
from nibble.engine.worker.runner.caches import allocate_caches, zeros
from nibble.engine.worker.runner.cuda_graphs import Call, CudaGraphs
from nibble.engine.worker.runner.input_buffers import InputBuffers
from nibble.engine.worker.runner.logprobs import Piece
from nibble.engine.worker.runner.sampler import Sampler

PROMPT_LOGPROBS_ROWS = 128  # rows of logits at a time: a whole prompt's would take gigabytes


@dataclass(frozen=True)  # As a tuple, it could equal a `Bucket`, and replay that one's graph.
class SampleVariant:
    """What decides the launches of the LM head and the sampler, and so their CUDA graph."""

    size: int  # the padded number of samples
    masked: bool  # whether any of them has a grammar's mask
    screened: bool  # whether the LM head computes only the logits that can affect a sample
    sharded: bool = False  # whether the ranks gather a few candidates, and not their logits


@dataclass(frozen=True)
class PendingResult:
    """A launched step's results, whose copies to the host may still be in flight."""

    tokens: Tensor | None
    logprobs: list[tuple[list[int], list[Piece]]]  # groups of samples, each with its results
    prompt_logprobs: list[list[Piece]]  # for each span
    done: torch.cuda.Event | None

    @property
    def is_done(self) -> bool:
        return self.done is None or self.done.query()

    def wait(self) -> None:
        """Wait until the step has finished. The host waits for the device nowhere else."""
        if self.done is not None:
            self.done.synchronize()

    def checksum(self) -> int:
        """Wait for the step, and return a checksum of its sampled tokens."""
        self.wait()
        return 0 if self.tokens is None else zlib.crc32(self.tokens.numpy().tobytes())

    def read(self) -> Result:
        self.wait()
        tokens = [] if self.tokens is None else self.tokens[:, None].tolist()
        by_sample = {
            sample: [entry]
            for samples, pieces in self.logprobs
            for sample, entry in zip(samples, logprobs.unpack(pieces), strict=True)
        }
        by_span = [logprobs.pack(pieces) for pieces in self.prompt_logprobs]
        return Result(tokens, by_sample, by_span)


class ModelRunner:
    """Owns the caches, the input buffers, the sampler and the CUDA graphs of one rank.

    A step is `forward` and then `sample`. They are separate graphs, so that grammar masks can be
    computed while the forward pass runs.
    """

    def __init__(
        self, model: Model, limits: Limits, num_pages: Mapping[CacheGroup, int], padded: bool
    ) -> None:
        self.model, self.device = model, model.backend.device
        self.limits, self.num_pages = limits, num_pages
        self.buckets, self.graphs = Buckets(limits, padded), CudaGraphs()
        dtype = model.backend.dtype
        self.cache_stacks = allocate_caches(
            model.cache_specs, limits, num_pages, dtype, self.device
        )
        self.caches = {
            name: cache
            for stack in self.cache_stacks
            for name, cache in zip(stack.names, stack.tensor, strict=True)
        }
        self._inputs = InputBuffers(limits, list(num_pages), self.device)
        self._sampler = Sampler(limits.max_num_seqs, model.vocab_size, model.backend)
        # Each sample's final hidden state, which `forward` writes and `sample` reads.
        self._hidden = zeros((limits.max_num_seqs, model.hidden_size), dtype, self.device)
        mask_shape = limits.max_num_seqs, -(-model.vocab_size // 32)
        self._masks = zeros(mask_shape, torch.int32, self.device)
        self.returns_logprobs = True  # only rank 0's are read
        self._prompt_logprobs: list[list[Piece]] = []

    def forward(self, step: Step, bucket: Bucket | None = None) -> None:
        """Launch the forward pass. Warm-up passes a `bucket` to pad the step further."""
        bucket = bucket or self.buckets.of(step)
        self._inputs.upload(step, bucket)
        (hidden,) = self.graphs.run(bucket, partial(self._forward, bucket))
        if not self.model.stage.is_last:
            return
        self._prompt_logprobs = [
            list(self._prompt_logprobs_of(hidden, span)) for span in step.prompt_logprobs
        ]
        if step.admissions:  # only now, so that the device is busy meanwhile
            self._sampler.admit(
                [(new.row, new.sampling, new.prompt_ids, new.output_ids) for new in step.admissions]
            )

    def sample(
        self, step: Step, masks: Masks | None = None, variant: SampleVariant | None = None
    ) -> PendingResult:
        """Launch the LM head and the sampler after `forward`. Warm-up chooses the `variant`."""
        if custom := self.model.ranks.attention.custom:
            custom.check()
        tokens = None
        sample_logprobs = []
        if self.model.stage.is_last and (count := len(step.sample_indices)):
            variant = variant or self._variant_of(step, masks)
            if masks and variant.masked:
                self._upload_masks(masks, variant.size)
            sampled_tokens, logits = self.graphs.run(variant, partial(self._sample, variant))
            if step.logprobs and self.returns_logprobs:
                sample_logprobs = list(self._logprobs_of(logits, sampled_tokens, step.logprobs))
            tokens = sampled_tokens[:count].to("cpu", non_blocking=True)
        return PendingResult(tokens, sample_logprobs, self._prompt_logprobs, self._record_event())

    def sample_variants(self) -> list[SampleVariant]:
        """Return every variant that a padded step can have, the smallest first."""
        kinds = [(False, False), (True, False)]  # whether it is masked, and whether sharded
        if self.model.embedding.samples_shards:
            kinds.append((False, True))
        return [
            SampleVariant(size, masked, screened, sharded)
            for size in self.buckets.sample_sizes
            for screened in (False, True)
            for masked, sharded in kinds
            if self.model.stage.is_last and (not screened or self._can_screen(size))
        ]

    def captures(self) -> list[Callable[[], None]]:
        """Return a call for each CUDA graph that captures it, in the order in which to run them."""
        return [partial(self.graphs.capture, *item) for item in self._graph_calls().items()]

    def with_distinct_blocks(self) -> "ModelRunner":
        """Return a runner for `Model.with_distinct_blocks` with our buffers and no graphs."""
        short = copy.copy(self)
        short.model, short.graphs = self.model.with_distinct_blocks(), CudaGraphs()
        return short

    def _graph_calls(self) -> dict[Hashable, Call]:
        calls: dict[Hashable, Call] = {}
        for bucket in sorted(self.buckets.small(), reverse=True):
            calls[bucket] = partial(self._forward, bucket)
        for variant in reversed(self.sample_variants()):
            calls[variant] = partial(self._sample, variant)
        return calls

    def _record_event(self) -> torch.cuda.Event | None:
        if self.device.type != "cuda":
            return None
        event = torch.cuda.Event()
        event.record()
        return event

    def _run_model(self, tokens: Tensor, batch: Batch) -> Tensor:
        return self.model.forward(tokens, batch)

    def _forward(self, bucket: Bucket) -> tuple[Tensor]:
        inputs = self._inputs
        hidden = self._run_model(inputs.tokens(bucket), inputs.batch(bucket, self.caches))
        last = self._inputs.view("logits_indices", bucket.num_seqs)
        torch.index_select(hidden, 0, last, out=self._hidden[: bucket.num_seqs])
        return (hidden,)

    def _variant_of(self, step: Step, masks: Masks | None) -> SampleVariant:
        size = self.buckets.sample_size(len(step.sample_indices))
        screened = (
            self._can_screen(size)
            and not step.logprobs
            and all(self._sampler.screenable[step.rows[index]] for index in step.sample_indices)
        )
        masked = bool(masks and masks.samples)
        sharded = (
            self.model.embedding.samples_shards
            and not (masked or step.logprobs)
            and not any(self._sampler.filtered[step.rows[index]] for index in step.sample_indices)
        )
        return SampleVariant(size, masked, screened, sharded)

    def _can_screen(self, size: int) -> bool:
        head = self.model.embedding.lm_head
        return head is not None and head.can_screen(size)

    def _sample(self, variant: SampleVariant) -> tuple[Tensor, Tensor]:
        """Return the sampled tokens and the logits, of which a sharded variant has only its own."""
        view, size = self._inputs.view, variant.size
        masks = self._masks[:size] if variant.masked else None
        inputs = view("sample_rows", size), view("sample_lens", size), masks
        screen_for = self._sampler.inputs(*inputs) if variant.screened else None
        if variant.sharded:
            logits = self.model.logits_shard(self._hidden[:size], screen_for)
            sampled_tokens = self.model.embedding.sample_shard(
                logits, self._sampler.inputs(*inputs)
            )
        else:
            logits = self.model.logits(self._hidden[:size], screen_for)
            sampled_tokens = self._sampler.sample(logits, *inputs)
        # The next step embeds these before the host can see a -1, which marks non-finite logits.
        torch.clamp(sampled_tokens, min=0, out=view("sampled_tokens", size))
        return sampled_tokens, logits

    def _upload_masks(self, masks: Masks, size: int) -> None:
        """Upload the masks of the samples that have one, and allow the others every token."""
        bits = np.frombuffer(masks.bits, np.int32).reshape(len(masks.samples), -1)
        self._masks[:size].fill_(-1).index_put_((self._upload(masks.samples),), self._upload(bits))

    def _logprobs_of(
        self, logits: Tensor, token_ids: Tensor, counts: Mapping[int, int]
    ) -> Iterator[tuple[list[int], list[Piece]]]:
        for samples in logprobs.group_by_count(counts):
            top = max(counts[sample] for sample in samples)
            yield samples, list(logprobs.compute(logits, self._upload(samples), token_ids, top))

    def _prompt_logprobs_of(self, hidden: Tensor, span: PromptLogprobsSpan) -> Iterator[Piece]:
        for start in range(0, len(span.targets), PROMPT_LOGPROBS_ROWS):
            targets = span.targets[start : start + PROMPT_LOGPROBS_ROWS]
            padding = PROMPT_LOGPROBS_ROWS - len(targets) if self.buckets.padded else 0
            states = F.pad(hidden.narrow(0, span.first + start, len(targets)), (0, 0, 0, padding))
            logits = self.model.logits(states)  # every rank takes part in its all-gather
            if self.returns_logprobs:
                rows = torch.arange(len(targets), device=self.device)
                token_ids = self._upload(targets + [0] * padding)
                yield from logprobs.compute(logits, rows, token_ids, span.top)
            del logits  # or two blocks of logits would be alive at once

    def _upload(self, values: np.ndarray | list[int]) -> Tensor:
        """Copy through pinned memory, since a copy from pageable memory waits for the device."""
        host = torch.from_numpy(np.array(values, np.int32))
        if self.device.type != "cuda":
            return host
        return host.pin_memory().to(self.device, non_blocking=True)
