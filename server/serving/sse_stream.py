"""Sends a stream of server-sent events, with keep-alive comments while it is idle."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from starlette.types import Send

T = TypeVar("T")

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Otherwise nginx holds the chunks back.
]
_KEEP_ALIVE = b": keep-alive\n\n"
_MIN_INTERVAL_SECONDS = 0.01  # With less, the comments alone could occupy the event loop.


class SseStream:
    """One streaming response. A `keep_alive_interval` of 0 sends no comments."""

    def __init__(self, send: Send, keep_alive_interval: float) -> None:
        self.started = False  # The status has been sent.
        self._send = send
        self._interval = keep_alive_interval and max(keep_alive_interval, _MIN_INTERVAL_SECONDS)
        self._written_at = time.monotonic()

    async def start(self) -> None:
        if not self.started:
            self.started = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _HEADERS})

    async def write(self, body: bytes, more_body: bool = True) -> None:
        await self._send({"type": "http.response.body", "body": body, "more_body": more_body})
        self._written_at = time.monotonic()

    async def wait_for(self, take: Callable[[], Awaitable[T]]) -> T:
        """Await `take()`, which must be safe to cancel and call again, and keep the stream alive.

        The interval counts from the last write: tokens that a parser holds back send no bytes.
        """
        while self._interval:
            if (remaining := self._written_at + self._interval - time.monotonic()) > 0:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(remaining):
                        return await take()
            await self.start()
            await self.write(_KEEP_ALIVE)
        return await take()
