"""The block-scaled GEMM for a few tokens, where a launch costs as much as reading the weights.

It needs no sort, quantizes its own input and sums a token's experts, so that a layer of experts
takes two launches and a linear layer takes one.
"""

import triton
import triton.language as tl

from nibble.kernels.gemm.native.block_scaled_gemm import epilogue, mainloop
from nibble.kernels.gemm.native.quantize_activations import store_quantized
from nibble.kernels.runtime.launch import pdl_wait, prefetch
from nibble.kernels.runtime.workspace import is_last_block


@triton.jit(do_not_specialize=["num_tokens"])
def block_scaled_gemm_small_m(
    UNQUANTIZED: tl.tensor,
    X: tl.tensor,
    X_SCALES: tl.tensor,
    W: tl.tensor,
    W_SCALES: tl.tensor,
    ALPHA: tl.tensor,
    BIAS: tl.tensor,
    INPUT_SCALE: tl.tensor,
    OUT: tl.tensor,
    OUT_SCALES: tl.tensor,
    NEXT_INPUT_SCALE: tl.tensor,
    TOPK_IDS: tl.tensor,
    EXPERT_MAP: tl.tensor,
    TOPK_WEIGHTS: tl.tensor,
    PARTIALS: tl.tensor,
    COUNTERS: tl.tensor,
    num_tokens: tl.int32,
    x_stride: tl.int32,
    LAYOUT: tl.constexpr,
    NEXT_ROW: tl.constexpr,
    ACTIVATION: tl.constexpr,
    DTYPE: tl.constexpr,
    M: tl.constexpr,
    ROUTES_PER_ROW: tl.constexpr,
    ROUTES_PER_OUTPUT: tl.constexpr,
    TILE: tl.constexpr,
    EMULATE: tl.constexpr,
    ARCH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """OUT[o] = activation(the sum over o's routes r of x[r // ROUTES_PER_ROW] @ W[expert of r].T).

    UNQUANTIZED   x [rows, K], K contiguous. X and X_SCALES are then scratch, with M rows for each
                  program. None if they hold x already
    TOPK_IDS      int32 [routes], with -1 for padding. A program takes one route. None for a dense
                  layer, whose programs take all its tokens, at most M
    EXPERT_MAP    int32 [experts], an expert's index in W or -1; None if W holds them all
    TOPK_WEIGHTS  float32 [routes], the weights of the sum, or None
    PARTIALS      float32 [programs, M, 128], scratch; None if one program computes a whole output

    The rest is as in `block_scaled_gemm`. The grid is (outputs * tiles of N, routes per output *
    split_k).
    """
    ROW: tl.constexpr = LAYOUT.row
    GRID_N: tl.constexpr = (LAYOUT.rows + 127) // 128
    NUM_PARTIALS: tl.constexpr = ROUTES_PER_OUTPUT * TILE.split_k
    output, n_tile = tl.program_id(0) // GRID_N, tl.program_id(0) % GRID_N
    partial = tl.program_id(1)
    route, split = output * ROUTES_PER_OUTPUT + partial // TILE.split_k, partial % TILE.split_k
    program = tl.program_id(0) * NUM_PARTIALS + partial

    # The routing may be read before the PDL wait, unless the previous kernel is the router.
    ROUTES_READY: tl.constexpr = TOPK_IDS is None or TOPK_WEIGHTS is not None
    if not ROUTES_READY:
        pdl_wait(PDL)
    expert = tl.cast(0, tl.int32) if TOPK_IDS is None else tl.load(TOPK_IDS + route)
    if EXPERT_MAP is not None:
        expert = tl.load(EXPERT_MAP + expert, expert >= 0, -1)
    if not ROUTES_READY:  # noqa: SIM102
        if expert < 0:  # The down projection will not read this route's row.
            return
    rows = tl.minimum(n_tile * 128 + tl.arange(0, 128), LAYOUT.rows - 1)
    w = W + (expert * LAYOUT.rows + rows).to(tl.int64) * ROW.code_bytes
    w_scales = W_SCALES + (expert * GRID_N + n_tile).to(tl.int64) * (128 * ROW.scale_bytes)
    if PDL:  # The weights then load during the PDL wait and the quantization.
        _prefetch_split(w, w_scales, split, expert >= 0, ROW, TILE)
    if ROUTES_READY:
        pdl_wait(PDL)

    count = num_tokens if TOPK_IDS is None else 1
    tokens, first = tl.arange(0, M), route // ROUTES_PER_ROW
    y = tl.zeros((128, M), tl.float32)
    if expert >= 0:
        if UNQUANTIZED is not None:
            x, scale = UNQUANTIZED + (first + tokens) * x_stride, tl.load(INPUT_SCALE + expert)
            first = program * M
            _quantize_split(x, scale, X, X_SCALES, first + tokens, tokens < count, split, ROW, TILE)
        columns = tl.arange(0, TILE.block_m)
        inputs = first + tl.where(columns < count, columns, 0)
        x_codes, x_scales = X + inputs * ROW.code_bytes, X_SCALES + inputs * ROW.scale_bytes
        acc = mainloop(x_codes, x_scales, w, w_scales, columns < count, split, ROW, TILE, EMULATE)
        # The MMA has more columns than there are tokens. The epilogue does without the others.
        acc = tl.where(columns[None, :] < count, acc, 0.0)
        y = tl.sum(tl.reshape(acc, (128, TILE.block_m // M, M)), 1)
        y *= tl.load(ALPHA + expert * LAYOUT.alpha_period + rows % LAYOUT.alpha_period)[:, None]
        if BIAS is not None:
            y += tl.load(BIAS + expert * LAYOUT.rows + rows, split == 0, 0.0)[:, None]
        if TOPK_WEIGHTS is not None:
            y *= tl.load(TOPK_WEIGHTS + route)

    if NUM_PARTIALS > 1:  # The program that arrives last adds up the partial sums, in order.
        offsets = tl.arange(0, 128)[:, None] + tokens[None, :] * 128
        partials = PARTIALS + (program - partial) * (128 * M) + offsets
        tl.store(partials + partial * (128 * M), y)
        if not is_last_block(COUNTERS + tl.program_id(0), NUM_PARTIALS):
            return
        y = tl.load(partials, cache_modifier=".cg")
        for other in tl.static_range(1, NUM_PARTIALS):
            y += tl.load(partials + other * (128 * M), cache_modifier=".cg")
    coords = (output + tokens, tokens < count, expert, n_tile)
    epilogue(
        y, coords, OUT, OUT_SCALES, NEXT_INPUT_SCALE, LAYOUT, NEXT_ROW, ACTIVATION, DTYPE, ARCH
    )


@triton.jit
def _quantize_split(
    x: tl.tensor,
    input_scale: tl.tensor,
    CODES: tl.tensor,
    SCALES: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
    split: tl.tensor,
    ROW: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Quantize this program's split of K into its own rows of the scratch, which stay in L2.

    Quantizing inside the main loop would spend as much on each idle column as on a token.
    """
    LENGTH: tl.constexpr = triton.cdiv(ROW.k, TILE.block_k * TILE.split_k) * TILE.block_k
    CHUNK: tl.constexpr = min(triton.next_power_of_2(LENGTH), 4096 // x.shape[0])
    for offset in range(0, LENGTH, CHUNK):
        start = split * LENGTH + offset
        k = start + tl.arange(0, CHUNK)[None, :]
        values = tl.load(x[:, None] + k, valid[:, None] & (k < ROW.k), 0.0)
        store_quantized(values, input_scale, CODES, SCALES, rows, valid, start, ROW)
    tl.debug_barrier()  # Other threads load these rows.


@triton.jit
def _prefetch_split(
    w: tl.tensor,
    w_scales: tl.tensor,
    split: tl.tensor,
    is_local: tl.tensor,
    ROW: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Prefetch the first 2048 columns of this program's split into L2, never past a row's end."""
    LENGTH: tl.constexpr = triton.cdiv(ROW.k, TILE.block_k * TILE.split_k) * TILE.block_k
    BYTES: tl.constexpr = min(min(LENGTH, 2048) // 2, ROW.code_bytes)
    GROUPS: tl.constexpr = min(min(LENGTH, 2048) // ROW.group_size, ROW.scale_bytes)
    prefetch(w + tl.minimum(split * (LENGTH // 2), ROW.code_bytes - BYTES), is_local, BYTES)
    group = tl.minimum(split * (LENGTH // ROW.group_size), ROW.scale_bytes - GROUPS)
    prefetch(w_scales + 128 * group + tl.arange(0, 32) * (4 * GROUPS), is_local, 4 * GROUPS)
