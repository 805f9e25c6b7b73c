"""Measures how much of the host's memory this process may still take."""

import resource
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

import psutil

from nibble.engine.distributed import cgroups

GIB = 1 << 30
RESERVE_BYTES = 8 * GIB  # for requests, grammars and the system; at most a quarter of the total


@dataclass(frozen=True)
class HostMemory:
    """One limit on the host's memory, in bytes."""

    owner: str  # whose limit it is, for messages
    total: int
    available: int

    @property
    def spare(self) -> int:
        """What may be pinned for good."""
        return max(0, self.available - min(RESERVE_BYTES, self.total // 4))

    def __str__(self) -> str:
        return (
            f"{self.owner} has {self.total / GIB:.1f} GiB, of which {self.available / GIB:.1f} are "
            f"available and {self.spare / GIB:.1f} can be spared"
        )


def host_memory(root: Path = Path("/")) -> HostMemory:
    """Return the tightest of the host's memory, the container's limits and `ulimit -v`."""
    memory = psutil.virtual_memory()
    limits = [HostMemory("the host", memory.total, memory.available), *_cgroup_limits(root)]
    if (size := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        used = psutil.Process().memory_info().vms
        limits.append(HostMemory("the address space (ulimit -v)", size, size - used))
    return min(limits, key=attrgetter("spare"))


def _cgroup_limits(root: Path) -> Iterator[HostMemory]:
    for folder in cgroups.folders(root, "memory"):
        for limit_file, usage_file, prefix in [
            ("memory.max", "memory.current", ""),
            ("memory.high", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),  # version 1
        ]:
            limit, usage = (cgroups.read(folder / name) for name in (limit_file, usage_file))
            if limit.isdigit() and usage.isdigit():  # no limit is "max"
                # The usage includes the checkpoint's cached files, which the kernel gives up.
                words = cgroups.read(folder / "memory.stat").split()
                stat = dict(zip(words[::2], words[1::2], strict=False))
                files = sum(
                    int(stat.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive")
                )
                yield HostMemory("the container", int(limit), int(limit) - int(usage) + files)
