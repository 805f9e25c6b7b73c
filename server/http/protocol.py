"""uvicorn's fast HTTP protocol, with limits on what comes before a request's body."""

import asyncio
import re

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from nibble.server.config import MAX_HEAD_BYTES

_UPGRADE = re.compile(rb"\r\nupgrade:[^\r\n]*(?=\r\n)", re.IGNORECASE)


class Connection(HttpToolsProtocol):
    _between_requests = True
    _head_bytes = 0  # that the parser has taken since it last gave anything

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._close_if_silent()

    def data_received(self, data: bytes) -> None:
        if self._between_requests:
            # Java's HttpClient offers HTTP/2 in this header, and the parser would skip the body.
            head, gap, body = data.partition(b"\r\n\r\n")
            data = _UPGRADE.sub(b"", head + gap) + body
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's headers are over {MAX_HEAD_BYTES} bytes.")
        self._close_if_silent()

    def on_message_begin(self) -> None:
        self._between_requests = False
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._between_requests = True
        super().on_message_complete()

    def _close_if_silent(self) -> None:
        """uvicorn times a connection only from an answer's end to the next byte."""
        if not self.transport.is_closing() and (not self.cycle or self.cycle.response_complete):
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.timeout_keep_alive_handler
            )
