"""What --cpu-offload-gb would do, for `nibble explain`: the split and the link's traffic."""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nibble.engine.distributed.host_memory import GIB
from nibble.kernels.dispatch.offload_budget import OffloadBudget, StackSize


@dataclass(frozen=True)
class RankOffload:
    """One rank's experts in the host's memory."""

    host_bytes: int = 0
    saved_bytes: int = 0  # on the GPU, where buffers take some back
    share_on_host: float = 0.0  # of its experts' bytes
    bytes_per_token: int = 0  # that one stream fetches from the host, under uniform routing


class _Stack(NamedTuple):
    size: StackSize
    chance: float  # that a token uses one given expert


class OffloadPlanner:
    """An `Offloader` that only notes each rank's MoE layers."""

    def __init__(self) -> None:
        self._ranks: list[list[list[_Stack]]] = []
        self._layer: list[_Stack] = []

    def start(self, num_moe_layers: int) -> None:
        self._ranks.append([])
        self._layer = []

    def wrap(
        self, layer: Any, size: StackSize, local_experts: Sequence[int], num_experts: int
    ) -> Any:
        self._layer.append(_Stack(size, layer.top_k / num_experts))
        return layer

    def end_layer(self) -> None:
        self._ranks[-1].append(self._layer)
        self._layer = []

    def plan(self, gib: float) -> list[RankOffload]:
        """Return each rank's split, in the order in which the ranks were built."""
        return [_split(layers, int(gib * GIB)) if gib else RankOffload() for layers in self._ranks]

    def least_gib(self, suffices: Callable[[int], bool]) -> int | None:
        """Return the smallest whole number of GiB that suffices, if any does."""
        most = max(offload.saved_bytes for offload in self.plan(2**30))
        sizes = range(1, math.ceil(most / GIB) + 1)
        index = bisect.bisect_left(sizes, True, key=suffices)
        return sizes[index] if index < len(sizes) else None


def _split(layers: list[list[_Stack]], nbytes: int) -> RankOffload:
    budget, fetched, total = OffloadBudget(nbytes, len(layers)), 0.0, 0
    for stacks in layers:
        counts = budget.take_layer([stack.size for stack in stacks])
        for count, (size, chance) in zip(counts, stacks, strict=True):
            fetched += count * size.row_bytes * chance
            total += size.num_experts * size.row_bytes
    share = budget.host_bytes / max(total, 1)
    return RankOffload(budget.host_bytes, budget.saved_bytes, share, round(fetched))
