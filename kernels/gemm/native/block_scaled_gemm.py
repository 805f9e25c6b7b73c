"""The grouped block-scaled GEMM, for FP4 weights and activations.

Weights are the MMA's A operand, which has 128 rows on Blackwell, so a tile of tokens may be small.
"""

import triton
import triton.language as tl

from nibble.kernels.gemm.epilogue import activate
from nibble.kernels.gemm.native.quantize_activations import store_quantized
from nibble.kernels.gemm.native.sort_scales import load_m_tile
from nibble.kernels.runtime.launch import pdl_wait
from nibble.kernels.runtime.workspace import is_last_block


@triton.jit(do_not_specialize=["num_tokens"])
def block_scaled_gemm(
    X: tl.tensor,
    X_SCALES: tl.tensor,
    W: tl.tensor,
    W_SCALES: tl.tensor,
    ALPHA: tl.tensor,
    BIAS: tl.tensor,
    OUT: tl.tensor,
    OUT_SCALES: tl.tensor,
    NEXT_INPUT_SCALE: tl.tensor,
    SORTED_ROUTES: tl.tensor,
    EXPERT_COUNTS: tl.tensor,
    PARTIALS: tl.tensor,
    COUNTERS: tl.tensor,
    num_tokens: tl.int32,
    LAYOUT: tl.constexpr,
    NEXT_ROW: tl.constexpr,
    ACTIVATION: tl.constexpr,
    DTYPE: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    ROUTES_PER_ROW: tl.constexpr,
    TILE: tl.constexpr,
    EMULATE: tl.constexpr,
    ARCH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """For each route r of each expert e: OUT[r] = activation(X[r // ROUTES_PER_ROW] @ W[e].T).

    X, W           FP4 codes, with their scales, ALPHA and BIAS (or None) as layout.py has them.
                   With TILE.tma, W and both scales are tensor descriptors; see `sort_scales`
    OUT            [routes, N]. With NEXT_ROW, the codes and OUT_SCALES for the next GEMM: rounded
                   to DTYPE, then quantized by NEXT_INPUT_SCALE[e]. The rows of routes to other
                   ranks' experts are left as they are
    SORTED_ROUTES  int32 [E, num_tokens]: the first EXPERT_COUNTS[e] are e's routes. None for a
                   dense layer
    PARTIALS       float32 [programs, 128, block_m], scratch for split-K, or None

    Sums are float32 and in a fixed order, and the grid depends on shapes alone.
    """
    BM: tl.constexpr = TILE.block_m
    ROW: tl.constexpr = LAYOUT.row
    GRID_N: tl.constexpr = (LAYOUT.rows + 127) // 128
    # Grouped ordering: group_m tiles of M read the same weights together, so L2 serves all but one.
    group = tl.program_id(0) // (TILE.group_m * GRID_N)
    within = tl.program_id(0) % (TILE.group_m * GRID_N)
    group_size = tl.minimum(tl.num_programs(0) // GRID_N - group * TILE.group_m, TILE.group_m)
    pid_m, n_tile = group * TILE.group_m + within % group_size, within // group_size
    pdl_wait(PDL)
    routes, valid, expert, first, count = load_m_tile(
        SORTED_ROUTES, EXPERT_COUNTS, pid_m, num_tokens, NUM_EXPERTS, BM
    )
    if first >= count:
        return
    rows = tl.minimum(n_tile * 128 + tl.arange(0, 128), LAYOUT.rows - 1)
    inputs = (routes // ROUTES_PER_ROW).to(tl.int64)
    if TILE.tma:  # Rows past the expert's last are another's, and give outputs that are dropped.
        w = W, expert * LAYOUT.rows + n_tile * 128
        w_scales, x_scales = (W_SCALES, expert * GRID_N + n_tile), (X_SCALES, pid_m * (BM // 128))
    else:
        w = W + (expert * LAYOUT.rows + rows).to(tl.int64) * ROW.code_bytes
        w_scales = W_SCALES + (expert * GRID_N + n_tile).to(tl.int64) * (128 * ROW.scale_bytes)
        x_scales = X_SCALES + inputs * ROW.scale_bytes
    x = X + inputs * ROW.code_bytes
    acc = mainloop(x, x_scales, w, w_scales, valid, tl.program_id(1), ROW, TILE, EMULATE)
    if TILE.split_k > 1:  # The program that arrives last adds up the partial sums, in order.
        offsets = tl.arange(0, 128)[:, None] * BM + tl.arange(0, BM)[None, :]
        partials = PARTIALS + tl.program_id(0) * (TILE.split_k * 128 * BM) + offsets
        tl.store(partials + tl.program_id(1) * (128 * BM), acc)
        if not is_last_block(COUNTERS + tl.program_id(0), TILE.split_k):
            return
        acc = tl.load(partials, cache_modifier=".cg")
        for split in tl.static_range(1, tl.constexpr(TILE.split_k)):
            acc += tl.load(partials + split * (128 * BM), cache_modifier=".cg")

    alpha = tl.load(ALPHA + expert * LAYOUT.alpha_period + rows % LAYOUT.alpha_period)[:, None]
    # Pairing gate with up moves sums between threads. All of a large tile's at once would spill.
    parts = _halves(acc, routes, valid) if LAYOUT.gated and BM >= 128 else ((acc, routes, valid),)
    for i in tl.static_range(len(parts)):
        y = parts[i][0] * alpha
        if BIAS is not None:
            y += tl.load(BIAS + expert * LAYOUT.rows + rows)[:, None]
        coords = (parts[i][1], parts[i][2], expert, n_tile)
        epilogue(
            y, coords, OUT, OUT_SCALES, NEXT_INPUT_SCALE, LAYOUT, NEXT_ROW, ACTIVATION, DTYPE, ARCH
        )


@triton.jit
def _halves(acc: tl.tensor, routes: tl.tensor, valid: tl.tensor) -> tl.tuple:
    """Split a tile along its routes. Triton then reads each half from tensor memory on its own."""
    HALF: tl.constexpr = routes.shape[0] // 2
    accs = tl.split(tl.permute(tl.reshape(acc, (128, 2, HALF)), (0, 2, 1)))
    rows = tl.split(tl.trans(tl.reshape(routes, (2, HALF))))
    masks = tl.split(tl.trans(tl.reshape(valid, (2, HALF))))
    return (accs[0], rows[0], masks[0]), (accs[1], rows[1], masks[1])


@triton.jit
def epilogue(
    y: tl.tensor,
    coords: tl.tuple,
    OUT: tl.tensor,
    OUT_SCALES: tl.tensor,
    NEXT_INPUT_SCALE: tl.tensor,
    LAYOUT: tl.constexpr,
    NEXT_ROW: tl.constexpr,
    ACTIVATION: tl.constexpr,
    DTYPE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Apply the activation to y [128 rows, routes] and store it, quantized for a NEXT_ROW."""
    routes, valid, expert, n_tile = coords
    out = tl.trans(activate(y, LAYOUT, ACTIVATION, ARCH).to(DTYPE))
    start = n_tile * out.shape[1]
    n = start + tl.arange(0, out.shape[1])[None, :]
    if NEXT_ROW is None:
        tl.store(
            OUT + routes.to(tl.int64)[:, None] * LAYOUT.n + n, out, valid[:, None] & (n < LAYOUT.n)
        )
    else:
        scale = tl.load(NEXT_INPUT_SCALE + expert)
        out = tl.where(n < LAYOUT.n, out, 0.0)
        # The MMA leaves a group's values in different threads, each of which would compute its
        # scale. That spills with NVFP4's divisions, and with tensor memory's one row a thread.
        REGROUP: tl.constexpr = NEXT_ROW.group_size == 16 or (ARCH >= 100 and ARCH < 120)
        if REGROUP and not LAYOUT.gated:  # This split changes no value, but the layout.
            even, odd = tl.split(tl.reshape(out, (out.shape[0], out.shape[1] // 2, 2)))
            out = tl.reshape(tl.join(even, odd), out.shape)
        store_quantized(out, scale, OUT, OUT_SCALES, routes, valid, start, NEXT_ROW, REGROUP)


@triton.jit
def mainloop(
    x: tl.tensor,
    x_scales: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    valid: tl.tensor,
    split: tl.tensor,
    ROW: tl.constexpr,
    TILE: tl.constexpr,
    EMULATE: tl.constexpr,
) -> tl.tensor:
    """Accumulate one split of K, [128 rows, tokens].

    The pointers are to the rows' first bytes. With TILE.tma, each but `x` is a tensor descriptor
    with its first coordinate instead.
    """
    BYTES: tl.constexpr = TILE.block_k // 2
    GROUPS: tl.constexpr = TILE.block_k // ROW.group_size
    RAGGED: tl.constexpr = ROW.k % (TILE.block_k * TILE.split_k) != 0
    STEPS: tl.constexpr = triton.cdiv(ROW.k, TILE.block_k * TILE.split_k)
    acc = tl.zeros((128, x.shape[0]), tl.float32)
    for i in range(STEPS):
        step = split * STEPS + i if TILE.split_k > 1 else i
        k = step * BYTES + tl.arange(0, BYTES)
        if TILE.tma:
            a = w[0].load([w[1], step * BYTES])
            a_scales = w_scales[0].load([0, w_scales[1], step * (GROUPS // 4), 0, 0])
            b_scales = x_scales[0].load([0, x_scales[1], step * (GROUPS // 4), 0, 0])
            b_scales = _as_rows(b_scales, x.shape[0], GROUPS)
        else:
            a = _load(w[:, None] + k[None, :], k[None, :] < ROW.code_bytes, RAGGED)
            offsets = step * (128 * GROUPS) + tl.arange(0, 128 * GROUPS)[None, :]
            a_scales = _load(w_scales + offsets, offsets < 128 * ROW.scale_bytes, RAGGED)
            groups = step * GROUPS + tl.arange(0, GROUPS)[None, :]
            b_scales = _load(x_scales[:, None] + groups, groups < ROW.scale_bytes, RAGGED)
        a_scales = _as_rows(a_scales, 128, GROUPS)
        mask = valid[None, :] & (k[:, None] < ROW.code_bytes) if RAGGED else valid[None, :]
        b = tl.load(x[None, :] + k[:, None], mask, 0)
        if EMULATE:
            acc = tl.dot(
                emulate_operand(a, a_scales), tl.trans(emulate_operand(tl.trans(b), b_scales)), acc
            )
        else:
            acc = tl.dot_scaled(a, a_scales, "e2m1", b, b_scales, "e2m1", acc)
    return acc


@triton.jit
def _as_rows(scales: tl.tensor, ROWS: tl.constexpr, GROUPS: tl.constexpr) -> tl.tensor:
    """Relabel scales in a weight's layout as [ROWS, GROUPS].

    Triton recognizes this exact sequence, and copies from shared to tensor memory directly.
    """
    chunks = tl.reshape(scales, (ROWS // 128, GROUPS // 4, 32, 4, 4))
    return tl.reshape(tl.permute(chunks, (0, 3, 2, 1, 4)), (ROWS, GROUPS))


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor, MASKED: tl.constexpr) -> tl.tensor:
    return tl.load(pointers, mask, 0.0) if MASKED else tl.load(pointers)


@triton.jit
def emulate_operand(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Dequantize an operand exactly to [rows, K], for emulating the block-scaled MMA."""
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
