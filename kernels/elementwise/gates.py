"""Gates: on attention's output, and on a shared expert; and the soft cap on logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.kernels.runtime.launch import launch_kernel, pdl_options, pdl_wait, warps_for_row
from nibble.kernels.specs import HUGE_LOGIT

GATE_BLOCK = 1024
_HUGE = tl.constexpr(HUGE_LOGIT)


@triton.jit
def _output_gate(
    x: tl.tensor,
    gate: tl.tensor,
    out: tl.tensor,
    gate_stride: int,
    WIDTH: tl.constexpr,
    CHANNELS_PER_GATE: tl.constexpr,
    SOFTPLUS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """out = x * sigmoid(gate), or x * softplus(gate).

    x, out  [T, WIDTH]                      contiguous
    gate    [T, WIDTH / CHANNELS_PER_GATE]  rows may be strided
    """
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    pdl_wait(PDL)
    values = tl.load(x + row * WIDTH + columns, mask, 0.0).to(tl.float32)
    gate_columns = columns if CHANNELS_PER_GATE == 1 else columns // CHANNELS_PER_GATE
    logits = tl.load(gate + row * gate_stride + gate_columns, mask, 0.0).to(tl.float32)
    if SOFTPLUS:
        factors = tl.maximum(logits, 0.0) + tl.log(1 + tl.exp(-tl.abs(logits)))
    else:
        factors = tl.sigmoid(logits)
    tl.store(out + row * WIDTH + columns, values * factors, mask)


@triton.jit
def _add_shared(
    routed: tl.tensor,
    shared: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """out = routed + sigmoid(x @ weight) * shared, with one program for each token.

    Without a weight there is no gate. All other tensors are [T, WIDTH] and contiguous.
    """
    columns = tl.arange(0, BLOCK)
    mask, offsets = columns < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + columns
    if weight is not None:
        gate_weight = tl.load(weight + columns, mask, 0.0).to(tl.float32)
    pdl_wait(PDL)
    routed_row = tl.load(routed + offsets, mask, 0.0).to(tl.float32)
    shared_row = tl.load(shared + offsets, mask, 0.0).to(tl.float32)
    if weight is not None:
        shared_row *= tl.sigmoid(
            tl.sum(tl.load(x + offsets, mask, 0.0).to(tl.float32) * gate_weight)
        )
    tl.store(out + offsets, routed_row + shared_row, mask)


@triton.jit
def _soft_cap(
    x: tl.tensor,
    out: tl.tensor,
    cap: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """out = cap * tanh(x / cap), both [T, WIDTH] and contiguous."""
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    pdl_wait(PDL)
    logits = tl.load(x + offsets, columns < WIDTH, 0.0).to(tl.float32)
    y = tl.minimum(tl.abs(logits) / cap, 20.0)
    e = tl.exp(-2 * y)
    # Near 0 a series stands in, since cancellation there could reverse two logits' order.
    tanh = tl.where(y < 0.0625, y * (1 - y * y * (1 / 3 - y * y * (2 / 15))), (1 - e) / (1 + e))
    capped = tl.where(logits < 0, -cap, cap) * tanh
    tl.store(out + offsets, tl.where(tl.abs(logits) < _HUGE, capped, logits), columns < WIDTH)


def soft_cap(logits: Tensor, cap: float) -> Tensor:
    """Map logits [T, width] to cap * tanh(logits / cap)."""
    (num_rows, width), out = logits.shape, logits.new_empty(logits.shape)
    if out.numel():
        grid, sizes = (num_rows, triton.cdiv(width, GATE_BLOCK)), (width, GATE_BLOCK)
        options = pdl_options(out.device)
        launch_kernel(_soft_cap, grid, logits.contiguous(), out, float(cap), *sizes, **options)
    return out


def output_gate(x: Tensor, gate: Tensor, softplus: bool = False) -> Tensor:
    """Scale x [T, width] by the sigmoid or softplus of a gate for each channel or each head."""
    num_tokens, width = x.shape
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    if gate.stride(1) != 1:
        gate = gate.contiguous()
    if out.numel():
        launch_kernel(
            _output_gate,
            (num_tokens, triton.cdiv(width, GATE_BLOCK)),
            x.contiguous(),
            gate,
            out,
            gate.stride(0),
            WIDTH=width,
            CHANNELS_PER_GATE=width // gate.shape[1],
            SOFTPLUS=softplus,
            BLOCK=GATE_BLOCK,
            **pdl_options(x.device),
        )
    return out


def add_shared(routed: Tensor, shared: Tensor, x: Tensor, gate_weight: Tensor | None) -> Tensor:
    """Add the shared expert's output to the routed experts', gated if there is a `gate_weight`."""
    num_tokens, width = x.shape
    out = torch.empty(x.shape, dtype=routed.dtype, device=x.device)
    if out.numel():
        block = triton.next_power_of_2(width)
        launch_kernel(
            _add_shared,
            (num_tokens,),
            *(tensor.contiguous() for tensor in (routed, shared, x)),
            None if gate_weight is None else gate_weight.contiguous(),
            out,
            WIDTH=width,
            BLOCK=block,
            num_warps=warps_for_row(block),
            **pdl_options(x.device),
        )
    return out
