"""What the tests of real ranks share."""

import contextlib
import socket
import sys
import time
from pathlib import Path
from unittest import mock

import psutil

from nibble.engine.config import EngineConfig
from nibble.engine.launcher.process import EngineProcess

WORKERS = str(Path(__file__).parent / "workers")


@contextlib.contextmanager
def launcher():
    """Gives `launch(size, ...)`. On leaving, checks that closing has left no rank."""
    engines = []

    def launch(size, module="stub_rank", model="stub", script=None, **options):
        options = {"device": "cpu", "tensor_parallel_size": size, "hf_overrides": script} | options
        engines.append(EngineProcess(EngineConfig(model, **options), module))
        return engines[-1]

    with mock.patch.object(sys, "path", [*sys.path, WORKERS]):
        try:
            yield launch
        finally:
            for engine in engines:
                engine.close()
    assert not running([pid for engine in engines for pid in engine.pids])


def ask(engine, *order):
    engine.send(order)
    return engine.receive()


def running(pids):
    """An orphan stays a zombie where nothing reaps it, as in a container."""
    found = []
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                found.append(pid)
    return found


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def listening(pids):
    connections = [each for pid in pids for each in psutil.Process(pid).net_connections("tcp")]
    return {each.laddr for each in connections if each.status == psutil.CONN_LISTEN}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
