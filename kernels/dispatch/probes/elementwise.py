"""The probes of the RMS norm and the gates."""

from dataclasses import dataclass

from torch import Tensor

from nibble.kernels.dispatch import registry
from nibble.kernels.dispatch.operations import Operations
from nibble.kernels.dispatch.probes.operation import Call, OperationProbe, Random, Step


@dataclass(frozen=True)
class RmsNormProbe(OperationProbe):
    kernel = registry.RMS_NORM

    weight: Tensor

    def __str__(self) -> str:
        return f"an RMS norm of {len(self.weight)} channels"

    def prepare(self, ops: Operations, step: Step, page_size: int) -> Call:
        random = Random(ops)
        weight = random.like(self.weight, 1, 0.2)
        x, residual = (random.normal(step.num_tokens, len(weight)) for _ in range(2))

        def results(on: Operations) -> list[Tensor]:
            added = residual.clone()
            return [on.rms_norm(x, weight, 1e-6), on.rms_norm(x, weight, 1e-6, added), added]

        return Call(lambda on: on.rms_norm(x, weight, 1e-6, residual), results)


@dataclass(frozen=True)
class OutputGateProbe(OperationProbe):
    kernel = registry.GATES

    width: int
    channels_per_gate: int = 1
    softplus: bool = False

    def __str__(self) -> str:
        return f"an output gate of {self.width} channels"

    def prepare(self, ops: Operations, step: Step, page_size: int) -> Call:
        x, gate = Random(ops).normal(2, step.num_tokens, self.width)
        gate = gate[:, : self.width // self.channels_per_gate]

        def results(on: Operations) -> list[Tensor]:
            return [on.output_gate(x.clone(), gate, self.softplus)]

        return Call(lambda on: on.output_gate(x, gate, self.softplus), results)


@dataclass(frozen=True)
class SharedExpertSumProbe(OperationProbe):
    kernel = registry.GATES

    hidden_size: int
    gated: bool

    def __str__(self) -> str:
        return f"a shared expert's sum of {self.hidden_size} channels"

    def prepare(self, ops: Operations, step: Step, page_size: int) -> Call:
        random, size = Random(ops), self.hidden_size
        routed, shared, x = (random.normal(step.num_tokens, size) for _ in range(3))
        weight = random.normal(size, std=size**-0.5) if self.gated else None

        def results(on: Operations) -> list[Tensor]:
            return [on.add_shared(routed.clone(), shared, x, weight)]

        return Call(lambda on: on.add_shared(routed, shared, x, weight), results)
