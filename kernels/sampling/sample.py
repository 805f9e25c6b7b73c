"""Top-k, top-p and min-p sampling in two launches, without a sort.

Tokens are sampled by the Gumbel-max trick in its exponential form: a token's score is its
probability divided by Exp(1) noise, and the highest score is the sample. `_sample_chunks` reads the
logits once, with one program for each chunk of the vocabulary, and finds each chunk's highest
score. `_sample_rows`, with one program for each sequence, finds the highest score that
passes the filters; see filters.py.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.kernels.runtime.launch import launch_kernel, pdl_options, pdl_wait
from nibble.kernels.sampling.filters import sample_filtered
from nibble.kernels.sampling.row import (
    GROUP,
    count_token,
    exponential_noise,
    load_logits,
    load_row,
    process_logits,
    relative_prob,
    token_ids,
)
from nibble.kernels.sampling.stats import (
    ARGMAX,
    CHUNK,
    INF,
    LOWEST,
    MAX_LOGIT,
    MAX_SCORE,
    NUM_STATS,
    PROB_SUM,
    SAMPLE_LOGIT,
    load_stat,
    lowest_id,
)


def sample(
    logits: Tensor,
    rows: Tensor,
    lengths: Tensor,
    masks: Tensor | None,
    settings: Tensor,
    token_state: Tensor,
) -> Tensor:
    """Sample a token, int32 [S], from each row of logits, and count it in `token_state`.

    logits   [S, V]             any float type, V contiguous; not written
    rows     [S]                int32, distinct rows of the sampling state; -1 gives token 0
    lengths  [S]                int32, the position of the token to be sampled
    masks    [S, ceil(V / 32)]  int32 bitmask of the allowed tokens; an empty one gives token 0
    settings, token_state       the sampling state; see state.py

    Logits that are not all finite give -1. The grids depend on shapes alone, and a sequence's
    token depends on no other sequence.
    """
    num_seqs, vocab = logits.shape
    chunks = triton.cdiv(vocab, GROUP.value * CHUNK.value)
    padded_chunks = triton.next_power_of_2(chunks)
    stats = logits.new_empty(num_seqs, NUM_STATS.value, padded_chunks, dtype=torch.float32)
    group_max = logits.new_empty(num_seqs, padded_chunks, CHUNK.value, dtype=torch.float32)
    groups = torch.empty_like(group_max, dtype=torch.int32)
    out = logits.new_empty(num_seqs, dtype=torch.int32)
    bits = token_state if masks is None else masks.contiguous()  # avoids a second variant
    inputs = (logits, logits.stride(0), rows, lengths, bits, int(masks is not None))
    shared = (*inputs, settings, token_state, stats, group_max)
    options = {"VOCAB": vocab, "CHUNKS": padded_chunks, **pdl_options(logits.device)}
    launch_kernel(_sample_chunks, (num_seqs, chunks), *shared, num_warps=4, **options)
    launch_kernel(_sample_rows, (num_seqs,), *shared, groups, out, num_warps=16, **options)
    return out


@triton.jit(do_not_specialize=["has_masks"], do_not_specialize_on_alignment=["rows", "lengths"])
def _sample_chunks(
    logits: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    masks: tl.tensor,
    has_masks: tl.tensor,
    settings: tl.tensor,
    token_state: tl.tensor,
    stats: tl.tensor,
    group_max: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNKS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Reduce a chunk into stats [S, NUM_STATS, CHUNKS] and group_max [S, CHUNKS, CHUNK]."""
    seq, chunk = tl.program_id(0), tl.program_id(1)
    pdl_wait(PDL)
    state_row = tl.load(rows + seq)
    if state_row < 0:
        return
    row = load_row(
        seq, state_row, logits, stride, lengths, masks, has_masks, settings, token_state, VOCAB
    )
    groups = chunk * CHUNK + tl.arange(0, CHUNK)
    tokens = token_ids(groups)
    raw = load_logits(row, groups, VOCAB)
    x = tl.where(tl.abs(raw) < INF, process_logits(row, raw, groups, VOCAB), INF)
    largest = tl.max(x, 1)
    max_logit = tl.max(largest)
    stats += seq * NUM_STATS * CHUNKS + chunk
    tl.store(stats + MAX_LOGIT * CHUNKS, max_logit)
    if row.inv_temperature == 0:
        tl.store(stats + ARGMAX * CHUNKS, lowest_id(tokens, x == max_logit).to(tl.float32))
    elif max_logit < INF:
        tl.store(group_max + seq * CHUNKS * CHUNK + groups, largest)
        if row.top_k == 0:  # With top-k, noise for the whole row would be wasted.
            probs = relative_prob(row, x, tl.maximum(max_logit, LOWEST))
            scores = probs / exponential_noise(row, tokens)
            score = tl.max(scores)
            tl.store(stats + PROB_SUM * CHUNKS, tl.sum(probs))
            tl.store(stats + MAX_SCORE * CHUNKS, score)
            tl.store(stats + SAMPLE_LOGIT * CHUNKS, tl.max(tl.where(scores == score, x, -INF)))


@triton.jit(do_not_specialize=["has_masks"], do_not_specialize_on_alignment=["rows", "lengths"])
def _sample_rows(
    logits: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    masks: tl.tensor,
    has_masks: tl.tensor,
    settings: tl.tensor,
    token_state: tl.tensor,
    stats: tl.tensor,
    group_max: tl.tensor,
    groups: tl.tensor,
    out: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNKS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Write one sequence's token to out [S]. groups [S, CHUNKS * CHUNK] is scratch space."""
    seq = tl.program_id(0)
    pdl_wait(PDL)
    state_row = tl.load(rows + seq)
    if state_row < 0:
        tl.store(out + seq, 0)
        return
    row = load_row(
        seq, state_row, logits, stride, lengths, masks, has_masks, settings, token_state, VOCAB
    )
    stats += seq * NUM_STATS * CHUNKS
    chunk_max = load_stat(stats, MAX_LOGIT, -INF, VOCAB, CHUNKS)
    chunk_argmax = load_stat(stats, ARGMAX, 0.0, VOCAB, CHUNKS)
    max_logit = tl.max(chunk_max)
    if tl.abs(max_logit) == INF:
        tl.store(out + seq, tl.where(max_logit > 0, -1, 0))
        return
    if row.inv_temperature == 0:
        token = lowest_id(chunk_argmax.to(tl.int32), chunk_max == max_logit)
    else:
        start = seq * CHUNKS * CHUNK
        token = sample_filtered(
            row, chunk_max, stats, group_max + start, groups + start, VOCAB, CHUNKS
        )
    tl.store(out + seq, token)
    if row.has_token_state:
        count_token(row, token)
