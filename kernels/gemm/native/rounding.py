"""Rounds activations to FP4, bit for bit as reference/rounding.py does."""

import triton
import triton.language as tl
from torch import Tensor

from nibble.kernels.gemm.native.layout import Rounded, Row
from nibble.kernels.runtime.launch import launch_kernel, pdl_options, pdl_wait

BLOCK_M, BLOCK_K = 8, 256


def round_rows(
    x: Tensor, row: Row, input_scale: Tensor, ids: Tensor | None = None, index: Tensor | None = None
) -> Rounded:
    """A row for each token, by input_scale[0]; or with `ids` for each route, by its expert's."""
    top_k = 1 if ids is None else ids.shape[1]
    out = Rounded.empty(len(x) * top_k, row, x.device)
    count = len(out.codes)
    launch_kernel(
        _round_rows,
        (triton.cdiv(count, BLOCK_M), triton.cdiv(row.k, BLOCK_K)),
        *(x, *out, input_scale, ids, index, count, x.stride(0)),
        *(row, top_k, BLOCK_M, BLOCK_K),
        **pdl_options(x.device),
    )
    return out


@triton.jit(do_not_specialize=["count"])
def _round_rows(
    X: tl.tensor,
    CODES: tl.tensor,
    SCALES: tl.tensor,
    INPUT_SCALE: tl.tensor,
    IDS: tl.tensor,
    INDEX: tl.tensor,
    count: tl.int32,
    x_stride: tl.int32,
    ROW: tl.constexpr,
    TOP_K: tl.constexpr,
    BM: tl.constexpr,
    BK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Row r of CODES and SCALES is X[r // TOP_K], rounded by the scale of expert INDEX[IDS[r]]."""
    pdl_wait(PDL)
    rows, start = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BK
    live = rows < count
    experts = tl.zeros_like(rows) if IDS is None else tl.load(IDS + rows, live, 0)
    if INDEX is not None:
        experts = tl.maximum(tl.load(INDEX + experts), 0)
    k = start + tl.arange(0, BK)[None, :]
    tokens = (rows // TOP_K).to(tl.int64)[:, None]
    x = tl.load(X + tokens * x_stride + k, live[:, None] & (k < ROW.k), 0.0)
    store_rounded(x, tl.load(INPUT_SCALE + experts)[:, None], CODES, SCALES, rows, live, start, ROW)


@triton.jit
def store_rounded(
    x: tl.tensor,
    input_scale: tl.tensor,
    CODES: tl.tensor,
    SCALES: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    ROW: tl.constexpr,
) -> None:
    """Write x [rows, columns from `start`], which is zero past ROW.k, and the padding after it."""
    M: tl.constexpr = x.shape[0]
    K: tl.constexpr = x.shape[1]
    GROUPS: tl.constexpr = K // ROW.group_size
    bits = tl.reshape(x.to(tl.float32), (M, GROUPS, ROW.group_size)).to(tl.int32, bitcast=True)
    largest = tl.max(bits & 0x7FFFFFFF, 2)  # as an integer, a NaN is the largest
    magnitudes = _as_float(bits & 0x7FFFFFFF)
    if ROW.group_size == 16:
        wanted = tl.div_rn(_as_float(largest), 6 * input_scale)
        scales, values = _nearest(tl.minimum(wanted, 448.0), 3, -6)
        magnitudes = tl.div_rn(
            magnitudes, tl.where(scales > 0, values * input_scale, 1.0)[:, :, None]
        )
        scales = tl.where(largest > 0x7F800000, 0x7F, scales)
    else:  # two below the largest value's exponent, which goes up from a mantissa of 1.75
        scales = tl.maximum(((largest >> 21) + 1 >> 2) - 2, 1)
        magnitudes *= _as_float(254 - scales << 23)[:, :, None]
        scales = tl.where(largest > 0x7F800000, 0xFF, scales)
    codes, _ = _nearest(tl.minimum(magnitudes, 6.0), 1, 0)
    low, high = tl.split(tl.reshape(codes | bits >> 28 & 8, (M, K // 2, 2)))

    rows, live = rows.to(tl.int64)[:, None], live[:, None]
    at = start // 2 + tl.arange(0, K // 2)[None, :]
    pairs = (low | high << 4).to(tl.uint8)
    tl.store(CODES + rows * ROW.code_bytes + at, pairs, live & (at < ROW.code_bytes))
    at = start // ROW.group_size + tl.arange(0, GROUPS)[None, :]
    pointers = SCALES.to(tl.pointer_type(tl.uint8)) + rows * ROW.scale_bytes + at
    tl.store(pointers, scales.to(tl.uint8), live & (at < ROW.scale_bytes))
    if GROUPS < 4:  # no program comes for the last of the padding, where a stale byte may be a NaN
        last = at // GROUPS == (ROW.k - 1) // K
        tl.store(pointers + GROUPS, 0, live & last & (at + GROUPS < ROW.scale_bytes))


@triton.jit
def _nearest(
    x: tl.tensor, MANTISSA_BITS: tl.constexpr, LEAST_EXPONENT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The code and the value of the small float nearest to x >= 0, with ties to even.

    Added to a power of two whose last bit is worth one step, x is rounded and counted in steps.
    """
    exponent = tl.maximum(x.to(tl.int32, bitcast=True) >> 23, 127 + LEAST_EXPONENT)
    power = exponent + (23 - MANTISSA_BITS) << 23
    total = x + _as_float(power)
    steps = total.to(tl.int32, bitcast=True) - power
    return (exponent - (127 + LEAST_EXPONENT) << MANTISSA_BITS) + steps, total - _as_float(power)


@triton.jit
def _as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)
