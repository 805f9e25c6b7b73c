"""Sizes the engine: its limits on sequences and tokens, its KV cache and its state slots."""

import bisect
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import psutil
import torch

from nibble.configs.gpus import Gpu
from nibble.engine.config import EngineConfig
from nibble.engine.distributed.control import Control
from nibble.engine.errors import ConfigError
from nibble.engine.scheduler.step import CacheGroup, Limits
from nibble.engine.worker.runner.buckets import Buckets
from nibble.kernels.specs import CacheSpec, StateSpec

logger = logging.getLogger(__name__)

GIB = 1 << 30
CPU_CACHE_BYTES = 2 * GIB  # for all ranks together
GPU_RESERVE_BYTES = GIB  # for what a profiling pass does not show: the driver, NCCL
MAX_CACHED_TOKENS = 1 << 22  # a small model need not fill a card with old prefixes
MIN_USEFUL_STATE_SLOTS = 256  # one user with few requests at once still has many conversations
HOST_RESERVE_BYTES = 8 * GIB  # of unified memory, and at most an eighth of it
DROP_CACHES = "run `sync; echo 3 | sudo tee /proc/sys/vm/drop_caches` on the host"

Specs = Mapping[str, CacheSpec | StateSpec]  # a model's `cache_specs`
PageBytes = Mapping[CacheGroup, int]  # the size of one page in all of a group's caches


@dataclass(frozen=True)
class GpuMemory:
    """A GPU's memory, in bytes."""

    total: int
    free: int
    unified: bool = False  # taking the last of it would starve the host, and the server with it

    def cache_budget(
        self, utilization: float, held: int, step_bytes: int, ranks_on_gpu: int = 1
    ) -> int:
        """Return the bytes left for the cache of a rank that has allocated `held` so far."""
        free = self.free - self.unified * min(HOST_RESERVE_BYTES, self.total // 8)
        allowed = int(utilization * self.total) // ranks_on_gpu - held
        return min(allowed, free // ranks_on_gpu) - step_bytes - GPU_RESERVE_BYTES


def choose_limits(
    config: EngineConfig,
    max_positions: int,
    on_gpu: bool,
    specs: Specs | None = None,
    num_replicas: int = 1,
) -> Limits:
    """Fill in the limits that the user has left open. `num_replicas` is as in `Model`."""
    num_seqs = config.max_num_seqs or (256 if on_gpu else 64)
    num_tokens = config.max_num_batched_tokens or max(num_seqs, 8192 if on_gpu else 512)
    if config.max_num_seqs and num_seqs > num_tokens:
        logger.warning("Only %d sequences run at once: see --max-num-batched-tokens", num_tokens)
    length = config.max_model_len or max_positions
    num_seqs = min(num_seqs, num_tokens)
    # On an H100, steps of 2048 prompt tokens are nearly as efficient as steps of 8192, and stall
    # decoding sequences a quarter as long. A budget that the user has set is kept as it is.
    while_decoding = None if config.max_num_batched_tokens else max(2048, 2 * num_seqs)
    # Any step may stall another replica's sequences, and a long prompt should fill all stages.
    if while_decoding and (num_replicas > 1 or config.pipeline_parallel_size > 1):
        num_tokens = min(num_tokens, while_decoding)
    num_tokens = min(num_tokens, num_seqs * length)
    return Limits(length, num_seqs, num_tokens, _page_size(config, specs or {}), while_decoding)


def _page_size(config: EngineConfig, specs: Specs) -> int:
    """Return --block-size, raised if necessary so that a page holds whole entries of each cache."""
    ratios = [spec.tokens_per_entry for spec in specs.values() if isinstance(spec, CacheSpec)]
    size = math.lcm(config.block_size, *ratios)
    if size != config.block_size:
        logger.info(
            "The block size is %d, as one compressed KV entry covers that many tokens", size
        )
    return size


def cpu_budget(control: Control) -> int:
    return min(CPU_CACHE_BYTES, psutil.virtual_memory().available // 2) // control.size


def gpu_budget(device: torch.device, utilization: float, step_bytes: int, control: Control) -> int:
    """Return the bytes left for this rank's cache. No rank may allocate until all have called."""
    properties = torch.cuda.get_device_properties(device)
    card = f"{properties.uuid} {device.index}"  # The partitions of an MI300 can share a UUID.
    ranks_on_gpu = control.all_gather(card).count(card)
    free, total = torch.cuda.mem_get_info(device)
    if properties.is_integrated:
        # The driver counts the file cache as taken, though the kernel gives it up on demand.
        free = psutil.virtual_memory().available
    memory = GpuMemory(total, free, bool(properties.is_integrated))
    held, used = torch.cuda.memory_reserved(device), torch.cuda.memory_allocated(device)
    sizes = (nbytes / GIB for nbytes in (free, held, used, step_bytes))
    logger.debug("GiB: %.2f free, %.2f held, %.2f of those in use, and %.2f for a step", *sizes)
    return memory.cache_budget(utilization, held, step_bytes, ranks_on_gpu)


def warn_of_taken_memory(gpu: Gpu) -> None:
    """Warn before loading if much of a unified memory is taken, perhaps by an exited program."""
    taken = gpu.memory_bytes - psutil.virtual_memory().available
    if gpu.unified and taken > max(HOST_RESERVE_BYTES, gpu.memory_bytes // 4):
        logger.warning(
            "%.0f of the %.0f GiB of unified memory are in use. The driver can keep the memory of "
            "a program that has exited. To get that back, %s",
            taken / GIB,
            gpu.memory_bytes / GIB,
            DROP_CACHES,
        )


def graph_bytes(config: EngineConfig, limits: Limits, step_bytes: int) -> int:
    """Estimate the graphs' memory pool, by scaling the largest step to the largest graph."""
    if config.enforce_eager:
        return 0
    buckets = Buckets(limits, padded=True)
    return step_bytes * max(buckets.small()).num_tokens // buckets.large()[-1].num_tokens


def can_spare(
    nbytes: int, room: int, config: EngineConfig, limits: Limits, specs: Specs, dtype: torch.dtype
) -> bool:
    """Whether something that only adds speed may take `nbytes` of the `room` for the caches.

    A cache whose size the user has set must still fit. Any other loses at most a tenth, and
    must still hold the whole context and let as many sequences run.
    """
    if config.kv_cache_memory_bytes:
        return config.kv_cache_memory_bytes + nbytes <= room
    sizes, slot_bytes = page_bytes(specs, dtype, limits.page_size), state_slot_bytes(specs)
    left = room - nbytes
    if slot_bytes:
        slots = partial(affordable_state_slots, config, limits, sizes, slot_bytes)
        before, limits = (with_state_slots(config, limits, slots(n)) for n in (room, left))
        if limits.max_running < before.max_running:
            return False
        left -= limits.num_state_slots * slot_bytes
    if fixed := config.num_gpu_blocks_override:
        return cache_bytes(config, limits, sizes, fixed) <= left
    limits = replace(limits, max_windowed_pages=max_windowed_pages(config, limits, sizes, left))
    context = cache_bytes(config, limits, sizes, _context_pages(limits, sizes))
    return nbytes <= room // 10 and context <= left


def page_bytes(specs: Specs, dtype: torch.dtype, page_size: int) -> PageBytes:
    """Find the cache groups and the size of a page in each, sorted by name as on every rank."""
    sizes: dict[CacheGroup, int] = {}
    paged = (spec for spec in specs.values() if isinstance(spec, CacheSpec))
    for spec in sorted(paged, key=lambda spec: spec.group):
        group = CacheGroup(spec.group, spec.window, spec.tokens_per_entry)
        sizes[group] = sizes.get(group, 0) + spec.page_bytes(page_size, dtype)
    if len({group.name for group in sizes}) < len(sizes):
        raise ValueError(f"caches of one group differ in window or tokens_per_entry: {[*sizes]}")
    # Without attention, pages hold nothing, but their hashes still show where prompts diverge.
    return sizes or {CacheGroup(): 0}


def state_slot_bytes(specs: Specs) -> int | None:
    """Return the size of one sequence's state in all recurrent layers, or None without any."""
    sizes = [spec.slot_bytes for spec in specs.values() if isinstance(spec, StateSpec)]
    return sum(sizes) if sizes else None


def affordable_state_slots(
    config: EngineConfig, limits: Limits, sizes: PageBytes, slot_bytes: int, budget: int
) -> int:
    """Return how many state slots this rank can afford, where one takes `slot_bytes`.

    States get half of the budget, or more if pages cannot use the rest. --max-num-seqs moves memory
    towards states, and --max-model-len towards pages.
    """
    seqs, cost = limits.max_num_seqs, partial(cache_bytes, config, limits, sizes)
    if config.enable_prefix_caching:
        useful = max(4 * seqs, MIN_USEFUL_STATE_SLOTS)
    else:  # a few extra slots still let sequences with grammars rewind
        useful = seqs * 9 // 8 + 2
    if not slot_bytes:
        return useful
    fixed = config.num_gpu_blocks_override
    context = cost(fixed or _context_pages(limits, sizes))
    state_bytes = max(budget // 2, budget - cost(fixed or _useful_pages(config, limits)))
    if config.max_num_seqs:
        running = (seqs + seqs // 3 * config.enable_prefix_caching) * slot_bytes
        state_bytes = max(state_bytes, min(running, budget - min(context, budget // 4)))
    if config.max_model_len or fixed:
        state_bytes = min(state_bytes, budget - context)
    return max(1, min(useful, state_bytes // slot_bytes))


def with_state_slots(config: EngineConfig, limits: Limits, count: int) -> Limits:
    """Set the number of state slots, and reserve a quarter of them for state checkpoints."""
    reserved = count // 4 if config.enable_prefix_caching else 0
    return replace(limits, num_state_slots=count, num_reserved_state_slots=reserved)


def plan_states(
    config: EngineConfig,
    limits: Limits,
    sizes: PageBytes,
    slot_bytes: int,
    budget: int,
    control: Control,
) -> Limits:
    """Return the limits with as many state slots as every rank can afford."""
    if not control.all_min(int(slot_bytes <= budget)):
        largest = max(control.all_gather(slot_bytes))
        raise ConfigError(
            f"One sequence's recurrent state needs {largest / GIB:.3g} GiB, "
            f"which is more than is left for the cache. To make room, {_advice_for_bytes(config)}."
        )
    count = control.all_min(affordable_state_slots(config, limits, sizes, slot_bytes, budget))
    limits = with_state_slots(config, limits, count)
    expected = limits.max_num_seqs if config.max_num_seqs else limits.max_num_seqs // 8
    if limits.max_running < expected and control.rank == 0:
        logger.warning(
            "There is room for %d recurrent states, so only %d sequences run at once. "
            "For more, %s.",
            count,
            limits.max_running,
            _advice_for_bytes(config),
        )
    return limits


def plan_cache(
    config: EngineConfig, limits: Limits, sizes: PageBytes, budget: int, control: Control
) -> tuple[Limits, dict[CacheGroup, int]]:
    """Return the limits with a context length that fits, and each group's number of pages."""
    most = control.all_min(max_windowed_pages(config, limits, sizes, budget))
    limits = replace(limits, max_windowed_pages=most)
    split = partial(_pages_by_group, config, limits, sizes)
    cost = partial(cache_bytes, config, limits, sizes)
    affordable = affordable_pages(config, limits, sizes, budget)
    count = control.all_min(config.num_gpu_blocks_override or affordable)

    length = limits.max_model_len
    if all(limits.peak_pages(length, group.window) <= n for group, n in split(count).items()):
        return limits, split(count)
    room = count * limits.page_size
    needed = _context_pages(limits, sizes)
    problem = (
        f"The KV cache holds {room} tokens in {cost(count) / GIB:.3g} GiB, "
        f"and a context of {length} needs {cost(needed) / GIB:.3g} GiB"
    )
    if config.speculation and config.speculation.method != "ngram":
        problem += " (with a draft's layers, if it is served)"
    if room < 2:
        raise ConfigError(f"{problem}. To make room, {_advice_for_pages(config)}.")
    if config.max_model_len:
        raise ConfigError(
            f"{problem}. Lower --max-model-len to {room}, or {_advice_for_pages(config)}."
        )
    if control.rank == 0:
        logger.warning(
            "%s, so it is shortened to %d. For more, %s.", problem, room, _advice_for_pages(config)
        )
    return replace(limits, max_model_len=room), split(count)


def affordable_pages(config: EngineConfig, limits: Limits, sizes: PageBytes, budget: int) -> int:
    """Return how many full-attention pages the budget pays for, up to as many as can be used."""
    cost = partial(cache_bytes, config, limits, sizes)
    return bisect.bisect_right(range(1, _useful_pages(config, limits) + 1), budget, key=cost)


def max_windowed_pages(config: EngineConfig, limits: Limits, sizes: PageBytes, budget: int) -> int:
    """Return the most pages that a sliding-window group may have.

    Where most layers have windows, as Gemma's do, their pages would otherwise take most of the
    budget, and leave room for few long sequences or not even one. For that one, they keep at least
    its window and step, and half of their usual pages unless the user has chosen the context.
    """
    windows = [group.window for group in sizes if group.window is not None]
    if config.num_gpu_blocks_override or len(windows) in (0, len(sizes)):
        return limits.max_windowed_pages
    context, usual = _context_pages(limits, sizes), affordable_pages(config, limits, sizes, budget)
    balanced = min(_balanced_pages(limits, sizes, budget), _useful_pages(config, limits))
    if usual >= (wanted := max(context, balanced)):
        return limits.max_windowed_pages

    def cost(most: int) -> int:
        return cache_bytes(config, replace(limits, max_windowed_pages=most), sizes, wanted)

    least = limits.peak_pages(limits.max_model_len, max(windows))
    kept = usual // 2 if wanted == context and not config.max_model_len else 0
    return max(least, kept, bisect.bisect_right(range(1, wanted + 1), budget, key=cost))


def _balanced_pages(limits: Limits, sizes: PageBytes, budget: int) -> int:
    """Return the full-attention pages for sequences of a quarter of the context.

    The windows keep at least half of the budget, since short sequences need mostly those.
    """
    full = sum(size for group, size in sizes.items() if group.window is None)
    length = limits.max_model_len // 4
    windowed = sum(size * min(group.window or 0, length) for group, size in sizes.items())
    return min(budget * length // max(full * length + windowed, 1), budget // max(2 * full, 1))


def _context_pages(limits: Limits, sizes: PageBytes) -> int:
    return max(limits.peak_pages(limits.max_model_len, group.window) for group in sizes)


def _useful_pages(config: EngineConfig, limits: Limits) -> int:
    useful = limits.max_running * limits.pages(limits.max_model_len)
    if config.enable_prefix_caching:
        useful = max(useful, limits.pages(MAX_CACHED_TOKENS))
    return min(useful, (2**31 - 1) // limits.page_size)  # the slot mapping is int32


def _pages_by_group(
    config: EngineConfig, limits: Limits, sizes: PageBytes, count: int
) -> dict[CacheGroup, int]:
    # Windows keep pages for a quarter of the cached tokens. Beside compressed entries they are
    # that much dearer, and keep that much less.
    compression = min((g.tokens_per_entry for g in sizes if g.window is None), default=1)
    cached = count // (4 * compression) if config.enable_prefix_caching else 0
    return {group: _group_pages(count, group.window, limits, cached) for group in sizes}


def cache_bytes(config: EngineConfig, limits: Limits, sizes: PageBytes, count: int) -> int:
    """Return the bytes of all groups, if a full-attention group has `count` pages."""
    pages = _pages_by_group(config, limits, sizes, count)
    return sum(sizes[group] * pages[group] for group in sizes)


def _group_pages(count: int, window: int | None, limits: Limits, cached: int) -> int:
    """Return a group's number of pages, given that a full-attention group has `count`."""
    if window is None:
        return count
    count = min(count, limits.max_windowed_pages)
    # Every sequence's window, and the chunks of the two steps in flight
    running = limits.max_num_seqs * (limits.pages(window) + 2)
    running += 2 * limits.pages(limits.max_num_batched_tokens)
    return min(count, running + cached)


def _advice_for_pages(config: EngineConfig) -> str:
    if config.num_gpu_blocks_override:
        return "raise --num-gpu-blocks-override"
    return _advice_for_bytes(config)


def _advice_for_bytes(config: EngineConfig) -> str:
    if config.kv_cache_memory_bytes:
        return "raise --kv-cache-memory-bytes"
    if config.device == "cpu" or not torch.cuda.is_available():
        return "set --kv-cache-memory-bytes"
    others = "free the GPU of other programs or use more GPUs"
    if torch.cuda.get_device_properties(torch.cuda.current_device()).is_integrated:
        others = f"stop other programs or {DROP_CACHES}"
    more = "raise --gpu-memory-utilization or --cpu-offload-gb"
    return f"{more}, lower --max-num-batched-tokens, {others}"
