"""MLA's absorbed form: split-KV attention to the latents, then the merge and value projection.

Every absorbed token has one partial output for each split of its sequence. They are stored in the
order of sequence, token and split, so the partials of consecutive tokens are consecutive too.
"""

import triton
import triton.language as tl

from nibble.kernels.attention.fp8 import (
    cast_queries,
    from_planes,
    load_kv_scales,
    to_planes,
    upcast,
)
from nibble.kernels.attention.kv_cache import load_kv_tile, load_page_ids
from nibble.kernels.attention.mla.plan import (
    PAGING_ARGUMENTS,
    STEP_ARGUMENTS,
    entry,
    load_step,
    locate,
    locate_many,
    plan_absorbed,
    sum_before,
)
from nibble.kernels.attention.mla.prepare import BLOCK_T
from nibble.kernels.attention.softmax import (
    INITIAL_MAX,
    online_softmax_init,
    online_softmax_update,
    qk_scores,
)
from nibble.kernels.runtime.launch import pdl_launch_dependents, pdl_wait, prefetch


@triton.jit
def _prefetch_keys(
    cache: tl.tensor,
    table_row: tl.tensor,
    first_key: tl.tensor,
    end_key: tl.tensor,
    COUNT: tl.constexpr,
    G: tl.constexpr,
) -> None:
    """Prefetch up to COUNT tokens of the cache into L2. Unlike a load, this may precede writes."""
    if G.width % 16 == 0 and G.page_stride % 16 == 0:
        keys = first_key + tl.arange(0, COUNT)
        pages = tl.load(table_row + (keys >> G.page_bits), keys < end_key, 0).to(tl.int64)
        rows = cache + pages * G.page_stride + (keys & (G.page_size - 1)) * G.width
        prefetch(rows, keys < end_key, G.width)


@triton.jit(do_not_specialize=STEP_ARGUMENTS + PAGING_ARGUMENTS)
def mla_attend_absorbed(
    q_latent: tl.tensor,
    q_pe: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    partials: tl.tensor,
    partial_lse: tl.tensor,
    table_rows: tl.tensor,
    page_table: tl.tensor,
    row_stride: int,
    query_start_loc: tl.tensor,
    seq_lens: tl.tensor,
    num_seqs: int,
    capacity: int,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    P: tl.constexpr,
    G: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Attend to the cached latents, which include this step's, for the absorbed sequences.

    partials     [partials, heads, rank]  each split's normalized output
    partial_lse  [partials, heads]        float32, its logsumexp to the base 2

    A work item is BLOCK_M rows of a sequence, each one head of one token, and one split of the keys
    that they see. Programs take the items in a grid-stride loop.
    """
    step = load_step(query_start_loc, seq_lens, num_seqs, capacity, P)
    query_lens, all_splits = plan_absorbed(step, P, G)
    counts = tl.cdiv(query_lens * G.heads, BLOCK_M) * all_splits
    ends, num_items = tl.cumsum(counts), tl.sum(counts)
    k_scale, _ = load_kv_scales(scales, 0, G)
    scale = G.scale * k_scale
    if num_items + tl.program_id(0) == 0:  # One waiting program keeps dependent launches in order.
        pdl_wait(PDL)
    for item in tl.range(tl.program_id(0), num_items, tl.num_programs(0), disable_licm=True):
        seq, index = locate(counts, ends, item)
        start = tl.load(query_start_loc + seq)
        query_len = tl.load(query_start_loc + seq + 1) - start
        context_len = tl.load(seq_lens + seq) - query_len
        table_row = page_table + tl.load(table_rows + seq).to(tl.int64) * row_stride
        splits, first_partial = entry(all_splits, seq), sum_before(query_lens * all_splits, seq)
        row_blocks = tl.cdiv(query_len * G.heads, BLOCK_M)
        split, first_row = index // row_blocks, index % row_blocks * BLOCK_M
        last_key = context_len + tl.minimum((first_row + BLOCK_M - 1) // G.heads, query_len - 1)
        tiles, bounds = last_key // BLOCK_N + 1, (0, last_key)
        first_tile, end_tile = tiles * split // splits, tiles * (split + 1) // splits
        pages = load_page_ids(table_row, first_tile, bounds, True, BLOCK_N, G)
        if PDL:
            _prefetch_keys(cache, table_row, first_tile * BLOCK_N, last_key + 1, BLOCK_N, G)

        pdl_wait(PDL)
        rows = first_row + tl.arange(0, BLOCK_M)
        offsets, valid = rows // G.heads, rows < query_len * G.heads
        q_rows = (start.to(tl.int64) * G.heads + rows)[:, None]
        channels = tl.arange(0, G.main.block)[None, :]
        pe_channels = tl.arange(0, G.pe.block)[None, :]
        mask = valid[:, None] & (channels < G.main.width)
        pe_mask = valid[:, None] & (pe_channels < G.pe.width)
        queries = tl.load(q_latent + q_rows * G.main.width + channels, mask, 0.0)
        queries_pe = tl.load(q_pe + q_rows * G.pe.width + pe_channels, pe_mask, 0.0)
        queries = to_planes(cast_queries(queries, G), G)
        queries_pe = to_planes(cast_queries(queries_pe, G), G)
        row_max, row_sum, acc = online_softmax_init(None, rows, valid, G)
        # Inner loops count from 0. From a computed start, Triton 3.7 loses track of alignment.
        for i in range(end_tile - first_tile):
            tile = first_tile + i
            latent, k_pe = load_kv_tile(cache, pages, tile, bounds, G)
            latent, k_pe = upcast(latent, q_pe, G), upcast(k_pe, q_pe, G)
            pages = load_page_ids(table_row, tile + 1, bounds, True, BLOCK_N, G)
            scores = qk_scores(queries, latent)
            if G.pe.width > 0:
                scores = qk_scores(queries_pe, k_pe, scores)
            diagonal = (context_len + offsets - tile * BLOCK_N)[:, None]
            scores = tl.where(tl.arange(0, BLOCK_N)[None, :] <= diagonal, scores, -float("inf"))
            row_max, row_sum, acc = online_softmax_update(
                row_max, row_sum, acc, scores, latent, scale
            )
        row_sum = tl.where(row_sum == 0, 1.0, row_sum)  # A row may see no key of its split.
        result = from_planes(acc, G) * (k_scale / row_sum)[:, None]
        # In the merge's matmul, NaN would spread to other sequences. The logsumexp still has it.
        result = tl.where(tl.abs(result) < float("inf"), result, 0.0)
        indices = first_partial + offsets * splits + split
        out_rows = indices.to(tl.int64) * G.heads + rows % G.heads
        tl.store(partials + out_rows[:, None] * G.main.width + channels, result, mask)
        tl.store(partial_lse + out_rows, row_max + tl.log2(row_sum), valid)


@triton.jit(do_not_specialize=STEP_ARGUMENTS)
def mla_project_absorbed(
    partials: tl.tensor,
    partial_lse: tl.tensor,
    kv_up: tl.tensor,
    out: tl.tensor,
    query_start_loc: tl.tensor,
    seq_lens: tl.tensor,
    num_seqs: int,
    capacity: int,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    P: tl.constexpr,
    G: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Merge the absorbed tokens' partials, and project them to out [T, heads, value].

    A program takes BLOCK_M value channels of one head, and strides over blocks of tokens. The merge
    is itself attention, BLOCK_N partials at a time: a token's scores are its own logsumexps.

    The next kernel may start at once, so before its own wait it must not read `out` or the
    partials. The output projection then loads its weights during attention. Started after the wait
    here, those loads held this kernel's up, and a layer of Kimi-K2 took 7 us longer on an H100.
    """
    pdl_launch_dependents(PDL)
    RANK: tl.constexpr = G.main.width
    PER_HEAD: tl.constexpr = (G.v.width + BLOCK_M - 1) // BLOCK_M
    head = tl.program_id(0) // PER_HEAD
    columns = tl.program_id(0) % PER_HEAD * BLOCK_M + tl.arange(0, BLOCK_M)
    channels, in_head = tl.arange(0, G.main.block)[None, :], columns < G.v.width
    weight_rows = kv_up + (head * G.kv_width + G.nope.width + columns[:, None]) * RANK
    weight = tl.load(weight_rows + channels, in_head[:, None] & (channels < RANK), 0.0)
    step = load_step(query_start_loc, seq_lens, num_seqs, capacity, P)
    query_lens, all_splits = plan_absorbed(step, P, G)
    ends, count = tl.cumsum(query_lens), tl.sum(query_lens)
    partial_ends = tl.cumsum(query_lens * all_splits)
    if count + tl.program_id(0) + tl.program_id(1) == 0:
        pdl_wait(PDL)  # One waiting program keeps dependent launches in order.
    # Few tokens are spread over all programs, since each must read its tokens' partials in turn.
    size = tl.minimum(tl.maximum(tl.cdiv(count, tl.num_programs(1)), 1), BLOCK_T)
    for index in tl.range(
        tl.program_id(1), tl.cdiv(count, size), tl.num_programs(1), disable_licm=True
    ):
        items = index * size + tl.arange(0, BLOCK_T)
        seqs, valid = locate_many(ends, items), items < tl.minimum(index * size + size, count)
        from_end, splits = items - tl.gather(ends, seqs, 0), tl.gather(all_splits, seqs, 0)
        tokens = tl.gather(step.starts + query_lens, seqs, 0) + from_end
        firsts = tl.gather(partial_ends, seqs, 0) + from_end * splits
        first, end = tl.min(firsts), tl.max(tl.where(valid, firsts + splits, 0))

        pdl_wait(PDL)
        row_max = tl.full([BLOCK_T], INITIAL_MAX, tl.float32)
        row_sum = tl.zeros([BLOCK_T], tl.float32)
        acc = tl.full([BLOCK_T, G.main.block], 0, tl.float32)
        for block in range(0, end - first, BLOCK_N):
            indices = first + block + tl.arange(0, BLOCK_N)
            rows = indices.to(tl.int64) * G.heads + head
            lse = tl.load(partial_lse + rows, indices < end, 0.0)
            mask = (indices < end)[:, None] & (channels < RANK)
            values = tl.load(partials + rows[:, None] * RANK + channels, mask, 0.0)
            split = indices[None, :] - firsts[:, None]
            scores = tl.where((split >= 0) & (split < splits[:, None]), lse[None, :], -float("inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            probs = tl.exp2(scores - new_max[:, None]).to(values.dtype)
            rescale, row_max = tl.exp2(row_max - new_max), new_max
            row_sum = row_sum * rescale + tl.sum(probs.to(tl.float32), 1)
            acc = tl.dot(probs, values, acc * rescale[:, None], input_precision="ieee")
        merged = (acc * (1.0 / tl.where(valid, row_sum, 1.0))[:, None]).to(weight.dtype)
        result = tl.dot(merged, tl.trans(weight), input_precision="ieee")
        out_rows = out + (tokens.to(tl.int64) * G.heads + head) * G.v.width
        tl.store(out_rows[:, None] + columns[None, :], result, valid[:, None] & in_head[None, :])
