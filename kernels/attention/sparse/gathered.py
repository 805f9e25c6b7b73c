"""Split-KV attention to gathered cache entries. A program takes some heads of one token."""

from dataclasses import dataclass

import triton
import triton.language as tl

from nibble.kernels.attention.fp8 import (
    cast_queries,
    from_planes,
    load_kv_scales,
    to_planes,
    upcast,
)
from nibble.kernels.attention.kv_cache import load_part
from nibble.kernels.attention.softmax import (
    online_softmax_init,
    online_softmax_update,
    qk_scores,
)
from nibble.kernels.attention.sparse.paging import Paging, slot_in_page, slot_offset
from nibble.kernels.runtime.launch import pdl_wait


@dataclass(frozen=True)
class Source:
    """Which entries of one cache a token attends to: its picks, or else consecutive ones."""

    paging: Paging
    run: int = 0  # of the `Picks`, or 0 without any
    ratio: int = 1  # without picks, the tokens from one entry to the next


@triton.jit
def _look_up(
    index: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    tile: tl.tensor,
    BLOCK_N: tl.constexpr,
    S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Load a tile's runs from a list of picks, or its pages from a page table, with its keys.

    Keys past the last repeat the last. The caller does the arithmetic, once the load has arrived.
    """
    keys = tl.maximum(tl.minimum(tile * BLOCK_N + tl.arange(0, BLOCK_N)[:, None], count - 1), 0)
    if S.run > 0:
        return tl.load(index + keys // S.run), keys
    else:
        positions = (first + keys + 1) * S.ratio - 1
        return tl.load(index + (positions >> S.paging.page_bits), count > 0, 0), positions


@triton.jit
def _attend_to(
    state: tl.tuple,
    queries: tl.tuple,
    queries_pe: tl.tuple,
    q: tl.tensor,
    scale: tl.tensor,
    cache: tl.tensor,
    index: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    first_tile: tl.tensor,
    end_tile: tl.tensor,
    BLOCK_N: tl.constexpr,
    S: tl.constexpr,
    G: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Update the online softmax's state with some tiles of a source's `count` entries."""
    MAIN: tl.constexpr = G.main
    SECOND: tl.constexpr = G.second
    P: tl.constexpr = S.paging
    row_max, row_sum, acc = state
    if G.fp8:
        cache = cache.to(tl.pointer_type(tl.int16))
    found, _ = _look_up(index, first, count, first_tile, BLOCK_N, S)
    for i in range(end_tile - first_tile):
        tile = first_tile + i
        _, keys = _look_up(index, first, count, tile, BLOCK_N, S)
        slots = found + keys % S.run if S.run > 0 else slot_in_page(found, keys, P)
        rows = cache + slot_offset(slots, P, MAIN.planes)
        main = upcast(load_part(rows, MAIN, G), q, G)
        second = main
        if SECOND.width > 0:
            second = upcast(load_part(rows + G.second_offset // MAIN.planes, SECOND, G), q, G)
        # Left to Triton's pipeliner, this lookup would take half of the stages.
        found, _ = _look_up(index, first, count, tile + 1, BLOCK_N, S)
        scores = qk_scores(queries, main)
        if G.pe.width > 0:
            scores = qk_scores(queries_pe, second, scores)
        visible = tl.arange(0, BLOCK_N)[None, :] < count - tile * BLOCK_N
        scores = tl.where(visible, scores, -float("inf"))
        values = main if G.latent else second
        row_max, row_sum, acc = online_softmax_update(row_max, row_sum, acc, scores, values, scale)
    return row_max, row_sum, acc


@triton.jit(do_not_specialize=["rows", "lengths", "index_stride", "window_stride"])
def attend_gathered(
    q: tl.tensor,
    q_pe: tl.tensor,
    sinks: tl.tensor,
    scales: tl.tensor,
    cache: tl.tensor,
    index: tl.tensor,
    index_stride: int,
    counts: tl.tensor,
    window_cache: tl.tensor,
    window_table: tl.tensor,
    window_stride: int,
    rows: tl.tensor,
    lengths: tl.tensor,
    partials: tl.tensor,
    partial_lse: tl.tensor,
    LISTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    S: tl.constexpr,
    W: tl.constexpr,
    G: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Attend to source S in `cache`, and to the last G.window tokens in `window_cache`.

    q, q_pe      [T, heads, G.main.width or G.pe.width], after their norm and RoPE
    index        with `counts`, the slots of `Picks`; without, the page table of `cache`
    partials     [T, splits, heads, G.main.width], each split's normalized output
    partial_lse  [T, splits, heads], float32, its logsumexp to the base 2

    Either cache may be None. The grid is (T * blocks of heads, splits). With one split and no
    window, the partials are final and are not merged.
    """
    PER_KV_HEAD: tl.constexpr = (G.group + BLOCK_M - 1) // BLOCK_M
    token = (tl.program_id(0) // (G.kv_heads * PER_KV_HEAD)).to(tl.int64)
    kv_head, split = tl.program_id(0) // PER_KV_HEAD % G.kv_heads, tl.program_id(1)
    splits = tl.num_programs(1)
    in_group = tl.program_id(0) % PER_KV_HEAD * BLOCK_M + tl.arange(0, BLOCK_M)
    heads = kv_head * G.group - G.offset + in_group
    valid = (in_group < G.group) & (heads >= 0) & (heads < G.heads)
    channels = tl.arange(0, G.main.block)[None, :]
    mask = valid[:, None] & (channels < G.main.width)
    k_scale, v_scale = load_kv_scales(scales, kv_head, G)
    state = online_softmax_init(sinks, heads, valid & (split == 0), G)

    pdl_wait(PDL)
    q_rows = (token * G.heads + heads)[:, None]
    queries = to_planes(
        cast_queries(tl.load(q + q_rows * G.main.width + channels, mask, 0.0), G), G
    )
    queries_pe = queries
    if G.pe.width > 0:
        pe_channels = tl.arange(0, G.pe.block)[None, :]
        pe_mask = valid[:, None] & (pe_channels < G.pe.width)
        rotated = tl.load(q_pe + q_rows * G.pe.width + pe_channels, pe_mask, 0.0)
        queries_pe = to_planes(cast_queries(rotated, G), G)
    length, row = tl.load(lengths + token), tl.load(rows + token).to(tl.int64)
    count, in_window = 0, tl.minimum(length, G.window)
    if counts is not None:
        count = tl.load(counts + token)
        index += (token * LISTS + kv_head % LISTS) * index_stride
    elif cache is not None:
        count = length // S.ratio
        index += row * index_stride
    tiles = (count + BLOCK_N - 1) // BLOCK_N
    all_tiles = tiles + tl.cdiv(in_window, BLOCK_N)
    begin, end = all_tiles * split // splits, all_tiles * (split + 1) // splits
    if cache is not None:
        state = _attend_to(
            *(state, queries, queries_pe, q, G.scale * k_scale, cache + kv_head * G.head_stride),
            *(index, 0, count, begin, tl.minimum(end, tiles)),
            BLOCK_N=BLOCK_N,
            S=S,
            G=G,
        )
    if window_cache is not None:
        state = _attend_to(
            *(state, queries, queries_pe, q, G.scale * k_scale, window_cache),
            *(window_table + row * window_stride, length - in_window, in_window),
            *(tl.maximum(begin - tiles, 0), end - tiles),
            BLOCK_N=BLOCK_N,
            S=W,
            G=G,
        )
    row_max, row_sum, acc = state
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)  # A split may have no keys.
    result = from_planes(acc, G) * (v_scale / row_sum)[:, None]
    # In the merge's matmul, NaN would spread to other tokens. The logsumexp still has it.
    is_merged = window_cache is not None or splits > 1
    result = tl.where(is_merged & ~(tl.abs(result) < float("inf")), 0.0, result)
    out_rows = (token * splits + split) * G.heads + heads
    tl.store(partials + out_rows[:, None] * G.main.width + channels, result, mask)
    tl.store(partial_lse + out_rows, row_max + tl.log2(row_sum), valid)
