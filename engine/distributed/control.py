"""The control plane: host-side messages over a socket between rank 0 and each other rank."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

from nibble.engine.ipc import codec
from nibble.engine.ipc.channel import Channel
from nibble.engine.ipc.endpoints import Listener, connect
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
        address: str = "127.0.0.1",
    ) -> None:
        self.rank = rank
        self.size = size
        self.address = address  # this host's, as the other hosts reach it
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

    def has_message(self) -> bool:
        """Whether `receive` would return or raise at once."""
        return self._peers[0].poll()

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

    def first_reason(self, reason: str | None) -> str | None:
        """Return the lowest rank's reason, if any has one."""
        return next(filter(None, self.all_gather(reason)), None)

    def barrier(self) -> None:
        self.all_gather(None)

    def link(self, others: Sequence[int]) -> list[Channel]:
        """Open a channel of its own to each of these ranks. All ranks call this together.

        A rank must be listed by each rank that it lists.
        """
        with closing(Listener(self.address)) as listener:
            endpoints = self.all_gather(listener.endpoint)
            with self.watched_at_startup("connecting the ranks"):
                links = {i: connect(endpoints[i], self.rank) for i in others if i < self.rank}
                links |= listener.accept(len(others) - len(links))
        return [links[rank] for rank in others]

    def split(self, groups: Sequence[Sequence[int]]) -> "Control":
        """Return the control plane of this rank's group, in which its first rank is rank 0."""
        (members,) = (group for group in groups if self.rank in group)
        rank = members.index(self.rank)
        peers = self.link(members[:1] if rank else members[1:])
        return _GroupControl(self, rank, len(members), peers)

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


class _GroupControl(Control):
    """The control plane of some of the ranks. Heartbeats still come from that of all ranks."""

    def __init__(self, world: Control, rank: int, size: int, peers: Sequence[Channel]) -> None:
        super().__init__(rank, size, peers, address=world.address)
        self._world = world

    @contextmanager
    def watched(self) -> Iterator[None]:
        with self._world.watched():
            yield
