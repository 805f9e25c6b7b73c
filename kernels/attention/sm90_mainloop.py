"""FlashAttention 3's main loop in Gluon, for one consumer warpgroup and one work tile.

A warpgroup computes a KV tile's softmax while the WGMMA of the previous tile's P @ V runs. With
ping-pong scheduling, the warpgroups also take turns to issue their WGMMAs, so that one's softmax
overlaps another's matmuls.

Softmax subtracts a row's maximum only to keep the exponentials in range. With FIXED_MAX, the first
KV tile's maximum serves for all tiles, which spares the others their maxima and the rescaling of
the accumulator. Probabilities may then exceed 1, so they must be bfloat16, which has the range of
float32. The caller must repeat the work without FIXED_MAX if a row's sum exceeds MAX_ROW_SUM.

On an H100, it was slower to hold Q in registers, or to compute some exponentials by a polynomial.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from nibble.kernels.attention.sm90_pipeline import Pipeline, release, wait_full

WARPGROUP_M = gl.constexpr(64)  # query rows of each consumer warpgroup
MAX_ROW_SUM = gl.constexpr(2.0**96)  # This leaves the accumulator room for values up to 2**31.
_FIRST_TURN_BARRIER = gl.constexpr(8)  # Triton numbers its own named barriers from 0.


class KeyRange(NamedTuple):
    """The keys of a work tile. All bounds are inclusive."""

    first: Any  # the first key of the first KV tile
    last: Any
    first_unmasked: Any  # Every row sees these keys, so tiles within them need no mask.
    last_unmasked: Any
    diagonal: Any  # [WARPGROUP_M], the last key that each row sees


class Softmax(NamedTuple):
    row_max: Any
    row_sum: Any
    acc: Any


@gluon.constexpr_function
def mma_layout(columns: int) -> gl.NVMMADistributedLayout:
    """The layout of a WGMMA's result [WARPGROUP_M, columns]."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def mma_columns(COLUMNS: gl.constexpr) -> gl.tuple:
    """The column numbers [1, COLUMNS] of a WGMMA's result, as two terms to be added.

    The first is one value in each thread, and the second is known at compile time. Given their
    sum, the compiler would keep a register for each of a thread's columns.
    """
    columns = gl.arange(0, COLUMNS, gl.SliceLayout(0, mma_layout(COLUMNS)))[None, :]
    return columns & 6, columns & ~6


@gluon.constexpr_function
def _barrier_ptx(operation: str, warpgroup: int) -> str:
    return f"bar.{operation} {_FIRST_TURN_BARRIER.value + warpgroup}, 256; mov.u32 $0, 0;"


@gluon.jit
def _turn_barrier(OPERATION: gl.constexpr, WARPGROUP: gl.constexpr) -> None:
    """Use a warpgroup's named barrier: it waits there for its turn, and the one before arrives."""
    gl.inline_asm_elementwise(_barrier_ptx(OPERATION, WARPGROUP), "=r", [], gl.int32, False, 1)


@gluon.jit
def start_pingpong(WARPGROUP: gl.constexpr, PINGPONG: gl.constexpr) -> None:
    """Give warpgroup 0 the first turn. PINGPONG is the number of warpgroups, or 0 for no turns."""
    if WARPGROUP == PINGPONG - 1:
        _turn_barrier("arrive", 0)


@gluon.jit
def _issue_qk(q: gl.tuple, keys: Pipeline, stage: gl.tensor) -> gl.tensor:
    """Start the WGMMAs of a KV tile's scores. Q and K may each be in several parts."""
    BLOCK_N: gl.constexpr = keys.buffers[0].shape[1]
    unused = gl.full([WARPGROUP_M, BLOCK_N], 0, gl.float32, mma_layout(BLOCK_N))
    k = keys.buffers[0].index(stage).permute((1, 0))
    scores = warpgroup_mma(q[0], k, unused, use_acc=False, is_async=True)
    for part in gl.static_range(1, len(q)):
        k_part = keys.buffers[part].index(stage).permute((1, 0))
        scores = warpgroup_mma(q[part], k_part, scores, is_async=True)
    return scores


@gluon.jit
def _mask(
    scores: gl.tensor, tile_start: gl.tensor, key_range: KeyRange, WINDOW: gl.constexpr
) -> gl.tensor:
    """Hide the keys of a KV tile that a row may not see."""
    BLOCK_N: gl.constexpr = scores.shape[1]
    needs_mask = tile_start + BLOCK_N - 1 > key_range.last_unmasked
    if WINDOW > 0:
        needs_mask |= tile_start < key_range.first_unmasked
    if needs_mask:
        thread_column, columns = mma_columns(BLOCK_N)
        diagonal = (key_range.diagonal - tile_start)[:, None] - thread_column
        visible = columns <= diagonal
        if WINDOW > 0:
            visible &= columns > diagonal - WINDOW
        scores = gl.where(visible, scores, -float("inf"))
    return scores


@gluon.jit
def _softmax_step(
    scores: gl.tensor, row_max: gl.tensor, row_sum: gl.tensor, scale: gl.tensor
) -> gl.tuple:
    """A KV tile's probabilities, the factor that rescales acc, and the new row_max and row_sum."""
    new_max = gl.maximum(row_max, gl.max(scores, 1) * scale)
    probs, rescale = gl.exp2(scores * scale - new_max[:, None]), gl.exp2(row_max - new_max)
    return probs, rescale, new_max, row_sum * rescale + gl.sum(probs, 1)


@gluon.jit
def _thread_sums(probs: gl.tensor) -> gl.tensor:
    """The sums [WARPGROUP_M, 4] within each of a row's four threads, which need no shuffles."""
    return gl.sum(gl.sum(gl.reshape(probs, [WARPGROUP_M, probs.shape[1] // 8, 4, 2]), 1), 2)


@gluon.jit
def scale_rows(acc: gl.tensor, factors: gl.tensor) -> gl.tensor:
    """Multiply each row of `acc` by a factor that has the layout of the scores' rows."""
    layout: gl.constexpr = gl.SliceLayout(1, acc.type.layout)
    return acc * gl.convert_layout(factors, layout, assert_trivial=True)[:, None]


@gluon.jit
def attend_tiles(
    q: gl.tuple,
    q_pipeline: Pipeline,
    q_stage: gl.tensor,
    keys: Pipeline,
    values: Pipeline,
    count: gl.tensor,
    state: Softmax,
    key_range: KeyRange,
    scale: gl.tensor,
    WINDOW: gl.constexpr,
    WARPGROUP: gl.constexpr,
    PINGPONG: gl.constexpr,
    FIXED_MAX: gl.constexpr = False,
) -> tuple[Softmax, gl.tensor]:
    """Continue the online softmax over at least one KV tile, and release the queries.

    `count` is the number of KV tiles that have passed through the pipelines, and is returned anew.
    """
    BLOCK_N: gl.constexpr = keys.buffers[0].shape[1]
    DTYPE: gl.constexpr = keys.buffers[0].dtype
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, state.acc.type.layout, 2)
    k = wait_full(keys, count)
    scores = warpgroup_mma_wait(0, deps=[_issue_qk(q, keys, k)])
    release(keys, k)
    scores = _mask(scores, key_range.first, key_range, WINDOW)
    probs, rescale, row_max, row_sum = _softmax_step(scores, state.row_max, state.row_sum, scale)
    later_sums = gl.zeros_like(_thread_sums(probs))
    acc, p = scale_rows(state.acc, rescale), gl.convert_layout(probs.to(DTYPE), OPERAND)
    for tile_start in range(key_range.first + BLOCK_N, key_range.last + 1, BLOCK_N):
        k = wait_full(keys, count + 1)
        if PINGPONG > 0:
            _turn_barrier("sync", WARPGROUP)
        qk_in_flight = _issue_qk(q, keys, k)
        v = wait_full(values, count)
        pv_in_flight = warpgroup_mma(p, values.buffers[0].index(v), acc, is_async=True)
        if PINGPONG > 0:
            _turn_barrier("arrive", (WARPGROUP + 1) % PINGPONG)
        scores = warpgroup_mma_wait(1, deps=[qk_in_flight])
        release(keys, k)
        scores = _mask(scores, tile_start, key_range, WINDOW)
        if FIXED_MAX:
            probs = gl.exp2(scores * scale - row_max[:, None])
            later_sums += _thread_sums(probs)
        else:
            probs, rescale, row_max, row_sum = _softmax_step(scores, row_max, row_sum, scale)
        # This passes at once. Without its branch, ptxas moves the next wait above the softmax.
        wait_full(values, count)
        # Naming p keeps its registers from being reused while the WGMMA reads them.
        acc, p, probs = warpgroup_mma_wait(0, deps=[pv_in_flight, p, probs])
        release(values, v)
        if not FIXED_MAX:
            acc = scale_rows(acc, rescale)
        p = gl.convert_layout(probs.to(DTYPE), OPERAND)
        count += 1
    release(q_pipeline, q_stage)
    v = wait_full(values, count)
    pv_in_flight = warpgroup_mma(p, values.buffers[0].index(v), acc, is_async=True)
    if FIXED_MAX:
        row_sum += gl.convert_layout(
            gl.sum(later_sums, 1), row_sum.type.layout, assert_trivial=True
        )
    acc, p = warpgroup_mma_wait(0, deps=[pv_in_flight, p])
    release(values, v)
    return Softmax(row_max, row_sum, acc), count + 1
