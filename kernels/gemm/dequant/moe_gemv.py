"""A tensor-core GEMV for a few tokens, which needs no sort by expert and no padding."""

import triton
import triton.language as tl

from nibble.kernels.gemm.dequant.mainloop import accumulate, prefetch_strips, wait_for_wgmma
from nibble.kernels.gemm.dequant.unpack import load_tile
from nibble.kernels.gemm.epilogue import activate
from nibble.kernels.runtime.launch import pdl_launch_dependents, pdl_wait


@triton.jit
def moe_gemv(
    X: tl.tensor,
    W: tl.tuple,
    OUT: tl.tensor,
    IDS: tl.tensor,
    INDEX: tl.tensor,
    ROUTE_WEIGHTS: tl.tensor,
    x_stride: tl.int32,
    F: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROUTES_PER_ROW: tl.constexpr,
    PICKS: tl.constexpr,
    T: tl.constexpr,
    ARCH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """OUT[o] = activation(the sum over o's PICKS routes r of X[r // ROUTES_PER_ROW] @ W[e].T).

    IDS            int32 [routes], each route's expert; None for a dense layer
    INDEX          int32 [experts], an expert's place in W or -1; None if W holds them all
    ROUTE_WEIGHTS  float32 [routes] for the sum, or None

    One token would leave all but one of the tensor core's columns idle. So each column becomes a
    lane, with its own route, its own share of K and its own strips, and only a lane's product with
    its own strips is kept. That puts many loads in flight without a sum across programs.
    """
    BK: tl.constexpr = T.block_k
    STRIPS: tl.constexpr = T.block_n // 16
    LANES: tl.constexpr = triton.next_power_of_2(PICKS) * T.split_k
    COLUMNS: tl.constexpr = max(LANES, 16)  # with fewer, Triton leaves Hopper's instruction
    RAGGED: tl.constexpr = F.k % (BK * T.split_k) != 0
    row, block = tl.program_id(0), tl.program_id(1)
    lanes = tl.arange(0, LANES * STRIPS) // STRIPS
    local = tl.minimum(block * STRIPS + tl.arange(0, LANES * STRIPS) % STRIPS, F.strips - 1)
    columns = tl.arange(0, COLUMNS)

    # The experts are known early unless the kernel just before chose them.
    EARLY: tl.constexpr = IDS is None or ROUTE_WEIGHTS is not None
    if not EARLY:
        pdl_wait(PDL, not T.late_pdl)
        if INDEX is not None:  # noqa: SIM102
            if tl.load(INDEX + tl.load(IDS + row)) < 0:
                return
    experts, used = _lane_experts(IDS, INDEX, row, lanes // T.split_k, PICKS)
    strips = (experts * F.strips + local).to(tl.int64)
    rows = local[:, None] * 16 + tl.arange(0, 16)[None, :]
    outer = tl.load(W[4] + experts[:, None] * F.outer_period + rows % F.outer_period)
    if F.biased:
        firsts = (lanes % T.split_k == 0)[:, None]
        bias = tl.load(W[5] + experts[:, None] * (F.strips * 16) + rows, firsts, 0.0)
    if ROUTE_WEIGHTS is not None:
        shares = tl.load(ROUTE_WEIGHTS + row * PICKS + lanes // T.split_k, used, 0.0)
    _, live = _lane_experts(IDS, INDEX, row, columns // T.split_k, PICKS)
    if EARLY:
        if PDL and T.prefetch:
            prefetch_strips(W, strips, used & (lanes % T.split_k == 0), F)
        pdl_wait(PDL, not T.late_pdl)

    x = X + ((row * PICKS + columns // T.split_k) // ROUTES_PER_ROW).to(tl.int64) * x_stride
    sums = tl.zeros((LANES * STRIPS * 16, COLUMNS), tl.float32)
    for step in range(tl.cdiv(F.k, BK * T.split_k)):
        starts = (step * T.split_k + lanes % T.split_k) * BK
        weights = load_tile(W, strips, starts, F, BK, RAGGED, X.dtype.element_ty, ARCH)
        k = ((step * T.split_k + columns % T.split_k) * BK)[None, :] + tl.arange(0, BK)[:, None]
        sums = accumulate(weights, x, k, live, sums, F, RAGGED or COLUMNS > 32)
        wait_for_wgmma(F, ARCH)
    pdl_launch_dependents(PDL and T.late_pdl)

    sums = tl.reshape(sums, (LANES * STRIPS, 16, COLUMNS))
    y = tl.sum(tl.where(lanes[:, None, None] == columns[None, None, :], sums, 0.0), 2) * outer
    if F.biased:
        y += bias
    if ROUTE_WEIGHTS is not None:
        y *= shares[:, None]
    y = activate(tl.sum(tl.reshape(y, (LANES, STRIPS * 16, 1)), 0), F, ACTIVATION, ARCH)
    n = tl.arange(0, y.shape[0])[:, None] + block * y.shape[0]
    tl.store(OUT + row.to(tl.int64) * F.n + n, y, n < F.n)


@triton.jit
def _lane_experts(
    IDS: tl.tensor, INDEX: tl.tensor, row: tl.tensor, picks: tl.tensor, PICKS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each lane's place in W, and whether it has one. An idle lane reads the first expert."""
    used = picks < PICKS
    experts = tl.zeros_like(picks)
    if IDS is not None:
        experts += tl.load(IDS + row) if PICKS == 1 else tl.load(IDS + row * PICKS + picks, used, 0)
    if INDEX is not None:
        experts = tl.load(INDEX + experts)
        used &= experts >= 0
        experts = tl.maximum(experts, 0)
    return experts, used
