"""The probe of the router. It compares the weight that each token gives to each expert."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from nibble.kernels.dispatch.operations import Operations
from nibble.kernels.dispatch.probes.operation import Call, OperationProbe, Random, Step
from nibble.kernels.dispatch.registry import ROUTER
from nibble.kernels.reference.routing import route
from nibble.kernels.specs import Router

_CANDIDATES, _PERTURBATIONS = 64, 12


@dataclass(frozen=True)
class RouterProbe(OperationProbe):
    kernel = ROUTER

    router: Router

    def __str__(self) -> str:
        return f"a router that picks {self.router.top_k} of {self.router.num_experts} experts"

    def inputs(self, random: Random, step: Step) -> tuple[Router, Tensor]:
        """A random router of this shape, and a step's tokens, each with an RMS of 1."""
        layer = self.router
        router = replace(
            layer,
            weight=random.like(layer.weight, std=layer.weight.shape[1] ** -0.5),
            bias=random.like_optional(layer.bias, std=0.5),
            choice_bias=random.like_optional(layer.choice_bias, std=0.1),
            expert_scales=random.like_optional(layer.expert_scales, 1, 0.2),
        )
        tokens = _clear_of_ties(random, router)
        return router, tokens[torch.arange(step.num_tokens, device=random.device) % len(tokens)]

    def prepare(self, ops: Operations, step: Step, page_size: int) -> Call:
        random = Random(ops)
        router, x = self.inputs(random, step)
        num_real_tokens = random.ints([step.num_real_tokens])
        return Call(
            lambda on: on.route(x, router, num_real_tokens),
            lambda on: [routing_matrix(router, *on.route(x, router, num_real_tokens))],
        )


def routing_matrix(router: Router, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
    """Spread each token's weights over all experts. Unlike a scatter, a bad id cannot fault."""
    experts = torch.arange(router.num_experts + router.num_shared, device=topk_ids.device)
    return ((topk_ids[..., None] == experts) * topk_weights[..., None]).sum(1)


def _clear_of_ties(random: Random, router: Router) -> Tensor:
    """Tokens whose picks survive small perturbations. A near tie may rightly go either way."""
    x = random.normal(_CANDIDATES, router.weight.shape[1], dtype=torch.float32)
    x = F.rms_norm(x, x.shape[1:]).to(random.dtype)
    noise = random.normal(_PERTURBATIONS, *x.shape, dtype=torch.float32, std=0.01)
    ids, _ = route((x + noise).flatten(0, 1), router)
    picks = ids.sort().values.unflatten(0, noise.shape[:2])
    return x[(picks == picks[0]).all(2).all(0)]
