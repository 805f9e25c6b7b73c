"""Prefill attention for Hopper, in Gluon: a persistent, warp-specialized `attend_prefill`.

It follows FlashAttention 3, with one program on each SM. A producer warpgroup claims work tiles,
each 128 query rows of one sequence and KV head, and copies Q, K and V into pipelines in shared
memory, running ahead into the next work tile. It uses cp.async, since pages may be too small for
TMA, and upcasts an FP8 cache to float16 on the way. Two consumer warpgroups take 64 rows each, and
compute a KV tile's softmax while the WGMMA of the previous tile's P @ V runs.

A pipeline is (buffers, full, empty), with an mbarrier of each kind for each stage. Use number n of
a pipeline of S stages is phase n // S of stage n % S. Consumers wait for that phase of `full`. The
producer waits for the previous phase of `empty`, which a fresh barrier grants at once.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from nibble.kernels.attention.softmax import INITIAL_MAX, LOG2_E
from nibble.kernels.runtime.launch import pdl_wait

WARPGROUP_M = gl.constexpr(64)  # query rows of each consumer warpgroup
PRODUCER_THREADS = gl.constexpr(128)
WORK_FIELDS = gl.constexpr(5)
COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
FLAT = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def _make_pipeline(buffers: gl.tensor, SIZE: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.tuple:
    full = gl.allocate_shared_memory(gl.int64, [SIZE, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [SIZE, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(SIZE):
        mbarrier.init(full.index(stage), ARRIVALS)
        mbarrier.init(empty.index(stage), 2)
    return buffers, full, empty


@gluon.jit
def _wait_empty(pipeline: gl.tuple, count: gl.tensor) -> gl.tensor:
    stage = count % pipeline[2].shape[0]
    mbarrier.wait(pipeline[2].index(stage), (count // pipeline[2].shape[0] & 1) ^ 1)
    return stage


@gluon.jit
def _wait_full(pipeline: gl.tuple, count: gl.tensor) -> gl.tensor:
    stage = count % pipeline[1].shape[0]
    mbarrier.wait(pipeline[1].index(stage), count // pipeline[1].shape[0] & 1)
    return stage


@gluon.jit
def _release(pipeline: gl.tuple, stage: gl.tensor) -> None:
    mbarrier.arrive(pipeline[2].index(stage))


@gluon.jit
def _copy_async(pipeline: gl.tuple, count: gl.tensor, pointers: gl.tensor) -> None:
    stage = _wait_empty(pipeline, count)
    async_copy.async_copy_global_to_shared(pipeline[0].index(stage), pointers)
    async_copy.mbarrier_arrive(pipeline[1].index(stage), increment_count=False)


@gluon.jit
def _store_upcast(pipeline: gl.tuple, count: gl.tensor, codes: gl.tensor) -> None:
    stage = _wait_empty(pipeline, count)
    pipeline[0].index(stage).store(codes.to(gl.float8e4nv, bitcast=True).to(gl.float16))
    fence_async_shared()
    mbarrier.arrive(pipeline[1].index(stage))  # by one thread, after a barrier


@gluon.jit
def _query_rows(
    work: gl.tuple, warpgroup: gl.constexpr, LAYOUT: gl.constexpr, G: gl.constexpr
) -> gl.tuple:
    """Each row's token within the sequence and its head, both clamped, and whether it is valid."""
    _, query_len, _, first_row, kv_head = work
    rows = (
        first_row + warpgroup * WARPGROUP_M + gl.arange(0, WARPGROUP_M, gl.SliceLayout(1, LAYOUT))
    )
    heads = kv_head * G.group - G.offset + rows % G.group
    valid = (rows < query_len * G.group) & (heads >= 0) & (heads < G.heads)
    return gl.minimum(rows // G.group, query_len - 1), gl.where(valid, heads, 0), valid


@gluon.jit
def _head_pointers(
    base: gl.tensor, tokens: gl.tensor, heads: gl.tensor, G: gl.constexpr
) -> gl.tensor:
    rows = base + (tokens.to(gl.int64) * G.heads + heads) * G.width
    return rows[:, None] + gl.arange(0, G.width, gl.SliceLayout(0, COPY))[None, :]


@gluon.jit
def _key_range(work: gl.tuple, G: gl.constexpr) -> gl.tuple:
    """The first and last key that any row of a work tile sees, and those that all rows see."""
    _, query_len, context_len, first_row, _ = work
    first_position = context_len + first_row // G.group
    last_position = context_len + gl.minimum(
        (first_row + 2 * WARPGROUP_M - 1) // G.group, query_len - 1
    )
    first_key, last_window_start = first_position * 0, first_position * 0
    if G.window > 0:
        first_key = gl.maximum(first_position + 1 - G.window, 0)
        last_window_start = last_position + 1 - G.window
    return first_key, last_position, last_window_start, first_position


@gluon.jit
def _push_work(
    queries: gl.tuple,
    work_queue: gl.tensor,
    count: gl.tensor,
    work: gl.tuple,
    q: gl.tensor,
    G: gl.constexpr,
) -> None:
    """Hand a work tile and its queries to the consumers. With q None, it tells them to stop."""
    stage = _wait_empty(queries, count)
    for field in gl.static_range(WORK_FIELDS):
        work_queue.index(stage * WORK_FIELDS + field).store(
            gl.full([1], 0, gl.int32, FLAT) + work[field]
        )
    if q is not None:
        for warpgroup in gl.static_range(2):
            q_offsets, heads, _ = _query_rows(work, warpgroup, COPY, G)
            pointers = _head_pointers(q, work[0] + q_offsets, heads, G)
            async_copy.async_copy_global_to_shared(
                queries[0].index(2 * stage + warpgroup), pointers
            )
    async_copy.mbarrier_arrive(queries[1].index(stage), increment_count=False)
    mbarrier.arrive(queries[1].index(stage))  # This extra arrival publishes the stores.


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def _producer(
    pipelines: gl.tuple, inputs: gl.tuple, BLOCK_SEQS: gl.constexpr, G: gl.constexpr
) -> None:
    work_queue, queries, keys, values = pipelines
    q, cache, query_start_loc, seq_lens, table_rows, page_table, row_stride, num_seqs, counter = (
        inputs
    )
    BLOCK_N: gl.constexpr = keys[0].shape[1]
    seqs = gl.arange(
        0, BLOCK_SEQS, gl.BlockedLayout([BLOCK_SEQS // PRODUCER_THREADS], [32], [4], [0])
    )
    query_lens = gl.load(query_start_loc + seqs + 1, seqs < num_seqs, 0)
    query_lens -= gl.load(query_start_loc + seqs, seqs < num_seqs, 0)
    blocks = gl.where(
        query_lens > 1, (query_lens * G.group + 2 * WARPGROUP_M - 1) // (2 * WARPGROUP_M), 0
    )
    ends = gl.associative_scan(blocks, 0, _add)
    total = gl.sum(blocks, 0) * G.kv_heads

    work_id, num_pushed, count = gl.program_id(0), 0, 0
    while work_id < total:
        block, kv_head = (total - 1 - work_id) // G.kv_heads, work_id % G.kv_heads  # longest first
        seq = gl.sum((ends <= block).to(gl.int32), 0)
        first_row = (block - gl.max(gl.where(ends <= block, ends, 0), 0)) * (2 * WARPGROUP_M)
        start = gl.load(query_start_loc + seq)
        query_len = gl.load(query_start_loc + seq + 1) - start
        work = start, query_len, gl.load(seq_lens + seq) - query_len, first_row, kv_head
        table_row = page_table + gl.load(table_rows + seq).to(gl.int64) * row_stride
        _push_work(queries, work_queue, num_pushed, work, q, G)
        num_pushed += 1
        first_key, last_position, _, _ = _key_range(work, G)
        for tile in range(first_key // BLOCK_N, last_position // BLOCK_N + 1):
            # Keys out of range may hold NaN or have no page, so positions are clamped.
            key_positions = gl.minimum(
                tile * BLOCK_N + gl.arange(0, BLOCK_N, gl.SliceLayout(1, COPY)), last_position
            )
            if G.window > 0:
                key_positions = gl.maximum(key_positions, first_key)
            pages = gl.load(table_row + (key_positions >> G.page_bits)).to(gl.int64)
            within = kv_head * G.head_stride + (key_positions & (G.page_size - 1)) * G.width
            rows = cache + pages * G.page_stride + within
            pointers = rows[:, None] + gl.arange(0, G.width, gl.SliceLayout(0, COPY))[None, :]
            if G.fp8:
                key_codes, value_codes = gl.load(pointers), gl.load(pointers + G.second_offset)
                _store_upcast(keys, count, key_codes)
                _store_upcast(values, count, value_codes)
            else:
                _copy_async(keys, count, pointers)
                _copy_async(values, count, pointers + G.second_offset)
            count += 1
        claimed = gl.atomic_add(counter, 1, sem="relaxed")
        gl.store(counter, 0, claimed == total - 1)  # There is one claim for each work tile.
        work_id = claimed + gl.num_programs(0)
    _push_work(queries, work_queue, num_pushed, (0, 0, 0, 0, 0), None, G)


@gluon.jit
def _pop_work(queries: gl.tuple, work_queue: gl.tensor, count: gl.tensor) -> gl.tuple:
    stage = _wait_full(queries, count)
    work: gl.tuple = ()
    for field in gl.static_range(WORK_FIELDS):
        work += (gl.max(work_queue.index(stage * WORK_FIELDS + field).load(FLAT), 0),)
    return work


@gluon.jit
def _softmax_step(
    scores: gl.tensor,
    row_max: gl.tensor,
    row_sum: gl.tensor,
    tile_start: gl.tensor,
    positions: gl.tensor,
    key_range: gl.tuple,
    scale: gl.tensor,
    G: gl.constexpr,
) -> gl.tuple:
    """A KV tile's probabilities, the factor that rescales acc, and the new row_max and row_sum."""
    BLOCK_N: gl.constexpr = scores.shape[1]
    if (tile_start + BLOCK_N - 1 > key_range[3]) | (tile_start < key_range[2]):
        diagonal = (positions - tile_start)[:, None]
        columns = gl.arange(0, BLOCK_N, gl.SliceLayout(0, scores.type.layout))[None, :]
        visible = columns <= diagonal
        if G.window > 0:
            visible &= columns > diagonal - G.window
        scores = gl.where(visible, scores, -float("inf"))
    new_max = gl.maximum(row_max, gl.max(scores, 1) * scale)
    probs, rescale = gl.exp2(scores * scale - new_max[:, None]), gl.exp2(row_max - new_max)
    return probs, rescale, new_max, row_sum * rescale + gl.sum(probs, 1)


@gluon.jit
def _consumer(
    pipelines: gl.tuple,
    out: gl.tensor,
    sinks: gl.tensor,
    scales: gl.tensor,
    warpgroup: gl.constexpr,
    G: gl.constexpr,
) -> None:
    work_queue, queries, keys, values = pipelines
    BLOCK_N: gl.constexpr = keys[0].shape[1]
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_N, 16])
    ACC: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, G.width, 16])
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, ACC, 2)
    PER_ROW: gl.constexpr = gl.SliceLayout(1, ACC)
    DTYPE: gl.constexpr = keys[0].dtype
    unused = gl.full([WARPGROUP_M, BLOCK_N], 0, gl.float32, SCORES)

    num_popped, count = 0, 0
    work = _pop_work(queries, work_queue, num_popped)
    while work[1] > 0:
        q = queries[0].index(num_popped % 2 * 2 + warpgroup)
        key_range = _key_range(work, G)
        q_offsets, heads, _ = _query_rows(work, warpgroup, SCORES, G)
        row_max = gl.full([WARPGROUP_M], INITIAL_MAX, gl.float32, gl.SliceLayout(1, SCORES))
        row_sum = gl.full([WARPGROUP_M], 0, gl.float32, gl.SliceLayout(1, SCORES))
        if sinks is not None:
            row_max = gl.maximum(gl.load(sinks + heads).to(gl.float32) * LOG2_E, row_max)
            row_sum += 1
        scale = G.scale * gl.load(scales + work[4]) if G.fp8 else G.scale
        positions, tile_start = work[2] + q_offsets, key_range[0] // BLOCK_N * BLOCK_N

        k = _wait_full(keys, count)
        scores = warpgroup_mma(q, keys[0].index(k).permute((1, 0)), unused, use_acc=False)
        _release(keys, k)
        probs, rescale, row_max, row_sum = _softmax_step(
            scores, row_max, row_sum, tile_start, positions, key_range, scale, G
        )
        p = gl.convert_layout(probs.to(DTYPE), OPERAND)
        acc = gl.full([WARPGROUP_M, G.width], 0, gl.float32, ACC)
        for key in range(tile_start + BLOCK_N, key_range[1] + 1, BLOCK_N):
            k = _wait_full(keys, count + 1)
            k_transposed = keys[0].index(k).permute((1, 0))
            qk_in_flight = warpgroup_mma(q, k_transposed, unused, use_acc=False, is_async=True)
            v = _wait_full(values, count)
            pv_in_flight = warpgroup_mma(p, values[0].index(v), acc, is_async=True)
            scores = warpgroup_mma_wait(1, deps=[qk_in_flight])
            _release(keys, k)
            probs, rescale, row_max, row_sum = _softmax_step(
                scores, row_max, row_sum, key, positions, key_range, scale, G
            )
            # This passes at once. Without its branch, ptxas moves the next wait above the softmax.
            _wait_full(values, count)
            # Naming p keeps its registers from being reused while the WGMMA reads them.
            acc, p, probs = warpgroup_mma_wait(0, deps=[pv_in_flight, p, probs])
            _release(values, v)
            acc *= gl.convert_layout(rescale, PER_ROW, assert_trivial=True)[:, None]
            p = gl.convert_layout(probs.to(DTYPE), OPERAND)
            count += 1
        v = _wait_full(values, count)
        pv_in_flight = warpgroup_mma(p, values[0].index(v), acc, is_async=True)
        acc, p = warpgroup_mma_wait(0, deps=[pv_in_flight, p])
        _release(values, v)
        _release(queries, num_popped % 2)
        count += 1
        num_popped += 1

        value_scale = gl.load(scales + G.kv_heads + work[4]) if G.fp8 else 1.0
        acc *= gl.convert_layout(value_scale / row_sum, PER_ROW, assert_trivial=True)[:, None]
        out_offsets, out_heads, valid = _query_rows(work, warpgroup, COPY, G)
        result = gl.convert_layout(acc.to(out.dtype.element_ty), COPY)
        gl.store(_head_pointers(out, work[0] + out_offsets, out_heads, G), result, valid[:, None])
        work = _pop_work(queries, work_queue, num_popped)


@gluon.jit(
    do_not_specialize=[
        "query_start_loc",
        "seq_lens",
        "table_rows",
        "page_table",
        "row_stride",
        "num_seqs",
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
    BLOCK_SEQS: gl.constexpr,
    BLOCK_N: gl.constexpr,
    STAGES: gl.constexpr,
    G: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """The contract of `attend_prefill`, for heads of 64, 128 or 256 channels, on any grid.

    `counter` hands out the work tiles, and is zero before and after. A work tile is (first token,
    query length, context length, first row, KV head).
    """
    DTYPE: gl.constexpr = q.dtype.element_ty
    TILE: gl.constexpr = gl.NVMMASharedLayout(128, 16, 2)
    q_buffers = gl.allocate_shared_memory(DTYPE, [4, WARPGROUP_M, G.width], TILE)
    k_buffers = gl.allocate_shared_memory(DTYPE, [STAGES, BLOCK_N, G.width], TILE)
    v_buffers = gl.allocate_shared_memory(DTYPE, [STAGES, BLOCK_N, G.width], TILE)
    pipelines = (
        gl.allocate_shared_memory(gl.int32, [2 * WORK_FIELDS, 1], PLAIN),
        _make_pipeline(q_buffers, 2, PRODUCER_THREADS + 1),
        _make_pipeline(k_buffers, STAGES, 1 if G.fp8 else PRODUCER_THREADS),
        _make_pipeline(v_buffers, STAGES, 1 if G.fp8 else PRODUCER_THREADS),
    )
    inputs = (
        q,
        cache,
        query_start_loc,
        seq_lens,
        table_rows,
        page_table,
        row_stride,
        num_seqs,
        counter,
    )
    pdl_wait(PDL)
    gl.warp_specialize(
        [
            (_consumer, (pipelines, out, sinks, scales, gl.constexpr(0), G)),
            (_consumer, (pipelines, out, sinks, scales, gl.constexpr(1), G)),
            (_producer, (pipelines, inputs, BLOCK_SEQS, G)),
        ],
        [4, 4],
        [208, 88] if G.fp8 else [216, 72],
    )
