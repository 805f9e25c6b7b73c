"""The two matrix-product kernels. In both, weights are the tensor core's large operand.

`by_tile` multiplies a block of rows by a tile of tokens, which for experts were sorted first.
`by_token` serves a few tokens with no sort and no padding. Both keep their sums in float32 and in
a fixed order, and their grids depend on shapes alone, so that a CUDA graph can replay them.
"""

import triton
import triton.language as tl

from nibble.kernels.gemm.dequant.unpack import load_tile
from nibble.kernels.runtime.launch import pdl_launch_dependents, pdl_wait, prefetch
from nibble.kernels.runtime.workspace import is_last_block


@triton.jit(do_not_specialize=["num_tokens"])
def by_tile(
    X: tl.tensor,
    W: tl.tuple,
    OUT: tl.tensor,
    ORDER: tl.tensor,
    COUNTS: tl.tensor,
    PARTS: tl.tensor,
    ARRIVALS: tl.tensor,
    num_tokens: tl.int32,
    x_stride: tl.int32,
    F: tl.constexpr,
    ACTIVATION: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    ROUTES_PER_ROW: tl.constexpr,
    DOWN: tl.constexpr,
    T: tl.constexpr,
    ARCH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """For each route r of each expert e: OUT[r] = activation(X[r // ROUTES_PER_ROW] @ W[e].T).

    X              [rows, K], K contiguous
    ORDER          int32 [E, num_tokens]: the first COUNTS[e] are e's routes. None for a dense
                   layer, whose routes are its tokens
    PARTS          float32 [programs, T.block_n, T.block_m], scratch for a split of K, or None
    OUT            [routes, N]; rows of routes that no expert here has are left as they are
    """
    HEIGHT: tl.constexpr = T.block_m + T.extra_m
    SPANS: tl.constexpr = (F.strips * 16 + T.block_n * T.repeat - 1) // (T.block_n * T.repeat)
    # A band of token tiles meets each block of rows together, so that L2 serves all but one.
    band = tl.program_id(0) // (T.band * SPANS)
    height = tl.minimum(tl.num_programs(0) // SPANS - band * T.band, T.band)
    within = tl.program_id(0) % (T.band * SPANS)
    tile, span = band * T.band + within % height, within // height

    if ORDER is None:
        expert, first, count = 0, tile * HEIGHT, num_tokens
        if PDL and T.prefetch and tile == 0 and tl.program_id(1) == 0:
            strips = span * (T.block_n * T.repeat // 16) + tl.arange(0, 32)
            mask = (tl.arange(0, 32) < T.block_n // 16) & (strips < F.strips)
            _prefetch_strips(W, strips.to(tl.int64), mask, F)
        pdl_wait(PDL)
    else:
        if not DOWN:  # otherwise the sort ended before the kernel before began
            pdl_wait(PDL)
        expert, first, count = find_tile(COUNTS, tile, NUM_EXPERTS, HEIGHT)
        ORDER += expert * num_tokens
        if DOWN:
            pdl_wait(PDL)

    at = (X, W, OUT, x_stride, expert, first, count, span)
    if T.short_m > 0 and count - first <= T.short_m:
        if first < count:
            _tile(
                at,
                ORDER,
                PARTS,
                ARRIVALS,
                F,
                ACTIVATION,
                ROUTES_PER_ROW,
                T,
                True,
                ARCH,
            )
    elif first < count:
        _tile(at, ORDER, PARTS, ARRIVALS, F, ACTIVATION, ROUTES_PER_ROW, T, False, ARCH)


@triton.jit
def find_tile(
    COUNTS: tl.tensor, tile: tl.tensor, NUM_EXPERTS: tl.constexpr, HEIGHT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's expert, its first place in the expert's routes, and their count (0 past the end)."""
    experts = tl.arange(0, triton.next_power_of_2(NUM_EXPERTS))
    counts = tl.load(COUNTS + experts, experts < NUM_EXPERTS, 0)
    tiles = tl.cdiv(counts, HEIGHT)
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    found = experts.to(tl.int64) << 48 | (within * HEIGHT).to(tl.int64) << 24 | counts
    found = tl.sum(tl.where((within >= 0) & (within < tiles), found, 0), 0)
    return (
        (found >> 48).to(tl.int32),
        (found >> 24).to(tl.int32) & 0xFFFFFF,
        found.to(tl.int32) & 0xFFFFFF,
    )


@triton.jit
def _tile(
    at: tl.tuple,
    ORDER: tl.tensor,
    PARTS: tl.tensor,
    ARRIVALS: tl.tensor,
    F: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROUTES_PER_ROW: tl.constexpr,
    T: tl.constexpr,
    SHORT: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """BM + EXTRA routes. Two products share each decoded tile, as a height is a power of two."""
    X, W, OUT, x_stride, expert, first, count, span = at
    BM: tl.constexpr = T.short_m if SHORT else T.block_m
    EXTRA: tl.constexpr = 0 if SHORT else T.extra_m
    BK: tl.constexpr = T.block_k
    S: tl.constexpr = T.block_n // 16
    RAGGED: tl.constexpr = F.k % (BK * T.split_k) != 0
    routes, live = _routes(ORDER, first, count, BM)
    x = X + (routes // ROUTES_PER_ROW).to(tl.int64) * x_stride
    if EXTRA > 0:
        more, more_live = _routes(ORDER, first + BM, count, EXTRA)
        more_x = X + (more // ROUTES_PER_ROW).to(tl.int64) * x_stride
    for turn in tl.range(T.repeat, flatten=T.repeat > 1):
        block = span * T.repeat + turn
        strips = tl.minimum(tl.arange(0, S) + block * S, F.strips - 1).to(tl.int64)
        strips += expert * F.strips
        sums = tl.zeros((S * 16, BM), tl.float32)
        if EXTRA > 0:
            more_sums = tl.zeros((S * 16, EXTRA), tl.float32)
        for step in range(tl.cdiv(F.k, BK * T.split_k)):
            start = (step * T.split_k + tl.program_id(1) if T.split_k > 1 else step) * BK
            starts = tl.full((S,), start, tl.int32)
            weights = load_tile(W, strips, starts, F, BK, RAGGED, X.dtype.element_ty, ARCH)
            k = start + tl.arange(0, BK)[:, None]
            sums = _accumulate(weights, x, k, live, sums, F, RAGGED)
            if EXTRA > 0:
                more_sums = _accumulate(weights, more_x, k, more_live, more_sums, F, RAGGED)
            _finish_products(F, ARCH)
        if T.split_k > 1:  # the program that ends last adds up all the parts, in order
            cells = tl.arange(0, S * 16)[:, None] * BM + tl.arange(0, BM)[None, :]
            parts = PARTS + tl.program_id(0) * (T.split_k * T.block_n * T.block_m) + cells
            tl.store(parts + tl.program_id(1) * (S * 16 * BM), sums)
            if is_last_block(ARRIVALS + tl.program_id(0), T.split_k):
                total = tl.load(parts, cache_modifier=".cg")
                for part in tl.static_range(1, tl.constexpr(T.split_k)):
                    total += tl.load(parts + part * (S * 16 * BM), cache_modifier=".cg")
                _store(total, W, OUT, routes, live, expert, block, F, ACTIVATION, ARCH)
        else:
            _store(sums, W, OUT, routes, live, expert, block, F, ACTIVATION, ARCH)
        if EXTRA > 0:
            _store(more_sums, W, OUT, more, more_live, expert, block, F, ACTIVATION, ARCH)


@triton.jit
def _finish_products(F: tl.constexpr, ARCH: tl.constexpr) -> None:
    """Hopper's products run on in the background, reading their weights from registers.

    Triton 3.6 and 3.7 let the loop's next turn overwrite those (triton-lang/triton#9433), which
    turns tall tiles into garbage. Other programs on the processor fill the gap that this leaves.
    """
    if ARCH == 90 and F.format != "plain":
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0;", "=r", [], tl.int32, False, 1)


@triton.jit
def _routes(
    ORDER: tl.tensor, first: tl.tensor, count: tl.tensor, BM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    routes = first + tl.arange(0, BM)
    live = routes < count
    return tl.where(live, routes, 0) if ORDER is None else tl.load(ORDER + routes, live, 0), live


@triton.jit
def _accumulate(
    weights: tl.tensor,
    x: tl.tensor,
    k: tl.tensor,
    live: tl.tensor,
    sums: tl.tensor,
    F: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    if RAGGED:
        inputs = tl.load(x[None, :] + k, live[None, :] & (k < F.k), 0.0)
    elif x.shape[0] <= 32:
        inputs = tl.load(x[None, :] + k, live[None, :], 0.0)
    else:  # a tall tile is mostly full, and its masks cost more than its few idle loads of row 0
        inputs = tl.load(x[None, :] + k)
    return tl.dot(weights, inputs, sums, input_precision="ieee")


@triton.jit
def _store(
    sums: tl.tensor,
    W: tl.tuple,
    OUT: tl.tensor,
    routes: tl.tensor,
    live: tl.tensor,
    expert: tl.tensor,
    block: tl.tensor,
    F: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    rows = tl.minimum(tl.arange(0, sums.shape[0]) + block * sums.shape[0], F.strips * 16 - 1)
    if F.outer_period == 1:
        outer = tl.load(W[4] + expert)
    else:
        outer = tl.load(W[4] + expert * F.outer_period + rows % F.outer_period)[:, None]
    y = sums * outer
    if F.biased:
        y += tl.load(W[5] + expert * (F.strips * 16) + rows)[:, None]
    y = activate(y, F, ACTIVATION, ARCH).to(OUT.dtype.element_ty)
    n = tl.arange(0, y.shape[0])[:, None] + block * y.shape[0]
    tl.store(OUT + routes.to(tl.int64)[None, :] * F.n + n, y, live[None, :] & (n < F.n))


@triton.jit
def by_token(
    X: tl.tensor,
    W: tl.tuple,
    OUT: tl.tensor,
    IDS: tl.tensor,
    INDEX: tl.tensor,
    ROUTE_WEIGHTS: tl.tensor,
    x_stride: tl.int32,
    F: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROUTES_PER_ROW: tl.constexpr,
    PICKS: tl.constexpr,
    T: tl.constexpr,
    ARCH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """OUT[o] = activation(the sum over o's PICKS routes r of X[r // ROUTES_PER_ROW] @ W[e].T).

    IDS            int32 [routes], each route's expert; None for a dense layer
    INDEX          int32 [experts], an expert's place in W or -1; None if W holds them all
    ROUTE_WEIGHTS  float32 [routes] for the sum, or None

    One token would leave all but one of the tensor core's columns idle. So each column becomes a
    lane, with its own route, its own share of K and its own strips, and only a lane's product with
    its own strips is kept. That puts many loads in flight without a sum across programs.
    """
    BK: tl.constexpr = T.block_k
    STRIPS: tl.constexpr = T.block_n // 16
    LANES: tl.constexpr = triton.next_power_of_2(PICKS) * T.split_k
    COLUMNS: tl.constexpr = max(LANES, 16)  # with fewer, Triton leaves Hopper's instruction
    RAGGED: tl.constexpr = F.k % (BK * T.split_k) != 0
    row, block = tl.program_id(0), tl.program_id(1)
    lanes = tl.arange(0, LANES * STRIPS) // STRIPS
    local = tl.minimum(block * STRIPS + tl.arange(0, LANES * STRIPS) % STRIPS, F.strips - 1)
    columns = tl.arange(0, COLUMNS)

    # The experts are known early unless the kernel just before chose them.
    EARLY: tl.constexpr = IDS is None or ROUTE_WEIGHTS is not None
    if not EARLY:
        pdl_wait(PDL, not T.late)
        if INDEX is not None:  # noqa: SIM102
            if tl.load(INDEX + tl.load(IDS + row)) < 0:
                return
    experts, used = _lane_experts(IDS, INDEX, row, lanes // T.split_k, PICKS)
    strips = (experts * F.strips + local).to(tl.int64)
    rows = local[:, None] * 16 + tl.arange(0, 16)[None, :]
    outer = tl.load(W[4] + experts[:, None] * F.outer_period + rows % F.outer_period)
    if F.biased:
        firsts = (lanes % T.split_k == 0)[:, None]
        bias = tl.load(W[5] + experts[:, None] * (F.strips * 16) + rows, firsts, 0.0)
    if ROUTE_WEIGHTS is not None:
        shares = tl.load(ROUTE_WEIGHTS + row * PICKS + lanes // T.split_k, used, 0.0)
    _, live = _lane_experts(IDS, INDEX, row, columns // T.split_k, PICKS)
    if EARLY:
        if PDL and T.prefetch:
            _prefetch_strips(W, strips, used & (lanes % T.split_k == 0), F)
        pdl_wait(PDL, not T.late)

    x = X + ((row * PICKS + columns // T.split_k) // ROUTES_PER_ROW).to(tl.int64) * x_stride
    sums = tl.zeros((LANES * STRIPS * 16, COLUMNS), tl.float32)
    for step in range(tl.cdiv(F.k, BK * T.split_k)):
        starts = (step * T.split_k + lanes % T.split_k) * BK
        weights = load_tile(W, strips, starts, F, BK, RAGGED, X.dtype.element_ty, ARCH)
        k = ((step * T.split_k + columns % T.split_k) * BK)[None, :] + tl.arange(0, BK)[:, None]
        sums = _accumulate(weights, x, k, live, sums, F, RAGGED or COLUMNS > 32)
        _finish_products(F, ARCH)
    pdl_launch_dependents(PDL and T.late)

    sums = tl.reshape(sums, (LANES * STRIPS, 16, COLUMNS))
    y = tl.sum(tl.where(lanes[:, None, None] == columns[None, None, :], sums, 0.0), 2) * outer
    if F.biased:
        y += bias
    if ROUTE_WEIGHTS is not None:
        y *= shares[:, None]
    y = activate(tl.sum(tl.reshape(y, (LANES, STRIPS * 16, 1)), 0), F, ACTIVATION, ARCH)
    n = tl.arange(0, y.shape[0])[:, None] + block * y.shape[0]
    tl.store(OUT + row.to(tl.int64) * F.n + n, y, n < F.n)


@triton.jit
def _lane_experts(
    IDS: tl.tensor, INDEX: tl.tensor, row: tl.tensor, picks: tl.tensor, PICKS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each lane's place in W, and whether it has one. An idle lane reads the first expert."""
    used = picks < PICKS
    experts = tl.zeros_like(picks)
    if IDS is not None:
        experts += tl.load(IDS + row) if PICKS == 1 else tl.load(IDS + row * PICKS + picks, used, 0)
    if INDEX is not None:
        experts = tl.load(INDEX + experts)
        used &= experts >= 0
        experts = tl.maximum(experts, 0)
    return experts, used


@triton.jit
def activate(
    y: tl.tensor, F: tl.constexpr, ACTIVATION: tl.constexpr, ARCH: tl.constexpr = 0
) -> tl.tensor:
    """Rows by tokens; a gated weight's rows pair up, and half as many come out."""
    if F.gated:
        pairs = tl.permute(tl.reshape(y, (y.shape[0] // 16, 2, 8, y.shape[1])), (0, 2, 3, 1))
        gate, up = tl.split(pairs)
        if ACTIVATION.name == "clamped_swiglu":
            gate = tl.minimum(gate, ACTIVATION.limit, propagate_nan=tl.PropagateNan.ALL)
            up = tl.clamp(up, -ACTIVATION.limit, ACTIVATION.limit) + 1
            product = gate * _sigmoid(gate, 1.702, ARCH) * up
        else:
            product = gate * _sigmoid(gate, 1.0, ARCH) * up
        out = tl.reshape(product, (y.shape[0] // 2, y.shape[1]))
    elif ACTIVATION is not None:
        positive = tl.maximum(y, 0.0, propagate_nan=tl.PropagateNan.ALL)
        out = positive * positive
    else:
        out = y
    return out


@triton.jit
def _sigmoid(x: tl.tensor, SLOPE: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    if ARCH > 0:  # Triton's own spends ten more instructions on subnormals
        y = tl.inline_asm_elementwise(
            "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;",
            "=r,r",
            [x * (-1.4426950408889634 * SLOPE)],
            tl.float32,
            True,
            1,
        )
    else:
        y = tl.sigmoid(x * SLOPE)
    return y


@triton.jit
def _prefetch_strips(W: tl.tuple, strips: tl.tensor, mask: tl.tensor, F: tl.constexpr) -> None:
    """Start strips on their way into L2 while the kernel before still runs."""
    BITS: tl.constexpr = 8 if F.format == "int8" or F.format == "fp8" else 4
    CODES: tl.constexpr = 16 * F.k if F.format == "plain" else (F.k + 31) // 32 * 16 * BITS
    prefetch(W[0] + strips * CODES, mask, CODES)
    if F.group_size > 0:
        FP4: tl.constexpr = F.format == "nvfp4" or F.format == "mxfp4"
        SCALES: tl.constexpr = 16 * (F.num_groups + F.num_groups % 2 * FP4)
        prefetch(W[1] + strips * SCALES, mask, SCALES)
