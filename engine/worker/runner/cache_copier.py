"""Copies pages between a rank's caches and its share of the host tier, on a stream of its own.

On the host, a page of all layers is one run of bytes. A store gathers pages into that layout on
the device, and a load scatters them from it. Only the copy engines cross the link, so no kernel
holds an SM while it waits for the host. On a CPU, the same calls run at once.
"""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nibble.engine.distributed.group import Group
from nibble.engine.distributed.sharding import split
from nibble.engine.scheduler.step import Transfer
from nibble.engine.worker.runner.caches import CacheStack

CHUNK_BYTES = 64 << 20  # gathered or scattered by one launch, unless one page is larger
# A step's inputs may queue behind one copy, so none is longer than 0.3 ms of PCIe 5.
BLOCK_BYTES = 16 << 20
SLAB_BYTES = 64 << 20  # torch rounds each pinned allocation up to a power of two


class Lane:
    """One cache stack, and the host memory for this rank's share of its layers.

    If the ranks of `sharers` all have the same contents, as with MLA's latent cache, each keeps
    some of the layers. After a load they get the others by an all-gather.
    """

    def __init__(self, stack: CacheStack, pool: int, sharers: Group) -> None:
        self.pool, self.sharers = pool, sharers  # `pool` indexes a transfer's lists
        num_layers, self._num_pages = stack.tensor.shape[:2]
        rows = stack.tensor.flatten(0, 1).flatten(1).view(torch.uint8)
        self._layer_bytes = rows.shape[1]
        # Wide integers copy fastest, and keep every bit.
        self._rows = rows if self._layer_bytes % 8 else rows.view(torch.int64)
        self._shares = split(num_layers, sharers.size)
        self._own, self._all = self._shares[sharers.rank], range(num_layers)
        self.page_bytes = len(self._own) * self._layer_bytes  # on the host
        self._blocks: list[Tensor] = []

    def allocate(self, num_pages: int) -> None:
        """Replace the host memory. It is taken now, so that none is found missing later."""
        self._blocks = []
        total, pinned = num_pages * self.page_bytes, self._rows.is_cuda
        for start in range(0, total, SLAB_BYTES):
            slab = torch.empty(min(SLAB_BYTES, total - start), dtype=torch.uint8, pin_memory=pinned)
            self._blocks += (slab if pinned else slab.zero_()).split(BLOCK_BYTES)

    def store(self, pages: Mapping[int, int]) -> None:
        """Copy from the device. `pages` maps a host page to a device page."""
        for hosts, index in self._chunks(pages):
            for on_device, on_host in self._pieces(self._rows.index_select(0, index), hosts):
                on_host.copy_(on_device, non_blocking=True)

    def load(self, pages: Mapping[int, int]) -> None:
        for hosts, index in self._chunks(pages):
            chunk = self._rows.new_empty(len(index), self._rows.shape[1])
            for on_device, on_host in self._pieces(chunk, hosts):
                on_device.copy_(on_host, non_blocking=True)
            self._rows.index_copy_(0, index, chunk)

    def all_gather(self, pages: Sequence[int]) -> None:
        """Complete these device pages, of which each sharer has loaded its own layers."""
        width = self._rows.shape[1]
        widths = [len(share) * width for share in self._shares]
        count = max(1, CHUNK_BYTES // (len(self._all) * self._layer_bytes))
        for start in range(0, len(pages), count):
            some = pages[start : start + count]
            own = self._rows.index_select(0, self._index(some, self._own))
            whole = self.sharers.all_gather(own.view(len(some), len(self._own) * width), widths)
            self._rows.index_copy_(0, self._index(some, self._all), whole.view(-1, width))

    def _chunks(self, pages: Mapping[int, int]) -> Iterator[tuple[list[int], Tensor]]:
        """Yield ascending host pages, and the rows of their device pages."""
        if not pages or not self.page_bytes:
            return
        hosts, count = sorted(pages), max(1, CHUNK_BYTES // self.page_bytes)
        index = self._index([pages[host] for host in hosts], self._own)
        for number, rows in enumerate(index.split(count * len(self._own))):
            yield hosts[number * count : (number + 1) * count], rows

    def _index(self, pages: Sequence[int], layers: range) -> Tensor:
        first_rows = np.array(layers, np.int64) * self._num_pages
        index = torch.from_numpy(np.add.outer(np.array(pages, np.int64), first_rows).ravel())
        if not self._rows.is_cuda:
            return index
        return index.pin_memory().to(self._rows.device, non_blocking=True)

    def _pieces(self, chunk: Tensor, hosts: list[int]) -> Iterator[tuple[Tensor, Tensor]]:
        """Pair a chunk's bytes with the host's. Consecutive host pages take one copy a block."""
        flat, size = chunk.view(-1).view(torch.uint8), self.page_bytes
        starts = [i for i, host in enumerate(hosts) if not i or host != hosts[i - 1] + 1]
        for first, last in zip(starts, [*starts[1:], len(hosts)], strict=True):
            at, end, shift = first * size, last * size, (hosts[first] - first) * size
            while at < end:
                block, offset = divmod(at + shift, BLOCK_BYTES)
                length = min(end - at, BLOCK_BYTES - offset)
                yield flat[at : at + length], self._blocks[block][offset : offset + length]
                at += length


@dataclass(frozen=True)
class _Launched:
    done: Any  # an event of the device
    loads: list[dict[int, int]]


class CacheCopier:
    """Runs the scheduler's transfers on one rank. It never makes the host wait for the device."""

    def __init__(self, lanes: list[Lane], device: torch.device) -> None:
        self.lanes = lanes
        self._streams = torch.get_device_module(device)
        self._stream = self._streams.Stream()
        self._launched: deque[_Launched] = deque()
        self._num_joined = 0  # the transfers before those, which the steps' stream has waited for

    def run(self, transfer: Transfer) -> None:
        # An all-gather must write its pages before the new copies may use them for something else.
        self._join(transfer.wait_for)
        if transfer.has_copies:
            self._stream.wait_stream(self._streams.current_stream())
            with self._streams.stream(self._stream):
                for lane in self.lanes:
                    lane.store(transfer.stores[lane.pool])
                    lane.load(transfer.loads[lane.pool])
                self._launched.append(_Launched(self._streams.Event(), transfer.loads))
                self._launched[-1].done.record()
            self._join(transfer.wait_for)

    def num_complete(self) -> int:
        """Return the number of transfers for which a new step would not be held up any further."""
        running = (i for i, launched in enumerate(self._launched) if not launched.done.query())
        return self._num_joined + next(running, len(self._launched))

    def _join(self, count: int) -> None:
        """Make the steps' stream wait for the first `count` transfers, as far as they exist."""
        while self._launched and self._num_joined < count:
            launched = self._launched.popleft()
            launched.done.wait()
            self._num_joined += 1
            for lane in self.lanes:
                if lane.sharers.size > 1:
                    lane.all_gather(list(launched.loads[lane.pool].values()))


def device_bytes(largest_page_bytes: int) -> int:
    """Return the most device memory that copying takes: two chunks, and an all-gather's five."""
    return 2 * max(CHUNK_BYTES, largest_page_bytes) + 5 * CHUNK_BYTES
