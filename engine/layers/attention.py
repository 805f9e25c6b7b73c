"""Grouped-query attention, sharded by heads."""

from itertools import chain

import torch
from torch import Tensor

from nibble.engine.distributed.sharding import HeadShard, split_heads, to_slice
from nibble.engine.layers.architecture import AttentionConfig
from nibble.engine.layers.batch import Batch
from nibble.engine.layers.builder import Builder, Projection
from nibble.engine.layers.indexer import grouped_indexer
from nibble.kernels.dispatch.probes.attention import AttentionProbe
from nibble.kernels.dispatch.probes.elementwise import OutputGateProbe
from nibble.kernels.dispatch.probes.fused_norm import NormLinearProbe
from nibble.kernels.dispatch.probes.sparse import PickedAttentionProbe
from nibble.kernels.specs import Attention, CacheSpec, PendingNorm

_ROW_ALIGNMENT = 64  # 128 bytes of 16-bit outputs


class GroupedQueryAttention:
    def __init__(self, build: Builder, name: str, config: AttentionConfig) -> None:
        self.backend, self.group = build.backend, build.ranks.attention
        self.hidden_size, self.input_size = (
            build.hidden_size,
            config.input_size or build.hidden_size,
        )
        heads, kv_heads, dim = config.num_heads, config.num_kv_heads, config.head_dim
        self.config, value_dim = config, config.value_dim or dim
        alignment = build.weights.shard_alignment(f"{name}.o_proj")
        shard = split_heads(heads, kv_heads, value_dim, self.group.size, alignment)[self.group.rank]
        self.cache_spec = CacheSpec(
            len(shard.kv), dim, window=config.window, dtype=self.backend.cache_dtype
        )
        self.name, self.cache_specs = name, {name: self.cache_spec}
        self.indexer = None
        if config.indexer:
            self.indexer = grouped_indexer(build, name, config.indexer, self.cache_spec, shard.kv)
            self.cache_specs |= self.indexer.keys.specs
        across_heads = config.qk_norm == "all_heads"
        self.qk_norm = AllHeadsQKNorm(build, name, config, shard) if across_heads else None
        self.fuses_norm = bool(shard.queries) and not config.input_size
        self.kv_projections: list[Projection] = []  # none on a rank without heads
        if not shard.queries:
            build.weights.skip(f"{name}.")
            return
        self._load_input_projections(build, name, shard)
        columns = to_slice(shard.queries, value_dim)
        self.out = build.row_parallel_linear(
            f"{name}.o_proj", heads * value_dim, columns, config.out_bias
        )
        self.spec = _attention_spec(build, name, config, shard)
        dense = AttentionProbe(self.spec, len(shard.queries), self.cache_spec)
        sparse = config.indexer
        self.backend.declare(PickedAttentionProbe(dense, sparse.selection) if sparse else dense)
        if self.fuses_norm:
            self.backend.declare(NormLinearProbe(build.meta_norm_weight(), self.qkv))
        if gate := config.gate:
            width = len(shard.queries) * value_dim
            self.backend.declare(OutputGateProbe(width, width // self.num_gates, gate.softplus))

    def __call__(self, x: Tensor | PendingNorm, batch: Batch) -> Tensor:
        if isinstance(x, Tensor) and not self.kv_projections:
            if self.qk_norm:
                self.qk_norm.join_all_reduce(x)
            return x.new_zeros(len(x), self.hidden_size)
        config = self.config
        qkv = self.qkv(x) if isinstance(x, Tensor) else self.backend.norm_and_linear(x, self.qkv)
        heads = qkv[:, self.gate_width : self.qkv_end].unflatten(1, (-1, config.head_dim))
        q, k, v = heads.split(self.head_counts, dim=1)
        if self.qk_norm:
            q, k = self.qk_norm(q, k)
        cache, metadata = batch.caches[self.name], batch.attention[self.cache_spec.group]
        arguments = q, k, v, cache, metadata, self.spec
        if self.indexer:
            picks = self.indexer(qkv[:, self.qkv_end :], batch)
            attn_out = self.backend.attend_picked(*arguments, batch.token_rows, picks)
        else:
            attn_out = self.backend.attend(*arguments)
        if config.value_dim or config.value_scale != 1:
            values = attn_out.view(q.shape)[..., : config.value_dim]
            attn_out = (values * config.value_scale).flatten(1)
        if config.gate:
            gate = qkv[:, : self.num_gates]
            attn_out = self.backend.output_gate(attn_out, gate, config.gate.softplus)
        return self.out(attn_out)

    def cache_only(self, kv: Tensor, batch: Batch) -> None:
        """Cache the outputs of `kv_projections`, side by side in `kv`, without attending."""
        k, v = kv.unflatten(1, (2, -1, self.cache_spec.head_dim)).unbind(1)
        cache, metadata = batch.caches[self.name], batch.attention[self.cache_spec.group]
        self.backend.write_kv(k, v, cache, metadata, self.spec)

    def _load_input_projections(self, build: Builder, name: str, shard: HeadShard) -> None:
        """Build one layer that gives the output gates, if any, q, k, v and any indexer's input."""
        config, dim = self.config, self.config.head_dim
        n, rows = config.num_kv_heads * dim, to_slice(shard.kv, dim)
        self.kv_projections = [
            Projection(f"{name}.k_proj", n, rows, config.qkv_bias),
            _value_projection(f"{name}.{config.value_module}", config, shard.kv),
        ]
        parts = [_query_projection(f"{name}.q_proj", config, shard.queries), *self.kv_projections]
        self.head_counts = [len(shard.queries), len(shard.kv), len(shard.kv)]
        self.num_gates = self.gate_width = 0
        if gate := config.gate:
            per_head = 1 if gate.per_head else dim
            self.num_gates = self.gate_width = len(shard.queries) * per_head
            if gate.module:
                # A few rows are repeated, so that the heads after them stay aligned.
                self.gate_width += -self.num_gates % _ROW_ALIGNMENT
                padded = _padded(to_slice(shard.queries, per_head), self.gate_width)
                n = config.num_heads * per_head
                parts.insert(0, Projection(f"{name}.{gate.module}", n, padded))
        self.qkv_end = sum(part.width for part in parts)
        parts += self.indexer.from_hidden if self.indexer else []
        self.qkv = build.merged_linear(parts, self.input_size)


class AllHeadsQKNorm:
    """A QK norm over all heads together, whose sums of squares are all-reduced over the ranks."""

    def __init__(
        self, build: Builder, name: str, config: AttentionConfig, shard: HeadShard
    ) -> None:
        self.backend, self.group, self.eps = build.backend, build.ranks.attention, build.norm_eps
        dim = config.head_dim
        self.widths = config.num_heads * dim, config.num_kv_heads * dim
        # A replicated KV head is counted only by the rank that holds its first query head.
        group_size = config.num_heads // config.num_kv_heads
        self.first_counted = int(shard.queries.start % group_size > 0)
        if shard.queries:
            self.weights = (
                build.vector(f"{name}.q_norm.weight", self.widths[0], to_slice(shard.queries, dim)),
                build.vector(f"{name}.k_norm.weight", self.widths[1], to_slice(shard.kv, dim)),
            )

    def __call__(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        if self.group.size == 1:
            return self._local_norm(q, 0), self._local_norm(k, 1)
        counted = q, k[:, self.first_counted :]
        sum_squares = torch.stack([x.float().square().sum((1, 2)) for x in counted])
        sum_squares = self.group.all_reduce(sum_squares)
        return self._normalize(q, sum_squares[0], 0), self._normalize(k, sum_squares[1], 1)

    def join_all_reduce(self, x: Tensor) -> None:
        """Contribute zeros to the all-reduce, on a rank that holds no heads."""
        self.group.all_reduce(x.new_zeros(2, len(x), dtype=torch.float32))

    def _local_norm(self, x: Tensor, which: int) -> Tensor:
        return self.backend.rms_norm(x.flatten(1), self.weights[which], self.eps).view(x.shape)

    def _normalize(self, x: Tensor, sum_squares: Tensor, which: int) -> Tensor:
        scale = (sum_squares / self.widths[which] + self.eps).rsqrt()
        return (x.flatten(1) * scale[:, None] * self.weights[which]).to(x.dtype).view(x.shape)


def _query_projection(module: str, config: AttentionConfig, heads: range) -> Projection:
    """Select q_proj's rows: the output gates, if it holds them, and then the queries.

    In the checkpoint, each head's query is followed by its gate.
    """
    n, dim = config.num_heads * config.head_dim, config.head_dim
    if not config.gate or config.gate.module:
        return Projection(module, n, to_slice(heads, dim), config.qkv_bias)
    starts = [(2 * head + is_gate) * dim for is_gate in (1, 0) for head in heads]
    return Projection(module, 2 * n, [slice(at, at + dim) for at in starts], config.qkv_bias)


def _value_projection(module: str, config: AttentionConfig, heads: range) -> Projection:
    """Select the values' rows. A head that is smaller than a key is padded to a key's size."""
    dim = config.value_dim or config.head_dim
    n = config.num_kv_heads * dim
    if dim == config.head_dim:
        return Projection(module, n, to_slice(heads, dim), config.qkv_bias)
    each = (_padded(slice(head * dim, (head + 1) * dim), config.head_dim) for head in heads)
    return Projection(module, n, list(chain.from_iterable(each)), config.qkv_bias)


def _padded(rows: slice, count: int) -> list[slice]:
    """Repeat some rows until there are `count`. The caller ignores the repeats' outputs."""
    size = rows.stop - rows.start
    return [slice(rows.start, rows.start + min(size, count - at)) for at in range(0, count, size)]


def _attention_spec(
    build: Builder, name: str, config: AttentionConfig, shard: HeadShard
) -> Attention:
    group_size = config.num_heads // config.num_kv_heads
    q_norm = k_norm = sinks = None
    if config.qk_norm == "per_head":
        q_norm = build.norm(f"{name}.q_norm", config.head_dim)
        k_norm = build.norm(f"{name}.k_norm", config.head_dim)
    if config.sinks:
        stored = build.resolve([f"{name}.sinks", f"{name}.attention_sink_bias"])
        sinks = build.vector(stored, config.num_heads, to_slice(shard.queries), torch.float32)
    cache_scales = build.cache_scales.for_heads(name, config.num_kv_heads, to_slice(shard.kv))
    if cache_scales is not None:
        cache_scales[1] /= config.value_scale  # It was calibrated on scaled values.
    return Attention(
        scale=config.scale,
        group_size=group_size,
        head_offset=shard.queries.start % group_size,
        window=config.window,
        rotary=build.layer_rotary(config.rope),
        q_norm=q_norm,
        k_norm=k_norm,
        norm_eps=build.norm_eps,
        sinks=sinks,
        cache_scales=cache_scales,
        value_norm=config.value_norm,
    )
