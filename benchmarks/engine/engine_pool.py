"""Starts as many engines at once as fit on the GPU, and times each while the others are idle."""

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

SPARE_BYTES = 2 << 30


class Child:
    """A job's process, which imports its library at once and touches the GPU only when told to."""

    def __init__(self, job: Job, scratch: str) -> None:
        context = multiprocessing.get_context("spawn")
        self.job, self.result = (
            job,
            {"model": job.model, "engine": job.engine, "options": job.options},
        )
        self._pipe, theirs = context.Pipe()
        folder = Path(tempfile.mkdtemp(dir=scratch))
        self._process = context.Process(target=engine_process.run, args=(job, folder, theirs))
        self._process.start()
        self._ended = False
        theirs.close()

    def proceed(self) -> None:
        """Let the process begin its next stage."""
        with contextlib.suppress(OSError):  # `collect` reports a dead process
            self._pipe.send(None)

    def collect(self, doing: str, deadline: float) -> None:
        """Add the figures of the current stage to `result`, or else a `failure`."""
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
        """Kill the engine's processes, and wait until they have released the GPU's memory."""
        if self._ended:
            return
        self._ended, pid, descendants = True, self._process.pid, []
        with contextlib.suppress(psutil.Error):
            descendants = psutil.Process(pid).children(recursive=True)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()
        deadline = time.monotonic() + 10
        while any(map(_holds_memory, descendants)) and time.monotonic() < deadline:
            time.sleep(0.05)


def _holds_memory(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False


@contextlib.contextmanager
def spawned(jobs: Sequence[Job]) -> Iterator[list[Child]]:
    """Start a process for each job, and kill those that are left on the way out."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        children = []
        for job in jobs:
            children.append(child := Child(job, scratch))
            stack.callback(child.end)
        yield children


def launch_groups(jobs: Sequence[Job], gpu_bytes: float) -> list[list[int]]:
    """The indices of the jobs that start together. Each job joins the first group with room.

    Nibble and vLLM never share a group, since vLLM takes minutes to start.
    """
    groups: list[list[int]] = []
    for index, job in enumerate(jobs):
        for group in groups:
            same_library = (jobs[group[0]].peer is None) == (job.peer is None)
            needed = job.gpu_bytes + sum(jobs[other].gpu_bytes for other in group)
            if same_library and needed <= gpu_bytes - SPARE_BYTES:
                group.append(index)
                break
        else:
            groups.append([index])
    return groups


def time_engines(children: Sequence[Child], gpu_bytes: float, timeout: float) -> Iterator[Child]:
    """Yield a child whenever its `result` has gained a workload's figures or a `failure`.

    No stage may take longer than `timeout` seconds.
    """
    importing = list(children)
    for indices in launch_groups([child.job for child in children], gpu_bytes):
        group, deadline = [children[index] for index in indices], time.monotonic() + timeout
        together = [child for child in group if not child.job.autotunes]
        for child in together:
            child.proceed()
        while importing:  # those of later groups too, or they would disturb the timing
            importing.pop().collect("importing", deadline)
        for child in together:
            child.collect("starting", deadline)
        for child in group:
            if child.job.autotunes:
                child.proceed()
                child.collect("starting", time.monotonic() + timeout)
        for child in group:
            for _ in child.job.workloads:
                child.proceed()
                child.collect("being timed", time.monotonic() + timeout)
                yield child
                if "failure" in child.result:
                    break
            child.end()
