"""Sampling from a sharded vocabulary, for sequences without top-k, top-p, min-p or a mask.

Such a sample is the token with the highest score (see sample.py), and the noise in a score depends
only on the seed, the position and the token. So each rank finds the best token in each chunk of its
shard, the ranks exchange those *candidates*, and each then picks the same best one.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.kernels.runtime.launch import (
    cdiv,
    launch_kernel,
    next_power_of_2,
    pdl_options,
    pdl_wait,
)
from nibble.kernels.sampling.row import (
    GROUP,
    Row,
    count_token,
    exponential_noise,
    load_row,
    process_logits,
    relative_prob,
    token_ids,
)
from nibble.kernels.sampling.state import SamplerInputs
from nibble.kernels.sampling.stats import CHUNK, INF, lowest_id


def find_candidates(shard: Tensor, first: int, widest: int, sampler: SamplerInputs) -> Tensor:
    """Return candidates, float32 [S, C, 2]: each a logit after the penalties, and its token.

    `shard` [S, N] has the logits of the tokens from `first` on. `widest` is the largest N of any
    rank, and decides C. A logit of +inf marks logits that are not finite.
    """
    rows, lengths, _, settings, token_state = sampler
    # Chunks are aligned to groups of tokens, which a shard need not be.
    chunks = cdiv(widest + GROUP.value - 1, GROUP.value * CHUNK.value)
    out = shard.new_empty(len(shard), chunks, 2, dtype=torch.float32)
    launch_kernel(
        _find_candidates,
        (len(shard), chunks),
        *(shard, shard.stride(0), rows, lengths, settings, token_state, out),
        FIRST=first,
        WIDTH=shard.shape[1],
        VOCAB=token_state.shape[1],
        num_warps=4,
        **pdl_options(shard.device),
    )
    return out


def sample_candidates(candidates: Tensor, sampler: SamplerInputs) -> Tensor:
    """Return what `sample.sample` does, from all ranks' contiguous candidates [ranks, S, C, 2]."""
    rows, lengths, _, settings, token_state = sampler
    ranks, num_seqs, chunks, _ = candidates.shape
    out = candidates.new_empty(num_seqs, dtype=torch.int32)
    launch_kernel(
        _sample_candidates,
        (num_seqs,),
        *(candidates, rows, lengths, settings, token_state, out),
        CHUNKS=chunks,
        COUNT=ranks * chunks,
        BLOCK=next_power_of_2(ranks * chunks),
        VOCAB=token_state.shape[1],
        num_warps=1,
        **pdl_options(candidates.device),
    )
    return out


@triton.jit(do_not_specialize_on_alignment=["rows", "lengths"])
def _find_candidates(
    shard: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    settings: tl.tensor,
    token_state: tl.tensor,
    out: tl.tensor,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    VOCAB: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    seq, chunk = tl.program_id(0), tl.program_id(1)
    pdl_wait(PDL)
    state_row = tl.load(rows + seq)
    if state_row < 0:
        return
    row = _load_row(seq, state_row, shard, stride, lengths, settings, token_state, VOCAB)
    groups = FIRST // GROUP + chunk * CHUNK + tl.arange(0, CHUNK)
    tokens = token_ids(groups)
    in_shard = (tokens >= FIRST) & (tokens < FIRST + WIDTH)
    raw = tl.load(row.logits + (tokens - FIRST), in_shard, 0.0).to(tl.float32)
    x = tl.where(tl.abs(raw) < INF, process_logits(row, raw, groups, VOCAB), INF)
    logit, token = _best(row, tl.where(in_shard, x, -INF), tokens)
    out += (seq * tl.num_programs(1) + chunk) * 2
    tl.store(out, logit)
    tl.store(out + 1, token.to(tl.float32))  # which holds it exactly


@triton.jit(do_not_specialize_on_alignment=["rows", "lengths"])
def _sample_candidates(
    candidates: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    settings: tl.tensor,
    token_state: tl.tensor,
    out: tl.tensor,
    CHUNKS: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
    VOCAB: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    seq = tl.program_id(0)
    pdl_wait(PDL)
    state_row = tl.load(rows + seq)
    if state_row < 0:
        tl.store(out + seq, 0)
        return
    row = _load_row(seq, state_row, candidates, 0, lengths, settings, token_state, VOCAB)
    index = tl.arange(0, BLOCK)
    pairs = (
        candidates + ((index // CHUNKS * tl.num_programs(0) + seq) * CHUNKS + index % CHUNKS) * 2
    )
    tokens = tl.load(pairs + 1, index < COUNT, 0.0).to(tl.int32)
    logit, token = _best(row, tl.load(pairs, index < COUNT, -INF), tokens)
    tl.store(out + seq, tl.where(logit < INF, token, -1))
    if row.has_token_state & (logit < INF):
        count_token(row, token)


@triton.jit
def _load_row(
    seq: tl.tensor,
    state_row: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    lengths: tl.tensor,
    settings: tl.tensor,
    token_state: tl.tensor,
    VOCAB: tl.constexpr,
) -> Row:
    """Describe a sequence that has no mask."""
    never = tl.zeros([], tl.int32)
    return load_row(
        seq, state_row, logits, stride, lengths, token_state, never, settings, token_state, VOCAB
    )


@triton.jit
def _best(row: Row, x: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The logit and the id of the token with the highest score. Of equals, the lowest id wins."""
    logit = tl.max(x)
    token = lowest_id(tokens, x == logit)
    if (row.inv_temperature != 0) & (tl.abs(logit) < INF):
        scores = relative_prob(row, x, logit) / exponential_noise(row, tokens)
        is_best = scores == tl.max(scores)
        token = lowest_id(tokens, is_best)
        logit = tl.max(tl.where(is_best & (tokens == token), x, -INF))
    return logit, token
