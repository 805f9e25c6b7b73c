"""Gemma 4's feed-forward block: an MLP beside routed experts, all between sandwich norms."""

import torch
from torch import Tensor

from nibble.engine.distributed.group import Group
from nibble.engine.layers.architecture import SandwichConfig
from nibble.engine.layers.batch import Batch
from nibble.engine.layers.builder import Builder
from nibble.engine.layers.feed_forward import MLP, MoE
from nibble.kernels.dispatch.probes.elementwise import SandwichProbe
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
        self.experts = config.moe and MoE(build, layer, config.moe, index)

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

    def __call__(self, x: PendingNorm, batch: Batch) -> Tensor:
        backend, stream, eps = self.backend, x.stream, x.eps
        inputs = backend.sandwich_inputs(x.x, x.weight, stream, self.input_norms, eps)
        branches = [self.mlp.group.all_reduce(self.mlp(inputs[0], batch))]
        if self.experts:
            routed = _run_experts(self.experts, inputs[1], inputs[2], batch)
            branches.append(self.experts.group.all_reduce(routed))
        return backend.sandwich_output(branches, self.output_norms, stream, self.scale, eps)


def _run_experts(moe: MoE, x: Tensor, for_router: Tensor, batch: Batch) -> Tensor:
    if not moe.fuses_norm:  # This rank routes nothing.
        return torch.zeros_like(x)
    return moe.routed(x, *moe.backend.route(for_router, moe.router, batch.num_real_tokens), batch)
