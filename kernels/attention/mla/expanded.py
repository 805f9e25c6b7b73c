"""MLA's expanded form in Triton: attention to one chunk of keys, and the merge of the splits.

`out` [rows, heads, value] holds normalized outputs, and `lse` [rows, heads] their logsumexps to the
base 2. A sequence's first split has its tokens' own rows. Its other splits have rows from T on, in
the order of sequence, split and token. Each chunk continues the online softmax from those rows.
"""

import triton
import triton.language as tl

from nibble.kernels.attention.mla.expand import load_work
from nibble.kernels.attention.mla.plan import (
    STEP_ARGUMENTS,
    TILE,
    entry,
    load_step,
    locate,
    plan_expanded,
    sum_before,
)
from nibble.kernels.attention.softmax import INITIAL_MAX
from nibble.kernels.runtime.launch import pdl_wait


@triton.jit
def _load_span(rows: tl.tensor, valid: tl.tensor, SPAN: tl.constexpr) -> tl.tensor:
    channels = tl.arange(0, SPAN.block)[None, :]
    return tl.load(rows[:, None] + channels, valid[:, None] & (channels < SPAN.width), 0.0)


@triton.jit
def _store_span(rows: tl.tensor, x: tl.tensor, valid: tl.tensor, SPAN: tl.constexpr) -> None:
    channels = tl.arange(0, SPAN.block)[None, :]
    tl.store(rows[:, None] + channels, x, valid[:, None] & (channels < SPAN.width))


@triton.jit
def mla_attend_expanded(
    q: tl.tensor,
    q_stride: int,
    q_pe: tl.tensor,
    expanded: tl.tensor,
    work_list: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    G: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Causal FlashAttention for the work list's tiles, BLOCK_M queries at a time, on any grid.

    q [T, heads, nope + rope] gives q_nope, and its tokens may be strided; q_pe is [T, heads, rope].
    """
    NOPE: tl.constexpr = G.nope
    PE: tl.constexpr = G.pe
    VALUE: tl.constexpr = G.v
    PARTS: tl.constexpr = TILE.value // BLOCK_M
    pdl_wait(PDL)
    num_items = tl.load(work_list) * (G.heads * PARTS)
    for item in tl.range(tl.program_id(0), num_items, tl.num_programs(0), disable_licm=True):
        work, head = load_work(work_list, item // PARTS, G)
        first_query = item % PARTS * BLOCK_M
        if first_query < work.num_queries:
            offsets = first_query + tl.arange(0, BLOCK_M)
            tokens, valid = (work.first_token + offsets).to(tl.int64), offsets < work.num_queries
            queries = _load_span(q + tokens * q_stride + head * G.query_width, valid, NOPE)
            queries_pe = _load_span(q_pe + (tokens * G.heads + head) * PE.width, valid, PE)
            out_rows = (work.out_row + offsets).to(tl.int64) * G.heads + head
            resumes = valid & (work.resumes != 0)
            row_max, row_sum = tl.load(lse + out_rows, resumes, INITIAL_MAX), resumes.to(tl.float32)
            acc = _load_span(out + out_rows * VALUE.width, resumes, VALUE).to(tl.float32)
            every_key = tl.full([BLOCK_N], True, tl.int1)
            for done in range(0, work.end_key - work.first_key, BLOCK_N):
                key = work.first_key + done
                rows = expanded + (key + tl.arange(0, BLOCK_N)) * G.expanded_width
                k_nope = _load_span(rows + head * G.kv_width, every_key, NOPE)
                k_pe = _load_span(rows + G.pe_column, every_key, PE)
                values = _load_span(rows + head * G.kv_width + NOPE.width, every_key, VALUE)
                scores = tl.dot(queries, tl.trans(k_nope), input_precision="ieee")
                scores = tl.dot(queries_pe, tl.trans(k_pe), scores, input_precision="ieee")
                if key + BLOCK_N - 1 > work.diagonal + first_query:
                    diagonal = (work.diagonal + offsets - key)[:, None]
                    visible = tl.arange(0, BLOCK_N)[None, :] <= diagonal
                    scores = tl.where(visible, scores, -float("inf"))
                new_max = tl.maximum(row_max, tl.max(scores, 1) * G.scale)
                probs = tl.exp2(scores * G.scale - new_max[:, None])
                rescale, row_max = tl.exp2(row_max - new_max), new_max
                row_sum = row_sum * rescale + tl.sum(probs, 1)
                acc *= rescale[:, None]
                acc = tl.dot(probs.to(values.dtype), values, acc, input_precision="ieee")
            row_sum = tl.where(row_sum == 0, 1.0, row_sum)  # A row may see no key of its split.
            _store_span(out + out_rows * VALUE.width, acc * (1.0 / row_sum)[:, None], valid, VALUE)
            tl.store(lse + out_rows, row_max + tl.log2(row_sum), valid)


@triton.jit(do_not_specialize=[*STEP_ARGUMENTS, "num_tokens"])
def mla_merge_expanded(
    out: tl.tensor,
    lse: tl.tensor,
    query_start_loc: tl.tensor,
    seq_lens: tl.tensor,
    num_seqs: int,
    capacity: int,
    num_tokens: int,
    BLOCK_M: tl.constexpr,
    P: tl.constexpr,
    G: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Merge each sequence's other splits into its first, BLOCK_M heads at a time, on any grid."""
    VALUE: tl.constexpr = G.v
    step = load_step(query_start_loc, seq_lens, num_seqs, capacity, P)
    query_lens, all_splits = plan_expanded(step, P, G)
    counts = tl.where(all_splits > 1, tl.cdiv(query_lens * G.heads, BLOCK_M), 0)
    ends, num_items = tl.cumsum(counts), tl.sum(counts)
    pdl_wait(PDL)
    for item in tl.range(tl.program_id(0), num_items, tl.num_programs(0), disable_licm=True):
        seq, index = locate(counts, ends, item)
        offsets = index * BLOCK_M + tl.arange(0, BLOCK_M)
        num_rows = entry(query_lens, seq) * G.heads
        extra_row = num_tokens + sum_before(query_lens * (all_splits - 1), seq)
        own_rows = entry(step.starts, seq).to(tl.int64) * G.heads + offsets
        valid = offsets < num_rows
        row_max, row_sum = tl.load(lse + own_rows, valid, 0.0), tl.full([BLOCK_M], 1, tl.float32)
        acc = _load_span(out + own_rows * VALUE.width, valid, VALUE).to(tl.float32)
        for split in tl.range(entry(all_splits, seq) - 1, num_stages=4):
            rows = extra_row.to(tl.int64) * G.heads + split * num_rows + offsets
            split_lse = tl.load(lse + rows, valid, 0.0)
            partial = _load_span(out + rows * VALUE.width, valid, VALUE).to(tl.float32)
            new_max = tl.maximum(row_max, split_lse)
            rescale, prob = tl.exp2(row_max - new_max), tl.exp2(split_lse - new_max)
            row_max, row_sum = new_max, row_sum * rescale + prob
            acc = acc * rescale[:, None] + partial * prob[:, None]
        _store_span(out + own_rows * VALUE.width, acc * (1.0 / row_sum)[:, None], valid, VALUE)
