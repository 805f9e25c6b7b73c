"""Times GPU work by replaying it as a CUDA graph, which excludes the host's launch overhead."""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch


def time_graph(calls: Sequence[Callable[[], object]], seconds: float = 0.06) -> float:
    """Replay all the calls as one graph for `seconds`, and give the median microseconds a call."""
    graph, (stream, pool, _) = torch.cuda.CUDAGraph(), _capture_state(torch.cuda.current_device())
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        calls[0]()  # This compiles, and lets a library allocate its workspace for this stream.
        graph.capture_begin(pool)
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
        samples: list[float] = []
        while len(samples) < 3 or (sum(samples) < seconds * 1e3 and len(samples) < 50):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            if not samples or samples[-1] < 5:
                graph.replay()  # This keeps the GPU busy while the timed replay is launched.
            start.record(stream)
            graph.replay()
            end.record(stream)
            end.synchronize()
            samples.append(start.elapsed_time(end))
    return statistics.median(samples[1:]) * 1e3 / len(calls)


@functools.cache
def _capture_state(device: int) -> tuple[torch.cuda.Stream, Any, torch.cuda.CUDAGraph]:
    """One stream and one memory pool for all timings, with a graph that keeps the pool alive."""
    stream, keeper = torch.cuda.Stream(device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(keeper, stream=stream):
        torch.zeros(1, device=device)
    return stream, keeper.pool(), keeper
