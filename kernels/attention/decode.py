"""The decode kernel: QK norm, RoPE, the cache write and split-KV attention in one launch."""

import triton
import triton.language as tl

from nibble.kernels.attention.fp8 import (
    cast_queries,
    fake_quantize,
    from_planes,
    load_kv_scales,
    to_planes,
    upcast,
)
from nibble.kernels.attention.kv_cache import (
    load_kv_tile,
    load_page_ids,
    store_kv,
    window_start,
)
from nibble.kernels.attention.rope import apply_norm_rope, load_heads, load_rope_factors
from nibble.kernels.attention.softmax import (
    online_softmax_init,
    online_softmax_update,
    qk_scores,
    store_output,
)
from nibble.kernels.runtime.launch import pdl_wait
from nibble.kernels.runtime.workspace import is_last_block

FAN_IN = tl.constexpr(8)  # splits that one program merges


@triton.jit
def _tile_range(
    lengths: tl.tensor, BLOCK_N: tl.constexpr, G: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The first KV tile that the new token sees, and how many. Padding has one, with no keys."""
    last = tl.maximum(lengths - 1, 0)
    first = window_start(last, G) // BLOCK_N
    return first, last // BLOCK_N + 1 - first


@triton.jit
def _count_splits(
    tiles: tl.tensor, total: tl.tensor, split_budget: int, MERGE_LEVELS: tl.constexpr
) -> tl.tensor:
    """A sequence's number of splits: its share of the budget, by its share of all KV tiles."""
    # A second level of merging takes about as long as three tiles.
    useful = tl.minimum(tl.maximum(tl.minimum(tiles, FAN_IN), tiles // 3), FAN_IN**MERGE_LEVELS)
    splits = tl.maximum(tl.minimum(tiles * split_budget // tl.maximum(total, 1), useful), 1)
    if MERGE_LEVELS > 2:  # A third level is not worth a few more splits.
        splits = tl.where(splits < 14 * FAN_IN, tl.minimum(splits, FAN_IN * FAN_IN), splits)
    return splits


@triton.jit
def _query_heads(
    kv_head: tl.tensor, rows: tl.tensor, G: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The query heads at some rows of a KV head's group, and which of them this rank holds."""
    heads = kv_head * G.group - G.offset + rows
    return heads, (rows < G.group) & (heads >= 0) & (heads < G.heads)


@triton.jit
def _merge_partials(
    partials: tl.tensor,
    partial_lse: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    stride: tl.tensor,
    G: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Merge `count` partial outputs by their logsumexps, and give the logsumexp of the whole."""
    members = tl.arange(0, FAN_IN)[None, :]
    index, valid = rows[:, None] + members * stride, members < count
    pointers = (
        partials + index[:, :, None] * G.main.block + tl.arange(0, G.main.block)[None, None, :]
    )
    parts = tl.load(pointers, valid[:, :, None], 0.0, cache_modifier=".cg")
    lse = tl.load(partial_lse + index, valid, -float("inf"), cache_modifier=".cg")
    row_max = tl.max(lse, 1)
    probs = tl.exp2(lse - row_max[:, None])
    row_sum = tl.sum(probs, 1)
    return tl.sum(parts * probs[:, :, None], 1) * (1.0 / row_sum)[:, None], row_max + tl.log2(
        row_sum
    )


@triton.jit
def _store_partial(
    partials: tl.tensor,
    partial_lse: tl.tensor,
    rows: tl.tensor,
    result: tl.tensor,
    lse: tl.tensor,
    valid: tl.tensor,
) -> None:
    channels = tl.arange(0, result.shape[1])[None, :]
    tl.store(partials + rows[:, None] * result.shape[1] + channels, result, valid[:, None])
    tl.store(partial_lse + rows, lse, valid)


@triton.jit(
    do_not_specialize=[
        "query_start_loc",
        "seq_lens",
        "table_rows",
        "page_table",
        "row_stride",
        "positions",
        "slot_mapping",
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
    cos_sin: tl.tensor,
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
    slot_mapping: tl.tensor,
    num_seqs: int,
    decode_rows: int,
    split_budget: int,
    partials: tl.tensor,
    counters: tl.tensor,
    BLOCK_SEQS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PARTIAL_ROWS: tl.constexpr,
    MERGE_ROWS: tl.constexpr,
    MERGE_LEVELS: tl.constexpr,
    G: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Apply QK norm and RoPE, cache k and v, and attend, for sequences with one new token.

    q [T, heads, width]; k, v [T, kv_heads, width]
    scales       float32 [2, kv_heads] if the cache is FP8, which is then given as bytes
    decode_rows  T in a decode-only step, where padding gives zeros. In a mixed step 0: the cache
                 is written already, a token attends to its first `seq_lens` entries whatever its
                 own position, and sequences with more tokens are left alone.
    partials     float32 scratch: the splits' outputs [split_budget, head blocks, PARTIAL_ROWS,
                 main block], followed by each row's logsumexp

    A program takes BLOCK_M query heads of a KV head, and one split of a sequence's keys. Every
    program derives the same splits from the lengths, so the grid, (sequences + split_budget) * head
    blocks, depends on shapes alone. Splits are merged in a tree of up to MERGE_LEVELS levels: the
    last of FAN_IN programs to finish merges their outputs, in a fixed order.

    A program loads its last KV tile before the PDL wait, so the kernel just before this one must
    not write the cache. Prefetching more tiles into L2 as well was slower.
    """
    MAIN: tl.constexpr = G.main
    VALUE: tl.constexpr = G.second
    PER_GROUP: tl.constexpr = (G.group + BLOCK_M - 1) // BLOCK_M
    HEAD_BLOCKS: tl.constexpr = G.kv_heads * PER_GROUP
    head_block, work_id = tl.program_id(0) % HEAD_BLOCKS, tl.program_id(0) // HEAD_BLOCKS

    seqs = tl.arange(0, BLOCK_SEQS)
    lengths = tl.load(seq_lens + seqs, seqs < num_seqs, 0)
    all_rows = tl.load(table_rows + seqs, seqs < num_seqs, 0)
    mixed = (seqs < num_seqs) & (decode_rows == 0)
    query_lens = tl.load(query_start_loc + seqs + 1, mixed, 0) - tl.load(
        query_start_loc + seqs, mixed, 0
    )
    is_decode = (query_lens == 1) | (seqs < decode_rows)
    _, all_tiles = _tile_range(lengths, BLOCK_N, G)
    total = tl.sum(tl.where(is_decode & (lengths > 0), all_tiles, 0))
    all_splits = tl.where(is_decode, _count_splits(all_tiles, total, split_budget, MERGE_LEVELS), 0)
    earlier = tl.cumsum(all_splits) <= work_id
    seq = tl.sum(earlier.to(tl.int32))
    if seq == BLOCK_SEQS:
        if tl.program_id(0) == 0:  # One waiting program keeps dependent launches in order.
            pdl_wait(PDL)
        return

    length = tl.load(seq_lens + seq, seq < num_seqs, 0)
    table_row = page_table + tl.sum(tl.where(seqs == seq, all_rows, 0)).to(tl.int64) * row_stride
    token = tl.load(query_start_loc + seq, decode_rows == 0, seq).to(tl.int64)
    position, slot = tl.load(positions + token), tl.load(slot_mapping + token)
    split = work_id - tl.sum(tl.where(earlier, all_splits, 0))
    first_partial = tl.sum(tl.where(earlier & (all_splits > 1), all_splits, 0))
    first_tile, tiles = _tile_range(length, BLOCK_N, G)
    splits = _count_splits(tiles, total, split_budget, MERGE_LEVELS)
    last_tile = first_tile + tiles * (split + 1) // splits - 1
    first_tile += tiles * split // splits
    first_key, has_token = window_start(length - 1, G), length > 0
    is_unwritten = decode_rows > 0  # whether the token's own key is missing from the cache
    num_cached = tl.where(is_unwritten, length - 1, length)
    bounds = first_key, num_cached - 1

    kv_head, first_row = head_block // PER_GROUP, head_block % PER_GROUP * BLOCK_M
    cache += kv_head * G.head_stride
    k_scale, v_scale = load_kv_scales(scales, kv_head, G)
    scale = G.scale * k_scale
    any_cached = first_key < num_cached
    last_pages = load_page_ids(table_row, last_tile, bounds, any_cached, BLOCK_N, G)
    pages = load_page_ids(table_row, first_tile, bounds, any_cached, BLOCK_N, G)
    heads, valid = _query_heads(kv_head, first_row + tl.arange(0, BLOCK_M), G)
    row_max, row_sum, acc = online_softmax_init(sinks, heads, valid & (split == 0), G)
    # Every row takes its own copy of the new token, which saves passing it between warps.
    row_zeros = tl.zeros([BLOCK_M, 1], tl.int32)
    rope_positions = tl.where(has_token, position, row_zeros)
    q_factors = load_rope_factors(cos_sin, rope_positions, q_norm, MAIN)
    k_factors = load_rope_factors(cos_sin, rope_positions, k_norm, MAIN)
    v_factors = load_rope_factors(cos_sin, rope_positions, None, VALUE)
    last_keys, last_values = load_kv_tile(cache, last_pages, last_tile, bounds, G)
    # With masked loads instead, Triton would wait for the keys before it loads the values.
    last_keys, last_values = (
        tl.where(any_cached, last_keys, 0),
        tl.where(any_cached, last_values, 0),
    )
    last_keys, last_values = upcast(last_keys, q, G), upcast(last_values, q, G)

    pdl_wait(PDL)
    pointers = (q + token * q_token_stride + heads.to(tl.int64) * q_head_stride)[:, None]
    raw_q = load_heads(pointers, valid[:, None] & has_token, MAIN)
    raw_k = load_heads(
        k + token * k_token_stride + kv_head * k_head_stride + row_zeros, has_token, MAIN
    )
    raw_v = load_heads(
        v + token * v_token_stride + kv_head * v_head_stride + row_zeros, has_token, VALUE
    )
    queries = cast_queries(apply_norm_rope(raw_q, q_factors, q_norm, G.eps, MAIN), G)
    # The new token attends to its own key and value as the cache rounds them.
    new_key = fake_quantize(apply_norm_rope(raw_k, k_factors, k_norm, G.eps, MAIN), k_scale, G)
    new_value = fake_quantize(apply_norm_rope(raw_v, v_factors, None, G.eps, VALUE), v_scale, G)
    writes = (slot >= 0) & is_unwritten & (split == 0) & (first_row == 0)
    is_first_row = tl.arange(0, BLOCK_M)[:, None] == 0
    store_kv(cache + row_zeros, slot, new_key, new_value, writes & is_first_row, G)

    self_score = tl.sum(queries.to(tl.float32) * new_key.to(tl.float32), 1)
    self_score = tl.where(is_unwritten & (split == 0), self_score * scale, -float("inf"))
    new_max = tl.maximum(row_max, self_score)
    prob = tl.exp2(self_score - new_max)
    row_max, row_sum = new_max, row_sum * tl.exp2(row_max - new_max) + prob
    acc = to_planes(prob[:, None] * new_value.to(tl.float32), G)
    queries = to_planes(queries, G)

    key_positions = last_tile * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    scores = qk_scores(queries, last_keys)
    scores = tl.where(
        (key_positions >= first_key) & (key_positions < num_cached), scores, -float("inf")
    )
    row_max, row_sum, acc = online_softmax_update(row_max, row_sum, acc, scores, last_values, scale)
    if first_tile < last_tile:
        for tile in range(first_tile, last_tile):
            keys, values = load_kv_tile(cache, pages, tile, bounds, G)
            keys, values = upcast(keys, q, G), upcast(values, q, G)
            pages = load_page_ids(table_row, tile + 1, bounds, True, BLOCK_N, G)
            scores = qk_scores(queries, keys)
            if G.window > 0:
                visible = tile * BLOCK_N + tl.arange(0, BLOCK_N)[None, :] >= first_key
                scores = tl.where(visible, scores, -float("inf"))
            row_max, row_sum, acc = online_softmax_update(
                row_max, row_sum, acc, scores, values, scale
            )
    row_sum = tl.maximum(row_sum, 1e-30)  # a split may have no keys
    acc = from_planes(acc, G) * (v_scale / row_sum)[:, None]

    if splits == 1:
        store_output(out, token, heads, acc, valid, G)
        return
    STRIDE: tl.constexpr = HEAD_BLOCKS * PARTIAL_ROWS
    base = first_partial * STRIDE + head_block * PARTIAL_ROWS
    partial_lse = partials + split_budget * (STRIDE * MAIN.block) + base
    partials += base * MAIN.block
    partial_rows = tl.arange(0, BLOCK_M)
    _store_partial(
        partials,
        partial_lse,
        split * STRIDE + partial_rows,
        acc,
        row_max + tl.log2(row_sum),
        partial_rows < PARTIAL_ROWS,
    )
    counters += first_partial * HEAD_BLOCKS + head_block
    stride = STRIDE
    while splits > 1:
        merge_group, final = split // FAN_IN, splits <= FAN_IN
        members = tl.minimum(splits - merge_group * FAN_IN, FAN_IN)
        last = is_last_block(counters + tl.where(final, 0, merge_group + 1) * HEAD_BLOCKS, members)
        if last:
            for start in range(0, PARTIAL_ROWS, MERGE_ROWS):
                rows = start + tl.arange(0, MERGE_ROWS)
                leader_rows = merge_group * FAN_IN * stride + rows
                merged, lse = _merge_partials(
                    partials, partial_lse, leader_rows, members, stride, G
                )
                merged_heads, merged_valid = _query_heads(kv_head, first_row + rows, G)
                if final:
                    store_output(out, token, merged_heads, merged, merged_valid, G)
                else:
                    tl.debug_barrier()  # All threads have read the rows that are written next.
                    _store_partial(
                        partials, partial_lse, leader_rows, merged, lse, rows < PARTIAL_ROWS
                    )
        if MERGE_LEVELS > 2:  # Slower groups of this level still use their counters.
            counters += (tl.cdiv(splits, FAN_IN) + 1) * HEAD_BLOCKS
        splits, split, stride = (
            tl.where(last, tl.cdiv(splits, FAN_IN), 0),
            merge_group,
            stride * FAN_IN,
        )
