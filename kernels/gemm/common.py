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


def bucket(num_tokens: int) -> int:
    """The nearest power of two. Batches in one bucket share their tiles, and so their kernels."""
    return min(1 << round(math.log2(max(num_tokens, 1))), MAX_BUCKET)


def gate_up_projections(
    spec: FeedForward, can_join: Callable[[QuantWeight, QuantWeight], bool]
) -> list[Projections]:
    """Group gate and up into GEMMs: one, unless the two weights cannot be joined."""
    if spec.gate is None:
        return [([spec.up], [spec.up_bias])]
    if can_join(spec.gate, spec.up):
        return [([spec.gate, spec.up], [spec.gate_bias, spec.up_bias])]
    return [([spec.gate], [spec.gate_bias]), ([spec.up], [spec.up_bias])]


def concat_outputs(outputs: Sequence[Tensor]) -> Tensor:
    """Put the outputs [T, N] of several GEMMs side by side, without copying a single one."""
    return outputs[0] if len(outputs) == 1 else torch.cat(list(outputs), dim=1)
