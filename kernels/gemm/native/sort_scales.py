"""Gathers activations' scales into the order in which Blackwell's tensor memory takes them.

Scales that a GEMM gathers itself pass through registers, and the loop must then wait for each MMA
before it stores the next ones. In this order they are copied asynchronously, as a weight's are.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.kernels.moe.permute import Routes, find_m_tile
from nibble.kernels.runtime.launch import launch_kernel, pdl_options, pdl_wait


def sort_scales(
    scales: Tensor, routes: Routes | None, m_tiles: int, block_m: int, routes_per_row: int
) -> Tensor:
    """Give each tile of M its routes' scales, laid out as layout.py has a weight's."""
    out = scales.new_empty(m_tiles * block_m, scales.shape[1])
    sorted_routes, counts = (routes.sorted_routes, routes.expert_counts) if routes else (None, None)
    launch_kernel(
        gather_scales,
        (m_tiles,),
        *(scales.view(torch.int32), out.view(torch.int32), sorted_routes, counts),
        len(routes.topk_ids) if routes else len(scales),
        *(scales.shape[1] // 4, 1 if counts is None else len(counts), routes_per_row, block_m),
        **pdl_options(scales.device),
    )
    return out


@triton.jit(do_not_specialize=["num_tokens"])
def gather_scales(
    SCALES: tl.tensor,
    OUT: tl.tensor,
    SORTED_ROUTES: tl.tensor,
    EXPERT_COUNTS: tl.tensor,
    num_tokens: tl.int32,
    WORDS: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    ROUTES_PER_ROW: tl.constexpr,
    BM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program copies the scales of one tile of M, four at a time. Rows past its last get zeros.

    SCALES  int32 [rows, WORDS]
    OUT     int32 [tiles, BM / 128, WORDS, row % 32, row % 128 // 32]
    """
    m_tile = tl.program_id(0)
    pdl_wait(PDL)
    routes, valid, _, first, count = load_m_tile(
        SORTED_ROUTES, EXPERT_COUNTS, m_tile, num_tokens, NUM_EXPERTS, BM
    )
    if first >= count:
        return
    rows = tl.arange(0, BM)[:, None]
    source = SCALES + (routes // ROUTES_PER_ROW).to(tl.int64)[:, None] * WORDS
    OUT += m_tile.to(tl.int64) * (BM * WORDS)
    places = rows // 128 * (128 * WORDS) + rows % 32 * 4 + rows % 128 // 32
    for start in range(0, WORDS, 16):
        words = start + tl.arange(0, 16)[None, :]
        values = tl.load(source + words, valid[:, None] & (words < WORDS), 0)
        tl.store(OUT + places + words * 128, values, words < WORDS)


@triton.jit
def load_m_tile(
    SORTED_ROUTES: tl.tensor,
    EXPERT_COUNTS: tl.tensor,
    m_tile: tl.tensor,
    num_tokens: tl.int32,
    NUM_EXPERTS: tl.constexpr,
    BM: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A tile's routes and which are valid, followed by what `find_m_tile` gives."""
    if SORTED_ROUTES is None:
        expert, first, count = tl.cast(0, tl.int32), m_tile * BM, num_tokens
    else:
        expert, first, count = find_m_tile(EXPERT_COUNTS, m_tile, NUM_EXPERTS, BM)
    positions = first + tl.arange(0, BM)
    valid = positions < count
    if SORTED_ROUTES is None:
        routes = tl.where(valid, positions, 0)
    else:
        routes = tl.load(SORTED_ROUTES + expert * num_tokens + positions, valid, 0)
    return routes, valid, expert, first, count
