"""Applies --cpu-offload-gb to a rank's model as it loads, and says what came of it."""

import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from nibble.engine.config import EngineConfig
from nibble.engine.distributed.control import Control
from nibble.engine.distributed.host_memory import GIB, HostMemory, host_memory
from nibble.engine.worker.startup.host_tier import UNIFIED_MEMORY, has_unified_memory
from nibble.kernels.dispatch.backend import Backend
from nibble.kernels.dispatch.offload import SLAB_ROWS, ExpertOffloader

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class OffloadRequest:
    """What one rank should save on its GPU, and what its host has."""

    nbytes: int
    memory: HostMemory
    ranks_on_host: int = 1

    @property
    def host_limit(self) -> float:
        """The most bytes of experts for this rank. A slab may waste a row."""
        return self.memory.spare / self.ranks_on_host * (1 - 1 / SLAB_ROWS)


def request_offload(
    config: EngineConfig, device: torch.device, control: Control
) -> OffloadRequest | None:
    """Return what to offload, if that can help. Every rank must call this, before any loads."""
    memory = host_memory() if config.cpu_offload_gb else None
    hosts = control.all_gather(socket.gethostname())
    if not config.cpu_offload_gb or not memory:
        return None
    is_first = control.rank == config.local_ranks[0]
    if device.type != "cuda" or has_unified_memory(device):
        if is_first:
            why = UNIFIED_MEMORY if device.type == "cuda" else "the model runs on the CPU"
            logger.warning("--cpu-offload-gb is ignored: %s", why)
        return None
    ranks_on_host = hosts.count(socket.gethostname())
    request = OffloadRequest(int(config.cpu_offload_gb * GIB), memory, ranks_on_host)
    if is_first and request.nbytes > request.host_limit:  # Said now, as loading may then fail.
        logger.warning(
            "--cpu-offload-gb %g is cut down to at most %.1f for each of %d rank(s): %s",
            *(config.cpu_offload_gb, request.host_limit / GIB, ranks_on_host, memory),
        )
    return request


@contextmanager
def offloading_experts(
    backend: Backend, request: OffloadRequest | None, logs: bool
) -> Iterator[ExpertOffloader | None]:
    """Offload the experts that are built within. A draft's, which come later, stay on the GPU."""
    if request is None:
        yield None
        return
    backend.offloader = offloader = ExpertOffloader(backend, request.nbytes, request.host_limit)
    yield offloader
    backend.offloader = None
    offloader.finish()
    if logs or offloader.budget.is_cut:
        _report(offloader, request)


def _report(offloader: ExpertOffloader, request: OffloadRequest) -> None:
    saved, asked = max(offloader.saved_bytes, 0) / GIB, request.nbytes / GIB
    if offloader.stacks:
        on_host = sum(len(block) for stack in offloader.stacks for block in stack.on_host)
        logger.info(
            "%d experts are in %.2f GiB of the host's memory, which frees %.2f GiB of the GPU's",
            on_host,
            offloader.host_bytes / GIB,
            saved,
        )
    if offloader.budget.is_cut:
        ranks = f" for {request.ranks_on_host} ranks" * (request.ranks_on_host > 1)
        logger.warning(
            "--cpu-offload-gb %g is cut down to %.2f: %s%s", asked, saved, request.memory, ranks
        )
    elif saved < 0.95 * asked:
        logger.warning(
            "--cpu-offload-gb %g frees only %.2f GiB: nothing can be offloaded but routed experts, "
            "and not those that run on the reference kernel",
            asked,
            saved,
        )
