"""Lays the sockets between ranks and between hosts, before any rank starts."""

import contextlib
import dataclasses
import json
import logging
import os
import socket
import threading
import time
from dataclasses import dataclass, field

from nibble.configs.version import nibble_version
from nibble.engine.config import EngineConfig, flag
from nibble.engine.errors import ConfigError, EngineError
from nibble.engine.ipc.channel import Channel
from nibble.engine.ipc.rank_messages import Hello, Start, Stop

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_MAX_MESSAGE_BYTES = 1 << 20
# Hosts may differ in these: they describe the host, or only the first host's client reads them.
_OWN_OPTIONS = {
    "node_rank",
    "master_addr",
    "master_port",
    "download_dir",
    "gpu_memory_utilization",
    "distributed_timeout_seconds",
    "trust_remote_code",
    "tokenizer",
    "tokenizer_revision",
    "skip_tokenizer_init",
    "chat_template",
    "generation_config",
    "override_generation_config",
}


@dataclass
class Wiring:
    hosts: dict[int, Channel] = field(default_factory=dict)  # by node rank
    remote_ranks: dict[int, Channel] = field(default_factory=dict)  # between each and rank 0
    address: str = "127.0.0.1"
    first_address: str = "127.0.0.1"


def join_hosts(config: EngineConfig, wiring: Wiring, cancelled: threading.Event) -> None:
    """Fill `wiring`. The caller closes what it holds, also after an error."""
    if config.nnodes > 1:
        (_dial if config.node_rank else _gather)(config, wiring, cancelled)


def _gather(config: EngineConfig, wiring: Wiring, cancelled: threading.Event) -> None:
    deadline = time.monotonic() + config.distributed_timeout_seconds
    callers: list[Channel] = []
    with _listen(config) as listener:
        logger.info("Waiting for %d more host(s) at %s", config.nnodes - 1, _endpoint(config))
        try:
            while (missing := _missing_hosts(config, wiring)) and not cancelled.is_set():
                if time.monotonic() > deadline:
                    raise EngineError(
                        f"no host with --node-rank {', '.join(map(str, missing))} joined "
                        f"{_endpoint(config)} {_within(config)}"
                    )
                with contextlib.suppress(TimeoutError, ConnectionError):
                    callers.append(_channel(listener.accept()[0]))
                _forget_departed(config, wiring)
                for caller in [caller for caller in callers if caller.poll()]:
                    callers.remove(caller)
                    _admit(caller, config, wiring)
        finally:
            for caller in callers:
                caller.close()
    if not missing:
        wiring.address = wiring.first_address = wiring.hosts[1].socket.getsockname()[0]
        for host in wiring.hosts.values():
            host.send(Start())


def _listen(config: EngineConfig) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(
            config.master_addr, config.master_port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"cannot listen on {_endpoint(config)}: {error}. --master-addr must be an address of "
            "the host with --node-rank 0, and --master-port a free port there"
        ) from None
    listener.settimeout(_POLL_SECONDS)
    return listener


def _missing_hosts(config: EngineConfig, wiring: Wiring) -> list[int]:
    return [
        node
        for node in range(1, config.nnodes)
        if node not in wiring.hosts or set(config.ranks_of(node)) - set(wiring.remote_ranks)
    ]


def _forget_departed(config: EngineConfig, wiring: Wiring) -> None:
    """A host may be restarted while others are awaited. Until the start it sends nothing."""
    for node in [node for node, host in wiring.hosts.items() if host.poll()]:
        wiring.hosts.pop(node).close()
        for rank in wiring.remote_ranks.keys() & config.ranks_of(node):
            wiring.remote_ranks.pop(rank).close()


def _admit(caller: Channel, config: EngineConfig, wiring: Wiring) -> None:
    try:
        hello = caller.receive()
        node, rank, options = int(hello.node_rank), hello.rank, dict(json.loads(hello.options_json))
    except Exception:  # a port probe, or a client that has mistaken the port
        caller.close()
        return
    problem = _differences(_shared_options(config), options, node)
    if rank is None and node in wiring.hosts:
        problem = problem or f"two hosts have --node-rank {node}; give each its own"
    if problem:
        caller.send(Stop(problem))
        caller.close()
        raise ConfigError(problem)
    if rank is None:
        wiring.hosts[node] = caller
        logger.info("Host %d has joined", node)
    elif node in wiring.hosts:
        wiring.remote_ranks[rank] = caller
    else:
        caller.close()  # its host has left already


def _dial(config: EngineConfig, wiring: Wiring, cancelled: threading.Event) -> None:
    deadline = time.monotonic() + config.distributed_timeout_seconds
    logger.info("Joining the first host at %s", _endpoint(config))
    options = json.dumps(_shared_options(config))
    while 0 not in wiring.hosts:
        try:
            wiring.hosts[0] = _call(config, Hello(config.node_rank, None, options))
        except (OSError, UnicodeError) as error:
            if time.monotonic() > deadline:
                raise EngineError(
                    f"the host with --node-rank 0 did not answer at {_endpoint(config)} "
                    f"{_within(config)}: {error}"
                ) from None
            if cancelled.wait(_POLL_SECONDS):
                return
    first = wiring.hosts[0]
    with contextlib.suppress(OSError):  # it has turned us down, and its answer says why
        wiring.address = first.socket.getsockname()[0]
        wiring.first_address = first.socket.getpeername()[0]
        for rank in config.ranks_of(config.node_rank):
            wiring.remote_ranks[rank] = _call(config, Hello(config.node_rank, rank, options))
    _await_start(first, config, cancelled)


def _await_start(first: Channel, config: EngineConfig, cancelled: threading.Event) -> None:
    deadline = time.monotonic() + config.distributed_timeout_seconds
    while not first.poll(_POLL_SECONDS):
        if cancelled.is_set():
            return
        if time.monotonic() > deadline:
            raise EngineError(f"not every host joined {_endpoint(config)} {_within(config)}")
    try:
        answer = first.receive()
    except Exception:
        raise EngineError(
            f"{_endpoint(config)} hung up: the first host has stopped, or that is not its "
            "--master-port"
        ) from None
    if not isinstance(answer, Start):
        raise EngineError(answer.failure or "the first host stopped before every host had joined")


def _call(config: EngineConfig, hello: Hello) -> Channel:
    channel = _channel(socket.create_connection((config.master_addr, config.master_port), 3.0))
    channel.send(hello)
    return channel


def _channel(sock: socket.socket) -> Channel:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Channel(sock, _MAX_MESSAGE_BYTES)


def _shared_options(config: EngineConfig) -> dict[str, object]:
    options = dataclasses.asdict(config)
    if os.path.isdir(os.path.expanduser(config.model)):
        options["model"] = "a folder"  # paths may differ; the ranks compare the contents
    shared = {flag(name): value for name, value in options.items() if name not in _OWN_OPTIONS}
    shared["Nibble's version"] = nibble_version()
    return json.loads(json.dumps(shared))


def _differences(ours: dict[str, object], theirs: dict[str, object], node: int) -> str | None:
    differences = [
        f"{name} is {ours.get(name)!r} on host 0 and {theirs.get(name)!r} on host {node}"
        for name in ours | theirs
        if ours.get(name) != theirs.get(name)
    ]
    return f"the hosts must agree, but {'; '.join(differences)}" if differences else None


def _endpoint(config: EngineConfig) -> str:
    return f"{config.master_addr}:{config.master_port}"


def _within(config: EngineConfig) -> str:
    return f"within {config.distributed_timeout_seconds:g} s (--distributed-timeout-seconds)"
