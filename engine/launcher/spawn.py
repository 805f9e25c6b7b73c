"""Starts and ends the processes of this host's ranks."""

import contextlib
import dataclasses
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from nibble.engine.config import EngineConfig
from nibble.engine.ipc.channel import Channel
from nibble.engine.ipc.rank_messages import Launch
from nibble.engine.launcher.rendezvous import Connections

_EXIT_SECONDS = 1.0
_KILL_SECONDS = 4.0  # a GPU's driver takes a while to free a large model


@dataclass(frozen=True)
class RankProcess:
    rank: int
    process: subprocess.Popen[bytes]
    channel: Channel  # the supervisor channel; the rank exits when it closes

    def is_stopped(self) -> bool:
        with contextlib.suppress(psutil.Error):
            status = psutil.Process(self.process.pid).status()
            return status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        return False

    def was_killed(self) -> bool:
        """Whether the process was killed from outside, as by the OOM killer."""
        return self.process.returncode in (-signal.SIGKILL, -signal.SIGTERM)

    def describe_death(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_EXIT_SECONDS)
        who, code = f"rank {self.rank} (pid {self.process.pid})", self.process.returncode
        if code is None:
            return f"{who} died"
        if code >= 0:
            return f"{who} died with exit code {code}"
        names = {number.value: number.name for number in signal.Signals}
        hint = ", as happens when the host runs out of memory" if -code == signal.SIGKILL else ""
        return f"{who} died: it was killed by {names.get(-code, f'signal {-code}')}{hint}"


def start_ranks(
    config: EngineConfig,
    module: str,
    connections: Connections,
    client: socket.socket,
    failed_kernels: dict[str, str],
) -> Iterator[RankProcess]:
    """Start this host's ranks. Linux kills them when the calling thread ends, so it must last."""
    ranks = config.local_ranks
    # We keep no copy of a rank's sockets, so that its death closes them.
    peers = {rank: [channel.socket] for rank, channel in connections.remote_ranks.items()}
    if 0 in ranks:
        pairs = {rank: socket.socketpair() for rank in ranks[1:]}
        near = [pair[0] for pair in pairs.values()] + [peers[rank][0] for rank in sorted(peers)]
        peers = {0: near} | {rank: [pair[1]] for rank, pair in pairs.items()}
    try:
        for rank in ranks:
            launch = Launch(
                config_json=json.dumps(dataclasses.asdict(config)),
                rank=rank,
                parent_pid=os.getpid(),
                log_level=logging.getLogger("nibble").level,
                client_descriptor=None if rank else client.fileno(),
                peer_descriptors=[sock.fileno() for sock in peers[rank]],
                address=connections.address,
                master_address=connections.master_address,
                failed_kernels=failed_kernels,
            )
            yield _start(module, launch)
    finally:
        for sockets in [[client], *peers.values()]:
            for sock in sockets:
                sock.close()


def _start(module: str, launch: Launch) -> RankProcess:
    ours, theirs = socket.socketpair()
    descriptors = [theirs.fileno(), *launch.peer_descriptors]
    if launch.client_descriptor is not None:
        descriptors.append(launch.client_descriptor)
    with theirs:
        process = subprocess.Popen(
            # -P keeps the working directory off the import path. The rank is there for `ps`.
            [sys.executable, "-P", "-m", module, f"rank={launch.rank}", str(theirs.fileno())],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(import_path())},
            pass_fds=descriptors,
            stdin=subprocess.DEVNULL,
            stdout=2,  # libraries print banners, and standard output is the user's
            start_new_session=True,  # Ctrl-C reaches only the parent, which stops ranks in order
        )
    channel = Channel(ours)
    channel.send(launch)
    return RankProcess(launch.rank, process, channel)


def import_path() -> list[str]:
    """Return `sys.path` without the folders where the user's own files could shadow a library."""
    users = {os.path.realpath(os.curdir)}
    if script := getattr(sys.modules.get("__main__"), "__file__", None):
        users.add(os.path.dirname(os.path.realpath(script)))
    # Nibble itself may have been installed right there, with `pip install --target`.
    package = Path(__file__).parents[2]
    if package.name == "nibble":
        users.discard(os.path.realpath(package.parent))
    paths = [os.path.abspath(path) for path in sys.path if os.path.exists(path)]
    return [path for path in paths if os.path.realpath(path) not in users]


def end_ranks(children: Sequence[RankProcess]) -> None:
    for child in children:
        child.channel.close()
    _wait(children, _EXIT_SECONDS)
    for child in children:
        # Kill the whole process group, since a rank may have compilers running.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.process.pid, signal.SIGKILL)
    _wait(children, _KILL_SECONDS)


def _wait(children: Sequence[RankProcess], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for child in children:
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.process.wait(max(0.0, deadline - time.monotonic()))
