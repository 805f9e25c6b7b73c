"""The portable grouped GEMM, which takes every format and batch. A dense layer is one group.

It accumulates in float32 and in a fixed order. Its grid depends on shapes alone, so a CUDA graph
can replay it.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.kernels.gemm.dequant.layout import PackedWeight
from nibble.kernels.gemm.dequant.mainloop import (
    accumulate,
    launch_options,
    prefetch_strips,
    wait_for_wgmma,
)
from nibble.kernels.gemm.dequant.tiles import GroupedTile
from nibble.kernels.gemm.dequant.unpack import load_tile
from nibble.kernels.gemm.epilogue import activate
from nibble.kernels.gemm.packing import STRIP
from nibble.kernels.moe.permute import Routes, find_m_tile, max_m_tiles
from nibble.kernels.runtime.launch import cdiv, launch_kernel, pdl_wait
from nibble.kernels.runtime.workspace import NUM_COUNTERS, Workspace, is_last_block
from nibble.kernels.specs import Activation


def launch(
    x: Tensor,
    weight: PackedWeight,
    tile: GroupedTile,
    workspace: Workspace,
    activation: Activation | None = None,
    routes: Routes | None = None,
    down: bool = False,
) -> Tensor:
    """Compute a row of output for each token or, with sorted `routes`, for each route.

    For the experts' `down` projection, x has a row for each route too.
    """
    layout, num_experts = weight.layout, len(weight.codes)
    num_tokens, top_k = (len(x), 1) if routes is None else routes.topk_ids.shape
    out, tile_m = x.new_empty(num_tokens * top_k, layout.n), tile.block_m + tile.extra_m
    programs = max_m_tiles(num_tokens, top_k, num_experts, tile_m)
    programs *= cdiv(layout.num_strips * STRIP, tile.block_n * tile.n_tiles)
    partials = counters = None
    if tile.split_k > 1 and programs > NUM_COUNTERS:
        tile = replace(tile, split_k=1)
    if tile.split_k > 1:
        partials = x.new_empty(programs * tile.split_k, tile.block_n, tile_m, dtype=torch.float32)
        counters = workspace.counters
    launch_kernel(
        grouped_gemm,
        (programs, tile.split_k),
        *(x, weight.pointers, out),
        *((routes.sorted_routes, routes.expert_counts) if routes else (None, None)),
        *(partials, counters, num_tokens, x.stride(0)),
        *(layout, activation, num_experts, 1 if down else top_k, down, tile),
        **launch_options(tile, x.device),
    )
    return out


@triton.jit(do_not_specialize=["num_tokens"])
def grouped_gemm(
    X: tl.tensor,
    W: tl.tuple,
    OUT: tl.tensor,
    SORTED_ROUTES: tl.tensor,
    EXPERT_COUNTS: tl.tensor,
    PARTIALS: tl.tensor,
    COUNTERS: tl.tensor,
    num_tokens: tl.int32,
    x_stride: tl.int32,
    LAYOUT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    ROUTES_PER_ROW: tl.constexpr,
    DOWN: tl.constexpr,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
    WGMMA: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """For each route r of each expert e: OUT[r] = activation(X[r // ROUTES_PER_ROW] @ W[e].T).

    X              [rows, K], K contiguous
    W              `PackedWeight.pointers`
    OUT            [routes, N]; the rows of routes to other ranks' experts are left as they are
    SORTED_ROUTES  int32 [E, num_tokens]: the first EXPERT_COUNTS[e] are e's routes. None for a
                   dense layer, whose routes are its tokens
    PARTIALS       float32 [programs, block_n, block_m], scratch for split-K, or None
    """
    TILE_M: tl.constexpr = TILE.block_m + TILE.extra_m
    TILE_N: tl.constexpr = TILE.block_n * TILE.n_tiles
    GRID_N: tl.constexpr = (LAYOUT.num_strips * 16 + TILE_N - 1) // TILE_N
    # Grouped ordering: group_m tiles of M read the same weights together, so L2 serves all but one.
    group = tl.program_id(0) // (TILE.group_m * GRID_N)
    group_size = tl.minimum(tl.num_programs(0) // GRID_N - group * TILE.group_m, TILE.group_m)
    within = tl.program_id(0) % (TILE.group_m * GRID_N)
    pid_m, pid_n = group * TILE.group_m + within % group_size, within // group_size

    if SORTED_ROUTES is None:
        expert, first, count = 0, pid_m * TILE_M, num_tokens
        if PDL and TILE.prefetch and pid_m == 0 and tl.program_id(1) == 0:
            strips = pid_n * (TILE_N // 16) + tl.arange(0, 32)
            mask = (tl.arange(0, 32) < TILE.block_n // 16) & (strips < LAYOUT.num_strips)
            prefetch_strips(W, strips.to(tl.int64), mask, LAYOUT)
        pdl_wait(PDL)
    else:
        # The sort ran two kernels before `down`, which may therefore read it before the PDL wait.
        if not DOWN:
            pdl_wait(PDL)
        expert, first, count = find_m_tile(EXPERT_COUNTS, pid_m, NUM_EXPERTS, TILE_M)
        SORTED_ROUTES += expert * num_tokens
        if DOWN:
            pdl_wait(PDL)

    work = (X, W, OUT, x_stride, expert, first, count, pid_n)
    if TILE.tail_m > 0 and count - first <= TILE.tail_m:
        if first < count:
            _compute_tile(
                work,
                SORTED_ROUTES,
                PARTIALS,
                COUNTERS,
                LAYOUT,
                ACTIVATION,
                ROUTES_PER_ROW,
                TILE,
                True,
                ARCH,
                WGMMA,
            )
    elif first < count:
        _compute_tile(
            work,
            SORTED_ROUTES,
            PARTIALS,
            COUNTERS,
            LAYOUT,
            ACTIVATION,
            ROUTES_PER_ROW,
            TILE,
            False,
            ARCH,
            WGMMA,
        )


@triton.jit
def _compute_tile(
    work: tl.tuple,
    SORTED_ROUTES: tl.tensor,
    PARTIALS: tl.tensor,
    COUNTERS: tl.tensor,
    LAYOUT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROUTES_PER_ROW: tl.constexpr,
    TILE: tl.constexpr,
    IS_TAIL: tl.constexpr,
    ARCH: tl.constexpr,
    WGMMA: tl.constexpr,
) -> None:
    """Run the main loop and the epilogue for BM + EXTRA routes.

    Triton's shapes are powers of two, so a tile such as 64 + 16 is two MMAs on the same weights.
    """
    X, W, OUT, x_stride, expert, first, count, pid_n = work
    BM: tl.constexpr = TILE.tail_m if IS_TAIL else TILE.block_m
    EXTRA: tl.constexpr = 0 if IS_TAIL else TILE.extra_m
    BK: tl.constexpr = TILE.block_k
    STRIPS: tl.constexpr = TILE.block_n // 16
    RAGGED: tl.constexpr = LAYOUT.k % (BK * TILE.split_k) != 0
    routes, valid = _load_routes(SORTED_ROUTES, first, count, BM)
    x = X + (routes // ROUTES_PER_ROW).to(tl.int64) * x_stride
    if EXTRA > 0:
        extra, extra_valid = _load_routes(SORTED_ROUTES, first + BM, count, EXTRA)
        extra_x = X + (extra // ROUTES_PER_ROW).to(tl.int64) * x_stride
    for i in tl.range(TILE.n_tiles, flatten=TILE.n_tiles > 1):
        n_tile = pid_n * TILE.n_tiles + i
        strips = tl.arange(0, STRIPS) + n_tile * STRIPS
        strips = tl.minimum(strips, LAYOUT.num_strips - 1).to(tl.int64)
        strips += expert * LAYOUT.num_strips
        acc = tl.zeros((STRIPS * 16, BM), tl.float32)
        if EXTRA > 0:
            extra_acc = tl.zeros((STRIPS * 16, EXTRA), tl.float32)
        for step in range(tl.cdiv(LAYOUT.k, BK * TILE.split_k)):
            start = (step * TILE.split_k + tl.program_id(1) if TILE.split_k > 1 else step) * BK
            starts = tl.full((STRIPS,), start, tl.int32)
            weights = load_tile(W, strips, starts, LAYOUT, BK, RAGGED, X.dtype.element_ty, ARCH)
            k = start + tl.arange(0, BK)[:, None]
            acc = accumulate(weights, x, k, valid, acc, LAYOUT, RAGGED, BM + EXTRA <= 64)
            if EXTRA > 0:
                extra_acc = accumulate(
                    weights, extra_x, k, extra_valid, extra_acc, LAYOUT, RAGGED, EXTRA <= 32
                )
            wait_for_wgmma(LAYOUT, WGMMA)
        if TILE.split_k > 1:  # The program that arrives last adds up the partial sums, in order.
            offsets = tl.arange(0, STRIPS * 16)[:, None] * BM + tl.arange(0, BM)[None, :]
            partials = PARTIALS + tl.program_id(0) * (TILE.split_k * TILE.block_n * TILE.block_m)
            partials += offsets
            tl.store(partials + tl.program_id(1) * (STRIPS * 16 * BM), acc)
            if is_last_block(COUNTERS + tl.program_id(0), TILE.split_k):
                total = tl.load(partials, cache_modifier=".cg")
                for split in tl.static_range(1, tl.constexpr(TILE.split_k)):
                    total += tl.load(partials + split * (STRIPS * 16 * BM), cache_modifier=".cg")
                _epilogue(total, W, OUT, routes, valid, expert, n_tile, LAYOUT, ACTIVATION, ARCH)
        else:
            _epilogue(acc, W, OUT, routes, valid, expert, n_tile, LAYOUT, ACTIVATION, ARCH)
        if EXTRA > 0:
            _epilogue(
                extra_acc, W, OUT, extra, extra_valid, expert, n_tile, LAYOUT, ACTIVATION, ARCH
            )


@triton.jit
def _load_routes(
    SORTED_ROUTES: tl.tensor, first: tl.tensor, count: tl.tensor, BM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's routes, and which of them are valid. The others read as some valid route."""
    offsets = first + tl.arange(0, BM)
    valid = offsets < count
    if SORTED_ROUTES is None:
        routes = tl.where(valid, offsets, 0)
    elif BM > 32:  # If these all loaded one row of X, they would queue at its slice of L2.
        routes = tl.load(SORTED_ROUTES + tl.minimum(offsets, count - 1))
    else:
        routes = tl.load(SORTED_ROUTES + offsets, valid, 0)
    return routes, valid


@triton.jit
def _epilogue(
    acc: tl.tensor,
    W: tl.tuple,
    OUT: tl.tensor,
    routes: tl.tensor,
    valid: tl.tensor,
    expert: tl.tensor,
    n_tile: tl.tensor,
    LAYOUT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Store activation(acc * alpha + bias) to the routes' rows."""
    ALPHA, BIAS = W[4], W[5]
    ROWS: tl.constexpr = LAYOUT.num_strips * 16
    rows = tl.minimum(tl.arange(0, acc.shape[0]) + n_tile * acc.shape[0], ROWS - 1)
    if LAYOUT.alpha_period == 1:
        alpha = tl.load(ALPHA + expert)
    else:
        alpha = tl.load(ALPHA + expert * LAYOUT.alpha_period + rows % LAYOUT.alpha_period)[:, None]
    y = acc * alpha
    if LAYOUT.has_bias:
        y += tl.load(BIAS + expert * ROWS + rows)[:, None]
    y = activate(y, LAYOUT, ACTIVATION, ARCH).to(OUT.dtype.element_ty)
    n = tl.arange(0, y.shape[0])[:, None] + n_tile * y.shape[0]
    tl.store(OUT + routes.to(tl.int64)[None, :] * LAYOUT.n + n, y, valid[None, :] & (n < LAYOUT.n))
