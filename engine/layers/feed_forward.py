"""Dense MLPs and MoE blocks, sharded along the intermediate size or, for an MoE, by expert."""

from dataclasses import replace

import torch
from torch import Tensor

from nibble.engine.distributed.group import Group
from nibble.engine.distributed.sharding import ExpertShard, split_channels, split_experts, to_slice
from nibble.engine.layers.architecture import (
    NUMBERED_PROJECTIONS,
    PROJECTIONS,
    MLPConfig,
    MoEConfig,
    RouterConfig,
)
from nibble.engine.layers.batch import Batch
from nibble.engine.layers.builder import Builder, Projection
from nibble.engine.layers.hashed_routing import HashedRouting
from nibble.engine.layers.shared_expert import fuse_shared_expert
from nibble.engine.layers.token_exchange import across_replicas, taking_padding
from nibble.kernels.dispatch.backend import Dense
from nibble.kernels.dispatch.probes.elementwise import SharedExpertSumProbe
from nibble.kernels.dispatch.probes.fused_norm import NormRouterProbe
from nibble.kernels.dispatch.probes.router import RouterProbe
from nibble.kernels.specs import CacheSpec, FeedForward, PendingNorm, Router


class MLP:
    fuses_norm = False

    def __init__(self, build: Builder, layer: str, config: MLPConfig) -> None:
        self.group = build.ranks.attention
        self.cache_specs: dict[str, CacheSpec] = {}
        name = build.resolve([f"{layer}.{module}" for module in (config.module, *config.aliases)])
        spec = _read_mlp(build, name, config, self.group)
        self.shard = spec and build.track(build.backend.mlp(spec))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.shard(x) if self.shard else torch.zeros_like(x)


class MoE:
    """Routed experts, which are spread over the ranks of all replicas, and a shared expert.

    The rest belongs to one replica, like attention: the router, the shared expert and the output.
    """

    def __init__(self, build: Builder, layer: str, config: MoEConfig, index: int) -> None:
        self.backend, self.group = build.backend, build.ranks.attention
        self.replicas = build.ranks.data
        self.cache_specs: dict[str, CacheSpec] = {}
        name = build.resolve([f"{layer}.{module}".rstrip(".") for module in config.modules])
        self.router = _load_router(build, name, config.router)
        self.hashed = None
        if config.router.hashed_tokens:
            self.hashed = HashedRouting(build, f"{name}.gate.tid2eid", config.router)
        self.shared_gate = None
        if config.shared_gate:
            self.shared_gate = build.matrix(f"{name}.{config.shared_gate}", 1, build.hidden_size)[0]
        shard = _expert_shard(build, f"{name}.experts", config, index)
        self.latent = _load_latent(build, name, config, shard)
        stacks = _read_experts(build, f"{name}.experts", config, shard)
        shared = None
        if config.shared:
            names = [f"{layer}.{module}" for module in config.shared_modules]
            shared_name = build.resolve(names or [f"{name}.{config.shared.module}"])
            shared = _read_mlp(build, shared_name, config.shared, self.group)
        may_fuse = stacks and not (self.latent or self.hashed) and self.replicas.size == 1
        if shared and may_fuse and (fused := fuse_shared_expert(stacks[0][1], shared)):
            extra = self._route_to_shared(shared.up.n // fused.up.n)
            stacks[0], shared = ([*stacks[0][0], *extra], fused), None
        self.shared = shared and build.track(self.backend.mlp(shared))
        router = self.router
        sizes = router.num_experts + router.num_shared, router.top_k + router.num_shared
        self.stacks = [build.track(self.backend.experts(s, held, *sizes)) for held, s in stacks]
        if self.replicas.size > 1:
            self.stacks = [*map(taking_padding, self.stacks)]
        self.fuses_norm = bool(self.stacks) or self.replicas.size > 1  # It routes tokens.
        if self.fuses_norm:
            self.backend.declare(RouterProbe(router))
            self.backend.declare(NormRouterProbe(build.meta_norm_weight(), router))
        if self.shared:
            gated = self.shared_gate is not None
            self.backend.declare(SharedExpertSumProbe(build.hidden_size, gated))

    def __call__(self, x: Tensor | PendingNorm, batch: Batch) -> Tensor:
        if isinstance(x, Tensor) and not self.fuses_norm:
            out = torch.zeros_like(x)
        else:
            x, ids, weights = self._route(x, batch)
            out = self.routed(x, ids, weights, batch)
        if self.shared:
            out = self.backend.add_shared(out, self.shared(x), x, self.shared_gate)
        return out

    def _route(self, x: Tensor | PendingNorm, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Return the normed input, and each token's experts and their weights."""
        if isinstance(x, PendingNorm):
            return self.backend.norm_and_route(x, self.router, batch.num_real_tokens)
        if self.hashed:
            assert batch.token_ids is not None
            return x, *self.hashed(x, batch.token_ids, self.router)
        return x, *self.backend.route(x, self.router, batch.num_real_tokens)

    def _route_to_shared(self, count: int) -> range:
        """Route each token to `count` more experts, scaled by the shared gate. Return their ids."""
        self.router = replace(self.router, num_shared=count)
        if self.shared_gate is not None:
            weight = torch.cat([self.router.weight, self.shared_gate[None]])
            self.router = replace(self.router, weight=weight, shared_gate=True)
        return range(self.router.num_experts, self.router.num_experts + count)

    def routed(self, x: Tensor, ids: Tensor, weights: Tensor, batch: Batch) -> Tensor:
        """This rank's partial sum of the routed experts, for tokens that have been routed."""
        if self.latent:
            x = self.latent[0](x)
        if self.replicas.size == 1:
            out = self._experts(x, ids, weights)
        else:
            out = across_replicas(self._experts, self.replicas, x, ids, weights, batch.is_padding)
        return self.latent[1](out) if self.latent else out

    def _experts(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if not self.stacks:
            return torch.zeros_like(x)
        out = self.stacks[0](x, ids, weights)
        for stack in self.stacks[1:]:
            out += stack(x, ids, weights)
        return out


def _read_mlp(build: Builder, name: str, config: MLPConfig, group: Group) -> FeedForward | None:
    """Load this rank's shard of an MLP, or return None if the shard is empty."""
    weights, hidden = build.weights, build.hidden_size
    projections = NUMBERED_PROJECTIONS if weights.has(f"{name}.w2") else PROJECTIONS
    gate, up, down = (f"{name}.{projection}" for projection in projections)
    plan = split_channels(
        config.width, group.size, weights.shard_alignment(down), weights.group_size(down)
    )
    if not plan[group.rank]:
        weights.skip(f"{name}.")
        return None
    channels, whole = to_slice(plan[group.rank]), slice(0, hidden)
    down_bias = build.bias(Projection(down, hidden, whole, config.bias))
    gated = config.activation.name != "relu2"
    return FeedForward(
        gate=weights.linear(gate, config.width, hidden, channels, whole) if gated else None,
        up=weights.linear(up, config.width, hidden, channels, whole),
        down=weights.linear(down, hidden, config.width, whole, channels),
        activation=config.activation,
        gate_bias=build.bias(Projection(gate, config.width, channels, config.bias and gated)),
        up_bias=build.bias(Projection(up, config.width, channels, config.bias)),
        down_bias=None if channels.start else down_bias,
    )


def _load_router(build: Builder, block: str, config: RouterConfig) -> Router:
    name = build.resolve([f"{block}.{module}" for module in config.modules])
    count = config.num_experts
    dtype = torch.float32 if config.float32 else None
    choice_bias = expert_scales = None
    if config.expert_scales:
        expert_scales = build.vector(f"{block}.{config.expert_scales}", count, dtype=torch.float32)
    if config.choice_bias:
        stored = build.resolve([f"{block}.{bias}" for bias in config.choice_bias])
        choice_bias = build.vector(stored, count, dtype=torch.float32)
    return Router(
        weight=build.matrix(name, count, build.hidden_size, dtype=dtype),
        top_k=config.top_k,
        scoring=config.scoring,
        renormalize=config.renormalize,
        bias=build.vector(f"{name}.bias", count) if config.bias else None,
        choice_bias=choice_bias,
        num_groups=config.num_groups,
        top_groups=config.top_groups,
        scale=config.scale,
        expert_scales=expert_scales,
    )


def _expert_shard(build: Builder, name: str, config: MoEConfig, index: int) -> ExpertShard:
    weights, group, count = build.weights, build.ranks.experts, config.router.num_experts
    cuts = weights.shard_alignment(name), weights.group_size(name)
    plan = split_experts(count, config.width, group.size, build.expert_parallel, *cuts)
    # The shards rotate over the ranks from layer to layer, so an uneven plan evens out in memory.
    return plan[(group.rank + index) % group.size]


def _load_latent(
    build: Builder, block: str, config: MoEConfig, shard: ExpertShard
) -> tuple[Dense, Dense] | None:
    """Load the projections into and out of the latent size, replicated on ranks that route."""
    names = f"{block}.fc1_latent_proj", f"{block}.fc2_latent_proj"
    if not config.latent:
        return None
    for name in names:
        build.weights.skip(f"{name}.")
    hidden, first = build.hidden_size, shard.experts.start == shard.channels.start == 0
    if build.ranks.data.size > 1:  # Each replica projects its own tokens.
        first = build.ranks.attention.rank == 0
    elif not shard:
        return None
    down = Projection(names[0], config.latent, slice(0, config.latent), config.latent_bias)
    up = Projection(names[1], hidden, slice(0, hidden), config.latent_bias and first)
    return build.merged_linear([down], hidden), build.merged_linear([up], config.latent)


def _read_experts(
    build: Builder, name: str, config: MoEConfig, shard: ExpertShard
) -> list[tuple[list[int], FeedForward]]:
    """Load this rank's experts as (expert ids, stacked weights), one stack for each format."""
    weights, count = build.weights, config.router.num_experts
    if not shard:
        weights.skip(f"{name}.")
        return []
    channels, hidden = to_slice(shard.channels), config.latent or build.hidden_size
    stacks = weights.experts(
        name, config.projections, count, hidden, config.width, shard.experts, channels
    )
    if channels.start:  # only the rank with the first channels adds the down bias
        stacks = [(held, replace(spec, down_bias=None)) for held, spec in stacks]
    return [(held, replace(spec, activation=config.activation)) for held, spec in stacks]
