"""The probes of the RMS norms, the gates and the soft cap."""

from dataclasses import dataclass

from torch import Tensor

from nibble.kernels.dispatch import registry
from nibble.kernels.dispatch.operations import Operations
from nibble.kernels.dispatch.probes.case import StepLimits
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
class SandwichProbe(OperationProbe):
    kernel = registry.RMS_NORM

    x_weight: Tensor
    input_weights: Tensor
    output_weights: Tensor

    def __str__(self) -> str:
        return f"sandwich norms of {len(self.x_weight)} channels"

    def prepare(self, ops: Operations, step: Step, page_size: int) -> Call:
        random, weights = Random(ops), (self.x_weight, self.input_weights, self.output_weights)
        x_weight, inputs, outputs = (random.like(weight, 1, 0.2) for weight in weights)
        x, old_stream, *branches = random.normal(4, step.num_tokens, len(x_weight), std=3)
        branches, scale = branches[: min(len(outputs), 2)], random.ints([3]) / 4

        def results(on: Operations) -> list[Tensor]:
            stream = old_stream.clone()
            normed = on.sandwich_inputs(x, x_weight, stream, inputs, 1e-6)
            return [*normed, on.sandwich_output(branches, outputs, stream, scale, 1e-6), stream]

        return Call(results, results)


@dataclass(frozen=True)
class SoftCapProbe(OperationProbe):
    kernel = registry.GATES

    width: int
    cap: float

    def __str__(self) -> str:
        return f"a soft cap on {self.width} logits"

    def steps(self, limits: StepLimits) -> list[Step]:
        return [Step((1, 1), (1, 1))]

    def prepare(self, ops: Operations, step: Step, page_size: int) -> Call:
        logits = Random(ops).normal(step.num_tokens, self.width, std=self.cap)

        def results(on: Operations) -> list[Tensor]:
            return [on.soft_cap(logits, self.cap)]

        return Call(results, results)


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
