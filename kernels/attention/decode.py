"""Everything for sequences with one new token, in one launch."""

import triton
import triton.language as tl

from nibble.kernels.arrival import arrives_last
from nibble.kernels.attention.heads import load_factors, load_heads, prepare
from nibble.kernels.attention.tile import (
    NO_PEAK,
    absorb,
    find_pages,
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
    peak = tl.full([rows.shape[0]], NO_PEAK, tl.float32)
    weight = tl.zeros_like(peak)
    mix = tl.full([rows.shape[0], G.main.block], 0, tl.float32)
    for start in range(0, splits, MERGED_AT_ONCE):
        split = start + tl.arange(0, MERGED_AT_ONCE)[None, :]
        index, real = split * stride + rows[:, None], split < splits
        places = results + index[:, :, None] * G.main.block + channels
        parts = tl.load(places, real[:, :, None], 0.0, cache_modifier=".cg")
        log = tl.load(logs + index, real, -float("inf"), cache_modifier=".cg")
        higher = tl.maximum(peak, tl.max(log, 1))
        shares, fade = tl.exp2(log - higher[:, None]), tl.exp2(peak - higher)
        mix = mix * fade[:, None] + tl.sum(parts * shares[:, :, None], 1)
        peak, weight = higher, weight * fade + tl.sum(shares, 1)
    return mix * (1.0 / weight)[:, None]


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
    table_row = page_table + tl.load(table_rows + seq, seq < num_seqs, 0).to(tl.int64) * row_stride
    token = tl.load(query_starts + seq, decode_rows == 0, seq).to(tl.int64)
    position, slot = tl.load(positions + token), tl.load(slots + token)
    split = item - tl.sum(tl.where(earlier, all_splits, 0))
    first_result = tl.sum(tl.where(earlier & (all_splits > 1), all_splits, 0))
    first_tile, tiles = _tile_range(length, KEYS, G)
    splits = _count_splits(tiles, total, budget, TILE_COST)
    last_tile = first_tile + tiles * (split + 1) // splits - 1
    first_tile += tiles * split // splits
    low, live = first_visible(length - 1, G), length > 0
    bounds = low, length - 2  # the cached keys

    kv_head, first_row = head_block // PER_GROUP, head_block % PER_GROUP * ROWS
    cache += kv_head * G.head_stride
    any_cached = low <= length - 2
    last_pages = find_pages(table_row, last_tile, bounds, any_cached, KEYS, G)
    pages = find_pages(table_row, first_tile, bounds, any_cached, KEYS, G)
    heads, real = _own_heads(kv_head, first_row + tl.arange(0, ROWS), G)
    peak, weight, mix = start_softmax(sinks, heads, real & (split == 0), G)
    # Every row takes its own copy of the new token, which saves passing it between warps.
    copies = tl.zeros([ROWS, 1], tl.int32)
    turns = tl.where(live, position, copies)
    q_factors = load_factors(table, turns, q_norm, MAIN)
    k_factors = load_factors(table, turns, k_norm, MAIN)
    second_factors = load_factors(table, turns, None, SECOND)
    first, second = load_tile(cache, last_pages, last_tile, bounds, G)
    # Not a mask of the loads: Triton would wait for the keys before it asks for the values.
    first, second = tl.where(any_cached, first, 0.0), tl.where(any_cached, second, 0.0)

    wait_for_inputs(PDL)
    places = (q + token * q_token_stride + heads.to(tl.int64) * q_head_stride)[:, None]
    raw_q = load_heads(places, real[:, None] & live, MAIN)
    raw_k = load_heads(k + token * k_token_stride + kv_head * k_head_stride + copies, live, MAIN)
    raw_v = load_heads(v + token * v_token_stride + kv_head * v_head_stride + copies, live, SECOND)
    raw_tails = load_heads(places + MAIN.width, real[:, None] & live & G.latent, SECOND)
    queries = prepare(raw_q, q_factors, q_norm, G.eps, MAIN)
    tails = prepare(raw_tails, second_factors, None, G.eps, SECOND)
    new_first = prepare(raw_k, k_factors, k_norm, G.eps, MAIN)
    new_second = prepare(raw_v, second_factors, None, G.eps, SECOND)
    writes = (slot >= 0) & (decode_rows > 0) & (split == 0) & (first_row == 0)
    only_one = tl.arange(0, ROWS)[:, None] == 0
    store_token(cache + copies, slot, new_first, new_second, writes & only_one, G)

    own = tl.sum(queries.to(tl.float32) * new_first.to(tl.float32), 1)
    if G.tail.width > 0:
        own += tl.sum(tails.to(tl.float32) * new_second.to(tl.float32), 1)
    own = tl.where(split == 0, own * G.scale, -float("inf"))
    higher = tl.maximum(peak, own)
    share = tl.exp2(own - higher)
    peak, weight = higher, weight * tl.exp2(peak - higher) + share
    mix = share[:, None] * (new_first if G.latent else new_second).to(tl.float32)

    keys = last_tile * KEYS + tl.arange(0, KEYS)[None, :]
    scores = score(queries, tails, first, second, G)
    scores = tl.where((keys >= low) & (keys < length - 1), scores, -float("inf"))
    peak, weight, mix = absorb(peak, weight, mix, scores, first, second, G)
    if first_tile < last_tile:
        for tile in range(first_tile, last_tile):
            older, other = load_tile(cache, pages, tile, bounds, G)
            pages = find_pages(table_row, tile + 1, bounds, True, KEYS, G)
            scores = score(queries, tails, older, other, G)
            if G.window > 0:
                visible = tile * KEYS + tl.arange(0, KEYS)[None, :] >= low
                scores = tl.where(visible, scores, -float("inf"))
            peak, weight, mix = absorb(peak, weight, mix, scores, older, other, G)
    weight = tl.maximum(weight, 1e-30)  # a split may have no keys
    mix *= (1.0 / weight)[:, None]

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
