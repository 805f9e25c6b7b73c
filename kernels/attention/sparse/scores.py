"""The indexer's scores: every token's queries against the cached keys of its candidates.

As in DeepGEMM's `fp8_mqa_logits`, keys are the rows of the matmul, and the heads of a few tokens
are its columns. The sum over a token's heads then stays within a warp.
"""

import functools
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.kernels.attention.sparse.paging import Paging, cache_arguments, slot_offset
from nibble.kernels.runtime.launch import (
    cdiv,
    launch_kernel,
    next_power_of_2,
    num_sms,
    pdl_options,
    pdl_wait,
)
from nibble.kernels.runtime.target import Target, target
from nibble.kernels.sparse_specs import PagedCache, Selection, TokenRows

MAX_BLOCK_TOKENS = 16  # A program takes the sequences of its tokens one after another.
MIN_SPLITS = 32  # so that a long sequence that decodes beside a prompt still fills the GPU
MIN_PREFILL_KEYS = 1024  # of a split, to pay for loading its queries


@dataclass(frozen=True)
class ScoreTiles:
    tokens: int
    heads: int  # of a token, with padding
    keys: int
    num_stages: int


@functools.cache
def choose_tiles(
    heads: int, selection: Selection, dtype: torch.dtype, card: Target, decode_only: bool
) -> ScoreTiles:
    """Choose tiles of which two fit an SM."""
    large = card.has_async_mma and dtype.itemsize == 2
    heads, columns = next_power_of_2(heads), 256 // dtype.itemsize
    tokens = 1 if decode_only else min(max(columns // heads, 1), MAX_BLOCK_TOKENS)
    keys = max(128 if large else 128 // dtype.itemsize, selection.span * selection.by_head)
    num_stages = 3 if large and decode_only else 2 if dtype.itemsize == 2 else 1
    return ScoreTiles(tokens, max(heads, 16 // tokens), keys, num_stages)


@triton.jit
def num_candidates(lengths: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return tl.maximum(lengths - S.local, 0) // S.span


@triton.jit
def _tile_keys(tile: tl.tensor, num_keys: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """A tile's keys [keys, 1]. Those past the last, which may have no page, repeat the last."""
    return tl.minimum(tile * T.keys + tl.arange(0, T.keys)[:, None], num_keys - 1)


@triton.jit(
    do_not_specialize=["rows", "lengths", "table_stride", "first_token", "count", "min_tiles"]
)
def score_candidates(
    q: tl.tensor,
    weights: tl.tensor,
    weight_stride: int,
    cache: tl.tensor,
    page_table: tl.tensor,
    table_stride: int,
    rows: tl.tensor,
    lengths: tl.tensor,
    scores: tl.tensor,
    score_stride: int,
    first_token: int,
    count: int,
    min_tiles: int,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    S: tl.constexpr,
    T: tl.constexpr,
    P: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Score the candidates of `count` tokens from `first_token` on. See `Selection`.

    q        [tokens, HEADS, P.width]
    weights  [tokens, HEADS], with strided rows; None stands for ones
    scores   float32 [count * lists, score_stride]; a token that picks all its candidates has none

    Program (i, j) takes T.tokens tokens, and split j of the keys of each sequence among them.
    """
    COLUMNS: tl.constexpr = T.tokens * T.heads
    KEYS_EACH: tl.constexpr = S.span if S.by_head else 1
    # `by_head` has a row of scores for each column, and otherwise each token has one.
    SHARING: tl.constexpr = T.heads if S.by_head else 1
    first, columns = tl.program_id(0) * T.tokens, tl.arange(0, COLUMNS)
    owners, heads = first + columns // T.heads, columns % T.heads
    in_use, channels = (owners < count) & (heads < HEADS), tl.arange(0, BLOCK)[None, :]
    q_tokens = (first_token + owners).to(tl.int64)
    tokens = first + tl.arange(0, T.tokens * SHARING) // SHARING
    pdl_wait(PDL)
    token_rows = tl.load(rows + first_token + tokens, tokens < count, 0)
    remaining = num_candidates(tl.load(lengths + first_token + tokens, tokens < count, 0), S)
    remaining = tl.where(remaining > S.top_k, remaining, 0)
    while tl.max(remaining) > 0:
        row = tl.max(tl.where(remaining > 0, token_rows, 0))
        wanted = tl.where(token_rows == row, remaining, 0)
        remaining -= wanted
        num_keys = tl.max(wanted) * KEYS_EACH
        num_tiles = tl.cdiv(num_keys, T.keys)
        share = tl.maximum(tl.cdiv(num_tiles, tl.num_programs(1)), min_tiles)
        first_tile = tl.program_id(1) * share
        if first_tile < num_tiles:
            table_row = page_table + row.to(tl.int64) * table_stride
            pages = tl.load(table_row + (_tile_keys(first_tile, num_keys, T) >> P.entry_bits))
            q_rows = q + (q_tokens * HEADS + heads)[:, None] * P.width
            queries = tl.load(q_rows + channels, in_use[:, None] & (channels < P.width), 0.0)
            if weights is not None:
                gains = tl.load(weights + q_tokens * weight_stride + heads, in_use, 0.0)
                gains = gains.to(tl.float32)[None, :]
            for i in range(tl.minimum(share, num_tiles - first_tile)):
                tile = first_tile + i
                slots = pages * P.entries + (_tile_keys(tile, num_keys, T) & (P.entries - 1))
                keys = tl.load(cache + slot_offset(slots, P) + channels, channels < P.width, 0.0)
                # Left to Triton's pipeliner, this lookup would take half of the stages.
                pages = tl.load(table_row + (_tile_keys(tile + 1, num_keys, T) >> P.entry_bits))
                if S.by_head:
                    COUNT: tl.constexpr = T.keys // S.span
                    products = tl.dot(queries, tl.trans(keys), input_precision="ieee")
                    best = tl.max(products.reshape(COLUMNS, COUNT, S.span), 2)
                    index = tile * COUNT + tl.arange(0, COUNT)[None, :]
                    out = scores + (owners * HEADS + heads).to(tl.int64)[:, None] * score_stride
                    tl.store(out + index, best, in_use[:, None] & (index < wanted[:, None]))
                else:
                    products = tl.dot(keys, tl.trans(queries), input_precision="ieee")
                    products = tl.maximum(products, 0.0)
                    if weights is not None:
                        products *= gains
                    sums = tl.sum(products.reshape(T.keys, T.tokens, T.heads), 2)
                    index = tile * T.keys + tl.arange(0, T.keys)[:, None]
                    out = scores + tokens.to(tl.int64)[None, :] * score_stride
                    tl.store(out + index, sums, index < wanted[None, :])


def score(
    q: Tensor,
    weights: Tensor | None,
    keys: PagedCache,
    tokens: TokenRows,
    selection: Selection,
    scores: Tensor,
    chunk: range,
) -> None:
    """Fill `scores` [tokens * lists, candidates] for a `chunk` of the step's tokens."""
    heads, device = q.shape[1], q.device
    tiles = choose_tiles(heads, selection, q.dtype, target(device), tokens.decode_only)
    blocks, programs = cdiv(len(chunk), tiles.tokens), 2 * num_sms(device)
    splits = max(programs // blocks, min(MIN_SPLITS, programs // 4))
    min_tiles = cdiv(MIN_PREFILL_KEYS, tiles.keys) if blocks * splits > 2 * programs else 1
    launch_kernel(
        score_candidates,
        (blocks, splits),
        *(q, weights, 0 if weights is None else weights.stride(0), *cache_arguments(keys)),
        *(tokens.rows, tokens.lengths, scores, scores.stride(0)),
        *(chunk.start, len(chunk), min_tiles),
        HEADS=heads,
        BLOCK=max(next_power_of_2(keys.width), 16),
        S=selection,
        T=tiles,
        P=Paging.of(keys),
        num_warps=4,
        num_stages=tiles.num_stages,
        **pdl_options(device),
    )
