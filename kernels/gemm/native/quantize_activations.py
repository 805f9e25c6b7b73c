"""Quantizes activations to FP4, bit for bit as reference/rounding.py does."""

import triton
import triton.language as tl
from torch import Tensor

from nibble.kernels.gemm.native.layout import Fp4Activations, RowLayout
from nibble.kernels.runtime.launch import cdiv, launch_kernel, pdl_options, pdl_wait

BLOCK_M, BLOCK_K = 8, 256


def quantize_rows(
    x: Tensor,
    row: RowLayout,
    input_scale: Tensor,
    topk_ids: Tensor | None = None,
    expert_map: Tensor | None = None,
) -> Fp4Activations:
    """Quantize each row by input_scale[0] or, with `topk_ids`, each route by its expert's scale."""
    top_k = 1 if topk_ids is None else topk_ids.shape[1]
    out = Fp4Activations.empty(len(x) * top_k, row, x.device)
    count = len(out.codes)
    launch_kernel(
        quantize_fp4,
        (cdiv(count, BLOCK_M), cdiv(row.k, BLOCK_K)),
        *(x, *out, input_scale, topk_ids, expert_map, count, x.stride(0)),
        *(row, top_k, BLOCK_M, BLOCK_K),
        **pdl_options(x.device),
    )
    return out


@triton.jit(do_not_specialize=["count"])
def quantize_fp4(
    X: tl.tensor,
    CODES: tl.tensor,
    SCALES: tl.tensor,
    INPUT_SCALE: tl.tensor,
    TOPK_IDS: tl.tensor,
    EXPERT_MAP: tl.tensor,
    count: tl.int32,
    x_stride: tl.int32,
    ROW: tl.constexpr,
    TOP_K: tl.constexpr,
    BM: tl.constexpr,
    BK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Row r of CODES and SCALES is X[r // TOP_K], quantized by the input scale of r's expert."""
    pdl_wait(PDL)
    rows, start = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BK
    valid = rows < count
    experts = tl.zeros_like(rows) if TOPK_IDS is None else tl.load(TOPK_IDS + rows, valid, 0)
    experts = tl.maximum(experts, 0)  # Any scale will do for a row that no GEMM reads.
    if EXPERT_MAP is not None:
        experts = tl.maximum(tl.load(EXPERT_MAP + experts), 0)
    k = start + tl.arange(0, BK)[None, :]
    tokens = (rows // TOP_K).to(tl.int64)[:, None]
    x = tl.load(X + tokens * x_stride + k, valid[:, None] & (k < ROW.k), 0.0)
    store_quantized(
        x, tl.load(INPUT_SCALE + experts)[:, None], CODES, SCALES, rows, valid, start, ROW
    )


@triton.jit
def store_quantized(
    x: tl.tensor,
    input_scale: tl.tensor,
    CODES: tl.tensor,
    SCALES: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
    start: tl.tensor,
    ROW: tl.constexpr,
    IN_THREAD: tl.constexpr = False,
) -> None:
    """Quantize and store x [rows, columns from `start`] with its padding. x is zero past ROW.k.

    IN_THREAD makes Triton give each thread whole groups, whatever layout x comes in.
    """
    M: tl.constexpr = x.shape[0]
    K: tl.constexpr = x.shape[1]
    GROUPS: tl.constexpr = K // ROW.group_size
    bits = tl.reshape(x.to(tl.float32), (M, GROUPS, ROW.group_size)).to(tl.int32, bitcast=True)
    amax = bits & 0x7FFFFFFF  # Compared as an integer, a NaN is the largest.
    for _ in tl.static_range((4 if ROW.group_size == 16 else 5) if IN_THREAD else 0):
        left, right = tl.split(tl.reshape(amax, (M, GROUPS, amax.shape[2] // 2, 2)))
        amax = tl.maximum(left, right)
    amax = tl.reshape(amax, (M, GROUPS)) if IN_THREAD else tl.max(amax, 2)
    magnitudes = _as_float(bits & 0x7FFFFFFF)
    if ROW.group_size == 16:
        wanted = tl.div_rn(_as_float(amax), 6 * input_scale)
        scales, values = _nearest(tl.minimum(wanted, 448.0), 3, -6)
        magnitudes = tl.div_rn(
            magnitudes, tl.where(scales > 0, values * input_scale, 1.0)[:, :, None]
        )
        scales = tl.where(amax > 0x7F800000, 0x7F, scales)
    else:  # Two below the largest value's exponent, which is rounded up from a mantissa of 1.75.
        scales = tl.maximum(((amax >> 21) + 1 >> 2) - 2, 1)
        magnitudes *= _as_float(254 - scales << 23)[:, :, None]
        scales = tl.where(amax > 0x7F800000, 0xFF, scales)
    codes, _ = _nearest(tl.minimum(magnitudes, 6.0), 1, 0)
    low, high = tl.split(tl.reshape(codes | bits >> 28 & 8, (M, K // 2, 2)))

    rows, valid = rows.to(tl.int64)[:, None], valid[:, None]
    offsets = start // 2 + tl.arange(0, K // 2)[None, :]
    pairs = (low | high << 4).to(tl.uint8)
    tl.store(CODES + rows * ROW.code_bytes + offsets, pairs, valid & (offsets < ROW.code_bytes))
    offsets = start // ROW.group_size + tl.arange(0, GROUPS)[None, :]
    pointers = SCALES.to(tl.pointer_type(tl.uint8)) + rows * ROW.scale_bytes + offsets
    if IN_THREAD:  # A thread then stores the scales of its own 32 codes, and needs no others.
        pointers = tl.max_contiguous(pointers, (1, 32 // ROW.group_size))
    tl.store(pointers, scales.to(tl.uint8), valid & (offsets < ROW.scale_bytes))
    if GROUPS < 4:  # No program covers the rest of the padding, where a stale byte may be a NaN.
        last = offsets // GROUPS == (ROW.k - 1) // K
        tl.store(pointers + GROUPS, 0, valid & last & (offsets + GROUPS < ROW.scale_bytes))


@triton.jit
def _nearest(
    x: tl.tensor, MANTISSA_BITS: tl.constexpr, MIN_EXPONENT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Round x >= 0 to a small float format, with ties to even, and give its code and its value.

    Added to a power of two whose last bit is worth one step, x is rounded and counted in steps.
    """
    exponent = tl.maximum(x.to(tl.int32, bitcast=True) >> 23, 127 + MIN_EXPONENT)
    power = exponent + (23 - MANTISSA_BITS) << 23
    total = x + _as_float(power)
    steps = total.to(tl.int32, bitcast=True) - power
    return (exponent - (127 + MIN_EXPONENT) << MANTISSA_BITS) + steps, total - _as_float(power)


@triton.jit
def _as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)
