"""Counts the CPU cores that this process may use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from nibble.engine.distributed import cgroups


def usable_cores(root: Path = Path("/")) -> int:
    """Count the cores within the CPU affinity and the cgroup quotas, unlike `os.cpu_count`."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, math.floor(min([cores or 1, *_quotas(root)])))


def _quotas(root: Path) -> Iterator[float]:
    for folder in cgroups.folders(root, "cpu"):
        version_1 = [cgroups.read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        quota, period = cgroups.read(folder / "cpu.max").split() or version_1
        if quota.isdigit() and period.isdigit():  # no limit is "max" or -1
            yield int(quota) / int(period)
