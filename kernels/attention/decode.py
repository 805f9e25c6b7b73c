"""Everything for sequences with one new token, in one launch."""

import triton
import triton.language as tl

from nibble.kernels.arrival import arrives_last
from nibble.kernels.attention.heads import load_factors, load_heads, prepare
from nibble.kernels.attention.tile import (
    NO_PEAK,
    absorb,
    first_visible,
    load_tile,
    score,
    start_softmax,
    store_heads,
    store_token,
)
from nibble.kernels.launch import wait_for_inputs

MERGED_AT_ONCE = tl.constexpr(8)


@triton.jit
def _tile_range(lengths: tl.tensor, KEYS: tl.constexpr, G: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The first tile that the new token sees, and how many. Padding has one, with no keys."""
    last = tl.maximum(lengths - 1, 0)
    first = first_visible(last, G) // KEYS
    return first, last // KEYS + 1 - first


@triton.jit
def _count_splits(
    tiles: tl.tensor, total: tl.tensor, budget: int, TILE_COST: tl.constexpr
) -> tl.tensor:
    """A sequence's share of `budget` programs, by its share of the tiles.

    One program merges the splits, so past the root of tiles * TILE_COST more of them only slow it.
    """
    useful = tl.minimum(tl.sqrt(tiles.to(tl.float32) * TILE_COST).to(tl.int32), tiles)
    return tl.maximum(tl.minimum(tiles * budget // tl.maximum(total, 1), useful), 1)


@triton.jit
def _own_heads(kv_head: tl.tensor, rows: tl.tensor, G: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The query heads at some rows of a KV head's group, and which of them this rank holds."""
    heads = kv_head * G.group - G.offset + rows
    return heads, (rows < G.group) & (heads >= 0) & (heads < G.heads)


@triton.jit
def _merge(
    results: tl.tensor,
    logs: tl.tensor,
    splits: tl.tensor,
    stride: int,
    rows: tl.tensor,
    G: tl.constexpr,
) -> tl.tensor:
    """The mean of some rows' results over the splits, in order, each weighted by 2 ** its log."""
    channels = tl.arange(0, G.main.block)[None, None, :]
    peak = tl.full([rows.shape[0], 1], NO_PEAK, tl.float32)
    weight = tl.zeros_like(peak)
    mix = tl.full([rows.shape[0], G.main.block], 0, tl.float32)
    for start in range(0, splits, MERGED_AT_ONCE):
        split = start + tl.arange(0, MERGED_AT_ONCE)[:, None, None]
        index, real = split * stride + rows[None, :, None], split < splits
        part = tl.load(results + index * G.main.block + channels, real, 0.0, cache_modifier=".cg")
        log = tl.load(logs + index, real, -float("inf"), cache_modifier=".cg")
        higher = tl.maximum(peak, tl.max(log, 0))
        shares, fade = tl.exp2(log - higher[None, :, :]), tl.exp2(peak - higher)
        mix = mix * fade + tl.sum(part * shares, 0)
        peak, weight = higher, weight * fade + tl.sum(shares, 0)
    return mix * (1.0 / weight)


@triton.jit(
    do_not_specialize=[
        "query_starts",
        "seq_lens",
        "table_rows",
        "page_table",
        "row_stride",
        "positions",
        "slots",
        "num_seqs",
        "decode_rows",
        "budget",
    ]
)
def attend_decode(
    q: tl.tensor,
    q_token_stride: int,
    q_head_stride: int,
    k: tl.tensor,
    k_token_stride: int,
    k_head_stride: int,
    v: tl.tensor,
    v_token_stride: int,
    v_head_stride: int,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    table: tl.tensor,
    sinks: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    query_starts: tl.tensor,
    seq_lens: tl.tensor,
    table_rows: tl.tensor,
    page_table: tl.tensor,
    row_stride: int,
    positions: tl.tensor,
    slots: tl.tensor,
    num_seqs: int,
    decode_rows: int,
    budget: int,
    results: tl.tensor,
    counters: tl.tensor,
    SEQS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    KEPT_ROWS: tl.constexpr,
    MERGED_ROWS: tl.constexpr,
    G: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Norms and turns q and k, caches k and v, and attends, for sequences with one token.

    q [T, heads, width]; k, v [T, kv_heads, width]; for a latent cache `v` is the tail.
    decode_rows  T if the step only decodes, and padding gives zeros. In a mixed step 0: the cache
                 is written already, and other sequences are left alone.
    results      float32 scratch: [budget, head blocks, KEPT_ROWS, main block], then a log a row.

    A program takes ROWS query heads of a KV head, and one split of a sequence's keys. Each program
    works out the same splits from the lengths, so the grid, (sequences + budget) * head blocks,
    depends on shapes alone. The last split to finish merges them all in a fixed order.

    A program loads the last of its tiles before it waits for q, so the kernel just before this one
    must not write the cache. The new token joins that tile in registers.
    """
    MAIN: tl.constexpr = G.main
    SECOND: tl.constexpr = G.second
    PER_GROUP: tl.constexpr = (G.group + ROWS - 1) // ROWS
    HEAD_BLOCKS: tl.constexpr = G.kv_heads * PER_GROUP
    # The bytes of a tile over those of a split's result.
    TILE_COST: tl.constexpr = KEYS * G.token_elements / (2 * KEPT_ROWS * MAIN.block)
    head_block, item = tl.program_id(0) % HEAD_BLOCKS, tl.program_id(0) // HEAD_BLOCKS

    seqs = tl.arange(0, SEQS)
    lengths = tl.load(seq_lens + seqs, seqs < num_seqs, 0)
    mixed = (seqs < num_seqs) & (decode_rows == 0)
    counts = tl.load(query_starts + seqs + 1, mixed, 0) - tl.load(query_starts + seqs, mixed, 0)
    taken = (counts == 1) | (seqs < decode_rows)
    _, all_tiles = _tile_range(lengths, KEYS, G)
    total = tl.sum(tl.where(taken & (lengths > 0), all_tiles, 0))
    all_splits = tl.where(taken, _count_splits(all_tiles, total, budget, TILE_COST), 0)
    earlier = tl.cumsum(all_splits) <= item
    seq = tl.sum(earlier.to(tl.int32))
    if seq == SEQS:
        if tl.program_id(0) == 0:  # one program is enough to keep the chain of launches in order
            wait_for_inputs(PDL)
        return

    length = tl.load(seq_lens + seq, seq < num_seqs, 0)
    pages = page_table + tl.load(table_rows + seq, seq < num_seqs, 0).to(tl.int64) * row_stride
    token = tl.load(query_starts + seq, decode_rows == 0, seq).to(tl.int64)
    position, slot = tl.load(positions + token), tl.load(slots + token)
    split = item - tl.sum(tl.where(earlier, all_splits, 0))
    first_result = tl.sum(tl.where(earlier & (all_splits > 1), all_splits, 0))
    first_tile, tiles = _tile_range(length, KEYS, G)
    splits = _count_splits(tiles, total, budget, TILE_COST)
    last_tile = first_tile + tiles * (split + 1) // splits - 1
    first_tile += tiles * split // splits
    low, live = first_visible(length - 1, G), length > 0

    kv_head, first_row = head_block // PER_GROUP, head_block % PER_GROUP * ROWS
    cache += kv_head * G.head_stride
    first, second = load_tile(cache, pages, last_tile, low, length - 2, KEYS, G)
    heads, real = _own_heads(kv_head, first_row + tl.arange(0, ROWS), G)
    peak, weight, mix = start_softmax(sinks, heads, real & (split == 0), G)
    position = tl.where(live, position, 0)
    q_factors = load_factors(table, position, q_norm, MAIN)
    k_factors = load_factors(table, position, k_norm, MAIN)
    second_factors = load_factors(table, position, None, SECOND)

    wait_for_inputs(PDL)
    places = (q + token * q_token_stride + heads.to(tl.int64) * q_head_stride)[:, None]
    raw_q = load_heads(places, real[:, None] & live, MAIN)
    raw_k = load_heads(k + token * k_token_stride + kv_head * k_head_stride, live, MAIN)
    raw_v = load_heads(v + token * v_token_stride + kv_head * v_head_stride, live, SECOND)
    raw_tails = load_heads(places + MAIN.width, real[:, None] & live & G.latent, SECOND)
    queries = prepare(raw_q, q_factors, q_norm, G.eps, MAIN)
    tails = prepare(raw_tails, second_factors, None, G.eps, SECOND)
    new_first = prepare(raw_k, k_factors, k_norm, G.eps, MAIN)
    new_second = prepare(raw_v, second_factors, None, G.eps, SECOND)
    writes = (slot >= 0) & (decode_rows > 0) & (split == 0) & (first_row == 0)
    store_token(cache, slot, new_first, new_second, writes, G)

    keys = last_tile * KEYS + tl.arange(0, KEYS)
    first = tl.where(keys[:, None] == length - 1, new_first, first)
    if SECOND.width > 0:
        second = tl.where(keys[:, None] == length - 1, new_second, second)
    visible = ((keys >= low) & (keys < length))[None, :]
    scores = tl.where(visible, score(queries, tails, first, second, G), -float("inf"))
    peak, weight, mix = absorb(peak, weight, mix, scores, first, second, G)
    if first_tile < last_tile:
        for tile in range(first_tile, last_tile):
            older, other = load_tile(cache, pages, tile, low, length - 2, KEYS, G)
            scores = score(queries, tails, older, other, G)
            if G.window > 0:
                visible = tile * KEYS + tl.arange(0, KEYS)[None, :] >= low
                scores = tl.where(visible, scores, -float("inf"))
            peak, weight, mix = absorb(peak, weight, mix, scores, older, other, G)
    mix *= (1.0 / tl.maximum(weight, 1e-30))[:, None]

    if splits == 1:
        store_heads(out, token, heads, mix, real, G)
        return
    STRIDE: tl.constexpr = HEAD_BLOCKS * KEPT_ROWS
    base = first_result * STRIDE + head_block * KEPT_ROWS
    logs = results + budget * (STRIDE * MAIN.block) + base
    results += base * MAIN.block
    kept, index = tl.arange(0, ROWS) < KEPT_ROWS, split * STRIDE + tl.arange(0, ROWS)
    channels = tl.arange(0, MAIN.block)[None, :]
    tl.store(results + index[:, None] * MAIN.block + channels, mix, kept[:, None])
    tl.store(logs + index, peak + tl.log2(weight), kept)
    if arrives_last(counters + first_result * HEAD_BLOCKS + head_block, splits):
        for start in range(0, KEPT_ROWS, MERGED_ROWS):
            rows = start + tl.arange(0, MERGED_ROWS)
            merged_heads, merged_real = _own_heads(kv_head, first_row + rows, G)
            merged = _merge(results, logs, splits, STRIDE, rows, G)
            store_heads(out, token, merged_heads, merged, merged_real, G)
