"""Sizes and allocates the cache's host tier. What cannot be had costs a warning, not the launch."""

import logging
import socket
from dataclasses import dataclass, replace

import torch

from nibble.engine.config import EngineConfig
from nibble.engine.distributed.control import Control
from nibble.engine.distributed.group import Group, Ranks
from nibble.engine.distributed.host_memory import GIB, HostMemory, host_memory
from nibble.engine.distributed.mesh import Mesh
from nibble.engine.ipc.codec import message
from nibble.engine.scheduler.step import HostPool
from nibble.engine.worker.runner.cache_copier import CacheCopier, Lane
from nibble.engine.worker.runner.model_runner import ModelRunner
from nibble.kernels.specs import CacheSpec

logger = logging.getLogger(__name__)

UNIFIED_MEMORY = "this GPU shares the host's memory, so moving data there frees nothing"


@message
@dataclass(frozen=True)
class RankMemory:
    """What one rank tells the others, so that all choose the same sizes."""

    host: str
    page_bytes: list[int]  # that it keeps on the host, for each pool
    limit: tuple[str, int, int]  # the fields of its `HostMemory`
    size: float | None  # --kv-offloading-size and --kv-offloading-ratio; rank 0's count
    ratio: float | None


def has_unified_memory(device: torch.device) -> bool:
    return device.type == "cuda" and bool(torch.cuda.get_device_properties(device).is_integrated)


def wants_host_tier(config: EngineConfig, device: torch.device, control: Control) -> bool:
    """Whether a host tier is asked for, and can help. Every rank must call this."""
    asked = bool(config.kv_offloading_size or config.kv_offloading_ratio)
    wishes, unified = zip(*control.all_gather([asked, has_unified_memory(device)]), strict=True)
    if wishes[0] and any(unified):
        _warn(control, f"The KV cache is not offloaded: {UNIFIED_MEMORY}")
    elif wishes[0] and not config.enable_prefix_caching:
        _warn(control, "The KV cache is not offloaded, since prefix caching is off")
    else:
        return wishes[0]
    return False


def open_host_tier(
    config: EngineConfig, runner: ModelRunner, ranks: Ranks, control: Control
) -> tuple[CacheCopier, list[HostPool]] | None:
    """Allocate this rank's share of the host tier, if there is one. Every rank must call this."""
    if not runner.limits.has_host_tier:
        return None
    lanes = _lanes(runner, ranks.attention, control)
    slots = runner.limits.num_state_slots
    device_sizes = [*runner.num_pages.values(), *[slots] * bool(slots)]
    members = control.all_gather(_describe(config, runner, lanes, len(device_sizes)))
    replicas = Mesh.of(config).data
    sizes, problem = plan_sizes(device_sizes, bool(slots), members, replicas)
    while all(sizes) and not control.all_min(_allocate(lanes, sizes)):
        for lane in lanes:
            lane.allocate(0)
        if runner.device.type == "cuda":  # torch would keep the freed memory pinned.
            torch._C._host_emptyCache()
        sizes, problem = [size // 2 for size in sizes], "the system refused to allocate more"
    page_bytes = [sum(pool) for pool in zip(*(m.page_bytes for m in members), strict=True)]
    total = sum(size * nbytes for size, nbytes in zip(sizes, page_bytes, strict=True)) / GIB
    if not all(sizes):
        why = problem or "the size is too small for one page of each kind"
        _warn(control, f"The KV cache is not offloaded: {why}")
        return None
    if problem:
        _warn(control, f"The KV cache's host tier is cut down to {total:.3g} GiB: {problem}")
    if control.rank == 0:
        tokens = max(sizes[: len(runner.num_pages)]) * runner.limits.page_size
        states = f" and {sizes[-1]} recurrent states" if slots else ""
        size = f"{total / replicas:.2f} GiB{' for each replica' * (replicas > 1)}"
        logger.info("The KV cache's host tier: %d tokens%s in %s", tokens, states, size)
    pairs = zip(sizes, page_bytes, strict=True)
    pools = [HostPool(n, nbytes // replicas, control.size // replicas) for n, nbytes in pairs]
    return CacheCopier(lanes, runner.device), pools


def plan_sizes(
    device_sizes: list[int], has_states: bool, members: list[RankMemory], replicas: int = 1
) -> tuple[list[int], str | None]:
    """Return the size of each pool on the host, and why they are smaller than asked, if they are.

    The pools keep the proportions that they have on the device, but states get at most half.
    """

    def cost(sizes: list[float], ranks: list[RankMemory]) -> float:
        return sum(n * size for m in ranks for n, size in zip(sizes, m.page_bytes, strict=True))

    shares = [float(size) for size in device_sizes]
    whole, first = cost(shares, members), members[0]
    asked = first.size * GIB * replicas if first.size else (first.ratio or 0) * whole
    pages = cost([*shares[:-1], 0], members)
    if has_states and 0 < pages < whole / 2:
        shares[-1] *= pages / (whole - pages)
    scale = wanted = asked / max(cost(shares, members), 1)
    problem = None
    for host in dict.fromkeys(member.host for member in members):
        local = [member for member in members if member.host == host]
        limit = min((HostMemory(*m.limit) for m in local), key=lambda memory: memory.spare)
        if (need := cost(shares, local)) * scale > limit.spare:
            scale = limit.spare / need
            where = f" on {host}" if len(local) < len(members) else ""
            problem = f"{need * wanted / GIB:.3g} GiB are asked for{where}, but {limit}"
    return [int(share * scale) for share in shares], problem


def _lanes(runner: ModelRunner, group: Group, control: Control) -> list[Lane]:
    """Make a lane of each cache stack. A latent cache that all ranks of `group` have is shared."""
    latents = {
        stack.names[0]: [*stack.names, *stack.tensor.shape]
        for stack in runner.cache_stacks
        if isinstance(stack.spec, CacheSpec) and stack.spec.latent
    }
    first = control.rank - group.rank
    peers = control.all_gather(latents)[first : first + group.size]
    groups, lanes = [each.name for each in runner.num_pages], []
    for stack in runner.cache_stacks:
        pool = groups.index(stack.spec.group) if isinstance(stack.spec, CacheSpec) else len(groups)
        own = latents.get(stack.names[0])
        is_shared = own and all(peer.get(stack.names[0]) == own for peer in peers)
        if stack.tensor.numel():
            lanes.append(Lane(stack, pool, group if is_shared else Group()))
    return lanes


def _describe(
    config: EngineConfig, runner: ModelRunner, lanes: list[Lane], num_pools: int
) -> RankMemory:
    page_bytes = [0] * num_pools
    for lane in lanes:
        page_bytes[lane.pool] += lane.page_bytes
    memory = host_memory()
    if runner.device.type == "cpu":  # The ranks' own caches take their memory only as they fill.
        caches = sum(stack.tensor.nbytes for stack in runner.cache_stacks)
        local = len(config.local_ranks)
        memory = replace(memory, available=max(0, memory.available - local * caches))
    limit = memory.owner, memory.total, memory.available
    wish = config.kv_offloading_size, config.kv_offloading_ratio
    return RankMemory(socket.gethostname(), page_bytes, limit, *wish)


def _allocate(lanes: list[Lane], sizes: list[int]) -> bool:
    """Try to allocate the host memory. Some systems, such as WSL, pin less than they have."""
    try:
        for lane in lanes:
            lane.allocate(sizes[lane.pool])
    except (RuntimeError, MemoryError) as error:
        logger.debug("The host tier could not be allocated: %s", error)
        return False
    return True


def _warn(control: Control, text: str) -> None:
    if control.rank == 0:
        logger.warning("%s", text)
