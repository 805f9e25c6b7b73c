"""Ends one of Nibble's commands on a signal, without relying on an exception.

An exception that a signal handler raises can be lost. Python's compiler discards one that is raised
while it folds a constant, which happens in any import without bytecode. Finalizers discard them
too, and extension modules wrap them in errors of their own. So a thread waits for the signal, runs
the registered clean-ups and ends the process, whatever the main thread is doing.
"""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import NoReturn

import psutil

_cleanups: list[Callable[[], object]] = []
_exit_lock = threading.RLock()  # The watcher takes it on a signal, and never releases it.


class SignalWatcher:
    """A context manager for the main thread, within which a signal ends the process.

    It watches SIGTERM, SIGINT and SIGHUP. The exit status is the shell's, 128 plus the signal's
    number, unless `sigterm_status` is given.
    """

    def __init__(self, sigterm_status: int = 128 + signal.SIGTERM) -> None:
        self._sigterm_status = sigterm_status
        self._signals = [signal.SIGTERM, signal.SIGINT]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
            self._signals.append(signal.SIGHUP)
        self._thread = threading.Thread(target=self._watch, name="nibble-signals", daemon=True)

    def __enter__(self) -> "SignalWatcher":
        # Python's C handler writes each signal's number here, even if the main thread is blocked.
        self._read_fd, self._write_fd = os.pipe()
        os.set_blocking(self._write_fd, False)
        self._previous_fd = signal.set_wakeup_fd(self._write_fd)
        self._previous = {one: signal.signal(one, lambda *_: None) for one in self._signals}
        self._thread.start()
        return self

    def hand_over(self, handler: Callable[[int, FrameType | None], object]) -> None:
        """Pass all later signals to `handler`. An earlier one still ends the process."""
        for number in self._signals:
            signal.signal(number, handler)
        self._stop_watching()

    def __exit__(self, *exc_info: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        self._stop_watching()

    def _stop_watching(self) -> None:
        """End the watcher's thread.

        After a signal this never returns, which hides the errors that the clean-ups cause.
        """
        if self._thread.is_alive():
            signal.set_wakeup_fd(self._previous_fd)
            os.write(self._write_fd, b"\0")
            self._thread.join()
            os.close(self._read_fd)
            os.close(self._write_fd)

    def _watch(self) -> None:
        while number := os.read(self._read_fd, 1)[0]:
            if number in self._signals:
                _exit(self._sigterm_status if number == signal.SIGTERM else 128 + number)


@contextlib.contextmanager
def cleanup_on_signal(cleanup: Callable[[], object]) -> Iterator[None]:
    """Call `cleanup`, in the watcher's thread, if a signal ends the process within this block."""
    _cleanups.append(cleanup)
    try:
        yield
    finally:
        with _exit_lock:
            _cleanups.remove(cleanup)


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """Let this block finish before a signal ends the process."""
    with _exit_lock:
        yield


def _exit(status: int) -> NoReturn:
    _exit_lock.acquire()
    try:
        for cleanup in reversed(_cleanups.copy()):
            cleanup()
        for child in psutil.Process().children(recursive=True):  # The tuner has a process pool.
            with contextlib.suppress(psutil.Error):
                child.terminate()
        sys.stdout.flush()
    finally:
        os._exit(status)
