"""Sampling in two launches, without a sort.

A draw is a race: each token's score is its probability over an exponential variate, and the best
score wins. `_scan` reads the logits once, a chunk to a program, and races each chunk. `_choose`,
one program to a row, settles the race among the tokens that the filters leave:

- Min-p and top-k are a floor under the logits. The k-th largest logit is found by bisection.
- Top-p needs no threshold. The winner stands if less than top_p of the probability lies ahead of
  it. If not, all behind it are out as well, and those ahead race again with the same scores.

`_choose` knows the largest logit of every group of tokens, and reads only the groups that can
matter. For top-k that is k of them; for a real model's top-p, a few.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.kernels.runtime.launch import launch_kernel, pdl_options, pdl_wait
from nibble.kernels.sampling.row import (
    GROUP,
    MAX_COUNT,
    Row,
    adjust,
    open_row,
    raw_logits,
    tokens_of,
    waiting_time,
    weight,
)

CHUNK = tl.constexpr(32)  # groups that one program scans
TILE = tl.constexpr(128)  # groups that `_choose` reads at a time
INF = tl.constexpr(float("inf"))
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)

# What `_scan` records of a chunk. Weights and scores are relative to its largest logit.
BEST = tl.constexpr(0)  # that logit; +inf if some are not finite
TOKEN = tl.constexpr(1)  # greedy: the first token that has it, which float32 holds exactly
MASS = tl.constexpr(1)  # otherwise: the sum of the weights,
SCORE = tl.constexpr(2)  # the winner's score
WINNER = tl.constexpr(3)  # and the winner's logit
RECORDS = tl.constexpr(4)


class Cut(NamedTuple):
    """A place in the order of tokens by falling logit, then by rising id."""

    logit: Any
    token: Any


def sample(
    logits: Tensor,
    rows: Tensor,
    lengths: Tensor,
    masks: Tensor | None,
    settings: Tensor,
    marks: Tensor,
) -> Tensor:
    """Draw a token, int32 [S], from each row of logits, and count it in that row's marks.

    logits    [S, V]             any float type, V contiguous; not written
    rows      [S]                int32, distinct rows of settings and marks; -1 gives 0
    lengths   [S]                int32, the position of the draw
    masks     [S, ceil(V / 32)]  int32 bits of the allowed tokens; none allowed gives 0
    settings, marks              see `sampling_state`

    Logits that are not all finite give -1. The grids depend on shapes alone, and what a row draws
    depends on no other row.
    """
    draws, vocab = logits.shape
    chunks = triton.cdiv(vocab, GROUP.value * CHUNK.value)
    padded = triton.next_power_of_2(chunks)
    records = logits.new_empty(draws, RECORDS.value, padded, dtype=torch.float32)
    maxima = logits.new_empty(draws, padded, CHUNK.value, dtype=torch.float32)
    groups = torch.empty_like(maxima, dtype=torch.int32)
    out = logits.new_empty(draws, dtype=torch.int32)
    bits = marks if masks is None else masks.contiguous()  # one compiled kernel serves both
    inputs = (logits, logits.stride(0), rows, lengths, bits, int(masks is not None))
    shared = (*inputs, settings, marks, records, maxima)
    options = {"VOCAB": vocab, "CHUNKS": padded, **pdl_options(logits.device)}
    launch_kernel(_scan, (draws, chunks), *shared, num_warps=4, **options)
    launch_kernel(_choose, (draws,), *shared, groups, out, num_warps=16, **options)
    return out


@triton.jit(do_not_specialize=["masked"], do_not_specialize_on_alignment=["rows", "lengths"])
def _scan(
    logits: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    masks: tl.tensor,
    masked: tl.tensor,
    settings: tl.tensor,
    marks: tl.tensor,
    records: tl.tensor,
    maxima: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNKS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Write one chunk's records [S, RECORDS, CHUNKS] and its groups' maxima [S, CHUNKS, CHUNK]."""
    draw, chunk = tl.program_id(0), tl.program_id(1)
    pdl_wait(PDL)
    index = tl.load(rows + draw)
    if index < 0:
        return
    row = open_row(draw, index, logits, stride, lengths, masks, masked, settings, marks, VOCAB)
    groups = chunk * CHUNK + tl.arange(0, CHUNK)
    tokens = tokens_of(groups)
    raw = raw_logits(row, groups, VOCAB)
    x = tl.where(tl.abs(raw) < INF, adjust(row, raw, groups, VOCAB), INF)
    largest = tl.max(x, 1)
    best = tl.max(largest)
    records += draw * RECORDS * CHUNKS + chunk
    tl.store(records + BEST * CHUNKS, best)
    if row.sharpness == 0:
        tl.store(records + TOKEN * CHUNKS, _first(tokens, x == best).to(tl.float32))
    elif best < INF:
        tl.store(maxima + draw * CHUNKS * CHUNK + groups, largest)
        if row.top_k == 0:  # racing a whole row is wasted where only k tokens can win
            weights = weight(row, x, tl.maximum(best, LOWEST))
            scores = weights / waiting_time(row, tokens)
            score = tl.max(scores)
            tl.store(records + MASS * CHUNKS, tl.sum(weights))
            tl.store(records + SCORE * CHUNKS, score)
            tl.store(records + WINNER * CHUNKS, tl.max(tl.where(scores == score, x, -INF)))


@triton.jit(do_not_specialize=["masked"], do_not_specialize_on_alignment=["rows", "lengths"])
def _choose(
    logits: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    masks: tl.tensor,
    masked: tl.tensor,
    settings: tl.tensor,
    marks: tl.tensor,
    records: tl.tensor,
    maxima: tl.tensor,
    groups: tl.tensor,
    out: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNKS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Write one row's token to out [S]. groups [S, CHUNKS * CHUNK] is scratch space."""
    draw = tl.program_id(0)
    pdl_wait(PDL)
    index = tl.load(rows + draw)
    if index < 0:
        tl.store(out + draw, 0)
        return
    row = open_row(draw, index, logits, stride, lengths, masks, masked, settings, marks, VOCAB)
    records += draw * RECORDS * CHUNKS
    bests = _record(records, BEST, -INF, VOCAB, CHUNKS)
    firsts = _record(records, TOKEN, 0.0, VOCAB, CHUNKS)
    best = tl.max(bests)
    if tl.abs(best) == INF:
        tl.store(out + draw, tl.where(best > 0, -1, 0))
        return
    if row.sharpness == 0:
        token = _first(firsts.to(tl.int32), bests == best)
    else:
        start = draw * CHUNKS * CHUNK
        token = _draw(row, bests, records, maxima + start, groups + start, VOCAB, CHUNKS)
    tl.store(out + draw, token)
    if row.marked:
        word = tl.load(row.marks + token)
        tl.store(row.marks + token, word + 1, (word & MAX_COUNT) < MAX_COUNT)


@triton.jit
def _draw(
    row: Row,
    bests: tl.tensor,
    records: tl.tensor,
    maxima: tl.tensor,
    groups: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> tl.tensor:
    """The winner among the tokens that min-p, top-k and top-p leave, in that order."""
    ids = tl.arange(0, CHUNKS * CHUNK)
    largest = tl.load(maxima + ids, ids * GROUP < VOCAB, -INF)
    best = tl.max(bests)
    floor = tl.maximum(best - row.min_p_gap, LOWEST)
    scale = weight(row, bests, best)
    scores = tl.full([CHUNKS], INF, tl.float32)
    winners = tl.full([CHUNKS], -INF, tl.float32)
    total = 0.0
    if row.top_k > 0:
        # The k-th largest of the maxima is a lower bound, and often the answer.
        floor = _kth_largest(row, largest, None, floor, best, VOCAB)
        floor = _kth_largest(row, groups, _list(groups, largest >= floor), floor, best, VOCAB)
    else:
        scores = scale * _record(records, SCORE, 0.0, VOCAB, CHUNKS)
        winners = _record(records, WINNER, -INF, VOCAB, CHUNKS)
        total = tl.sum(scale * _record(records, MASS, 0.0, VOCAB, CHUNKS))
    cut = Cut(floor, tl.full([], VOCAB, tl.int32))
    if (row.top_p < 1) & ((row.top_k > 0) | (floor > LOWEST)):
        total = _mass(row, groups, _list(groups, largest >= floor), cut, best, VOCAB)

    out_of_nucleus = True
    while out_of_nucleus:
        # No token of a chunk can beat a winner that beat the chunk's own and is still in the race.
        hopeful = scores >= tl.max(tl.where(winners > cut.logit, scores, 0.0))
        hopeful = tl.reshape(tl.broadcast_to(hopeful[:, None], CHUNKS, CHUNK), CHUNKS * CHUNK)
        count = _list(groups, hopeful & (largest >= cut.logit))
        cut = _race(row, groups, count, cut, best, VOCAB)
        ahead = 0.0
        if row.top_p < 1:
            ahead = _mass(row, groups, _list(groups, largest >= cut.logit), cut, best, VOCAB)
        out_of_nucleus = (ahead > 0) & (ahead >= row.top_p * total)
    return cut.token


@triton.jit
def _kth_largest(
    row: Row,
    source: tl.tensor,
    count: tl.tensor | None,
    low: tl.tensor,
    high: tl.tensor,
    VOCAB: tl.constexpr,
) -> tl.tensor:
    """The top_k-th largest, or `low` if that is more, of the logits of `count` listed groups; or,
    without a count, of the values `source`. Each step moves a bound to a value that occurs."""
    pivot = low
    while low < high:
        if count is None:
            above, over, under = _around(source, pivot)
        else:
            above = tl.zeros([TILE], tl.int32)
            over = tl.full([TILE], INF, tl.float32)
            under = tl.full([TILE], -INF, tl.float32)
            for start in range(0, count, TILE):
                x, _ = _read(row, source, start + tl.arange(0, TILE), count, VOCAB)
                more, nearest_over, nearest_under = _around(x, pivot)
                above += tl.sum(more, 1)
                over = tl.minimum(over, tl.min(nearest_over, 1))
                under = tl.maximum(under, tl.max(nearest_under, 1))
        if tl.sum(above) >= row.top_k:
            low = tl.min(over)
        else:
            high = tl.max(under)
        pivot = 0.5 * low + 0.5 * high
        pivot = tl.where((low <= pivot) & (pivot < high), pivot, low)
    return low


@triton.jit
def _around(x: tl.tensor, pivot: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    above = x > pivot
    return above.to(tl.int32), tl.where(above, x, INF), tl.where(above, -INF, x)


@triton.jit
def _mass(
    row: Row, groups: tl.tensor, count: tl.tensor, cut: Cut, best: tl.tensor, VOCAB: tl.constexpr
) -> tl.tensor:
    """The weight of the listed groups' tokens that lie ahead of `cut`."""
    mass = tl.zeros([TILE, GROUP], tl.float32)
    for start in range(0, count, TILE):
        x, tokens = _read(row, groups, start + tl.arange(0, TILE), count, VOCAB)
        mass += tl.where(_is_ahead(x, tokens, cut), weight(row, x, best), 0.0)
    return tl.sum(mass)


@triton.jit
def _race(
    row: Row, groups: tl.tensor, count: tl.tensor, cut: Cut, best: tl.tensor, VOCAB: tl.constexpr
) -> Cut:
    """The winner of the listed groups' tokens that lie ahead of `cut`."""
    record, logit, token = -1.0, best, 0
    for start in range(0, count, 2 * CHUNK):  # the list is short, and the code for a token long
        x, tokens = _read(row, groups, start + tl.arange(0, 2 * CHUNK), count, VOCAB)
        scores = weight(row, x, best) / waiting_time(row, tokens)
        scores = tl.where(_is_ahead(x, tokens, cut), scores, -1.0)
        score = tl.max(scores)
        if score > record:
            record = score
            token = _first(tokens, scores == score)
            logit = tl.max(tl.where(tokens == token, x, -INF))
    return Cut(logit, token)


@triton.jit
def _list(groups: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Write the indices at which `wanted` holds to `groups`, in order, and count them."""
    ends = tl.cumsum(wanted.to(tl.int32), 0)
    tl.debug_barrier()  # other threads of the program read the list before, and will after
    tl.store(groups + ends - 1, tl.arange(0, wanted.shape[0]), wanted)
    tl.debug_barrier()
    return tl.max(ends)


@triton.jit
def _read(
    row: Row, groups: tl.tensor, places: tl.tensor, count: tl.tensor, VOCAB: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The logits and tokens [places, GROUP] of the groups at these places in the list."""
    listed = tl.load(groups + places, places < count, VOCAB // GROUP + 1)
    return adjust(row, raw_logits(row, listed, VOCAB), listed, VOCAB), tokens_of(listed)


@triton.jit
def _record(
    records: tl.tensor,
    which: tl.constexpr,
    padding: tl.constexpr,
    VOCAB: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> tl.tensor:
    chunks = tl.arange(0, CHUNKS)
    return tl.load(records + which * CHUNKS + chunks, chunks * CHUNK * GROUP < VOCAB, padding)


@triton.jit
def _is_ahead(x: tl.tensor, tokens: tl.tensor, cut: Cut) -> tl.tensor:
    return (x > cut.logit) | ((x == cut.logit) & (tokens < cut.token))


@triton.jit
def _first(tokens: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(wanted, tokens, 1 << 30))
