"""A tensor-core GEMV for a few tokens, which needs no sort by expert and no padding.

One token would use only one column of the MMA's N dimension. Here each column is a lane, with a
route of its own or a split of K of its own. The A operand stacks the strips of all lanes, and only
each lane's product with its own strips is kept. That puts many loads in flight, and needs no
reduction across programs. The kernel serves dense layers too.
"""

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
from nibble.kernels.gemm.dequant.tiles import GemvTile
from nibble.kernels.gemm.dequant.unpack import load_tile
from nibble.kernels.gemm.epilogue import activate
from nibble.kernels.gemm.packing import STRIP
from nibble.kernels.moe.permute import Routes
from nibble.kernels.runtime.launch import cdiv, launch_kernel, pdl_launch_dependents, pdl_wait
from nibble.kernels.specs import Activation


def launch(
    x: Tensor,
    weight: PackedWeight,
    tile: GemvTile,
    activation: Activation | None = None,
    routes: Routes | None = None,
    down: bool = False,
) -> Tensor:
    """Compute a row of output for each token or, with `routes`, for each route.

    For the experts' `down` projection, x has a row for each route, and the output is each token's
    weighted sum.
    """
    layout = weight.layout
    num_tokens, top_k = (len(x), 1) if routes is None else routes.topk_ids.shape
    routes_per_output, topk_weights = (top_k, routes.topk_weights) if routes and down else (1, None)
    out = x.new_empty(num_tokens * top_k // routes_per_output, layout.n)
    launch_kernel(
        moe_gemv,
        (len(out), cdiv(layout.num_strips * STRIP, tile.block_n)),
        *(x, weight.pointers, out),
        *((routes.topk_ids, routes.expert_map) if routes else (None, None)),
        *(topk_weights, x.stride(0)),
        *(layout, activation, 1 if down else top_k, routes_per_output, tile),
        **launch_options(tile, x.device),
    )
    return out


@triton.jit
def moe_gemv(
    X: tl.tensor,
    W: tl.tuple,
    OUT: tl.tensor,
    TOPK_IDS: tl.tensor,
    EXPERT_MAP: tl.tensor,
    TOPK_WEIGHTS: tl.tensor,
    x_stride: tl.int32,
    LAYOUT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROUTES_PER_ROW: tl.constexpr,
    ROUTES_PER_OUTPUT: tl.constexpr,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
    WGMMA: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """OUT[o] = activation(the sum over o's routes r of X[r // ROUTES_PER_ROW] @ W[expert of r].T).

    W             `PackedWeight.pointers`
    TOPK_IDS      int32 [routes], with -1 for padding; None for a dense layer
    EXPERT_MAP    int32 [experts], an expert's index in W or -1; None if W holds them all
    TOPK_WEIGHTS  float32 [routes], the weights of the sum, or None

    Sums are float32 and in a fixed order, and the grid depends on shapes alone.
    """
    ALPHA, BIAS = W[4], W[5]
    BK: tl.constexpr = TILE.block_k
    SPLIT_K: tl.constexpr = TILE.split_k
    STRIPS: tl.constexpr = TILE.block_n // 16
    LANES: tl.constexpr = triton.next_power_of_2(ROUTES_PER_OUTPUT) * SPLIT_K
    COLUMNS: tl.constexpr = max(LANES, 16)  # With fewer, Triton does not use WGMMA on Hopper.
    RAGGED: tl.constexpr = LAYOUT.k % (BK * SPLIT_K) != 0
    output, n_tile = tl.program_id(0), tl.program_id(1)
    lanes = tl.arange(0, LANES * STRIPS) // STRIPS
    strip_in_expert = n_tile * STRIPS + tl.arange(0, LANES * STRIPS) % STRIPS
    strip_in_expert = tl.minimum(strip_in_expert, LAYOUT.num_strips - 1)
    columns = tl.arange(0, COLUMNS)

    # The routing may be read before the PDL wait, unless the previous kernel is the router.
    ROUTES_READY: tl.constexpr = TOPK_IDS is None or TOPK_WEIGHTS is not None
    if not ROUTES_READY:
        pdl_wait(PDL, not TILE.late_pdl)
        if EXPERT_MAP is not None:
            expert = tl.load(TOPK_IDS + output)
            if tl.load(EXPERT_MAP + expert, expert >= 0, -1) < 0:
                return
    experts, used = _lane_experts(TOPK_IDS, EXPERT_MAP, output, lanes // SPLIT_K, ROUTES_PER_OUTPUT)
    strips = (experts * LAYOUT.num_strips + strip_in_expert).to(tl.int64)
    rows = strip_in_expert[:, None] * 16 + tl.arange(0, 16)[None, :]
    alpha = tl.load(ALPHA + experts[:, None] * LAYOUT.alpha_period + rows % LAYOUT.alpha_period)
    if LAYOUT.has_bias:
        first_split = (lanes % SPLIT_K == 0)[:, None]
        bias = tl.load(BIAS + experts[:, None] * (LAYOUT.num_strips * 16) + rows, first_split, 0.0)
    if TOPK_WEIGHTS is not None:
        topk_weights = tl.load(
            TOPK_WEIGHTS + output * ROUTES_PER_OUTPUT + lanes // SPLIT_K, used, 0.0
        )
    _, valid = _lane_experts(TOPK_IDS, EXPERT_MAP, output, columns // SPLIT_K, ROUTES_PER_OUTPUT)
    if ROUTES_READY:
        if PDL and TILE.prefetch:
            prefetch_strips(W, strips, used & (lanes % SPLIT_K == 0), LAYOUT)
        pdl_wait(PDL, not TILE.late_pdl)

    routes = output * ROUTES_PER_OUTPUT + columns // SPLIT_K
    x = X + (routes // ROUTES_PER_ROW).to(tl.int64) * x_stride
    acc = tl.zeros((LANES * STRIPS * 16, COLUMNS), tl.float32)
    for step in range(tl.cdiv(LAYOUT.k, BK * SPLIT_K)):
        starts = (step * SPLIT_K + lanes % SPLIT_K) * BK
        weights = load_tile(W, strips, starts, LAYOUT, BK, RAGGED, X.dtype.element_ty, ARCH)
        k = ((step * SPLIT_K + columns % SPLIT_K) * BK)[None, :] + tl.arange(0, BK)[:, None]
        acc = accumulate(weights, x, k, valid, acc, LAYOUT, RAGGED)
        wait_for_wgmma(LAYOUT, WGMMA)
    pdl_launch_dependents(PDL and TILE.late_pdl)

    acc = tl.reshape(acc, (LANES * STRIPS, 16, COLUMNS))
    y = tl.sum(tl.where(lanes[:, None, None] == columns[None, None, :], acc, 0.0), 2) * alpha
    if LAYOUT.has_bias:
        y += bias
    if TOPK_WEIGHTS is not None:
        y *= topk_weights[:, None]
    y = activate(tl.sum(tl.reshape(y, (LANES, STRIPS * 16, 1)), 0), LAYOUT, ACTIVATION, ARCH)
    n = tl.arange(0, y.shape[0])[:, None] + n_tile * y.shape[0]
    tl.store(OUT + output.to(tl.int64) * LAYOUT.n + n, y, n < LAYOUT.n)


@triton.jit
def _lane_experts(
    TOPK_IDS: tl.tensor,
    EXPERT_MAP: tl.tensor,
    output: tl.tensor,
    choices: tl.tensor,
    ROUTES_PER_OUTPUT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each lane's local expert, and whether it has one. An idle lane reads the first expert."""
    used = choices < ROUTES_PER_OUTPUT
    experts = tl.zeros_like(choices)
    if TOPK_IDS is not None:
        if ROUTES_PER_OUTPUT == 1:
            experts += tl.load(TOPK_IDS + output)
        else:
            experts += tl.load(TOPK_IDS + output * ROUTES_PER_OUTPUT + choices, used, 0)
        used &= experts >= 0
        experts = tl.maximum(experts, 0)
    if EXPERT_MAP is not None:
        experts = tl.load(EXPERT_MAP + experts)
        used &= experts >= 0
        experts = tl.maximum(experts, 0)
    return experts, used
