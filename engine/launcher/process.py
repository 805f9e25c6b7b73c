"""The client's handle on the engine's processes: start them, exchange messages, close them."""

import weakref
from typing import Any

from nibble.engine import log
from nibble.engine.config import EngineConfig
from nibble.engine.errors import EngineError
from nibble.engine.ipc.channel import Channel
from nibble.engine.ipc.protocol import EngineOutputs, Ready
from nibble.engine.launcher.supervisor import Supervisor


class EngineProcess:
    """Starts this host's ranks, each as `python -m module`, and returns at once.

    They end on `close`, when this object is collected, and when this process ends in any way.
    """

    def __init__(self, config: EngineConfig, module: str = "nibble.engine.worker") -> None:
        log.configure()
        self._supervisor = Supervisor(config, module)
        weakref.finalize(self, self._supervisor.stop)

    @property
    def pids(self) -> list[int]:
        """The process ids of this host's ranks that have been started, in rank order."""
        return [child.process.pid for child in self._supervisor.children]

    @property
    def channel(self) -> Channel:
        """The channel to rank 0, for a caller that waits on others too."""
        return self._supervisor.channel

    def wait_ready(self) -> Ready:
        self._supervisor.ready_or_ended.wait()
        if self._supervisor.ready is None:
            raise EngineError(self._supervisor.failure or "the engine was closed while it started")
        return self._supervisor.ready

    def send(self, message: Any) -> None:
        """Send to rank 0, from any thread, without blocking. `receive` reports an ended engine."""
        self._supervisor.channel.send(message)

    def receive(self) -> EngineOutputs:
        """Wait for outputs. Raises EngineError if the engine failed, and EOFError after `close`."""
        try:
            return self._supervisor.channel.receive()
        except EOFError:
            pass
        self.wait()
        raise EOFError("the engine is closed")

    def wait(self) -> None:
        """Wait until the engine has ended and no rank is left. Raises EngineError if it failed."""
        self._supervisor.ended.wait()
        if self._supervisor.failure:
            raise EngineError(self._supervisor.failure)

    def close(self) -> None:
        self._supervisor.stop()
