"""FP8 activations: their layout in memory, and the kernel that quantizes them.

A quantized row is uint8 [row_bytes]: K codes, padded with zeros to a multiple of 128, and then a
float32 scale for each `block_k` of them. A scale for a whole token, or a static one, is repeated,
so the GEMMs know only one kind. reference/rounding.py defines the values.

Four codes of a packed weight's word are one register of an FP8 MMA, but they are not four
neighbouring columns in order. A dot product allows any order of K, so each 16 activations are
stored in the weights' order: byte 4 c + 2 half + plane has the column that dequant/layout.py gives
to that half of that plane in lane c.
"""

import functools
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.kernels.gemm.dequant.layout import power_of_two_groups
from nibble.kernels.moe.permute import Routes
from nibble.kernels.runtime.launch import (
    cdiv,
    launch_kernel,
    next_power_of_2,
    nvidia_arch,
    pdl_options,
    pdl_wait,
)
from nibble.kernels.weight import QuantWeight

# Hopper's FP8 MMA accumulates in about 14 bits, so sums move to float32 at least this often.
MAX_BLOCK_K = 128
BLOCK_SIZES = 32, 64, 128  # The smallest is the K of one MMA.
FP8_MAX = tl.constexpr(448.0)
MIN_SCALE = tl.constexpr(2.0**-126)


@dataclass(frozen=True)
class InputLayout:
    """How a weight's inputs are quantized and stored. A Triton kernel is compiled for each."""

    k: int
    block_k: int  # the columns that share a stored scale, and a scale of the weight
    k_run: int  # as in the weight's layout
    scaling: str  # "static", or dynamic for each "block" or each "token"
    fnuz: bool  # whether the tensor cores read these bits as E4M3FNUZ, of half the value
    padded_k: int
    row_bytes: int

    @classmethod
    def of(cls, weight: QuantWeight, k_run: int) -> "InputLayout":
        block_k = min(power_of_two_groups(weight)[0] or MAX_BLOCK_K, MAX_BLOCK_K)
        is_block = min(weight.group_size or weight.k, weight.k) <= block_k
        scaling = "static" if weight.input_scale is not None else "block" if is_block else "token"
        padded_k = cdiv(weight.k, MAX_BLOCK_K) * MAX_BLOCK_K
        row_bytes = padded_k + cdiv(4 * padded_k // block_k, 128) * 128  # whole cache lines
        fnuz = uses_fnuz(weight.codes.device)
        return cls(weight.k, block_k, k_run, scaling, fnuz, padded_k, row_bytes)


@dataclass(frozen=True, eq=False)
class Quantizer:
    """Quantizes the inputs of one GEMM."""

    layout: InputLayout
    static_scales: Tensor | None  # float32 [E]
    per_route: bool  # whether the experts' static scales differ

    @classmethod
    def of(cls, weight: QuantWeight, k_run: int) -> "Quantizer":
        scales, per_route = weight.input_scale, False
        if scales is not None:
            scales = scales.float().reshape(-1).contiguous()
            per_route = not scales.is_meta and bool((scales != scales[0]).any())
        return cls(InputLayout.of(weight, k_run), scales, per_route)

    @property
    def fits_epilogue(self) -> bool:
        """Whether the GEMM before can quantize. None of its tiles sees all of a token's outputs."""
        return self.layout.scaling != "token"

    def empty(self, num_rows: int, device: torch.device) -> Tensor:
        return torch.empty(num_rows, self.layout.row_bytes, dtype=torch.uint8, device=device)

    def __call__(self, x: Tensor, routes: Routes | None = None) -> Tensor:
        """Quantize x [rows, K]. If `per_route`, the result has a row for each of the routes."""
        routes = routes if self.per_route else None
        out = self.empty(routes.topk_ids.numel() if routes else len(x), x.device)
        block = min(next_power_of_2(self.layout.padded_k), 2048)
        launch_kernel(
            quantize_fp8,
            (len(out),),
            *(x, out, self.static_scales),
            *((routes.topk_ids, routes.expert_map) if routes else (None, None)),
            *(x.stride(0), len(out) // max(len(x), 1), self.layout, block, nvidia_arch(x.device)),
            num_warps=max(block // 512, 1),
            **pdl_options(x.device),
        )
        return out


def unsupported(weight: QuantWeight) -> list[tuple[str, str]]:
    """Why a W8A8 weight cannot run on FP8 tensor cores: each cause, with a clause for the log."""
    if not weight.n * weight.k:
        return [("shape", "this rank's share of the weights is empty")]
    if 0 < weight.group_size < weight.k and weight.group_size not in BLOCK_SIZES:
        return [("shape", f"{weight.group_size} columns share a scale, not 32, 64, 128 or all")]
    return []


@functools.cache
def uses_fnuz(device: torch.device) -> bool:
    """Whether the device's FP8 type is E4M3FNUZ, as on an MI300X."""
    if device.type != "cuda" or not torch.version.hip:
        return False
    return str(torch.cuda.get_device_properties(device).gcnArchName).startswith("gfx942")


@triton.jit
def quantize_fp8(
    X: tl.tensor,
    OUT: tl.tensor,
    STATIC_SCALES: tl.tensor,
    TOPK_IDS: tl.tensor,
    EXPERT_MAP: tl.tensor,
    x_stride: tl.int32,
    REPEATS: tl.constexpr,
    LAYOUT: tl.constexpr,
    BLOCK: tl.constexpr,
    ARCH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Program r quantizes X[r // REPEATS] into OUT[r], by the scale of route r's expert if any."""
    row = tl.program_id(0).to(tl.int64)
    X += row // REPEATS * x_stride
    columns = tl.arange(0, BLOCK)[None, :]
    pdl_wait(PDL)
    scale = None
    if LAYOUT.scaling == "static":
        if TOPK_IDS is not None:
            expert = tl.load(TOPK_IDS + row)
            if EXPERT_MAP is not None:
                expert = tl.load(EXPERT_MAP + expert, expert >= 0, -1)
            if expert < 0:  # No GEMM reads the row of padding, or of a route to another rank.
                return
            STATIC_SCALES += expert
        scale = tl.load(STATIC_SCALES)
    elif LAYOUT.scaling == "token":
        largest = tl.zeros((1, BLOCK), tl.int32)
        for start in range(0, LAYOUT.k, BLOCK):
            x = tl.load(X + start + columns, start + columns < LAYOUT.k, 0.0)
            largest = tl.maximum(largest, _magnitude_bits(x))
        scale = _dynamic_scale(tl.max(largest))
    rows = tl.full((1,), row, tl.int64)
    for start in range(0, LAYOUT.padded_k, BLOCK):
        x = tl.load(X + start + columns, start + columns < LAYOUT.k, 0.0)
        store_quantized(OUT, rows, rows >= 0, start, x, scale, LAYOUT, ARCH)


@triton.jit
def store_quantized(
    OUT: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
    start: tl.tensor,
    x: tl.tensor,
    scale: tl.tensor,
    LAYOUT: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Quantize x [rows, columns], whole blocks from column `start`, into the valid rows of OUT.

    x is zero past K. `scale` is a scalar, or None where each block has its own.
    """
    ROWS: tl.constexpr = x.shape[0]
    WIDTH: tl.constexpr = x.shape[1]
    BLOCKS: tl.constexpr = WIDTH // LAYOUT.block_k
    blocks = tl.reshape(x.to(tl.float32), (ROWS, BLOCKS, LAYOUT.block_k))
    if LAYOUT.scaling == "block":
        scales = _dynamic_scale(tl.max(_magnitude_bits(blocks), 2))
    else:
        scales = tl.full((ROWS, BLOCKS), scale, tl.float32)
    codes = _to_e4m3(_divide(blocks, scales[:, :, None]), LAYOUT.fnuz, ARCH)
    if LAYOUT.k_run == 2:  # [plane, c, half] to [c, half, plane]
        codes = tl.permute(tl.reshape(codes, (ROWS, WIDTH // 16, 2, 4, 2)), (0, 1, 3, 4, 2))
    else:  # from [c, plane, half]
        codes = tl.permute(tl.reshape(codes, (ROWS, WIDTH // 16, 4, 2, 2)), (0, 1, 2, 4, 3))
    pointers = OUT + rows.to(tl.int64)[:, None] * LAYOUT.row_bytes
    k = start + tl.arange(0, WIDTH)[None, :]
    tl.store(pointers + k, tl.reshape(codes, (ROWS, WIDTH)), valid[:, None] & (k < LAYOUT.padded_k))
    block = start // LAYOUT.block_k + tl.arange(0, BLOCKS)[None, :]
    pointers = (pointers + LAYOUT.padded_k).to(tl.pointer_type(tl.float32))
    tl.store(pointers + block, scales, valid[:, None] & (block < LAYOUT.padded_k // LAYOUT.block_k))


@triton.jit
def _magnitude_bits(x: tl.tensor) -> tl.tensor:
    """The bits of abs(x) in float32. They order as the values do, and a NaN is the largest."""
    return x.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _dynamic_scale(largest_bits: tl.tensor) -> tl.tensor:
    scale = tl.div_rn(largest_bits.to(tl.float32, bitcast=True), FP8_MAX)
    return tl.maximum(scale, MIN_SCALE, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _divide(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """x / scale, by a reciprocal and one correction. Quotients of 16-bit floats are often ties."""
    reciprocal = tl.div_rn(1.0, scale)
    quotient = x * reciprocal
    return tl.fma(tl.fma(-quotient, scale, x), reciprocal, quotient)


@triton.jit
def _to_e4m3(x: tl.tensor, FNUZ: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """Round float32 to the bits of an E4M3: to nearest even, and saturating."""
    if ARCH >= 89:
        codes = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        y = tl.minimum(tl.maximum(x, -FP8_MAX), FP8_MAX)
        # Adding and subtracting `rounder` keeps three mantissa bits, and fewer for subnormals. A
        # zero comes out positive, as FNUZ needs: its NaN has the bits of -0.
        power = (y.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        rounder = tl.maximum(power, 2.0**-6) * (1.5 * 2.0**20)
        bits = ((y + rounder - rounder) * 2.0**-8).to(tl.float16).to(tl.uint16, bitcast=True)
        bits = (bits >> 8 & 0x80) | (bits >> 7 & 0x7F)
        codes = tl.where(x == x, bits, 0x80 if FNUZ else 0x7F).to(tl.uint8)
    return codes
