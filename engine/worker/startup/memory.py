"""How many sequences, tokens, pages and recurrent states the engine works with."""

import bisect
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import psutil
import torch

from nibble.engine.config import EngineConfig
from nibble.engine.distributed.control import Control
from nibble.engine.errors import ConfigError
from nibble.engine.scheduler.step import CacheGroup, Limits
from nibble.engine.worker.runner.buckets import Shapes
from nibble.kernels.specs import CacheSpec, StateSpec

logger = logging.getLogger(__name__)

GIB = 1 << 30
CPU_CACHE_BYTES = 2 * GIB  # for all ranks together
GPU_RESERVE_BYTES = GIB  # for what a profiling pass does not show: the driver, NCCL
MAX_CACHED_TOKENS = 1 << 22  # a small model need not fill a card with old prefixes
MIN_USEFUL_SLOTS = 256  # one user with few streams still has many conversations
HOST_RESERVE_BYTES = 8 * GIB  # of unified memory, and at most an eighth of it

Specs = Mapping[str, CacheSpec | StateSpec]  # a model's `cache_specs`
PageBytes = Mapping[CacheGroup, int]  # the size of one page in all of a group's caches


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


def choose_limits(
    config: EngineConfig, max_positions: int, on_gpu: bool, specs: Specs | None = None
) -> Limits:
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
    return Limits(length, num_seqs, num_tokens, _page_size(config, specs or {}), beside_streams)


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
    """The bytes left for this rank's cache. No rank may allocate until all have asked."""
    properties = torch.cuda.get_device_properties(device)
    card = str(properties.uuid)
    sharers = control.all_gather(card).count(card)
    free, total = torch.cuda.mem_get_info(device)
    if properties.is_integrated:
        # The driver counts the file cache as taken, though the kernel gives it up on demand.
        free = psutil.virtual_memory().available
    memory = Memory(total, free, bool(properties.is_integrated))
    return memory.room(utilization, torch.cuda.memory_reserved(device), step_bytes, sharers)


def graph_bytes(config: EngineConfig, limits: Limits, step_bytes: int) -> int:
    """CUDA graphs have memory of their own: about the largest one's share of the largest step."""
    if config.enforce_eager:
        return 0
    shapes = Shapes(limits, padded=True)
    return step_bytes * max(shapes.small()).num_tokens // shapes.large()[-1].num_tokens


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


def slot_bytes(specs: Specs) -> int | None:
    """One sequence's state in all recurrent layers; None if the model has none."""
    sizes = [spec.slot_bytes for spec in specs.values() if isinstance(spec, StateSpec)]
    return sum(sizes) if sizes else None


def affordable_slots(
    config: EngineConfig, limits: Limits, sizes: PageBytes, slot: int, budget: int
) -> int:
    """States take up to half of the budget, or what pages cannot use. What the user set counts."""
    seqs, cost = limits.max_num_seqs, partial(_cost, config, limits, sizes)
    # Without a prefix cache, a few more than the sequences need still serve those with grammars.
    useful = max(4 * seqs, MIN_USEFUL_SLOTS) if config.enable_prefix_caching else seqs * 9 // 8 + 2
    if not slot:
        return useful
    fixed = config.num_gpu_blocks_override
    context = cost(fixed or _context_pages(limits, sizes))
    share = max(budget // 2, budget - cost(fixed or _useful_pages(config, limits)))
    if config.max_num_seqs:
        running = (seqs + seqs // 3 * config.enable_prefix_caching) * slot
        share = max(share, min(running, budget - min(context, budget // 4)))
    if config.max_model_len or fixed:
        share = min(share, budget - context)
    return max(1, min(useful, share // slot))


def with_slots(config: EngineConfig, limits: Limits, count: int) -> Limits:
    """Running sequences leave a quarter of the slots to the prefix cache."""
    spare = count // 4 if config.enable_prefix_caching else 0
    return replace(limits, num_slots=count, num_spare_slots=spare)


def plan_states(
    config: EngineConfig, limits: Limits, sizes: PageBytes, slot: int, budget: int, control: Control
) -> Limits:
    """The limits, with as many slots as every rank can afford."""
    if not control.all_min(int(slot <= budget)):
        raise ConfigError(
            f"One sequence's recurrent state needs {max(control.all_gather(slot)) / GIB:.3g} GiB, "
            f"which is more than is left for the cache. To make room, {_more_bytes(config)}."
        )
    count = control.all_min(affordable_slots(config, limits, sizes, slot, budget))
    limits = with_slots(config, limits, count)
    expected = limits.max_num_seqs if config.max_num_seqs else limits.max_num_seqs // 8
    if limits.max_running < expected and control.rank == 0:
        logger.warning(
            "There is room for %d recurrent states, so only %d sequences run at once. "
            "For more, %s.",
            count,
            limits.max_running,
            _more_bytes(config),
        )
    return limits


def plan_cache(
    config: EngineConfig, limits: Limits, sizes: PageBytes, budget: int, control: Control
) -> tuple[Limits, dict[CacheGroup, int]]:
    """The limits, with a context that fits, and each group's number of pages."""
    split, cost = partial(_split, config, limits, sizes), partial(_cost, config, limits, sizes)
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
    if room < 2:
        raise ConfigError(f"{problem}. To make room, {_more_room(config)}.")
    if config.max_model_len:
        raise ConfigError(f"{problem}. Lower --max-model-len to {room}, or {_more_room(config)}.")
    if control.rank == 0:
        logger.warning(
            "%s, so it is shortened to %d. For more, %s.", problem, room, _more_room(config)
        )
    return replace(limits, max_model_len=room), split(count)


def affordable_pages(config: EngineConfig, limits: Limits, sizes: PageBytes, budget: int) -> int:
    """The pages of full attention that the budget pays for, up to as many as can be used."""
    cost = partial(_cost, config, limits, sizes)
    return bisect.bisect_right(range(1, _useful_pages(config, limits) + 1), budget, key=cost)


def _context_pages(limits: Limits, sizes: PageBytes) -> int:
    return max(limits.peak_pages(limits.max_model_len, group.window) for group in sizes)


def _useful_pages(config: EngineConfig, limits: Limits) -> int:
    useful = limits.max_running * limits.pages(limits.max_model_len)
    if config.enable_prefix_caching:
        useful = max(useful, limits.pages(MAX_CACHED_TOKENS))
    return min(useful, (2**31 - 1) // limits.page_size)  # a token's place in them is an int32


def _split(
    config: EngineConfig, limits: Limits, sizes: PageBytes, count: int
) -> dict[CacheGroup, int]:
    caching = config.enable_prefix_caching
    return {group: _group_pages(count, group.window, limits, caching) for group in sizes}


def _cost(config: EngineConfig, limits: Limits, sizes: PageBytes, count: int) -> int:
    pages = _split(config, limits, sizes, count)
    return sum(sizes[group] * pages[group] for group in sizes)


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
    return _more_bytes(config)


def _more_bytes(config: EngineConfig) -> str:
    if config.kv_cache_memory_bytes:
        return "raise --kv-cache-memory-bytes"
    if config.device == "cpu" or not torch.cuda.is_available():
        return "set --kv-cache-memory-bytes"
    return (
        "raise --gpu-memory-utilization, lower --max-num-batched-tokens, "
        "free the GPU of other programs or use more GPUs"
    )
