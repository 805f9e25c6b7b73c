"""What the layers of `dequant` and `native` share on the host."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nibble.kernels.specs import FeedForward
from nibble.kernels.weight import QuantWeight

MAX_BUCKET = 8192

# The weights and biases of the projections that one GEMM computes.
Projections = tuple[list[QuantWeight], list[Tensor | None]]
# Says whether one GEMM can multiply by both of two weights.
CanJoin = Callable[[QuantWeight, QuantWeight], bool]


def bucket(num_tokens: int) -> int:
    """The nearest power of two. Batches in one bucket share their tiles, and so their kernels."""
    return min(1 << round(math.log2(max(num_tokens, 1))), MAX_BUCKET)


def linear_projections(
    weights: Sequence[QuantWeight], biases: Sequence[Tensor | None], can_join: CanJoin
) -> list[Projections]:
    """Group a linear layer's projections into GEMMs. Neighbours share one if they can."""
    groups: list[Projections] = []
    for weight, bias in zip(weights, biases, strict=True):
        if not groups or not can_join(groups[-1][0][0], weight):
            groups.append(([], []))
        groups[-1][0].append(weight)
        groups[-1][1].append(bias)
    return groups


def gate_up_projections(spec: FeedForward, can_join: CanJoin) -> list[Projections]:
    """Group gate and up into GEMMs: one, unless the two weights cannot be joined."""
    if spec.gate is None:
        return [([spec.up], [spec.up_bias])]
    if can_join(spec.gate, spec.up):
        return [([spec.gate, spec.up], [spec.gate_bias, spec.up_bias])]
    return [([spec.gate], [spec.gate_bias]), ([spec.up], [spec.up_bias])]


def concat_outputs(outputs: Sequence[Tensor]) -> Tensor:
    """Put the outputs [T, N] of several GEMMs side by side, without copying a single one."""
    return outputs[0] if len(outputs) == 1 else torch.cat(list(outputs), dim=1)
