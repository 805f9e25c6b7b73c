"""Lets the clients of several processes share one engine.

The hub runs in the process that has launched the engine. It passes each client's requests on, so
that one router sees them all, and divides each step's outputs among the clients. It handles token
ids only, which costs a small part of what detokenizing and streaming do.
"""

import contextlib
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nibble.engine.config import EngineConfig
from nibble.engine.errors import EngineError
from nibble.engine.frontend.replicas import EngineHandle
from nibble.engine.ipc.channel import Channel
from nibble.engine.ipc.protocol import Abort, EngineOutputs, PackedSubmit, Ready, SchedulerStats
from nibble.engine.ipc.rank_messages import Stop


class Hub:
    """Serves a ready engine to the `HubHandle`s at the far ends of `clients`.

    Request i of client c has the id i * len(clients) + c in the engine. The attributes are those
    of `Client`, for all clients together.
    """

    def __init__(
        self, config: EngineConfig, engine: EngineHandle, ready: Ready, clients: Sequence[Channel]
    ) -> None:
        self.config, self.ready = config, ready
        self.replica_stats = [SchedulerStats()] * config.data_parallel_size
        self.failure: EngineError | None = None
        self._engine, self._clients = engine, clients
        self._unfinished: set[int] = set()
        for index, client in enumerate(clients):
            client.send(ready)
            threading.Thread(target=self._pass_requests, args=(index,), daemon=True).start()
        threading.Thread(target=self._pass_outputs, name="nibble-hub", daemon=True).start()

    @property
    def stats(self) -> SchedulerStats:
        return SchedulerStats.total(self.replica_stats)

    @property
    def num_unfinished(self) -> int:
        return len(self._unfinished)

    def fail(self, failure: EngineError) -> None:
        """End every client's open requests with this error, unless there has been one before."""
        failure = self.failure or failure
        for client in self._clients:
            client.send(Stop(str(failure)))
        self.failure = failure  # Only now, since the caller may close the channels on seeing it.

    def _pass_requests(self, index: int) -> None:
        count = len(self._clients)
        with contextlib.suppress(EOFError):
            while True:
                match message := self._clients[index].receive():
                    case PackedSubmit(rows):
                        rows[:] = [(row[0] * count + index, *row[1:]) for row in rows]
                        self._unfinished.update([row[0] for row in rows])
                    case Abort(ids):
                        ids[:] = [own * count + index for own in ids]
                        self._unfinished.difference_update(ids)
                self._engine.send(message)

    def _pass_outputs(self) -> None:
        try:
            while True:
                outputs = self._engine.receive()
                self.replica_stats[outputs.replica] = outputs.stats
                self._unfinished.difference_update(outputs.finished, outputs.errors)
                for index, part in self._divide(outputs).items():
                    self._clients[index].send(part)
        except EOFError:
            self.fail(EngineError("the engine has been shut down"))
        except EngineError as failure:
            self.fail(failure)
        except Exception as bug:
            self.fail(EngineError(f"passing the engine's outputs on failed: {bug!r}"))

    def _divide(self, outputs: EngineOutputs) -> dict[int, EngineOutputs]:
        """Return the outputs of each client that has any. Their dicts are keyed by request id."""
        count = len(self._clients)
        by_client: list[dict[str, Any]] = [{} for _ in range(count)]
        for name, values in vars(outputs).items():
            if values and isinstance(values, dict):
                parts = [fields.setdefault(name, {}) for fields in by_client]
                for request_id, value in values.items():
                    parts[request_id % count][request_id // count] = value
        return {
            index: replace(outputs, **fields)
            for index, fields in enumerate(by_client)
            if any(fields.values())
        }


class HubHandle:
    """A client's `EngineHandle` on a hub's engine. Closing it leaves the engine to the others."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._is_closed = channel, False

    def wait_ready(self) -> Ready:
        return self._receive()

    def send(self, message: Any) -> None:
        self._channel.send(message)

    def receive(self) -> EngineOutputs:
        return self._receive()

    def close(self) -> None:
        self._is_closed = True
        self._channel.close()

    def _receive(self) -> Any:
        try:
            message = self._channel.receive()
        except EOFError:
            if self._is_closed:
                raise
            message = Stop("the server's main process has died")
        if isinstance(message, Stop):
            raise EngineError(message.failure)
        return message
