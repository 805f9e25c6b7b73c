"""What several API servers have in common, so that any of them can answer any request."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from nibble.engine.errors import EngineError
from nibble.server.serving.metrics import EngineState, Metrics
from nibble.server.serving.response_store import Entries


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

    @contextlib.contextmanager
    def refreshed(self) -> Iterator[None]:
        """Ask every API server for its counts. One that has stopped keeps its last ones."""
        with self._lock:
            for index, snapshot in enumerate(self._snapshots):
                with contextlib.suppress(EngineError):
                    self._latest[index] = snapshot()
            self.set_to_sum(self._latest)
            yield

    def exposition(self) -> bytes:
        with self.refreshed():
            return super().exposition()
