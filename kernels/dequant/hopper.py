"""Tall tiles on Hopper, in Gluon: a fast path over `by_tile`, with its contract and its layout.

`by_tile` must drain the tensor cores in every turn of its loop, and leaves them idle while it
decodes. Here one program stays on each processor. Four warps copy codes, scales and the gathered
tokens into a ring of stages, running on into the next tile. Eight warps multiply, and decode one
half of the 256 rows while the product of the other half runs.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from nibble.kernels.dequant import decode
from nibble.kernels.dequant.layout import Form
from nibble.kernels.dequant.matmul import activate
from nibble.kernels.launch import KNOWN_GLUON, nvidia_arch, wait_for_inputs

BLOCK_N = gl.constexpr(256)
BLOCK_K = gl.constexpr(64)


def takes(form: Form, device: torch.device, dtype: torch.dtype) -> bool:
    """Four-bit weights without zero points, under bfloat16, in whole steps of K."""
    integer = form.format == "int4" and form.group_size >= 32 and form.scale_type == "bfloat16"
    plainly = not (form.zeros or form.scattered) and form.k % BLOCK_K.value == 0
    usable = dtype == torch.bfloat16 and KNOWN_GLUON
    return (
        (integer or form.format in ("nvfp4", "mxfp4"))
        and plainly
        and usable
        and nvidia_arch(device) == 90
    )


@gluon.jit(do_not_specialize=["num_tokens"])
def by_turns(
    X: gl.tensor,
    W: gl.tuple,
    OUT: gl.tensor,
    ORDER: gl.tensor,
    COUNTS: gl.tensor,
    num_tokens: gl.int32,
    x_stride: gl.int32,
    F: gl.constexpr,
    ACTIVATION: gl.constexpr,
    NUM_EXPERTS: gl.constexpr,
    ROUTES_PER_ROW: gl.constexpr,
    T: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """As `by_tile`. X's rows must be 16-byte aligned."""
    SCALE_WORDS: gl.constexpr = (
        16 if F.format == "nvfp4" or (F.format == "int4" and F.group_size == 32) else 8
    )
    ROWS: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    TOKENS: gl.constexpr = gl.NVMMASharedLayout(128, 16, 2)
    tokens = gl.allocate_shared_memory(gl.bfloat16, [T.stages, T.block_m, BLOCK_K], TOKENS)
    codes = gl.allocate_shared_memory(gl.int32, [2 * T.stages, 8, 2 * BLOCK_K], ROWS)
    scales = gl.allocate_shared_memory(gl.int32, [2 * T.stages, 8, SCALE_WORDS], ROWS)
    full = gl.allocate_shared_memory(gl.int64, [T.stages, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [T.stages, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(gl.constexpr(T.stages)):
        mbarrier.init(full.index(stage), 128)  # each loading thread, once its copies have landed
        mbarrier.init(empty.index(stage), 1)
    wait_for_inputs(PDL)

    ring = (tokens, codes, scales, full, empty)
    work = (X, W, OUT, ORDER, COUNTS, num_tokens, x_stride)
    gl.warp_specialize(
        [
            (
                _walk,
                (gl.constexpr(False), work, ring, F, ACTIVATION, NUM_EXPERTS, ROUTES_PER_ROW, T),
            ),
            (
                _walk,
                (gl.constexpr(True), work, ring, F, ACTIVATION, NUM_EXPERTS, ROUTES_PER_ROW, T),
            ),
        ],
        [4],
        [72],
    )


@gluon.jit
def _walk(
    LOADS: gl.constexpr,
    work: gl.tuple,
    ring: gl.tuple,
    F: gl.constexpr,
    ACTIVATION: gl.constexpr,
    NUM_EXPERTS: gl.constexpr,
    ROUTES_PER_ROW: gl.constexpr,
    T: gl.constexpr,
) -> None:
    """Both roles take the same tiles in the same order, and count the stages that they pass."""
    COUNTS, num_tokens = work[4], work[5]
    SPANS: gl.constexpr = (F.strips * 16 + BLOCK_N - 1) // BLOCK_N
    item, passed = gl.program_id(0), 0
    for expert in range(NUM_EXPERTS):
        count = num_tokens if COUNTS is None else gl.load(COUNTS + expert)
        tiles = (count + T.block_m - 1) // T.block_m
        while item < tiles * SPANS:
            band, within = item // (T.band * SPANS), item % (T.band * SPANS)
            height = gl.minimum(tiles - band * T.band, T.band)
            first = (band * T.band + within % height) * T.block_m
            tile = (expert, first, count, within // height, passed)
            if LOADS:
                _load(work, ring, tile, F, ROUTES_PER_ROW, T)
            elif T.short_m > 0 and count - first <= T.short_m:
                _multiply(work, ring, tile, F, ACTIVATION, T.short_m, T.stages)
            else:
                _multiply(work, ring, tile, F, ACTIVATION, T.block_m, T.stages)
            item += gl.num_programs(0)
            passed = (passed + F.k // BLOCK_K) % (2 * T.stages)
        item -= tiles * SPANS


@gluon.jit
def _routes(
    work: gl.tuple, tile: gl.tuple, BM: gl.constexpr, LAYOUT: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    ORDER, num_tokens = work[3], work[5]
    routes = tile[1] + gl.arange(0, BM, LAYOUT)
    live = routes < tile[2]
    if ORDER is not None:
        routes = gl.load(ORDER + tile[0] * num_tokens + routes, live, 0)
    return routes, live


@gluon.jit
def _next(stage: gl.tensor, lap: gl.tensor, STAGES: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    last = stage == STAGES - 1
    return gl.where(last, 0, stage + 1), gl.where(last, lap ^ 1, lap)


@gluon.jit
def _previous(stage: gl.tensor, STAGES: gl.constexpr) -> gl.tensor:
    """Derived, since Triton does not carry a plain copy of a variable round a loop."""
    return gl.where(stage == 0, STAGES, stage) - 1


@gluon.jit
def _load(
    work: gl.tuple,
    ring: gl.tuple,
    tile: gl.tuple,
    F: gl.constexpr,
    ROUTES_PER_ROW: gl.constexpr,
    T: gl.constexpr,
) -> None:
    X, W, x_stride = work[0], work[1], work[6]
    tokens, codes, scales, full, empty = ring
    expert, _, _, span, passed = tile
    TOKENS: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    CODES: gl.constexpr = gl.BlockedLayout([1, 4], [1, 32], [4, 1], [1, 0])
    SCALES: gl.constexpr = gl.BlockedLayout([1, 1], [2, 16], [4, 1], [1, 0])
    SCALE_WORDS: gl.constexpr = scales.shape[2]
    GROUPS_PER_WORD: gl.constexpr = 1 if F.format == "int4" else 2

    routes, live = _routes(work, tile, T.block_m, gl.SliceLayout(1, TOKENS))
    x = X + (routes // ROUTES_PER_ROW).to(gl.int64)[:, None] * x_stride
    x += gl.arange(0, BLOCK_K, gl.SliceLayout(0, TOKENS))[None, :]
    code_halves = _strips(W[0], expert, span, F, 2 * F.k, 2 * BLOCK_K, CODES)
    scale_words = W[1].to(gl.pointer_type(gl.int32))
    STRIP_WORDS: gl.constexpr = F.num_groups // GROUPS_PER_WORD * 8
    scale_halves = _strips(scale_words, expert, span, F, STRIP_WORDS, SCALE_WORDS, SCALES)

    stage, lap = passed % T.stages, passed // T.stages
    for k in range(0, F.k, BLOCK_K):
        mbarrier.wait(empty.index(stage), lap ^ 1)  # in the first lap, this passes at once
        async_copy.async_copy_global_to_shared(tokens.index(stage), x + k, live[:, None])
        for half in gl.static_range(2):
            async_copy.async_copy_global_to_shared(
                codes.index(2 * stage + half), code_halves[half] + 2 * k
            )
            first = k // (F.group_size * GROUPS_PER_WORD) * 8 if F.num_groups > 1 else 0
            async_copy.async_copy_global_to_shared(
                scales.index(2 * stage + half), scale_halves[half] + first
            )
        async_copy.mbarrier_arrive(full.index(stage), increment_count=False)
        stage, lap = _next(stage, lap, T.stages)


@gluon.jit
def _strips(
    WORDS: gl.tensor,
    expert: gl.tensor,
    span: gl.tensor,
    F: gl.constexpr,
    STRIP_WORDS: gl.constexpr,
    WIDTH: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """Pointers [8, WIDTH] to the start of each half's strips."""
    strips = span * 16 + gl.arange(0, 8, gl.SliceLayout(1, LAYOUT))[:, None]
    base = WORDS + expert.to(gl.int64) * (F.strips * STRIP_WORDS)
    base += gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]
    low, high = gl.minimum(strips, F.strips - 1), gl.minimum(strips + 8, F.strips - 1)
    return base + low * STRIP_WORDS, base + high * STRIP_WORDS


@gluon.jit
def _multiply(
    work: gl.tuple,
    ring: gl.tuple,
    tile: gl.tuple,
    F: gl.constexpr,
    ACTIVATION: gl.constexpr,
    BM: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    W, OUT = work[1], work[2]
    tokens, codes, scales, full, empty = ring
    expert, _, _, span, passed = tile
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [8, 1], [16, BM, 16])
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    LANES: gl.constexpr = 8 if F.gated else 16
    STORE: gl.constexpr = gl.BlockedLayout([8, 1], [LANES, 32 // LANES], [1, 8], [0, 1])
    # Loaded now, so that the tensor cores do not wait for them after the loop.
    routes, live = _routes(work, tile, BM, gl.SliceLayout(0, STORE))
    low_terms = _row_terms(W, expert, 2 * span, F, SUMS)
    high_terms = _row_terms(W, expert, 2 * span + 1, F, SUMS)

    low = gl.zeros([128, BM], gl.float32, SUMS)
    running = hopper.warpgroup_mma_init(gl.zeros([128, BM], gl.float32, SUMS))
    stage, lap = passed % STAGES, passed // STAGES
    for step in range(F.k // BLOCK_K):
        mbarrier.wait(full.index(stage), lap)
        x = tokens.index(stage).slice(0, BM).permute((1, 0))
        weights = _decode(codes.index(2 * stage), scales.index(2 * stage), F, WEIGHTS)
        pending = hopper.warpgroup_mma(weights, x, low, is_async=True)
        high = hopper.warpgroup_mma_wait(1, (running,))
        mbarrier.arrive(empty.index(_previous(stage, STAGES)), pred=step > 0)
        weights = _decode(codes.index(2 * stage + 1), scales.index(2 * stage + 1), F, WEIGHTS)
        running = hopper.warpgroup_mma(weights, x, high, is_async=True)
        low = hopper.warpgroup_mma_wait(1, (pending,))
        stage, lap = _next(stage, lap, STAGES)
    high = hopper.warpgroup_mma_wait(0, (running,))
    mbarrier.arrive(empty.index(_previous(stage, STAGES)))

    rows = OUT + routes.to(gl.int64)[None, :] * F.n
    _store(low, low_terms, rows, live, 2 * span, F, ACTIVATION, STORE)
    _store(high, high_terms, rows, live, 2 * span + 1, F, ACTIVATION, STORE)


@gluon.jit
def _decode(
    codes: gl.shared_memory_descriptor,
    scales: gl.shared_memory_descriptor,
    F: gl.constexpr,
    WEIGHTS: gl.constexpr,
) -> gl.tensor:
    """Eight strips, one for each warp, as bfloat16 [128, 64]."""
    WARPS: gl.constexpr = [[1, 0], [2, 0], [4, 0]]
    CODES: gl.constexpr = gl.DistributedLinearLayout(
        [[0, 1], [0, 64]], [[0, 2], [0, 4], [0, 8], [0, 16], [0, 32]], WARPS, [], [8, 128]
    )
    WORDS: gl.constexpr = scales.shape[1]
    SCALES: gl.constexpr = gl.DistributedLinearLayout(
        [[0, 8]] if WORDS == 16 else [],
        [[0, 0], [0, 0], [0, 1], [0, 2], [0, 4]],
        WARPS,
        [],
        [8, WORDS],
    )
    words, pairs = codes.load(CODES), scales.load(SCALES).reshape(8, WORDS // 8, 8)
    if F.format == "int4":
        raised = decode.int4_values(words, F, BLOCK_K, 0x43004300, 90).to(gl.bfloat16, bitcast=True)
        values = decode.subtract(raised, gl.full_like(raised, 136.0), 90)
    else:
        values = decode.fp4_values(words, F, BLOCK_K)
        pairs = decode.fp4_scales(decode.both_groups(pairs), F, 90)
    GROUPS: gl.constexpr = pairs.shape[1]
    values = values.reshape(128, GROUPS, BLOCK_K // GROUPS)
    factors = decode.halves(pairs).permute(0, 3, 2, 1).reshape(128, GROUPS)
    factors = gl.convert_layout(factors, gl.SliceLayout(2, values.type.layout), assert_trivial=True)
    factors, values = gl.broadcast(factors.to(gl.bfloat16, bitcast=True)[:, :, None], values)
    tile = decode.multiply(values, factors, 90).reshape(128, BLOCK_K)
    return gl.convert_layout(tile, WEIGHTS, assert_trivial=True)


@gluon.jit
def _row_terms(
    W: gl.tuple, expert: gl.tensor, half: gl.tensor, F: gl.constexpr, SUMS: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Each row's `outer` and its bias."""
    rows = gl.minimum(half * 128 + gl.arange(0, 128, gl.SliceLayout(1, SUMS)), F.strips * 16 - 1)
    outer = gl.load(W[4] + expert * F.outer_period + rows % F.outer_period)
    return outer, gl.load(W[5] + expert * (F.strips * 16) + rows) if F.biased else outer


@gluon.jit
def _store(
    sums: gl.tensor,
    terms: gl.tuple,
    rows: gl.tensor,
    live: gl.tensor,
    half: gl.tensor,
    F: gl.constexpr,
    ACTIVATION: gl.constexpr,
    STORE: gl.constexpr,
) -> None:
    y = sums * terms[0][:, None]
    if F.biased:
        y += terms[1][:, None]
    y = activate(y, F, ACTIVATION, 90).to(gl.bfloat16)
    # Transposed in one piece. `convert_layout` would save memory, and take four rounds of barriers.
    BY_TOKEN: gl.constexpr = gl.NVMMASharedLayout(128, 16, 2, transposed=True)
    y = gl.allocate_shared_memory(gl.bfloat16, y.shape, BY_TOKEN, y).load(STORE)
    n = half * y.shape[0] + gl.arange(0, y.shape[0], gl.SliceLayout(1, STORE))[:, None]
    gl.store(rows + n, y, live[None, :] & (n < F.n))
