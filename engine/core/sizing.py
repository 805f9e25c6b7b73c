"""How many sequences, tokens and pages the engine works with."""

import bisect
import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

import psutil
import torch

from nibble.engine.config import EngineConfig
from nibble.engine.core.step import Limits
from nibble.engine.errors import ConfigError
from nibble.engine.parallel.control import Control
from nibble.kernels.specs import CacheSpec

logger = logging.getLogger(__name__)

GIB = 1 << 30
CPU_CACHE_BYTES = 2 * GIB  # for all ranks together
GPU_RESERVE_BYTES = GIB  # for what a profiling pass does not show: the driver, graphs, NCCL
MAX_CACHED_TOKENS = 1 << 22  # a small model need not fill a card with old prefixes
HOST_RESERVE_BYTES = 8 * GIB  # of unified memory, and at most an eighth of it


@dataclass(frozen=True)
class Memory:
    """A GPU's, in bytes."""

    total: int
    free: int
    unified: bool = False  # taking the last of it would starve the host, and the server with it

    def room(self, utilization: float, held: int, step_bytes: int, sharers: int = 1) -> int:
        """For the cache of a rank that has taken `held` so far."""
        free = self.free - self.unified * min(HOST_RESERVE_BYTES, self.total // 8)
        allowed = int(utilization * self.total) // sharers - held
        return min(allowed, free // sharers) - step_bytes - GPU_RESERVE_BYTES


def choose_limits(config: EngineConfig, max_positions: int, on_gpu: bool) -> Limits:
    num_seqs = config.max_num_seqs or (256 if on_gpu else 64)
    num_tokens = config.max_num_batched_tokens or max(num_seqs, 8192 if on_gpu else 512)
    if config.max_num_seqs and num_seqs > num_tokens:
        logger.warning("Only %d sequences run at once: see --max-num-batched-tokens", num_tokens)
    length = config.max_model_len or max_positions
    num_seqs = min(num_seqs, num_tokens)
    # On an H100, steps of 2048 prompt tokens are nearly as efficient as steps of 8192, and hold
    # running streams up a quarter as long. A budget that the user has set is kept as it is.
    beside_streams = None if config.max_num_batched_tokens else max(2048, 2 * num_seqs)
    num_tokens = min(num_tokens, num_seqs * length)
    return Limits(length, num_seqs, num_tokens, config.block_size, beside_streams)


def cpu_budget(control: Control) -> int:
    return min(CPU_CACHE_BYTES, psutil.virtual_memory().available // 2) // control.size


def gpu_budget(device: torch.device, utilization: float, step_bytes: int, control: Control) -> int:
    """The bytes left for this rank's cache. No rank may allocate until all have asked."""
    properties = torch.cuda.get_device_properties(device)
    card = str(properties.uuid)
    sharers = control.exchange(card).count(card)
    free, total = torch.cuda.mem_get_info(device)
    if properties.is_integrated:
        # The driver counts the file cache as taken, though the kernel gives it up on demand.
        free = psutil.virtual_memory().available
    memory = Memory(total, free, bool(properties.is_integrated))
    return memory.room(utilization, torch.cuda.memory_reserved(device), step_bytes, sharers)


def page_bytes(specs: Iterable[CacheSpec], dtype: torch.dtype, page_size: int) -> Counter:
    """For each group by its window, in an order that all ranks share: one page in all layers."""
    sizes: Counter = Counter()
    for spec in specs:
        sizes[spec.window] += spec.token_bytes(dtype) * page_size
    return sizes


def plan_cache(
    config: EngineConfig, limits: Limits, sizes: Counter, budget: int, control: Control
) -> tuple[Limits, dict[int | None, int]]:
    """The limits, with a context that fits, and each group's number of pages."""
    split, cost = partial(_split, config, limits, sizes), partial(_cost, config, limits, sizes)
    affordable = affordable_pages(config, limits, sizes, budget)
    count = control.minimum(config.num_gpu_blocks_override or affordable)

    length = limits.max_model_len
    if all(limits.peak_pages(length, window) <= pages for window, pages in split(count).items()):
        return limits, split(count)
    room = count * limits.page_size
    needed = max(limits.peak_pages(length, window) for window in sizes)
    problem = (
        f"The KV cache holds {room} tokens in {cost(count) / GIB:.3g} GiB, "
        f"and a context of {length} needs {cost(needed) / GIB:.3g} GiB"
    )
    if room < 2:
        raise ConfigError(f"{problem}. To make room, {_more_room(config)}.")
    if config.max_model_len:
        raise ConfigError(f"{problem}. Lower --max-model-len to {room}, or {_more_room(config)}.")
    if control.rank == 0:
        logger.warning(
            "%s, so it is shortened to %d. For more, %s.", problem, room, _more_room(config)
        )
    return replace(limits, max_model_len=room), split(count)


def affordable_pages(config: EngineConfig, limits: Limits, sizes: Counter, budget: int) -> int:
    """The pages of full attention that the budget pays for, up to as many as can be used."""
    useful = limits.max_num_seqs * limits.pages(limits.max_model_len)
    if config.enable_prefix_caching:
        useful = max(useful, limits.pages(MAX_CACHED_TOKENS))
    useful = min(useful, (2**31 - 1) // limits.page_size)  # slots are int32
    cost = partial(_cost, config, limits, sizes)
    return bisect.bisect_right(range(1, useful + 1), budget, key=cost)


def _split(
    config: EngineConfig, limits: Limits, sizes: Counter, count: int
) -> dict[int | None, int]:
    caching = config.enable_prefix_caching
    return {window: _group_pages(count, window, limits, caching) for window in sizes}


def _cost(config: EngineConfig, limits: Limits, sizes: Counter, count: int) -> int:
    pages = _split(config, limits, sizes, count)
    return sum(sizes[window] * pages[window] for window in sizes)


def _group_pages(count: int, window: int | None, limits: Limits, prefix_caching: bool) -> int:
    """A group's pages where full attention has `count`."""
    if window is None:
        return count
    # Every sequence's window, and the chunks of the two steps in flight
    running = limits.max_num_seqs * (limits.pages(window) + 2)
    running += 2 * limits.pages(limits.max_num_batched_tokens)
    return min(count, running + (count // 4 if prefix_caching else 0))


def _more_room(config: EngineConfig) -> str:
    if config.num_gpu_blocks_override:
        return "raise --num-gpu-blocks-override"
    if config.kv_cache_memory_bytes:
        return "raise --kv-cache-memory-bytes"
    if config.device == "cpu" or not torch.cuda.is_available():
        return "set --kv-cache-memory-bytes"
    return (
        "raise --gpu-memory-utilization, lower --max-num-batched-tokens, "
        "free the GPU of other programs or use more GPUs"
    )
