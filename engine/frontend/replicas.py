"""Presents several data-parallel replicas to the client as one engine."""

import threading
from collections import deque
from dataclasses import replace
from typing import Any, Protocol

from nibble.engine.config import EngineConfig
from nibble.engine.errors import EngineError
from nibble.engine.frontend.routing import Router
from nibble.engine.ipc.channel import Channel
from nibble.engine.ipc.endpoints import connect
from nibble.engine.ipc.protocol import (
    Abort,
    EngineOutputs,
    PackedSubmit,
    Ready,
    ResetPrefixCache,
)
from nibble.engine.launcher.process import EngineProcess


class EngineHandle(Protocol):
    """What a client needs of an engine. `EngineProcess` describes the methods."""

    def wait_ready(self) -> Ready: ...
    def send(self, message: Any) -> None: ...
    def receive(self) -> EngineOutputs: ...
    def close(self) -> None: ...


def launch_engine(config: EngineConfig) -> EngineHandle:
    """Start the engine's processes on the first host, and return at once."""
    process = EngineProcess(config)
    return Replicas(config, process) if config.data_parallel_size > 1 else process


class Replicas:
    """Routes each request to one replica, and delivers the outputs of all as they arrive."""

    def __init__(self, config: EngineConfig, process: EngineProcess) -> None:
        self._config, self._process = config, process
        self._channels = [process.channel]
        self._readable: deque[Channel] = deque()
        self._lock = threading.Lock()  # for the router, and so that no Abort overtakes its Submit

    def wait_ready(self) -> Ready:
        """Wait for the engine and connect to its replicas. Call this once, before the rest."""
        ready = self._process.wait_ready()
        for index, endpoint in enumerate(ready.other_replicas, 1):
            try:
                self._channels.append(connect(endpoint))
            except OSError as error:
                raise EngineError(
                    f"cannot reach replica {index} at {endpoint.address} port {endpoint.port}: "
                    f"{error}. The hosts must accept connections from each other on all ports"
                ) from None
        caching = self._config.enable_prefix_caching
        self._router = Router(len(self._channels), ready.max_num_seqs, ready.page_size, caching)
        return replace(ready, other_replicas=[])

    def send(self, message: Any) -> None:
        with self._lock:
            for channel, part in zip(self._channels, self._split(message), strict=True):
                if part:
                    channel.send(part)

    def receive(self) -> EngineOutputs:
        if not self._readable:  # They take turns, so that a busy one cannot starve the others.
            self._readable += Channel.poll_any(self._channels, None)
        channel = self._readable.popleft()
        try:
            outputs = replace(channel.receive(), replica=self._channels.index(channel))
        except EOFError:
            self._process.wait()  # This raises the cause, if the engine has failed.
            raise
        with self._lock:
            self._router.observe(outputs)
        return outputs

    def close(self) -> None:
        self._process.close()
        for channel in self._channels:
            channel.close()

    def _split(self, message: Any) -> list[Any]:
        """Return each replica's part of a message, or None where it has none."""
        match message:
            case PackedSubmit():
                routed = self._router.route(message.unpack().requests)
                return [PackedSubmit.pack(requests) if requests else None for requests in routed]
            case Abort(ids):
                return [Abort(own) if own else None for own in self._router.abort(ids)]
            case ResetPrefixCache():
                self._router.forget_prefixes()
        return [message] * len(self._channels)
