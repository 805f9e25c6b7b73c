"""Producer-consumer pipelines in shared memory, for the Gluon attention kernels.

A pipeline has a `full` and an `empty` mbarrier for each stage. Use number n of a pipeline of S
stages is phase n // S of stage n % S. Consumers wait for that phase of `full`. The producer waits
for the previous phase of `empty`, which a fresh barrier grants at once.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16, 2))  # for 16-bit tiles that WGMMA reads
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Pipeline(NamedTuple):
    buffers: Any  # a tuple of arrays [stages, ...]
    full: Any
    empty: Any


@gluon.jit
def make_pipeline(
    buffers: gl.tuple, STAGES: gl.constexpr, ARRIVALS: gl.constexpr, CONSUMERS: gl.constexpr
) -> Pipeline:
    """Allocate and initialize a pipeline's mbarriers.

    A stage is full after ARRIVALS arrivals, and empty when all CONSUMERS have released it.
    """
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), ARRIVALS)
        mbarrier.init(empty.index(stage), CONSUMERS)
    return Pipeline(buffers, full, empty)


@gluon.jit
def wait_empty(pipeline: Pipeline, count: gl.tensor) -> gl.tensor:
    """Wait until use number `count` may be written, and return its stage."""
    STAGES: gl.constexpr = pipeline.empty.shape[0]
    stage = count % STAGES
    mbarrier.wait(pipeline.empty.index(stage), (count // STAGES & 1) ^ 1)
    return stage


@gluon.jit
def wait_full(pipeline: Pipeline, count: gl.tensor) -> gl.tensor:
    """Wait until use number `count` may be read, and return its stage."""
    STAGES: gl.constexpr = pipeline.full.shape[0]
    stage = count % STAGES
    mbarrier.wait(pipeline.full.index(stage), count // STAGES & 1)
    return stage


@gluon.jit
def release(pipeline: Pipeline, stage: gl.tensor) -> None:
    mbarrier.arrive(pipeline.empty.index(stage))


@gluon.constexpr_function
def _scalar_layout(num_warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1], [32], [num_warps], [0])


@gluon.jit
def store_scalars(array: gl.tensor, stage: gl.tensor, values: gl.tuple) -> None:
    """Write int32 values to a stage of `array` [stages * len(values), 1]."""
    zero = gl.full([1], 0, gl.int32, _scalar_layout(gl.num_warps()))
    for index in gl.static_range(len(values)):
        array.index(stage * len(values) + index).store(zero + values[index])


@gluon.jit
def load_scalars(array: gl.tensor, stage: gl.tensor, COUNT: gl.constexpr) -> gl.tuple:
    """Read the values that `store_scalars` wrote."""
    values: gl.tuple = ()
    for index in gl.static_range(COUNT):
        vector = array.index(stage * COUNT + index).load(_scalar_layout(gl.num_warps()))
        values += (gl.max(vector, 0),)
    return values


@gluon.jit
def claim_work(counter: gl.tensor, total: gl.tensor) -> gl.tensor:
    """Claim a program's next work tile, after it has finished one of `total`.

    Program i starts with work tile i. The last claim resets the counter to zero.
    """
    claimed = gl.atomic_add(counter, 1, sem="relaxed")
    gl.store(counter, 0, claimed == total - 1)
    return claimed + gl.num_programs(0)
