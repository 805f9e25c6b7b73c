"""The cache write of a mixed step, and attention for its sequences of several tokens."""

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
from nibble.kernels.attention.heads import load_factors, load_heads, load_prepared, prepare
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


@triton.jit
def _prepare_queries(
    source: tl.tensor,
    head_stride: int,
    target: tl.tensor,
    table: tl.tensor,
    position: tl.tensor,
    norm: tl.tensor,
    HEADS: tl.constexpr,
    SPAN: tl.constexpr,
    G: tl.constexpr,
) -> None:
    factors = load_factors(table, position + tl.zeros([HEADS, 1], tl.int32), norm, SPAN)
    channels = tl.arange(0, SPAN.block)[None, :]
    for start in range(0, G.heads, HEADS):
        heads = tl.arange(0, HEADS)[:, None] + start
        raw = load_heads(source + heads.to(tl.int64) * head_stride, heads < G.heads, SPAN)
        real = (heads < G.heads) & (channels < SPAN.width)
        queries = as_queries(prepare(raw, factors, norm, G.eps, SPAN), G)
        tl.store(target + heads * G.width + channels, queries, real)


@triton.jit(do_not_specialize=["positions", "slots"])
def write_cache(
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
    cache: tl.tensor,
    scales: tl.tensor,
    prepared: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    G: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program a token: norms and turns its queries and keys, and caches keys and values.

    The queries go to `prepared` [T, heads, width], HEADS at a time; it may be `out`. For a latent
    cache `v` is the tail. A padding token has its row of `out` zeroed: nothing else writes it.
    """
    MAIN: tl.constexpr = G.main
    SECOND: tl.constexpr = G.second
    token = tl.program_id(0).to(tl.int64)
    pdl_wait(PDL)
    slot, position = tl.load(slots + token), tl.load(positions + token)
    if slot >= 0:
        heads = tl.arange(0, KV_HEADS)[:, None]
        real, turns = heads < G.kv_heads, position + tl.zeros_like(heads)
        keys = k + token * k_token_stride + heads * k_head_stride
        values = v + token * v_token_stride + heads * v_head_stride
        second = load_prepared(values, real, table, turns, None, G.eps, SECOND)
        first = load_prepared(keys, real, table, turns, k_norm, G.eps, MAIN)
        key_unit, value_unit = load_units(scales, tl.minimum(heads, G.kv_heads - 1), G)
        first, second = as_cached(first, key_unit, G), as_cached(second, value_unit, G)
        store_token(cache + heads * G.head_stride, slot, first, second, real, G)
        source, target = q + token * q_token_stride, prepared + token * (G.heads * G.width)
        _prepare_queries(source, q_head_stride, target, table, position, q_norm, HEADS, MAIN, G)
        if G.tail.width > 0:
            source, target = source + MAIN.width, target + MAIN.width
            _prepare_queries(source, q_head_stride, target, table, position, None, HEADS, SECOND, G)
    else:
        WIDTH: tl.constexpr = G.heads * G.main.width
        for start in range(0, WIDTH, 1024):
            columns = start + tl.arange(0, 1024)
            tl.store(out + token * WIDTH + columns, 0.0, columns < WIDTH)


@triton.jit(
    do_not_specialize=[
        "query_start_loc",
        "seq_lens",
        "table_rows",
        "page_table",
        "row_stride",
        "num_seqs",
    ]
)
def attend_prefill(
    q: tl.tensor,
    sinks: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    query_start_loc: tl.tensor,
    seq_lens: tl.tensor,
    table_rows: tl.tensor,
    page_table: tl.tensor,
    row_stride: int,
    num_seqs: int,
    SEQS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    G: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Attends to the cache, for sequences with more than one token.

    q [T, heads, width], prepared; out [T, heads, main width], which may be q. The cache already
    holds this step's tokens. If it is FP8, it is given as bytes, with `scales` [2, kv_heads].

    For one KV head, a sequence has a row for each token and query head of the group. A program
    takes ROWS of them, the latest first, since they see the most keys. The grid is an upper bound
    from shapes alone, and programs past the work leave at once.
    """
    kv_head, item = tl.program_id(0) % G.kv_heads, tl.program_id(0) // G.kv_heads
    seqs = tl.arange(0, SEQS)
    counts = tl.load(query_start_loc + seqs + 1, seqs < num_seqs, 0)
    counts -= tl.load(query_start_loc + seqs, seqs < num_seqs, 0)
    blocks = tl.where(counts > 1, (counts * G.group + ROWS - 1) // ROWS, 0)
    item = tl.sum(blocks) - 1 - item
    if item < 0:
        if tl.program_id(0) == 0:  # one program is enough to keep the chain of launches in order
            pdl_wait(PDL)
        return
    earlier = tl.cumsum(blocks) <= item
    seq = tl.sum(earlier.to(tl.int32))
    first_row = (item - tl.sum(tl.where(earlier, blocks, 0))) * ROWS

    start = tl.load(query_start_loc + seq)
    count = tl.load(query_start_loc + seq + 1) - start
    cached = tl.load(seq_lens + seq) - count
    table_row = page_table + tl.load(table_rows + seq).to(tl.int64) * row_stride
    rows = first_row + tl.arange(0, ROWS)
    steps = tl.minimum(rows // G.group, count - 1)
    heads = kv_head * G.group - G.offset + rows % G.group
    real = (rows < count * G.group) & (heads >= 0) & (heads < G.heads)
    tokens = start + steps
    earliest = cached + first_row // G.group
    latest = cached + tl.minimum((first_row + ROWS - 1) // G.group, count - 1)
    low, seen_by_all = first_visible(earliest, G), first_visible(latest, G)
    bounds = low, latest
    pages = find_pages(table_row, low // KEYS, bounds, True, KEYS, G)
    peak, weight, mix = start_softmax(sinks, heads, real, G)
    key_unit, value_unit = load_units(scales, kv_head, G)
    scale = G.scale * key_unit

    pdl_wait(PDL)
    places = (q + (tokens.to(tl.int64) * G.heads + heads) * G.width)[:, None]
    channels, rest = tl.arange(0, G.main.block)[None, :], tl.arange(0, G.tail.block)[None, :]
    queries = tl.load(places + channels, real[:, None] & (channels < G.main.width), 0.0)
    tails = tl.load(places + G.main.width + rest, real[:, None] & (rest < G.tail.width), 0.0)
    queries, tails = to_planes(queries, G), to_planes(tails, G)
    cache += kv_head * G.head_stride
    # One loop with a branch: loops of their own for the edges would each refill the pipeline.
    # There is always a tile; if ptxas cannot tell, it may serialize the products.
    for done in range(tl.maximum(latest // KEYS - low // KEYS + 1, 1)):
        tile = low // KEYS + done
        first, second = load_tile(cache, pages, tile, bounds, G)
        first, second = widen(first, q, G), widen(second, q, G)
        pages = find_pages(table_row, tile + 1, bounds, True, KEYS, G)
        scores = score(queries, tails, first, second, G)
        if (tile * KEYS + KEYS - 1 > earliest) | (tile * KEYS < seen_by_all):
            own = (cached + steps - tile * KEYS)[:, None]
            visible = tl.arange(0, KEYS)[None, :] <= own
            if G.window > 0:
                visible &= tl.arange(0, KEYS)[None, :] > own - G.window
            scores = tl.where(visible, scores, -float("inf"))
        peak, weight, mix = absorb(peak, weight, mix, scores, first, second, scale, G)
    store_heads(out, tokens, heads, from_planes(mix, G) * (value_unit / weight)[:, None], real, G)
