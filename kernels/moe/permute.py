"""Around the experts' products: listing each expert's routes, and summing each token's.

Route r is pick r % top_k of token r // top_k.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from nibble.kernels.runtime.launch import launch_kernel, pdl_options, pdl_wait


@dataclass(slots=True)
class Routes:
    """Where each token goes. `order` and `counts` are there once the routes are sorted."""

    ids: Tensor
    weights: Tensor
    index: Tensor | None
    order: Tensor | None = None
    counts: Tensor | None = None


def sort_routes(ids: Tensor, held: Tensor) -> tuple[Tensor, Tensor]:
    """For each expert in `held`, its routes in order, int32 [E, T], and how many there are [E]."""
    num_tokens, top_k = ids.shape
    order, counts = ids.new_empty(len(held), num_tokens), ids.new_empty(len(held))
    block, warps = (256, 4) if num_tokens <= 512 else (2048, 16)
    launch_kernel(
        _sort,
        (len(held),),
        ids,
        held,
        order,
        counts,
        num_tokens,
        top_k,
        block,
        num_warps=warps,
        **pdl_options(ids.device),
    )
    return order, counts


def sum_routes(outputs: Tensor, ids: Tensor, weights: Tensor, index: Tensor | None) -> Tensor:
    """Weighted, [parts * T * top_k, width] to [T, width], without experts whose `index` is -1."""
    (num_tokens, top_k), width = ids.shape, outputs.shape[1]
    out = outputs.new_empty(num_tokens, width)
    grid = (num_tokens, triton.cdiv(width, 1024))
    parts = len(outputs) // max(ids.numel(), 1) or 1
    launch_kernel(
        _sum,
        grid,
        outputs,
        ids,
        weights,
        index,
        out,
        width,
        top_k,
        parts,
        1024,
        **pdl_options(ids.device),
    )
    return out


@triton.jit(do_not_specialize=["num_tokens"])
def _sort(
    IDS: tl.tensor,
    HELD: tl.tensor,
    ORDER: tl.tensor,
    COUNTS: tl.tensor,
    num_tokens: tl.int32,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program an expert. A token picks an expert at most once, so the scan is over tokens."""
    place = tl.program_id(0)
    expert = tl.load(HELD + place)
    picks = tl.arange(0, triton.next_power_of_2(TOP_K))[None, :]
    pdl_wait(PDL)
    count = 0
    for start in range(0, num_tokens, BLOCK):
        tokens = start + tl.arange(0, BLOCK)[:, None]
        routes = tokens * TOP_K + picks
        ids = tl.load(IDS + routes, (tokens < num_tokens) & (picks < TOP_K), -1)
        route = tl.max(tl.where(ids == expert, routes, -1), 1)
        found = (route >= 0).to(tl.int32)
        tl.store(ORDER + place * num_tokens + count + tl.cumsum(found, 0) - 1, route, route >= 0)
        count += tl.sum(found, 0)
    tl.store(COUNTS + place, count)


@triton.jit
def _sum(
    OUTPUTS: tl.tensor,
    IDS: tl.tensor,
    WEIGHTS: tl.tensor,
    INDEX: tl.tensor,
    OUT: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    n = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pdl_wait(PDL)
    total = tl.zeros((BLOCK,), tl.float32)
    for pick in tl.static_range(TOP_K):
        route = token * TOP_K + pick
        mask = n < WIDTH
        if INDEX is not None:
            mask &= tl.load(INDEX + tl.load(IDS + route)) >= 0
        for part in tl.static_range(PARTS):
            row = part * TOP_K * tl.num_programs(0) + route
            total += tl.load(OUTPUTS + row * WIDTH + n, mask, 0.0) * tl.load(WEIGHTS + route)
    tl.store(OUT + token * WIDTH + n, total, n < WIDTH)


@triton.jit
def find_tile(
    COUNTS: tl.tensor, tile: tl.tensor, NUM_EXPERTS: tl.constexpr, HEIGHT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's expert, its first place in the expert's routes, and their count (0 past the end)."""
    experts = tl.arange(0, triton.next_power_of_2(NUM_EXPERTS))
    counts = tl.load(COUNTS + experts, experts < NUM_EXPERTS, 0)
    tiles = tl.cdiv(counts, HEIGHT)
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    found = experts.to(tl.int64) << 48 | (within * HEIGHT).to(tl.int64) << 24 | counts
    found = tl.sum(tl.where((within >= 0) & (within < tiles), found, 0), 0)
    return (
        (found >> 48).to(tl.int32),
        (found >> 24).to(tl.int32) & 0xFFFFFF,
        found.to(tl.int32) & 0xFFFFFF,
    )
