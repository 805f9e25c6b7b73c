"""Blocks that norm their output, as Gemma's do.

A norm needs the whole sum, so these do their own all-reduces, and every rank returns the result.
"""

from dataclasses import replace

import torch
from torch import Tensor

from nibble.engine.distributed.group import Group
from nibble.engine.layers.architecture import MoEConfig, ParallelFeedForwardConfig
from nibble.engine.layers.attention import GroupedQueryAttention
from nibble.engine.layers.batch import Batch
from nibble.engine.layers.builder import Builder
from nibble.engine.layers.feed_forward import MLP, expert_shard, load_router, read_experts
from nibble.kernels.dispatch.probes.elementwise import RmsNormProbe
from nibble.kernels.dispatch.probes.fused_norm import NormRouterProbe
from nibble.kernels.dispatch.probes.router import RouterProbe
from nibble.kernels.specs import CacheSpec, PendingNorm


class NormedAttention:
    def __init__(self, build: Builder, attention: GroupedQueryAttention, norm: str) -> None:
        self.backend, self.group, self.eps = build.backend, Group(), build.norm_eps
        self.attention, self.weight = attention, build.norm(norm, build.hidden_size)
        self.cache_specs, self.fuses_norm = attention.cache_specs, attention.fuses_norm

    def __call__(self, x: Tensor | PendingNorm, batch: Batch) -> Tensor:
        output = self.attention.group.all_reduce(self.attention(x, batch))
        return self.backend.rms_norm(output, self.weight, self.eps)


class ParallelFeedForward:
    """Adds norm(norm(MLP) + norm(experts)) to the stream, and then scales the stream.

    The MLP, the experts and the router each read the stream through a norm of their own. Without
    experts it adds norm(MLP).
    """

    fuses_norm = True

    def __init__(
        self, build: Builder, layer: str, config: ParallelFeedForwardConfig, index: int
    ) -> None:
        self.backend, self.group, self.eps = build.backend, Group(), build.norm_eps
        self.cache_specs: dict[str, CacheSpec] = {}
        self.mlp, size = MLP(build, layer, config.mlp), build.hidden_size
        self.experts = config.moe and _ScaledExperts(build, layer, config.moe, index)
        if self.experts:
            self.mlp_norm = build.norm(f"{layer}.post_feedforward_layernorm_1", size)
            self.experts_norm = build.norm(f"{layer}.post_feedforward_layernorm_2", size)
        self.stream_scale = build.vector(f"{layer}.layer_scalar", 1)
        output_norm = build.norm(f"{layer}.post_feedforward_layernorm", size)
        self.output_norm = output_norm.float() * self.stream_scale.float()
        self.backend.declare(RmsNormProbe(self.output_norm))

    def __call__(self, pending: PendingNorm, batch: Batch) -> Tensor:
        norm, routed = self.backend.rms_norm, None
        if self.experts:
            routed = self.experts.group.all_reduce(self.experts(pending, batch))
            routed = norm(routed, self.experts_norm, self.eps)
            x = norm(pending.stream, pending.weight, self.eps)
        else:
            x = self.backend.apply_norm(pending)
        dense = self.mlp.group.all_reduce(self.mlp(x, batch))
        if self.experts:
            dense = norm(dense, self.mlp_norm, self.eps)
        pending.stream.mul_(self.stream_scale)
        return norm(dense, self.output_norm, self.eps, routed)


class _ScaledExperts:
    """Routed experts, each with a learned scale on its routing weight."""

    def __init__(self, build: Builder, layer: str, config: MoEConfig, index: int) -> None:
        self.backend, self.group = build.backend, build.ranks.experts
        name, size, count = f"{layer}.experts", build.hidden_size, config.router.num_experts
        self.router = load_router(build, layer, config.router)
        self.router_norm = build.vector(f"{layer}.router.scale", size) * size**-0.5
        self.scales = build.vector(f"{layer}.router.per_expert_scale", count, dtype=torch.float32)
        self.input_norm = build.norm(f"{layer}.pre_feedforward_layernorm_2", size)
        stacks = read_experts(build, name, config, expert_shard(build, name, config, index))
        self.stacks = [
            build.track(self.backend.experts(spec, held, count, config.router.top_k))
            for held, spec in stacks
        ]
        self.backend.declare(RouterProbe(self.router))
        self.backend.declare(NormRouterProbe(self.router_norm, self.router))

    def __call__(self, pending: PendingNorm, batch: Batch) -> Tensor:
        """Bring the pending stream up to date, and return this rank's partial sum."""
        for_router = replace(pending, weight=self.router_norm)
        _, ids, weights = self.backend.norm_and_route(
            for_router, self.router, batch.num_real_tokens
        )
        pending.residual = for_router.residual
        if not self.stacks:
            return torch.zeros_like(pending.stream)
        weights = weights * self.scales.index_select(0, ids.flatten()).view(ids.shape)
        x = self.backend.rms_norm(pending.stream, self.input_norm, pending.eps)
        out = self.stacks[0](x, ids, weights)
        for stack in self.stacks[1:]:
            out += stack(x, ids, weights)
        return out
