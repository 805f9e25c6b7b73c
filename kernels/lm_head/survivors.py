"""Finds the *survivors*: the tokens whose exact logits could change what the sampler picks.

The bias, the penalties and the mask keep the order of a token's possible logits, so the sampler's
own code applies them to the bounds. The lower bounds then give each sequence a cutoff, and a token
survives if its upper bound reaches it:

    greedy             the largest lower bound
    top-k, min-p       the least logit that the filters could keep; top-p then sees only those
    plain temperature  as for greedy, or else the largest lower bound with its Gumbel noise added
    top-p alone        none: it needs the sum over all tokens

A shard's cutoff is at most the whole vocabulary's, so tensor-parallel ranks need not communicate.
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
from nibble.kernels.runtime.workspace import Workspace, is_last_block
from nibble.kernels.sampling.filters import kth_largest
from nibble.kernels.sampling.row import (
    GROUP,
    Row,
    exponential_noise,
    load_row,
    process_logits,
    token_ids,
)
from nibble.kernels.sampling.state import SamplerInputs
from nibble.kernels.sampling.stats import CHUNK, INF, LOWEST
from nibble.kernels.specs import HUGE_LOGIT

_NUM_WARPS = 8  # On an H100, 4 are slower for one sequence, and 16 for many.
_TRUSTED_BELOW = tl.constexpr(HUGE_LOGIT)  # With a larger bound, a sum may have overflowed.
_UNSPECIALIZED = {
    "do_not_specialize": ["first", "n", "has_masks"],
    "do_not_specialize_on_alignment": ["rows", "lengths"],
}


def list_survivors(
    lower: Tensor, upper: Tensor, first: int, sampler: SamplerInputs, workspace: Workspace
) -> Tensor:
    """List the survivors of any sequence, given bounds [S, N] for the tokens from `first` on.

    The result is int32 [1 + N]: their count, and then their columns of the bounds, in any order.
    """
    (num_seqs, n), vocab = lower.shape, sampler.token_state.shape[1]
    width = GROUP.value * CHUNK.value
    grid = num_seqs, cdiv(first + n, width) - first // width
    chunks = next_power_of_2(cdiv(vocab, width))
    listed, is_listed = (lower.new_empty(size, dtype=torch.int32) for size in (1 + n, n))
    cutoffs = lower.new_empty(num_seqs, 2, dtype=torch.float32)
    maxima = cutoffs.new_empty(num_seqs, chunks * (CHUNK.value + 1))
    rows, lengths, masks, settings, token_state = sampler
    bits = token_state if masks is None else masks.contiguous()  # avoids a second variant
    shared = lower, first, n, rows, lengths, bits, int(masks is not None), settings, token_state
    outputs = cutoffs, listed, is_listed
    options = {"VOCAB": vocab, "num_warps": _NUM_WARPS, **pdl_options(lower.device)}
    scratch = maxima, workspace.counters
    launch_kernel(_find_cutoffs, grid, *shared, *outputs, *scratch, CHUNKS=chunks, **options)
    launch_kernel(_list_survivors, grid, *shared, *outputs, upper, **options)
    return listed


@triton.jit(**_UNSPECIALIZED)
def _find_cutoffs(
    lower: tl.tensor,
    first: tl.tensor,
    n: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    masks: tl.tensor,
    has_masks: tl.tensor,
    settings: tl.tensor,
    token_state: tl.tensor,
    cutoffs: tl.tensor,
    listed: tl.tensor,
    is_listed: tl.tensor,
    maxima: tl.tensor,
    arrivals: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNKS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Write cutoffs [S, 2], for logits without and with noise, and empty the list.

    Each program leaves the maxima of a chunk in `maxima`, and a sequence's last one reduces them.
    """
    seq, chunk, chunks = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    groups, columns, in_shard = _chunk_of_shard(first, n)
    pdl_wait(PDL)
    if seq == 0:
        tl.store(listed, 0, chunk == 0)
        tl.store(is_listed + columns, 0, in_shard)
    state_row = tl.load(rows + seq)
    if state_row < 0:
        return
    row = load_row(
        seq, state_row, lower, n, lengths, masks, has_masks, settings, token_state, VOCAB
    )
    raw = tl.load(row.logits + columns, in_shard, INF).to(tl.float32)
    x = tl.where(tl.abs(raw) < _TRUSTED_BELOW, process_logits(row, raw, groups, VOCAB), -INF)
    noisy_max = maxima + seq * CHUNKS * (CHUNK + 1)
    group_max = noisy_max + CHUNKS
    tl.store(group_max + chunk * CHUNK + tl.arange(0, CHUNK), tl.max(x, 1))
    if _is_plain_temperature(row):
        tl.store(noisy_max + chunk, tl.max(_add_noise(row, x, groups)))
    if not is_last_block(arrivals + seq, chunks):
        return

    ids = tl.arange(0, CHUNKS * CHUNK)
    largest = tl.load(group_max + ids, ids < chunks * CHUNK, -INF, cache_modifier=".cg")
    cutoff, noisy_cutoff = tl.max(largest), tl.full([], INF, tl.float32)
    if _is_plain_temperature(row):
        each = tl.arange(0, CHUNKS)
        best = tl.max(tl.load(noisy_max + each, each < chunks, -INF, cache_modifier=".cg"))
        # The sampler compares probabilities over noise, which rounds differently. The margin is
        # far more than either form's rounding.
        noisy_cutoff = best - (2.0**-7 / row.inv_temperature + 2.0**-20 * tl.abs(best))
    elif row.inv_temperature != 0:
        min_logit = tl.maximum(cutoff - row.min_p_gap, LOWEST)
        if row.top_k > 0:  # k groups reach the k-th largest group maximum, so k tokens do.
            min_logit = kth_largest(row, largest, None, min_logit, cutoff, VOCAB)
        cutoff = min_logit
    tl.store(cutoffs + 2 * seq, cutoff)
    tl.store(cutoffs + 2 * seq + 1, noisy_cutoff)


@triton.jit(**_UNSPECIALIZED)
def _list_survivors(
    lower: tl.tensor,
    first: tl.tensor,
    n: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    masks: tl.tensor,
    has_masks: tl.tensor,
    settings: tl.tensor,
    token_state: tl.tensor,
    cutoffs: tl.tensor,
    listed: tl.tensor,
    is_listed: tl.tensor,
    upper: tl.tensor,
    VOCAB: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Append one sequence's survivors in one chunk to the list, unless another sequence has."""
    seq = tl.program_id(0)
    groups, columns, in_shard = _chunk_of_shard(first, n)
    pdl_wait(PDL)
    state_row = tl.load(rows + seq)
    if state_row < 0:
        return
    row = load_row(
        seq, state_row, lower, n, lengths, masks, has_masks, settings, token_state, VOCAB
    )
    low = tl.load(row.logits + columns, in_shard, 0.0).to(tl.float32)
    high = tl.load(upper + seq * n + columns, in_shard, 0.0).to(tl.float32)
    # The sampler must see a logit that is not finite, even for a token that it could never pick.
    trusted = (tl.abs(low) < _TRUSTED_BELOW) & (tl.abs(high) < _TRUSTED_BELOW)
    low, high = process_logits(row, low, groups, VOCAB), process_logits(row, high, groups, VOCAB)
    matters = high >= tl.load(cutoffs + 2 * seq)
    if _is_plain_temperature(row):
        matters |= _add_noise(row, high, groups) >= tl.load(cutoffs + 2 * seq + 1)
    # Where the bounds meet, as for a masked token, the upper one already gives the exact result.
    survives = in_shard & (~trusted | (matters & (low < high)))
    if tl.max(survives.to(tl.int32)) != 0:
        is_new = survives & (tl.atomic_or(is_listed + columns, 1, survives, sem="relaxed") == 0)
        ends = tl.cumsum(tl.ravel(is_new).to(tl.int32), 0)
        before = tl.atomic_add(listed, tl.max(ends), sem="relaxed")
        tl.store(listed + before + ends, tl.ravel(columns), tl.ravel(is_new))


@triton.jit
def _chunk_of_shard(first: tl.tensor, n: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's groups of the vocabulary, their tokens' columns, and which of those exist."""
    groups = (first // (CHUNK * GROUP) + tl.program_id(1)) * CHUNK + tl.arange(0, CHUNK)
    columns = token_ids(groups) - first
    return groups, columns, (columns >= 0) & (columns < n)


@triton.jit
def _is_plain_temperature(row: Row) -> tl.tensor:
    unfiltered = (row.top_k == 0) & (row.top_p >= 1) & (row.min_p_gap == INF)
    return (row.inv_temperature != 0) & unfiltered


@triton.jit
def _add_noise(row: Row, x: tl.tensor, groups: tl.tensor) -> tl.tensor:
    """Add Gumbel noise to processed logits. The sampler picks the largest of these."""
    return x - tl.log(exponential_noise(row, token_ids(groups))) / row.inv_temperature
