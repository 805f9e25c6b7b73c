"""A kernel that fails its self-check on one rank is left out by all."""

import pytest

from benchmarks.lib.tiny import tiny_checkpoint
from nibble.engine.errors import EngineError
from tests.engine.launcher.launching import ask, free_port, running


def checking(action, rank, argument=None):
    """For the stub: what happens while it checks `native`."""
    return {"checking": [action, rank, argument]}


def test_wrong_results_on_one_rank_send_every_rank_to_the_next_kernel(launch, tmp_path, capfd):
    engine = launch(2, "bad_kernel_rank", str(tiny_checkpoint(tmp_path)))
    assert engine.wait_ready().device == "cpu"
    log = capfd.readouterr().err.splitlines()
    assert all("runs on dequant" in line for line in log if "Linear layers: " in line)
    lines = [line for line in log if "Experts: " in line]
    assert len(lines) == 2 and all(" INFO " in line for line in lines)
    assert "runs on dequant" in lines[0] and "runs on reference" in lines[1]
    assert "Not dequant: rank 1: on experts of plain" in lines[1]
    assert "(Triton 3.7.1; --disable-kernels dequant avoids it) [self-check]" in lines[1]


@pytest.mark.parametrize(
    ("script", "words"),
    [(checking("disagree", 0), "garbage"), (checking("exit", 2, 134), "134 (try less)")],
)
def test_ranks_restart_without_the_kernel_and_lose_no_early_message(launch, script, words):
    engine = launch(3, script=script)
    for failed in ask(engine, "failed_kernels"):
        assert list(failed) == ["native"] and words in failed["native"]
    assert len(running(engine.pids)) == 3


def test_all_hosts_restart_together(launch):
    options = {"nnodes": 3, "master_port": free_port(), "script": checking("exit", 2, 134)}
    hosts = [launch(3, node_rank=node, **options) for node in range(3)]
    assert [list(failed) for failed in ask(hosts[0], "failed_kernels")] == [["native"]] * 3
    assert hosts[1].wait_ready() == hosts[2].wait_ready()


@pytest.mark.slow
def test_a_forced_kernel_fails_the_start(launch, tmp_path):
    engine = launch(2, "bad_kernel_rank", str(tiny_checkpoint(tmp_path)), moe_backend="dequant")
    with pytest.raises(EngineError, match=r"dequant cannot run .* rank 1: .* \[self-check\]"):
        engine.wait_ready()


def test_a_kernel_is_not_blamed_for_a_kill_or_for_a_later_death(launch):
    for script in [
        checking("signal", 0, "SIGKILL"),
        checking("echo", 0, 1) | {"loading": ["exit", 0, 3]},
    ]:
        with pytest.raises(EngineError, match="died") as error:
            launch(1, script=script).wait_ready()
        assert "self-check" not in str(error.value)
