"""The 16-bit LM head for a few sequences: all of its logits, or only those of listed tokens.

One compiled kernel does both, with one order of summation, so a logit has the same bits in both.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.kernels.runtime.launch import (
    cdiv,
    launch_kernel,
    num_sms,
    nvidia_arch,
    pdl_options,
    pdl_wait,
)

MAX_SEQS = 16
# Measured on an H100 with 151,936 x 2048 and 201,088 x 2880. A long BLOCK_K shortens the chain of
# loads that a short list waits for.
_TILE = {"BLOCK_N": 32, "BLOCK_K": 512, "num_warps": 4}
_PROGRAMS_PER_SM = 2


def multiply(x: Tensor, weight: Tensor) -> Tensor:
    """Return x [S, K] @ weight [N, K].T, for S <= MAX_SEQS. Both are contiguous."""
    out = x.new_empty(len(x), len(weight))
    unread = x.new_empty(1, dtype=torch.int32)  # None would compile a second variant.
    _launch(cdiv(len(weight), _TILE["BLOCK_N"]), x, weight, out, unread, False)
    return out


def multiply_listed(x: Tensor, weight: Tensor, listed: Tensor, out: Tensor) -> None:
    """Write some columns of `multiply`'s result into out [S, N], and leave the others.

    listed  int32 [1 + N]: a count, and then that many distinct rows of `weight`, in any order
    """
    _launch(_PROGRAMS_PER_SM * num_sms(x.device), x, weight, out, listed, True)


def _launch(
    programs: int, x: Tensor, weight: Tensor, out: Tensor, listed: Tensor, has_list: bool
) -> None:
    arguments = x, weight, out, listed, int(has_list), len(x), *weight.shape
    stages = 3 if nvidia_arch(x.device) else 2  # AMD's cards have less shared memory.
    options = {"num_stages": stages, **_TILE, **pdl_options(x.device)}
    launch_kernel(_lm_head_gemv, (programs,), *arguments, MAX_SEQS, **options)


@triton.jit(do_not_specialize=["has_list", "num_seqs", "n"])
def _lm_head_gemv(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    listed: tl.tensor,
    has_list: tl.tensor,
    num_seqs: tl.tensor,
    n: tl.tensor,
    K: tl.constexpr,
    SEQS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Compute the logits of all rows of the head, or of the listed ones.

    The programs take tiles of BLOCK_N rows in turn, so any grid covers a list of any length.
    """
    pdl_wait(PDL)
    count = tl.load(listed, has_list != 0, n)
    seqs = tl.arange(0, SEQS)[None, :]
    for start in range(tl.program_id(0) * BLOCK_N, count, tl.num_programs(0) * BLOCK_N):
        entries = start + tl.arange(0, BLOCK_N)[:, None]
        live = entries < count
        rows = tl.load(listed + 1 + entries, live & (has_list != 0), entries)
        sums = tl.zeros((BLOCK_N, SEQS), tl.float32)
        for step in range(0, K, BLOCK_K):
            k = step + tl.arange(0, BLOCK_K)
            weights = tl.load(weight + rows.to(tl.int64) * K + k, live & (k < K), 0.0)
            inputs = tl.load(x + seqs * K + k[:, None], (seqs < num_seqs) & (k[:, None] < K), 0.0)
            sums = tl.dot(weights, inputs, sums)
        tl.store(out + seqs * n + rows, sums, live & (seqs < num_seqs))
