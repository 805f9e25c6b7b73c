"""The indexers of sparse attention. They differ only in their weights, and in how keys are made.

Every rank with attention heads runs its own, so picking needs no collective. An indexer launches
no GEMM: its attention block adds `from_hidden`, and any `from_query`, to its own projections.
"""

from dataclasses import replace

import torch
from torch import Tensor

from nibble.engine.distributed.sharding import to_slice
from nibble.engine.layers.architecture import IndexerConfig
from nibble.engine.layers.batch import Batch
from nibble.engine.layers.builder import Builder, Projection
from nibble.engine.layers.entry_cache import EntryCache
from nibble.kernels.dispatch.probes.sparse import IndexerProbe
from nibble.kernels.sparse_specs import EntryWriter, HeadTransform, Picks, Pooling
from nibble.kernels.specs import CacheSpec


class Indexer:
    """Caches its keys, and picks among the entries of the cache named `target`.

    `from_hidden` gives a token's key, and then its heads' weights or, without those, its queries.
    """

    from_hidden: list[Projection]
    weighted = False

    def __init__(
        self,
        build: Builder,
        target: str,
        target_spec: CacheSpec,
        config: IndexerConfig,
        writer: EntryWriter,
    ) -> None:
        self.backend, self.selection = build.backend, config.selection
        self.target, self.target_spec, held = target, target_spec, target_spec.num_heads > 0
        sizes = config.head_dim, writer, config.num_heads
        self.keys = EntryCache(build, f"{target}.indexer", *sizes, held=held)
        if held:
            heads, caches = (config.num_heads, self.weighted), (self.keys.spec, target_spec)
            self.backend.declare(IndexerProbe(config.selection, *heads, *caches))

    def __call__(self, projected: Tensor, batch: Batch, queries: Tensor | None = None) -> Picks:
        """Pick from the outputs of `from_hidden` and, if the heads have weights, `from_query`."""
        keys, rest = projected.tensor_split([self.keys.token_width], dim=1)
        q = self.keys.write_and_transform(keys, rest if queries is None else queries, batch)
        caches = self.keys.paged(batch), batch.paged(self.target, self.target_spec)
        weights = rest if self.weighted else None
        return self.backend.pick(q, weights, *caches, batch.token_rows, self.selection)


class LightningIndexer(Indexer):
    """The indexer of DeepSeek-V3.2 and GLM-5. GLM-5.3-Flash also pools its keys, with gates."""

    weighted = True

    def __init__(self, build: Builder, block: str, config: IndexerConfig, cache: CacheSpec) -> None:
        name, dim, span = f"{block}.indexer", config.head_dim, config.selection.span
        rotary = build.rotary and replace(build.rotary, interleaved=config.interleaved)
        weight, offset = (build.vector(f"{name}.k_norm.{part}", dim) for part in ("weight", "bias"))
        key = HeadTransform("layer", weight, offset, rotary=rotary)
        writer = EntryWriter(key, HeadTransform(rotary=rotary))
        self.from_query = Projection.whole(f"{name}.wq_b", config.num_heads * dim)
        self.from_hidden = [
            Projection.whole(f"{name}.wk", dim),
            Projection.whole(f"{name}.weights_proj", config.num_heads),
        ]
        if span > 1:
            stem = f"{name}.index_kpool_compress"
            bias = build.track(
                build.weights.tensor(f"{stem}_ape", (span, dim), dtype=torch.float32)
            )
            writer = replace(writer, pooling=Pooling(span, bias, transforms_first=True))
            self.from_hidden.insert(1, replace(Projection.whole(f"{stem}_gate", dim), bare=True))
        super().__init__(build, block, cache, config, writer)


class MeanIndexer(Indexer):
    """The indexer of Qwen3.8-Flash-Next, in which a group's key is the mean of its tokens'."""

    def __init__(self, build: Builder, block: str, config: IndexerConfig, cache: CacheSpec) -> None:
        name, dim = f"{block}.indexer", config.head_dim
        key, query = (_rms_and_rope(build, f"{name}.{part}_layernorm", dim) for part in "kq")
        writer = EntryWriter(key, query, Pooling(config.selection.span))
        width = config.num_heads * dim
        key_first = [slice(width, width + dim), slice(0, width)]
        self.from_hidden = [Projection(f"{name}.index_qk_proj", width + dim, key_first)]
        super().__init__(build, block, cache, config, writer)


class BlockIndexer(Indexer):
    """The indexer of MiniMax-M3, in which each KV head has one head that picks its blocks."""

    def __init__(
        self, build: Builder, block: str, config: IndexerConfig, cache: CacheSpec, kv_heads: range
    ) -> None:
        name, dim = f"{block}.index", config.head_dim
        key, query = (_rms_and_rope(build, f"{name}_{part}_norm", dim) for part in "kq")
        writer = EntryWriter(key, query)
        self.from_hidden = [
            Projection.whole(f"{name}_k_proj", dim),
            Projection(f"{name}_q_proj", config.num_heads * dim, to_slice(kv_heads, dim)),
        ]
        super().__init__(build, block, cache, replace(config, num_heads=len(kv_heads)), writer)


def grouped_indexer(
    build: Builder, block: str, config: IndexerConfig, cache: CacheSpec, kv_heads: range
) -> Indexer:
    """Load the indexer of a block of grouped-query attention."""
    if config.selection.by_head:
        return BlockIndexer(build, block, config, cache, kv_heads)
    return MeanIndexer(build, block, config, cache)


def _rms_and_rope(build: Builder, module: str, dim: int) -> HeadTransform:
    return HeadTransform("rms", build.norm(module, dim), eps=build.norm_eps, rotary=build.rotary)
