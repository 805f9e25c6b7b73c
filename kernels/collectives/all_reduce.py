"""A one-shot all-reduce for a few tokens, optionally fused with the residual add and the RMS norm.

Every rank has an *inbox* in memory that its peers can write. One program for each token pushes its
row into all inboxes, polls its own until every rank's row is there, and adds them up in rank order.
So all ranks get the same bits, and a call costs one trip over the link and no barrier.

The data is its own flag, as in TensorRT-LLM's Lamport all-reduce. An inbox holds 32-bit words of
two values each, and a word that has not arrived is `EMPTY`. A program empties what it has read.

A row's calls alternate between two halves of the inbox. A rank writes to a half again two calls
later. By then it has received its peers' rows of the call in between, which they sent after
emptying that half.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.kernels.runtime.launch import launch_kernel, next_power_of_2, pdl_options, pdl_wait
from nibble.kernels.specs import PendingNorm

EMPTY = -(2**31)  # the values 0 and -0, for which a sender puts 0 and 0
_EMPTY = tl.constexpr(EMPTY)
_BROKEN = tl.constexpr(-1)


class Mailboxes(NamedTuple):
    """One rank's view of the memory through which the ranks exchange rows."""

    rank: int
    inboxes: tuple[Tensor, ...]  # each rank's: int32 [2, ranks, max tokens, width / 2], all EMPTY
    halves: Tensor  # int32 [max tokens], zeros: the half for each row's next call
    timed_out: Tensor  # int32 [1], zero, in pinned memory: the kernel sets it when it gives up


def all_reduce(x: Tensor, boxes: Mailboxes, max_polls: int) -> Tensor:
    """Return the sum over the ranks of x [T, width], in 16 bits. It is rounded once, from float32.

    All ranks must make the same calls in the same order. A row that has not arrived after
    `max_polls` reads gives NaN, in this call and at once in all later ones. The grid depends on
    shapes alone, so a CUDA graph can replay the call.
    """
    return _launch(x, None, None, 0.0, 1.0, boxes, max_polls)


def all_reduce_and_norm(norm: PendingNorm, boxes: Mailboxes, max_polls: int) -> Tensor:
    """Evaluate a pending norm whose `x` is a partial sum. Its residual must be contiguous."""
    assert norm.residual is not None and norm.residual.is_contiguous()
    return _launch(norm.x, norm.residual, norm.weight, norm.eps, norm.scale, boxes, max_polls)


def _launch(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    eps: float,
    scale: float,
    boxes: Mailboxes,
    max_polls: int,
) -> Tensor:
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    _, _, max_tokens, words = boxes.inboxes[0].shape
    assert len(x) <= max_tokens and x.shape[1] == 2 * words
    block = next_power_of_2(words)
    launch_kernel(
        _all_reduce,
        (len(x),),
        x.contiguous().view(torch.int32),
        residual,
        weight,
        out,
        boxes.inboxes,
        boxes.inboxes[boxes.rank],
        boxes.halves,
        boxes.timed_out,
        max_polls,
        float(eps),
        float(scale),
        RANK=boxes.rank,
        SIZE=len(boxes.inboxes),
        MAX_TOKENS=max_tokens,
        WORDS=words,
        BLOCK=block,
        num_warps=min(max(block // 128, 1), 16),
        **pdl_options(x.device),
    )
    return out


@triton.jit(do_not_specialize=["max_polls"])
def _all_reduce(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    inboxes: tl.tuple,
    own: tl.tensor,
    halves: tl.tensor,
    timed_out: tl.tensor,
    max_polls: int,
    eps: float,
    scale: float,
    RANK: tl.constexpr,
    SIZE: tl.constexpr,
    MAX_TOKENS: tl.constexpr,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """out = the sum of x, or residual += that sum * scale and out = norm(residual) * weight.

    x              [T, WORDS]      int32, pairs of values of `out`'s type
    residual, out  [T, 2 * WORDS]  contiguous; residual and weight may be None
    """
    DTYPE: tl.constexpr = out.dtype.element_ty
    SENDER_STRIDE: tl.constexpr = MAX_TOKENS * WORDS
    row = tl.program_id(0)
    words, columns = tl.arange(0, BLOCK), tl.arange(0, 2 * BLOCK)
    in_row, in_width = words < WORDS, columns < 2 * WORDS
    if residual is not None:
        gamma = tl.load(weight + columns, in_width, 0.0)
    pdl_wait(PDL)
    half = tl.load(halves + row)
    slots = ((half & 1) * SIZE * MAX_TOKENS + row) * WORDS + words
    partial = tl.load(x + row * WORDS + words, in_row, 0)
    partial = tl.where(partial == _EMPTY, 0, partial)
    for step in tl.static_range(1, SIZE):  # Each rank begins with another peer.
        inbox = inboxes[(RANK + step) % SIZE]
        tl.store(inbox + RANK * SENDER_STRIDE + slots, partial, in_row, cache_modifier=".wt")
    if residual is not None:
        stream = tl.load(residual + row * 2 * WORDS + columns, in_width, 0.0)
    tl.debug_barrier()  # No store may sink below the loop that waits for the peers.

    even, odd = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    polls_left = tl.where(half == _BROKEN, 0, max_polls)
    missing = tl.full([], 1, tl.int32)
    while (missing != 0) & (polls_left > 0):
        even, odd = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
        empty = tl.zeros([BLOCK], tl.int32)
        for sender in tl.static_range(SIZE):
            pairs = partial
            if sender != RANK:
                pairs = tl.load(own + sender * SENDER_STRIDE + slots, in_row, 0, volatile=True)
            empty |= (pairs == _EMPTY).to(tl.int32)
            even += pairs.to(tl.int16).to(DTYPE, bitcast=True).to(tl.float32)
            odd += (pairs >> 16).to(tl.int16).to(DTYPE, bitcast=True).to(tl.float32)
        missing = tl.max(empty)
        polls_left -= 1

    tl.debug_barrier()  # Every thread has read the inbox and `halves`.
    for sender in tl.static_range(SIZE):
        if sender != RANK:
            tl.store(own + sender * SENDER_STRIDE + slots, _EMPTY, in_row)
    tl.store(halves + row, tl.where(missing != 0, _BROKEN, half ^ 1))
    tl.store(timed_out, 1, missing != 0)
    total = tl.where(missing != 0, float("nan"), tl.interleave(even, odd)).to(DTYPE)
    if residual is not None:
        stream = (stream.to(tl.float32) + total.to(tl.float32) * scale).to(DTYPE)
        tl.store(residual + row * 2 * WORDS + columns, stream, in_width)
        values = stream.to(tl.float32)
        inv_rms = tl.rsqrt(tl.sum(values * values) * (0.5 / WORDS) + eps)
        total = (values * inv_rms * gamma.to(tl.float32)).to(DTYPE)
    tl.store(out + row * 2 * WORDS + columns, total, in_width)
