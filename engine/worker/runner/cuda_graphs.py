"""Captures and replays CUDA graphs, which share one memory pool."""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


class CudaGraphs:
    """The captured graphs, by key. A captured call must read all its inputs from fixed addresses.

    The memory pool is shared, so a graph's output is valid only until the next replay of any.
    """

    def __init__(self) -> None:
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._pool: Any = None

    def __len__(self) -> int:
        return len(self._graphs)

    def run(self, key: Hashable, call: Callable[[], Tensor]) -> Tensor:
        """Replay `call` if it was captured under `key`, and otherwise run it eagerly."""
        if key not in self._graphs:
            return call()
        graph, result = self._graphs[key]
        graph.replay()
        return result

    def capture(self, key: Hashable, call: Callable[[], Tensor]) -> None:
        """Capture a call. The largest should come first, so that the others reuse its memory.

        The caller is inside `side_stream`, and has warmed up the call's kernels there.
        """
        if self._pool is None:
            self._pool = torch.cuda.graph_pool_handle()
        # Not torch.cuda.graph(), which empties the allocator's cache for every graph.
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread makes calls that would invalidate a capture in the global mode.
        graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
        try:
            result = call()
        finally:
            graph.capture_end()
        self._graphs[key] = graph, result


@contextmanager
def side_stream(device: torch.device) -> Iterator[None]:
    """Run the block on a new stream, as the default stream cannot be captured.

    The garbage collector is paused, since destroying a graph would invalidate a capture.
    """
    torch.cuda.synchronize(device)
    gc.disable()
    try:
        with torch.cuda.stream(torch.cuda.Stream(device)):
            yield
    finally:
        gc.enable()
    torch.cuda.synchronize(device)
    torch.cuda.empty_cache()  # what the allocator keeps for this stream is of no use to others
