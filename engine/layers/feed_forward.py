"""Dense MLPs, split by channel, and mixtures of experts, split by channel or by expert."""

from dataclasses import replace

import torch
from torch import Tensor

from nibble.engine.distributed.group import Group
from nibble.engine.distributed.sharding import ExpertShare, span, split_channels, split_experts
from nibble.engine.layers.architecture import PROJECTIONS, MLPShape, MoEShape, RouterShape
from nibble.engine.layers.builder import Builder, Projection
from nibble.engine.layers.shared_expert import absorb
from nibble.kernels.dispatch.backend import Dense
from nibble.kernels.specs import FeedForward, Router


class MLP:
    def __init__(self, build: Builder, layer: str, shape: MLPShape) -> None:
        self.group = build.ranks.attention
        spec = _read_mlp(build, layer, shape, self.group)
        self.share = spec and build.keep(build.backend.mlp(spec))

    def __call__(self, x: Tensor) -> Tensor:
        return self.group.sum(self.share(x) if self.share else torch.zeros_like(x))


class MoE:
    def __init__(self, build: Builder, layer: str, shape: MoEShape, index: int) -> None:
        self.backend, self.group = build.backend, build.ranks.experts
        name = build.find([f"{layer}.{module}" for module in shape.modules])
        self.router = _load_router(build, name, shape.router)
        self.shared_gate = None
        if shape.shared_gate:
            self.shared_gate = build.matrix(f"{name}.{shape.shared_gate}", 1, build.hidden_size)[0]
        share = _share_experts(build, f"{name}.experts", shape, index)
        self.latent = _load_latent(build, name, shape, share)
        stacks = _read_experts(build, f"{name}.experts", shape, share)
        shared = shape.shared and _read_mlp(build, name, shape.shared, self.group)
        if shared and stacks and not self.latent and (longer := absorb(stacks[0][1], shared)):
            extra = self._pick_always(shared.up.n // longer.up.n)
            stacks[0], shared = ([*stacks[0][0], *extra], longer), None
        self.shared = shared and build.keep(self.backend.mlp(shared))
        router = self.router
        sizes = router.num_experts + router.num_shared, router.top_k + router.num_shared
        self.stacks = [build.keep(self.backend.experts(s, held, *sizes)) for held, s in stacks]

    def __call__(self, x: Tensor) -> Tensor:
        out = self._routed(x) if self.stacks else torch.zeros_like(x)
        if self.shared:
            out = self.backend.add_shared(out, self.shared(x), x, self.shared_gate)
        return self.group.sum(out)

    def _pick_always(self, count: int) -> range:
        """Gives every token `count` more experts, weighed by the shared gate. Returns their ids."""
        self.router = replace(self.router, num_shared=count)
        if self.shared_gate is not None:
            weight = torch.cat([self.router.weight, self.shared_gate[None]])
            self.router = replace(self.router, weight=weight, shared_gate=True)
        return range(self.router.num_experts, self.router.num_experts + count)

    def _routed(self, x: Tensor) -> Tensor:
        ids, weights = self.backend.route(x, self.router)
        if self.latent:
            x = self.latent[0](x)
        out = self.stacks[0](x, ids, weights)
        for stack in self.stacks[1:]:
            out += stack(x, ids, weights)
        return self.latent[1](out) if self.latent else out


def _read_mlp(build: Builder, parent: str, shape: MLPShape, group: Group) -> FeedForward | None:
    """This rank's term of the MLP's output, if it has one."""
    weights, hidden, name = build.weights, build.hidden_size, f"{parent}.{shape.module}"
    gate, up, down = (f"{name}.{projection}" for projection in PROJECTIONS)
    plan = split_channels(
        shape.width, group.size, weights.shard_alignment(down), weights.group_size(down)
    )
    if not plan[group.rank]:
        weights.skip(f"{name}.")
        return None
    channels, whole = span(plan[group.rank]), slice(0, hidden)
    down_bias = build.bias(Projection(down, hidden, whole, shape.bias))
    gated = shape.activation.name != "relu2"
    return FeedForward(
        gate=weights.linear(gate, shape.width, hidden, channels, whole) if gated else None,
        up=weights.linear(up, shape.width, hidden, channels, whole),
        down=weights.linear(down, hidden, shape.width, whole, channels),
        activation=shape.activation,
        gate_bias=build.bias(Projection(gate, shape.width, channels, shape.bias and gated)),
        up_bias=build.bias(Projection(up, shape.width, channels, shape.bias)),
        down_bias=None if channels.start else down_bias,
    )


def _load_router(build: Builder, block: str, shape: RouterShape) -> Router:
    name, count = build.find([f"{block}.{module}" for module in shape.modules]), shape.num_experts
    dtype = torch.float32 if shape.float32 else None
    choice_bias = None
    if shape.choice_bias:
        choice_bias = build.vector(f"{block}.{shape.choice_bias}", count, dtype=torch.float32)
    return Router(
        weight=build.matrix(name, count, build.hidden_size, dtype=dtype),
        top_k=shape.top_k,
        scoring=shape.scoring,
        renormalize=shape.renormalize,
        bias=build.vector(f"{name}.bias", count) if shape.bias else None,
        choice_bias=choice_bias,
        num_groups=shape.num_groups,
        top_groups=shape.top_groups,
        scale=shape.scale,
    )


def _share_experts(build: Builder, name: str, shape: MoEShape, index: int) -> ExpertShare:
    weights, group, count = build.weights, build.ranks.experts, shape.router.num_experts
    cuts = weights.shard_alignment(name), weights.group_size(name)
    plan = split_experts(count, shape.width, group.size, build.expert_parallel, *cuts)
    # The larger shares of an uneven plan go round from layer to layer, which evens out memory.
    return plan[(group.rank + index) % group.size]


def _load_latent(
    build: Builder, block: str, shape: MoEShape, share: ExpertShare
) -> tuple[Dense, Dense] | None:
    """The projections to and from the experts' size, whole on each rank that has a share."""
    names = f"{block}.fc1_latent_proj", f"{block}.fc2_latent_proj"
    if not shape.latent:
        return None
    for name in names:
        build.weights.skip(f"{name}.")
    if not share:
        return None
    hidden, first = build.hidden_size, share.experts.start == share.channels.start == 0
    down = Projection(names[0], shape.latent, slice(0, shape.latent), shape.latent_bias)
    up = Projection(names[1], hidden, slice(0, hidden), shape.latent_bias and first)
    return build.fused([down], hidden), build.fused([up], shape.latent)


def _read_experts(
    build: Builder, name: str, shape: MoEShape, share: ExpertShare
) -> list[tuple[list[int], FeedForward]]:
    """Stacks of one kind, each with its experts' ids."""
    weights, count = build.weights, shape.router.num_experts
    if not share:
        weights.skip(f"{name}.")
        return []
    channels, hidden = span(share.channels), shape.latent or build.hidden_size
    stacks = weights.experts(
        name, shape.projections, count, hidden, shape.width, share.experts, channels
    )
    if channels.start:  # the rank with the first channels adds it
        stacks = [(held, replace(spec, down_bias=None)) for held, spec in stacks]
    return [(held, replace(spec, activation=shape.activation)) for held, spec in stacks]
