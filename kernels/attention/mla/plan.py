"""Decides on the device which sequences are expanded, and how both forms are split over the GPU.

A CUDA graph replays the same launches for any lengths, so each kernel derives this plan from the
lengths for itself, before its PDL wait. Its vectors have an entry for each sequence.

Sequences with many new tokens are expanded, as long as their keys fit in `capacity` tiles. Those
tiles are numbered through all such sequences, and are expanded and attended to in chunks, each of
which fills the expansion buffer once. All other sequences are absorbed.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

TILE = tl.constexpr(128)  # keys in a tile of the expansion buffer, and queries in a work tile
_CHEAP_SPLITS = tl.constexpr(64)  # Past this many, a split of one tile costs more than it saves.
# These change from step to step, in value or in alignment, so Triton must not specialize on them.
STEP_ARGUMENTS = ["query_start_loc", "seq_lens", "num_seqs", "capacity"]
PAGING_ARGUMENTS = ["table_rows", "page_table", "row_stride"]


@dataclass(frozen=True)
class Policy:
    """The compile-time constants of the plan."""

    block_seqs: int  # at least the number of sequences, and a power of two
    absorbed_rows: int  # query rows of an absorbed program; a row is one head of one token
    absorbed_keys: int  # keys in its KV tiles
    absorbed_budget: int  # Absorbed sequences are split until there are this many programs.
    min_expanded_len: int  # the fewest new tokens for which a sequence is expanded
    chunk_tiles: int  # the size of the expansion buffer
    expanded_budget: int  # Expanded sequences are split until there are this many work tiles,
    min_split_tiles: int  # but no split has fewer KV tiles than this, on average.


class Step(NamedTuple):
    starts: Any  # each sequence's first token
    query_lens: Any
    seq_lens: Any
    expanded: Any  # bool


@triton.jit
def load_step(
    query_start_loc: tl.tensor, seq_lens: tl.tensor, num_seqs: int, capacity: int, P: tl.constexpr
) -> Step:
    """Load the sequences' lengths, and choose each one's form."""
    seqs = tl.arange(0, P.block_seqs)
    starts = tl.load(query_start_loc + seqs, seqs < num_seqs, 0)
    query_lens = tl.load(query_start_loc + seqs + 1, seqs < num_seqs, 0) - starts
    lengths = tl.load(seq_lens + seqs, seqs < num_seqs, 0)
    expanded = (query_lens >= P.min_expanded_len) & (capacity > 0)
    if capacity > 0:
        expanded &= tl.cumsum(tl.where(expanded, tl.cdiv(lengths, TILE), 0)) <= capacity
    return Step(starts, query_lens, lengths, expanded)


@triton.jit
def _share(budget: tl.constexpr, kv_tiles: tl.tensor, query_tiles: tl.tensor) -> tl.tensor:
    """How many splits each query tile gets of `budget`, by its share of all the work."""
    total = tl.minimum(tl.sum(kv_tiles.to(tl.int64) * query_tiles), 2**31 - 1).to(tl.int32)
    return kv_tiles * budget // tl.maximum(total, 1)


@triton.jit
def plan_absorbed(step: Step, P: tl.constexpr, G: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each sequence's number of absorbed tokens, and the splits of its keys."""
    query_lens = tl.where(step.expanded, 0, step.query_lens)
    kv_tiles = tl.cdiv(step.seq_lens, P.absorbed_keys)
    splits = _share(P.absorbed_budget, kv_tiles, tl.cdiv(query_lens * G.heads, P.absorbed_rows))
    # Merging takes time too, so these are the fewest splits that are no longer.
    split_tiles = tl.cdiv(kv_tiles, tl.maximum(splits, 1))
    split_tiles = tl.maximum(split_tiles, tl.where(kv_tiles < _CHEAP_SPLITS, 1, 2))
    return query_lens, tl.maximum(tl.cdiv(kv_tiles, split_tiles), 1)


@triton.jit
def plan_expanded(step: Step, P: tl.constexpr, G: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each sequence's number of expanded tokens, and the splits of its keys."""
    query_lens = tl.where(step.expanded, step.query_lens, 0)
    kv_tiles = tl.cdiv(step.seq_lens - query_lens // 2, TILE)  # what a query sees on average
    splits = _share(P.expanded_budget, kv_tiles, tl.cdiv(query_lens, TILE) * G.heads)
    return query_lens, tl.maximum(tl.minimum(splits, kv_tiles // P.min_split_tiles), 1)


@triton.jit
def locate(counts: tl.tensor, ends: tl.tensor, item: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The sequence that has an item, and the item's index there. `ends` is cumsum(counts)."""
    earlier = ends <= item
    return tl.sum(earlier.to(tl.int32)), item - tl.sum(tl.where(earlier, counts, 0))


@triton.jit
def entry(values: tl.tensor, seq: tl.tensor) -> tl.tensor:
    """values[seq]"""
    return tl.sum(tl.where(tl.arange(0, values.shape[0]) == seq, values, 0))


@triton.jit
def sum_before(values: tl.tensor, seq: tl.tensor) -> tl.tensor:
    """sum(values[:seq])"""
    return tl.sum(tl.where(tl.arange(0, values.shape[0]) < seq, values, 0))


@triton.jit
def locate_many(ends: tl.tensor, items: tl.tensor) -> tl.tensor:
    """The sequence that has each item, or the last one for items past the end."""
    seqs = tl.sum((ends[None, :] <= items[:, None]).to(tl.int32), 1)
    return tl.minimum(seqs, ends.shape[0] - 1)
