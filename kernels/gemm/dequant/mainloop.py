"""What `grouped_gemm` and `moe_gemv` share: their main loop's MMA, and their launch options.

Both swap the operands of the MMA. The weights are its A operand, which can stay in registers, and
the tokens are its narrow N dimension, so that a small batch wastes little of the tensor core.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from nibble.kernels.gemm.dequant.tiles import GemvTile, GroupedTile
from nibble.kernels.gemm.native.block_scaled_gemm import emulate_operand
from nibble.kernels.runtime.launch import nvidia_arch, pdl_options, prefetch
from nibble.kernels.runtime.target import HOPPER, hardware

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # The interpreter has no `dot_scaled`.


def launch_options(tile: GemvTile | GroupedTile, device: torch.device) -> dict[str, Any]:
    """The keyword arguments of a launch: the kernel's last constants, and Triton's options."""
    arch = nvidia_arch(device)
    options = {"ARCH": arch, "num_warps": tile.num_warps, "num_stages": tile.num_stages}
    options["WGMMA"] = hardware(device).arch.name == HOPPER  # whichever card's kernels it runs
    if tile.max_registers and arch:
        options["maxnreg"] = tile.max_registers
    return options | pdl_options(device)


@triton.jit
def accumulate(
    weights: tl.tensor,
    x: tl.tensor,
    k: tl.tensor,
    valid: tl.tensor,
    acc: tl.tensor,
    LAYOUT: tl.constexpr,
    RAGGED: tl.constexpr,
    MASKED: tl.constexpr = True,
) -> tl.tensor:
    """Add weights @ x[:, k].T to acc. `x` points to the tokens' rows; RAGGED means k may pass K."""
    if RAGGED:
        inputs = tl.load(x[None, :] + k, valid[None, :] & (k < LAYOUT.k), 0.0)
    elif MASKED:
        inputs = tl.load(x[None, :] + k, valid[None, :], 0.0)
    else:  # A large tile is mostly full, so masks cost more than a few needless loads.
        inputs = tl.load(x[None, :] + k)
    if LAYOUT.k_run > 0:
        acc = tl.dot(weights, inputs, acc, input_precision="ieee")
    elif _INTERPRETED:
        acc = tl.dot(emulate_operand(weights[0], weights[1]), inputs.to(tl.float32), acc)
    else:
        acc = tl.dot_scaled(weights[0], weights[1], "e2m1", inputs, None, "bf16", acc, True)
    return acc


@triton.jit
def wait_for_wgmma(LAYOUT: tl.constexpr, WGMMA: tl.constexpr) -> None:
    """Wait for Hopper's asynchronous WGMMA, which reads the unpacked weights from registers.

    Triton 3.6 and 3.7 let the next iteration overwrite those registers (triton-lang/triton#9433),
    which corrupts large tiles. Other programs on the SM fill the gap that this wait leaves.
    """
    if WGMMA and LAYOUT.format != "plain":
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0;", "=r", [], tl.int32, False, 1)


@triton.jit
def prefetch_strips(W: tl.tuple, strips: tl.tensor, mask: tl.tensor, LAYOUT: tl.constexpr) -> None:
    """Prefetch the codes and scales of strips into L2, while the previous kernel still runs."""
    CODES, SCALES = W[0], W[1]
    BITS: tl.constexpr = 8 if LAYOUT.format == "int8" or LAYOUT.format == "fp8" else 4
    WORDS: tl.constexpr = (LAYOUT.k + 31) // 32 * 16 * BITS
    NUM_CODES: tl.constexpr = 16 * LAYOUT.k if LAYOUT.format == "plain" else WORDS
    prefetch(CODES + strips * NUM_CODES, mask, NUM_CODES)
    if LAYOUT.group_size > 0:
        FP4: tl.constexpr = LAYOUT.format == "nvfp4" or LAYOUT.format == "mxfp4"
        NUM_SCALES: tl.constexpr = 16 * (LAYOUT.num_groups + LAYOUT.num_groups % 2 * FP4)
        prefetch(SCALES + strips * NUM_SCALES, mask, NUM_SCALES)
