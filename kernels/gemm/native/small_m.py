"""The block-scaled product for a few tokens, where a launch costs as much as the weights' bytes.

It needs no sort, rounds its own inputs, and sums a token's experts, so that a layer of experts is
two launches and a linear layer is one.
"""

import triton
import triton.language as tl

from nibble.kernels.gemm.native.matmul import store_outputs, sum_over_k
from nibble.kernels.gemm.native.rounding import store_rounded
from nibble.kernels.runtime.launch import pdl_wait, prefetch
from nibble.kernels.runtime.workspace import is_last_block


@triton.jit(do_not_specialize=["num_tokens"])
def scaled_product_of_few(
    UNROUNDED: tl.tensor,
    X: tl.tensor,
    X_SCALES: tl.tensor,
    W: tl.tensor,
    W_SCALES: tl.tensor,
    OUTER: tl.tensor,
    BIAS: tl.tensor,
    INPUT_SCALE: tl.tensor,
    OUT: tl.tensor,
    OUT_SCALES: tl.tensor,
    NEXT_INPUT_SCALE: tl.tensor,
    IDS: tl.tensor,
    INDEX: tl.tensor,
    ROUTE_WEIGHTS: tl.tensor,
    PARTS: tl.tensor,
    ARRIVALS: tl.tensor,
    num_tokens: tl.int32,
    x_stride: tl.int32,
    F: tl.constexpr,
    NEXT_ROW: tl.constexpr,
    ACTIVATION: tl.constexpr,
    DTYPE: tl.constexpr,
    M: tl.constexpr,
    ROUTES_PER_ROW: tl.constexpr,
    PICKS: tl.constexpr,
    T: tl.constexpr,
    EMULATE: tl.constexpr,
    ARCH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """OUT[o] = activation(the sum over o's PICKS routes r of x[r // ROUTES_PER_ROW] @ W[e].T).

    UNROUNDED      x [rows, K], K contiguous; X and X_SCALES are then scratch, M rows a program.
                   None if they hold x already
    IDS, INDEX     int32: each route's expert, and an expert's place in W or -1 (None: all are
                   here). A program takes one route. IDS is None for a dense layer, whose programs
                   take all its tokens, at most M
    ROUTE_WEIGHTS  float32 [routes] for the sum, or None
    PARTS          float32 [programs, M, 128], scratch; None if one program makes a whole output

    The rest is as in `scaled_product`. The grid is (outputs * blocks of rows, PICKS * T.split_k).
    """
    ROW: tl.constexpr = F.row
    BLOCKS: tl.constexpr = (F.rows + 127) // 128
    NUM_PARTS: tl.constexpr = PICKS * T.split_k
    output, block, part = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS, tl.program_id(1)
    route, share = output * PICKS + part // T.split_k, part % T.split_k
    program = tl.program_id(0) * NUM_PARTS + part

    # The experts are known early unless the kernel just before chose them.
    EARLY: tl.constexpr = IDS is None or ROUTE_WEIGHTS is not None
    if not EARLY:
        pdl_wait(PDL)
    expert = tl.cast(0, tl.int32) if IDS is None else tl.load(IDS + route)
    if INDEX is not None:
        expert = tl.load(INDEX + expert)
        if ROUTE_WEIGHTS is None:  # noqa: SIM102
            if expert < 0:
                return
    rows = tl.minimum(block * 128 + tl.arange(0, 128), F.rows - 1)
    w = W + (expert * F.rows + rows).to(tl.int64) * ROW.code_bytes
    w_scales = W_SCALES + (expert * BLOCKS + block).to(tl.int64) * (128 * ROW.scale_bytes)
    if PDL:  # so the weights travel while this waits, and while it rounds
        _prefetch_share(w, w_scales, share, expert >= 0, ROW, T)
    if EARLY:
        pdl_wait(PDL)

    count = num_tokens if IDS is None else 1
    tokens, first = tl.arange(0, M), route // ROUTES_PER_ROW
    y = tl.zeros((128, M), tl.float32)
    if expert >= 0:
        if UNROUNDED is not None:
            x, scale = UNROUNDED + (first + tokens) * x_stride, tl.load(INPUT_SCALE + expert)
            first = program * M
            _round_share(x, scale, X, X_SCALES, first + tokens, tokens < count, share, ROW, T)
        columns = tl.arange(0, T.block_m)
        inputs = first + tl.where(columns < count, columns, 0)
        x_codes, x_scales = X + inputs * ROW.code_bytes, X_SCALES + inputs * ROW.scale_bytes
        sums = sum_over_k(x_codes, x_scales, w, w_scales, columns < count, share, ROW, T, EMULATE)
        # The instruction wants more columns than there are tokens. The rest is done without them.
        sums = tl.where(columns[None, :] < count, sums, 0.0)
        y = tl.sum(tl.reshape(sums, (128, T.block_m // M, M)), 1)
        y *= tl.load(OUTER + expert * F.outer_period + rows % F.outer_period)[:, None]
        if BIAS is not None:
            y += tl.load(BIAS + expert * F.rows + rows, share == 0, 0.0)[:, None]
        if ROUTE_WEIGHTS is not None:
            y *= tl.load(ROUTE_WEIGHTS + route)

    if NUM_PARTS > 1:  # the program that ends last adds up all the parts, in order
        cells = tl.arange(0, 128)[:, None] + tokens[None, :] * 128
        parts = PARTS + (program - part) * (128 * M) + cells
        tl.store(parts + part * (128 * M), y)
        if not is_last_block(ARRIVALS + tl.program_id(0), NUM_PARTS):
            return
        y = tl.load(parts, cache_modifier=".cg")
        for other in tl.static_range(1, NUM_PARTS):
            y += tl.load(parts + other * (128 * M), cache_modifier=".cg")
    at = (output + tokens, tokens < count, expert, block)
    store_outputs(y, at, OUT, OUT_SCALES, NEXT_INPUT_SCALE, F, NEXT_ROW, ACTIVATION, DTYPE, ARCH)


@triton.jit
def _round_share(
    x: tl.tensor,
    input_scale: tl.tensor,
    CODES: tl.tensor,
    SCALES: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    share: tl.tensor,
    ROW: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Round this program's share of K into its own rows of the scratch, which stay in L2.

    Rounding inside the product's loop would spend as much on each idle column as on a token.
    """
    LENGTH: tl.constexpr = triton.cdiv(ROW.k, T.block_k * T.split_k) * T.block_k
    AT_ONCE: tl.constexpr = min(triton.next_power_of_2(LENGTH), 4096 // x.shape[0])
    for offset in range(0, LENGTH, AT_ONCE):
        start = share * LENGTH + offset
        k = start + tl.arange(0, AT_ONCE)[None, :]
        values = tl.load(x[:, None] + k, live[:, None] & (k < ROW.k), 0.0)
        store_rounded(values, input_scale, CODES, SCALES, rows, live, start, ROW)
    tl.debug_barrier()  # other threads load them


@triton.jit
def _prefetch_share(
    w: tl.tensor,
    w_scales: tl.tensor,
    share: tl.tensor,
    held: tl.tensor,
    ROW: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Ask L2 for the first 2048 columns of this program's share, never past a row's end."""
    LENGTH: tl.constexpr = triton.cdiv(ROW.k, T.block_k * T.split_k) * T.block_k
    BYTES: tl.constexpr = min(min(LENGTH, 2048) // 2, ROW.code_bytes)
    GROUPS: tl.constexpr = min(min(LENGTH, 2048) // ROW.group_size, ROW.scale_bytes)
    prefetch(w + tl.minimum(share * (LENGTH // 2), ROW.code_bytes - BYTES), held, BYTES)
    group = tl.minimum(share * (LENGTH // ROW.group_size), ROW.scale_bytes - GROUPS)
    prefetch(w_scales + 128 * group + tl.arange(0, 32) * (4 * GROUPS), held, 4 * GROUPS)
