"""Compiles kernels in parallel. One after another, a cold start would take minutes."""

import os
from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import triton
from torch import Tensor

from nibble.kernels.runtime.launch import Grid, dry_run
from nibble.kernels.runtime.nvrtc import CudaKernel


def compile_threads() -> int:
    return min(16, len(os.sched_getaffinity(0)))


@contextmanager
def compiling_only() -> Iterator[None]:
    """Compile the kernels that this thread launches within, on a thread pool, and launch none.

    Triton's asynchronous mode alone is not enough: in it, a launch still waits for its own kernel.
    A kernel that fails here is compiled again when it is launched, and raises its error there.
    """
    pending: dict[Hashable, Any] = {}

    def submit(kernel: Any, grid: Grid, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if isinstance(kernel, CudaKernel):
            if kernel not in pending:
                pending[kernel] = pool.submit(kernel.compile)
            return
        # Triton is slow to see that a kernel is already being compiled, and every layer asks again.
        key = id(kernel), _variant_key(args), _variant_key(tuple(kwargs.items()))
        if key not in pending:
            pending[key] = kernel.warmup(*args, grid=grid, **kwargs)

    with ThreadPoolExecutor(compile_threads()) as pool:
        with dry_run(submit), triton.AsyncCompileMode(pool, ignore_errors=True):
            yield
        for future in {id(future): future for future in pending.values()}.values():
            if isinstance(future, triton.FutureKernel) and (kernel := future.kernel):
                # Triton 3.6 builds a launcher for each signature with the C compiler, and keeps it.
                pool.submit(triton.runtime.driver.active.launcher_cls, kernel.src, kernel.metadata)


def _variant_key(value: Any) -> Hashable:
    """Reduce a launch argument to what tells one compiled variant of a kernel from another."""
    if isinstance(value, Tensor):
        return value.dtype, value.data_ptr() % 16
    if isinstance(value, tuple):
        return tuple(map(_variant_key, value))
    return value if isinstance(value, Hashable) else type(value).__name__
