"""Keeps some of each layer's experts in the host's pinned memory: --cpu-offload-gb.

A layer is built and packed as ever. Its large tensors are then cut into rows, and replaced by views
of the staging buffer, which is filled before each call (see moe/expert_rows.py). So the GEMMs and
their results are those of the whole model on the device.
"""

import logging
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol

import torch
from torch import Tensor

from nibble.kernels.dispatch.offload_budget import OffloadBudget, StackSize
from nibble.kernels.dispatch.operations import Operations
from nibble.kernels.moe.expert_rows import ExpertRows
from nibble.kernels.runtime.launch import next_power_of_2
from nibble.kernels.weight import QuantWeight

logger = logging.getLogger(__name__)

# A batch with this many routes for each expert uses nearly all of them. So the next layer's are
# streamed, by the copy engines, while this layer computes.
STREAM_FROM_ROUTES = 8
# Torch rounds each pinned allocation up to a power of two, so rows are cut from slabs. A slab holds
# at least SLAB_ROWS, which bounds what is wasted at its end.
SLAB_BYTES, SLAB_ROWS = 1 << 30, 16


def movable_tensors(layer: Any) -> list[Tensor]:
    """Return the tensors [E, ...] of a kernel's `Experts` that can be kept on the host."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    _map_movable(layer, note)
    return found


def stack_size(layer: Any, weights: Sequence[QuantWeight]) -> StackSize:
    """Describe a layer that was built from `weights`."""
    tensors = movable_tensors(layer)
    count = len(tensors[0]) if tensors else 0
    layout = *(weight.kind for weight in weights), *(tensor.shape[1:] for tensor in tensors)
    return StackSize(count, sum(tensor.nbytes // count for tensor in tensors), layout)


def _map_movable(layer: Any, function: Callable[[Tensor], Tensor]) -> None:
    """Replace each stacked tensor that the copy kernel's vectors of 16 bytes can move."""
    if hasattr(layer, "map_stacks"):  # The reference has none.
        layer.map_stacks(lambda t: t if t.nbytes // len(t) % 16 else function(t))


@dataclass
class _Moved:
    """A stack's rows, until the buffers exist."""

    resident: Tensor
    on_host: list[Tensor]
    part_words: tuple[int, ...]


class OffloadedExperts:
    """A kernel's `Experts`, some of which may be on the host. It has that layer's attributes."""

    def __init__(
        self,
        layer: Any,
        size: StackSize,
        local_experts: Sequence[int],
        num_experts: int,
        owner: "ExpertOffloader",
    ) -> None:
        self.layer, self.nbytes, self.size = layer, layer.nbytes, size
        self.local_experts, self.num_experts, self._owner = local_experts, num_experts, owner
        self.rows: ExpertRows | None = None  # It stays None if all are on the device.
        self.on_host: list[Tensor] = []  # blocks of rows
        self.following: OffloadedExperts | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "layer"), name)

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if self.rows:
            self._owner.fetch(self, self.rows, ids)
        return self.layer(x, ids, weights)


class Offloader(Protocol):
    """What the loader tells of its progress. `nibble explain` only counts."""

    def start(self, num_moe_layers: int) -> None: ...

    def wrap(
        self, layer: Any, size: StackSize, local_experts: Sequence[int], num_experts: int
    ) -> Any: ...

    def end_layer(self) -> None: ...


class ExpertOffloader:
    """Moves experts while a model loads, and then fetches them.

    The loader calls `start`, `wrap` for each stack, `end_layer` after each MoE layer, and `finish`.
    """

    def __init__(self, ops: Operations, nbytes: int, host_limit: float = math.inf) -> None:
        self.budget, self._ops = OffloadBudget(nbytes, 0, host_limit), ops
        self.stacks: list[OffloadedExperts] = []  # those with experts on the host
        self.host_bytes = self.saved_bytes = 0
        self._layer: list[OffloadedExperts] = []
        self._moved: list[_Moved] = []
        self._slab = torch.empty(0, dtype=torch.int32)  # what is left of the newest
        self._staging: dict[Hashable, Tensor] = {}  # by layout
        self._streams = torch.get_device_module(ops.device)
        self._stream = self._streams.Stream()
        self._landing_for: OffloadedExperts | None = None

    def start(self, num_moe_layers: int) -> None:
        self.budget = OffloadBudget(self.budget.nbytes, num_moe_layers, self.budget.host_limit)

    def wrap(
        self, layer: Any, size: StackSize, local_experts: Sequence[int], num_experts: int
    ) -> OffloadedExperts:
        self._layer.append(OffloadedExperts(layer, size, local_experts, num_experts, self))
        return self._layer[-1]

    def end_layer(self) -> None:
        """Move the layer's share to the host, and free it on the device."""
        stacks, self._layer = self._layer, []
        counts = self.budget.take_layer([stack.size for stack in stacks])
        for stack, count in zip(stacks, counts, strict=True):
            if count:
                self._move(stack, count)

    def finish(self) -> None:
        """Allocate the shared buffers, and point the layers at them."""
        if not self.stacks:
            return
        landing_words = [sum(block.numel() for block in moved.on_host) for moved in self._moved]
        pairs = list(zip(self.stacks, self._moved, strict=True))
        torch.cuda.empty_cache()
        landing = self._moved[0].resident.new_empty(max(landing_words))
        # A kernel may read an expert that was not fetched, and multiply it by zero. So what lies
        # there must be finite: zeros, or the weights of another layer of the same layout.
        for count, row_bytes, layout in sorted(
            (s.size for s in self.stacks), key=lambda s: -s.num_experts
        ):
            if layout not in self._staging:
                self._staging[layout] = landing.new_zeros(count * row_bytes // 4)
        for stack, moved in pairs:
            places = moved.resident, moved.on_host, landing, moved.part_words
            stack.rows = ExpertRows.of(*places, stack.local_experts, stack.num_experts)
            stack.on_host = moved.on_host
            _point_at(stack.layer, stack.rows.parts(self._staging[stack.size.layout]))
        for stack, following in pairwise(self.stacks):
            stack.following = following
        self.saved_bytes = self.host_bytes - sum(
            t.nbytes for t in [*self._staging.values(), landing]
        )

    def fetch(self, stack: OffloadedExperts, rows: ExpertRows, ids: Tensor) -> None:
        """Fill the staging buffer for a batch, and start streaming the next layer if that pays."""
        landing_for, self._landing_for = self._landing_for, None
        main = self._streams.current_stream()
        if landing_for:
            # A graph's capture can wait only for a stream that has joined it, which this ensures.
            self._stream.wait_stream(main)
            main.wait_stream(self._stream)
        self._ops.fetch_experts(ids, rows, self._staging[stack.size.layout], landing_for is stack)
        following = stack.following
        if following and following.rows and ids.numel() >= STREAM_FROM_ROUTES * stack.num_experts:
            self._landing_for = following
            self._stream.wait_stream(main)
            with self._streams.stream(self._stream):
                targets = following.rows.landing.split([len(block) for block in following.on_host])
                for target, block in zip(targets, following.on_host, strict=True):
                    target.copy_(block, non_blocking=True)

    def _move(self, stack: OffloadedExperts, count: int) -> None:
        parts = [_as_words(tensor) for tensor in movable_tensors(stack.layer)]
        part_words = tuple(part.shape[1] for part in parts)
        try:
            blocks = self._host_rows(count, sum(part_words))
        except RuntimeError as error:  # Some systems, such as WSL, pin less than they have.
            logger.warning("No more experts are offloaded, as memory cannot be pinned: %s", error)
            self.budget.host_limit = 0
            return
        start = 0
        for block in blocks:
            block.copy_(torch.cat([part[start : start + len(block)] for part in parts], dim=1))
            start += len(block)
        torch.cuda.empty_cache()  # Or the rows would keep a larger block from ever being freed.
        resident = torch.cat([part[count:] for part in parts], dim=1)
        _map_movable(stack.layer, _without_memory)
        self.stacks.append(stack)
        self._moved.append(_Moved(resident, blocks, part_words))
        self.host_bytes += sum(block.nbytes for block in blocks)

    def _host_rows(self, count: int, words: int) -> list[Tensor]:
        """Allocate `count` rows on the host, in blocks."""
        blocks, budget = [], self.budget
        while count:
            if len(self._slab) < words:
                expected = budget.nbytes + budget.staging_bytes + budget.landing_bytes
                needed = max(min(expected, budget.host_limit) - self.host_bytes, 4 * count * words)
                nbytes = min(int(needed), max(SLAB_BYTES, 4 * SLAB_ROWS * words))
                pinned = self._ops.device.type == "cuda"
                size = next_power_of_2(nbytes) // 4
                self._slab = torch.empty(size, dtype=torch.int32, pin_memory=pinned)
            taken = min(count, len(self._slab) // words)
            blocks.append(self._slab[: taken * words].view(taken, words))
            self._slab, count = self._slab[taken * words :], count - taken
        return blocks


def _as_words(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8).reshape(len(tensor), -1).view(torch.int32)


def _without_memory(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _point_at(layer: Any, parts: list[Tensor]) -> None:
    remaining = iter(parts)
    _map_movable(layer, lambda old: next(remaining).view(old.dtype).view(old.shape))
