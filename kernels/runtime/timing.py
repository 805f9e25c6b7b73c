"""Times GPU work by replaying it as a CUDA graph, which excludes the host's launch overhead."""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch


class PeakRates(NamedTuple):
    """What a GPU was measured to do in a second."""

    bytes: float  # read from its memory
    flops: float  # in a bfloat16 matrix product


def measure_peak_rates() -> PeakRates:
    """Time torch's own reductions of 2 GiB, and its product of two matrices of 8192 x 8192."""
    data = torch.randn(1 << 29, device="cuda")
    a, b = torch.randn(2, 8192, 8192, device="cuda").bfloat16()
    read = min(time_graph([data.sum] * 4), time_graph([lambda: torch.dot(*data.view(2, -1))] * 4))
    return PeakRates(
        data.nbytes / read * 1e6, 2 * 8192**3 / time_graph([lambda: a @ b.T] * 4) * 1e6
    )


def time_graph(calls: Sequence[Callable[[], object]], seconds: float = 0.06) -> float:
    """Replay all the calls as one graph for `seconds`, and give the median microseconds a call."""
    graph, (stream, pool, _) = torch.cuda.CUDAGraph(), _capture_state(torch.cuda.current_device())
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        calls[0]()  # This compiles, and lets a library allocate its workspace for this stream.
        graph.capture_begin(pool, capture_error_mode="thread_local")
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


def release_memory() -> None:
    """Let go of the graphs' memory pool, so that `torch.cuda.empty_cache` can free it."""
    _capture_state.cache_clear()


@functools.cache
def _capture_state(device: int) -> tuple[torch.cuda.Stream, Any, torch.cuda.CUDAGraph]:
    """One stream and one memory pool for all timings, with a graph that keeps the pool alive."""
    stream, keeper = torch.cuda.Stream(device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(keeper, stream=stream):
        torch.zeros(1, device=device)
    return stream, keeper.pool(), keeper
