"""The probes of the recurrent layers' kernels. They compare the output and the state left."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nibble.kernels.dispatch import registry
from nibble.kernels.dispatch.operations import Operations
from nibble.kernels.dispatch.probes.case import StepLimits
from nibble.kernels.dispatch.probes.operation import Call, OperationProbe, Random, Step
from nibble.kernels.specs import (
    Convolution,
    DeltaRule,
    GatedNorm,
    Mamba,
    RecurrentMetadata,
    StateSpec,
)

_CONV_STATE, _SSM_STATE = 0, 1  # In the order of `StateSpec.split`.


class _StatefulProbe(OperationProbe):
    def extra_steps(self, ops: Operations, limits: StepLimits) -> list[Step]:
        """A verify step for each run_len, with a whole run, a part of one and a single token."""
        return [
            Step((n, n - 1, 1), (2 * n, 2 * n, 1), padding=n, run_len=n) for n in limits.run_lens
        ]


@dataclass(frozen=True)
class ConvolutionProbe(_StatefulProbe):
    kernel = registry.CONVOLUTION

    convolution: Convolution
    state: StateSpec

    def __str__(self) -> str:
        return f"a convolution of {self.state.conv_channels} channels"

    def prepare(self, ops: Operations, step: Step, page_size: int) -> Call:
        random, layer = Random(ops), self.convolution
        spec = Convolution(random.like(layer.weight), random.like_optional(layer.bias))
        x = random.normal(step.num_tokens, self.state.conv_channels)
        return _stateful_call(
            lambda on, *state: on.convolve(x, *state, spec), random, step, self.state, _CONV_STATE
        )


@dataclass(frozen=True)
class MambaProbe(_StatefulProbe):
    kernel = registry.MAMBA

    mamba: Mamba
    state: StateSpec

    def __str__(self) -> str:
        return f"{self.state.num_heads} Mamba-2 heads"

    def prepare(self, ops: Operations, step: Step, page_size: int) -> Call:
        random, layer = Random(ops), self.mamba
        a, d = -random.like(layer.a).exp(), random.like(layer.d)
        spec = replace(layer, a=a, d=d, dt_bias=random.like(layer.dt_bias, mean=-3))
        x, b, c = _projections(random, step, self.state, layer)
        dt = random.normal(*x.shape[:2])
        return _stateful_call(
            lambda on, *state: on.mamba(x, b, c, dt, *state, spec), random, step, self.state
        )


@dataclass(frozen=True)
class DeltaRuleProbe(_StatefulProbe):
    kernel = registry.DELTA_RULE

    rule: DeltaRule
    state: StateSpec

    def __str__(self) -> str:
        return f"{self.state.num_heads} {'KDA' if self.rule.per_channel else 'delta-rule'} heads"

    def prepare(self, ops: Operations, step: Step, page_size: int) -> Call:
        random, layer = Random(ops), self.rule
        dt_bias = random.like(layer.dt_bias, mean=-3)
        spec = replace(layer, a_log=random.like(layer.a_log), dt_bias=dt_bias)
        v, q, k = _projections(random, step, self.state, layer)
        a, b = random.normal(len(v), *dt_bias.shape), random.normal(*v.shape[:2])
        return _stateful_call(
            lambda on, *state: on.delta_rule(q, k, v, a, b, *state, spec), random, step, self.state
        )


@dataclass(frozen=True)
class GatedNormProbe(OperationProbe):
    kernel = registry.GATED_NORM

    norm: GatedNorm
    spans_ranks: bool = False

    def __str__(self) -> str:
        return f"a gated norm of {len(self.norm.weight)} channels"

    def prepare(self, ops: Operations, step: Step, page_size: int) -> Call:
        random = Random(ops)
        spec = replace(self.norm, weight=random.like(self.norm.weight, 1, 0.2))
        x, z = (random.normal(step.num_tokens, len(spec.weight)) for _ in range(2))

        def results(on: Operations) -> list[Tensor]:
            if not self.spans_ranks:
                return [on.gated_norm(x, z, spec)]
            squares = on.gated_squares(x, z, spec)
            return [squares, on.gated_norm(x, z, spec, squares)]

        return Call(results, results)


def _projections(
    random: Random, step: Step, state: StateSpec, layer: Mamba | DeltaRule
) -> list[Tensor]:
    """The values and the two kinds of key, as views of one convolution's output."""
    key_heads = (state.num_heads - 1 + layer.head_offset) // layer.group_size + 1
    shapes = [(state.num_heads, state.value_dim), *[(key_heads, state.key_dim)] * 2]
    widths = [heads * dim for heads, dim in shapes]
    parts = random.normal(step.num_tokens, sum(widths)).split(widths, dim=1)
    return [part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True)]


def _stateful_call(
    run: Callable[[Operations, Tensor, RecurrentMetadata], Tensor],
    random: Random,
    step: Step,
    state: StateSpec,
    part: int = _SSM_STATE,
) -> Call:
    """Make a call that runs a recurrence, and gives its output and the state that it leaves.

    Sequence i writes slot i. Unless it is new, it starts from the last slot, which all share.
    """
    count, padding = len(step.seq_lens), [-1] * step.padding
    lengths = zip(step.query_lens, step.seq_lens, strict=True)
    metadata = RecurrentMetadata(
        query_start_loc=random.ints(step.query_start_loc),
        read_slots=random.ints([-1 if new == whole else count for new, whole in lengths] + padding),
        write_slots=random.ints([*range(count), *padding]),
        decode_only=step.decode_only,
        run_len=step.run_len,
    )
    variants = [metadata, replace(metadata, states_only=True)] if step.run_len > 1 else [metadata]
    cache = random.normal(*state.shape(count + 1)).to(torch.float32)

    def results(on: Operations) -> list[Tensor]:
        written = [state.split(cache.clone())[part] for _ in variants]
        outputs = [run(on, *pair) for pair in zip(written, variants, strict=True)]
        return [outputs[0][: step.num_real_tokens], *written]

    return Call(lambda on: [run(on, state.split(cache)[part], each) for each in variants], results)
