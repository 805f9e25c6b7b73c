"""Publishes KV events over ZeroMQ, in vLLM's frames: a topic, a sequence number and a batch."""

import itertools
import re
import threading
import time
from collections import deque
from typing import Any

import msgpack
import zmq

from nibble.engine.errors import ConfigError
from nibble.engine.ipc.kv_events_config import KVEventsConfig

_END_OF_REPLAY = (-1).to_bytes(8, "big", signed=True)


class KVEventPublisher:
    """A PUB socket, which never blocks, and perhaps a ROUTER socket that replays missed batches.

    As in vLLM, each data-parallel `replica` adds its number to the ports.
    """

    def __init__(self, config: KVEventsConfig, replica: int = 0) -> None:
        self._topic, self._replica = config.topic.encode(errors="replace"), replica
        self._numbers = itertools.count()
        self._recent: deque[tuple[bytes, bytes]] = deque(
            maxlen=config.buffer_steps if config.replay_endpoint else 0
        )
        self._context = zmq.Context()
        self.endpoint = _of_replica(config.endpoint, replica)
        # An endpoint that names one host is the subscriber's own.
        binds = any(sign in self.endpoint for sign in ("*", "::", "ipc://", "inproc://"))
        self._socket = self._open(zmq.PUB, self.endpoint, binds, config.hwm)
        if config.replay_endpoint:
            endpoint = _of_replica(config.replay_endpoint, replica)
            socket = self._open(zmq.ROUTER, endpoint, True, 2 * config.buffer_steps + 1)
            threading.Thread(target=self._serve_replays, args=(socket,), daemon=True).start()

    def publish(self, events: list[dict[str, Any]]) -> None:
        if events:
            number = next(self._numbers).to_bytes(8, "big")
            batch = msgpack.packb([time.time(), events, self._replica])
            self._recent.append((number, batch))
            self._socket.send_multipart([self._topic, number, batch])

    def _open(self, kind: int, endpoint: str, binds: bool, hwm: int) -> zmq.Socket[bytes]:
        socket = self._context.socket(kind)
        socket.sndhwm, socket.linger, socket.maxmsgsize = hwm, 0, 1 << 16
        socket.ipv6 = "[" in endpoint
        try:
            (socket.bind if binds else socket.connect)(endpoint)
        except (zmq.ZMQError, UnicodeError) as error:
            self._context.destroy()
            raise ConfigError(f"{endpoint!r:.200} cannot be used: {error}") from None
        return socket

    def _serve_replays(self, socket: zmq.Socket[bytes]) -> None:
        """Answer each sequence number with the batches from that one on, and then an end mark."""
        with socket:
            while True:
                match socket.recv_multipart():
                    case [client, _, first]:
                        start = int.from_bytes(first, "big")
                        for number, batch in self._recent.copy():
                            if int.from_bytes(number, "big") >= start:
                                socket.send_multipart([client, b"", self._topic, number, batch])
                        socket.send_multipart([client, b"", b"", _END_OF_REPLAY, b""])


def _of_replica(endpoint: str, replica: int) -> str:
    if match := re.fullmatch(r"(tcp://.*:)([0-9]{1,5})", endpoint):
        return f"{match[1]}{int(match[2]) and int(match[2]) + replica}"
    return f"{endpoint}_dp{replica}" if replica else endpoint
