"""Decides how many of each layer's experts go to the host, as the layers are loaded."""

import math
from collections.abc import Hashable, Iterable, Sequence
from itertools import compress
from typing import NamedTuple


class StackSize(NamedTuple):
    num_experts: int  # on this rank
    row_bytes: int  # that can be moved, of one expert
    layout: Hashable = None  # Stacks of one layout share a staging buffer.


class OffloadBudget:
    """Spreads `nbytes` of savings on the device evenly over `num_layers` MoE layers.

    The staging and landing buffers take some of the device's memory back, so that much more is
    moved. At most `host_limit` bytes are.
    """

    def __init__(self, nbytes: int, num_layers: int, host_limit: float = math.inf) -> None:
        self.nbytes, self.host_limit = nbytes, host_limit
        self._num_layers = self._layers_left = num_layers
        self.host_bytes = self.landing_bytes = 0
        self._staging: dict[Hashable, int] = {}  # bytes, by layout
        self.is_cut = False  # by `host_limit`

    @property
    def staging_bytes(self) -> int:
        return sum(self._staging.values())

    @property
    def saved_bytes(self) -> int:
        return self.host_bytes - self.staging_bytes - self.landing_bytes

    def take_layer(self, stacks: Sequence[StackSize]) -> list[int]:
        """Return how many experts of each of the next layer's stacks go to the host."""
        left, self._layers_left = self._layers_left, self._layers_left - 1
        sizes = [stack.num_experts * stack.row_bytes for stack in stacks]
        if not any(sizes):
            return [0] * len(stacks)
        staging = sum(self._staging_with(stacks).values())
        # The landing buffer holds what one layer moves.
        landing = min((self.nbytes + staging) / max(self._num_layers - 1, 1), max(sizes))
        wanted = self.nbytes + staging + max(landing, self.landing_bytes) - self.host_bytes
        allowed = self.host_limit - self.host_bytes
        share = max(0, min(wanted, allowed)) / left / sum(sizes)
        self.is_cut |= allowed < min(wanted, left * sum(sizes))
        rounded = math.floor if allowed < wanted else math.ceil
        counts = [min(n, rounded(n * share)) if row_bytes else 0 for n, row_bytes, _ in stacks]
        moved = [count * stack.row_bytes for count, stack in zip(counts, stacks, strict=True)]
        self._staging = self._staging_with(compress(stacks, counts))
        self.host_bytes += sum(moved)
        self.landing_bytes = max(self.landing_bytes, *moved)
        return counts

    def _staging_with(self, stacks: Iterable[StackSize]) -> dict[Hashable, int]:
        sizes = dict(self._staging)
        for count, row_bytes, layout in stacks:
            sizes[layout] = max(sizes.get(layout, 0), count * row_bytes)
        return sizes
