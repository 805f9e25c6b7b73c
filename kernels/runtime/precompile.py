"""Compiles kernels side by side. One after another, a cold start would take minutes."""

import os
from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import triton
from torch import Tensor

from nibble.kernels.runtime.nvrtc import CudaKernel


@contextmanager
def compiling_only() -> Iterator[None]:
    """Kernels that are called within are compiled, and not launched.

    Their outputs stay unwritten, so only another kernel may use one as an index. Triton's
    asynchronous mode alone is not enough: in it, a launch still waits for its own kernel.
    A kernel that fails here is compiled again when it is launched, and raises its error there.
    """
    run, run_cuda = triton.JITFunction.run, CudaKernel.run
    kernels: dict[Hashable, Any] = {}

    def compile_only(self: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        # Triton is slow to see that a kernel is already on its way, and every layer asks again.
        call = id(self), _outline(args), _outline(tuple(kwargs.items()))
        if call not in kernels:
            kernels[call] = run(self, *args, grid=grid, warmup=True, **kwargs)

    def compile_cuda(self: CudaKernel, *_: Any) -> None:
        if self not in kernels:
            kernels[self] = pool.submit(self.compile)

    with ThreadPoolExecutor(min(16, len(os.sched_getaffinity(0)))) as pool:
        triton.JITFunction.run, CudaKernel.run = compile_only, compile_cuda  # type: ignore
        try:
            with triton.AsyncCompileMode(pool, ignore_errors=True):
                yield
        finally:
            triton.JITFunction.run, CudaKernel.run = run, run_cuda  # type: ignore
        for future in {id(kernel): kernel for kernel in kernels.values()}.values():
            if isinstance(future, triton.FutureKernel) and (kernel := future.kernel):
                # Triton 3.6 builds a launcher for each signature with the C compiler, and keeps it.
                pool.submit(triton.runtime.driver.active.launcher_cls, kernel.src, kernel.metadata)


def _outline(value: Any) -> Hashable:
    """Enough of an argument to tell one variant of a kernel from another."""
    if isinstance(value, Tensor):
        return value.dtype, value.data_ptr() % 16
    if isinstance(value, tuple):
        return tuple(map(_outline, value))
    return value if isinstance(value, Hashable) else type(value).__name__
