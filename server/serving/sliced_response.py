"""Sends a response of any size a slice at a time, within the memory budget."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from nibble.server.serving.budget import Account
from nibble.server.serving.errors import ApiError
from nibble.server.serving.service import Service
from nibble.server.serving.slices import DeferredJson, next_slice
from nibble.server.serving.sse import to_json


class SlicedResponse(Response):
    """The base of the responses that can be large. Their large values go through `deferred`."""

    def __init__(self, service: Service) -> None:
        super().__init__()
        self.service = service
        self.deferred = DeferredJson()
        self.dropped: ApiError | None = None  # why the memory budget has dropped it
        self._sending: asyncio.Task[None] | None = None
        self._json_started = False

    @contextlib.contextmanager
    def _charged(self, num_bytes: int) -> Iterator[Account]:
        loop = asyncio.get_running_loop()
        account = self.service.budget.open(
            num_bytes, lambda error: loop.call_soon_threadsafe(self._drop, error)
        )
        try:
            yield account
        finally:
            account.close()
            self.deferred.clear()

    def _drop(self, error: ApiError) -> None:
        if self._sending and self._sending.cancel():
            self.dropped = error

    async def _run(self, sending: Coroutine[Any, Any, None], receive: Receive) -> None:
        """Run `sending` until it ends, the client hangs up, or the budget drops the response."""
        self._sending = task = asyncio.create_task(sending)
        disconnected = asyncio.create_task(_wait_for_disconnect(receive))
        try:
            await asyncio.wait([task, disconnected], return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnected.cancel()
            task.cancel()
            self._sending = None
        if task.done() and not task.cancelled():
            task.result()

    async def _send_json(self, build: Callable[[], Any], send: Send) -> None:
        """Send the body that `build` returns. One of several slices has no Content-Length."""

        def encode() -> Iterator[str]:
            yield from self.deferred.expand(to_json(build()))

        pieces = encode()
        data, more = await asyncio.to_thread(next_slice, pieces)
        headers = [(b"content-type", b"application/json")]
        headers += [] if more else [(b"content-length", b"%d" % len(data))]
        self._json_started = True
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        while more:
            await send({"type": "http.response.body", "body": data, "more_body": True})
            data, more = await self._later_slice(pieces)
        await send({"type": "http.response.body", "body": data})

    async def _later_slice(self, pieces: Iterator[str]) -> tuple[bytes, bool]:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self.service.large_response_pool, next_slice, pieces)

    def _raise_if_dropped(self) -> None:
        """Once a part of the body is out, all that is left is to close the connection."""
        if self.dropped and not self._json_started:
            raise self.dropped


class LargeJsonResponse(SlicedResponse):
    """A JSON body from `build`, whose data takes `num_bytes` until it has been sent."""

    def __init__(
        self, service: Service, build: Callable[[DeferredJson], Any], num_bytes: int
    ) -> None:
        super().__init__(service)
        self._build, self._num_bytes = build, num_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._charged(self._num_bytes):
            await self._run(self._send_json(lambda: self._build(self.deferred), send), receive)
        self._raise_if_dropped()


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
