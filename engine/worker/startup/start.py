"""Takes a loaded model to a ready runner: compile, check, tune, size the cache and capture."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from itertools import chain

import torch

from nibble.engine.config import EngineConfig
from nibble.engine.distributed.control import Control
from nibble.engine.distributed.group import Ranks
from nibble.engine.errors import ConfigError
from nibble.engine.layers.decoder import Model
from nibble.engine.layers.stage import cache_kinds, empty_caches
from nibble.engine.layers.token_exchange import most_gathered_tokens
from nibble.engine.scheduler.step import CacheGroup, Limits
from nibble.engine.worker.runner import cache_copier
from nibble.engine.worker.runner.buckets import Bucket, Buckets
from nibble.engine.worker.runner.cuda_graphs import side_stream
from nibble.engine.worker.runner.model_runner import ModelRunner
from nibble.engine.worker.speculation.pipeline import PipelinedSpeculativeRunner
from nibble.engine.worker.speculation.proposer import Speculation
from nibble.engine.worker.speculation.runner import SpeculativeRunner, run_lens
from nibble.engine.worker.startup import memory, warmup
from nibble.engine.worker.startup.autotune import TileTuner
from nibble.engine.worker.startup.check_kernels import check_kernels
from nibble.engine.worker.startup.host_tier import wants_host_tier
from nibble.kernels.dispatch.probes.case import StepLimits
from nibble.kernels.runtime.precompile import compiling_only

logger = logging.getLogger(__name__)

RunnerFactory = Callable[[Model, Limits, Mapping[CacheGroup, int], bool], ModelRunner]


def start_runner(
    config: EngineConfig,
    model: Model,
    ranks: Ranks,
    control: Control,
    speculation: Speculation | None = None,
) -> ModelRunner:
    """Build the model runner. Every rank runs the same steps here, as they have collectives."""
    backend = model.backend
    on_gpu = backend.device.type == "cuda"
    model.draft_cache_specs = speculation.proposer.cache_specs if speculation else {}
    speculative = SpeculativeRunner if model.stage.is_whole else PipelinedSpeculativeRunner
    new_runner: RunnerFactory = (
        partial(speculative, speculation=speculation) if speculation else ModelRunner
    )
    if not model.stage.is_whole:
        model.other_stages_caches = {}
        kinds = control.all_gather(cache_kinds(model.cache_specs.values()))
        model.other_stages_caches = empty_caches(chain.from_iterable(kinds))
    limits = memory.choose_limits(
        config, model.max_positions, on_gpu, model.cache_specs, model.num_replicas
    )
    limits = replace(limits, has_host_tier=wants_host_tier(config, backend.device, control))
    all_triton = bool(control.all_min(int(backend.capturable)))
    capturable = all_triton and ranks.capturable
    # With gloo or the reference kernels, a sweep of the large buckets would take minutes.
    sweep = Buckets(limits, padded=True).large() if capturable else []

    largest = max(bucket.num_tokens for bucket in Buckets(limits, padded=True).small() + sweep)
    largest = most_gathered_tokens(largest, model.num_replicas)
    runs = run_lens(speculation, limits) if speculation else ()
    checked = StepLimits(largest, limits.page_size, limits.max_model_len, runs)
    tuner = TileTuner(config, backend, checked, control)
    if all_triton:
        with _timed("Compiled the kernels"), ranks.without_collectives():
            short = model.with_distinct_blocks()
            _compile(_minimal_runner(new_runner, short, limits), sweep, checked)
    with tuner.suspecting_cached_tiles():
        check_kernels(backend, checked, control)
    tuner.run()
    del tuner  # It holds the inputs of its workloads.
    warmer = warmup.Warmer(ranks, control)
    runner = _allocate(config, new_runner, model, limits, control, warmer)
    if on_gpu:
        graphs = capturable and not config.enforce_eager
        _warm_up(runner, sweep, config.max_logprobs, graphs, warmer)
    return runner


def _allocate(
    config: EngineConfig,
    new_runner: RunnerFactory,
    model: Model,
    limits: Limits,
    control: Control,
    warmer: warmup.Warmer,
) -> ModelRunner:
    """Build a runner with as much cache as there is room for."""
    sizes = memory.page_bytes(model.cache_specs, model.backend.dtype, limits.page_size)
    slot_bytes, state_bytes = memory.state_slot_bytes(model.cache_specs), 0
    measure_room = cache(partial(_cache_budget, config, new_runner, model, limits, control, warmer))
    budget = config.kv_cache_memory_bytes or 0
    if not budget and (slot_bytes is not None or not config.num_gpu_blocks_override):
        budget = measure_room()
    taken = _screen_lm_head(config, model, limits, control, measure_room)
    if not config.kv_cache_memory_bytes:
        budget -= taken
    if slot_bytes is not None:
        limits = memory.plan_states(config, limits, sizes, slot_bytes, budget, control)
        state_bytes = limits.num_state_slots * slot_bytes
    limits, num_pages = memory.plan_cache(config, limits, sizes, budget - state_bytes, control)
    kv_bytes = sum(sizes[group] * pages for group, pages in num_pages.items())
    try:
        runner = new_runner(model, limits, num_pages, model.backend.device.type == "cuda")
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise ConfigError(
            f"There is no room for a KV cache of {(kv_bytes + state_bytes) / memory.GIB:.2f} GiB. "
            "Lower whichever is set of --kv-cache-memory-bytes, --num-gpu-blocks-override and "
            "--gpu-memory-utilization."
        ) from error
    logger.info(
        "KV cache: %d tokens in %.2f GiB. Context: %d tokens. A step: %d sequences, %d tokens",
        max(num_pages.values()) * limits.page_size,
        kv_bytes / memory.GIB,
        limits.max_model_len,
        limits.max_running,
        limits.max_num_batched_tokens,
    )
    if slot_bytes is not None:
        logger.info(
            "Recurrent states: %d in %.2f GiB", limits.num_state_slots, state_bytes / memory.GIB
        )
    return runner


def _screen_lm_head(
    config: EngineConfig,
    model: Model,
    limits: Limits,
    control: Control,
    measure_room: Callable[[], int],
) -> int:
    """Make the LM head's int8 copy if every rank can spare the memory. Return what it takes."""
    head = model.embedding.lm_head
    nbytes = head.screening_bytes if head else 0
    # Either all ranks of the last stage screen or none does.
    if not control.all_min(nbytes if model.stage.is_last else 1):
        return 0
    caches = model.cache_specs, model.backend.dtype
    affordable = memory.can_spare(nbytes, measure_room(), config, limits, *caches)
    if not control.all_min(int(affordable or head is None)):
        logger.info("The LM head is not screened: the cache cannot spare its int8 copy")
        return 0
    if head is None:
        return 0
    head.enable_screening()
    torch.cuda.empty_cache()
    logger.info("The LM head is screened with an int8 copy of %d MiB", nbytes >> 20)
    return nbytes


def _minimal_runner(new_runner: RunnerFactory, model: Model, limits: Limits) -> ModelRunner:
    """Build a runner with a minimal cache, for compiling and profiling."""
    groups = memory.page_bytes(model.cache_specs, model.backend.dtype, limits.page_size)
    # A view of a single state slot has another stride, for which kernels would be compiled in vain.
    return new_runner(model, replace(limits, num_state_slots=2), dict.fromkeys(groups, 1), True)


def _compile(runner: ModelRunner, large: list[Bucket], checked: StepLimits) -> None:
    backend = runner.model.backend
    with compiling_only():
        backend.self_check.compile(checked)
        buckets = runner.buckets.small() + large
        steps = warmup.bucket_steps(runner, buckets, runner.sample_variants())
        for step in steps + warmup.verify_steps(runner):
            step()


def _cache_budget(
    config: EngineConfig,
    new_runner: RunnerFactory,
    model: Model,
    limits: Limits,
    control: Control,
    warmer: warmup.Warmer,
) -> int:
    device = model.backend.device
    if device.type != "cuda":
        return memory.cpu_budget(control)

    def profile() -> None:  # the runner's own buffers count too, and are freed afterwards
        warmup.run_heaviest(_minimal_runner(new_runner, model, limits), config.max_logprobs)

    with _timed("Measured the largest step"):
        step_bytes = _peak_bytes([profile], device, warmer)
        step_bytes += memory.graph_bytes(config, limits, step_bytes)
        if new_runner is not ModelRunner:  # The graphs' pool must hold the largest verify step.
            steps = warmup.verify_steps(_minimal_runner(new_runner, model, limits))
            step_bytes += _peak_bytes(steps[-1:], device, warmer)
            del steps
        torch.cuda.empty_cache()
    if limits.has_host_tier:
        step_bytes += cache_copier.device_bytes(memory.state_slot_bytes(model.cache_specs) or 0)
    return memory.gpu_budget(device, config.gpu_memory_utilization, step_bytes, control)


def _peak_bytes(steps: list[warmup.DummyStep], device: torch.device, warmer: warmup.Warmer) -> int:
    warmer.rehearse(steps)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_reserved(device)
    warmer.run("profiling memory", steps)
    return torch.cuda.max_memory_reserved(device) - before


def _warm_up(
    runner: ModelRunner,
    large: list[Bucket],
    max_logprobs: int,
    graphs: bool,
    warmer: warmup.Warmer,
) -> None:
    small, variants, ranks = runner.buckets.small(), runner.sample_variants(), warmer.ranks
    # This loads the same kernels as the whole model, and launch overhead dominates here.
    short = runner.with_distinct_blocks()
    small_steps = warmup.bucket_steps(short, small, []) + warmup.verify_steps(short)
    small_steps += warmup.bucket_steps(runner, [min(small), max(small)], variants)
    graph_steps = warmup.bucket_steps(runner, small, variants) + warmup.verify_steps(runner)
    # The largest first: the allocator then serves the others from the same blocks.
    heaviest = partial(warmup.run_heaviest, runner, max_logprobs)
    large_steps: list[warmup.DummyStep] = [heaviest, *warmup.bucket_steps(short, large, [])]

    warmer.rehearse([*large_steps, *(graph_steps if graphs else small_steps)])
    with side_stream(runner.device):
        with _timed("Warmed up small steps"):
            warmer.run("warming up small steps", small_steps)
        if graphs:
            with _timed("Captured CUDA graphs"):
                waits = [group.wait_for_pending for group in ranks.groups]
                warmer.run("capturing CUDA graphs", [*waits, *runner.captures()])
                # A graph's first replay is slow, since it uploads the graph.
                warmer.run("replaying CUDA graphs", graph_steps)
    with _timed("Warmed up large steps"):
        warmer.run("warming up large steps", large_steps)
        # The short model may leave experts streaming.
        torch.get_device_module(runner.device).synchronize(runner.device)


@contextmanager
def _timed(what: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    logger.info("%s in %.1f s", what, time.perf_counter() - started)
