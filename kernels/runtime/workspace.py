"""Lets the last of several programs finish their shared work, which saves a launch."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

NUM_COUNTERS = 4096


@functools.cache
def arrival_counters(device: torch.device) -> Tensor:
    """Zero between kernels, so all kernels of one stream share them. Graphs keep the address."""
    return torch.zeros(NUM_COUNTERS, dtype=torch.int32, device=device)


@triton.jit
def is_last_block(counter: tl.tensor, expected: tl.tensor) -> tl.tensor:
    """True in the last of `expected` programs, whose `.cg` loads then see the others' stores."""
    tl.debug_barrier()  # one thread signals for all
    last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == expected - 1
    tl.store(counter, 0, last)
    return last
