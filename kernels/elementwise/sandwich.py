"""Sandwich norms, as in Gemma: a block's output is normed too, before it joins the residual stream.

A layer of Gemma 4 has seven such norms around its MLP and its experts. Here they take two launches.
"""

from collections.abc import Sequence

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
def _normalize(values: tl.tensor, eps: float, WIDTH: tl.constexpr) -> tl.tensor:
    values = values.to(tl.float32)
    return values * tl.rsqrt(tl.sum(values * values) * (1.0 / WIDTH) + eps)


@triton.jit(do_not_specialize=["num_tokens"])
def _sandwich_inputs(
    x: tl.tensor,
    x_weight: tl.tensor,
    stream: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    num_tokens: int,
    eps: float,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """x and stream are [T, WIDTH], weights [COUNT, WIDTH], and out [COUNT, T, WIDTH]."""
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    mask, offsets = columns < WIDTH, row * WIDTH + columns
    x_gain = tl.load(x_weight + columns, mask, 0.0)
    gains: tl.tuple = ()
    for i in tl.static_range(COUNT):
        gains += (tl.load(weights + i * WIDTH + columns, mask, 0.0),)
    pdl_wait(PDL)
    values, total = tl.load(x + offsets, mask, 0.0), tl.load(stream + offsets, mask, 0.0)
    total = (total + _normalize(values, eps, WIDTH) * x_gain).to(total.dtype)
    tl.store(stream + offsets, total, mask)
    normed = _normalize(total, eps, WIDTH)
    for i in tl.static_range(COUNT):
        tl.store(out + (i * num_tokens + row) * WIDTH + columns, normed * gains[i], mask)


@triton.jit
def _sandwich_output(
    first: tl.tensor,
    second: tl.tensor,
    weights: tl.tensor,
    stream: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The branches, of which `second` may be None, the stream and out are all [T, WIDTH]."""
    columns = tl.arange(0, BLOCK)
    mask, offsets = columns < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + columns
    factor = tl.load(scale).to(tl.float32)
    gain = tl.load(weights + columns, mask, 0.0) * factor
    if second is not None:
        first_gain = tl.load(weights + WIDTH + columns, mask, 0.0)
        second_gain = tl.load(weights + 2 * WIDTH + columns, mask, 0.0)
    pdl_wait(PDL)
    total, old_stream = tl.load(first + offsets, mask, 0.0), tl.load(stream + offsets, mask, 0.0)
    if second is not None:
        other = tl.load(second + offsets, mask, 0.0)
        total = _normalize(total, eps, WIDTH) * first_gain
        total += _normalize(other, eps, WIDTH) * second_gain
    tl.store(out + offsets, _normalize(total, eps, WIDTH) * gain, mask)
    tl.store(stream + offsets, old_stream * factor, mask)


def sandwich_inputs(
    x: Tensor, x_weight: Tensor, stream: Tensor, weights: Tensor, eps: float
) -> Tensor:
    """Add norm(x) * x_weight to the stream in place, and norm that by each row of `weights`."""
    out = x.new_empty(len(weights), *x.shape)
    tensors = x.contiguous(), x_weight, stream, weights, out
    _launch(_sandwich_inputs, stream, *tensors, len(x), float(eps), len(weights))
    return out


def sandwich_output(
    branches: Sequence[Tensor], weights: Tensor, stream: Tensor, scale: Tensor, eps: float
) -> Tensor:
    """Norm the sum of one or two branches, and multiply both that and the stream by `scale`."""
    first, second, *_ = *(branch.contiguous() for branch in branches), None
    out = torch.empty_like(stream)
    _launch(_sandwich_output, stream, first, second, weights, stream, scale, out, float(eps))
    return out


def _launch(kernel: triton.JITFunction, stream: Tensor, *arguments: object) -> None:
    if not stream.is_contiguous():
        raise ValueError("the residual stream is updated in place, so it must be contiguous")
    (num_tokens, width), block = stream.shape, next_power_of_2(stream.shape[1])
    if num_tokens:
        options = {"num_warps": warps_for_row(block), **pdl_options(stream.device)}
        launch_kernel(kernel, (num_tokens,), *arguments, WIDTH=width, BLOCK=block, **options)
