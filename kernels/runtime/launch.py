"""Launches kernels, and describes the GPU that they are launched on.

From Hopper on, kernels use programmatic dependent launch (PDL): a kernel starts while the one
before it still runs. Until it calls `pdl_wait` it may read only what no recent kernel writes, such
as weights, and it may write nothing.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import triton
import triton.language as tl

from nibble.kernels.runtime.target import target

# Gluon's interface still changes between releases. With any other, the Triton kernels serve.
GLUON_VERSIONS = "3.6.", "3.7."
KNOWN_GLUON = triton.__version__.startswith(GLUON_VERSIONS)

_PAST_32_BITS = functools.partial(int, 1 << 31)

Grid = tuple[int, ...]
# It is given a launch's kernel, grid, positional arguments and keyword arguments.
LaunchHandler = Callable[[Any, Grid, tuple[Any, ...], dict[str, Any]], None]

_dry_run_handler: ContextVar[LaunchHandler | None] = ContextVar("dry_run_handler", default=None)


def launch_kernel(kernel: Any, grid: Grid, *args: Any, **kwargs: Any) -> None:
    """Launch a Triton, Gluon or NVRTC kernel on the current stream, unless in a `dry_run`."""
    if handler := _dry_run_handler.get():
        handler(kernel, grid, args, kwargs)
    else:
        kernel[grid](*args, **kwargs)


@contextmanager
def dry_run(handler: LaunchHandler) -> Iterator[None]:
    """Hand this thread's launches to `handler` instead of the GPU, as for compiling them ahead.

    The kernels' outputs stay unwritten, so no torch operation may use one as an index.
    """
    token = _dry_run_handler.set(handler)
    try:
        yield
    finally:
        _dry_run_handler.reset(token)


def in_dry_run() -> bool:
    """Whether this thread's launches are being diverted by `dry_run`."""
    return _dry_run_handler.get() is not None


def nvidia_arch(device: torch.device) -> int:
    """The target's compute capability, such as 90. It is 0 on AMD and in Triton's interpreter."""
    return target(device).nvidia_arch


def num_sms(device: torch.device) -> int:
    """The number of streaming multiprocessors (SMs), or of compute units on AMD."""
    return target(device).num_sms


def cache_pointer(cache: torch.Tensor) -> torch.Tensor:
    """Return a cache as kernels take it. FP8 goes as bytes, since some GPUs lack the type.

    Triton's AMD backend compiles another variant for a storage of under 2 GiB, unless `ptr_range`
    says otherwise. Start-up compiles and checks on tiny caches, and so would miss the real variant.
    """
    if cache.itemsize == 1:
        cache = cache.view(torch.uint8)
    vars(cache)["ptr_range"] = _PAST_32_BITS
    return cache


def cdiv(numerator: int, denominator: int) -> int:
    """Divide and round up, on the host. `triton.cdiv` costs microseconds a call."""
    return -(-numerator // denominator)


def next_power_of_2(n: int) -> int:
    """Round up to a power of two, on the host. Triton's function costs microseconds a call."""
    return 1 << (n - 1).bit_length()


def warps_for_row(block: int) -> int:
    """The warps of a program that holds one row of `block` elements: 16 for each thread."""
    return min(max(block // 512, 1), 16)


def pdl_options(device: torch.device) -> dict[str, Any]:
    """The launch arguments for a kernel that has a `PDL` parameter."""
    return {"PDL": True, "launch_pdl": True} if nvidia_arch(device) >= 90 else {"PDL": False}


@triton.jit
def pdl_wait(PDL: tl.constexpr, RELEASE: tl.constexpr = True) -> None:
    """Wait for the kernels before this one and, if RELEASE, let the next start its prologue."""
    if PDL:
        tl.extra.cuda.gdc_wait()
        pdl_launch_dependents(RELEASE)


@triton.jit
def pdl_launch_dependents(PDL: tl.constexpr) -> None:
    """Let the next kernel start its prologue.

    Call it after `pdl_wait`, unless that prologue is known to read nothing that older kernels may
    still be writing.
    """
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def prefetch(pointers: tl.tensor, mask: tl.tensor, LENGTH: tl.constexpr) -> None:
    """Prefetch LENGTH elements at each pointer into L2, in 16-byte units (Hopper and later)."""
    SIZE: tl.constexpr = LENGTH * pointers.dtype.element_ty.primitive_bitwidth // 8
    # A short vector is repeated over the threads; only thread i asks for element i.
    thread = tl.where(mask, tl.arange(0, pointers.shape[0]), -1)
    tl.inline_asm_elementwise(
        """{.reg .pred p; mov.u32 $0, %tid.x; setp.eq.s32 p, $0, $2;
        @p cp.async.bulk.prefetch.L2.global [$1], $3;}""",
        "=&r,l,r,r",
        [pointers.to(tl.int64), thread, SIZE],
        tl.int32,
        False,
        1,
    )
