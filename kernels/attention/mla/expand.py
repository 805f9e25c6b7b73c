"""Expands one chunk of the cached latents into keys and values, and lists the work on that chunk.

The expansion buffer has a row for each key: every head's k_nope and value, and then k_pe. Each
sequence begins at a multiple of TILE rows, and repeats its last key to the end of its last tile.

The work list has the number of records in its first row, and then a `Record` in each row. A work
tile is one record for one head.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from nibble.kernels.attention.fp8 import from_fp8_bytes, load_kv_scales
from nibble.kernels.attention.mla.plan import (
    PAGING_ARGUMENTS,
    STEP_ARGUMENTS,
    TILE,
    Step,
    entry,
    load_step,
    locate,
    plan_expanded,
    sum_before,
)
from nibble.kernels.runtime.launch import pdl_wait


class Record(NamedTuple):
    """Up to TILE queries of one sequence, and one split of the chunk's keys that they see."""

    num_queries: Any
    first_token: Any
    out_row: Any  # the first query's row of the outputs and their logsumexps
    first_key: Any  # a row of the expansion buffer, as are the next two
    end_key: Any
    diagonal: Any  # the last key that the first query may see
    resumes: Any  # 1 if the outputs hold the result of earlier chunks, to be continued


RECORD_SIZE = tl.constexpr(len(Record._fields))


@triton.jit
def load_work(work_list: tl.tensor, index: tl.tensor, G: tl.constexpr) -> tuple[Record, tl.tensor]:
    """The record and the head of a work tile. Heads vary fastest, within groups of heads."""
    num_records, within = tl.load(work_list), index // G.head_group
    fields = work_list + (within % num_records + 1) * RECORD_SIZE
    values: tl.tuple = ()
    for field in tl.static_range(RECORD_SIZE):
        values += (tl.load(fields + field),)
    return Record(*values), within // num_records * G.head_group + index % G.head_group


@triton.jit
def _write_work_list(
    work_list: tl.tensor,
    step: Step,
    kv_tiles: tl.tensor,
    kv_starts: tl.tensor,
    num_tokens: int,
    P: tl.constexpr,
    G: tl.constexpr,
) -> None:
    """Write this program's share of the records. `kv_starts` count tiles from the chunk's start."""
    query_lens, all_splits = plan_expanded(step, P, G)
    in_chunk = (kv_starts < P.chunk_tiles) & (kv_starts + kv_tiles > 0)
    counts = tl.where(in_chunk, tl.cdiv(query_lens, TILE) * all_splits, 0)
    ends, num_records = tl.cumsum(counts), tl.sum(counts)
    tl.store(work_list, num_records, tl.program_id(0) == 0)
    for item in tl.range(tl.program_id(0), num_records, tl.num_programs(0), disable_licm=True):
        seq, index = locate(counts, ends, item)
        query_len, splits = entry(query_lens, seq), entry(all_splits, seq)
        start, kv_start = entry(step.starts, seq), entry(kv_starts, seq)
        query_tiles = tl.cdiv(query_len, TILE)
        split = index // query_tiles
        offset = (query_tiles - 1 - index % query_tiles) * TILE  # The longest come first.
        num_queries = tl.minimum(query_len - offset, TILE)
        diagonal = kv_start * TILE + entry(step.seq_lens, seq) - query_len + offset
        first_tile = tl.maximum(kv_start, 0)
        end_tile = tl.minimum(tl.cdiv(tl.maximum(diagonal + num_queries, 0), TILE), P.chunk_tiles)
        first_key = (first_tile + (end_tile - first_tile) * split // splits) * TILE
        end_key = (first_tile + (end_tile - first_tile) * (split + 1) // splits) * TILE
        # A split without keys gets one tile that is wholly masked, so kernels need no special case.
        diagonal = tl.where(first_key == end_key, -TILE, diagonal)
        end_key = tl.maximum(end_key, first_key + TILE)
        extra_row = sum_before(query_lens * (all_splits - 1), seq) + (split - 1) * query_len
        out_row = tl.where(split == 0, start, num_tokens + extra_row) + offset
        resumes = (kv_start < 0).to(tl.int32)
        record = Record(num_queries, start + offset, out_row, first_key, end_key, diagonal, resumes)
        for field in tl.static_range(RECORD_SIZE):
            tl.store(work_list + (item + 1) * RECORD_SIZE + field, record[field])


@triton.jit(do_not_specialize=[*STEP_ARGUMENTS, *PAGING_ARGUMENTS, "num_tokens", "chunk"])
def mla_expand(
    cache: tl.tensor,
    scales: tl.tensor,
    kv_up: tl.tensor,
    expanded: tl.tensor,
    work_list: tl.tensor,
    table_rows: tl.tensor,
    page_table: tl.tensor,
    row_stride: int,
    query_start_loc: tl.tensor,
    seq_lens: tl.tensor,
    num_seqs: int,
    capacity: int,
    num_tokens: int,
    chunk: int,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    P: tl.constexpr,
    G: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Fill the expansion buffer and the work list for one chunk, as a persistent GEMM.

    Its M is the chunk's keys, gathered from their pages; N is kv_up's rows, and K the rank.
    """
    RANK: tl.constexpr = G.main.width
    COLUMN_BLOCKS: tl.constexpr = (G.pe_column + BLOCK_N - 1) // BLOCK_N
    DTYPE: tl.constexpr = expanded.dtype.element_ty
    step = load_step(query_start_loc, seq_lens, num_seqs, capacity, P)
    kv_tiles = tl.where(step.expanded, tl.cdiv(step.seq_lens, TILE), 0)
    kv_ends, first_tile = tl.cumsum(kv_tiles), chunk * P.chunk_tiles
    num_tiles = tl.minimum(tl.sum(kv_tiles) - first_tile, P.chunk_tiles)
    scale, _ = load_kv_scales(scales, 0, G)

    pdl_wait(PDL)
    if num_tiles <= 0:
        tl.store(work_list, 0, tl.program_id(0) == 0)
        return
    _write_work_list(work_list, step, kv_tiles, kv_ends - kv_tiles - first_tile, num_tokens, P, G)
    num_items = num_tiles * (TILE // BLOCK_M * COLUMN_BLOCKS)
    for item in tl.range(tl.program_id(0), num_items, tl.num_programs(0), disable_licm=True):
        first_row, first_column = item // COLUMN_BLOCKS * BLOCK_M, item % COLUMN_BLOCKS * BLOCK_N
        seq, tile = locate(kv_tiles, kv_ends, first_tile + first_row // TILE)
        table_row = page_table + tl.load(table_rows + seq).to(tl.int64) * row_stride
        keys = tile * TILE + first_row % TILE.value + tl.arange(0, BLOCK_M)[:, None]
        keys = tl.minimum(keys, tl.load(seq_lens + seq) - 1)
        pages = tl.load(table_row + (keys >> G.page_bits)).to(tl.int64)
        latents = cache + pages * G.page_stride + (keys & (G.page_size - 1)) * G.width
        columns = first_column + tl.arange(0, BLOCK_N)[None, :]
        in_range = (columns < G.pe_column) | (G.pe_column % BLOCK_N == 0)
        acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for k in range(0, RANK, BLOCK_K):
            channels = k + tl.arange(0, BLOCK_K)
            in_rank = (channels < RANK) | (RANK % BLOCK_K == 0)
            latent = tl.load(latents + channels[None, :], in_rank[None, :], 0)
            weight = tl.load(
                kv_up + columns * RANK + channels[:, None], in_rank[:, None] & in_range, 0
            )
            acc = tl.dot(from_fp8_bytes(latent, G).to(DTYPE), weight, acc, input_precision="ieee")
        rows = expanded + (first_row + tl.arange(0, BLOCK_M)[:, None]) * G.expanded_width
        tl.store(rows + columns, (acc * scale).to(DTYPE), in_range)
        if first_column == 0:
            pe_channels = tl.arange(0, G.pe.block)[None, :]
            k_pe = tl.load(latents + RANK + pe_channels, pe_channels < G.pe.width, 0)
            k_pe = from_fp8_bytes(k_pe, G).to(tl.float32) * scale
            tl.store(rows + G.pe_column + pe_channels, k_pe, pe_channels < G.pe.width)
