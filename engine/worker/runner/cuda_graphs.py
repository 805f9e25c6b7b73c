"""CUDA graphs that share one pool of memory."""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class Graphs:
    """Calls that take all their inputs from fixed addresses, by key.

    The pool is shared, so a call's result holds only until the next one is replayed.
    """

    def __init__(self) -> None:
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    def __len__(self) -> int:
        return len(self._graphs)

    def run(self, key: Hashable, call: Callable[[], Tensor]) -> Tensor:
        """Replay `call` if it was captured under `key`, and otherwise make it."""
        if key not in self._graphs:
            return call()
        graph, result = self._graphs[key]
        graph.replay()
        return result

    def capture(self, calls: dict[Hashable, Callable[[], Tensor]]) -> None:
        """Within `side_stream`, where each call has been made once. The largest should be first."""
        pool = torch.cuda.graph_pool_handle()
        for key, call in calls.items():
            # Not torch.cuda.graph(), which empties the allocator's cache for every graph.
            graph = torch.cuda.CUDAGraph()
            # NCCL's watchdog thread makes calls that would spoil a capture in the global mode.
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                result = call()
            finally:
                graph.capture_end()
            self._graphs[key] = graph, result


@contextmanager
def side_stream(device: torch.device) -> Iterator[None]:
    """A stream that can be captured. Garbage waits, since freeing a graph spoils a capture."""
    torch.cuda.synchronize(device)
    gc.disable()
    try:
        with torch.cuda.stream(torch.cuda.Stream(device)):
            yield
    finally:
        gc.enable()
    torch.cuda.synchronize(device)
    torch.cuda.empty_cache()  # what the allocator keeps for this stream is of no use to others
