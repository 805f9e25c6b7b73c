"""Ranks end with their parent, and take nothing from the user's script or folder."""

import gc
import json
import os
import signal
import subprocess
import sys

import pytest

from nibble.engine.config import EngineConfig
from nibble.engine.errors import EngineError
from nibble.engine.launcher.process import EngineProcess
from tests.engine.launcher.launching import WORKERS, ask, eventually, running

PARENT = f"""
import os, sys
sys.path.append({WORKERS!r})
from nibble.engine.config import EngineConfig
from nibble.engine.launcher.process import EngineProcess

engine = EngineProcess(EngineConfig("stub", tensor_parallel_size=2), "stub_rank")
engine.wait_ready()
assert "torch" not in sys.modules
"""


@pytest.fixture
def parent(tmp_path):
    processes = []

    def start(rest):
        command = [sys.executable, "-c", PARENT + rest]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        processes.append(subprocess.Popen(command, cwd=tmp_path, process_group=0, **pipes))
        return processes[-1], json.loads(processes[-1].stdout.readline())

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def test_close_ends_the_ranks_and_wakes_the_reader(launch, capfd):
    engine = launch(2)
    engine.wait_ready()
    engine.send(["sleep", None, 600])
    assert running(engine.pids) == engine.pids
    engine.close()
    assert not running(engine.pids)
    with pytest.raises(EOFError):
        engine.receive()
    assert capfd.readouterr().err == ""


def test_close_does_not_wait_for_loading(launch):
    engine = launch(2, script={"loading": ["sleep", None, 6000]})
    eventually(lambda: engine.pids)
    engine.close()
    with pytest.raises(EngineError, match="closed while it started"):
        engine.wait_ready()


def test_ranks_end_when_their_engine_is_collected(monkeypatch):
    monkeypatch.syspath_prepend(WORKERS)
    engine = EngineProcess(EngineConfig("stub", tensor_parallel_size=2), "stub_rank")
    engine.wait_ready()
    pids = engine.pids
    del engine
    gc.collect()
    assert not running(pids)


def test_ranks_end_when_their_parent_exits(parent):
    process, pids = parent("print(engine.pids)")
    assert process.wait() == 0
    assert not running(pids)


def test_even_a_frozen_rank_ends_when_its_parent_is_killed(parent):
    process, pids = parent("print(engine.pids, flush=True); input()")
    os.kill(pids[1], signal.SIGSTOP)
    process.kill()
    eventually(lambda: not running(pids))


def test_ctrl_c_reaches_the_parent_and_spares_the_ranks(parent):
    process, _ = parent(
        """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    print(engine.pids, flush=True)
    input()
except KeyboardInterrupt:
    engine.send(["echo", None, 7])
    print(engine.receive())
"""
    )
    os.killpg(process.pid, signal.SIGINT)
    assert json.loads(process.stdout.readline()) == [7, 7]


def test_a_forked_child_may_exit_without_ending_the_ranks(parent):
    _, answer = parent(
        """
if os.fork() == 0:
    sys.exit()
os.wait()
engine.send(["echo", None, 7])
print(engine.receive())
"""
    )
    assert answer == [7, 7]


def test_files_in_the_working_directory_shadow_nothing(launch, tmp_path, monkeypatch):
    for name in ("msgpack", "json", "nibble", "stub_rank"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit(9)")
    monkeypatch.chdir(tmp_path)
    sys.path[:0] = ["", str(tmp_path)]  # `launch` restores it
    assert ask(launch(1), "echo", None, 1) == [1]


def test_big_messages_cross_in_both_directions_at_once(launch):
    engine, payloads = launch(2), [os.urandom(3_000_000) for _ in range(3)]
    for payload in payloads:
        engine.send(["echo", None, payload])
    assert [engine.receive() for _ in payloads] == [[payload] * 2 for payload in payloads]
