"""What the main loops of `grouped_gemm` and `moe_gemv` share."""

import triton
import triton.language as tl

from nibble.kernels.runtime.launch import prefetch


@triton.jit
def accumulate(
    weights: tl.tensor,
    x: tl.tensor,
    k: tl.tensor,
    live: tl.tensor,
    sums: tl.tensor,
    F: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    if RAGGED:
        inputs = tl.load(x[None, :] + k, live[None, :] & (k < F.k), 0.0)
    elif x.shape[0] <= 32:
        inputs = tl.load(x[None, :] + k, live[None, :], 0.0)
    else:  # a tall tile is mostly full, and its masks cost more than its few idle loads of row 0
        inputs = tl.load(x[None, :] + k)
    return tl.dot(weights, inputs, sums, input_precision="ieee")


@triton.jit
def wait_for_wgmma(F: tl.constexpr, ARCH: tl.constexpr) -> None:
    """Hopper's products run on in the background, reading their weights from registers.

    Triton 3.6 and 3.7 let the loop's next turn overwrite those (triton-lang/triton#9433), which
    turns tall tiles into garbage. Other programs on the processor fill the gap that this leaves.
    """
    if ARCH == 90 and F.format != "plain":
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0;", "=r", [], tl.int32, False, 1)


@triton.jit
def prefetch_strips(W: tl.tuple, strips: tl.tensor, mask: tl.tensor, F: tl.constexpr) -> None:
    """Start strips on their way into L2 while the kernel before still runs."""
    BITS: tl.constexpr = 8 if F.format == "int8" or F.format == "fp8" else 4
    CODES: tl.constexpr = 16 * F.k if F.format == "plain" else (F.k + 31) // 32 * 16 * BITS
    prefetch(W[0] + strips * CODES, mask, CODES)
    if F.group_size > 0:
        FP4: tl.constexpr = F.format == "nvfp4" or F.format == "mxfp4"
        SCALES: tl.constexpr = 16 * (F.num_groups + F.num_groups % 2 * FP4)
        prefetch(W[1] + strips * SCALES, mask, SCALES)
