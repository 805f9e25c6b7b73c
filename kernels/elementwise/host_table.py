"""Gathers rows of a table that stays in host memory, for which the host never waits.

The table is pinned and mapped into the GPU's address space, so a kernel reads it over the bus.
"""

import mmap
import weakref

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.kernels.runtime.launch import (
    cdiv,
    launch_kernel,
    next_power_of_2,
    pdl_options,
    pdl_wait,
)

BLOCK_ROWS = tl.constexpr(4)


def allocate(rows: int, row_bytes: int, device: torch.device) -> Tensor:
    """Allocate zeroed bytes [rows, row_bytes] that `device` can read.

    torch's own pinned memory would be rounded up to a power of two.
    """
    size = rows * row_bytes
    memory = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS), np.uint8)
    if device.type == "cuda":
        runtime = torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(memory.ctypes.data, size, 0))
        weakref.finalize(memory, runtime.cudaHostUnregister, memory.ctypes.data).atexit = False
    return torch.from_numpy(memory).view(rows, row_bytes)


@triton.jit(do_not_specialize=["count"])
def gather_host_rows(
    table: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    count: int,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """out[i] = table[ids[i]], for `count` rows of WIDTH bytes."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    mask = (rows < count) & (columns < WIDTH)
    pdl_wait(PDL)
    values = tl.load(table + tl.load(ids + rows, rows < count, 0) * WIDTH + columns, mask)
    tl.store(out + rows * WIDTH + columns, values, mask)


def gather_rows(table: Tensor, ids: Tensor) -> Tensor:
    """Copy the rows `ids`, int64 [n], of a table from `allocate` to the device of `ids`."""
    out = ids.new_empty(len(ids), table.shape[1], dtype=torch.uint8)
    launch_kernel(
        gather_host_rows,
        (cdiv(len(ids), BLOCK_ROWS.value),),
        *(table, ids, out, len(ids)),
        WIDTH=table.shape[1],
        BLOCK=next_power_of_2(table.shape[1]),
        num_warps=2,
        **pdl_options(ids.device),
    )
    return out
