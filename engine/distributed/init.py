"""Gives a rank its device, its share of the CPU cores and its process groups."""

import dataclasses
import logging
import os
import socket
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist
import triton

from nibble.engine.config import EngineConfig
from nibble.engine.distributed.control import Control
from nibble.engine.distributed.cores import usable_cores
from nibble.engine.distributed.group import CommBackend, Group, Ranks
from nibble.engine.distributed.mesh import Mesh
from nibble.engine.errors import ConfigError

logger = logging.getLogger(__name__)

# The supervisor's watchdog catches hangs. torch's timeout would mistake a peer's long load for one.
_NO_TIMEOUT = timedelta(days=7)
_NCCL_DEFAULTS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",  # its abort would hide the rank that failed first
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",  # polls the store, and floods the log when rank 0 ends
    "NCCL_RUNTIME_CONNECT": "0",  # allocate buffers before the cache is sized, not in a capture
    "NCCL_RAS_ENABLE": "0",  # listens on a fixed port
}


def set_up_rank(
    config: EngineConfig, control: Control, address: str, master_address: str
) -> tuple[EngineConfig, Ranks, torch.device]:
    """Set up this rank. The returned config has `enforce_eager` set if gloo requires it."""
    num_gpus = torch.cuda.device_count() if _wants_gpu(config) else 0
    device = choose_device(config, control.rank, num_gpus)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    hostnames, kinds = zip(*control.all_gather([socket.gethostname(), device.type]), strict=True)
    if len(set(kinds)) > 1:
        raise ConfigError(
            f"rank {kinds.index('cuda')} has a GPU and rank {kinds.index('cpu')} has none; "
            "give every host GPUs, or pass --device cpu"
        )
    if not os.environ.get("OMP_NUM_THREADS"):
        cores = min(torch.get_num_threads(), usable_cores())
        torch.set_num_threads(max(1, cores // hostnames.count(socket.gethostname())))
    if control.size == 1:
        return config, Ranks(), device

    differences = describe_differences(control.all_gather(_platform(device)))
    if differences and control.rank == config.local_ranks[0]:
        logger.warning(
            "The ranks differ: %s. If that makes them sample different tokens, the engine stops",
            "; ".join(differences),
        )
    backend: CommBackend = "nccl" if num_gpus and config.distributed_backend != "gloo" else "gloo"
    with control.watched_at_startup("connecting the ranks"):
        world = connect(control, backend, device, address, master_address)
        ranks = split_world(world, Mesh.of(config), device)
    logger.info("%d ranks on %s, joined by %s", control.size, device.type, backend)
    if num_gpus and backend == "gloo":
        if control.rank == 0:
            local = len(config.local_ranks)
            sharing = f"{local} ranks share {num_gpus} GPU(s). " if local > num_gpus else ""
            logger.warning("%sgloo goes through host memory, without CUDA graphs: slow", sharing)
        config = dataclasses.replace(config, enforce_eager=True)
    return config, ranks, device


def _platform(device: torch.device) -> dict[str, str]:
    """Describe what, besides the model and the options, can change a rank's arithmetic."""
    platform = {"torch": str(torch.__version__)}
    if device.type == "cuda":
        platform |= {"Triton": triton.__version__, "the GPU": torch.cuda.get_device_name(device)}
        platform["the CUDA or HIP runtime"] = str(torch.version.cuda or torch.version.hip)
        nccl = torch.cuda.nccl.version() if dist.is_nccl_available() else ["absent"]
        platform["NCCL"] = ".".join(map(str, nccl))
    return platform


def describe_differences(platforms: list[dict[str, str]]) -> list[str]:
    """For each entry on which the ranks differ, say which rank has which value."""
    differences = []
    for name in platforms[0]:
        ranks_with: dict[str, list[str]] = {}
        for rank, platform in enumerate(platforms):
            ranks_with.setdefault(platform[name], []).append(str(rank))
        if len(ranks_with) > 1:
            values = (
                f"{value} on {'ranks' if len(ranks) > 1 else 'rank'} {', '.join(ranks)}"
                for value, ranks in ranks_with.items()
            )
            differences.append(f"{name} is {' but '.join(values)}")
    return differences


def _wants_gpu(config: EngineConfig) -> bool:
    return config.device != "cpu" and torch.cuda.is_available()


def choose_device(config: EngineConfig, rank: int, num_gpus: int) -> torch.device:
    local = config.local_ranks
    if num_gpus == 0:
        if config.device == "cuda" or config.distributed_backend == "nccl":
            option = "--device cuda" if config.device == "cuda" else "--distributed-backend nccl"
            raise ConfigError(
                f"{option} needs a GPU, and torch {torch.__version__} finds none; check the "
                "driver and CUDA_VISIBLE_DEVICES, or leave the option out to run on the CPU"
            )
        return torch.device("cpu")
    if len(local) > num_gpus and config.distributed_backend != "gloo":
        raise ConfigError(
            f"{config.size_flags} needs {len(local)} GPUs on this "
            f"host, which has {num_gpus}; lower it, add hosts with --nnodes, or let ranks share a "
            "GPU, slowly, with --distributed-backend gloo"
        )
    return torch.device("cuda", local.index(rank) % num_gpus)


def connect(
    control: Control, backend: CommBackend, device: torch.device, address: str, master_address: str
) -> Group:
    """Initialize torch.distributed, and return the group of all ranks."""
    # By default, both libraries listen on an external interface, even with one host.
    if interface := _interface_of(address):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    for name, value in _NCCL_DEFAULTS.items():
        os.environ.setdefault(name, value)
    dist.init_process_group(
        backend,
        store=_open_store(control, master_address),
        rank=control.rank,
        world_size=control.size,
        timeout=_NO_TIMEOUT,
        device_id=device if backend == "nccl" else None,  # connects now instead of at first use
    )
    return _warmed_up(Group(control.rank, control.size, dist.group.WORLD, backend), device)


def split_world(world: Group, mesh: Mesh, device: torch.device) -> Ranks:
    """Create the mesh's process groups, and return this rank's. Every rank must call this."""

    def subgroup(groups: list[range]) -> Group:
        if len(groups) == 1:
            return world
        if len(groups) == world.size:
            return Group()
        members = [list(group) for group in groups]
        handle, _ = dist.new_subgroups_by_enumeration(members, timeout=_NO_TIMEOUT)
        own = Group.containing(world.rank, groups)
        return _warmed_up(dataclasses.replace(own, handle=handle, backend=world.backend), device)

    attention = subgroup(mesh.attention_groups)
    same = mesh.expert_groups == mesh.attention_groups
    experts = attention if same else subgroup(mesh.expert_groups)
    data = subgroup(mesh.data_groups)
    return Ranks(attention, experts, data, mesh.stage_of(world.rank), *_links(world, mesh, device))


def _links(world: Group, mesh: Mesh, device: torch.device) -> tuple[Group, Group]:
    """Return this rank's pairs with the stage before and the stage after. An end lacks one."""
    links = {0: Group(), 1: Group()}  # by this rank's place in the pair
    for pair in mesh.stage_links:
        handle = world.handle if world.size == 2 else dist.new_group([*pair], timeout=_NO_TIMEOUT)
        if world.rank in pair:
            link = Group(pair.index(world.rank), 2, handle, world.backend)
            for source in range(2):  # Its first use must not fall inside a graph capture.
                link.broadcast(torch.ones(1, device=device), source).cpu()
            links[link.rank] = link
    return links[1], links[0]


def _warmed_up(group: Group, device: torch.device) -> Group:
    """Run each collective once, since its first use must not fall inside a graph capture."""
    ones = torch.ones(1, 1, device=device)
    group.reduce_scatter_rows(group.all_gather_rows(group.all_reduce(ones))).cpu()
    return group


def _open_store(control: Control, master_address: str) -> dist.Store:
    if control.rank:
        return dist.TCPStore(master_address, control.receive(), timeout=_NO_TIMEOUT)
    # The store's own socket would listen on every interface.
    family = socket.AF_INET6 if ":" in master_address else socket.AF_INET
    listener = socket.create_server((master_address, 0), family=family)
    port = listener.getsockname()[1]
    control.broadcast(port)
    return dist.TCPStore(
        master_address,
        port,
        is_master=True,
        timeout=_NO_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def _interface_of(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            return name
    return None
