"""From a loaded model to a runner that is ready: compile, profile, size the cache, capture."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from nibble.engine.config import EngineConfig
from nibble.engine.core import sizing, warmup
from nibble.engine.core.graphs import collectives_capturable, side_stream
from nibble.engine.core.runner import Runner
from nibble.engine.core.step import Limits
from nibble.engine.errors import ConfigError
from nibble.engine.layers.decoder import Model
from nibble.engine.parallel.control import Control
from nibble.engine.parallel.group import Ranks

logger = logging.getLogger(__name__)


def start_runner(config: EngineConfig, model: Model, ranks: Ranks, control: Control) -> Runner:
    """Every rank takes the same steps here, since each step has collectives."""
    backend = model.backend
    on_gpu = backend.device.type == "cuda"
    limits = sizing.choose_limits(config, model.max_positions, on_gpu)
    sizes = sizing.page_bytes(model.cache_specs, backend.dtype, limits.page_size)
    all_triton = bool(control.minimum(int(backend.capturable)))

    one_page = dict.fromkeys(sizes, 1)
    if all_triton:
        with _timed("Compiled the kernels"), warmup.compiling_only():
            _run_all_shapes(Runner(model, limits, one_page, padded=True))
    if config.kv_cache_memory_bytes or config.num_gpu_blocks_override:
        budget = config.kv_cache_memory_bytes or 0
    elif on_gpu:
        with _timed("Measured the largest step"):
            step_bytes = _profile(model, limits, one_page, config.max_logprobs)
        budget = sizing.gpu_budget(
            backend.device, config.gpu_memory_utilization, step_bytes, control
        )
    else:
        budget = sizing.cpu_budget(control)

    limits, num_pages = sizing.plan_cache(config, limits, sizes, budget, control)
    cache_gib = sum(sizes[window] * pages for window, pages in num_pages.items()) / sizing.GIB
    try:
        runner = Runner(model, limits, num_pages, padded=on_gpu)
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise ConfigError(
            f"There is no room for a KV cache of {cache_gib:.2f} GiB. Lower whichever is set of "
            "--kv-cache-memory-bytes, --num-gpu-blocks-override and --gpu-memory-utilization."
        ) from error
    logger.info(
        "KV cache: %d tokens in %.2f GiB. Context: %d tokens. A step: %d sequences, %d tokens",
        max(num_pages.values()) * limits.page_size,
        cache_gib,
        limits.max_model_len,
        limits.max_num_seqs,
        limits.max_num_batched_tokens,
    )
    if on_gpu:
        graphs = all_triton and not config.enforce_eager and collectives_capturable(ranks)
        _warm_up(runner, config.max_logprobs, graphs)
    return runner


def _run_all_shapes(runner: Runner) -> None:
    shapes = runner.shapes
    warmup.run_shapes(runner, [*shapes.small(), *shapes.large()], shapes.draw_buckets)


def _profile(model: Model, limits: Limits, num_pages: dict[int | None, int], top: int) -> int:
    """The bytes that a runner and its largest step take, apart from the cache."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    warmup.run_heaviest(Runner(model, limits, num_pages, padded=True), top)
    peak = torch.cuda.max_memory_reserved()
    torch.cuda.empty_cache()
    return peak - before


def _warm_up(runner: Runner, max_logprobs: int, graphs: bool) -> None:
    shapes = runner.shapes
    with side_stream(runner.device):
        with _timed("Warmed up small steps"):
            warmup.run_shapes(runner, shapes.small(), shapes.draw_buckets)
        if graphs:
            with _timed("Captured CUDA graphs"):
                runner.capture()
    with _timed("Warmed up large steps"):
        # The largest first: the allocator then serves the others from the same blocks.
        warmup.run_heaviest(runner, max_logprobs)
        warmup.run_shapes(runner, shapes.large()[:-1], [])
        if graphs:  # a graph's first replay uploads it, which is slow
            warmup.run_shapes(runner, shapes.small(), shapes.draw_buckets)


@contextmanager
def _timed(what: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    logger.info("%s in %.1f s", what, time.perf_counter() - started)
