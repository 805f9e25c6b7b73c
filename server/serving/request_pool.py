"""The threads that parse requests, render their templates and tokenize them.

A small request can take minutes to prepare: gpt-oss's template is quadratic in the messages. So the
threads form a multilevel queue, as the grammar processes do. A request that uses up its level's CPU
time is interrupted and starts again on the next level, where it delays only other slow requests.
"""

import asyncio
import contextlib
import ctypes
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from nibble.engine.errors import RequestError
from nibble.server.serving.errors import CLIENT_CLOSED_REQUEST, ApiError

T = TypeVar("T")
IsDisconnected = Callable[[], Awaitable[bool]]

# For each level, the CPU seconds that a request gets and how many run at once. A large body starts
# on the second. docs/server.md states these limits.
_LEVELS = ((0.2, 16), (3.0, 2), (30.0, 1))
_POLL_SECONDS = 0.1

_current = threading.local()  # `job` is what this thread runs


class _Interrupted(BaseException):
    """Not an Exception, so that no handler of a template's errors catches it."""


class _Job:
    """One attempt at preparing a request. The event loop watches it while a thread runs it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._thread: int | None = None  # set while the thread may be interrupted
        self._clock, self._started_at = time.CLOCK_MONOTONIC, 0.0

    def run(self, work: Callable[[], T]) -> T:
        if hasattr(time, "pthread_getcpuclockid"):  # macOS lacks it, and counts elapsed time
            self._clock = time.pthread_getcpuclockid(threading.get_ident())
        self._started_at = time.clock_gettime(self._clock)
        _current.job = self
        try:
            return work()
        finally:  # An interrupt may have cut short the end of an `interruptible` block.
            self.allow_interrupts(False)

    def allow_interrupts(self, allowed: bool) -> None:
        with self._lock:
            self._thread = threading.get_ident() if allowed else None

    def interrupt_after(self, cpu_seconds: float) -> None:
        """Raise _Interrupted in the thread, if it allows that and has run for this long."""
        with self._lock:
            if self._thread and time.clock_gettime(self._clock) - self._started_at >= cpu_seconds:
                thread, error = ctypes.c_ulong(self._thread), ctypes.py_object(_Interrupted)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, error)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Let the pool stop this block at any instruction, and start its request again.

    The block may change nothing that requests share. Blocks do not nest.
    """
    job: _Job = getattr(_current, "job", None) or _Job()
    job.allow_interrupts(True)
    try:
        yield
    finally:
        job.allow_interrupts(False)


def ignore_lost_interrupts(unraisable: "sys.UnraisableHookArgs") -> None:
    """A `sys.unraisablehook`. An interrupt that lands in a finalizer is lost, and is sent again."""
    if unraisable.exc_type is not _Interrupted:
        sys.__unraisablehook__(unraisable)


class RequestPool:
    def __init__(self) -> None:
        self._levels = [(seconds, asyncio.Semaphore(count)) for seconds, count in _LEVELS]
        self._threads = ThreadPoolExecutor(sum(count for _, count in _LEVELS), "nibble-request")

    async def run(self, work: Callable[[], T], large: bool, is_disconnected: IsDisconnected) -> T:
        """Call `work` in a thread, and again on the next level each time it is interrupted."""
        for seconds, slots in self._levels[1:] if large else self._levels:
            queued = slots.locked()
            async with slots:
                if queued:
                    await _check_connected(is_disconnected)
                with contextlib.suppress(_Interrupted):
                    return await self._attempt(work, seconds, is_disconnected)
            await _check_connected(is_disconnected)
        raise RequestError(
            f"The messages and tools took over {seconds:g} s of CPU time to turn into a prompt. "
            "Send fewer messages or tool calls, or simpler schemas.",
            "messages",
        )

    def shutdown(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _attempt(
        self, work: Callable[[], T], seconds: float, is_disconnected: IsDisconnected
    ) -> T:
        job, shortest = _Job(), self._levels[0][0]
        future = asyncio.get_running_loop().run_in_executor(self._threads, job.run, work)
        try:
            while not (await asyncio.wait([future], timeout=_POLL_SECONDS))[0]:
                job.interrupt_after(shortest if await is_disconnected() else seconds)
        except asyncio.CancelledError:  # The process could not exit before the thread had ended.
            future.cancel()
            job.interrupt_after(0)
            raise
        return future.result()


async def _check_connected(is_disconnected: IsDisconnected) -> None:
    if await is_disconnected():
        raise ApiError(CLIENT_CLOSED_REQUEST, "The client has disconnected.")
