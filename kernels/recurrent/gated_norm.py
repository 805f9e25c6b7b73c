"""RMS norm by groups of channels, with a SiLU or sigmoid gate before or after it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.kernels.recurrent.sequences import with_token_stride
from nibble.kernels.runtime.launch import launch_kernel, pdl_options, pdl_wait
from nibble.kernels.specs import GatedNorm

TILE = 1024  # channels for each program, unless a group has more


@triton.jit
def _gated_norm(
    x: tl.tensor,
    x_stride: int,
    z: tl.tensor,
    z_stride: int,
    weight: tl.tensor,
    squares: tl.tensor,
    out: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    START: tl.constexpr,
    SIZE: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    GATE_FIRST: tl.constexpr,
    SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Normalize GROUPS groups of SIZE channels for one token.

    x, z     [T, WIDTH]       the channels from START on; rows may be strided
    squares  [T, NUM_GROUPS]  float32, each group's sum of squares; if None, it is computed here
    out      [T, WIDTH]       rounded once; if None, this rank's `squares` are written instead
    """
    token = tl.program_id(0).to(tl.int64)
    groups = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)[:, None]
    if out is not None:
        groups += START // SIZE
    within = tl.arange(0, BLOCK)[None, :]
    columns = groups * SIZE + within - START
    mask = (within < SIZE) & (columns >= 0) & (columns < WIDTH)
    gamma = tl.load(weight + columns, mask, 0.0)
    pdl_wait(PDL)
    values = tl.load(x + token * x_stride + columns, mask, 0.0).to(tl.float32)
    gate = tl.load(z + token * z_stride + columns, mask, 0.0).to(tl.float32)
    gated = values * (tl.sigmoid(gate) if SIGMOID else gate * tl.sigmoid(gate))
    sum_squares = tl.sum(gated * gated if GATE_FIRST else values * values, 1, keep_dims=True)
    if out is None:
        tl.store(squares + token * NUM_GROUPS + groups, sum_squares, groups < NUM_GROUPS)
    else:
        if squares is not None:
            sum_squares = tl.load(squares + token * NUM_GROUPS + groups, groups < NUM_GROUPS, 1.0)
        inv_rms = tl.rsqrt(sum_squares * (1.0 / SIZE) + eps)
        tl.store(out + token * WIDTH + columns, gated * inv_rms * gamma.to(tl.float32), mask)


def gated_norm(x: Tensor, z: Tensor, spec: GatedNorm, squares: Tensor | None = None) -> Tensor:
    """Normalize x and gate it by z. If groups span ranks, `squares` has their total sums."""
    out = torch.empty(z.shape, dtype=z.dtype, device=z.device)
    if out.numel():
        num_groups = triton.cdiv(spec.start % spec.group_size + x.shape[1], spec.group_size)
        _launch(x, z, spec, None if squares is None else squares.contiguous(), out, num_groups)
    return out


def gated_squares(x: Tensor, z: Tensor, spec: GatedNorm) -> Tensor:
    """Compute this rank's part of each group's sum of squares, float32 [T, num_groups]."""
    squares = torch.empty(len(x), spec.num_groups, dtype=torch.float32, device=x.device)
    if not x.numel():
        return squares.zero_()
    _launch(x, z, spec, squares, None, spec.num_groups)
    return squares


def _launch(
    x: Tensor, z: Tensor, spec: GatedNorm, squares: Tensor | None, out: Tensor | None, count: int
) -> None:
    block = triton.next_power_of_2(spec.group_size)
    groups = max(TILE // block, 1)
    launch_kernel(
        _gated_norm,
        (len(x), triton.cdiv(count, groups)),
        *with_token_stride(x),
        *with_token_stride(z),
        spec.weight,
        squares,
        out,
        float(spec.eps),
        WIDTH=x.shape[1],
        START=spec.start,
        SIZE=spec.group_size,
        NUM_GROUPS=spec.num_groups,
        GATE_FIRST=spec.gate_first,
        SIGMOID=spec.sigmoid,
        GROUPS=groups,
        BLOCK=block,
        num_warps=min(groups * block // 512, 16),
        **pdl_options(x.device),
    )
