"""Layers that keep a state for each sequence, split by heads: Mamba-2 and the gated delta net.

Both project, convolve, scan, norm and project back. Ranks whose heads read the same keys (Mamba's
B and C) each compute a copy.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from nibble.engine.distributed.sharding import HeadShare, span, split_heads
from nibble.engine.layers.architecture import DeltaNetShape, MambaShape
from nibble.engine.layers.batch import Batch
from nibble.engine.layers.builder import Builder, Projection, select
from nibble.kernels.specs import Convolution, DeltaRule, GatedNorm, Mamba, StateSpec


class _Recurrent:
    def __init__(self, build: Builder, name: str, shape: MambaShape | DeltaNetShape) -> None:
        self.backend, self.group = build.backend, build.ranks.attention
        heads, unit = shape.num_heads, build.weights.shard_alignment(f"{name}.out_proj")
        self.plan = split_heads(heads, shape.num_key_heads, shape.value_dim, self.group.size, unit)
        self.share = self.plan[self.group.rank]
        self.group_size = heads // shape.num_key_heads
        self.head_offset = self.share.queries.start % self.group_size
        self.values = span(self.share.queries, shape.value_dim)
        self.keys = span(self.share.kv, shape.key_dim)
        self.value_width = len(self.share.queries) * shape.value_dim
        self.key_width = len(self.share.kv) * shape.key_dim
        self.cache_spec = StateSpec(
            self.value_width + 2 * self.key_width,
            shape.conv_taps,
            len(self.share.queries),
            shape.value_dim,
            shape.key_dim,
        )
        if not self.share.queries:
            build.weights.skip(f"{name}.")

    def _for_each_head(self, build: Builder, name: str, num_heads: int) -> Tensor:
        return build.vector(name, num_heads, span(self.share.queries), torch.float32)


class MambaLayer(_Recurrent):
    def __init__(self, build: Builder, name: str, shape: MambaShape) -> None:
        super().__init__(build, name, shape)
        width, keys = shape.num_heads * shape.value_dim, shape.num_key_heads * shape.key_dim
        # The norm's groups are those of B and C.
        self.norm_spans_ranks = any(share.queries.start % self.group_size for share in self.plan)
        self.num_groups = shape.num_key_heads
        if not self.share.queries:
            return
        mixed = [self.values, _moved(self.keys, width), _moved(self.keys, width + keys)]
        channels = width + 2 * keys
        # in_proj holds z, then x, B and C, then dt.
        rows = [
            [self.values],
            [_moved(run, width) for run in mixed],
            [_moved(span(self.share.queries), width + channels)],
        ]
        n = width + channels + shape.num_heads
        self.inputs = build.apart([Projection(f"{name}.in_proj", n, r, shape.bias) for r in rows])
        self.conv = _load_convolution(
            build, name, channels, mixed, shape.conv_taps, shape.conv_bias
        )
        a_log, d, dt_bias = (
            self._for_each_head(build, f"{name}.{last}", shape.num_heads)
            for last in ("A_log", "D", "dt_bias")
        )
        self.spec = Mamba(
            -a_log.exp(), d, dt_bias, self.group_size, self.head_offset, shape.dt_limits
        )
        self.norm = GatedNorm(
            build.vector(f"{name}.norm.weight", width, self.values),
            build.norm_eps,
            self.group_size * shape.value_dim,
            self.num_groups,
            gate_first=True,
            start=self.values.start,
        )
        self.out = build.output(f"{name}.out_proj", width, self.values, shape.bias)

    def __call__(self, x: Tensor, batch: Batch, cache: Tensor) -> Tensor:
        backend, spec, recurrence = self.backend, self.cache_spec, batch.recurrence
        assert recurrence is not None
        if not spec.num_heads:
            if self.norm_spans_ranks:
                self.group.sum(x.new_zeros(len(x), self.num_groups, dtype=torch.float32))
            return self.group.sum(torch.zeros_like(x))
        (tail, state), (z, mixed, dt) = spec.split(cache), self.inputs(x)
        mixed = backend.convolve(mixed, tail, recurrence, self.conv)
        values, b, c = mixed.split([self.value_width, self.key_width, self.key_width], dim=1)
        b, c = _heads(b, spec.key_dim), _heads(c, spec.key_dim)
        y = backend.mamba(_heads(values, spec.value_dim), b, c, dt, state, recurrence, self.spec)
        squares = None
        if self.norm_spans_ranks:
            squares = self.group.sum(backend.gated_squares(y, z, self.norm))
        return self.group.sum(self.out(backend.gated_norm(y, z, self.norm, squares)))


class DeltaNet(_Recurrent):
    def __init__(self, build: Builder, name: str, shape: DeltaNetShape) -> None:
        super().__init__(build, name, shape)
        if not self.share.queries:
            return
        width, keys = shape.num_heads * shape.value_dim, shape.num_key_heads * shape.key_dim
        mixed = [self.keys, _moved(self.keys, keys), _moved(self.values, 2 * keys)]
        channels, heads = 2 * keys + width, self.share.queries
        if shape.by_key_head:
            parts = _projections_by_key_head(name, shape, self.share)
        else:
            parts = [
                Projection(f"{name}.in_proj_qkv", channels, mixed),
                Projection(f"{name}.in_proj_z", width, self.values),
                Projection(f"{name}.in_proj_b", shape.num_heads, span(heads)),
                Projection(f"{name}.in_proj_a", shape.num_heads, span(heads)),
            ]
        self.inputs = build.apart(parts)
        self.conv = _load_convolution(build, name, channels, mixed, shape.conv_taps, bias=False)
        a_log, dt_bias = (
            self._for_each_head(build, f"{name}.{last}", shape.num_heads)
            for last in ("A_log", "dt_bias")
        )
        self.spec = DeltaRule(a_log, dt_bias, self.group_size, self.head_offset)
        gain = build.vector(f"{name}.norm.weight", shape.value_dim).repeat(len(heads))
        self.norm = GatedNorm(gain, build.norm_eps, shape.value_dim, len(heads), gate_first=False)
        self.out = build.output(f"{name}.out_proj", width, self.values, bias=False)

    def __call__(self, x: Tensor, batch: Batch, cache: Tensor) -> Tensor:
        backend, spec, recurrence = self.backend, self.cache_spec, batch.recurrence
        assert recurrence is not None
        if not spec.num_heads:
            return self.group.sum(torch.zeros_like(x))
        (tail, state), (mixed, z, b, a) = spec.split(cache), self.inputs(x)
        mixed = backend.convolve(mixed, tail, recurrence, self.conv)
        q, k, v = mixed.split([self.key_width, self.key_width, self.value_width], dim=1)
        q, k, v = _heads(q, spec.key_dim), _heads(k, spec.key_dim), _heads(v, spec.value_dim)
        y = backend.delta_rule(q, k, v, a, b, state, recurrence, self.spec)
        return self.group.sum(self.out(backend.gated_norm(y, z, self.norm)))


def _projections_by_key_head(name: str, shape: DeltaNetShape, share: HeadShare) -> list[Projection]:
    """qkv, z, b and a, where the rows of each key head and of its value heads lie together."""
    group = shape.num_heads // shape.num_key_heads
    key, value = shape.key_dim, shape.value_dim
    period = 2 * key + 2 * group * value

    def keys(first: int) -> list[slice]:
        return [_moved(slice(first, first + key), head * period) for head in share.kv]

    def values(first: int, dim: int, period: int) -> list[slice]:
        starts = (first + head // group * period + head % group * dim for head in share.queries)
        return [slice(start, start + dim) for start in starts]

    qkvz, ba, n = f"{name}.in_proj_qkvz", f"{name}.in_proj_ba", shape.num_key_heads * period
    return [
        Projection(qkvz, n, keys(0) + keys(key) + values(2 * key, value, period)),
        Projection(qkvz, n, values(2 * key + group * value, value, period)),
        Projection(ba, 2 * shape.num_heads, values(0, 1, 2 * group)),
        Projection(ba, 2 * shape.num_heads, values(group, 1, 2 * group)),
    ]


def _load_convolution(
    build: Builder, name: str, channels: int, runs: Sequence[slice], taps: int, bias: bool
) -> Convolution:
    def held(last: str, *shape: int) -> Tensor:
        return build.keep(select(build.weights.tensor(f"{name}.conv1d.{last}", shape), runs))

    weight = held("weight", channels, 1, taps)[:, 0].T.contiguous()
    return Convolution(weight, held("bias", channels) if bias else None)


def _moved(rows: slice, by: int) -> slice:
    return slice(rows.start + by, rows.stop + by)


def _heads(x: Tensor, dim: int) -> Tensor:
    return x.unflatten(1, (-1, dim))
