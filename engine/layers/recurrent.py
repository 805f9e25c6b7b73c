"""Blocks that keep a recurrent state for each sequence: Mamba-2 and Gated DeltaNet.

Both run an input projection, a causal convolution, a scan, a gated norm and an output projection.
They are sharded by heads. Key heads (Mamba's B and C) are replicated on each rank that reads them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from nibble.engine.distributed.sharding import HeadShard, split_heads, to_slice
from nibble.engine.layers.architecture import DeltaNetConfig, KDAConfig, MambaConfig
from nibble.engine.layers.batch import Batch, Recurrence
from nibble.engine.layers.builder import Builder, Projection, take_rows
from nibble.kernels.dispatch.probes import recurrent as probes
from nibble.kernels.specs import (
    Convolution,
    DeltaRule,
    GatedNorm,
    Mamba,
    RecurrentMetadata,
    StateSpec,
)


class RecurrentBlock:
    """What the recurrent blocks share: their shard of the heads, and the shape of their state."""

    fuses_norm = False
    out_module = "out_proj"

    def __init__(
        self, build: Builder, name: str, config: MambaConfig | DeltaNetConfig | KDAConfig
    ) -> None:
        self.backend, self.group = build.backend, build.ranks.attention
        heads = config.num_heads
        alignment = build.weights.shard_alignment(f"{name}.{self.out_module}")
        self.plan = split_heads(
            heads, config.num_key_heads, config.value_dim, self.group.size, alignment
        )
        self.shard = self.plan[self.group.rank]
        self.group_size = heads // config.num_key_heads
        self.head_offset = self.shard.queries.start % self.group_size
        self.values = to_slice(self.shard.queries, config.value_dim)
        self.keys = to_slice(self.shard.kv, config.key_dim)
        self.value_width = len(self.shard.queries) * config.value_dim
        self.key_width = len(self.shard.kv) * config.key_dim
        self.cache_spec = StateSpec(
            self.value_width + 2 * self.key_width,
            config.conv_kernel_size,
            len(self.shard.queries),
            config.value_dim,
            config.key_dim,
        )
        self.name, self.cache_specs = name, {name: self.cache_spec}
        if not self.shard.queries:
            build.weights.skip(f"{name}.")

    def _per_head_vector(self, build: Builder, name: str, num_heads: int) -> Tensor:
        return build.vector(name, num_heads, to_slice(self.shard.queries), torch.float32)


class Mamba2Mixer(RecurrentBlock):
    def __init__(self, build: Builder, name: str, config: MambaConfig) -> None:
        super().__init__(build, name, config)
        width, keys = config.num_heads * config.value_dim, config.num_key_heads * config.key_dim
        # The gated norm has the same groups as B and C, so a shard may hold only part of one.
        self.norm_spans_ranks = any(shard.queries.start % self.group_size for shard in self.plan)
        self.num_groups = config.num_key_heads
        if not self.shard.queries:
            return
        conv_rows = [self.values, _shifted(self.keys, width), _shifted(self.keys, width + keys)]
        channels = width + 2 * keys
        # in_proj holds z, then x, B and C, then dt.
        parts = [
            [self.values],
            [_shifted(rows, width) for rows in conv_rows],
            [_shifted(to_slice(self.shard.queries), width + channels)],
        ]
        n = width + channels + config.num_heads
        self.inputs = build.split_linear(
            [Projection(f"{name}.in_proj", n, r, config.bias) for r in parts]
        )
        self.conv = _load_convolution(
            build, name, channels, conv_rows, config.conv_kernel_size, config.conv_bias
        )
        a_log, d, dt_bias = (
            self._per_head_vector(build, f"{name}.{suffix}", config.num_heads)
            for suffix in ("A_log", "D", "dt_bias")
        )
        self.spec = Mamba(
            -a_log.exp(), d, dt_bias, self.group_size, self.head_offset, config.dt_limits
        )
        self.norm = GatedNorm(
            build.vector(f"{name}.norm.weight", width, self.values),
            build.norm_eps,
            self.group_size * config.value_dim,
            self.num_groups,
            gate_first=True,
            start=self.values.start,
        )
        self.out = build.row_parallel_linear(f"{name}.out_proj", width, self.values, config.bias)
        self.backend.declare(probes.ConvolutionProbe(self.conv, self.cache_spec))
        self.backend.declare(probes.MambaProbe(self.spec, self.cache_spec))
        self.backend.declare(probes.GatedNormProbe(self.norm, self.norm_spans_ranks))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        backend, spec = self.backend, self.cache_spec
        if not spec.num_heads:
            if self.norm_spans_ranks:
                self.group.all_reduce(x.new_zeros(len(x), self.num_groups, dtype=torch.float32))
            return torch.zeros_like(x)
        conv_state, state = spec.split(batch.caches[self.name])
        z, conv_input, dt = self.inputs(x)

        def recur(metadata: RecurrentMetadata) -> Tensor:
            conv_out = backend.convolve(conv_input, conv_state, metadata, self.conv)
            values, b, c = conv_out.split([self.value_width, self.key_width, self.key_width], dim=1)
            values = _heads(values, spec.value_dim)
            b, c = _heads(b, spec.key_dim), _heads(c, spec.key_dim)
            return backend.mamba(values, b, c, dt, state, metadata, self.spec)

        y = run_recurrence(recur, batch)
        sum_squares = None
        if self.norm_spans_ranks:
            sum_squares = self.group.all_reduce(backend.gated_squares(y, z, self.norm))
        return self.out(backend.gated_norm(y, z, self.norm, sum_squares))


class GatedDeltaNet(RecurrentBlock):
    def __init__(self, build: Builder, name: str, config: DeltaNetConfig) -> None:
        super().__init__(build, name, config)
        if not self.shard.queries:
            return
        width, keys = config.num_heads * config.value_dim, config.num_key_heads * config.key_dim
        conv_rows = [self.keys, _shifted(self.keys, keys), _shifted(self.values, 2 * keys)]
        channels, heads = 2 * keys + width, self.shard.queries
        if config.interleaved_qkvz:
            parts = _interleaved_projections(name, config, self.shard)
        else:
            parts = [
                Projection(f"{name}.in_proj_qkv", channels, conv_rows),
                Projection(f"{name}.in_proj_z", width, self.values),
                Projection(f"{name}.in_proj_b", config.num_heads, to_slice(heads)),
                Projection(f"{name}.in_proj_a", config.num_heads, to_slice(heads)),
            ]
        self.inputs = build.split_linear(parts)
        self.conv = _load_convolution(
            build, name, channels, conv_rows, config.conv_kernel_size, bias=False
        )
        a_log, dt_bias = (
            self._per_head_vector(build, f"{name}.{suffix}", config.num_heads)
            for suffix in ("A_log", "dt_bias")
        )
        self.spec = DeltaRule(a_log, dt_bias, self.group_size, self.head_offset)
        weight = build.vector(f"{name}.norm.weight", config.value_dim).repeat(len(heads))
        self.norm = GatedNorm(
            weight, build.norm_eps, config.value_dim, len(heads), False, sigmoid=config.sigmoid_gate
        )
        self.out = build.row_parallel_linear(f"{name}.out_proj", width, self.values, bias=False)
        self.backend.declare(probes.ConvolutionProbe(self.conv, self.cache_spec))
        self.backend.declare(probes.DeltaRuleProbe(self.spec, self.cache_spec))
        self.backend.declare(probes.GatedNormProbe(self.norm))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        backend, spec = self.backend, self.cache_spec
        if not spec.num_heads:
            return torch.zeros_like(x)
        conv_state, state = spec.split(batch.caches[self.name])
        conv_input, z, b, a = self.inputs(x)

        def recur(metadata: RecurrentMetadata) -> Tensor:
            conv_out = backend.convolve(conv_input, conv_state, metadata, self.conv)
            q, k, v = conv_out.split([self.key_width, self.key_width, self.value_width], dim=1)
            q, k, v = _heads(q, spec.key_dim), _heads(k, spec.key_dim), _heads(v, spec.value_dim)
            return backend.delta_rule(q, k, v, a, b, state, metadata, self.spec)

        return self.out(backend.gated_norm(run_recurrence(recur, batch), z, self.norm))


def run_recurrence(recurrence: Recurrence, batch: Batch) -> Tensor:
    """Run a recurrence. A verify step keeps it, to run it again over the accepted tokens."""
    if batch.replays is not None:
        batch.replays.append(recurrence)
    return recurrence(batch.recurrent)


def _interleaved_projections(
    name: str, config: DeltaNetConfig, shard: HeadShard
) -> list[Projection]:
    """Select the rows of qkv, z, b and a from weights that are interleaved by key head."""
    group = config.num_heads // config.num_key_heads
    key, value = config.key_dim, config.value_dim
    stride = 2 * key + 2 * group * value

    def keys(first: int) -> list[slice]:
        return [_shifted(slice(first, first + key), head * stride) for head in shard.kv]

    def values(first: int, dim: int, stride: int) -> list[slice]:
        starts = (first + head // group * stride + head % group * dim for head in shard.queries)
        return [slice(start, start + dim) for start in starts]

    qkvz, ba, n = f"{name}.in_proj_qkvz", f"{name}.in_proj_ba", config.num_key_heads * stride
    return [
        Projection(qkvz, n, keys(0) + keys(key) + values(2 * key, value, stride)),
        Projection(qkvz, n, values(2 * key + group * value, value, stride)),
        Projection(ba, 2 * config.num_heads, values(0, 1, 2 * group)),
        Projection(ba, 2 * config.num_heads, values(group, 1, 2 * group)),
    ]


def _load_convolution(
    build: Builder, name: str, channels: int, slices: Sequence[slice], kernel_size: int, bias: bool
) -> Convolution:
    def load(suffix: str, *shape: int) -> Tensor:
        return build.track(
            take_rows(build.weights.tensor(f"{name}.conv1d.{suffix}", shape), slices)
        )

    weight = load("weight", channels, 1, kernel_size)[:, 0].T.contiguous()
    return Convolution(weight, load("bias", channels) if bias else None)


def _shifted(rows: slice, by: int) -> slice:
    return slice(rows.start + by, rows.stop + by)


def _heads(x: Tensor, dim: int) -> Tensor:
    return x.unflatten(1, (-1, dim))
