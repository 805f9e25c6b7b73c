"""The statistics that the first sampling kernel leaves for each chunk of the vocabulary."""

import torch
import triton
import triton.language as tl

from nibble.kernels.sampling.row import GROUP

CHUNK = tl.constexpr(32)  # groups of tokens for each program of `_sample_chunks`
INF = tl.constexpr(float("inf"))
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)

# The statistics of a chunk. Its probabilities and scores are relative to its largest logit.
MAX_LOGIT = tl.constexpr(0)  # +inf if any logit is not finite
ARGMAX = tl.constexpr(1)  # greedy rows: the lowest id with that logit, which float32 holds exactly
PROB_SUM = tl.constexpr(1)  # other rows, like the next two
MAX_SCORE = tl.constexpr(2)
SAMPLE_LOGIT = tl.constexpr(3)  # the logit of the token with the highest score
NUM_STATS = tl.constexpr(4)


@triton.jit
def load_stat(
    stats: tl.tensor,
    which: tl.constexpr,
    padding: tl.constexpr,
    VOCAB: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> tl.tensor:
    """One statistic of all of a sequence's chunks, with `padding` past the vocabulary."""
    chunks = tl.arange(0, CHUNKS)
    return tl.load(stats + which * CHUNKS + chunks, chunks * CHUNK * GROUP < VOCAB, padding)


@triton.jit
def lowest_id(tokens: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(wanted, tokens, 1 << 30))
