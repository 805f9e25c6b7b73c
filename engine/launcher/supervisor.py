"""The supervisor: a thread in each host's parent process that starts, watches and ends its ranks.

Host 0's supervisor decides. The others forward their ranks' heartbeats and faults to it, and get
its decision as `Ready`, `Restart` or `Stop`. "The timeout" is --distributed-timeout-seconds.

    joining -> starting -> serving      Any state moves to failing on a fault, and to ended on
       ^                                `stop()`. Failing moves to ended, or back to joining.
       +------ failing -> ended

joining   The hosts meet (`rendezvous.py`). One that is missing after the timeout is a failure.
starting  The ranks load, compile and warm up, until rank 0 sends `Ready`. Python's GIL can delay
          heartbeats for minutes here, so a rank counts as alive unless its process is stopped.
          Only connecting and the dummy steps with collectives are watched (`startup/warmup.py`).
serving   Each rank sends a heartbeat every 0.5 s.
failing   A fault is recorded: a rank sent `Fault` or died, a host left, or the watchdog saw a rank
          silent, or in one watched section, for the timeout. It takes effect after a grace period:
          - none, if the cause is certain: a death, a hang or an error that Nibble raised itself;
          - 1.5 s for an unexpected exception with several ranks. It may be a collective that broke
            because a peer died, and a certain cause that arrives meanwhile replaces it;
          - 3 s on the other hosts, so that they can report host 0's choice of cause instead.
ended     The ranks' channels are closed. A rank that has not exited after 1 s is killed, and is
          given 4 s more to disappear (`spawn.py`). `failure` is final.

A rank that has sent `Fault` stays alive until then. If it exited, its peers' collectives would
break, and their errors could hide the cause.

A kernel that fails its self-check may have corrupted the device's context. So that fault leads back
to joining: all ranks are ended and started again without the kernel, and thus agree on the choice.
"""

import logging
import math
import os
import select
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

from nibble.engine.config import EngineConfig
from nibble.engine.errors import NibbleError
from nibble.engine.ipc.channel import Channel
from nibble.engine.ipc.protocol import Ready
from nibble.engine.ipc.rank_messages import Fault, Heartbeat, Restart, Stop, Suspect
from nibble.engine.launcher.rendezvous import Connections, join_hosts
from nibble.engine.launcher.spawn import RankProcess, end_ranks, start_ranks
from nibble.engine.launcher.watchdog import HEARTBEAT_SECONDS, Watchdog

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
_EXCEPTION_GRACE_SECONDS = 1.5  # how long an exception waits for a death that may have caused it
_REMOTE_GRACE_SECONDS = 3.0  # how long another host waits for host 0 to name the cause


class Supervisor:
    def __init__(self, config: EngineConfig, module: str) -> None:
        self.ready: Ready | None = None
        self.failure: str | None = None
        self.ready_or_ended = threading.Event()  # set once the engine is serving or has ended
        self.ended = threading.Event()  # no rank is left, and `failure` is final
        ours, self._client_end = socket.socketpair()
        self.channel = Channel(ours)  # to rank 0
        self._config = config
        self._module = module
        self._pid = os.getpid()
        self._stopping = threading.Event()
        self._failed_kernels: dict[str, str] = {}
        self._reset()
        self._thread = threading.Thread(target=self._run, name="nibble-supervisor", daemon=True)
        self._thread.start()

    def _reset(self) -> None:
        """Reset the state that belongs to one start of the ranks."""
        config = self._config
        self.children: list[RankProcess] = []
        self._connections = Connections()
        self._restarting = False
        self._suspects: dict[int, Suspect] = {}  # by rank
        self._fault: Fault | None = None
        self._deadline = math.inf
        self._heartbeats: dict[int, Heartbeat] = {}  # the latest from each of our own ranks
        self._closed: set[Channel] = set()
        # Host 0 watches every rank. The other hosts watch host 0, which beats as rank 0.
        watched = range(1 if config.node_rank else config.world_size)
        self._watchdog = Watchdog(watched, config.distributed_timeout_seconds)

    def stop(self) -> None:
        if os.getpid() != self._pid:
            return  # a forked copy does not own the ranks
        self._stopping.set()
        if threading.current_thread() is not self._thread:  # a finalizer may run on any thread
            self.ended.wait()

    def _run(self) -> None:
        try:
            self._run_ranks()
            while self._restarting and not self._stopping.is_set():
                self._end_ranks(Restart(self._failed_kernels))
                self._reset()
                self._run_ranks()
        except NibbleError as error:
            self.failure = str(error)
        except Exception as error:
            logger.exception("The ranks' supervisor failed")
            self.failure = f"cannot run the engine's processes: {type(error).__name__}: {error}"
        finally:
            try:
                self._clean_up()
            finally:
                self.ended.set()
                self.ready_or_ended.set()

    def _run_ranks(self) -> None:
        join_hosts(self._config, self._connections, self._stopping)
        if not self._stopping.is_set():
            # What the client has sent so far waits in its socket, through any restart.
            client, failed = self._client_end.dup(), self._failed_kernels
            for child in start_ranks(self._config, self._module, self._connections, client, failed):
                self.children.append(child)
            self._supervise()

    def _supervise(self) -> None:
        last_check = time.monotonic()
        while not (self._stopping.is_set() or self._restarting):
            self._wait_for_messages()
            for child in self.children:
                self._poll_rank(child)
            for node, host in self._connections.hosts.items():
                self._poll_host(node, host)
            now = time.monotonic()
            if now - last_check >= HEARTBEAT_SECONDS:
                self._check_heartbeats(now - last_check)
                last_check = now
            if self._fault and now >= self._deadline and not self._restarting:
                self._act_on(self._fault)
                return

    def _act_on(self, fault: Fault) -> None:
        """Restart or fail, now that the grace period is over."""
        are_new = fault.failed_kernels.keys() - self._failed_kernels.keys()
        if are_new and self._config.node_rank == 0:
            self._restart(self._failed_kernels | fault.failed_kernels)
            return
        if fault.traceback:
            logger.error("%s", fault.traceback.rstrip())
        self.failure = fault.reason

    def _restart(self, failed_kernels: dict[str, str]) -> None:
        for kernel, reason in failed_kernels.items():
            if kernel not in self._failed_kernels:
                logger.warning(
                    "Restarting without %s, as its self-check failed: %s", kernel, reason
                )
        self._failed_kernels, self._restarting = failed_kernels, True

    def _wait_for_messages(self) -> None:
        readable = select.poll()
        local = [child.channel for child in self.children]
        for channel in [*local, *self._connections.hosts.values()]:
            if channel not in self._closed:
                readable.register(channel.socket, select.POLLIN)
        readable.poll(1000 * _TICK_SECONDS)

    def _drain(self, channel: Channel) -> Iterator[Any]:
        """Yield the messages that have arrived, and then None, once, if the channel has closed."""
        while channel not in self._closed and channel.poll():
            try:
                yield channel.receive()
            except EOFError:
                self._closed.add(channel)
                yield None

    def _poll_rank(self, child: RankProcess) -> None:
        if child.process.poll() is not None and not child.channel.poll():
            child.channel.close()  # something that it forked holds the other end open
        for message in self._drain(child.channel):
            if isinstance(message, Heartbeat):
                self._heartbeats[child.rank] = message
            if isinstance(message, Suspect):
                self._suspects[child.rank] = message
            else:
                self._handle(message or self._fault_of_death(child))

    def _fault_of_death(self, child: RankProcess) -> Fault:
        death, suspect = child.describe_death(), self._suspects.get(child.rank)
        if suspect and suspect.kernel and not child.was_killed():
            reason = f"{death} {suspect.advice}"
            return Fault(reason, failed_kernels={suspect.kernel: reason})
        return Fault(death)

    def _poll_host(self, node: int, host: Channel) -> None:
        for message in self._drain(host):
            match message:
                case Restart(failed_kernels) if node == 0:
                    self._restart(failed_kernels)
                    return
                case Stop(failure=None) if node == 0:
                    self._fault = None
                    self._stopping.set()
                    return
                case Stop(failure):
                    self._fail(failure or f"{self._describe_host(node)} was shut down")
                    return
                case None:
                    self._fail(f"{self._describe_host(node)} died, or the connection to it broke")
                case Heartbeat() if node == 0:
                    self._watchdog.record(message)
                case _:
                    self._handle(message)

    def _handle(self, message: Heartbeat | Fault | Ready) -> None:
        """Act on a rank's message, and pass it on to the hosts that need it."""
        master = self._connections.hosts.get(0)
        match message:
            case Ready():
                self.ready = message
                self._client_end.close()  # from now on, rank 0's death ends the client's channel
                self.ready_or_ended.set()
                if master:
                    logger.info("Ready as %s", self._describe_host(self._config.node_rank))
                else:
                    self._send_to_hosts(message)
            case Heartbeat() if master:
                master.send(message)
            case Heartbeat():
                self._watchdog.record(message)
            case Fault():
                if master:
                    master.send(message)
                self._record_fault(message)

    def _record_fault(self, fault: Fault) -> None:
        """Keep the first fault, unless it is an unexpected exception and this one is certain."""
        if self._fault and (fault.traceback or not self._fault.traceback):
            return
        may_be_symptom = fault.traceback and self._config.world_size > 1
        grace = _EXCEPTION_GRACE_SECONDS if may_be_symptom else 0.0
        self._fault = fault
        self._deadline = time.monotonic() + (
            _REMOTE_GRACE_SECONDS if self._config.node_rank else grace
        )

    def _fail(self, reason: str) -> None:
        """Record a certain cause that does not come from a rank, with no grace period."""
        if self._config.node_rank:
            self._fault, self._deadline = Fault(reason), 0.0
        else:
            self._record_fault(Fault(reason))

    def _check_heartbeats(self, seconds: float) -> None:
        if self._config.node_rank == 0:
            self._send_to_hosts(Heartbeat(0))
        if self.ready is None:
            # Importing and loading can hold the GIL for minutes, so we beat on a rank's behalf.
            for child in self.children:
                if not child.is_stopped():
                    self._handle(self._heartbeats.get(child.rank, Heartbeat(child.rank)))
        if hang := self._watchdog.advance(seconds):
            self._fail(hang)

    def _send_to_hosts(self, message: Any) -> None:
        for host in self._connections.hosts.values():
            host.send(message)

    def _describe_host(self, node: int) -> str:
        ranks = self._connections.host_ranks[node]
        span = f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {ranks[0]} to {ranks[-1]}"
        return f"host {node} ({span})"

    def _clean_up(self) -> None:
        self._end_ranks(Stop(self.failure))
        self._client_end.close()
        self.channel.close()

    def _end_ranks(self, message: Stop | Restart) -> None:
        self._send_to_hosts(message)
        end_ranks(self.children)
        for channel in [
            *self._connections.hosts.values(),
            *self._connections.remote_ranks.values(),
        ]:
            channel.close()
