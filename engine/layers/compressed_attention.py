"""DeepSeek-V4's attention: a window of recent tokens, and compressed entries of all before them.

It is sharded by heads. Each rank with heads makes and caches all entries.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from nibble.engine.distributed.sharding import split_heads, to_slice
from nibble.engine.layers.architecture import CompressedAttentionConfig, IndexerConfig
from nibble.engine.layers.batch import Batch
from nibble.engine.layers.builder import Builder, Projection
from nibble.engine.layers.entry_cache import EntryCache
from nibble.engine.layers.indexer import Indexer
from nibble.kernels.dispatch.probes.elementwise import RmsNormProbe
from nibble.kernels.dispatch.probes.sparse import CompressedAttentionProbe
from nibble.kernels.sparse_specs import CompressedAttention, EntryWriter, HeadTransform, Pooling

# Entries of 128 tokens would need pages of 128, also for the windows, whose tokens are far wider.
# So such an entry takes the place of its group's last 16 tokens, and 7 places in 8 stay empty.
MAX_TOKENS_PER_ENTRY = 16


class CompressedKVAttention:
    fuses_norm = False

    def __init__(self, build: Builder, name: str, config: CompressedAttentionConfig) -> None:
        self.backend, self.group, self.eps = build.backend, build.ranks.attention, build.norm_eps
        dim, rank, dtype = config.head_dim, config.q_lora_rank, build.backend.cache_dtype
        plan = split_heads(config.num_heads, config.num_groups, dim, self.group.size)
        self.heads, groups = plan[self.group.rank].queries, plan[self.group.rank].kv
        rotary, held = build.layer_rotary(config.rope), bool(self.heads)
        assert rotary
        query = HeadTransform("rms", eps=self.eps, rotary=rotary, rotates_last=True)
        kv_norm = build.norm(build.resolve([f"{name}.kv_norm", f"{name}.norm"]), dim)
        writer = EntryWriter(replace(query, weight=kv_norm), query)
        self.window = EntryCache(
            build, name, dim, writer, len(self.heads), held=held, window=config.window, dtype=dtype
        )
        self.cache_specs = dict(self.window.specs)
        inputs = [Projection.whole(f"{name}.wq_a", rank), Projection.whole(f"{name}.wkv", dim)]
        up = [Projection(f"{name}.wq_b", config.num_heads * dim, to_slice(self.heads, dim))]
        self.compressed, self.indexer = None, None
        if config.ratio:
            module, overlap = f"{name}.compressor", config.indexer is not None
            writer, projections = _load_compressor(build, module, dim, config.ratio, overlap, query)
            each = min(config.ratio, MAX_TOKENS_PER_ENTRY)
            self.compressed = EntryCache(
                build, module, dim, writer, held=held, dtype=dtype, tokens_per_entry=each
            )
            self.cache_specs |= self.compressed.specs
            inputs += projections
        self.input_cuts = [rank, rank + dim, sum(part.width for part in inputs)]
        if config.indexer and self.compressed:
            self.indexer = _CompressedIndexer(build, name, config.indexer, self.compressed, query)
            self.cache_specs |= self.indexer.keys.specs
            inputs, up = inputs + self.indexer.from_hidden, [*up, self.indexer.from_query]
        if not held:
            build.weights.skip(f"{name}.")
            return
        self.inputs = build.merged_linear(inputs, build.hidden_size)
        self.q_norm, self.q_up = build.norm(f"{name}.q_norm", rank), build.merged_linear(up, rank)
        self._load_output(build, name, config, groups)
        own = to_slice(self.heads)
        sinks = build.vector(f"{name}.attn_sink", config.num_heads, own, torch.float32)
        self.spec = CompressedAttention(dim**-0.5, config.window, config.ratio, sinks, rotary)
        caches = self.window.spec, self.compressed.spec if self.compressed else None
        selection = config.indexer.selection if config.indexer else None
        self.backend.declare(CompressedAttentionProbe(self.spec, *caches, selection))
        self.backend.declare(RmsNormProbe(self.q_norm))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        if not self.heads:
            return torch.zeros_like(x)
        q, kv, to_compress, for_indexer = self.inputs(x).tensor_split(self.input_cuts, dim=1)
        q, picks = self.q_up(self.backend.rms_norm(q, self.q_norm, self.eps)), None
        if self.indexer:
            q, queries = q.tensor_split([-self.indexer.from_query.width], dim=1)
            picks = self.indexer(for_indexer, batch, queries)
        if self.compressed:
            self.compressed.write(to_compress, batch)
        q = self.window.write_and_transform(kv, q, batch)
        caches = self.window.paged(batch), self.compressed.paged(batch) if self.compressed else None
        heads = self.backend.attend_compressed(q, *caches, self.spec, batch.token_rows, picks)
        groups, _, rank = self.out_down.shape
        heads = F.pad(heads, self.other_heads) if any(self.other_heads) else heads
        low_rank = heads.new_empty(len(x), groups, rank)
        by_group = heads.unflatten(1, (groups, -1)).transpose(0, 1)
        torch.bmm(by_group, self.out_down, out=low_rank.transpose(0, 1))
        return self.out(low_rank.flatten(1))

    def _load_output(
        self, build: Builder, name: str, config: CompressedAttentionConfig, groups: range
    ) -> None:
        """Load both factors for the groups that this rank's heads are in.

        They are linear, so a group's heads may be on several ranks, which take the others as zero.
        The first factor is dequantized, as in DeepSeek's own code.
        """
        size, dim, rank = config.num_heads // config.num_groups, config.head_dim, config.o_lora_rank
        n, rows = config.num_groups * rank, to_slice(groups, rank)
        down = build.matrix(f"{name}.wo_a", n, size * dim, rows)
        self.out_down = down.unflatten(0, (-1, rank)).mT
        before, after = self.heads.start - groups.start * size, groups.stop * size - self.heads.stop
        self.other_heads = before * dim, after * dim
        self.out = build.row_parallel_linear(f"{name}.wo_b", n, rows, bias=False)


class _CompressedIndexer(Indexer):
    """An indexer whose keys are compressed as the entries that it picks among are."""

    weighted = True

    def __init__(
        self,
        build: Builder,
        block: str,
        config: IndexerConfig,
        target: EntryCache,
        head: HeadTransform,
    ) -> None:
        name, dim, span = f"{block}.indexer", config.head_dim, config.selection.span
        writer, projections = _load_compressor(build, f"{name}.compressor", dim, span, True, head)
        self.from_query = Projection.whole(f"{name}.wq_b", config.num_heads * dim)
        self.from_hidden = [
            *projections,
            Projection.whole(f"{name}.weights_proj", config.num_heads),
        ]
        writer = replace(writer, query=replace(head, norm=None))
        super().__init__(build, target.name, target.spec, config, writer)


def _load_compressor(
    build: Builder, name: str, dim: int, ratio: int, overlap: bool, head: HeadTransform
) -> tuple[EntryWriter, list[Projection]]:
    """Return how a compressor makes entries, and its projections to values and gates."""
    width = dim * (1 + overlap)
    bias = build.track(build.weights.tensor(f"{name}.ape", (ratio, width), dtype=torch.float32))
    key = replace(head, weight=build.norm(f"{name}.norm", dim))
    projections = [Projection.whole(f"{name}.{part}", width) for part in ("wkv", "wgate")]
    return EntryWriter(key, pooling=Pooling(ratio, bias, overlap)), projections
