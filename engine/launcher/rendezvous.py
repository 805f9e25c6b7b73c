"""The rendezvous: connects every host and its ranks to host 0, before any rank starts."""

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
# A host sends its ranks among its options. A field of `Hello` would keep an older release from
# reading the message, and so from reporting that the versions differ.
_RANKS = "ranks"
# Hosts may differ in these: they describe the host, or only host 0's client reads them.
_PER_HOST_OPTIONS = {
    "node_rank",
    "data_parallel_size_local",
    "data_parallel_start_rank",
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
    "trust_control_tokens",
    "generation_config",
    "override_generation_config",
    "speculative_config",  # The ranks compare it, and go without speculation if it differs.
    "kv_offloading_size",  # Host 0's holds for all, as its ratio does.
    "kv_offloading_ratio",
    "kv_events_config",
    "cpu_offload_gb",
    "disable_custom_all_reduce",  # It holds for all hosts if any has it.
}


@dataclass
class Connections:
    hosts: dict[int, Channel] = field(default_factory=dict)  # by node rank
    host_ranks: dict[int, range] = field(default_factory=dict)  # of those hosts, and of this one
    remote_ranks: dict[int, Channel] = field(default_factory=dict)  # by rank: its link with rank 0
    address: str = "127.0.0.1"
    master_address: str = "127.0.0.1"


def join_hosts(config: EngineConfig, connections: Connections, cancelled: threading.Event) -> None:
    """Join the other hosts and fill `connections`, which the caller closes, even on error."""
    connections.host_ranks[config.node_rank] = config.local_ranks
    if config.spans_hosts:
        (_join_master if config.node_rank else _accept_hosts)(config, connections, cancelled)


def _accept_hosts(
    config: EngineConfig, connections: Connections, cancelled: threading.Event
) -> None:
    deadline = time.monotonic() + config.distributed_timeout_seconds
    pending: list[Channel] = []
    with _listen(config) as listener:
        awaited = _missing_hosts(config, connections)
        logger.info("Waiting at %s for the host(s) with %s", _endpoint(config), awaited)
        try:
            while (missing := _missing_hosts(config, connections)) and not cancelled.is_set():
                if time.monotonic() > deadline:
                    raise EngineError(
                        f"no host with {missing} joined {_endpoint(config)} {_within(config)}"
                    )
                with contextlib.suppress(TimeoutError, ConnectionError):
                    pending.append(_channel(listener.accept()[0]))
                _drop_departed(connections)
                for channel in [channel for channel in pending if channel.poll()]:
                    pending.remove(channel)
                    _register(channel, config, connections)
        finally:
            for channel in pending:
                channel.close()
    if not missing:
        second = connections.hosts[min(connections.hosts)]
        connections.address = connections.master_address = second.socket.getsockname()[0]
        for host in connections.hosts.values():
            host.send(Start(len(config.local_ranks)))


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


def _missing_hosts(config: EngineConfig, connections: Connections) -> str:
    """Name the hosts whose ranks have not all joined, by their flag, or return no text."""
    missing = set(range(config.world_size)).difference(config.local_ranks, connections.remote_ranks)
    if config.data_parallel_size_local is None:
        nodes = [node for node in range(config.nnodes) if missing & set(config.ranks_of(node))]
    else:  # A host may bring any number of replicas, so only the start of each gap is known.
        each = config.world_size // config.data_parallel_size
        nodes = [rank // each for rank in sorted(missing) if rank - 1 not in missing]
    return f"{_host_flag(config)} {', '.join(map(str, nodes))}" if nodes else ""


def _host_flag(config: EngineConfig) -> str:
    by_replica = config.data_parallel_size_local is not None
    return "--data-parallel-start-rank" if by_replica else "--node-rank"


def _drop_departed(connections: Connections) -> None:
    """Drop hosts that have left, so that they can rejoin.

    A host sends nothing between `Hello` and `Start`, so a readable socket is a closed one.
    """
    for node in [node for node, host in connections.hosts.items() if host.poll()]:
        connections.hosts.pop(node).close()
        for rank in connections.remote_ranks.keys() & connections.host_ranks.pop(node):
            connections.remote_ranks.pop(rank).close()


def _register(channel: Channel, config: EngineConfig, connections: Connections) -> None:
    try:
        hello = channel.receive()
        node, rank, options = int(hello.node_rank), hello.rank, dict(json.loads(hello.options_json))
        ranks = range(*options.pop(_RANKS, [0]))
    except Exception:  # a port probe, or a client that has mistaken the port
        channel.close()
        return
    problem = _differences(_shared_options(config), options, node)
    if rank is None and node in connections.hosts:
        problem = problem or f"two hosts have {_host_flag(config)} {node}; give each its own"
    for other, taken in connections.host_ranks.items():
        if other != node and max(taken.start, ranks.start) < min(taken.stop, ranks.stop):
            problem = problem or (
                f"the hosts with {_host_flag(config)} {other} and {node} have replicas in common; "
                "let each start after the --data-parallel-size-local of the one before"
            )
    if problem:
        channel.send(Stop(problem))
        channel.close()
        raise ConfigError(problem)
    if rank is None:
        connections.hosts[node], connections.host_ranks[node] = channel, ranks
        logger.info("Host %d has joined", node)
    elif node in connections.hosts:
        connections.remote_ranks[rank] = channel
    else:
        channel.close()  # its host has left already


def _join_master(
    config: EngineConfig, connections: Connections, cancelled: threading.Event
) -> None:
    deadline = time.monotonic() + config.distributed_timeout_seconds
    logger.info("Joining the first host at %s", _endpoint(config))
    ranks = config.local_ranks
    options = json.dumps(_shared_options(config) | {_RANKS: [ranks.start, ranks.stop]})
    while 0 not in connections.hosts:
        try:
            connections.hosts[0] = _connect(config, Hello(config.node_rank, None, options))
        except (OSError, UnicodeError) as error:
            if time.monotonic() > deadline:
                raise EngineError(
                    f"the host with {_host_flag(config)} 0 did not answer at {_endpoint(config)} "
                    f"{_within(config)}: {error}"
                ) from None
            if cancelled.wait(_POLL_SECONDS):
                return
    master = connections.hosts[0]
    with contextlib.suppress(OSError):  # host 0 has rejected us, and its answer says why
        connections.address = master.socket.getsockname()[0]
        connections.master_address = master.socket.getpeername()[0]
        for rank in ranks:
            connections.remote_ranks[rank] = _connect(
                config, Hello(config.node_rank, rank, options)
            )
    _await_start(config, connections, cancelled)


def _await_start(
    config: EngineConfig, connections: Connections, cancelled: threading.Event
) -> None:
    master, deadline = connections.hosts[0], time.monotonic() + config.distributed_timeout_seconds
    while not master.poll(_POLL_SECONDS):
        if cancelled.is_set():
            return
        if time.monotonic() > deadline:
            raise EngineError(f"not every host joined {_endpoint(config)} {_within(config)}")
    try:
        answer = master.receive()
    except Exception:
        raise EngineError(
            f"{_endpoint(config)} hung up: the first host has stopped, or that is not its "
            "--master-port"
        ) from None
    if not isinstance(answer, Start):
        raise EngineError(answer.failure or "the first host stopped before every host had joined")
    connections.host_ranks[0] = range(answer.num_first_ranks)


def _connect(config: EngineConfig, hello: Hello) -> Channel:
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
    shared = {flag(name): value for name, value in options.items() if name not in _PER_HOST_OPTIONS}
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
