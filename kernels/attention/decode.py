"""Everything for sequences with one new token, in one launch."""

import triton
import triton.language as tl

from nibble.kernels.attention.fp8 import (
    as_cached,
    as_queries,
    from_planes,
    load_units,
    to_planes,
    widen,
)
from nibble.kernels.attention.heads import load_factors, load_heads, prepare
from nibble.kernels.attention.tile import (
    absorb,
    find_pages,
    first_visible,
    load_tile,
    score,
    start_softmax,
    store_heads,
    store_token,
)
from nibble.kernels.runtime.launch import pdl_wait
from nibble.kernels.runtime.workspace import is_last_block

FAN = tl.constexpr(8)  # splits that one program merges


@triton.jit
def _tile_range(lengths: tl.tensor, KEYS: tl.constexpr, G: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The first tile that the new token sees, and how many. Padding has one, with no keys."""
    last = tl.maximum(lengths - 1, 0)
    first = first_visible(last, G) // KEYS
    return first, last // KEYS + 1 - first


@triton.jit
def _count_splits(
    tiles: tl.tensor, total: tl.tensor, budget: int, ROUNDS: tl.constexpr
) -> tl.tensor:
    """A sequence's share of `budget` programs, by its share of the tiles."""
    # A second round of merging takes about as long as three tiles.
    useful = tl.minimum(tl.maximum(tl.minimum(tiles, FAN), tiles // 3), FAN**ROUNDS)
    splits = tl.maximum(tl.minimum(tiles * budget // tl.maximum(total, 1), useful), 1)
    if ROUNDS > 2:  # a third is not worth a few more splits
        splits = tl.where(splits < 14 * FAN, tl.minimum(splits, FAN * FAN), splits)
    return splits


@triton.jit
def _own_heads(kv_head: tl.tensor, rows: tl.tensor, G: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The query heads at some rows of a KV head's group, and which of them this rank holds."""
    heads = kv_head * G.group - G.offset + rows
    return heads, (rows < G.group) & (heads >= 0) & (heads < G.heads)


@triton.jit
def _merge(
    results: tl.tensor,
    logs: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    stride: tl.tensor,
    G: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The mean of `count` results, each weighted by 2 ** its log, and the log of their weight."""
    members = tl.arange(0, FAN)[None, :]
    index, real = rows[:, None] + members * stride, members < count
    places = results + index[:, :, None] * G.main.block + tl.arange(0, G.main.block)[None, None, :]
    parts = tl.load(places, real[:, :, None], 0.0, cache_modifier=".cg")
    log = tl.load(logs + index, real, -float("inf"), cache_modifier=".cg")
    peak = tl.max(log, 1)
    shares = tl.exp2(log - peak[:, None])
    weight = tl.sum(shares, 1)
    return tl.sum(parts * shares[:, :, None], 1) * (1.0 / weight)[:, None], peak + tl.log2(weight)


@triton.jit
def _keep(
    results: tl.tensor,
    logs: tl.tensor,
    rows: tl.tensor,
    result: tl.tensor,
    log: tl.tensor,
    real: tl.tensor,
) -> None:
    channels = tl.arange(0, result.shape[1])[None, :]
    tl.store(results + rows[:, None] * result.shape[1] + channels, result, real[:, None])
    tl.store(logs + rows, log, real)


@triton.jit(
    do_not_specialize=[
        "query_start_loc",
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
    scales: tl.tensor,
    out: tl.tensor,
    query_start_loc: tl.tensor,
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
    ROUNDS: tl.constexpr,
    G: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Norms and turns q and k, caches k and v, and attends, for sequences with one token.

    q [T, heads, width]; k, v [T, kv_heads, width]; for a latent cache `v` is the tail.
    scales       float32 [2, kv_heads] if the cache is FP8, which is then given as bytes
    decode_rows  T if the step only decodes, and padding gives zeros. In a mixed step 0: the cache
                 is written already, and other sequences are left alone.
    results      float32 scratch: [budget, head blocks, KEPT_ROWS, main block], then a log a row.

    A program takes ROWS query heads of a KV head, and one split of a sequence's keys. Each program
    works out the same splits from the lengths, so the grid, (sequences + budget) * head blocks,
    depends on shapes alone. The last of a team of splits to finish merges them in a fixed order,
    and the last team merges the teams, in up to ROUNDS rounds.

    A program loads the last of its tiles before it waits for q, so the kernel just before this one
    must not write the cache. Asking L2 for more tiles as well was slower.
    """
    MAIN: tl.constexpr = G.main
    SECOND: tl.constexpr = G.second
    PER_GROUP: tl.constexpr = (G.group + ROWS - 1) // ROWS
    HEAD_BLOCKS: tl.constexpr = G.kv_heads * PER_GROUP
    head_block, item = tl.program_id(0) % HEAD_BLOCKS, tl.program_id(0) // HEAD_BLOCKS

    seqs = tl.arange(0, SEQS)
    lengths = tl.load(seq_lens + seqs, seqs < num_seqs, 0)
    all_rows = tl.load(table_rows + seqs, seqs < num_seqs, 0)
    mixed = (seqs < num_seqs) & (decode_rows == 0)
    counts = tl.load(query_start_loc + seqs + 1, mixed, 0) - tl.load(
        query_start_loc + seqs, mixed, 0
    )
    taken = (counts == 1) | (seqs < decode_rows)
    _, all_tiles = _tile_range(lengths, KEYS, G)
    total = tl.sum(tl.where(taken & (lengths > 0), all_tiles, 0))
    all_splits = tl.where(taken, _count_splits(all_tiles, total, budget, ROUNDS), 0)
    earlier = tl.cumsum(all_splits) <= item
    seq = tl.sum(earlier.to(tl.int32))
    if seq == SEQS:
        if tl.program_id(0) == 0:  # one program is enough to keep the chain of launches in order
            pdl_wait(PDL)
        return

    length = tl.load(seq_lens + seq, seq < num_seqs, 0)
    table_row = page_table + tl.sum(tl.where(seqs == seq, all_rows, 0)).to(tl.int64) * row_stride
    token = tl.load(query_start_loc + seq, decode_rows == 0, seq).to(tl.int64)
    position, slot = tl.load(positions + token), tl.load(slots + token)
    split = item - tl.sum(tl.where(earlier, all_splits, 0))
    first_result = tl.sum(tl.where(earlier & (all_splits > 1), all_splits, 0))
    first_tile, tiles = _tile_range(length, KEYS, G)
    splits = _count_splits(tiles, total, budget, ROUNDS)
    last_tile = first_tile + tiles * (split + 1) // splits - 1
    first_tile += tiles * split // splits
    low, live = first_visible(length - 1, G), length > 0
    bounds = low, length - 2  # the cached keys

    kv_head, first_row = head_block // PER_GROUP, head_block % PER_GROUP * ROWS
    cache += kv_head * G.head_stride
    key_unit, value_unit = load_units(scales, kv_head, G)
    scale = G.scale * key_unit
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
    first, second = tl.where(any_cached, first, 0), tl.where(any_cached, second, 0)
    first, second = widen(first, q, G), widen(second, q, G)

    pdl_wait(PDL)
    places = (q + token * q_token_stride + heads.to(tl.int64) * q_head_stride)[:, None]
    raw_q = load_heads(places, real[:, None] & live, MAIN)
    raw_k = load_heads(k + token * k_token_stride + kv_head * k_head_stride + copies, live, MAIN)
    raw_v = load_heads(v + token * v_token_stride + kv_head * v_head_stride + copies, live, SECOND)
    raw_tails = load_heads(places + MAIN.width, real[:, None] & live & G.latent, SECOND)
    queries = as_queries(prepare(raw_q, q_factors, q_norm, G.eps, MAIN), G)
    tails = as_queries(prepare(raw_tails, second_factors, None, G.eps, SECOND), G)
    # The new token sees itself as later ones will, however the cache rounds it.
    new_first = as_cached(prepare(raw_k, k_factors, k_norm, G.eps, MAIN), key_unit, G)
    new_second = as_cached(prepare(raw_v, second_factors, None, G.eps, SECOND), value_unit, G)
    writes = (slot >= 0) & (decode_rows > 0) & (split == 0) & (first_row == 0)
    only_one = tl.arange(0, ROWS)[:, None] == 0
    store_token(cache + copies, slot, new_first, new_second, writes & only_one, G)

    own = tl.sum(queries.to(tl.float32) * new_first.to(tl.float32), 1)
    if G.tail.width > 0:
        own += tl.sum(tails.to(tl.float32) * new_second.to(tl.float32), 1)
    own = tl.where(split == 0, own * scale, -float("inf"))
    higher = tl.maximum(peak, own)
    share = tl.exp2(own - higher)
    peak, weight = higher, weight * tl.exp2(peak - higher) + share
    mix = to_planes(share[:, None] * (new_first if G.latent else new_second).to(tl.float32), G)
    queries, tails = to_planes(queries, G), to_planes(tails, G)

    keys = last_tile * KEYS + tl.arange(0, KEYS)[None, :]
    scores = score(queries, tails, first, second, G)
    scores = tl.where((keys >= low) & (keys < length - 1), scores, -float("inf"))
    peak, weight, mix = absorb(peak, weight, mix, scores, first, second, scale, G)
    if first_tile < last_tile:
        for tile in range(first_tile, last_tile):
            older, other = load_tile(cache, pages, tile, bounds, G)
            older, other = widen(older, q, G), widen(other, q, G)
            pages = find_pages(table_row, tile + 1, bounds, True, KEYS, G)
            scores = score(queries, tails, older, other, G)
            if G.window > 0:
                visible = tile * KEYS + tl.arange(0, KEYS)[None, :] >= low
                scores = tl.where(visible, scores, -float("inf"))
            peak, weight, mix = absorb(peak, weight, mix, scores, older, other, scale, G)
    weight = tl.maximum(weight, 1e-30)  # a split may have no keys
    mix = from_planes(mix, G) * (value_unit / weight)[:, None]

    if splits == 1:
        store_heads(out, token, heads, mix, real, G)
        return
    STRIDE: tl.constexpr = HEAD_BLOCKS * KEPT_ROWS
    base = first_result * STRIDE + head_block * KEPT_ROWS
    logs = results + budget * (STRIDE * MAIN.block) + base
    results += base * MAIN.block
    kept = tl.arange(0, ROWS)
    _keep(results, logs, split * STRIDE + kept, mix, peak + tl.log2(weight), kept < KEPT_ROWS)
    counters += first_result * HEAD_BLOCKS + head_block
    stride = STRIDE
    while splits > 1:
        team, final = split // FAN, splits <= FAN
        members = tl.minimum(splits - team * FAN, FAN)
        last = is_last_block(counters + tl.where(final, 0, team + 1) * HEAD_BLOCKS, members)
        if last:
            for start in range(0, KEPT_ROWS, MERGED_ROWS):
                rows = start + tl.arange(0, MERGED_ROWS)
                leader = team * FAN * stride + rows
                merged, log = _merge(results, logs, leader, members, stride, G)
                merged_heads, merged_real = _own_heads(kv_head, first_row + rows, G)
                if final:
                    store_heads(out, token, merged_heads, merged, merged_real, G)
                else:
                    tl.debug_barrier()  # all have read the place that is written next
                    _keep(results, logs, leader, merged, log, rows < KEPT_ROWS)
        if ROUNDS > 2:  # slower teams of this round still count
            counters += (tl.cdiv(splits, FAN) + 1) * HEAD_BLOCKS
        splits, split, stride = tl.where(last, tl.cdiv(splits, FAN), 0), team, stride * FAN
