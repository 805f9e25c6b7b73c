"""Device functions that sample one sequence under min-p, top-k and top-p.

- Min-p and top-k give a lower limit for the logits. The k-th largest logit is found by bisection.
- Top-p is rejection sampling. A sample is accepted if the tokens that rank before it hold less than
  top_p of the probability. If not, it and all tokens after it are rejected, and the rest are
  sampled again with the same noise.

The largest logit of each group of tokens is known, so only the groups that can matter are
read. For top-k that is k groups. For top-p on a real model it is a few.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from nibble.kernels.sampling.row import (
    GROUP,
    Row,
    exponential_noise,
    load_logits,
    process_logits,
    relative_prob,
    token_ids,
)
from nibble.kernels.sampling.stats import (
    CHUNK,
    INF,
    LOWEST,
    MAX_SCORE,
    PROB_SUM,
    SAMPLE_LOGIT,
    load_stat,
    lowest_id,
)

TILE = tl.constexpr(128)  # groups that are read at a time


class Cutoff(NamedTuple):
    """A position in the ranking of tokens, which is by falling logit and then by rising id."""

    logit: Any
    token: Any


@triton.jit
def sample_filtered(
    row: Row,
    chunk_max: tl.tensor,
    stats: tl.tensor,
    group_max: tl.tensor,
    groups: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> tl.tensor:
    """Sample among the tokens that min-p, top-k and top-p leave, applied in that order."""
    ids = tl.arange(0, CHUNKS * CHUNK)
    largest = tl.load(group_max + ids, ids * GROUP < VOCAB, -INF)
    max_logit = tl.max(chunk_max)
    min_logit = tl.maximum(max_logit - row.min_p_gap, LOWEST)
    scale = relative_prob(row, chunk_max, max_logit)
    scores = tl.full([CHUNKS], INF, tl.float32)
    sample_logits = tl.full([CHUNKS], -INF, tl.float32)
    total = 0.0
    if row.top_k > 0:
        # The k-th largest group maximum bounds the k-th largest logit, and often equals it.
        min_logit = kth_largest(row, largest, None, min_logit, max_logit, VOCAB)
        min_logit = kth_largest(
            row, groups, _compact(groups, largest >= min_logit), min_logit, max_logit, VOCAB
        )
    else:
        scores = scale * load_stat(stats, MAX_SCORE, 0.0, VOCAB, CHUNKS)
        sample_logits = load_stat(stats, SAMPLE_LOGIT, -INF, VOCAB, CHUNKS)
        total = tl.sum(scale * load_stat(stats, PROB_SUM, 0.0, VOCAB, CHUNKS))
    cutoff = Cutoff(min_logit, tl.full([], VOCAB, tl.int32))
    if (row.top_p < 1) & ((row.top_k > 0) | (min_logit > LOWEST)):
        total = _prob_sum(
            row, groups, _compact(groups, largest >= min_logit), cutoff, max_logit, VOCAB
        )

    out_of_nucleus = True
    while out_of_nucleus:
        # Skip a chunk if another chunk's sample scores higher and still passes the cutoff.
        # The margin leaves near ties to `_argmax_score`, whose rounding does not depend on the
        # chunks' other logits. So the logit of a token that cannot win never affects the result.
        viable = scores >= 0.999 * tl.max(tl.where(sample_logits > cutoff.logit, scores, 0.0))
        viable = tl.reshape(tl.broadcast_to(viable[:, None], CHUNKS, CHUNK), CHUNKS * CHUNK)
        count = _compact(groups, viable & (largest >= cutoff.logit))
        cutoff = _argmax_score(row, groups, count, cutoff, max_logit, VOCAB)
        prob_before = 0.0
        if row.top_p < 1:
            prob_before = _prob_sum(
                row, groups, _compact(groups, largest >= cutoff.logit), cutoff, max_logit, VOCAB
            )
        out_of_nucleus = (prob_before > 0) & (prob_before >= row.top_p * total)
    return cutoff.token


@triton.jit
def kth_largest(
    row: Row,
    source: tl.tensor,
    count: tl.tensor | None,
    low: tl.tensor,
    high: tl.tensor,
    VOCAB: tl.constexpr,
) -> tl.tensor:
    """Find the top_k-th largest value by bisection, or return `low` if that is larger.

    The values are the logits of the `count` groups listed at `source` or, without a count, `source`
    itself. Each step moves a bound to a value that occurs, so the search ends quickly.
    """
    pivot = low
    while low < high:
        if count is None:
            above, over, under = _partition(source, pivot)
        else:
            above = tl.zeros([TILE], tl.int32)
            over = tl.full([TILE], INF, tl.float32)
            under = tl.full([TILE], -INF, tl.float32)
            for start in range(0, count, TILE):
                x, _ = _load_listed(row, source, start + tl.arange(0, TILE), count, VOCAB)
                more, nearest_over, nearest_under = _partition(x, pivot)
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
def _partition(x: tl.tensor, pivot: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Which values exceed the pivot, those values (else inf), and the others (else -inf)."""
    above = x > pivot
    return above.to(tl.int32), tl.where(above, x, INF), tl.where(above, -INF, x)


@triton.jit
def _prob_sum(
    row: Row,
    groups: tl.tensor,
    count: tl.tensor,
    cutoff: Cutoff,
    max_logit: tl.tensor,
    VOCAB: tl.constexpr,
) -> tl.tensor:
    """Sum the relative probabilities of the listed groups' tokens that rank before `cutoff`."""
    prob_sum = tl.zeros([TILE, GROUP], tl.float32)
    for start in range(0, count, TILE):
        x, tokens = _load_listed(row, groups, start + tl.arange(0, TILE), count, VOCAB)
        prob_sum += tl.where(
            _ranks_before(x, tokens, cutoff), relative_prob(row, x, max_logit), 0.0
        )
    return tl.sum(prob_sum)


@triton.jit
def _argmax_score(
    row: Row,
    groups: tl.tensor,
    count: tl.tensor,
    cutoff: Cutoff,
    max_logit: tl.tensor,
    VOCAB: tl.constexpr,
) -> Cutoff:
    """Find the highest score among the listed groups' tokens that rank before `cutoff`."""
    max_score, logit, token = -1.0, max_logit, 0
    for start in range(0, count, 2 * CHUNK):  # A small tile, since the list is usually short.
        x, tokens = _load_listed(row, groups, start + tl.arange(0, 2 * CHUNK), count, VOCAB)
        scores = relative_prob(row, x, max_logit) / exponential_noise(row, tokens)
        scores = tl.where(_ranks_before(x, tokens, cutoff), scores, -1.0)
        score = tl.max(scores)
        if score > max_score:
            max_score = score
            token = lowest_id(tokens, scores == score)
            logit = tl.max(tl.where(tokens == token, x, -INF))
    return Cutoff(logit, token)


@triton.jit
def _compact(groups: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """List the indices at which `wanted` holds in `groups`, in order, and return their number."""
    ends = tl.cumsum(wanted.to(tl.int32), 0)
    tl.debug_barrier()  # Other threads read the old list before this, and the new one after.
    tl.store(groups + ends - 1, tl.arange(0, wanted.shape[0]), wanted)
    tl.debug_barrier()
    return tl.max(ends)


@triton.jit
def _load_listed(
    row: Row, groups: tl.tensor, entries: tl.tensor, count: tl.tensor, VOCAB: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The processed logits and the token ids [entries, GROUP] at these entries of the list."""
    listed = tl.load(groups + entries, entries < count, VOCAB // GROUP + 1)
    return process_logits(row, load_logits(row, listed, VOCAB), listed, VOCAB), token_ids(listed)


@triton.jit
def _ranks_before(x: tl.tensor, tokens: tl.tensor, cutoff: Cutoff) -> tl.tensor:
    return (x > cutoff.logit) | ((x == cutoff.logit) & (tokens < cutoff.token))
