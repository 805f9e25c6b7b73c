"""What every layer is built from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from nibble.engine.checkpoint.source import Weights
from nibble.engine.layers.shapes import Architecture, Rope
from nibble.engine.parallel.group import Ranks
from nibble.kernels.backend import Backend, Dense, Experts
from nibble.kernels.specs import Rotary

ALL = slice(None)
Held = TypeVar("Held", Tensor, Dense, Experts)


@dataclass(frozen=True)
class Projection:
    """Some outputs of a linear module that has `n` in all."""

    module: str
    n: int
    rows: slice
    bias: bool = False


class Builder:
    """Reads one rank's weights into the backend's operations, and counts the bytes they take."""

    def __init__(
        self,
        architecture: Architecture,
        weights: Weights,
        backend: Backend,
        ranks: Ranks,
        expert_parallel: bool,
    ) -> None:
        self.weights, self.backend, self.ranks = weights, backend, ranks
        self.expert_parallel = expert_parallel
        self.hidden_size, self.norm_eps = architecture.hidden_size, architecture.norm_eps
        self.rotary = build_rotary(architecture.rope, backend.device)
        self.nbytes = 0

    def keep(self, held: Held) -> Held:
        self.nbytes += held.nbytes
        return held

    def find(self, names: Sequence[str]) -> str:
        """The first of several spellings that the checkpoint has, or the first for its error."""
        return next((name for name in names if self.weights.has(name)), names[0])

    def vector(
        self, name: str, size: int, rows: slice = ALL, dtype: torch.dtype | None = None
    ) -> Tensor:
        return self.keep(self.weights.tensor(name, (size,), rows, dtype or self.backend.dtype))

    def matrix(
        self, module: str, n: int, k: int, rows: slice = ALL, dtype: torch.dtype | None = None
    ) -> Tensor:
        """A module's weight, expanded if it is quantized, for uses that are not a linear layer."""
        dtype = dtype or self.backend.dtype
        return self.keep(self.weights.tensor(f"{module}.weight", (n, k), rows, dtype))

    def bias(self, part: Projection) -> Tensor | None:
        if not part.bias:
            return None
        return self.weights.tensor(f"{part.module}.bias", (part.n,), part.rows, self.backend.dtype)

    def fused(self, parts: Sequence[Projection], k: int) -> Dense:
        """Several projections of one input, with their outputs side by side."""
        weights = [self.weights.linear(p.module, p.n, k, p.rows, slice(0, k)) for p in parts]
        return self.keep(self.backend.linear(weights, [self.bias(part) for part in parts]))

    def output(self, module: str, k: int, columns: slice, bias: bool) -> Dense:
        """This rank's term of a projection back to the hidden size. The first term has the bias."""
        rows = slice(0, self.hidden_size)
        part = Projection(module, self.hidden_size, rows, bias)
        weight, offset = self.weights.linear(module, part.n, k, rows, columns), self.bias(part)
        return self.keep(self.backend.linear([weight], [None if columns.start else offset]))


def build_rotary(rope: Rope, device: torch.device) -> Rotary:
    positions = torch.arange(rope.max_positions, dtype=torch.float32, device=device)
    angles = positions.outer(torch.tensor(rope.frequencies, dtype=torch.float32, device=device))
    table = torch.stack([angles.cos(), angles.sin()], dim=1).mul_(rope.magnitude)
    return Rotary(table, rope.interleaved)
