"""The portable grouped GEMM, which takes every format and batch. A dense layer is one group."""

import triton
import triton.language as tl

from nibble.kernels.gemm.dequant.mainloop import accumulate, prefetch_strips, wait_for_wgmma
from nibble.kernels.gemm.dequant.unpack import load_tile
from nibble.kernels.gemm.epilogue import activate
from nibble.kernels.moe.permute import find_tile
from nibble.kernels.runtime.launch import pdl_wait
from nibble.kernels.runtime.workspace import is_last_block


@triton.jit(do_not_specialize=["num_tokens"])
def grouped_gemm(
    X: tl.tensor,
    W: tl.tuple,
    OUT: tl.tensor,
    ORDER: tl.tensor,
    COUNTS: tl.tensor,
    PARTS: tl.tensor,
    ARRIVALS: tl.tensor,
    num_tokens: tl.int32,
    x_stride: tl.int32,
    F: tl.constexpr,
    ACTIVATION: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    ROUTES_PER_ROW: tl.constexpr,
    DOWN: tl.constexpr,
    T: tl.constexpr,
    ARCH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """For each route r of each expert e: OUT[r] = activation(X[r // ROUTES_PER_ROW] @ W[e].T).

    X              [rows, K], K contiguous
    ORDER          int32 [E, num_tokens]: the first COUNTS[e] are e's routes. None for a dense
                   layer, whose routes are its tokens
    PARTS          float32 [programs, T.block_n, T.block_m], scratch for a split of K, or None
    OUT            [routes, N]; rows of routes that no expert here has are left as they are
    """
    HEIGHT: tl.constexpr = T.block_m + T.extra_m
    SPANS: tl.constexpr = (F.strips * 16 + T.block_n * T.n_tiles - 1) // (T.block_n * T.n_tiles)
    # A band of token tiles meets each block of rows together, so that L2 serves all but one.
    band = tl.program_id(0) // (T.group_m * SPANS)
    height = tl.minimum(tl.num_programs(0) // SPANS - band * T.group_m, T.group_m)
    within = tl.program_id(0) % (T.group_m * SPANS)
    tile, span = band * T.group_m + within % height, within // height

    if ORDER is None:
        expert, first, count = 0, tile * HEIGHT, num_tokens
        if PDL and T.prefetch and tile == 0 and tl.program_id(1) == 0:
            strips = span * (T.block_n * T.n_tiles // 16) + tl.arange(0, 32)
            mask = (tl.arange(0, 32) < T.block_n // 16) & (strips < F.strips)
            prefetch_strips(W, strips.to(tl.int64), mask, F)
        pdl_wait(PDL)
    else:
        if not DOWN:  # otherwise the sort ended before the kernel before began
            pdl_wait(PDL)
        expert, first, count = find_tile(COUNTS, tile, NUM_EXPERTS, HEIGHT)
        ORDER += expert * num_tokens
        if DOWN:
            pdl_wait(PDL)

    at = (X, W, OUT, x_stride, expert, first, count, span)
    if T.tail_m > 0 and count - first <= T.tail_m:
        if first < count:
            _tile(
                at,
                ORDER,
                PARTS,
                ARRIVALS,
                F,
                ACTIVATION,
                ROUTES_PER_ROW,
                T,
                True,
                ARCH,
            )
    elif first < count:
        _tile(at, ORDER, PARTS, ARRIVALS, F, ACTIVATION, ROUTES_PER_ROW, T, False, ARCH)


@triton.jit
def _tile(
    at: tl.tuple,
    ORDER: tl.tensor,
    PARTS: tl.tensor,
    ARRIVALS: tl.tensor,
    F: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROUTES_PER_ROW: tl.constexpr,
    T: tl.constexpr,
    SHORT: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """BM + EXTRA routes. Two products share each decoded tile, as a height is a power of two."""
    X, W, OUT, x_stride, expert, first, count, span = at
    BM: tl.constexpr = T.tail_m if SHORT else T.block_m
    EXTRA: tl.constexpr = 0 if SHORT else T.extra_m
    BK: tl.constexpr = T.block_k
    S: tl.constexpr = T.block_n // 16
    RAGGED: tl.constexpr = F.k % (BK * T.split_k) != 0
    routes, live = _routes(ORDER, first, count, BM)
    x = X + (routes // ROUTES_PER_ROW).to(tl.int64) * x_stride
    if EXTRA > 0:
        more, more_live = _routes(ORDER, first + BM, count, EXTRA)
        more_x = X + (more // ROUTES_PER_ROW).to(tl.int64) * x_stride
    for turn in tl.range(T.n_tiles, flatten=T.n_tiles > 1):
        block = span * T.n_tiles + turn
        strips = tl.minimum(tl.arange(0, S) + block * S, F.strips - 1).to(tl.int64)
        strips += expert * F.strips
        sums = tl.zeros((S * 16, BM), tl.float32)
        if EXTRA > 0:
            more_sums = tl.zeros((S * 16, EXTRA), tl.float32)
        for step in range(tl.cdiv(F.k, BK * T.split_k)):
            start = (step * T.split_k + tl.program_id(1) if T.split_k > 1 else step) * BK
            starts = tl.full((S,), start, tl.int32)
            weights = load_tile(W, strips, starts, F, BK, RAGGED, X.dtype.element_ty, ARCH)
            k = start + tl.arange(0, BK)[:, None]
            sums = accumulate(weights, x, k, live, sums, F, RAGGED)
            if EXTRA > 0:
                more_sums = accumulate(weights, more_x, k, more_live, more_sums, F, RAGGED)
            wait_for_wgmma(F, ARCH)
        if T.split_k > 1:  # the program that ends last adds up all the parts, in order
            cells = tl.arange(0, S * 16)[:, None] * BM + tl.arange(0, BM)[None, :]
            parts = PARTS + tl.program_id(0) * (T.split_k * T.block_n * T.block_m) + cells
            tl.store(parts + tl.program_id(1) * (S * 16 * BM), sums)
            if is_last_block(ARRIVALS + tl.program_id(0), T.split_k):
                total = tl.load(parts, cache_modifier=".cg")
                for part in tl.static_range(1, tl.constexpr(T.split_k)):
                    total += tl.load(parts + part * (S * 16 * BM), cache_modifier=".cg")
                _store(total, W, OUT, routes, live, expert, block, F, ACTIVATION, ARCH)
        else:
            _store(sums, W, OUT, routes, live, expert, block, F, ACTIVATION, ARCH)
        if EXTRA > 0:
            _store(more_sums, W, OUT, more, more_live, expert, block, F, ACTIVATION, ARCH)


@triton.jit
def _routes(
    ORDER: tl.tensor, first: tl.tensor, count: tl.tensor, BM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    routes = first + tl.arange(0, BM)
    live = routes < count
    return tl.where(live, routes, 0) if ORDER is None else tl.load(ORDER + routes, live, 0), live


@triton.jit
def _store(
    sums: tl.tensor,
    W: tl.tuple,
    OUT: tl.tensor,
    routes: tl.tensor,
    live: tl.tensor,
    expert: tl.tensor,
    block: tl.tensor,
    F: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    rows = tl.minimum(tl.arange(0, sums.shape[0]) + block * sums.shape[0], F.strips * 16 - 1)
    if F.outer_period == 1:
        outer = tl.load(W[4] + expert)
    else:
        outer = tl.load(W[4] + expert * F.outer_period + rows % F.outer_period)[:, None]
    y = sums * outer
    if F.biased:
        y += tl.load(W[5] + expert * (F.strips * 16) + rows)[:, None]
    y = activate(y, F, ACTIVATION, ARCH).to(OUT.dtype.element_ty)
    n = tl.arange(0, y.shape[0])[:, None] + block * y.shape[0]
    tl.store(OUT + routes.to(tl.int64)[None, :] * F.n + n, y, live[None, :] & (n < F.n))
