"""The kernels of a mixed step: the KV cache write, and attention for sequences in prefill."""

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
from nibble.kernels.attention.rope import (
    apply_norm_rope,
    load_heads,
    load_rope_factors,
    load_with_norm_rope,
)
from nibble.kernels.attention.softmax import (
    online_softmax_init,
    online_softmax_update,
    qk_scores,
    store_output,
)
from nibble.kernels.runtime.launch import pdl_wait


@triton.jit
def _norm_rope_queries(
    source: tl.tensor,
    head_stride: int,
    target: tl.tensor,
    cos_sin: tl.tensor,
    position: tl.tensor,
    norm: tl.tensor,
    HEADS: tl.constexpr,
    SPAN: tl.constexpr,
    G: tl.constexpr,
) -> None:
    factors = load_rope_factors(cos_sin, position + tl.zeros([HEADS, 1], tl.int32), norm, SPAN)
    channels = tl.arange(0, SPAN.block)[None, :]
    for start in range(0, G.heads, HEADS):
        heads = tl.arange(0, HEADS)[:, None] + start
        raw = load_heads(source + heads.to(tl.int64) * head_stride, heads < G.heads, SPAN)
        valid = (heads < G.heads) & (channels < SPAN.width)
        queries = cast_queries(apply_norm_rope(raw, factors, norm, G.eps, SPAN), G)
        tl.store(target + heads * G.width + channels, queries, valid)


@triton.jit(do_not_specialize=["positions", "slot_mapping"])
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
    cos_sin: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    q_rotated: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    slot_mapping: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    G: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Apply QK norm and RoPE to one token's queries and keys, and cache its keys and values.

    The queries go to `q_rotated` [T, heads, width], HEADS at a time; it may be `out`. A padding
    token has its row of `out` zeroed, since nothing else writes it.
    """
    MAIN: tl.constexpr = G.main
    VALUE: tl.constexpr = G.second
    token = tl.program_id(0).to(tl.int64)
    pdl_wait(PDL)
    slot, position = tl.load(slot_mapping + token), tl.load(positions + token)
    if slot >= 0:
        heads = tl.arange(0, KV_HEADS)[:, None]
        valid, rope_positions = heads < G.kv_heads, position + tl.zeros_like(heads)
        k_rows = k + token * k_token_stride + heads * k_head_stride
        v_rows = v + token * v_token_stride + heads * v_head_stride
        values = load_with_norm_rope(v_rows, valid, cos_sin, rope_positions, None, G.eps, VALUE)
        keys = load_with_norm_rope(k_rows, valid, cos_sin, rope_positions, k_norm, G.eps, MAIN)
        k_scale, v_scale = load_kv_scales(scales, tl.minimum(heads, G.kv_heads - 1), G)
        keys, values = fake_quantize(keys, k_scale, G), fake_quantize(values, v_scale, G)
        store_kv(cache + heads * G.head_stride, slot, keys, values, valid, G)
        source, target = q + token * q_token_stride, q_rotated + token * (G.heads * G.width)
        _norm_rope_queries(source, q_head_stride, target, cos_sin, position, q_norm, HEADS, MAIN, G)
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
    BLOCK_SEQS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    G: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Causal FlashAttention over the paged cache, for sequences with more than one new token.

    q [T, heads, width] has its norm and RoPE; out has its shape, and may be q. The cache
    already holds this step's tokens. An FP8 cache is given as bytes, with `scales` [2, kv_heads].

    GQA is packed: for one KV head, a sequence has a row for each token and query head of the group.
    A program takes BLOCK_M rows. The last blocks start first, since they see the most keys. The
    grid is an upper bound from shapes alone, and programs without work exit at once.
    """
    kv_head, work_id = tl.program_id(0) % G.kv_heads, tl.program_id(0) // G.kv_heads
    seqs = tl.arange(0, BLOCK_SEQS)
    query_lens = tl.load(query_start_loc + seqs + 1, seqs < num_seqs, 0)
    query_lens -= tl.load(query_start_loc + seqs, seqs < num_seqs, 0)
    blocks = tl.where(query_lens > 1, (query_lens * G.group + BLOCK_M - 1) // BLOCK_M, 0)
    work_id = tl.sum(blocks) - 1 - work_id
    if work_id < 0:
        if tl.program_id(0) == 0:  # One waiting program keeps dependent launches in order.
            pdl_wait(PDL)
        return
    earlier = tl.cumsum(blocks) <= work_id
    seq = tl.sum(earlier.to(tl.int32))
    first_row = (work_id - tl.sum(tl.where(earlier, blocks, 0))) * BLOCK_M

    start = tl.load(query_start_loc + seq)
    query_len = tl.load(query_start_loc + seq + 1) - start
    context_len = tl.load(seq_lens + seq) - query_len
    table_row = page_table + tl.load(table_rows + seq).to(tl.int64) * row_stride
    rows = first_row + tl.arange(0, BLOCK_M)
    q_offsets = tl.minimum(rows // G.group, query_len - 1)
    heads = kv_head * G.group - G.offset + rows % G.group
    valid = (rows < query_len * G.group) & (heads >= 0) & (heads < G.heads)
    tokens = start + q_offsets
    first_position = context_len + first_row // G.group
    last_position = context_len + tl.minimum((first_row + BLOCK_M - 1) // G.group, query_len - 1)
    first_key, last_window_start = window_start(first_position, G), window_start(last_position, G)
    bounds = first_key, last_position
    pages = load_page_ids(table_row, first_key // BLOCK_N, bounds, True, BLOCK_N, G)
    row_max, row_sum, acc = online_softmax_init(sinks, heads, valid, G)
    k_scale, v_scale = load_kv_scales(scales, kv_head, G)
    scale = G.scale * k_scale

    pdl_wait(PDL)
    pointers = (q + (tokens.to(tl.int64) * G.heads + heads) * G.width)[:, None]
    channels = tl.arange(0, G.main.block)[None, :]
    queries = tl.load(pointers + channels, valid[:, None] & (channels < G.main.width), 0.0)
    queries = to_planes(queries, G)
    cache += kv_head * G.head_stride
    # Masking is a branch in one loop. Separate loops for the edges would each refill the pipeline.
    # There is always a tile; if ptxas cannot tell, it may serialize the WGMMAs.
    for i in range(tl.maximum(last_position // BLOCK_N - first_key // BLOCK_N + 1, 1)):
        tile = first_key // BLOCK_N + i
        keys, values = load_kv_tile(cache, pages, tile, bounds, G)
        keys, values = upcast(keys, q, G), upcast(values, q, G)
        pages = load_page_ids(table_row, tile + 1, bounds, True, BLOCK_N, G)
        scores = qk_scores(queries, keys)
        if (tile * BLOCK_N + BLOCK_N - 1 > first_position) | (tile * BLOCK_N < last_window_start):
            diagonal = (context_len + q_offsets - tile * BLOCK_N)[:, None]
            visible = tl.arange(0, BLOCK_N)[None, :] <= diagonal
            if G.window > 0:
                visible &= tl.arange(0, BLOCK_N)[None, :] > diagonal - G.window
            scores = tl.where(visible, scores, -float("inf"))
        row_max, row_sum, acc = online_softmax_update(row_max, row_sum, acc, scores, values, scale)
    store_output(out, tokens, heads, from_planes(acc, G) * (v_scale / row_sum)[:, None], valid, G)
