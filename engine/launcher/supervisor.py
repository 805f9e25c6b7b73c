"""A thread in the parent process of each host, which owns that host's ranks from start to end.

A rank that fails reports it and then keeps still, so its neighbours notice nothing. Only a sudden
death breaks their connections, and therefore an unforeseen exception is held back for a moment, in
case news of a death follows. The first host hears of every fault and tells the others the cause.

A kernel that fails its self-check may have ruined a device's context, so then all ranks are ended
and started again without it. That also makes them agree on the failure.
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
from nibble.engine.ipc.rank_messages import Fault, Pulse, Restart, Stop, Suspect
from nibble.engine.launcher.rendezvous import Wiring, join_hosts
from nibble.engine.launcher.spawn import Child, end_ranks, start_ranks
from nibble.engine.launcher.watchdog import PULSE_SECONDS, Watch

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
_ECHO_SECONDS = 1.5  # how long an exception waits for the death that may have caused it
_VERDICT_SECONDS = 3.0  # how long another host waits for the first to name the cause


class Supervisor:
    def __init__(self, config: EngineConfig, module: str) -> None:
        self.ready: Ready | None = None
        self.failure: str | None = None
        self.settled = threading.Event()  # ready, or ended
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
        """What belongs to one start of the ranks."""
        config = self._config
        self.children: list[Child] = []
        self._wiring = Wiring()
        self._restarting = False
        self._suspects: dict[int, Suspect] = {}  # by rank
        self._fault: Fault | None = None
        self._deadline = math.inf
        self._pulses: dict[int, Pulse] = {}  # the latest from each of our own ranks
        self._gone: set[Channel] = set()
        # The first host watches every rank. The others watch the first host, as "rank 0".
        watched = range(1 if config.node_rank else config.world_size)
        self._watch = Watch(watched, config.distributed_timeout_seconds)

    def stop(self) -> None:
        if os.getpid() != self._pid:
            return  # a forked copy does not own the ranks
        self._stopping.set()
        if threading.current_thread() is not self._thread:  # the collector runs on any thread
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
                self.settled.set()

    def _run_ranks(self) -> None:
        join_hosts(self._config, self._wiring, self._stopping)
        if not self._stopping.is_set():
            # What the client has sent so far waits in its socket, through any restart.
            client, failed = self._client_end.dup(), self._failed_kernels
            for child in start_ranks(self._config, self._module, self._wiring, client, failed):
                self.children.append(child)
            self._supervise()

    def _supervise(self) -> None:
        last_pulse = time.monotonic()
        while not (self._stopping.is_set() or self._restarting):
            self._sleep()
            for child in self.children:
                self._hear_rank(child)
            for node, host in self._wiring.hosts.items():
                self._hear_host(node, host)
            now = time.monotonic()
            if now - last_pulse >= PULSE_SECONDS:
                self._check_pulses(now - last_pulse)
                last_pulse = now
            if self._fault and now >= self._deadline and not self._restarting:
                self._act_on(self._fault)
                return

    def _act_on(self, fault: Fault) -> None:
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

    def _sleep(self) -> None:
        readable = select.poll()
        for channel in [*(child.lifeline for child in self.children), *self._wiring.hosts.values()]:
            if channel not in self._gone:
                readable.register(channel.socket, select.POLLIN)
        readable.poll(1000 * _TICK_SECONDS)

    def _drain(self, channel: Channel) -> Iterator[Any]:
        """The messages that have arrived; then, once, None if the channel has closed."""
        while channel not in self._gone and channel.poll():
            try:
                yield channel.receive()
            except EOFError:
                self._gone.add(channel)
                yield None

    def _hear_rank(self, child: Child) -> None:
        if child.process.poll() is not None and not child.lifeline.poll():
            child.lifeline.close()  # something that it forked holds the other end open
        for message in self._drain(child.lifeline):
            if isinstance(message, Pulse):
                self._pulses[child.rank] = message
            if isinstance(message, Suspect):
                self._suspects[child.rank] = message
            else:
                self._handle(message or self._death(child))

    def _death(self, child: Child) -> Fault:
        death, suspect = child.describe_death(), self._suspects.get(child.rank)
        if suspect and suspect.kernel and not child.was_killed():
            reason = f"{death} {suspect.advice}"
            return Fault(reason, failed_kernels={suspect.kernel: reason})
        return Fault(death)

    def _hear_host(self, node: int, host: Channel) -> None:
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
                    self._conclude(failure or f"{self._name(node)} was shut down")
                    return
                case None:
                    self._conclude(f"{self._name(node)} died, or the connection to it broke")
                case Pulse() if node == 0:
                    self._watch.hear(message)
                case _:
                    self._handle(message)

    def _handle(self, message: Pulse | Fault | Ready) -> None:
        first_host = self._wiring.hosts.get(0)
        match message:
            case Ready():
                self.ready = message
                self._client_end.close()  # from now on, rank 0's death ends the client's channel
                self.settled.set()
                if first_host:
                    logger.info("Ready as %s", self._name(self._config.node_rank))
                else:
                    self._tell_hosts(message)
            case Pulse() if first_host:
                first_host.send(message)
            case Pulse():
                self._watch.hear(message)
            case Fault():
                if first_host:
                    first_host.send(message)
                self._note(message)

    def _note(self, fault: Fault) -> None:
        if self._fault and (fault.traceback or not self._fault.traceback):
            return
        may_be_echo = fault.traceback and self._config.world_size > 1
        patience = _ECHO_SECONDS if may_be_echo else 0.0
        self._fault = fault
        self._deadline = time.monotonic() + (
            _VERDICT_SECONDS if self._config.node_rank else patience
        )

    def _conclude(self, reason: str) -> None:
        if self._config.node_rank:
            self._fault, self._deadline = Fault(reason), 0.0
        else:
            self._note(Fault(reason))

    def _check_pulses(self, seconds: float) -> None:
        if self._config.node_rank == 0:
            self._tell_hosts(Pulse(0))
        if self.ready is None:
            # Importing and loading can hold Python's lock, and so the pulse, for minutes.
            for child in self.children:
                if not child.is_frozen():
                    self._handle(self._pulses.get(child.rank, Pulse(child.rank)))
        if hang := self._watch.advance(seconds):
            self._conclude(hang)

    def _tell_hosts(self, message: Any) -> None:
        for host in self._wiring.hosts.values():
            host.send(message)

    def _name(self, node: int) -> str:
        ranks = self._config.ranks_of(node)
        span = f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {ranks[0]} to {ranks[-1]}"
        return f"host {node} ({span})"

    def _clean_up(self) -> None:
        self._end_ranks(Stop(self.failure))
        self._client_end.close()
        self.channel.close()

    def _end_ranks(self, last_word: Stop | Restart) -> None:
        self._tell_hosts(last_word)
        end_ranks(self.children)
        for channel in [*self._wiring.hosts.values(), *self._wiring.remote_ranks.values()]:
            channel.close()
