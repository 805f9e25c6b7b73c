"""Runs steps on one rank's device. Nothing here waits for the device but `Launched.wait`."""

import copy
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nibble.engine.ipc.protocol import TokenLogprobs
from nibble.engine.layers.decoder import Model
from nibble.engine.scheduler.step import CacheGroup, Limits, Masks, Result, Scoring, Step
from nibble.engine.worker.runner import logprobs
from nibble.engine.worker.runner.buckets import Shape, Shapes
from nibble.engine.worker.runner.cuda_graphs import Graphs
from nibble.engine.worker.runner.input_buffers import Inputs
from nibble.engine.worker.runner.sampler import Sampler
from nibble.kernels.specs import CacheSpec, StateSpec

SCORED_AT_ONCE = 128  # a prompt's logits are made in pieces: whole, they would take gigabytes

Gathered = list[Tensor]  # what `logprobs.gather` gives


@dataclass(frozen=True)
class Launched:
    """A step's results, on their way to the host."""

    tokens: Tensor | None
    logprobs: Gathered | None
    scores: list[list[Gathered]]
    done: torch.cuda.Event | None

    def wait(self) -> None:
        """The one place where the host waits for the device."""
        if self.done is not None:
            self.done.synchronize()

    def read(self) -> Result:
        self.wait()
        return Result(
            [] if self.tokens is None else self.tokens[:, None].tolist(),
            [] if self.logprobs is None else [[one] for one in _unpack(self.logprobs)],
            [[one for piece in pieces for one in _unpack(piece)] for pieces in self.scores],
        )


class Runner:
    """A step is `forward`, then `sample`. They are separate graphs, so masks can come between."""

    def __init__(
        self, model: Model, limits: Limits, num_pages: Mapping[CacheGroup, int], padded: bool
    ) -> None:
        self.model, self.device = model, model.backend.device
        self.limits, self.num_pages = limits, num_pages
        self.shapes, self.graphs = Shapes(limits, padded), Graphs()
        dtype = model.backend.dtype
        self.caches = {
            name: _zeros(*_layout(spec, limits, num_pages, dtype), self.device)
            for name, spec in model.cache_specs.items()
        }
        self._inputs = Inputs(limits, list(num_pages), self.device)
        self._sampler = Sampler(limits.max_num_seqs, model.vocab_size, model.backend)
        # The hidden state of each draw, from `forward` to `sample`
        self._hidden = _zeros((limits.max_num_seqs, model.hidden_size), dtype, self.device)
        self._scores: list[list[Gathered]] = []

    def forward(self, step: Step, shape: Shape | None = None) -> None:
        """Launch the model. `shape` pads the step further than it needs."""
        shape = shape or self.shapes.of(step)
        self._inputs.upload(step, shape)
        hidden = self.graphs.run(shape, partial(self._forward, shape))
        self._scores = [list(self._score(hidden, scoring)) for scoring in step.scorings]
        if step.admissions:  # only now, so that the device is busy meanwhile
            self._sampler.admit(
                [(new.row, new.sampling, new.prompt_ids, new.output_ids) for new in step.admissions]
            )

    def sample(self, step: Step, masks: Masks | None = None, size: int | None = None) -> Launched:
        """Launch the draws of the step that `forward` had last. `size` pads them further."""
        tokens = gathered = done = None
        if count := len(step.draws):
            size = size or self.shapes.num_draws(count)
            allowed = self._spread(masks, size) if masks and masks.draws else None
            if allowed is None and step.logprobs is None:
                drawn = self.graphs.run(size, partial(self._sample, size))
            else:
                logits = self.model.logits(self._hidden[:size])
                drawn = self._draw(logits, allowed)
                if step.logprobs is not None:
                    token_ids = self._inputs.view("drawn", size)
                    gathered = self._gather(logits, token_ids, step.logprobs, count)
            tokens = drawn[:count].to("cpu", non_blocking=True)
        if self.device.type == "cuda":
            done = torch.cuda.Event()
            done.record()
        return Launched(tokens, gathered, self._scores, done)

    def capture(self) -> None:
        calls: dict[Hashable, Callable[[], Tensor]] = {}
        for shape in sorted(self.shapes.small(), reverse=True):
            calls[shape] = partial(self._forward, shape)
        for size in reversed(self.shapes.draw_buckets):
            calls[size] = partial(self._sample, size)
        self.graphs.capture(calls)

    def with_distinct_blocks(self) -> "Runner":
        """With one block of each kind, no graphs and no memory of its own."""
        short = copy.copy(self)
        short.model, short.graphs = self.model.with_distinct_blocks(), Graphs()
        return short

    def _forward(self, shape: Shape) -> Tensor:
        hidden = self.model.forward(*self._inputs.batch(shape, self.caches))
        last = self._inputs.view("last", shape.num_seqs)
        torch.index_select(hidden, 0, last, out=self._hidden[: shape.num_seqs])
        return hidden

    def _sample(self, size: int) -> Tensor:
        return self._draw(self.model.logits(self._hidden[:size]), None)

    def _draw(self, logits: Tensor, masks: Tensor | None) -> Tensor:
        view, size = self._inputs.view, len(logits)
        drawn = self._sampler.sample(
            logits, view("draw_rows", size), view("draw_lengths", size), masks
        )
        # The next step looks these up before the host has seen a -1 among them.
        torch.clamp(drawn, min=0, out=view("drawn", size))
        return drawn

    def _spread(self, masks: Masks, size: int) -> Tensor:
        bits = np.frombuffer(masks.bits, np.int32).reshape(len(masks.draws), -1)
        allowed = torch.full((size, bits.shape[1]), -1, dtype=torch.int32, device=self.device)
        return allowed.index_put_((self._upload(masks.draws),), self._upload(bits))

    def _score(self, hidden: Tensor, scoring: Scoring) -> Iterator[Gathered]:
        for start in range(0, len(scoring.targets), SCORED_AT_ONCE):
            targets = scoring.targets[start : start + SCORED_AT_ONCE]
            padding = SCORED_AT_ONCE - len(targets) if self.shapes.padded else 0
            piece = F.pad(hidden.narrow(0, scoring.first + start, len(targets)), (0, 0, 0, padding))
            token_ids = self._upload(targets + [0] * padding)
            yield self._gather(self.model.logits(piece), token_ids, scoring.top, len(targets))

    def _gather(self, logits: Tensor, token_ids: Tensor, top: int, count: int) -> Gathered:
        parts = logprobs.gather(logits, token_ids, top)
        return [part[:count].to("cpu", non_blocking=True) for part in parts]

    def _upload(self, values: np.ndarray | list[int]) -> Tensor:
        """From memory that is not pinned, a transfer would wait for the device."""
        host = torch.from_numpy(np.array(values, np.int32))
        if self.device.type != "cuda":
            return host
        return host.pin_memory().to(self.device, non_blocking=True)


def _unpack(gathered: Gathered) -> Iterator[TokenLogprobs]:
    return map(TokenLogprobs, *(part.tolist() for part in gathered))


def _layout(
    spec: CacheSpec | StateSpec,
    limits: Limits,
    num_pages: Mapping[CacheGroup, int],
    dtype: torch.dtype,
) -> tuple[tuple[int, ...], torch.dtype]:
    if isinstance(spec, StateSpec):
        return spec.shape(limits.num_slots), torch.float32
    (count,) = (count for group, count in num_pages.items() if group.name == spec.group)
    return spec.shape(count, limits.page_size), spec.dtype or dtype


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type != "cpu" or 0 in shape:
        return torch.zeros(shape, dtype=dtype, device=device)
    # Unlike torch's, numpy's zeros take no memory until they are written.
    memory = np.zeros(math.prod(shape) * dtype.itemsize, np.uint8)
    return torch.from_numpy(memory).view(dtype).view(shape)
