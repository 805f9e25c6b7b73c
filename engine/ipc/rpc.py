"""Calls an object's methods from another process. Arguments and results are plain messages."""

import contextlib
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from nibble.engine.errors import EngineError
from nibble.engine.ipc.channel import Channel


def serve_calls(channel: Channel, target: object) -> None:
    """Start a thread that answers a `Proxy`'s calls until the channel closes."""

    def answer() -> None:
        with contextlib.closing(channel), contextlib.suppress(EOFError):
            while True:
                method, arguments = channel.receive()
                channel.send(getattr(target, method)(*arguments))

    threading.Thread(target=answer, name="nibble-calls", daemon=True).start()


class Proxy:
    """Stands in for the target of `serve_calls`. A call, from any thread, waits for its result."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._lock = channel, threading.Lock()

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)

    def _call(self, method: str, *arguments: Any) -> Any:
        with self._lock:
            self._channel.send([method, arguments])
            try:
                return self._channel.receive()
            except EOFError:
                raise EngineError("one of the server's processes has stopped") from None
