"""Length-prefixed messages over a stream socket. Sending never blocks, so it cannot deadlock."""

import contextlib
import select
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from nibble.engine.ipc import codec

_HEADER = struct.Struct("!Q")
_READ_BYTES = 1 << 16
_FLUSH_SECONDS = 1.0


class Channel:
    """One end of a connection. Any number of threads may send, and one may receive."""

    def __init__(self, sock: socket.socket, max_message_bytes: int | None = None) -> None:
        sock.setblocking(True)
        self.socket = sock
        self._descriptor = sock.fileno()  # Another thread may close the socket during a poll.
        self._max_message_bytes = max_message_bytes
        self._readable = select.poll()
        self._readable.register(sock, select.POLLIN)
        self._received = bytearray()
        self._ended = False
        self._lock = threading.Lock()
        self._backlog: deque[memoryview] = deque()
        self._writer: threading.Thread | None = None  # runs only while there is a backlog

    @classmethod
    def pair(cls) -> tuple["Channel", "Channel"]:
        one, other = socket.socketpair()
        return cls(one), cls(other)

    @classmethod
    def inherit(cls, descriptor: int) -> "Channel":
        """Wrap a socket inherited from the parent process, and keep it from our own children."""
        sock = socket.socket(fileno=descriptor)
        sock.set_inheritable(False)
        return cls(sock)

    def send(self, message: Any) -> None:
        """Send a message, queueing what the socket cannot take. `receive` reports a closed peer."""
        self.send_encoded(codec.encode(message))

    def send_encoded(self, data: bytes) -> None:
        frame = memoryview(_HEADER.pack(len(data)) + data)
        with self._lock:
            if self._writer is None:
                try:
                    sent = self.socket.send(frame, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
                except BlockingIOError:
                    sent = 0
                except OSError:
                    return
                if sent == len(frame):
                    return
                frame = frame[sent:]
                self._writer = threading.Thread(target=self._write_backlog, daemon=True)
                self._writer.start()
            self._backlog.append(frame)

    def poll(self, timeout: float | None = 0.0) -> bool:
        """Whether `receive` would return or raise at once. A partial message does not count."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while not self._ended and self._message_end() is None:
            left = None if deadline is None else 1000 * max(0.0, deadline - time.monotonic())
            if not self._readable.poll(left):
                return False
            self._read()
        return True

    @staticmethod
    def poll_any(channels: Sequence["Channel"], timeout: float | None) -> list["Channel"]:
        """Wait until `poll` holds for any of the channels, and return those for which it does."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while not (ready := [channel for channel in channels if channel.poll()]):
            readable = select.poll()
            for channel in channels:
                readable.register(channel._descriptor, select.POLLIN)
            left = None if deadline is None else 1000 * max(0.0, deadline - time.monotonic())
            if not readable.poll(left):
                break
        return ready

    def receive(self) -> Any:
        """Wait for the next message. Raises EOFError once the channel is closed and drained."""
        while (end := self._message_end()) is None:
            if self._ended:
                raise EOFError("the channel is closed")
            self._read()
        data = bytes(self._received[_HEADER.size : end])
        del self._received[:end]
        return codec.decode(data)

    def close(self) -> None:
        """Flush the backlog for up to a second, then close, which wakes readers at both ends."""
        if writer := self._writer:
            writer.join(_FLUSH_SECONDS)
        self._ended = True
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()

    def _message_end(self) -> int | None:
        if len(self._received) < _HEADER.size:
            return None
        (size,) = _HEADER.unpack_from(self._received)
        if self._max_message_bytes is not None and size > self._max_message_bytes:
            self._ended = True
            return None
        end = _HEADER.size + size
        return end if len(self._received) >= end else None

    def _read(self) -> None:
        try:
            data = self.socket.recv(_READ_BYTES)
        except OSError:
            data = b""
        self._received += data
        if not data:
            self._ended = True

    def _write_backlog(self) -> None:
        while True:
            with self._lock:
                if not self._backlog:
                    self._writer = None
                    return
                frames, self._backlog = self._backlog, deque()
            with contextlib.suppress(OSError):
                self.socket.sendall(b"".join(frames), socket.MSG_NOSIGNAL)
