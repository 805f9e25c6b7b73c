"""The control plane: host-side messages over a socket between rank 0 and each other rank."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from nibble.engine.ipc import codec
from nibble.engine.ipc.channel import Channel
from nibble.engine.ipc.rank_messages import Heartbeat, Suspect


class Control:
    """One rank's end of the control plane. The default is a single rank.

    On rank 0, `peers` are the channels to ranks 1, 2 and so on. On the others, it holds only the
    channel to rank 0. No call here has a timeout, so a slow peer is simply waited for.
    """

    def __init__(
        self,
        rank: int = 0,
        size: int = 1,
        peers: Sequence[Channel] = (),
        supervisor: Channel | None = None,
    ) -> None:
        self.rank = rank
        self.size = size
        self._peers = peers
        self._supervisor = supervisor
        self._depth = 0
        self._transitions = 0
        self._startup_step = ""
        self._heartbeat_lock = threading.Lock()  # so that an older state is never sent last

    def broadcast(self, message: Any) -> None:
        """Send a message from rank 0 to all other ranks, without waiting for them."""
        if self._peers:
            data = codec.encode(message)
            for peer in self._peers:
                peer.send_encoded(data)

    def receive(self) -> Any:
        """Wait for rank 0's next broadcast. Raises EOFError once rank 0 has exited."""
        return self._peers[0].receive()

    def all_gather(self, value: Any) -> list[Any]:
        """Return every rank's value, in rank order."""
        if self.rank:
            self._peers[0].send(value)
            return self.receive()
        values = [value, *(peer.receive() for peer in self._peers)]
        self.broadcast(values)
        return values

    def all_min(self, n: int) -> int:
        return min(self.all_gather(n))

    def barrier(self) -> None:
        self.all_gather(None)

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Mark a section that the watchdog reports as a hang if it outlasts the timeout."""
        self._transitions += 1
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            self._transitions += 1

    @contextmanager
    def watched_at_startup(self, step: str) -> Iterator[None]:
        """Mark a watched section of start-up. The message for a hang names the `step`.

        Start-up code can hold the GIL for minutes, and the supervisor then goes by the last
        heartbeat that it got. So one is sent on entering the section, and one on leaving it.
        """
        self._startup_step = step
        try:
            with self.watched():
                self.send_heartbeat("native code")
                yield
        finally:
            self._startup_step = ""
            self.send_heartbeat()

    def send_heartbeat(self, location: str = "") -> None:
        if self._supervisor:
            with self._heartbeat_lock:
                section = self._transitions if self._depth else None
                self._supervisor.send(Heartbeat(self.rank, section, location, self._startup_step))

    def suspect(self, kernel: str | None, advice: str = "") -> None:
        """Name the kernel to blame, or none, if this rank dies. On ROCm a bad address aborts."""
        if self._supervisor:
            self._supervisor.send(Suspect(kernel, advice))
