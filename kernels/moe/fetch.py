"""Fetches the experts that a batch uses into the staging buffer, without the host's help.

The kernels read the host's pinned memory themselves, so a CUDA graph can replay them whatever the
routing. `expert_rows.py` has the terms, and reference/fetch.py the torch twin.
"""

import triton
import triton.language as tl
from torch import Tensor

from nibble.kernels.moe.expert_rows import DECAY, SWAP_MARGIN, ExpertRows
from nibble.kernels.runtime.launch import launch_kernel, next_power_of_2, num_sms

BLOCK_WORDS = 4096  # With 4 programs an SM, megabytes are in flight: enough for HBM and any link.


def fetch_experts(ids: Tensor, rows: ExpertRows, staging: Tensor, landed: bool = False) -> None:
    """Fetch the local experts among `ids`, int32 [T, top_k], where -1 is padding.

    If the host's rows have `landed`, they are read from `rows.landing`, and none is traded.
    """
    count = len(rows.rows)
    launch_kernel(
        _plan_fetch,
        (1,),
        *(ids.contiguous(), rows.expert_map, rows.row_of, rows.scores, rows.addresses),
        *(rows.scratch, ids.numel(), count, rows.num_resident),
        *(SWAP_MARGIN, landed, max(next_power_of_2(count), 32), 1024),
    )
    launch_kernel(
        _copy_experts,
        (4 * num_sms(ids.device),),
        *(rows.scratch, staging, count, rows.capacity(staging), rows.part_words, BLOCK_WORDS),
        num_warps=8,
    )
    # The GEMMs load weights before their PDL wait, so they must not directly follow the copy. This
    # ordinary launch starts only once all of its writes are visible.
    rows.scores.mul_(1.0 if landed else DECAY)


@triton.jit(do_not_specialize=["num_routes", "count", "num_resident"])
def _plan_fetch(
    IDS: tl.tensor,
    EXPERT_MAP: tl.tensor,
    ROW_OF: tl.tensor,
    SCORES: tl.tensor,
    ADDRESSES: tl.tensor,
    SCRATCH: tl.tensor,
    num_routes: tl.int32,
    count: tl.int32,
    num_resident: tl.int32,
    MARGIN: tl.constexpr,
    LANDED: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """List the copies for `_copy_experts`, update the scores, and choose at most one trade.

    The rows of SCRATCH are a flag for each expert; then for each copy its expert, its source's
    address, and the address of the row that it trades with or 0; and the number of copies.
    """
    for start in range(0, num_routes, BLOCK):
        routes = start + tl.arange(0, BLOCK)
        ids = tl.load(IDS + routes, routes < num_routes, -1)
        found = tl.load(EXPERT_MAP + ids, ids >= 0, -1)
        tl.store(SCRATCH + found, 1, found >= 0)
    tl.debug_barrier()
    local = tl.arange(0, BLOCK_E)
    valid = local < count
    used = tl.load(SCRATCH + local, valid, 0, volatile=True) != 0
    rows, scores = tl.load(ROW_OF + local, valid, 0), tl.load(SCORES + local, valid, 0.0)
    tl.debug_barrier()  # Several threads may have loaded an element that one of them now stores.
    tl.store(SCRATCH + local, 0, valid)

    partners = tl.zeros((BLOCK_E,), tl.int64)
    if LANDED:
        ADDRESSES += count
    else:
        scores += used.to(tl.float32)
        misses = tl.where(used & (rows >= num_resident), scores, -1e30)
        idle = tl.where(valid & ~used & (rows < num_resident), scores, 1e30)
        trades = tl.max(misses, 0) > tl.min(idle, 0) + MARGIN
        is_hot = local == tl.where(trades, tl.argmax(misses, 0), -1)
        is_cold = local == tl.where(trades, tl.argmin(idle, 0), -1)
        hot_row, cold_row = tl.sum(tl.where(is_hot, rows, 0)), tl.sum(tl.where(is_cold, rows, 0))
        partners = tl.where(is_hot, tl.load(ADDRESSES + cold_row), partners)
        tl.store(ROW_OF + local, tl.where(is_hot, cold_row, hot_row), is_hot | is_cold)
        tl.store(SCORES + local, scores, valid)
    places = tl.cumsum(used.to(tl.int32), 0) - 1
    tl.store(SCRATCH + count + places, local, used)
    tl.store(SCRATCH + 2 * count + places, tl.load(ADDRESSES + rows), used)
    tl.store(SCRATCH + 3 * count + places, partners, used)
    tl.store(SCRATCH + 4 * count, tl.sum(used.to(tl.int32)))


@triton.jit(do_not_specialize=["count", "capacity"])
def _copy_experts(
    SCRATCH: tl.tensor,
    STAGING: tl.tensor,
    count: tl.int32,
    capacity: tl.int32,
    PART_WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A persistent copy of the listed rows, each part to its place in the staging buffer.

    Neighbouring blocks belong to different experts, so the copies within the device hide behind
    those over the link. A trade reuses the words just read, and writes the other way.
    """
    num_copies = tl.load(SCRATCH + 4 * count).to(tl.int32)
    part_start = 0
    for part in tl.static_range(len(PART_WORDS)):
        words = PART_WORDS[part]
        for item in range(tl.program_id(0), num_copies * tl.cdiv(words, BLOCK), tl.num_programs(0)):
            copy = SCRATCH + item % num_copies
            expert, partner = tl.load(copy + count), tl.load(copy + 3 * count)
            offsets = item // num_copies * BLOCK + tl.arange(0, BLOCK)
            mask = offsets < words
            source = _row(tl.load(copy + 2 * count)) + part_start + offsets
            values = tl.load(source, mask)
            target = STAGING + capacity.to(tl.int64) * part_start + expert * words
            tl.store(tl.multiple_of(target, 16) + offsets, values, mask)
            if partner != 0:
                other = _row(partner) + part_start + offsets
                displaced = tl.load(other, mask)
                tl.debug_barrier()
                tl.store(other, values, mask)
                tl.store(source, displaced, mask)
        part_start += words


@triton.jit
def _row(address: tl.tensor) -> tl.tensor:
    return tl.multiple_of(address.to(tl.pointer_type(tl.int32)), 16)
