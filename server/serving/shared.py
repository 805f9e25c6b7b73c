"""What several API servers have in common, so that any of them can answer any request."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

from nibble.engine.errors import EngineError
from nibble.server.serving.metrics import EngineState, Metrics
from nibble.server.serving.response_store import Entries

_SNAPSHOT_SECONDS = 1.0  # A scrape waits no longer for an API server.


@dataclass(frozen=True)
class Shared:
    """An API server's view of the main process."""

    response_entries: Entries
    exposition: Callable[[], bytes]  # the metrics of all API servers together


class MergedMetrics(Metrics):
    """The main process's metrics: the engine's, and the sum of those of the API servers."""

    def __init__(
        self, engine: EngineState, model_name: str, snapshots: Sequence[Callable[[], Any]]
    ) -> None:
        super().__init__(engine, model_name)
        self._snapshots, self._lock = snapshots, threading.Lock()
        self._latest = [self.snapshot() for _ in snapshots]
        self._pool = ThreadPoolExecutor(len(snapshots), "nibble-snapshots")
        self._asked: dict[int, tuple[Future[Any], float]] = {}  # the last calls, and their times

    @contextlib.contextmanager
    def refreshed(self) -> Iterator[None]:
        """Ask every API server for its counts. One that does not answer keeps its last ones."""
        with self._lock:
            for index, snapshot in enumerate(self._snapshots):
                if index not in self._asked or self._asked[index][0].done():
                    self._asked[index] = self._pool.submit(snapshot), time.monotonic()
            wait([call for call, _ in self._asked.values()], _SNAPSHOT_SECONDS)
            for index, (call, _) in self._asked.items():
                with contextlib.suppress(EngineError, TimeoutError):
                    self._latest[index] = call.result(timeout=0)
            self.set_to_sum(self._latest)
            yield

    def silent_for(self, seconds: float) -> list[int]:
        """The API servers that have left a call unanswered for so long."""
        asked, before = self._asked.copy().items(), time.monotonic() - seconds
        return [index for index, (call, at) in asked if not call.done() and at < before]

    def exposition(self) -> bytes:
        with self.refreshed():
            return super().exposition()
