"""MLA's expanded attention for Hopper, in Gluon: a warp-specialized `mla_attend_expanded`.

One program stays on each SM. A producer warp claims work tiles and loads their Q, K and V by TMA,
and two consumer warpgroups run FlashAttention 3's main loop on 64 queries each. Q and K are each in
two parts, since a head's 192 channels are no power of two. Shared memory has room for two stages of
K and V but one of Q, and none for the output, which is stored straight from the accumulator.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from nibble.kernels.attention.mla.expand import RECORD_SIZE, Record, load_work
from nibble.kernels.attention.mla.plan import TILE
from nibble.kernels.attention.sm90_mainloop import (
    WARPGROUP_M,
    KeyRange,
    Softmax,
    attend_tiles,
    mma_columns,
    mma_layout,
    start_pingpong,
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
from nibble.kernels.attention.softmax import INITIAL_MAX
from nibble.kernels.runtime.launch import pdl_wait

CONSUMERS = gl.constexpr(TILE // WARPGROUP_M)
WORK_FIELDS = gl.constexpr(RECORD_SIZE + 1)  # a record, and then the head


def descriptors(q: Tensor, q_pe: Tensor, expanded: Tensor) -> list[TensorDescriptor]:
    """The TMA descriptors of q_nope, q_pe, k_nope or a value, and k_pe."""
    pe_width = q_pe.shape[2]
    widths = q.shape[2] - pe_width, pe_width
    blocks = [[rows, width] for rows in (WARPGROUP_M.value, TILE.value) for width in widths]
    matrices = q.flatten(1), q_pe.flatten(1), expanded, expanded
    return [
        TensorDescriptor.from_tensor(matrix, block, SWIZZLED.value)
        for matrix, block in zip(matrices, blocks, strict=True)
    ]


@gluon.jit
def _load_tile(
    pipeline: Pipeline, count: gl.tensor, sources: gl.tuple, key: gl.tensor, columns: gl.tuple
) -> None:
    """Load a KV tile's keys or values, in as many parts as the pipeline has buffers."""
    stage = wait_empty(pipeline, count)
    full = pipeline.full.index(stage)
    PE_BYTES: gl.constexpr = sources[1].block_type.nbytes if len(columns) > 1 else 0
    mbarrier.expect(full, sources[0].block_type.nbytes + PE_BYTES)
    for part in gl.static_range(len(columns)):
        buffer = pipeline.buffers[part].index(stage)
        tma.async_copy_global_to_shared(sources[part], [key, columns[part]], full, buffer)


@gluon.jit
def _producer(
    pipelines: gl.tuple,
    q_sources: gl.tuple,
    kv_sources: gl.tuple,
    work_list: gl.tensor,
    counter: gl.tensor,
    G: gl.constexpr,
) -> None:
    queries, keys, values = pipelines
    q_nope, q_pe, work_queue = queries.buffers
    total = gl.load(work_list) * G.heads
    work_id, num_pushed, count = gl.program_id(0), 0, 0
    while work_id < total:
        work, head = load_work(work_list, work_id, G)
        k_columns, v_columns = (head * G.kv_width, G.pe_column), (head * G.kv_width + G.nope.width,)
        # The first keys can be loaded while the previous work tile still needs its queries.
        _load_tile(keys, count, kv_sources, work.first_key, k_columns)
        wait_empty(queries, num_pushed)
        full = queries.full.index(0)
        mbarrier.expect(full, TILE * G.query_width * 2)
        for warpgroup in gl.static_range(CONSUMERS):
            token = work.first_token + warpgroup * WARPGROUP_M
            nope_at, pe_at = [token, head * G.query_width], [token, head * G.pe.width]
            tma.async_copy_global_to_shared(q_sources[0], nope_at, full, q_nope.index(warpgroup))
            tma.async_copy_global_to_shared(q_sources[1], pe_at, full, q_pe.index(warpgroup))
        store_scalars(work_queue, 0, work + (head,))  # noqa: RUF005
        mbarrier.arrive(full)  # This second arrival publishes the stores.
        for key in range(work.first_key + TILE, work.end_key, TILE):
            _load_tile(keys, count + 1, kv_sources, key, k_columns)
            _load_tile(values, count, kv_sources, key - TILE, v_columns)
            count += 1
        _load_tile(values, count, kv_sources, work.end_key - TILE, v_columns)
        count += 1
        num_pushed += 1
        work_id = claim_work(counter, total)
    wait_empty(queries, num_pushed)
    store_scalars(work_queue, 0, (0,))  # A work tile without queries stops the consumers.
    mbarrier.arrive(queries.full.index(0), count=2)


@gluon.jit
def _consumer(
    pipelines: gl.tuple,
    out: gl.tensor,
    lse: gl.tensor,
    WARPGROUP: gl.constexpr,
    G: gl.constexpr,
) -> None:
    queries, keys, values = pipelines
    q_nope, q_pe, work_queue = queries.buffers
    q = q_nope.index(WARPGROUP), q_pe.index(WARPGROUP)
    LAYOUT: gl.constexpr = mma_layout(TILE)  # of the scores, and also of the output
    offsets = WARPGROUP * WARPGROUP_M + gl.arange(0, WARPGROUP_M, gl.SliceLayout(1, LAYOUT))
    thread_column, columns = mma_columns(G.v.width)
    start_pingpong(WARPGROUP, CONSUMERS)
    num_popped, count = 0, 0
    fields = load_scalars(work_queue, wait_full(queries, num_popped), WORK_FIELDS)
    while fields[0] > 0:
        work, head = Record(*fields[:RECORD_SIZE]), fields[RECORD_SIZE]
        rows, valid = (work.out_row + offsets) * G.heads + head, offsets < work.num_queries
        pointers = out + (rows.to(gl.int64)[:, None] * G.v.width + thread_column) + columns
        resumes = valid & (work.resumes != 0)
        earlier = gl.load(pointers, resumes[:, None], 0.0)
        row_max = gl.load(lse + rows, resumes, INITIAL_MAX)
        state = Softmax(row_max, resumes.to(gl.float32), earlier.to(gl.float32))
        key_range = KeyRange(
            work.first_key, work.end_key - 1, 0, work.diagonal, work.diagonal + offsets
        )
        state, count = attend_tiles(
            q, queries, 0, keys, values, count, state, key_range, G.scale, 0, WARPGROUP, CONSUMERS
        )
        row_sum = gl.where(state.row_sum == 0, 1.0, state.row_sum)  # A row may see no key.
        result = (state.acc * (1.0 / row_sum)[:, None]).to(out.dtype.element_ty)
        gl.store(pointers, result, valid[:, None])
        gl.store(lse + rows, state.row_max + gl.log2(row_sum), valid)
        num_popped += 1
        fields = load_scalars(work_queue, wait_full(queries, num_popped), WORK_FIELDS)


@gluon.jit
def mla_attend_expanded_sm90(
    q_source: tma.tensor_descriptor,
    q_pe_source: tma.tensor_descriptor,
    kv_source: tma.tensor_descriptor,
    k_pe_source: tma.tensor_descriptor,
    work_list: gl.tensor,
    out: gl.tensor,
    lse: gl.tensor,
    counter: gl.tensor,
    G: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """The contract of `mla_attend_expanded`, for q_nope and values of 128 channels, on any grid.

    `counter` hands out the work tiles, and is zero before and after.
    """
    DTYPE: gl.constexpr = out.dtype.element_ty
    q_nope = gl.allocate_shared_memory(DTYPE, [CONSUMERS, WARPGROUP_M, G.nope.width], SWIZZLED)
    q_pe = gl.allocate_shared_memory(DTYPE, [CONSUMERS, WARPGROUP_M, G.pe.width], SWIZZLED)
    k_nope = gl.allocate_shared_memory(DTYPE, [2, TILE, G.nope.width], SWIZZLED)
    k_pe = gl.allocate_shared_memory(DTYPE, [2, TILE, G.pe.width], SWIZZLED)
    v = gl.allocate_shared_memory(DTYPE, [2, TILE, G.v.width], SWIZZLED)
    work_queue = gl.allocate_shared_memory(gl.int32, [WORK_FIELDS, 1], PLAIN)
    pipelines = (
        make_pipeline((q_nope, q_pe, work_queue), 1, 2, CONSUMERS),
        make_pipeline((k_nope, k_pe), 2, 1, CONSUMERS),
        make_pipeline((v,), 2, 1, CONSUMERS),
    )
    q_sources, kv_sources = (q_source, q_pe_source), (kv_source, k_pe_source)
    pdl_wait(PDL)
    gl.warp_specialize(
        [
            (_consumer, (pipelines, out, lse, gl.constexpr(0), G)),
            (_consumer, (pipelines, out, lse, gl.constexpr(1), G)),
            (_producer, (pipelines, q_sources, kv_sources, work_list, counter, G)),
        ],
        [4, 1],
        [232, 40],
    )
