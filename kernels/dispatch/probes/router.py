"""The probe of the router. It compares the weight that each token gives to each expert."""

from dataclasses import dataclass, replace

import torch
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

    def prepare(self, ops: Operations, step: Step, page_size: int) -> Call:
        random, layer = Random(ops), self.router
        router = replace(
            layer,
            weight=random.like(layer.weight, std=layer.weight.shape[1] ** -0.5),
            bias=random.like_optional(layer.bias, std=0.5),
            choice_bias=random.like_optional(layer.choice_bias, std=0.1),
        )
        tokens = _clear_of_ties(random, router)
        x = tokens[torch.arange(step.num_tokens, device=ops.device) % len(tokens)]

        def results(on: Operations) -> list[Tensor]:
            ids, weights = on.route(x, router)
            experts = torch.arange(router.num_experts + router.num_shared, device=ops.device)
            # An id out of range matches no expert here, where a scatter would fault.
            return [((ids[..., None] == experts) * weights[..., None]).sum(1)]

        return Call(lambda on: on.route(x, router), results)


def _clear_of_ties(random: Random, router: Router) -> Tensor:
    """Tokens whose picks survive small perturbations. A near tie may rightly go either way."""
    x = random.normal(_CANDIDATES, router.weight.shape[1])
    noise = random.normal(_PERTURBATIONS, *x.shape, dtype=torch.float32, std=0.002)
    ids, _ = route((x + noise).flatten(0, 1), router)
    picks = ids.sort().values.unflatten(0, noise.shape[:2])
    return x[(picks == picks[0]).all(2).all(0)]
