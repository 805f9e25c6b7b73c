"""Gemma 4's feed-forward block: an MLP beside routed experts, all between sandwich norms."""

from dataclasses import replace

import torch
from torch import Tensor

from nibble.engine.distributed.group import Group
from nibble.engine.layers.architecture import MoEConfig, SandwichConfig
from nibble.engine.layers.batch import Batch
from nibble.engine.layers.builder import Builder
from nibble.engine.layers.feed_forward import MLP, expert_shard, load_router, read_experts
from nibble.kernels.dispatch.probes.elementwise import SandwichProbe
from nibble.kernels.dispatch.probes.router import RouterProbe
from nibble.kernels.specs import CacheSpec, PendingNorm


class SandwichFeedForward:
    """Adds norm(norm(MLP) + norm(experts)), or norm(MLP), to the stream, and then scales it.

    Its pending norm applies to attention's output, before that joins the stream. The MLP, the
    experts and the router then each read the stream through a norm of their own. A norm needs a
    whole sum, so the block does its own all-reduces, and every rank returns the whole result.
    """

    fuses_norm = True

    def __init__(self, build: Builder, layer: str, config: SandwichConfig, index: int) -> None:
        self.backend, self.group, size = build.backend, Group(), build.hidden_size
        self.cache_specs: dict[str, CacheSpec] = {}
        self.mlp = MLP(build, layer, config.mlp)
        self.experts = config.moe and _ScaledExperts(build, layer, config.moe, index)

        def norms(side: str, *suffixes: str) -> list[Tensor]:
            return [build.norm(f"{layer}.{side}_feedforward_layernorm{s}", size) for s in suffixes]

        inputs, outputs = norms("pre", ""), norms("post", "")
        if self.experts:
            router_norm = build.vector(f"{layer}.router.scale", size, dtype=torch.float32)
            inputs += [*norms("pre", "_2"), router_norm * size**-0.5]
            outputs += norms("post", "_1", "_2")
        self.input_norms, self.output_norms = torch.stack(inputs), torch.stack(outputs)
        self.scale = build.vector(f"{layer}.layer_scalar", 1, dtype=torch.float32)
        self.backend.declare(
            SandwichProbe(build.meta_norm_weight(), self.input_norms, self.output_norms)
        )

    def __call__(self, pending: PendingNorm, batch: Batch) -> Tensor:
        backend, stream, eps = self.backend, pending.stream, pending.eps
        x = backend.sandwich_inputs(pending.x, pending.weight, stream, self.input_norms, eps)
        branches = [self.mlp.group.all_reduce(self.mlp(x[0], batch))]
        if self.experts:
            branches.append(self.experts.group.all_reduce(self.experts(x[1], x[2], batch)))
        return backend.sandwich_output(branches, self.output_norms, stream, self.scale, eps)


class _ScaledExperts:
    """Routed experts, each with a learned scale on its routing weight."""

    def __init__(self, build: Builder, layer: str, config: MoEConfig, index: int) -> None:
        self.backend, self.group = build.backend, build.ranks.experts
        name = build.resolve([f"{layer}.experts", f"{layer}.moe.experts"])
        count = config.router.num_experts
        scales = build.vector(f"{layer}.router.per_expert_scale", count, dtype=torch.float32)
        self.router = replace(load_router(build, layer, config.router), expert_scales=scales)
        stacks = read_experts(build, name, config, expert_shard(build, name, config, index))
        self.stacks = [
            build.track(self.backend.experts(spec, held, count, config.router.top_k))
            for held, spec in stacks
        ]
        self.backend.declare(RouterProbe(self.router))

    def __call__(self, x: Tensor, for_router: Tensor, batch: Batch) -> Tensor:
        """Return this rank's partial sum."""
        if not self.stacks:
            return torch.zeros_like(x)
        ids, weights = self.backend.route(for_router, self.router, batch.num_real_tokens)
        out = self.stacks[0](x, ids, weights)
        for stack in self.stacks[1:]:
            out += stack(x, ids, weights)
        return out
