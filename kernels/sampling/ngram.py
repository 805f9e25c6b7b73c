"""Drafts tokens by n-gram lookup in each sequence's own history."""

import triton
import triton.language as tl
from torch import Tensor

from nibble.kernels.runtime.launch import launch_kernel
from nibble.kernels.specs import NgramLookup

_MAX_DRAFTS = tl.constexpr(NgramLookup.MAX_DRAFTS)


def draft_ngrams(
    history: Tensor, rows: Tensor, positions: Tensor, count: int, lookup: NgramLookup
) -> Tensor:
    """Return `count` drafts for each sequence, int32 [S, count], and append them to its history.

    history    int32 [rows, W], contiguous; position p is at p % W, and W is a power of two
    rows       int32 [S], each sequence's row of `history`
    positions  int32 [S], the position of its newest token

    A program scans one sequence, so the time follows the lengths, and the grid only S.
    """
    out = rows.new_empty(len(rows), count)
    launch_kernel(
        _draft_ngrams,
        (len(rows),),
        history,
        rows,
        positions,
        out,
        count,
        WIDTH=history.shape[1],
        SHORTEST=lookup.shortest,
        LONGEST=lookup.longest,
        BLOCK=min(history.shape[1], 4096),
        num_warps=8,
    )
    return out


@triton.jit(do_not_specialize=["rows", "positions", "count"])
def _draft_ngrams(
    history: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    count: int,
    WIDTH: tl.constexpr,
    SHORTEST: tl.constexpr,
    LONGEST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    seq = tl.program_id(0)
    history += tl.load(rows + seq).to(tl.int64) * WIDTH
    newest = tl.load(positions + seq)
    oldest = tl.maximum(newest + _MAX_DRAFTS + 1 - WIDTH, 0)  # Drafts overwrite older ones.
    best = 0  # the length of a match * WIDTH + where it ends, counted from `oldest`
    for start in range(oldest, newest, BLOCK):
        ends = start + tl.arange(0, BLOCK)
        matches, lengths = ends < newest, tl.zeros([BLOCK], tl.int32)
        for back in range(LONGEST):
            matches &= ends - back >= oldest
            earlier = tl.load(history + ((ends - back) & (WIDTH - 1)), matches, 0)
            matches &= earlier == tl.load(history + ((newest - back) & (WIDTH - 1)))
            lengths += matches.to(tl.int32)
        scores = tl.where(lengths >= SHORTEST, lengths * WIDTH + ends - oldest, 0)
        best = tl.maximum(best, tl.max(scores))
    period = tl.where(best > 0, newest - oldest - best % WIDTH, 1)
    offsets = tl.arange(0, _MAX_DRAFTS)
    drafts = tl.load(history + ((newest + 1 - period + offsets % period) & (WIDTH - 1)))
    tl.store(out + seq * count + offsets, drafts, offsets < count)
    tl.store(history + ((newest + 1 + offsets) & (WIDTH - 1)), drafts, offsets < count)
