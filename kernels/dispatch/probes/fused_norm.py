"""The probes of RMS norms that are fused into a block's first kernel.

Their reference is the norm's twin, followed by the same layer without the fusion.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from nibble.kernels.dispatch.operations import Operations
from nibble.kernels.dispatch.probes.case import StepLimits
from nibble.kernels.dispatch.probes.operation import Call, OperationProbe, Random, Step
from nibble.kernels.dispatch.probes.router import RouterProbe, routing_matrix
from nibble.kernels.dispatch.registry import FUSED_NORM
from nibble.kernels.gemm.dequant.layers import Linear
from nibble.kernels.specs import PendingNorm, Router

_SMALL_STEPS = [Step((1,) * count, (1,) * count) for count in (1, 2, 4)]


@dataclass(frozen=True)
class NormLinearProbe(OperationProbe):
    kernel = FUSED_NORM

    norm_weight: Tensor
    linear: Any  # A `Dense`.
    has_residual: bool = True

    def __str__(self) -> str:
        return f"a norm of {len(self.norm_weight)} channels before a linear layer"

    def steps(self, limits: StepLimits) -> list[Step]:
        steps = _SMALL_STEPS if isinstance(self.linear, Linear) else []
        return [step for step in steps if self.linear.fuses_norm(step.num_tokens)]

    def prepare(self, ops: Operations, step: Step, page_size: int) -> Call:
        random = Random(ops)
        weight = random.like(self.norm_weight, 1, 0.2)
        x, residual = (random.normal(step.num_tokens, len(weight), std=3) for _ in range(2))

        def results(on: Operations) -> list[Tensor]:
            norm = PendingNorm(x, None, weight, 1e-6)
            if self.has_residual:
                norm.residual, norm.scale = residual.clone(), 0.5
            # What the real weights spoil is no fault of the kernel's.
            return [on.fused_norm_linear(norm, self.linear).nan_to_num(0, 0, 0), norm.stream]

        return Call(results, results)


@dataclass(frozen=True)
class NormRouterProbe(OperationProbe):
    kernel = FUSED_NORM

    norm_weight: Tensor
    router: Router

    def __str__(self) -> str:
        return f"a norm of {len(self.norm_weight)} channels before a router"

    def steps(self, limits: StepLimits) -> list[Step]:
        return _SMALL_STEPS[-1:]

    def prepare(self, ops: Operations, step: Step, page_size: int) -> Call:
        random = Random(ops)
        router, tokens = RouterProbe(self.router).inputs(random, step)
        # The norm gives back these tokens, which are clear of ties, if they have an RMS of 1 and
        # its weight undoes the signs. Powers of two keep the sum exact.
        weight = random.like(self.norm_weight).sign()
        x = tokens * weight.to(tokens.dtype)
        num_real_tokens = random.ints([step.num_tokens - 1])

        def results(on: Operations) -> list[Tensor]:
            norm = PendingNorm(4 * x, 2 * x, weight, 1e-6, 0.5)
            normed, *routing = on.norm_and_route(norm, router, num_real_tokens)
            return [normed, norm.stream, routing_matrix(router, *routing)]

        return Call(results, results)
