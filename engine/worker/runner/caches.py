"""Allocates a rank's KV caches and state caches."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nibble.engine.scheduler.step import CacheGroup, Limits
from nibble.kernels.specs import CacheSpec, StateSpec


@dataclass(frozen=True)
class CacheStack:
    """Caches of one spec in one tensor, so that one launch copies a page of them all."""

    spec: CacheSpec | StateSpec
    names: list[str]
    tensor: Tensor  # [len(names), pages or state slots, ...]


def allocate_caches(
    specs: Mapping[str, CacheSpec | StateSpec],
    limits: Limits,
    num_pages: Mapping[CacheGroup, int],
    dtype: torch.dtype,
    device: torch.device,
) -> list[CacheStack]:
    """Allocate zeroed caches. Without a host tier, each is a stack of its own."""
    names_by_key: dict[object, list[str]] = {}
    for name, spec in specs.items():
        names_by_key.setdefault(spec if limits.has_host_tier else name, []).append(name)
    stacks = []
    for names in names_by_key.values():
        shape, element = _layout(spec := specs[names[0]], limits, num_pages, dtype)
        stacks.append(CacheStack(spec, names, zeros((len(names), *shape), element, device)))
    return stacks


def _layout(
    spec: CacheSpec | StateSpec,
    limits: Limits,
    num_pages: Mapping[CacheGroup, int],
    dtype: torch.dtype,
) -> tuple[tuple[int, ...], torch.dtype]:
    if isinstance(spec, StateSpec):
        return spec.shape(limits.num_state_slots), torch.float32
    (count,) = (count for group, count in num_pages.items() if group.name == spec.group)
    return spec.shape(count, limits.page_size), spec.dtype or dtype


def zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type != "cpu" or 0 in shape:
        return torch.zeros(shape, dtype=dtype, device=device)
    # Unlike torch's, numpy's zeros take no memory until they are written.
    memory = np.zeros(math.prod(shape) * dtype.itemsize, np.uint8)
    return torch.from_numpy(memory).view(dtype).view(shape)
