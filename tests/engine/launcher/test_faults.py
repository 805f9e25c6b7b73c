"""Real processes fail in every way; the error names the rank and the cause, and none is left."""

import os
import signal

import psutil
import pytest

from benchmarks.lib.live_server import ADDRESS_SPACE_BYTES
from benchmarks.lib.tiny import tiny_checkpoint
from nibble.engine.errors import EngineError
from nibble.engine.ipc.protocol import Request, Sampling, Submit
from nibble.engine.ipc.rank_messages import Heartbeat
from nibble.engine.launcher.watchdog import HEARTBEAT_SECONDS, Watchdog
from tests.engine.launcher.launching import ask, eventually, free_port, running

FAULTS = {
    "killed": ("signal", "SIGKILL", r"\(pid \d+\) died: it was killed by SIGKILL"),
    "exits": ("exit", 3, r"\(pid \d+\) died with exit code 3"),
    "refuses": ("refuse", None, "model.safetensors is cut short$"),
    "crashes": ("crash", None, "failed while (starting|serving): ZeroDivisionError: a bug$"),
    "exhausts": ("exhaust", None, "ran out of memory while"),
}


@pytest.fixture
def log(capfd, caplog):
    """What the ranks have written, and what their supervisor has logged."""
    return lambda: capfd.readouterr().err + caplog.text


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("rank", "loading"), [(0, False), (2, False), (1, True)])
def test_a_fault_names_its_rank_and_leaves_no_process(launch, log, fault, rank, loading):
    action, argument, words = FAULTS[fault]
    order = [action, rank, argument]
    engine = launch(3, script={"loading": order} if loading else {})
    with pytest.raises(EngineError, match=f"^rank {rank}:? {words}"):
        engine.wait_ready() if loading else ask(engine, *order)
    assert len(engine.pids) == 3
    assert not running(engine.pids)
    assert log().count("Traceback") == (fault == "crashes")


@pytest.mark.parametrize("size", [1, 4])
def test_an_error_that_every_rank_meets_is_said_once(launch, log, size):
    engine = launch(size, script={"loading": ["refuse"]})
    with pytest.raises(EngineError, match=r"^(rank \d: )?model.safetensors is cut short$"):
        engine.wait_ready()
    assert log() == ""


@pytest.mark.parametrize("fault", ["killed", pytest.param("exhausts", marks=pytest.mark.slow)])
def test_a_peers_broken_collective_does_not_hide_the_cause(launch, log, fault):
    action, argument, words = FAULTS[fault]
    engine = launch(2, script={"torch": True})
    with pytest.raises(EngineError, match=f"^rank 1 {words}"):
        ask(engine, action, 1, argument)
    assert "Traceback" not in log()


def test_a_rank_that_dies_while_idle_is_noticed(launch):
    engine = launch(2)
    engine.wait_ready()
    os.kill(engine.pids[1], signal.SIGTERM)
    with pytest.raises(EngineError, match=r"^rank 1 .* SIGTERM$"):
        engine.receive()
    engine.send(["echo", None, 1])  # harmless, and the failure stays
    with pytest.raises(EngineError, match="SIGTERM"):
        engine.receive()


def test_a_rank_that_cannot_even_start_is_named(launch):
    with pytest.raises(EngineError, match=r"^rank 0 .* exit code 1"):
        launch(1, module="no_such_module").wait_ready()


def test_hangs_are_caught_but_long_loads_and_idle_ranks_are_not(launch):
    def start(**script):
        return launch(2, script=script, distributed_timeout_seconds=3)

    idle, slow = start(), start(loading=["sleep", 1, 5])
    # Its last periodic heartbeat comes from within the watched section.
    slow_after_profiling = start(profiling=["sleep", 1, 1], loading=["hold_gil", 1, 5])
    stuck_profiling = start(profiling=["hold_gil", 1, 600])
    frozen_loading = start(loading=["signal", 1, "SIGSTOP"])
    frozen_idle, frozen_in_step, stuck = start(), start(), start()
    frozen_in_step.send(["signal", 1, "SIGSTOP"])
    stuck.send(["sleep", 1, 600])
    frozen_idle.wait_ready()
    os.kill(frozen_idle.pids[1], signal.SIGSTOP)

    for engine in (frozen_loading, frozen_idle, frozen_in_step):
        with pytest.raises(EngineError, match=r"^rank 1 hangs.*--distributed-timeout-seconds"):
            engine.wait()
        assert not running(engine.pids)
    with pytest.raises(EngineError, match=r"step has not ended.*rank 0: in .*; rank 1: in "):
        stuck.wait()
    with pytest.raises(EngineError, match=r"profiling memory.*rank 1: in .*NCCL_P2P_DISABLE=1"):
        stuck_profiling.wait()
    assert ask(slow_after_profiling, "echo", None, 1) == [1, 1]
    assert ask(slow, "echo", None, 1) == ask(idle, "echo", None, 1) == [1, 1]


@pytest.fixture
def warming_up(launch, tmp_path, monkeypatch):
    def start(fault):
        monkeypatch.setenv("WARMUP_FAULT", fault)
        sizes = {"max_num_seqs": 8, "max_num_batched_tokens": 32, "distributed_timeout_seconds": 4}
        return launch(2, "warmup_rank", str(tiny_checkpoint(tmp_path)), **sizes)

    return start


@pytest.mark.slow
def test_a_collective_that_hangs_in_warm_up_is_reported_with_its_step_and_advice(warming_up):
    engine = warming_up("stuck")
    eventually(lambda: len(engine.pids) == 2)
    for pid in engine.pids:
        psutil.Process(pid).rlimit(psutil.RLIMIT_AS, (ADDRESS_SPACE_BYTES,) * 2)
    with pytest.raises(EngineError) as caught:
        engine.wait_ready()
    message = str(caught.value)
    assert message.startswith("the engine hangs while warming up small steps")
    assert "rank 0, rank 1: in nibble.engine.distributed.group.Group.all_reduce" in message
    assert "NCCL_P2P_DISABLE=1" in message and "NCCL_DEBUG=INFO" in message
    assert not running(engine.pids)


@pytest.mark.slow
def test_a_peers_slow_load_and_slow_compile_are_no_hang(warming_up):
    assert warming_up("slow").wait_ready().max_num_seqs == 8


@pytest.mark.slow
def test_mixed_hosts_start_with_a_warning_and_end_if_they_sample_differently(launch, log, tmp_path):
    options = {"model": str(tiny_checkpoint(tmp_path)), "nnodes": 2, "master_port": free_port()}
    hosts = [launch(2, "mixed_rank", node_rank=node, **options) for node in range(2)]
    hosts[0].wait_ready()
    assert log().count("on rank 0 but 9.9.9 on rank 1") == 2
    hosts[0].send(Submit([Request(0, [1, 2, 3], Sampling(40))]))
    for host in hosts:
        with pytest.raises(EngineError, match=r"^rank 1: it sampled other tokens than rank 0"):
            host.wait()


def test_ranks_that_make_progress_never_hang():
    watchdog = Watchdog(range(2), timeout=3)
    for section in range(100):
        watchdog.record(Heartbeat(0, section))
        watchdog.record(Heartbeat(1, section // 5))
        assert watchdog.advance(HEARTBEAT_SECONDS) is None


def test_a_pause_of_the_whole_container_is_not_a_hang():
    assert Watchdog(range(2), timeout=3).advance(3600) is None


def test_the_rank_in_the_rarest_location_is_named_first():
    watchdog, hang = Watchdog(range(3), timeout=3), None
    while not hang:
        for rank, location in enumerate(["sum", "sum", "matmul"]):
            watchdog.record(Heartbeat(rank, 1, location))
        hang = watchdog.advance(HEARTBEAT_SECONDS)
    assert hang.endswith("; rank 2: in matmul; rank 0, rank 1: in sum")
