"""RMS norm, optionally fused with the residual add before it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.kernels.runtime.launch import (
    launch_kernel,
    next_power_of_2,
    pdl_options,
    pdl_wait,
    warps_for_row,
)


@triton.jit
def _rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    x_stride: int,
    residual_stride: int,
    eps: float,
    scale: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """out = norm(x), or residual += x * scale and out = norm(residual); one program for each token.

    x, residual  [T, WIDTH]  rows may be strided; residual may be None
    out          [T, WIDTH]  contiguous; rounded once, from float32
    """
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    mask = columns < WIDTH
    gamma = tl.load(weight + columns, mask)
    pdl_wait(PDL)
    values = tl.load(x + row * x_stride + columns, mask, 0.0).to(tl.float32)
    if residual is not None:
        pointers = residual + row * residual_stride + columns
        total = tl.load(pointers, mask, 0.0).to(tl.float32) + values * scale
        total = total.to(residual.dtype.element_ty)
        tl.store(pointers, total, mask)
        values = total.to(tl.float32)
    inv_rms = tl.rsqrt(tl.sum(values * values) * (1.0 / WIDTH) + eps)
    tl.store(out + row * WIDTH + columns, values * inv_rms * gamma.to(tl.float32), mask)


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None, scale: float = 1.0
) -> Tensor:
    """Normalize x [T, width], or add x * scale to `residual` in place and normalize that."""
    num_tokens, width = x.shape
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    if x.stride(1) != 1:
        x = x.contiguous()
    if residual is not None and residual.stride(1) != 1:
        raise ValueError("the residual is updated in place, so each row must be contiguous")
    if out.numel():
        block = next_power_of_2(width)
        launch_kernel(
            _rms_norm,
            (num_tokens,),
            x,
            weight,
            residual,
            out,
            x.stride(0),
            0 if residual is None else residual.stride(0),
            float(eps),
            float(scale),
            WIDTH=width,
            BLOCK=block,
            num_warps=warps_for_row(block),
            **pdl_options(x.device),
        )
    return out
