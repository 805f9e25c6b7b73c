"""The portable W8A8 grouped GEMM, in Triton. A dense layer is one group.

As in dequant/grouped_gemm.py, the weights are the MMA's A operand and the tokens its N dimension.
Each block of K is multiplied into a fresh accumulator, and then scaled and added in float32. That
also waits for Hopper's asynchronous WGMMA, before the next weights overwrite its registers.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.kernels.gemm.dequant.layout import PackedWeight
from nibble.kernels.gemm.epilogue import activate
from nibble.kernels.gemm.fp8.activations import InputLayout, Quantizer, store_quantized
from nibble.kernels.gemm.packing import STRIP
from nibble.kernels.moe.permute import Routes, find_m_tile, max_m_tiles
from nibble.kernels.runtime.launch import cdiv, launch_kernel, nvidia_arch, pdl_options, pdl_wait
from nibble.kernels.specs import Activation

NAME = "fp8"


@dataclass(frozen=True)
class Tile:
    block_m: int  # tokens
    block_n: int  # rows of the weight
    num_warps: int
    num_stages: int
    group_m: int = 8  # tiles of M that run side by side and share weights in L2


def choose_tile(routes_per_expert: float, wide: bool, device: torch.device) -> Tile:
    """The tile for a batch. A `wide` one has the 256 rows of gate and up for 128 outputs."""
    block_m = 32 if routes_per_expert <= 32 else 64
    arch = nvidia_arch(device)
    # Ada and the RTX cards have 99 KiB of shared memory, and an MI300X has 64.
    num_stages = 4 if arch == 90 else 3 if arch else 2
    return Tile(block_m, 256, 8, num_stages) if wide else Tile(block_m, 128, 4, num_stages)


def launch(
    x: Tensor,
    x_layout: InputLayout,
    weight: PackedWeight,
    tile: Tile,
    dtype: torch.dtype,
    activation: Activation | None = None,
    routes: Routes | None = None,
    quantizer: Quantizer | None = None,
) -> Tensor:
    """Multiply quantized rows, into a row of `dtype` for each token or each of the sorted routes.

    x has a row for each token or for each route. With `quantizer`, the result is quantized too.
    """
    layout, num_experts = weight.layout, len(weight.codes)
    num_tokens, top_k = (len(x), 1) if routes is None else routes.topk_ids.shape
    num_routes = num_tokens * top_k
    if quantizer:
        out = quantizer.empty(num_routes, x.device)
    else:
        out = x.new_empty(num_routes, layout.n, dtype=dtype)
    programs = max_m_tiles(num_tokens, top_k, num_experts, tile.block_m)
    programs *= cdiv(layout.num_strips * STRIP, tile.block_n)
    launch_kernel(
        fp8_grouped_gemm,
        (programs,),
        *(x, weight.pointers, out, quantizer.static_scales if quantizer else None),
        *((routes.sorted_routes, routes.expert_counts) if routes else (None, None)),
        *(num_tokens, cdiv(layout.k, x_layout.block_k)),
        *(layout, x_layout, quantizer.layout if quantizer else None, activation),
        *(num_experts, num_routes // max(len(x), 1), tile, _TRITON_TYPES[dtype]),
        ARCH=nvidia_arch(x.device),
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        **pdl_options(x.device),
    )
    return out


_TRITON_TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


@triton.jit(do_not_specialize=["num_tokens", "num_blocks"])
def fp8_grouped_gemm(
    X: tl.tensor,
    W: tl.tuple,
    OUT: tl.tensor,
    OUT_SCALES: tl.tensor,
    SORTED_ROUTES: tl.tensor,
    EXPERT_COUNTS: tl.tensor,
    num_tokens: tl.int32,
    num_blocks: tl.int32,
    LAYOUT: tl.constexpr,
    X_LAYOUT: tl.constexpr,
    OUT_LAYOUT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    ROUTES_PER_ROW: tl.constexpr,
    TILE: tl.constexpr,
    DTYPE: tl.constexpr,
    ARCH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """For each route r of each expert e: OUT[r] = activation(X[r // ROUTES_PER_ROW] @ W[e].T).

    X              quantized rows, in X_LAYOUT
    W              `PackedWeight.pointers`
    OUT            DTYPE [routes, N] or, with OUT_LAYOUT, that quantized; a tile then has 128
                   outputs. The rows of routes to other ranks' experts are left as they are
    OUT_SCALES     float32 [E], the static scales of a quantized output, or None
    SORTED_ROUTES  as for `grouped_gemm`, with EXPERT_COUNTS. None for a dense layer
    num_blocks     of K. Given a constant, the compiler would unroll a short loop, and spill
    """
    GRID_N: tl.constexpr = (LAYOUT.num_strips * 16 + TILE.block_n - 1) // TILE.block_n
    group = tl.program_id(0) // (TILE.group_m * GRID_N)
    group_size = tl.minimum(tl.num_programs(0) // GRID_N - group * TILE.group_m, TILE.group_m)
    within = tl.program_id(0) % (TILE.group_m * GRID_N)
    pid_m, pid_n = group * TILE.group_m + within % group_size, within // group_size
    pdl_wait(PDL)
    if SORTED_ROUTES is None:
        expert, first, count = 0, pid_m * TILE.block_m, num_tokens
    else:
        expert, first, count = find_m_tile(EXPERT_COUNTS, pid_m, NUM_EXPERTS, TILE.block_m)
    if first >= count:
        return
    offsets = first + tl.arange(0, TILE.block_m)
    valid = offsets < count
    routes = tl.minimum(offsets, count - 1)
    if SORTED_ROUTES is not None:
        routes = tl.load(SORTED_ROUTES + expert * num_tokens + routes)
    x = X + (routes // ROUTES_PER_ROW).to(tl.int64) * X_LAYOUT.row_bytes
    strips = pid_n * (TILE.block_n // 16) + tl.arange(0, TILE.block_n // 16)
    strips = tl.minimum(strips, LAYOUT.num_strips - 1).to(tl.int64) + expert * LAYOUT.num_strips
    y = _mainloop(x, W, strips, LAYOUT, X_LAYOUT, num_blocks, TILE.num_stages)

    ALPHA, BIAS = W[4], W[5]
    ROWS: tl.constexpr = LAYOUT.num_strips * 16
    rows = tl.minimum(pid_n * TILE.block_n + tl.arange(0, TILE.block_n), ROWS - 1)
    alpha = tl.load(ALPHA + expert * LAYOUT.alpha_period + rows % LAYOUT.alpha_period)
    y *= alpha[:, None] * (4.0 if X_LAYOUT.fnuz else 1.0)
    if LAYOUT.has_bias:
        y += tl.load(BIAS + expert * ROWS + rows)[:, None]
    out = tl.trans(activate(y, LAYOUT, ACTIVATION, ARCH).to(DTYPE))
    start = pid_n * out.shape[1]
    n = start + tl.arange(0, out.shape[1])[None, :]
    if OUT_LAYOUT is None:
        pointers = OUT + routes.to(tl.int64)[:, None] * LAYOUT.n + n
        tl.store(pointers, out, valid[:, None] & (n < LAYOUT.n))
    else:
        scale = None if OUT_SCALES is None else tl.load(OUT_SCALES + expert)
        out = tl.where(n < LAYOUT.n, out, 0.0)
        store_quantized(OUT, routes, valid, start, out, scale, OUT_LAYOUT, ARCH)


@triton.jit
def _mainloop(
    x: tl.tensor,
    W: tl.tuple,
    strips: tl.tensor,
    LAYOUT: tl.constexpr,
    X_LAYOUT: tl.constexpr,
    num_blocks: tl.tensor,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """Multiply strips of the weight by the quantized rows at `x`, into float32 [rows, tokens]."""
    CODES, SCALES = W[0], W[1]
    BK: tl.constexpr = X_LAYOUT.block_k
    STRIPS: tl.constexpr = strips.shape[0]
    STRIP_WORDS: tl.constexpr = (LAYOUT.k + 31) // 32 * 128
    FP8: tl.constexpr = tl.float8e4b8 if X_LAYOUT.fnuz else tl.float8e4nv
    x_scales = (x + X_LAYOUT.padded_k).to(tl.pointer_type(tl.float32))
    # The offsets of each row's first scale: [strip, row half, g], from [strip, group, g, row half].
    in_strip = tl.arange(0, 16) % 8 * 2 + tl.arange(0, 16) // 8
    w_scales = tl.reshape(strips[:, None] * (16 * LAYOUT.num_groups) + in_strip, (16 * STRIPS,))
    acc = tl.zeros((16 * STRIPS, x.shape[0]), tl.float32)
    # Naming the stages here pipelines the loads of the scales too.
    for block in tl.range(num_blocks, num_stages=STAGES):
        offsets = block * (4 * BK) + tl.arange(0, 4 * BK)[None, :]
        pointers = CODES + strips[:, None] * STRIP_WORDS + offsets
        if STRIP_WORDS % (4 * BK) == 0:
            words = tl.load(pointers)
        else:
            words = tl.load(pointers, offsets < STRIP_WORDS, 0)
        weights = _to_operand(words).to(FP8, bitcast=True)
        inputs = tl.load(x[None, :] + block * BK + tl.arange(0, BK)[:, None])
        product = tl.dot(weights, inputs.to(FP8, bitcast=True))
        if LAYOUT.num_groups > 1:
            group = block * BK // LAYOUT.group_size
            product *= tl.load(SCALES + w_scales + 16 * group).to(tl.float32)[:, None]
        acc += product * tl.load(x_scales + block)[None, :]
    if LAYOUT.num_groups == 1:
        acc *= tl.load(SCALES + w_scales).to(tl.float32)[:, None]
    return acc


@triton.jit
def _to_operand(words: tl.tensor) -> tl.tensor:
    """Relabel packed words [STRIPS, 4 BK] as bytes [16 STRIPS, BK], in the activations' order."""
    STRIPS: tl.constexpr = words.shape[0]
    BK: tl.constexpr = words.shape[1] // 4
    even = tl.join(words.to(tl.int8), (words >> 16).to(tl.int8))
    odd = tl.join((words >> 8).to(tl.int8), (words >> 24).to(tl.int8))
    # [strip, unit, g, c, row half, byte]
    codes = tl.reshape(tl.join(even, odd), (STRIPS, BK // 16, 8, 4, 2, 4))
    return tl.reshape(tl.permute(codes, (0, 4, 2, 1, 3, 5)), (16 * STRIPS, BK))
