"""Runs `nibble serve` with several API servers: processes that share the port and the engine.

The main process launches the engine, and keeps what the API servers have in common: the hub, the
stored responses and the metrics. Each API server (`api_server.py`) listens on a socket of its own,
among which Linux spreads the connections.
"""

import contextlib
import dataclasses
import json
import logging
import math
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import NamedTuple

from nibble.engine.errors import EngineError, NibbleError
from nibble.engine.frontend.hub import Hub
from nibble.engine.frontend.replicas import EngineHandle
from nibble.engine.ipc.channel import Channel
from nibble.engine.ipc.rpc import Proxy, serve_calls
from nibble.engine.launcher.signals import SignalWatcher
from nibble.engine.launcher.spawn import import_path
from nibble.server.cli.flags import ServeArgs
from nibble.server.http.address import address_errors, bind, url_of
from nibble.server.serving.response_store import Entries
from nibble.server.serving.shared import MergedMetrics
from nibble.server.serving.stats_log import StatsLogger

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
_EXIT_SECONDS = 5.0  # for an API server to tell its clients that the engine has stopped


class Links(NamedTuple):
    """The channels between the main process and one API server."""

    control: Channel  # After each stage of its start-up it sends None, or else an error.
    hub: Channel
    responses: Channel  # its calls of `Entries`
    exposition: Channel  # its calls of `MergedMetrics`
    snapshots: Channel  # the main process's calls of its `Metrics`


@dataclasses.dataclass(frozen=True)
class _ApiServer:
    index: int
    process: subprocess.Popen[bytes]
    socket: socket.socket
    links: Links

    def describe_exit(self) -> str:
        code = self.process.wait()
        how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        return f"API server {self.index} (pid {self.process.pid}) {how}"


def serve(
    args: ServeArgs, count: int, engine: EngineHandle, sock: socket.socket, signals: SignalWatcher
) -> None:
    """Serve on `sock`'s port until a signal has drained the API servers, or raise for a failure."""
    with contextlib.ExitStack() as stack:
        port = sock.getsockname()[1]
        servers = [stack.enter_context(_started(args, index, port)) for index in range(count)]
        stack.callback(_disconnect, servers)
        _wait_for_answers(servers)  # They have loaded the tokenizer.
        hub = Hub(args.engine, engine, engine.wait_ready(), [each.links.hub for each in servers])
        metrics = _serve_shared_state(args, hub, servers)
        _wait_for_answers(servers)  # They have built the application.
        with address_errors(args.server), sock:
            sock.listen()  # Unlike theirs, this socket notices another server that listens there.
        stopping = threading.Event()

        def stop(number: int, frame: FrameType | None) -> None:
            stopping.set()
            for server in servers:
                server.socket.close()
                server.process.send_signal(number)

        for server in servers:
            server.links.control.send(None)
        _wait_for_answers(servers)  # They listen.
        signals.hand_over(stop)
        url = url_of(args.server, servers[0].socket)
        logger.info("Serving %s at %s, with %d API servers", args.engine.model, url, count)
        _supervise(args, hub, metrics, servers, stopping)


@contextlib.contextmanager
def _started(args: ServeArgs, index: int, port: int) -> Iterator[_ApiServer]:
    pairs = [socket.socketpair() for _ in Links._fields]
    with bind(dataclasses.replace(args.server, port=port), shared=True) as sock:
        descriptors = [sock.fileno(), *(theirs.fileno() for _, theirs in pairs)]
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "nibble.server.cli.api_server", *map(str, descriptors)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(import_path())},
            pass_fds=descriptors,
            stdin=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C reaches only the main process, which passes it on.
        )
        for _, theirs in pairs:
            theirs.close()
        links = Links(*(Channel(ours) for ours, _ in pairs))
        options = [dataclasses.asdict(args.engine), dataclasses.asdict(args.server)]
        links.control.send([index, logging.getLogger("nibble").level, json.dumps(options)])
        try:
            yield _ApiServer(index, process, sock, links)
        finally:
            links.hub.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)
            process.kill()
            process.wait()


def _disconnect(servers: Sequence[_ApiServer]) -> None:
    """Have all API servers begin to exit, before any of them is waited for."""
    for server in servers:
        server.socket.close()
        for channel in server.links:
            channel.close()


def _wait_for_answers(servers: Sequence[_ApiServer]) -> None:
    for server in servers:
        try:
            error = server.links.control.receive()
        except EOFError:
            error = server.describe_exit()
        if error:
            raise NibbleError(error)


def _serve_shared_state(args: ServeArgs, hub: Hub, servers: Sequence[_ApiServer]) -> MergedMetrics:
    name = (args.server.served_model_name or [args.engine.model])[0]
    metrics = MergedMetrics(hub, name, [Proxy(each.links.snapshots).snapshot for each in servers])
    entries = Entries(args.server.max_stored_response_bytes)
    for server in servers:
        serve_calls(server.links.responses, entries)
        serve_calls(server.links.exposition, metrics)
    return metrics


def _supervise(
    args: ServeArgs,
    hub: Hub,
    metrics: MergedMetrics,
    servers: Sequence[_ApiServer],
    stopping: threading.Event,
) -> None:
    stats, logged_at, deadline = StatsLogger(hub, metrics), time.monotonic(), math.inf
    while time.monotonic() < deadline:
        if stopping.is_set():
            deadline = min(
                deadline, time.monotonic() + args.server.shutdown_timeout + _EXIT_SECONDS
            )
        ended = [server for server in servers if server.process.poll() is not None]
        if hub.failure:
            raise hub.failure
        if ended and not stopping.is_set():
            hub.fail(EngineError(ended[0].describe_exit()))
        elif len(ended) == len(servers):
            return
        elif silent := metrics.silent_for(timeout := args.engine.distributed_timeout_seconds):
            how = f"has not answered for {timeout:g} s (--distributed-timeout-seconds)"
            hub.fail(EngineError(f"API server {silent[0]} {how}"))
        if time.monotonic() - logged_at >= args.server.log_stats_interval:
            with metrics.refreshed():
                if not args.server.disable_log_stats:
                    stats.log()
            logged_at = time.monotonic()
        time.sleep(_TICK_SECONDS)
