"""Captures and replays CUDA graphs, which share one memory pool."""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

Call = Callable[[], tuple[Tensor, ...]]


class CudaGraphs:
    """The captured graphs, by key. A captured call must read all its inputs from fixed addresses.

    The memory pool is shared, so a graph's outputs are valid only until the next replay of any.
    """

    def __init__(self) -> None:
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, tuple[Tensor, ...]]] = {}
        self._pool: Any = None

    def __len__(self) -> int:
        return len(self._graphs)

    def run(self, key: Hashable, call: Call) -> tuple[Tensor, ...]:
        """Replay `call` if it was captured under `key`, and otherwise run it eagerly."""
        if key not in self._graphs:
            return call()
        graph, outputs = self._graphs[key]
        graph.replay()
        return outputs

    def capture(self, key: Hashable, call: Call) -> None:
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
            outputs = call()
        finally:
            graph.capture_end()
        self._graphs[key] = graph, tuple(map(_weak_ref, outputs))


def _weak_ref(tensor: Tensor) -> Tensor:
    """Return a view of a graph's output that does not own it, like vLLM's `weak_ref_tensor`.

    Later captures can then reuse its memory, where otherwise each graph would keep its own logits.
    The address stays valid, since a pool frees nothing while one of its graphs exists.
    """
    storage = tensor.untyped_storage()
    array = {"shape": (storage.nbytes(),), "typestr": "|u1", "data": (storage.data_ptr(), False)}
    memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=array | {"version": 2}))
    return memory.view(tensor.dtype).as_strided(
        tensor.shape, tensor.stride(), tensor.storage_offset()
    )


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
