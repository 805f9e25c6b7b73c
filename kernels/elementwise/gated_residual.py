"""A gated residual's launches before and after its linear layer. See `GatedResidual`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.kernels.runtime.launch import (
    cdiv,
    launch_kernel,
    next_power_of_2,
    pdl_options,
    pdl_wait,
    warps_for_row,
)
from nibble.kernels.stream_specs import GatedResidual

MAX_SMALL_TOKENS = 64  # Up to here, narrow tiles spread the weight's loads over all SMs.


@triton.jit(do_not_specialize=["logits", "logit_stride"])
def inject_and_norm_kernel(
    streams: tl.tensor,
    output: tl.tensor,
    logits: tl.tensor,
    logit_stride: int,
    norm: tl.tensor,
    updated: tl.tensor,
    normed: tl.tensor,
    eps: float,
    N: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Program (t, j) adds token t's `output`, if there is one, to its stream j, and norms that."""
    token, stream, channels = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    offsets, inside = (token * N + stream) * HIDDEN + channels, channels < HIDDEN
    gamma = tl.load(norm + stream * HIDDEN + channels, inside, 0.0).to(tl.float32)
    pdl_wait(PDL)
    values = tl.load(streams + offsets, inside, 0.0).to(tl.float32)
    if output is not None:
        gain = 2 * tl.sigmoid(tl.load(logits + token * logit_stride + stream).to(tl.float32) / N)
        values += gain * tl.load(output + token * HIDDEN + channels, inside, 0.0).to(tl.float32)
        rounded = values.to(streams.dtype.element_ty)
        tl.store(updated + offsets, rounded, inside)
        values = rounded.to(tl.float32)
    inv_rms = tl.rsqrt(tl.sum(values * values) * (1.0 / HIDDEN) + eps)
    tl.store(normed + offsets, values * inv_rms * gamma, inside)


@triton.jit(do_not_specialize=["num_tokens"])
def gate_streams_kernel(
    normed: tl.tensor,
    low_rank: tl.tensor,
    low_rank_stride: int,
    up: tl.tensor,
    x: tl.tensor,
    num_tokens: int,
    N: tl.constexpr,
    HIDDEN: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A GEMM for the gates of BLOCK_C channels of all streams, whose epilogue takes their mean."""
    tokens = tl.program_id(1).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    first, columns = tl.program_id(0) * BLOCK_C, tl.arange(0, N * BLOCK_C)[None, :]
    inside, real = first + columns % BLOCK_C < HIDDEN, tokens < num_tokens
    outputs = columns // BLOCK_C * HIDDEN + first + columns % BLOCK_C
    gates = tl.zeros([BLOCK_T, N * BLOCK_C], tl.float32)
    pdl_wait(PDL)
    values = tl.load(normed + tokens * (N * HIDDEN) + outputs, real & inside, 0.0)
    for start in range(0, RANK, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        a = tl.load(
            low_rank + tokens * low_rank_stride + k[None, :], real & (k < RANK)[None, :], 0.0
        )
        b = tl.load(up + outputs * RANK + k[:, None], inside & (k < RANK)[:, None], 0.0)
        a = a.to(tl.float32) * (1.0 / N)
        gates = tl.dot((a * tl.sigmoid(a)).to(b.dtype), b, gates, input_precision="ieee")
    gated = (tl.sigmoid(gates) * values.to(tl.float32)).reshape(BLOCK_T, N, BLOCK_C)
    channels = first + tl.arange(0, BLOCK_C)[None, :]
    tl.store(
        x + tokens * HIDDEN + channels, tl.sum(gated, 1) * (1.0 / N), real & (channels < HIDDEN)
    )


def inject_and_norm(
    streams: Tensor, output: Tensor | None, logits: Tensor | None, spec: GatedResidual
) -> tuple[Tensor, Tensor]:
    """Return the updated streams after their norms, and before. `logits` [T, N] may be a view."""
    (num_tokens, count, hidden), normed = streams.shape, torch.empty_like(streams)
    updated, block = (
        streams if output is None else torch.empty_like(streams),
        next_power_of_2(hidden),
    )
    launch_kernel(
        inject_and_norm_kernel,
        (num_tokens, count),
        *(streams, None if output is None else output.contiguous()),
        *(logits, 0 if logits is None else logits.stride(0)),
        *(spec.norm, updated, normed, float(spec.norm_eps)),
        N=count,
        HIDDEN=hidden,
        BLOCK=block,
        num_warps=warps_for_row(block),
        **pdl_options(streams.device),
    )
    return normed, updated


def gate_streams(normed: Tensor, low_rank: Tensor, spec: GatedResidual) -> Tensor:
    """Return the block's input [T, hidden]. `low_rank` [T, rank] may be a view."""
    num_tokens, count, hidden = normed.shape
    x, is_small = normed.new_empty(num_tokens, hidden), num_tokens <= MAX_SMALL_TOKENS
    block_t, block_c = (16, 16) if is_small else (64, max(128 // count, 16))
    launch_kernel(
        gate_streams_kernel,
        (cdiv(hidden, block_c), cdiv(num_tokens, block_t)),
        *(normed, low_rank, low_rank.stride(0), spec.up, x, num_tokens),
        N=count,
        HIDDEN=hidden,
        RANK=spec.up.shape[1],
        BLOCK_T=block_t,
        BLOCK_C=block_c,
        BLOCK_K=128 // normed.itemsize,
        num_stages=5 if is_small else 3,
        **pdl_options(normed.device),
    )
    return x
