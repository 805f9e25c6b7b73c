"""Loads one rank's shard of each weight, and builds the backend's linear layers from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TypeVar

import torch
from torch import Tensor

from nibble.engine.checkpoint.weights import Weights
from nibble.engine.distributed.group import Ranks
from nibble.engine.layers.architecture import Architecture, QueryScaling, Rope
from nibble.engine.layers.cache_scales import CacheScales
from nibble.kernels.dispatch.backend import Backend, Dense, Experts
from nibble.kernels.specs import Rotary
from nibble.kernels.weight import Format, QuantWeight

ALL = slice(None)
Sized = TypeVar("Sized", Tensor, Dense, Experts)


@dataclass(frozen=True)
class Projection:
    """A shard of a linear module: some `rows` of its weight, which has `n` output rows in all."""

    module: str
    n: int
    rows: slice | Sequence[slice]  # several slices are concatenated in the order given
    bias: bool = False
    bare: bool = False  # `module` names an unquantized tensor, and not a module with a `weight`

    @classmethod
    def whole(cls, module: str, n: int) -> "Projection":
        """All rows, for a projection that is replicated."""
        return cls(module, n, slice(0, n))

    @property
    def width(self) -> int:
        """The number of its rows on this rank."""
        parts = [self.rows] if isinstance(self.rows, slice) else self.rows
        return sum(part.stop - part.start for part in parts)


class SplitLinear:
    """Several projections of one input. It returns one view for each, so nothing is copied."""

    def __init__(self, launches: Sequence[tuple[Dense, list[int]]]) -> None:
        self.launches = launches

    def __call__(self, x: Tensor) -> list[Tensor]:
        # The small projections are listed last but launched first. With programmatic dependent
        # launch, they then load their weights while the preceding norm is still running.
        outputs = [dense(x).split(widths, dim=1) for dense, widths in reversed(self.launches)]
        return [part for parts in reversed(outputs) for part in parts]


class Builder:
    """Loads one rank's weights into tensors and backend layers, and counts their bytes."""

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
        self.norms_add_one, self.rope = architecture.norms_add_one, architecture.rope
        self.rotary = build_rotary(self.rope, backend.device) if self.rope.frequencies else None
        self._rotaries = {self.rope: self.rotary}
        self._query_scales: dict[QueryScaling, Tensor] = {}
        self.names, self.cache_scales = architecture.names, CacheScales(weights, backend)
        self.nbytes = self.host_table_bytes = 0

    def track(self, loaded: Sized) -> Sized:
        """Count a tensor or layer that the model keeps towards the weights' memory."""
        self.nbytes += loaded.nbytes
        return loaded

    def layer_rotary(self, rope: Rope | None) -> Rotary | None:
        """Return the table for a layer's own RoPE, if it has one. Equal ones share a table."""
        rope = replace(rope or self.rope, max_positions=self.rope.max_positions)
        if rope not in self._rotaries:
            self._rotaries[rope] = rotary = build_rotary(rope, self.backend.device)
            self.track(rotary.table)
        return self._rotaries[rope]

    def query_scales(self, scaling: QueryScaling | None) -> Tensor | None:
        """Return the factor on the queries at each position, in float32. Layers share it."""
        if scaling is None:
            return None
        if scaling not in self._query_scales:
            positions = torch.arange(self.rope.max_positions, device=self.backend.device)
            scales = 1 + scaling.beta * (positions // scaling.period).float().log1p()
            self._query_scales[scaling] = self.track(scales)
        return self._query_scales[scaling]

    def resolve(self, names: Sequence[str]) -> str:
        """Return the first name that the checkpoint has. If it has none, return the first name,
        which the error for the missing tensor will then show."""
        return next((name for name in names if self.weights.has(name)), names[0])

    def vector(
        self, name: str, size: int, rows: slice = ALL, dtype: torch.dtype | None = None
    ) -> Tensor:
        return self.track(self.weights.tensor(name, (size,), rows, dtype or self.backend.dtype))

    def norm(self, module: str, size: int) -> Tensor:
        """Load an RMS norm's weight. 1 + weight is float32, as 16 bits would round most away."""
        if self.norms_add_one:
            return self.vector(f"{module}.weight", size, dtype=torch.float32) + 1
        return self.vector(f"{module}.weight", size)

    def meta_norm_weight(self) -> Tensor:
        """A meta tensor with the shape and dtype of a block's norm weight, for a probe."""
        dtype = torch.float32 if self.norms_add_one else self.backend.dtype
        return torch.empty(self.hidden_size, dtype=dtype, device="meta")

    def matrix(
        self, module: str, n: int, k: int, rows: slice = ALL, dtype: torch.dtype | None = None
    ) -> Tensor:
        """Load a module's weight as a plain tensor, dequantizing it if necessary."""
        dtype = dtype or self.backend.dtype
        return self.track(self.weights.tensor(f"{module}.weight", (n, k), rows, dtype))

    def bias(self, part: Projection) -> Tensor | None:
        if not part.bias:
            return None
        name, (rows, slices) = f"{part.module}.bias", _bounding_slice(part.rows)
        return take_rows(self.weights.tensor(name, (part.n,), rows, self.backend.dtype), slices)

    def merged_linear(self, parts: Sequence[Projection], k: int) -> Dense:
        """Build one layer from several projections of one input. Their outputs are concatenated."""
        weights = [self._weight(part, k) for part in parts]
        return self.track(self.backend.linear(weights, [self.bias(part) for part in parts]))

    def split_linear(self, parts: Sequence[Projection]) -> SplitLinear:
        """Build projections of the hidden state. Adjacent ones of one format share a launch."""
        read = [(self._weight(part, self.hidden_size), self.bias(part)) for part in parts]
        launches = []
        for _, same_format in groupby(read, lambda pair: pair[0].format):
            weights, biases = zip(*same_format, strict=True)
            dense = self.track(self.backend.linear(weights, biases))
            launches.append((dense, [weight.n for weight in weights]))
        return SplitLinear(launches)

    def row_parallel_linear(self, module: str, k: int, columns: slice, bias: bool) -> Dense:
        """Build this rank's shard of a projection to the hidden size, which gives a partial sum.

        Only the rank with the first input columns adds the bias.
        """
        rows = slice(0, self.hidden_size)
        part = Projection(module, self.hidden_size, rows, bias)
        weight, offset = self.weights.linear(module, part.n, k, rows, columns), self.bias(part)
        return self.track(self.backend.linear([weight], [None if columns.start else offset]))

    def _weight(self, part: Projection, k: int) -> QuantWeight:
        rows, slices = _bounding_slice(part.rows)
        if part.bare:
            weight = QuantWeight(Format.PLAIN, self.weights.tensor(part.module, (part.n, k), rows))
        else:
            weight = self.weights.linear(part.module, part.n, k, rows, slice(0, k))
        return weight.map(lambda tensor: take_rows(tensor, slices), ("codes", "scales", "zeros"))


def take_rows(tensor: Tensor, slices: Sequence[slice]) -> Tensor:
    """Concatenate some slices of a tensor's rows."""
    return tensor[slices[0]] if len(slices) == 1 else torch.cat([tensor[rows] for rows in slices])


def _bounding_slice(rows: slice | Sequence[slice]) -> tuple[slice, list[slice]]:
    """Return one slice that covers all of `rows`, and their offsets within it."""
    if isinstance(rows, slice):
        return rows, [ALL]
    first, last = min(part.start for part in rows), max(part.stop for part in rows)
    return slice(first, last), [slice(part.start - first, part.stop - first) for part in rows]


def build_rotary(rope: Rope, device: torch.device) -> Rotary:
    positions = torch.arange(rope.max_positions, dtype=torch.float32, device=device)
    angles = positions.outer(torch.tensor(rope.frequencies, dtype=torch.float32, device=device))
    table = torch.stack([angles.cos(), angles.sin()], dim=1).mul_(rope.attention_factor)
    return Rotary(table, rope.interleaved)
