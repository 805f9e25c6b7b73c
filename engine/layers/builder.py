"""What every layer is built from."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TypeVar

import torch
from torch import Tensor

from nibble.engine.checkpoint.weights import Weights
from nibble.engine.distributed.group import Ranks
from nibble.engine.layers.architecture import Architecture, Rope
from nibble.engine.layers.cache_scales import CacheScales
from nibble.kernels.dispatch.backend import Backend, Dense, Experts
from nibble.kernels.specs import Rotary
from nibble.kernels.weight import QuantWeight

ALL = slice(None)
Held = TypeVar("Held", Tensor, Dense, Experts)


@dataclass(frozen=True)
class Projection:
    """Some outputs of a linear module that has `n` in all."""

    module: str
    n: int
    rows: slice | Sequence[slice]  # several runs are joined in their order
    bias: bool = False


class Apart:
    """Projections of one input, each with an output of its own: views, so that none is copied."""

    def __init__(self, launches: Sequence[tuple[Dense, list[int]]]) -> None:
        self.launches = launches

    def __call__(self, x: Tensor) -> list[Tensor]:
        # The narrow ones come last, but run first: they fetch their weights during the norm.
        outputs = [dense(x).split(widths, dim=1) for dense, widths in reversed(self.launches)]
        return [part for parts in reversed(outputs) for part in parts]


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
        self.norms_add_one, rope = architecture.norms_add_one, architecture.rope
        self.rotary = build_rotary(rope, backend.device) if rope.frequencies else None
        self.cache_scales = CacheScales(weights, backend)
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

    def norm(self, module: str, size: int) -> Tensor:
        """What an RMS norm multiplies by. In 16 bits, 1 + weight would lose most of the weight."""
        if self.norms_add_one:
            return self.vector(f"{module}.weight", size, dtype=torch.float32) + 1
        return self.vector(f"{module}.weight", size)

    def matrix(
        self, module: str, n: int, k: int, rows: slice = ALL, dtype: torch.dtype | None = None
    ) -> Tensor:
        """A module's weight, expanded if it is quantized, for uses that are not a linear layer."""
        dtype = dtype or self.backend.dtype
        return self.keep(self.weights.tensor(f"{module}.weight", (n, k), rows, dtype))

    def bias(self, part: Projection) -> Tensor | None:
        if not part.bias:
            return None
        name, (rows, runs) = f"{part.module}.bias", _cover(part.rows)
        return select(self.weights.tensor(name, (part.n,), rows, self.backend.dtype), runs)

    def fused(self, parts: Sequence[Projection], k: int) -> Dense:
        """Several projections of one input, with their outputs side by side."""
        weights = [self._weight(part, k) for part in parts]
        return self.keep(self.backend.linear(weights, [self.bias(part) for part in parts]))

    def apart(self, parts: Sequence[Projection]) -> Apart:
        """Projections of the hidden state. Neighbours of one format share a launch."""
        read = [(self._weight(part, self.hidden_size), self.bias(part)) for part in parts]
        launches = []
        for _, run in groupby(read, lambda pair: pair[0].format):
            weights, biases = zip(*run, strict=True)
            dense = self.keep(self.backend.linear(weights, biases))
            launches.append((dense, [weight.n for weight in weights]))
        return Apart(launches)

    def output(self, module: str, k: int, columns: slice, bias: bool) -> Dense:
        """This rank's term of a projection back to the hidden size. The first term has the bias."""
        rows = slice(0, self.hidden_size)
        part = Projection(module, self.hidden_size, rows, bias)
        weight, offset = self.weights.linear(module, part.n, k, rows, columns), self.bias(part)
        return self.keep(self.backend.linear([weight], [None if columns.start else offset]))

    def _weight(self, part: Projection, k: int) -> QuantWeight:
        rows, runs = _cover(part.rows)
        weight = self.weights.linear(part.module, part.n, k, rows, slice(0, k))
        return weight.map(lambda tensor: select(tensor, runs), ("codes", "scales", "zeros"))


def select(tensor: Tensor, runs: Sequence[slice]) -> Tensor:
    """Some runs of rows, one after the other."""
    return tensor[runs[0]] if len(runs) == 1 else torch.cat([tensor[run] for run in runs])


def _cover(rows: slice | Sequence[slice]) -> tuple[slice, list[slice]]:
    """One run to read, and where the wanted ones lie in it."""
    if isinstance(rows, slice):
        return rows, [ALL]
    first, last = min(run.start for run in rows), max(run.stop for run in rows)
    return slice(first, last), [slice(run.start - first, run.stop - first) for run in rows]


def build_rotary(rope: Rope, device: torch.device) -> Rotary:
    positions = torch.arange(rope.max_positions, dtype=torch.float32, device=device)
    angles = positions.outer(torch.tensor(rope.frequencies, dtype=torch.float32, device=device))
    table = torch.stack([angles.cos(), angles.sin()], dim=1).mul_(rope.magnitude)
    return Rotary(table, rope.interleaved)
