"""Several launches on loopback join as hosts would."""

import os
import pickle
import signal
import socket
import struct
import subprocess
import sys

import pytest

from nibble.engine.errors import EngineError
from tests.engine.launcher.launching import WORKERS, ask, eventually, free_port, listening, running


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def host(launch, port):
    def start(node_rank, size=4, nnodes=2, **options):
        return launch(size, nnodes=nnodes, node_rank=node_rank, master_port=port, **options)

    return start


def failure(engine):
    with pytest.raises(EngineError) as caught:
        engine.wait()
    assert not running(engine.pids)
    return str(caught.value)


def test_hosts_join_in_any_order_and_need_not_be_equal(host):
    third, first, second = (host(node, size=5, nnodes=3) for node in (2, 0, 1))
    assert ask(first, "echo", 3, "x") == [None, None, None, "x", None]
    assert first.wait_ready() == second.wait_ready() == third.wait_ready()
    assert [len(engine.pids) for engine in (first, second, third)] == [2, 2, 1]
    first.close()
    second.wait()
    third.wait()


@pytest.mark.parametrize(
    ("order", "words"),
    [
        (["signal", 0, "SIGKILL"], "SIGKILL"),
        (["signal", 3, "SIGKILL"], "SIGKILL"),
        (["exhaust", 2], "out of memory"),
        (["crash", 3], "a bug"),
        (["signal", 3, "SIGSTOP"], "hangs"),
    ],
)
def test_every_host_names_the_same_first_cause(host, order, words):
    hosts = [host(node, nnodes=3, distributed_timeout_seconds=4) for node in range(3)]
    hosts[0].send(order)
    (message,) = {failure(engine) for engine in hosts}
    assert message.startswith(f"rank {order[1]} ")
    assert words in message


def test_a_host_that_is_shut_down_fails_the_first(host):
    first, second = host(0), host(1)
    second.wait_ready()
    second.close()
    assert failure(first) == "host 1 (ranks 2 to 3) was shut down"


@pytest.mark.parametrize("killed", [0, 1])
def test_a_host_that_is_killed_is_named_by_the_other(host, port, killed):
    code = f"""
import sys
sys.path.append({WORKERS!r})
from nibble.engine.config import EngineConfig
from nibble.engine.launcher.process import EngineProcess
config = EngineConfig(
    "stub", device="cpu", tensor_parallel_size=4, nnodes=2, node_rank={killed}, master_port={port}
)
engine = EngineProcess(config, "stub_rank")
engine.wait()
"""
    with subprocess.Popen([sys.executable, "-c", code]) as other:
        try:
            survivor = host(1 - killed)
            survivor.wait_ready()
        finally:
            other.send_signal(signal.SIGKILL)
    assert failure(survivor).startswith(f"host {killed} (ranks {2 * killed} to")


def test_options_that_differ_are_named_on_both_hosts(host):
    hosts = host(0, dtype="float16"), host(1, size=2, model="other", download_dir="/own")
    (message,) = {failure(engine) for engine in hosts}
    assert "--dtype is 'float16' on host 0 and 'auto' on host 1" in message
    assert "--tensor-parallel-size is 4 on host 0 and 2 on host 1" in message
    assert "--model is" in message
    assert "download" not in message


def test_two_hosts_with_one_node_rank_are_refused(host):
    first, _, _ = (host(node, nnodes=3) for node in (0, 1, 1))
    assert "two hosts have --node-rank 1" in failure(first)


def test_a_host_may_be_restarted_while_others_are_awaited(host, caplog):
    caplog.set_level("INFO", logger="nibble")
    first, early = host(0, size=3, nnodes=3), host(1, size=3, nnodes=3)
    eventually(lambda: "Host 1 has joined" in caplog.text)
    early.close()
    for node in (1, 2):
        host(node, size=3, nnodes=3)
    assert ask(first, "echo", None, 1) == [1, 1, 1]


@pytest.mark.parametrize(("node", "words"), [(0, "--node-rank 1 joined"), (1, "did not answer")])
def test_a_host_that_never_comes_is_named(host, node, words):
    assert words in failure(host(node, distributed_timeout_seconds=0.3))


def test_a_port_in_use_is_one_clear_error(host, port):
    with socket.create_server(("127.0.0.1", port)):
        assert "--master-port" in failure(host(0))


def test_other_clients_of_the_port_are_ignored_and_nothing_is_unpickled(host, port, tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    first = host(0, size=2)
    addresses = eventually(lambda: [a for a in listening([os.getpid()]) if a.port == port])
    assert [address.ip for address in addresses] == ["127.0.0.1"]
    payload = pickle.dumps(Marker())
    with socket.create_connection(addresses[0]):  # this one stays silent
        for data in (b"GET / HTTP/1.1\r\n\r\n", struct.pack("!Q", len(payload)) + payload):
            with socket.create_connection(addresses[0]) as stranger:
                stranger.sendall(data)
                assert stranger.recv(1) == b""
        host(1, size=2)
        assert ask(first, "echo", None, 1) == [1, 1]
    assert not (tmp_path / "unpickled").exists()


@pytest.fixture
def replicas_host(launch, port):
    def start(first, count, **options):
        own = {"data_parallel_start_rank": first, "data_parallel_size_local": count}
        return launch(1, data_parallel_size=4, master_port=port, **own, **options)

    return start


def test_hosts_may_bring_any_number_of_replicas(replicas_host):
    third, first, second = (replicas_host(*own) for own in [(3, 1), (0, 1), (1, 2)])
    assert ask(first, "echo", 2, "x") == [None, None, "x", None]
    assert [len(engine.pids) for engine in (first, second, third)] == [1, 2, 1]
    second.close()
    assert failure(first) == failure(third) == "host 1 (ranks 1 to 2) was shut down"


def test_hosts_whose_replicas_overlap_or_leave_a_gap_are_told_so(replicas_host):
    first, second = replicas_host(0, 2), replicas_host(1, 3)
    assert "0 and 1 have replicas in common" in failure(first) == failure(second)
    first, _ = replicas_host(0, 1, distributed_timeout_seconds=2), replicas_host(3, 1)
    assert failure(first).startswith("no host with --data-parallel-start-rank 1 joined")
