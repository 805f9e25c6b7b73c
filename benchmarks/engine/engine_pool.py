"""Engines start side by side, as many as fit, and are timed one at a time while all else waits."""

import contextlib
import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from benchmarks.engine import engine_process
from benchmarks.engine.engine_process import Job
from benchmarks.lib.common import Row

SPARE_BYTES = 2 << 30


class Child:
    """A job's process, which imports its library at once and touches the GPU only when told to."""

    def __init__(self, job: Job, scratch: str) -> None:
        context = multiprocessing.get_context("spawn")
        self.job, self.result = job, {"model": job.model, "engine": job.engine}
        self._pipe, theirs = context.Pipe()
        folder = Path(tempfile.mkdtemp(dir=scratch))
        self._process = context.Process(target=engine_process.run, args=(job, folder, theirs))
        self._process.start()
        self._ended = False
        theirs.close()

    def proceed(self) -> None:
        with contextlib.suppress(OSError):  # `collect` tells of it
            self._pipe.send(None)

    def collect(self, doing: str, deadline: float) -> None:
        if self._ended:
            return
        try:
            in_time = self._pipe.poll(max(0.0, deadline - time.monotonic()))
            failure, figures = self._pipe.recv() if in_time else ("it ran out of time", {})
        except (EOFError, OSError):
            failure, figures = "its process died", {}
        self.result |= figures
        if failure:
            self.result["failure"] = f"while {doing}, {failure}"
            self.end()

    def end(self) -> None:
        """Nothing of an engine is worth saving, and the next one needs its memory."""
        if self._ended:
            return
        self._ended, pid, family = True, self._process.pid, []
        with contextlib.suppress(psutil.Error):
            family = psutil.Process(pid).children(recursive=True)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()
        deadline = time.monotonic() + 10
        while any(map(_holds_memory, family)) and time.monotonic() < deadline:
            time.sleep(0.05)


def _holds_memory(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False


@contextlib.contextmanager
def spawned(jobs: Sequence[Job]) -> Iterator[list[Child]]:
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        children = []
        for job in jobs:
            children.append(child := Child(job, scratch))
            stack.callback(child.end)
        yield children


def waves(children: Sequence[Child], gpu_bytes: float) -> list[list[Child]]:
    """Peers go together: a wave with any of them in it takes minutes to start."""
    found: list[list[Child]] = []
    for child in children:
        last = [other.job for other in found[-1]] if found else []
        alike = last and (last[0].backend is None) == (child.job.backend is None)
        if not alike or sum(job.gpu_bytes for job in [*last, child.job]) > gpu_bytes - SPARE_BYTES:
            found.append([])
        found[-1].append(child)
    return found


def take_turns(
    children: Sequence[Child], gpu_bytes: float, patience: float
) -> Iterator[tuple[Job, Row]]:
    """Each job's figures, or its `failure`. No stage is waited for longer than `patience`."""
    importing = list(children)
    for wave in waves(children, gpu_bytes):
        deadline = time.monotonic() + patience
        for child in wave:
            child.proceed()
        while importing:  # those of later waves too, or they would disturb the timing
            importing.pop().collect("importing", deadline)
        for child in wave:
            child.collect("starting", deadline)
        for child in wave:
            child.proceed()
            child.collect("being timed", time.monotonic() + patience)
            child.end()
            yield child.job, child.result
