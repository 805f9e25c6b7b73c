"""The exact top-k of an indexer's scores, and the cache slots of what it picks.

A program holds one block of scores in registers, and finds the k-th largest by bisection. A longer
row is first reduced to one block. The k-th largest of its columns' maxima, taken over the row's
blocks, is a lower bound that usually leaves few more than k scores. Should more than a block pass
it, as when many are equal, they are pruned to k on the way, which also raises the bound.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.kernels.attention.sparse import scores as scoring
from nibble.kernels.attention.sparse.paging import Paging, slot_in_page
from nibble.kernels.attention.sparse.scores import num_candidates
from nibble.kernels.runtime.launch import (
    cdiv,
    launch_kernel,
    next_power_of_2,
    pdl_options,
    pdl_wait,
    warps_for_row,
)
from nibble.kernels.runtime.workspace import Workspace
from nibble.kernels.sparse_specs import PagedCache, Picks, Selection, TokenRows

# The scores of all layers pass through one buffer of this many floats, some tokens at a time.
MAX_SCORES = 1 << 27
MAX_ROWS = 2048  # of scores at a time, which bounds the memory of their survivors
ABSENT = tl.constexpr(-(2**31))  # below every sort key


@triton.jit
def _load_keys(scores: tl.tensor, indices: tl.tensor, valid: tl.tensor) -> tl.tensor:
    """Load scores as integers of the same order. Both zeros are equal, and NaN has a place too."""
    bits = tl.load(scores + indices, valid, 0.0).to(tl.int32, bitcast=True)
    return tl.where(valid, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), ABSENT)


@triton.jit
def _threshold(keys: tl.tensor, K: tl.constexpr, SLACK: tl.constexpr) -> tl.tensor:
    """Find a value that K to K + SLACK keys reach or, if ties rule that out, the K-th largest."""
    low, high = tl.min(tl.where(keys == ABSENT, 0x7FFFFFFF, keys)), tl.max(keys)
    while low < high:
        middle = (low >> 1) + (high >> 1) + ((low | high) & 1)
        count = tl.sum((keys >= middle).to(tl.int32))
        low = tl.where(count >= K, middle, low)
        high = tl.where(count < K, middle - 1, tl.where(count <= K + SLACK, middle, high))
    return low


@triton.jit
def _keep_best(
    scores: tl.tensor, survivors: tl.tensor, indices: tl.tensor, valid: tl.tensor, K: tl.constexpr
) -> tl.tensor:
    """Store the K best of the ascending `indices` in `survivors`. None is below the result."""
    keys = _load_keys(scores, indices, valid)
    threshold = _threshold(keys, K, 0)
    above, equal = keys > threshold, keys == threshold
    # One scan counts both kinds, each in 16 bits.
    both = above.to(tl.int32) + (equal.to(tl.int32) << 16)
    counts, ties = tl.cumsum(both), K - tl.sum(above.to(tl.int32))
    places = (counts & 0xFFFF) + tl.minimum(counts >> 16, ties) - 1
    tl.store(survivors + places, indices, above | (equal & (counts >> 16 <= ties)))
    tl.debug_barrier()
    return threshold


@triton.jit
def _filter(
    scores: tl.tensor, survivors: tl.tensor, count: tl.tensor, K: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Store up to BLOCK ascending indices that include a long row's K best. Return how many."""
    places, half = tl.arange(0, BLOCK), tl.arange(0, BLOCK // 2)
    maxima = tl.full([BLOCK], ABSENT, tl.int32)
    for start in range(0, count, BLOCK):
        maxima = tl.maximum(maxima, _load_keys(scores, start + places, start + places < count))
    bound, held = _threshold(maxima, K, K // 4) - 1, 0
    ahead = _load_keys(scores, half, half < count)
    for start in range(0, count, BLOCK // 2):
        keys, indices = ahead, start + half
        ahead = _load_keys(scores, indices + BLOCK // 2, indices + BLOCK // 2 < count)
        if held > BLOCK // 2:
            tl.debug_barrier()
            stored = tl.load(survivors + places, places < held, 0)
            bound = tl.maximum(bound, _keep_best(scores, survivors, stored, places < held, K))
            held = K
        passes = (keys > bound).to(tl.int32)
        tl.store(survivors + held + tl.cumsum(passes) - 1, indices, passes > 0)
        held += tl.sum(passes)
    tl.debug_barrier()
    return held


@triton.jit(do_not_specialize=["rows", "lengths", "table_stride", "first_token"])
def pick_top_k(
    scores: tl.tensor,
    score_stride: int,
    survivors: tl.tensor,
    page_table: tl.tensor,
    table_stride: int,
    rows: tl.tensor,
    lengths: tl.tensor,
    slots: tl.tensor,
    counts: tl.tensor,
    first_token: int,
    LISTS: tl.constexpr,
    RUN: tl.constexpr,
    RUNS: tl.constexpr,
    BLOCK: tl.constexpr,
    S: tl.constexpr,
    P: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each program turns one row of scores into one list of `Picks`, for the cache that P lays out.

    scores     float32 [rows, score_stride], LISTS rows for each token from `first_token` on
    survivors  int32 [rows, BLOCK], scratch
    """
    index, places = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    token = first_token + index // LISTS
    scores, survivors = scores + index * score_stride, survivors + index * BLOCK
    pdl_wait(PDL)
    length = tl.load(lengths + token)
    table_row = page_table + tl.load(rows + token).to(tl.int64) * table_stride
    count = num_candidates(length, S)
    if count > S.top_k:
        held, indices = count, places
        if count > BLOCK:
            held = _filter(scores, survivors, count, S.top_k, BLOCK)
            indices = tl.load(survivors + places, places < held, 0)
        _keep_best(scores, survivors, indices, places < held, S.top_k)

    # The picks' tokens are numbered in order, and those after the last candidate follow them.
    picked = tl.minimum(count, S.top_k)
    total = picked
    if P.tokens_per_entry == 1:
        total = length - (count - picked) * S.span
    tl.store(counts + token, total, index % LISTS == 0)
    STEP: tl.constexpr = RUN if P.tokens_per_entry == 1 else S.span
    for start in range(0, tl.cdiv(total, RUN), BLOCK // 4):
        runs = start + tl.arange(0, BLOCK // 4)
        pick, valid = runs * STEP // S.span, runs * RUN < total
        candidates = tl.load(survivors + pick, (pick < picked) & (count > picked), 0)
        candidates = tl.where((pick < picked) & (count > picked), candidates, pick + count - picked)
        positions = candidates * S.span + runs * STEP % S.span
        pages = tl.load(table_row + (positions >> P.page_bits), valid, 0)
        out = slots + (first_token * LISTS + index) * RUNS
        tl.store(out + runs, slot_in_page(pages, positions, P), valid)


def block_size(top_k: int) -> int:
    """The scores that a program holds. Half of them must leave room beside `top_k` survivors."""
    padded = next_power_of_2(top_k)
    return max(4 * padded, min(64 * padded, 8192))


def pick(
    q: Tensor,
    weights: Tensor | None,
    keys: PagedCache,
    target: PagedCache,
    tokens: TokenRows,
    selection: Selection,
    workspace: Workspace,
) -> Picks:
    """Score the candidates in `keys` with q [T, heads, width], and list the picks in `target`."""
    lists, block = q.shape[1] if selection.by_head else 1, block_size(selection.top_k)
    run, runs = Picks.layout(selection, target)
    slots = tokens.rows.new_empty(len(q), lists, runs)
    picks = Picks(slots, tokens.rows.new_empty(len(q)), run)
    width = 16 * cdiv(keys.page_table.shape[1] * keys.page_size, 16 * selection.span)
    most = min(MAX_SCORES // width, MAX_ROWS) // lists
    size = cdiv(len(q), cdiv(len(q), most))
    scores = workspace.scratch((MAX_SCORES,), torch.float32)[: size * lists * width].view(-1, width)
    survivors = slots.new_empty(len(scores), block)
    for start in range(0, len(q), size):
        chunk = range(start, min(start + size, len(q)))
        scoring.score(q, weights, keys, tokens, selection, scores, chunk)
        launch_kernel(
            pick_top_k,
            (len(chunk) * lists,),
            *(scores, width, survivors, target.page_table, target.page_table.stride(0)),
            *(tokens.rows, tokens.lengths, slots, picks.counts, start),
            LISTS=lists,
            RUN=run,
            RUNS=runs,
            BLOCK=block,
            S=selection,
            P=Paging.of(target),
            num_warps=warps_for_row(block),
            num_stages=1,
            **pdl_options(q.device),
        )
    return picks
