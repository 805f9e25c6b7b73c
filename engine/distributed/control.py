"""How the ranks agree on the host: a socket from the first rank to each of the others."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from nibble.engine.ipc import codec
from nibble.engine.ipc.channel import Channel
from nibble.engine.ipc.rank_messages import Suspect


class Control:
    """The default is one rank. `peers` leads to ranks 1, 2... on rank 0, and else to rank 0."""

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
        self._marks = 0

    def broadcast(self, message: Any) -> None:
        """On rank 0: send to all the others, without waiting for them."""
        if self._peers:
            data = codec.encode(message)
            for peer in self._peers:
                peer.send_encoded(data)

    def receive(self) -> Any:
        """On the others: sleep until the next broadcast. Raises EOFError once rank 0 has gone."""
        return self._peers[0].receive()

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's value, in order. It waits for the slowest rank, however long that takes."""
        if self.rank:
            self._peers[0].send(value)
            return self.receive()
        values = [value, *(peer.receive() for peer in self._peers)]
        self.broadcast(values)
        return values

    def minimum(self, n: int) -> int:
        return min(self.exchange(n))

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Marks work that counts as a hang if it outlasts `distributed_timeout_seconds`."""
        self._marks += 1
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            self._marks += 1

    def suspect(self, kernel: str | None, advice: str = "") -> None:
        """Blame this kernel, or none, if the rank dies: on ROCm a bad address aborts a process."""
        if self._supervisor:
            self._supervisor.send(Suspect(kernel, advice))

    @property
    def task(self) -> int | None:
        """A number that stays the same for as long as one piece of marked work lasts."""
        return self._marks if self._depth else None
