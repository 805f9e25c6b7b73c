"""Channels over TCP between processes that are running already, perhaps on different hosts."""

import contextlib
import secrets
import socket
from dataclasses import dataclass

from nibble.engine.ipc.channel import Channel
from nibble.engine.ipc.codec import message

_TOKEN_BYTES = 16
_ID_BYTES = 4
_GREETING_SECONDS = 10.0  # A peer greets as it connects, so this only limits a stray connection.


@message
@dataclass(frozen=True)
class Endpoint:
    """Where a `Listener` is. The token, which only our own processes learn, keeps others out."""

    address: str
    port: int
    token: bytes


class Listener:
    """A port that the system picks, which stays open until the expected peers have connected."""

    def __init__(self, address: str) -> None:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._socket = socket.create_server((address, 0), family=family)
        port = self._socket.getsockname()[1]
        self.endpoint = Endpoint(address, port, secrets.token_bytes(_TOKEN_BYTES))

    def accept(self, count: int) -> dict[int, Channel]:
        """Wait for `count` peers, and return their channels by the ids that they gave."""
        channels: dict[int, Channel] = {}
        while len(channels) < count:
            sock, greeting = self._socket.accept()[0], b""
            sock.settimeout(_GREETING_SECONDS)
            with contextlib.suppress(OSError):
                greeting = sock.recv(_ID_BYTES + _TOKEN_BYTES, socket.MSG_WAITALL)
            if secrets.compare_digest(greeting[_ID_BYTES:], self.endpoint.token):
                channels[int.from_bytes(greeting[:_ID_BYTES])] = _channel(sock)
            else:
                sock.close()
        return channels

    def close(self) -> None:
        self._socket.close()


def connect(endpoint: Endpoint, own_id: int = 0) -> Channel:
    """Connect to a listener. It need not be in `accept` yet."""
    sock = socket.create_connection((endpoint.address, endpoint.port))
    sock.sendall(own_id.to_bytes(_ID_BYTES) + endpoint.token)
    return _channel(sock)


def _channel(sock: socket.socket) -> Channel:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Channel(sock)
