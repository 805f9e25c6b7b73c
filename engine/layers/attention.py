"""Grouped-query attention, split by heads."""

import torch
from torch import Tensor

from nibble.engine.distributed.sharding import HeadShare, span, split_heads
from nibble.engine.layers.architecture import AttentionShape
from nibble.engine.layers.batch import Batch
from nibble.engine.layers.builder import Builder, Projection
from nibble.kernels.specs import Attention, CacheSpec


class GroupedAttention:
    def __init__(self, build: Builder, name: str, shape: AttentionShape) -> None:
        self.backend, self.group = build.backend, build.ranks.attention
        heads, kv_heads, dim = shape.num_heads, shape.num_kv_heads, shape.head_dim
        unit = build.weights.shard_alignment(f"{name}.o_proj")
        share = split_heads(heads, kv_heads, dim, self.group.size, unit)[self.group.rank]
        self.gated, num_gates = shape.gated, len(share.queries) * shape.gated
        self.head_counts = [num_gates, len(share.queries), len(share.kv), len(share.kv)]
        self.cache_spec = CacheSpec(
            len(share.kv), dim, window=shape.window, dtype=self.backend.cache_dtype
        )
        wide = shape.qk_norm == "all_heads"
        self.wide_norm = WideNorm(build, name, shape, share) if wide else None
        if not share.queries:
            build.weights.skip(f"{name}.")
            return
        q_rows, kv_rows = span(share.queries, dim), span(share.kv, dim)
        parts = [
            _query_projection(f"{name}.q_proj", shape, share.queries),
            Projection(f"{name}.k_proj", kv_heads * dim, kv_rows, shape.qkv_bias),
            Projection(f"{name}.v_proj", kv_heads * dim, kv_rows, shape.qkv_bias),
        ]
        self.qkv = build.fused(parts, build.hidden_size)
        self.out = build.output(f"{name}.o_proj", heads * dim, q_rows, shape.out_bias)
        self.spec = _spec(build, name, shape, share)

    def __call__(self, x: Tensor, batch: Batch, cache: Tensor) -> Tensor:
        if not self.cache_spec.num_heads:
            if self.wide_norm:
                self.wide_norm.stand_by(x)
            return self.group.sum(torch.zeros_like(x))
        heads = self.qkv(x).unflatten(1, (-1, self.cache_spec.head_dim))
        gate, q, k, v = heads.split(self.head_counts, dim=1)
        if self.wide_norm:
            q, k = self.wide_norm(q, k)
        mixed = self.backend.attend(q, k, v, cache, batch.paging(self.cache_spec), self.spec)
        if self.gated:
            mixed = self.backend.sigmoid_gate(mixed, gate.flatten(1))
        return self.group.sum(self.out(mixed))


class WideNorm:
    """RMS norms of queries and of keys that span all heads, and so all ranks."""

    def __init__(self, build: Builder, name: str, shape: AttentionShape, share: HeadShare) -> None:
        self.backend, self.group, self.eps = build.backend, build.ranks.attention, build.norm_eps
        dim = shape.head_dim
        self.widths = shape.num_heads * dim, shape.num_kv_heads * dim
        # A repeated KV head is counted by the rank that holds the first of its queries.
        self.first_counted = int(share.queries.start % (shape.num_heads // shape.num_kv_heads) > 0)
        if share.queries:
            self.weights = (
                build.vector(f"{name}.q_norm.weight", self.widths[0], span(share.queries, dim)),
                build.vector(f"{name}.k_norm.weight", self.widths[1], span(share.kv, dim)),
            )

    def __call__(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        if self.group.size == 1:
            return self._alone(q, 0), self._alone(k, 1)
        counted = q, k[:, self.first_counted :]
        squares = self.group.sum(torch.stack([x.float().square().sum((1, 2)) for x in counted]))
        return self._scaled(q, squares[0], 0), self._scaled(k, squares[1], 1)

    def stand_by(self, x: Tensor) -> None:
        """A rank without heads still takes part in the sum."""
        self.group.sum(x.new_zeros(2, len(x), dtype=torch.float32))

    def _alone(self, x: Tensor, which: int) -> Tensor:
        return self.backend.rms_norm(x.flatten(1), self.weights[which], self.eps).view(x.shape)

    def _scaled(self, x: Tensor, squares: Tensor, which: int) -> Tensor:
        scale = (squares / self.widths[which] + self.eps).rsqrt()
        return (x.flatten(1) * scale[:, None] * self.weights[which]).to(x.dtype).view(x.shape)


def _query_projection(module: str, shape: AttentionShape, heads: range) -> Projection:
    """The gates, if any, and then the queries. In the file each query is followed by its gate."""
    n, dim = shape.num_heads * shape.head_dim, shape.head_dim
    if not shape.gated:
        return Projection(module, n, span(heads, dim), shape.qkv_bias)
    starts = [(2 * head + is_gate) * dim for is_gate in (1, 0) for head in heads]
    return Projection(module, 2 * n, [slice(at, at + dim) for at in starts], shape.qkv_bias)


def _spec(build: Builder, name: str, shape: AttentionShape, share: HeadShare) -> Attention:
    group_size = shape.num_heads // shape.num_kv_heads
    q_norm = k_norm = sinks = None
    if shape.qk_norm == "each_head":
        q_norm = build.norm(f"{name}.q_norm", shape.head_dim)
        k_norm = build.norm(f"{name}.k_norm", shape.head_dim)
    if shape.sinks:
        sinks = build.vector(f"{name}.sinks", shape.num_heads, span(share.queries), torch.float32)
    return Attention(
        scale=shape.scale,
        group_size=group_size,
        head_offset=share.queries.start % group_size,
        window=shape.window,
        rotary=build.rotary,
        q_norm=q_norm,
        k_norm=k_norm,
        norm_eps=build.norm_eps,
        sinks=sinks,
        cache_scales=build.cache_scales.for_heads(name, shape.num_kv_heads, span(share.kv)),
    )
