"""Kimi Delta Attention (KDA): a gated delta net in which each key channel has its own decay."""

import torch
from torch import Tensor

from nibble.engine.distributed.sharding import to_slice
from nibble.engine.layers.architecture import KDAConfig
from nibble.engine.layers.batch import Batch
from nibble.engine.layers.builder import Builder, Projection
from nibble.engine.layers.recurrent import RecurrentBlock, run_recurrence
from nibble.kernels.dispatch.probes import recurrent as probes
from nibble.kernels.specs import Convolution, DeltaRule, GatedNorm, RecurrentMetadata


class KimiDeltaAttention(RecurrentBlock):
    """Its decay (f) and its output gate (g) are low-rank. Their first factors are replicated."""

    out_module = "o_proj"

    def __init__(self, build: Builder, name: str, config: KDAConfig) -> None:
        super().__init__(build, name, config)
        heads, dim = self.shard.queries, config.head_dim
        if not heads:
            return
        width = config.num_heads * dim
        qkv = [Projection(f"{name}.{part}_proj", width, self.values) for part in "qkv"]
        self.qkv = build.merged_linear(qkv, build.hidden_size)
        low_rank = [Projection.whole(f"{name}.{part}_a_proj", dim) for part in "fg"]
        beta = Projection(f"{name}.b_proj", config.num_heads, to_slice(heads))
        self.gates = build.split_linear([*low_rank, beta])
        self.decay_up, self.gate_up = (
            build.merged_linear([Projection(f"{name}.{part}_b_proj", width, self.values)], dim)
            for part in "fg"
        )
        self.conv = self._load_convolution(build, name, config)
        self.spec = DeltaRule(
            self._load_a_log(build, f"{name}.A_log", config.num_heads),
            build.vector(f"{name}.dt_bias", width, self.values, torch.float32).view(-1, dim),
            group_size=1,
            lower_bound=config.lower_bound,
        )
        weight = build.vector(f"{name}.o_norm.weight", dim).repeat(len(heads))
        self.norm = GatedNorm(
            weight, build.norm_eps, dim, len(heads), gate_first=False, sigmoid=True
        )
        self.out = build.row_parallel_linear(f"{name}.o_proj", width, self.values, bias=False)
        self.backend.declare(probes.ConvolutionProbe(self.conv, self.cache_spec))
        self.backend.declare(probes.DeltaRuleProbe(self.spec, self.cache_spec))
        self.backend.declare(probes.GatedNormProbe(self.norm))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        backend, spec = self.backend, self.cache_spec
        if not spec.num_heads:
            return torch.zeros_like(x)
        conv_state, state = spec.split(batch.caches[self.name])
        low_rank_decay, low_rank_gate, b = self.gates(x)
        a, z, conv_input = self.decay_up(low_rank_decay), self.gate_up(low_rank_gate), self.qkv(x)

        def recur(metadata: RecurrentMetadata) -> Tensor:
            conv_out = backend.convolve(conv_input, conv_state, metadata, self.conv)
            q, k, v = conv_out.unflatten(1, (3, -1, spec.key_dim)).unbind(1)
            return backend.delta_rule(q, k, v, a.view(k.shape), b, state, metadata, self.spec)

        return self.out(backend.gated_norm(run_recurrence(recur, batch), z, self.norm))

    def _load_convolution(self, build: Builder, name: str, config: KDAConfig) -> Convolution:
        shape = config.num_heads * config.head_dim, 1, config.conv_kernel_size
        parts = [
            build.weights.tensor(f"{name}.{p}_conv1d.weight", shape, self.values) for p in "qkv"
        ]
        return Convolution(build.track(torch.cat(parts)[:, 0].T.contiguous()))

    def _load_a_log(self, build: Builder, name: str, num_heads: int) -> Tensor:
        """Load A_log, which Kimi stores as [1, 1, heads, 1] and others as [heads]."""
        stored = build.weights.optional(name)
        if stored is None or len(stored) != num_heads:
            return self._per_head_vector(build, name, num_heads)
        return build.track(stored[to_slice(self.shard.queries)].to(self.backend.device, copy=True))
