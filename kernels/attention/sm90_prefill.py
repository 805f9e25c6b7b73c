"""Prefill attention for Hopper, in Gluon: a persistent, warp-specialized `attend_prefill`.

It follows FlashAttention 3, with one program on each SM. A producer warpgroup claims work tiles,
each BLOCK_M query rows of one sequence and KV head, and copies Q, K and V into pipelines in shared
memory, running ahead into the next work tile. It uses cp.async, since pages may be too small for
TMA, and upcasts an FP8 cache to float16 on the way. Each consumer warpgroup runs the main loop on
64 of the rows.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
)

from nibble.kernels.attention.sm90_mainloop import (
    MAX_ROW_SUM,
    WARPGROUP_M,
    KeyRange,
    Softmax,
    attend_tiles,
    mma_layout,
    scale_rows,
)
from nibble.kernels.attention.sm90_pipeline import (
    PLAIN,
    SWIZZLED,
    Pipeline,
    claim_work,
    load_scalars,
    make_pipeline,
    store_scalars,
    wait_empty,
    wait_full,
)
from nibble.kernels.attention.softmax import INITIAL_MAX, LOG2_E
from nibble.kernels.runtime.launch import pdl_wait

PRODUCER_THREADS = gl.constexpr(128)
COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # 16 bytes for each thread


class Work(NamedTuple):
    """A work tile. One without queries stops the consumers."""

    query_len: Any
    first_token: Any  # of the sequence
    context_len: Any  # the sequence's tokens before this step
    first_row: Any
    kv_head: Any
    work_id: Any


WORK_FIELDS = gl.constexpr(len(Work._fields))


@gluon.jit
def _query_rows(
    work: Work, WARPGROUP: gl.constexpr, LAYOUT: gl.constexpr, G: gl.constexpr
) -> gl.tuple:
    """Each row's token within the sequence and its head, both clamped, and whether it is valid."""
    rows = gl.arange(0, WARPGROUP_M, gl.SliceLayout(1, LAYOUT))
    rows += work.first_row + WARPGROUP * WARPGROUP_M
    heads = work.kv_head * G.group - G.offset + rows % G.group
    valid = (rows < work.query_len * G.group) & (heads >= 0) & (heads < G.heads)
    return gl.minimum(rows // G.group, work.query_len - 1), gl.where(valid, heads, 0), valid


@gluon.jit
def _head_pointers(
    base: gl.tensor, tokens: gl.tensor, heads: gl.tensor, G: gl.constexpr
) -> gl.tensor:
    rows = base + (tokens.to(gl.int64) * G.heads + heads) * G.width
    return rows[:, None] + gl.arange(0, G.width, gl.SliceLayout(0, COPY))[None, :]


@gluon.jit
def _positions(work: Work, BLOCK_M: gl.constexpr, G: gl.constexpr) -> gl.tuple:
    """The positions of a work tile's first and last query, and the first key that any row sees."""
    first = work.context_len + work.first_row // G.group
    last = gl.minimum((work.first_row + BLOCK_M - 1) // G.group, work.query_len - 1)
    first_key = gl.maximum(first + 1 - G.window, 0) if G.window > 0 else first * 0
    return first, work.context_len + last, first_key


@gluon.jit
def _push_work(
    queries: Pipeline, count: gl.tensor, work: Work, q: gl.tensor, G: gl.constexpr
) -> None:
    """Hand a work tile to the consumers, with its queries unless q is None."""
    q_buffers, work_queue = queries.buffers
    CONSUMERS: gl.constexpr = q_buffers.shape[0] // 2
    stage = wait_empty(queries, count)
    store_scalars(work_queue, stage, work)
    if q is not None:
        for warpgroup in gl.static_range(CONSUMERS):
            offsets, heads, _ = _query_rows(work, warpgroup, COPY, G)
            pointers = _head_pointers(q, work.first_token + offsets, heads, G)
            buffer = q_buffers.index(CONSUMERS * stage + warpgroup)
            async_copy.async_copy_global_to_shared(buffer, pointers)
    async_copy.mbarrier_arrive(queries.full.index(stage), increment_count=False)
    mbarrier.arrive(queries.full.index(stage))  # This extra arrival publishes the stores.


@gluon.jit
def _copy_async(pipeline: Pipeline, count: gl.tensor, pointers: gl.tensor) -> None:
    stage = wait_empty(pipeline, count)
    async_copy.async_copy_global_to_shared(pipeline.buffers[0].index(stage), pointers)
    async_copy.mbarrier_arrive(pipeline.full.index(stage), increment_count=False)


@gluon.jit
def _store_upcast(pipeline: Pipeline, count: gl.tensor, codes: gl.tensor) -> None:
    stage = wait_empty(pipeline, count)
    pipeline.buffers[0].index(stage).store(codes.to(gl.float8e4nv, bitcast=True).to(gl.float16))
    fence_async_shared()
    mbarrier.arrive(pipeline.full.index(stage))  # by one thread, after a barrier


@gluon.jit
def _key_pointers(
    paging: gl.tuple, tile: gl.tensor, BLOCK_N: gl.constexpr, G: gl.constexpr
) -> gl.tensor:
    """Point at a tile's keys. Those out of range may hold NaN or have no page, and are clamped."""
    cache, table_row, kv_head, first_key, last_key = paging
    positions = tile * BLOCK_N + gl.arange(0, BLOCK_N, gl.SliceLayout(1, COPY))
    positions = gl.minimum(positions, last_key)
    if G.window > 0:
        positions = gl.maximum(positions, first_key)
    pages = gl.load(table_row + (positions >> G.page_bits)).to(gl.int64)
    within = kv_head * G.head_stride + (positions & (G.page_size - 1)) * G.width
    starts = cache + pages * G.page_stride + within
    return starts[:, None] + gl.arange(0, G.width, gl.SliceLayout(0, COPY))[None, :]


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def _next_overflowed(overflowed: gl.tensor, work_id: gl.tensor, total: gl.tensor) -> gl.tensor:
    """Stride by the grid from `work_id` to a work tile that has overflowed, or past the last."""
    while gl.load(overflowed + work_id, work_id < total, 1) == 0:
        work_id += gl.num_programs(0)
    return work_id


@gluon.jit
def _producer(
    pipelines: gl.tuple,
    inputs: gl.tuple,
    sequences: gl.tuple,
    BLOCK_SEQS: gl.constexpr,
    T: gl.constexpr,
    FIXED_MAX: gl.constexpr,
    G: gl.constexpr,
) -> None:
    queries, keys, values = pipelines
    q, cache, counter, overflowed, repeating = inputs
    query_start_loc, seq_lens, table_rows, page_table, row_stride, num_seqs = sequences
    BLOCK_N: gl.constexpr = keys.buffers[0].shape[1]
    BLOCK_M: gl.constexpr = T.block_m
    PER_THREAD: gl.constexpr = BLOCK_SEQS // PRODUCER_THREADS
    seqs = gl.arange(0, BLOCK_SEQS, gl.BlockedLayout([PER_THREAD], [32], [4], [0]))
    query_lens = gl.load(query_start_loc + seqs + 1, seqs < num_seqs, 0)
    query_lens -= gl.load(query_start_loc + seqs, seqs < num_seqs, 0)
    blocks = gl.where(query_lens > 1, (query_lens * G.group + BLOCK_M - 1) // BLOCK_M, 0)
    ends = gl.associative_scan(blocks, 0, _add)
    total = gl.sum(blocks, 0) * G.kv_heads

    work_id, num_pushed, count = gl.program_id(0), 0, 0
    if repeating:
        work_id = _next_overflowed(overflowed, work_id, total)
    while work_id < total:
        block, kv_head = (total - 1 - work_id) // G.kv_heads, work_id % G.kv_heads  # longest first
        seq = gl.sum((ends <= block).to(gl.int32), 0)
        first_row = (block - gl.max(gl.where(ends <= block, ends, 0), 0)) * BLOCK_M
        start = gl.load(query_start_loc + seq)
        query_len = gl.load(query_start_loc + seq + 1) - start
        context_len = gl.load(seq_lens + seq) - query_len
        work = Work(query_len, start, context_len, first_row, kv_head, work_id)
        if FIXED_MAX:
            gl.store(overflowed + work_id, 0)
        table_row = page_table + gl.load(table_rows + seq).to(gl.int64) * row_stride
        _push_work(queries, num_pushed, work, q, G)
        num_pushed += 1
        _, last_key, first_key = _positions(work, BLOCK_M, G)
        paging = cache, table_row, kv_head, first_key, last_key
        for tile in range(first_key // BLOCK_N, last_key // BLOCK_N + 1):
            pointers = _key_pointers(paging, tile, BLOCK_N, G)
            if G.fp8:
                key_codes, value_codes = gl.load(pointers), gl.load(pointers + G.second_offset)
                _store_upcast(keys, count, key_codes)
                _store_upcast(values, count, value_codes)
            else:
                _copy_async(keys, count, pointers)
                _copy_async(values, count, pointers + G.second_offset)
            count += 1
        if repeating:
            work_id = _next_overflowed(overflowed, work_id + gl.num_programs(0), total)
        else:
            work_id = claim_work(counter, total)
    _push_work(queries, num_pushed, Work(0, 0, 0, 0, 0, 0), None, G)


@gluon.jit
def _consumer(
    pipelines: gl.tuple,
    tensors: gl.tuple,
    WARPGROUP: gl.constexpr,
    FIXED_MAX: gl.constexpr,
    G: gl.constexpr,
) -> None:
    queries, keys, values = pipelines
    out, sinks, scales, overflowed = tensors
    q_buffers, work_queue = queries.buffers
    CONSUMERS: gl.constexpr = q_buffers.shape[0] // 2
    BLOCK_N: gl.constexpr = keys.buffers[0].shape[1]
    SCORES: gl.constexpr = mma_layout(BLOCK_N)
    num_popped, count = 0, 0
    work = Work(*load_scalars(work_queue, wait_full(queries, num_popped), WORK_FIELDS))
    while work.query_len > 0:
        stage = num_popped % 2
        q = q_buffers.index(stage * CONSUMERS + WARPGROUP)
        first, last, first_key = _positions(work, CONSUMERS * WARPGROUP_M, G)
        offsets, heads, _ = _query_rows(work, WARPGROUP, SCORES, G)
        diagonal = work.context_len + offsets
        key_range = KeyRange(
            first_key // BLOCK_N * BLOCK_N, last, last + 1 - G.window, first, diagonal
        )
        row_max = gl.full([WARPGROUP_M], INITIAL_MAX, gl.float32, gl.SliceLayout(1, SCORES))
        row_sum = gl.full([WARPGROUP_M], 0, gl.float32, gl.SliceLayout(1, SCORES))
        if sinks is not None:
            row_max = gl.maximum(gl.load(sinks + heads).to(gl.float32) * LOG2_E, row_max)
            row_sum += 1
        state = Softmax(
            row_max, row_sum, gl.full([WARPGROUP_M, G.width], 0, gl.float32, mma_layout(G.width))
        )
        scale = G.scale * gl.load(scales + work.kv_head) if G.fp8 else G.scale
        state, count = attend_tiles(
            (q,),
            queries,
            stage,
            keys,
            values,
            count,
            state,
            key_range,
            scale,
            G.window,
            WARPGROUP,
            PINGPONG=0,
            FIXED_MAX=FIXED_MAX,
        )
        if FIXED_MAX:
            flags = overflowed + work.work_id + gl.zeros_like(offsets)
            gl.store(flags, 1, state.row_sum > MAX_ROW_SUM)
        v_scale = gl.load(scales + G.kv_heads + work.kv_head) if G.fp8 else 1.0
        result = scale_rows(state.acc, v_scale / state.row_sum).to(out.dtype.element_ty)
        out_offsets, out_heads, valid = _query_rows(work, WARPGROUP, COPY, G)
        pointers = _head_pointers(out, work.first_token + out_offsets, out_heads, G)
        gl.store(pointers, gl.convert_layout(result, COPY), valid[:, None])
        num_popped += 1
        work = Work(*load_scalars(work_queue, wait_full(queries, num_popped), WORK_FIELDS))


@gluon.jit(
    do_not_specialize=[
        "query_start_loc",
        "seq_lens",
        "table_rows",
        "page_table",
        "row_stride",
        "num_seqs",
        "repeating",
    ]
)
def attend_prefill_hopper(
    q: gl.tensor,
    sinks: gl.tensor,
    cache: gl.tensor,
    scales: gl.tensor,
    out: gl.tensor,
    query_start_loc: gl.tensor,
    seq_lens: gl.tensor,
    table_rows: gl.tensor,
    page_table: gl.tensor,
    row_stride: int,
    num_seqs: int,
    counter: gl.tensor,
    overflowed: gl.tensor,
    repeating: int,
    BLOCK_SEQS: gl.constexpr,
    T: gl.constexpr,
    FIXED_MAX: gl.constexpr,
    G: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """The contract of `attend_prefill`, for heads of 64, 128 or 256 channels, on any grid.

    `counter` hands out the work tiles, and is zero before and after. T is an `Sm90Tiles`.

    With FIXED_MAX, which the main loop describes, `overflowed` (int32) gets a flag for each work
    tile. A second launch without it, and with `repeating`, must compute the flagged ones again.
    So `out` may then not be q.
    """
    DTYPE: gl.constexpr = q.dtype.element_ty
    BLOCK_M: gl.constexpr = T.block_m
    STAGES: gl.constexpr = T.num_stages
    CONSUMERS: gl.constexpr = BLOCK_M // WARPGROUP_M
    KV_ARRIVALS: gl.constexpr = 1 if G.fp8 else PRODUCER_THREADS
    q_buffers = gl.allocate_shared_memory(DTYPE, [2 * CONSUMERS, WARPGROUP_M, G.width], SWIZZLED)
    k_buffers = gl.allocate_shared_memory(DTYPE, [STAGES, T.block_n, G.width], SWIZZLED)
    v_buffers = gl.allocate_shared_memory(DTYPE, [STAGES, T.block_n, G.width], SWIZZLED)
    work_queue = gl.allocate_shared_memory(gl.int32, [2 * WORK_FIELDS, 1], PLAIN)
    pipelines = (
        make_pipeline((q_buffers, work_queue), 2, PRODUCER_THREADS + 1, CONSUMERS),
        make_pipeline((k_buffers,), STAGES, KV_ARRIVALS, CONSUMERS),
        make_pipeline((v_buffers,), STAGES, KV_ARRIVALS, CONSUMERS),
    )
    sequences = query_start_loc, seq_lens, table_rows, page_table, row_stride, num_seqs
    inputs, outputs = (q, cache, counter, overflowed, repeating), (out, sinks, scales, overflowed)
    pdl_wait(PDL)
    # Gluon cannot keep a function in a variable, so no loop can build these lists.
    if CONSUMERS == 2:
        gl.warp_specialize(
            [
                (_consumer, (pipelines, outputs, gl.constexpr(0), FIXED_MAX, G)),
                (_consumer, (pipelines, outputs, gl.constexpr(1), FIXED_MAX, G)),
                (_producer, (pipelines, inputs, sequences, BLOCK_SEQS, T, FIXED_MAX, G)),
            ],
            [4, 4],
            [T.registers, 504 - 2 * T.registers],
        )
    elif CONSUMERS == 3:
        gl.warp_specialize(
            [
                (_consumer, (pipelines, outputs, gl.constexpr(0), FIXED_MAX, G)),
                (_consumer, (pipelines, outputs, gl.constexpr(1), FIXED_MAX, G)),
                (_consumer, (pipelines, outputs, gl.constexpr(2), FIXED_MAX, G)),
                (_producer, (pipelines, inputs, sequences, BLOCK_SEQS, T, FIXED_MAX, G)),
            ],
            [4, 4, 4],
            [T.registers, T.registers, 512 - 3 * T.registers],
        )
    else:
        gl.warp_specialize(
            [
                (_consumer, (pipelines, outputs, gl.constexpr(0), FIXED_MAX, G)),
                (_consumer, (pipelines, outputs, gl.constexpr(1), FIXED_MAX, G)),
                (_consumer, (pipelines, outputs, gl.constexpr(2), FIXED_MAX, G)),
                (_consumer, (pipelines, outputs, gl.constexpr(3), FIXED_MAX, G)),
                (_producer, (pipelines, inputs, sequences, BLOCK_SEQS, T, FIXED_MAX, G)),
            ],
            [4, 4, 4, 4],
            [T.registers, T.registers, T.registers, 480 - 4 * T.registers],
        )
