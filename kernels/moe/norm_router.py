"""The residual add and RMS norm before an MoE block, in one launch with its router's logits.

For a few tokens, a launch costs more than the work in it. Each program here repeats the norm for
its own few experts, and the top-k follows in a second launch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.kernels.moe.router import select_experts
from nibble.kernels.runtime.launch import (
    cdiv,
    launch_kernel,
    next_power_of_2,
    num_sms,
    pdl_options,
    pdl_wait,
    warps_for_row,
)
from nibble.kernels.specs import PendingNorm, Router

MAX_TOKENS = 4
MAX_BLOCK_BYTES = 128 << 10  # of the router's weight, which a program holds in registers


def suits(num_tokens: int, router: Router) -> bool:
    """Whether `norm_and_route` is the faster way for such a batch."""
    rows, block = _block_shape(router.weight)
    return 0 < num_tokens <= MAX_TOKENS and rows * block * router.weight.itemsize <= MAX_BLOCK_BYTES


def norm_and_route(
    norm: PendingNorm, router: Router, num_real_tokens: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Evaluate the norm and route its result. Return that result, topk_ids and topk_weights."""
    (num_tokens, hidden), weight = norm.x.shape, router.weight.contiguous()
    rows, block = _block_shape(weight)
    x, residual, new_residual = norm.x.contiguous(), *norm.replace_residual()
    normed = torch.empty_like(x)
    logits = x.new_empty((num_tokens, 1, len(weight)), dtype=torch.float32)
    launch_kernel(
        norm_router_logits,
        (cdiv(len(weight), rows), num_tokens),
        *(x, residual, norm.weight, weight, new_residual, normed, logits),
        *(float(norm.eps), float(norm.scale)),
        NUM_LOGITS=len(weight),
        HIDDEN=hidden,
        ROWS=rows,
        BLOCK=block,
        num_warps=warps_for_row(block),
        **pdl_options(x.device),
    )
    return normed, *select_experts(logits, router, num_real_tokens, max_splits=1)


def _block_shape(weight: Tensor) -> tuple[int, int]:
    """A program's rows and padded columns. There is at most one program for each SM and token."""
    rows = next_power_of_2(cdiv(len(weight), num_sms(weight.device)))
    return rows, next_power_of_2(weight.shape[1])


@triton.jit
def norm_router_logits(
    x: tl.tensor,
    residual: tl.tensor,
    norm_weight: tl.tensor,
    weight: tl.tensor,
    new_residual: tl.tensor,
    normed: tl.tensor,
    logits: tl.tensor,
    eps: float,
    scale: float,
    NUM_LOGITS: tl.constexpr,
    HIDDEN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """new_residual = residual + x * scale; normed = its RMS norm; logits = normed @ weight.T.

    x, residual, new_residual, normed  [T, HIDDEN], contiguous
    weight                             [NUM_LOGITS, HIDDEN]
    logits                             float32 [T, NUM_LOGITS]; program (i, t) has ROWS of them
    """
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    inside, token = columns < HIDDEN, tl.program_id(1)
    weights = tl.load(weight + rows * HIDDEN + columns, (rows < NUM_LOGITS) & inside, 0.0)
    gain = tl.load(norm_weight + columns, inside, 0.0)
    pdl_wait(PDL)
    offsets = token * HIDDEN + columns
    added = tl.load(x + offsets, inside, 0.0).to(tl.float32) * scale
    total = (tl.load(residual + offsets, inside, 0.0).to(tl.float32) + added).to(x.dtype.element_ty)
    values = total.to(tl.float32)
    factor = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) * (1.0 / HIDDEN) + eps)
    result = (values * factor * gain.to(tl.float32)).to(x.dtype.element_ty)
    sums = tl.sum(result.to(tl.float32) * weights.to(tl.float32), 1, keep_dims=True)
    tl.store(logits + token * NUM_LOGITS + rows, sums, rows < NUM_LOGITS)
    if tl.program_id(0) == 0:
        tl.store(new_residual + offsets, total, inside)
        tl.store(normed + offsets, result, inside)
