"""uvicorn's httptools protocol, with a limit on header size and a timeout for idle connections.

It uses uvicorn's internals, which is why pyproject.toml bounds that library's version.
"""

import asyncio
import re

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from nibble.server.config import MAX_HEAD_BYTES

_END_OF_HEAD = b"\r\n\r\n"
_UPGRADE = b"\r\nupgrade:"


class HttpProtocol(HttpToolsProtocol):
    _in_body = False
    _held_back = b""  # the end of the last read, if it may be the start of one of the two markers
    _head_bytes = 0  # received since the parser last delivered a head or a piece of a body

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_idle_timer()

    def data_received(self, data: bytes) -> None:
        if not self._in_body:
            data = self._rename_upgrade_header(data)
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's headers are over {MAX_HEAD_BYTES} bytes.")
        self._start_idle_timer()

    def on_headers_complete(self) -> None:
        self._in_body, self._head_bytes = True, 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._in_body = False
        super().on_message_complete()

    def _rename_upgrade_header(self, data: bytes) -> bytes:
        """Hide an Upgrade header from httptools, which would skip the body of its request.

        Java's HttpClient sends one to offer HTTP/2. The head may arrive in any number of reads.
        """
        head, end, body = (self._held_back + data).partition(_END_OF_HEAD)
        cut = len(head) if end else _start_of_partial_marker(head)
        self._held_back = head[cut:]
        return re.sub(_UPGRADE, b"\r\nx-upgrade:", head[:cut], flags=re.IGNORECASE) + end + body

    def _start_idle_timer(self) -> None:
        """Close the connection if it stays silent. uvicorn only does so after a response."""
        if not self.transport.is_closing() and (not self.cycle or self.cycle.response_complete):
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.timeout_keep_alive_handler
            )


def _start_of_partial_marker(head: bytes) -> int:
    """Return where the bytes begin that the next read could complete to a marker."""
    for start in range(max(0, len(head) - len(_UPGRADE) + 1), len(head)):
        if _END_OF_HEAD.startswith(head[start:]) or _UPGRADE.startswith(head[start:].lower()):
            return start
    return len(head)
