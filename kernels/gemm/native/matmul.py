"""The block-scaled matrix product. Weights are its left operand, which Blackwell wants 128 rows
tall, so that a tile of tokens may be short.
"""

import triton
import triton.language as tl

from nibble.kernels.gemm.epilogue import activate
from nibble.kernels.gemm.native.rounding import store_rounded
from nibble.kernels.moe.permute import find_tile
from nibble.kernels.runtime.launch import pdl_wait
from nibble.kernels.runtime.workspace import is_last_block


@triton.jit(do_not_specialize=["num_tokens"])
def scaled_product(
    X: tl.tensor,
    X_SCALES: tl.tensor,
    W: tl.tensor,
    W_SCALES: tl.tensor,
    OUTER: tl.tensor,
    BIAS: tl.tensor,
    OUT: tl.tensor,
    OUT_SCALES: tl.tensor,
    NEXT_INPUT_SCALE: tl.tensor,
    ORDER: tl.tensor,
    COUNTS: tl.tensor,
    PARTS: tl.tensor,
    ARRIVALS: tl.tensor,
    num_tokens: tl.int32,
    F: tl.constexpr,
    NEXT_ROW: tl.constexpr,
    ACTIVATION: tl.constexpr,
    DTYPE: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    ROUTES_PER_ROW: tl.constexpr,
    T: tl.constexpr,
    EMULATE: tl.constexpr,
    ARCH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """For each route r of each expert e: OUT[r] = activation(X[r // ROUTES_PER_ROW] @ W[e].T).

    X, W           FP4 codes, with their scales, OUTER and BIAS (or None) as layout.py has them
    OUT            [routes, N]; or with NEXT_ROW, codes and OUT_SCALES for the next product, rounded
                   to DTYPE and then by NEXT_INPUT_SCALE[e]. Routes to no expert here are unwritten
    ORDER          int32 [E, num_tokens]: the first COUNTS[e] are e's routes. None for a dense layer
    PARTS          float32 [programs, 128, T.block_m], scratch for a split of K, or None

    Sums are float32 and in a fixed order, and the grid depends on shapes alone.
    """
    BM: tl.constexpr = T.block_m
    ROW: tl.constexpr = F.row
    BLOCKS: tl.constexpr = (F.rows + 127) // 128
    # A band of token tiles meets each block of rows together, so that L2 serves all but one.
    band, within = tl.program_id(0) // (T.band * BLOCKS), tl.program_id(0) % (T.band * BLOCKS)
    height = tl.minimum(tl.num_programs(0) // BLOCKS - band * T.band, T.band)
    tile, block = band * T.band + within % height, within // height
    pdl_wait(PDL)
    if ORDER is None:
        expert, first, count = tl.cast(0, tl.int32), tile * BM, num_tokens
    else:
        expert, first, count = find_tile(COUNTS, tile, NUM_EXPERTS, BM)
        ORDER += expert * num_tokens
    if first >= count:
        return
    places = first + tl.arange(0, BM)
    live = places < count
    routes = tl.where(live, places, 0) if ORDER is None else tl.load(ORDER + places, live, 0)
    rows = tl.minimum(block * 128 + tl.arange(0, 128), F.rows - 1)
    inputs = (routes // ROUTES_PER_ROW).to(tl.int64)
    sums = sum_over_k(
        X + inputs * ROW.code_bytes,
        X_SCALES + inputs * ROW.scale_bytes,
        W + (expert * F.rows + rows).to(tl.int64) * ROW.code_bytes,
        W_SCALES + (expert * BLOCKS + block).to(tl.int64) * (128 * ROW.scale_bytes),
        live,
        tl.program_id(1),
        ROW,
        T,
        EMULATE,
    )
    if T.split_k > 1:  # the program that ends last adds up all the parts, in order
        cells = tl.arange(0, 128)[:, None] * BM + tl.arange(0, BM)[None, :]
        parts = PARTS + tl.program_id(0) * (T.split_k * 128 * BM) + cells
        tl.store(parts + tl.program_id(1) * (128 * BM), sums)
        if not is_last_block(ARRIVALS + tl.program_id(0), T.split_k):
            return
        sums = tl.load(parts, cache_modifier=".cg")
        for part in tl.static_range(1, tl.constexpr(T.split_k)):
            sums += tl.load(parts + part * (128 * BM), cache_modifier=".cg")

    y = sums * tl.load(OUTER + expert * F.outer_period + rows % F.outer_period)[:, None]
    if BIAS is not None:
        y += tl.load(BIAS + expert * F.rows + rows)[:, None]
    at = (routes, live, expert, block)
    store_outputs(y, at, OUT, OUT_SCALES, NEXT_INPUT_SCALE, F, NEXT_ROW, ACTIVATION, DTYPE, ARCH)


@triton.jit
def store_outputs(
    y: tl.tensor,
    at: tl.tuple,
    OUT: tl.tensor,
    OUT_SCALES: tl.tensor,
    NEXT_INPUT_SCALE: tl.tensor,
    F: tl.constexpr,
    NEXT_ROW: tl.constexpr,
    ACTIVATION: tl.constexpr,
    DTYPE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Activate y [a block's 128 rows, routes] and write it, rounded if there is a NEXT_ROW."""
    routes, live, expert, block = at
    out = tl.trans(activate(y, F, ACTIVATION, ARCH).to(DTYPE))
    start = block * out.shape[1]
    n = start + tl.arange(0, out.shape[1])[None, :]
    if NEXT_ROW is None:
        tl.store(OUT + routes.to(tl.int64)[:, None] * F.n + n, out, live[:, None] & (n < F.n))
    else:
        scale = tl.load(NEXT_INPUT_SCALE + expert)
        out = tl.where(n < F.n, out, 0.0)
        store_rounded(out, scale, OUT, OUT_SCALES, routes, live, start, NEXT_ROW)


@triton.jit
def sum_over_k(
    x: tl.tensor,
    x_scales: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    live: tl.tensor,
    share: tl.tensor,
    ROW: tl.constexpr,
    T: tl.constexpr,
    EMULATE: tl.constexpr,
) -> tl.tensor:
    """One of T.split_k shares of K, [128 rows, tokens]. The pointers are to where rows begin."""
    BYTES: tl.constexpr = T.block_k // 2
    GROUPS: tl.constexpr = T.block_k // ROW.group_size
    RAGGED: tl.constexpr = ROW.k % (T.block_k * T.split_k) != 0
    TURNS: tl.constexpr = triton.cdiv(ROW.k, T.block_k * T.split_k)
    sums = tl.zeros((128, x.shape[0]), tl.float32)
    for turn in range(TURNS):
        step = share * TURNS + turn if T.split_k > 1 else turn
        at = step * BYTES + tl.arange(0, BYTES)
        a = _load(w[:, None] + at[None, :], at[None, :] < ROW.code_bytes, RAGGED)
        wanted = live[None, :] & (at[:, None] < ROW.code_bytes) if RAGGED else live[None, :]
        b = tl.load(x[None, :] + at[:, None], wanted, 0)
        # Triton knows this very sequence, and copies from shared to tensor memory directly.
        cells = step * (128 * GROUPS) + tl.arange(0, 128 * GROUPS)[None, :]
        a_scales = _load(w_scales + cells, cells < 128 * ROW.scale_bytes, RAGGED)
        a_scales = tl.permute(tl.reshape(a_scales, (1, GROUPS // 4, 32, 4, 4)), (0, 3, 2, 1, 4))
        a_scales = tl.reshape(a_scales, (128, GROUPS))
        groups = step * GROUPS + tl.arange(0, GROUPS)[None, :]
        b_scales = _load(x_scales[:, None] + groups, groups < ROW.scale_bytes, RAGGED)
        if EMULATE:
            sums = tl.dot(_decode(a, a_scales), tl.trans(_decode(tl.trans(b), b_scales)), sums)
        else:
            sums = tl.dot_scaled(a, a_scales, "e2m1", b, b_scales, "e2m1", sums)
    return sums


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor, MASKED: tl.constexpr) -> tl.tensor:
    return tl.load(pointers, mask, 0.0) if MASKED else tl.load(pointers)


@triton.jit
def _decode(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """The exact values [rows, K] of an operand, where the instruction has to be emulated."""
    nibbles = tl.reshape(
        tl.join(codes & 15, codes >> 4),
        (scales.shape[0], scales.shape[1], 2 * codes.shape[1] // scales.shape[1]),
    )
    nibbles = nibbles.to(tl.uint16)
    values = ((nibbles & 8) << 12 | (nibbles & 7) << 9).to(tl.float16, bitcast=True) * 2.0**14
    byte = scales.to(tl.uint8, bitcast=True)[:, :, None]
    if scales.dtype == tl.uint8:
        exact = values.to(tl.float32) * (byte.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        bits = tl.where(byte == 0x7F, 0x7FFF, byte.to(tl.uint16) << 7).to(tl.uint16)
        exact = values * (bits.to(tl.float16, bitcast=True) * 2.0**8)
    return tl.reshape(exact, (codes.shape[0], 2 * codes.shape[1]))
