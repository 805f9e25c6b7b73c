"""The probes of sparse attention: writing entries, picking them, and attending to the picks."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from nibble.kernels.attention.sparse.top_k import block_size
from nibble.kernels.dispatch.operations import Operations
from nibble.kernels.dispatch.probes.attention import AttentionProbe, MlaProbe, step_metadata
from nibble.kernels.dispatch.probes.case import StepLimits
from nibble.kernels.dispatch.probes.operation import Call, OperationProbe, Random, Step
from nibble.kernels.dispatch.registry import CACHE_ENTRIES, INDEXER, SPARSE_ATTENTION
from nibble.kernels.reference import sparse as reference
from nibble.kernels.sparse_specs import (
    CompressedAttention,
    EntryWriter,
    HeadTransform,
    PagedCache,
    Picks,
    Selection,
    TokenRows,
)
from nibble.kernels.specs import CacheSpec


class _Scene:
    """A step's tokens, and random caches for them."""

    def __init__(self, ops: Operations, step: Step, page_size: int) -> None:
        self.random, self.page_size = Random(ops), page_size
        self.metadata, self.num_pages = step_metadata(self.random, step, page_size)
        self.tokens = TokenRows.of(self.metadata)

    def cache(self, spec: CacheSpec, whole_numbers: bool = False) -> PagedCache:
        values = self.random.normal(*spec.shape(self.num_pages, self.page_size))
        data = (values.round() if whole_numbers else values).to(spec.dtype or values.dtype)
        scales = values.new_full((2, 1), 0.5, dtype=torch.float32) if data.itemsize == 1 else None
        return PagedCache(data, self.metadata.page_table, spec.tokens_per_entry, scales)

    def target(self, spec: CacheSpec) -> PagedCache:
        """A cache to pick from, of which only the layout matters."""
        data = self.random.normal(*spec.shape(1, self.page_size)).to(
            spec.dtype or self.random.dtype
        )
        return PagedCache(data, self.metadata.page_table, spec.tokens_per_entry)

    def picks(self, target: CacheSpec, selection: Selection) -> Picks:
        """Pick by the twin, with small random queries and keys."""
        ratio = 1 if selection.by_head else selection.span
        keys = self.cache(CacheSpec(1, 8, latent=True, tokens_per_entry=ratio))
        q = self.random.normal(len(self.tokens.rows), target.num_heads, 8)
        return reference.pick(q, None, keys, self.target(target), self.tokens, selection)


@dataclass(frozen=True)
class EntriesProbe(OperationProbe):
    kernel = CACHE_ENTRIES

    spec: EntryWriter
    num_heads: int  # of the queries, or 0
    cache: CacheSpec
    waiting: CacheSpec | None

    def __str__(self) -> str:
        pooled = f", pooled over {self.spec.pooling.ratio} tokens" if self.spec.pooling else ""
        return f"entries of {self.cache.head_dim}{pooled}"

    def steps(self, limits: StepLimits) -> list[Step]:
        """The usual steps, where the one stream finishes a group."""
        one, *others = super().steps(limits)
        ratio, (length,) = self.spec.pooling.ratio if self.spec.pooling else 1, one.seq_lens
        return [Step((1,), (length // ratio * ratio or length,)), *others]

    def prepare(self, ops: Operations, step: Step, page_size: int) -> Call:
        scene, pooling = _Scene(ops, step, page_size), self.spec.pooling
        random, width = scene.random, self.cache.head_dim

        def redrawn(head: HeadTransform) -> HeadTransform:
            weight, bias = (
                random.like_optional(head.weight, 1, 0.2),
                random.like_optional(head.bias),
            )
            return replace(head, weight=weight, bias=bias)

        if pooling:
            pooling = replace(pooling, position_bias=random.like_optional(pooling.position_bias))
        spec = EntryWriter(redrawn(self.spec.key), redrawn(self.spec.query), pooling)
        dtype = torch.float32 if self.cache.dtype == torch.float32 else None  # Such as token ids.
        x = random.normal(step.num_tokens, (self.waiting or self.cache).head_dim, dtype=dtype)
        q = random.normal(step.num_tokens, self.num_heads, width) if self.num_heads else None
        cache, waiting = (
            scene.cache(self.cache),
            scene.cache(self.waiting) if self.waiting else None,
        )

        def launch(on: Operations, cache: PagedCache = cache) -> Tensor | None:
            own = waiting and replace(waiting, data=waiting.data.clone())
            return on.write_entries(x, q, cache, own, scene.tokens, spec)

        def results(on: Operations) -> list[Tensor]:
            # Untouched entries stay zero, so that a single wrong one is not lost among them.
            written = replace(cache, data=torch.zeros_like(cache.data))
            queries = launch(on, written)
            entries = written.data.float().view(1, -1)
            return [entries] if queries is None else [entries, queries[: step.num_real_tokens]]

        return Call(launch, results)


@dataclass(frozen=True)
class IndexerProbe(OperationProbe):
    """Its inputs are small whole numbers, so scores are exact, and many are equal."""

    kernel = INDEXER

    selection: Selection
    num_heads: int
    weighted: bool
    keys: CacheSpec
    target: CacheSpec

    def __str__(self) -> str:
        return f"the top {self.selection.top_k} of an indexer with {self.num_heads} heads"

    def steps(self, limits: StepLimits) -> list[Step]:
        """The usual steps with candidates to pass over, and one stream of more than a block."""
        selection = self.selection
        long = min(block_size(selection.top_k) * selection.span * 5 // 4, limits.max_context)
        _, *others = _beyond_the_picks(super().steps(limits), selection, limits)
        return [Step((1,), (long,)), *others]

    def prepare(self, ops: Operations, step: Step, page_size: int) -> Call:
        scene, shape = _Scene(ops, step, page_size), (step.num_tokens, self.num_heads)
        q = scene.random.normal(*shape, self.keys.head_dim).round()
        weights = scene.random.normal(*shape).round() if self.weighted else None
        keys, target = scene.cache(self.keys, whole_numbers=True), scene.target(self.target)

        def launch(on: Operations) -> Picks:
            return on.pick(q, weights, keys, target, scene.tokens, self.selection)

        def results(on: Operations) -> list[Tensor]:
            picks = launch(on)
            firsts = torch.arange(picks.slots.shape[2], device=ops.device) * picks.run
            return [picks.counts, picks.slots * (firsts < picks.counts[:, None, None])]

        return Call(launch, results)

    def distance(self, got: Tensor, expected: Tensor) -> Tensor:
        return (got != expected).any().float()


@dataclass(frozen=True)
class PickedAttentionProbe(OperationProbe):
    """Runs the probe of dense attention, of either kind, on picks."""

    kernel = SPARSE_ATTENTION

    dense: AttentionProbe | MlaProbe
    selection: Selection

    def __str__(self) -> str:
        return f"sparse {self.dense}"

    def steps(self, limits: StepLimits) -> list[Step]:
        return _beyond_the_picks(super().steps(limits), self.selection, limits)

    def prepare(self, ops: Operations, step: Step, page_size: int) -> Call:
        scene, dense = _Scene(ops, step, page_size), self.dense.prepare(ops, step, page_size)
        extra: dict[str, Any] = {"tokens": scene.tokens}
        extra["picks"] = scene.picks(self.dense.cache, self.selection)

        class Picking(Operations):
            def attend(self, *arguments: Any) -> Tensor:
                return self.attend_picked(*arguments, **extra)

            def attend_latent(self, *arguments: Any) -> Tensor:
                return self.attend_latent_picked(*arguments, **extra)

        return Call(
            lambda on: dense.launch(Picking(on.device, on.dtype, on.enabled)),
            lambda on: dense.results(Picking(on.device, on.dtype, on.enabled)),
        )


@dataclass(frozen=True)
class CompressedAttentionProbe(OperationProbe):
    kernel = SPARSE_ATTENTION

    spec: CompressedAttention
    window: CacheSpec
    compressed: CacheSpec | None
    selection: Selection | None

    def __str__(self) -> str:
        kind = f"attention of {len(self.spec.sinks)} heads to a window"
        return kind + f" and entries of {self.spec.ratio} tokens" * bool(self.compressed)

    def steps(self, limits: StepLimits) -> list[Step]:
        steps = super().steps(limits)
        return _beyond_the_picks(steps, self.selection, limits) if self.selection else steps

    def prepare(self, ops: Operations, step: Step, page_size: int) -> Call:
        scene, width = _Scene(ops, step, page_size), self.window.head_dim
        spec = replace(self.spec, sinks=scene.random.like(self.spec.sinks, 2))
        std = 1 / (spec.scale * width**0.5)  # The logits get a spread of about 1.
        q = scene.random.normal(step.num_tokens, len(spec.sinks), width, std=std)
        caches = scene.cache(self.window), scene.cache(self.compressed) if self.compressed else None
        picks = None
        if self.compressed and self.selection:
            picks = scene.picks(self.compressed, self.selection)

        def launch(on: Operations) -> Tensor:
            return on.attend_compressed(q, *caches, spec, scene.tokens, picks)

        return Call(launch, lambda on: [launch(on)[: step.num_real_tokens]])


def _beyond_the_picks(steps: list[Step], selection: Selection, limits: StepLimits) -> list[Step]:
    """Lengthen each step's longest sequences by what the picks cover."""

    def lengthened(step: Step) -> Step:
        longest = max(step.seq_lens)
        length = min(longest + selection.max_tokens, limits.max_context)
        return replace(step, seq_lens=tuple(length if n == longest else n for n in step.seq_lens))

    return list(map(lengthened, steps))
