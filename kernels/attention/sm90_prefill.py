"""Prefill attention for Hopper, in Gluon: `attend_prefill` with its warps specialized.

One program stays on each processor. Its loader warps claim jobs, each 128 rows of one sequence and
KV head, and copy queries, keys and values into rings in shared memory, running on into the next
job. They widen an FP8 cache to float16 on the way. Two groups of warps take 64 rows each, and do a
tile's softmax while the tensor cores multiply the tile before it by its values.

A ring is (buffers, full, free), with a barrier of each kind for each buffer. Use number n of a ring
of S buffers is round n // S of buffer n % S. Readers wait for that round of `full`. The loader
waits for the round before of `free`, which a fresh barrier grants at once.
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

from nibble.kernels.attention.tile import LOG2_E, NO_PEAK
from nibble.kernels.runtime.launch import pdl_wait

HALF = gl.constexpr(64)  # rows of a group of warps
LOADERS = gl.constexpr(128)  # threads
JOB_FIELDS = gl.constexpr(5)
COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
FLAT = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def _make_ring(buffers: gl.tensor, SIZE: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.tuple:
    full = gl.allocate_shared_memory(gl.int64, [SIZE, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [SIZE, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(SIZE):
        mbarrier.init(full.index(index), ARRIVALS)
        mbarrier.init(free.index(index), 2)
    return buffers, full, free


@gluon.jit
def _wait_free(ring: gl.tuple, use: gl.tensor) -> gl.tensor:
    index = use % ring[2].shape[0]
    mbarrier.wait(ring[2].index(index), (use // ring[2].shape[0] & 1) ^ 1)
    return index


@gluon.jit
def _wait_full(ring: gl.tuple, use: gl.tensor) -> gl.tensor:
    index = use % ring[1].shape[0]
    mbarrier.wait(ring[1].index(index), use // ring[1].shape[0] & 1)
    return index


@gluon.jit
def _release(ring: gl.tuple, index: gl.tensor) -> None:
    mbarrier.arrive(ring[2].index(index))


@gluon.jit
def _fill(ring: gl.tuple, use: gl.tensor, pointers: gl.tensor) -> None:
    index = _wait_free(ring, use)
    async_copy.async_copy_global_to_shared(ring[0].index(index), pointers)
    async_copy.mbarrier_arrive(ring[1].index(index), increment_count=False)


@gluon.jit
def _fill_widened(ring: gl.tuple, use: gl.tensor, codes: gl.tensor) -> None:
    index = _wait_free(ring, use)
    ring[0].index(index).store(codes.to(gl.float8e4nv, bitcast=True).to(gl.float16))
    fence_async_shared()
    mbarrier.arrive(ring[1].index(index))  # by one thread, after a barrier


@gluon.jit
def _rows(job: gl.tuple, half: gl.constexpr, LAYOUT: gl.constexpr, G: gl.constexpr) -> gl.tuple:
    """Each row's token within the sequence, its head, and whether it exists; if not, a stand-in."""
    _, count, _, first_row, kv_head = job
    rows = first_row + half * HALF + gl.arange(0, HALF, gl.SliceLayout(1, LAYOUT))
    heads = kv_head * G.group - G.offset + rows % G.group
    real = (rows < count * G.group) & (heads >= 0) & (heads < G.heads)
    return gl.minimum(rows // G.group, count - 1), gl.where(real, heads, 0), real


@gluon.jit
def _places(base: gl.tensor, tokens: gl.tensor, heads: gl.tensor, G: gl.constexpr) -> gl.tensor:
    rows = base + (tokens.to(gl.int64) * G.heads + heads) * G.width
    return rows[:, None] + gl.arange(0, G.width, gl.SliceLayout(0, COPY))[None, :]


@gluon.jit
def _reach(job: gl.tuple, G: gl.constexpr) -> gl.tuple:
    """The first and last key that any of a job's rows sees, and those that all of them see."""
    _, count, cached, first_row, _ = job
    earliest = cached + first_row // G.group
    latest = cached + gl.minimum((first_row + 2 * HALF - 1) // G.group, count - 1)
    low, seen_by_all = earliest * 0, earliest * 0
    if G.window > 0:
        low = gl.maximum(earliest + 1 - G.window, 0)
        seen_by_all = latest + 1 - G.window
    return low, latest, seen_by_all, earliest


@gluon.jit
def _post(
    queries: gl.tuple, jobs: gl.tensor, use: gl.tensor, job: gl.tuple, q: gl.tensor, G: gl.constexpr
) -> None:
    """Hands a job and its queries to the readers. With q None, it is the one that stops them."""
    index = _wait_free(queries, use)
    for field in gl.static_range(JOB_FIELDS):
        jobs.index(index * JOB_FIELDS + field).store(gl.full([1], 0, gl.int32, FLAT) + job[field])
    if q is not None:
        for half in gl.static_range(2):
            steps, heads, _ = _rows(job, half, COPY, G)
            places = _places(q, job[0] + steps, heads, G)
            async_copy.async_copy_global_to_shared(queries[0].index(2 * index + half), places)
    async_copy.mbarrier_arrive(queries[1].index(index), increment_count=False)
    mbarrier.arrive(queries[1].index(index))  # the one more arrival, which publishes the stores


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def _load(rings: gl.tuple, inputs: gl.tuple, SEQS: gl.constexpr, G: gl.constexpr) -> None:
    jobs, queries, keys, values = rings
    q, cache, query_start_loc, seq_lens, table_rows, page_table, row_stride, num_seqs, counter = (
        inputs
    )
    KEYS: gl.constexpr = keys[0].shape[1]
    seqs = gl.arange(0, SEQS, gl.BlockedLayout([SEQS // LOADERS], [32], [4], [0]))
    counts = gl.load(query_start_loc + seqs + 1, seqs < num_seqs, 0)
    counts -= gl.load(query_start_loc + seqs, seqs < num_seqs, 0)
    blocks = gl.where(counts > 1, (counts * G.group + 2 * HALF - 1) // (2 * HALF), 0)
    ends = gl.associative_scan(blocks, 0, _add)
    total = gl.sum(blocks, 0) * G.kv_heads

    item, posted, use = gl.program_id(0), 0, 0
    while item < total:
        block, kv_head = (total - 1 - item) // G.kv_heads, item % G.kv_heads  # the latest first
        seq = gl.sum((ends <= block).to(gl.int32), 0)
        first_row = (block - gl.max(gl.where(ends <= block, ends, 0), 0)) * (2 * HALF)
        start = gl.load(query_start_loc + seq)
        count = gl.load(query_start_loc + seq + 1) - start
        job = start, count, gl.load(seq_lens + seq) - count, first_row, kv_head
        table_row = page_table + gl.load(table_rows + seq).to(gl.int64) * row_stride
        _post(queries, jobs, posted, job, q, G)
        posted += 1
        low, latest, _, _ = _reach(job, G)
        for tile in range(low // KEYS, latest // KEYS + 1):
            # Keys out of reach may hold NaN or have no page: the nearest stands in.
            seen = gl.minimum(tile * KEYS + gl.arange(0, KEYS, gl.SliceLayout(1, COPY)), latest)
            if G.window > 0:
                seen = gl.maximum(seen, low)
            pages = gl.load(table_row + (seen >> G.page_bits)).to(gl.int64)
            within = kv_head * G.head_stride + (seen & (G.page_size - 1)) * G.width
            rows = cache + pages * G.page_stride + within
            pointers = rows[:, None] + gl.arange(0, G.width, gl.SliceLayout(0, COPY))[None, :]
            if G.fp8:
                key_codes, value_codes = gl.load(pointers), gl.load(pointers + G.second_offset)
                _fill_widened(keys, use, key_codes)
                _fill_widened(values, use, value_codes)
            else:
                _fill(keys, use, pointers)
                _fill(values, use, pointers + G.second_offset)
            use += 1
        ticket = gl.atomic_add(counter, 1, sem="relaxed")
        gl.store(counter, 0, ticket == total - 1)  # each job ends with one ticket, so this is last
        item = ticket + gl.num_programs(0)
    _post(queries, jobs, posted, (0, 0, 0, 0, 0), None, G)


@gluon.jit
def _take_job(queries: gl.tuple, jobs: gl.tensor, use: gl.tensor) -> gl.tuple:
    index = _wait_full(queries, use)
    job: gl.tuple = ()
    for field in gl.static_range(JOB_FIELDS):
        job += (gl.max(jobs.index(index * JOB_FIELDS + field).load(FLAT), 0),)
    return job


@gluon.jit
def _soften(
    scores: gl.tensor,
    peak: gl.tensor,
    weight: gl.tensor,
    first_key: gl.tensor,
    positions: gl.tensor,
    reach: gl.tuple,
    scale: gl.tensor,
    G: gl.constexpr,
) -> gl.tuple:
    """A tile's shares, the factor for what came before, and the new peak and weight."""
    KEYS: gl.constexpr = scores.shape[1]
    if (first_key + KEYS - 1 > reach[3]) | (first_key < reach[2]):
        own = (positions - first_key)[:, None]
        columns = gl.arange(0, KEYS, gl.SliceLayout(0, scores.type.layout))[None, :]
        visible = columns <= own
        if G.window > 0:
            visible &= columns > own - G.window
        scores = gl.where(visible, scores, -float("inf"))
    higher = gl.maximum(peak, gl.max(scores, 1) * scale)
    shares, fade = gl.exp2(scores * scale - higher[:, None]), gl.exp2(peak - higher)
    return shares, fade, higher, weight * fade + gl.sum(shares, 1)


@gluon.jit
def _attend(
    rings: gl.tuple,
    out: gl.tensor,
    sinks: gl.tensor,
    scales: gl.tensor,
    half: gl.constexpr,
    G: gl.constexpr,
) -> None:
    jobs, queries, keys, values = rings
    KEYS: gl.constexpr = keys[0].shape[1]
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 16])
    MIX: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, G.width, 16])
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, MIX, 2)
    PER_ROW: gl.constexpr = gl.SliceLayout(1, MIX)
    DTYPE: gl.constexpr = keys[0].dtype
    unused = gl.full([HALF, KEYS], 0, gl.float32, SCORES)

    taken, use = 0, 0
    job = _take_job(queries, jobs, taken)
    while job[1] > 0:
        q = queries[0].index(taken % 2 * 2 + half)
        reach = _reach(job, G)
        steps, heads, _ = _rows(job, half, SCORES, G)
        peak = gl.full([HALF], NO_PEAK, gl.float32, gl.SliceLayout(1, SCORES))
        weight = gl.full([HALF], 0, gl.float32, gl.SliceLayout(1, SCORES))
        if sinks is not None:
            peak = gl.maximum(gl.load(sinks + heads).to(gl.float32) * LOG2_E, peak)
            weight += 1
        scale = G.scale * gl.load(scales + job[4]) if G.fp8 else G.scale
        positions, first_key = job[2] + steps, reach[0] // KEYS * KEYS

        k = _wait_full(keys, use)
        scores = warpgroup_mma(q, keys[0].index(k).permute((1, 0)), unused, use_acc=False)
        _release(keys, k)
        shares, fade, peak, weight = _soften(
            scores, peak, weight, first_key, positions, reach, scale, G
        )
        p = gl.convert_layout(shares.to(DTYPE), OPERAND)
        mix = gl.full([HALF, G.width], 0, gl.float32, MIX)
        for key in range(first_key + KEYS, reach[1] + 1, KEYS):
            k = _wait_full(keys, use + 1)
            turned = keys[0].index(k).permute((1, 0))
            coming = warpgroup_mma(q, turned, unused, use_acc=False, is_async=True)
            v = _wait_full(values, use)
            mixing = warpgroup_mma(p, values[0].index(v), mix, is_async=True)
            scores = warpgroup_mma_wait(1, deps=[coming])
            _release(keys, k)
            shares, fade, peak, weight = _soften(
                scores, peak, weight, key, positions, reach, scale, G
            )
            # This passes at once. Without its branch, ptxas moves the next wait above the softmax.
            _wait_full(values, use)
            # Naming p keeps its registers from being reused while the product reads them.
            mix, p, shares = warpgroup_mma_wait(0, deps=[mixing, p, shares])
            _release(values, v)
            mix *= gl.convert_layout(fade, PER_ROW, assert_trivial=True)[:, None]
            p = gl.convert_layout(shares.to(DTYPE), OPERAND)
            use += 1
        v = _wait_full(values, use)
        mixing = warpgroup_mma(p, values[0].index(v), mix, is_async=True)
        mix, p = warpgroup_mma_wait(0, deps=[mixing, p])
        _release(values, v)
        _release(queries, taken % 2)
        use += 1
        taken += 1

        value_scale = gl.load(scales + G.kv_heads + job[4]) if G.fp8 else 1.0
        mix *= gl.convert_layout(value_scale / weight, PER_ROW, assert_trivial=True)[:, None]
        out_steps, out_heads, real = _rows(job, half, COPY, G)
        result = gl.convert_layout(mix.to(out.dtype.element_ty), COPY)
        gl.store(_places(out, job[0] + out_steps, out_heads, G), result, real[:, None])
        job = _take_job(queries, jobs, taken)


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
    SEQS: gl.constexpr,
    KEYS: gl.constexpr,
    STAGES: gl.constexpr,
    G: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """The contract of `attend_prefill`, for heads of 64, 128 or 256 channels, on any grid.

    `counter` is zero before and after. A job is (first token, tokens, cached tokens, first row,
    KV head).
    """
    DTYPE: gl.constexpr = q.dtype.element_ty
    TILE: gl.constexpr = gl.NVMMASharedLayout(128, 16, 2)
    q_buffers = gl.allocate_shared_memory(DTYPE, [4, HALF, G.width], TILE)
    k_buffers = gl.allocate_shared_memory(DTYPE, [STAGES, KEYS, G.width], TILE)
    v_buffers = gl.allocate_shared_memory(DTYPE, [STAGES, KEYS, G.width], TILE)
    rings = (
        gl.allocate_shared_memory(gl.int32, [2 * JOB_FIELDS, 1], PLAIN),
        _make_ring(q_buffers, 2, LOADERS + 1),
        _make_ring(k_buffers, STAGES, 1 if G.fp8 else LOADERS),
        _make_ring(v_buffers, STAGES, 1 if G.fp8 else LOADERS),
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
            (_attend, (rings, out, sinks, scales, gl.constexpr(0), G)),
            (_attend, (rings, out, sinks, scales, gl.constexpr(1), G)),
            (_load, (rings, inputs, SEQS, G)),
        ],
        [4, 4],
        [208, 88] if G.fp8 else [216, 72],
    )
