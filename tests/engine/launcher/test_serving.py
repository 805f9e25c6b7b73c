"""Two `nibble serve` commands as two hosts, under load from `nibble bench`."""

import contextlib
import subprocess
import sys

import httpx
import psutil
import pytest

from benchmarks.lib.tiny import tiny_checkpoint
from nibble.server.cli.main import main
from tests.engine.launcher.launching import eventually, free_port, listening, running


@contextlib.contextmanager
def serving(line, log):
    with log.open("w") as file:
        process = psutil.Popen(
            [sys.executable, "-m", "nibble.server", "serve", *map(str, line)],
            stdout=file,
            stderr=subprocess.STDOUT,
        )
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
        process.wait()


@pytest.mark.slow
def test_two_hosts_serve_until_a_rank_dies_and_then_both_say_so_and_exit(tmp_path):
    folder, port = tiny_checkpoint(tmp_path / "model"), free_port()
    line = [folder, "--port", port, "--device", "cpu", "-tp", 2, "--nnodes", 2]
    line += ["--master-port", free_port(), "--node-rank"]
    logs = [tmp_path / "first.log", tmp_path / "second.log"]
    with serving([*line, 0], logs[0]) as first, serving([*line, 1], logs[1]) as second:
        eventually(lambda: "Serving" in logs[0].read_text() or first.poll() is not None)
        load = "--num-prompts 8 --max-concurrency 4 --input-len 32 --output-len 8"
        assert main(["bench", "--port", str(port), *load.split()]) == 0
        ranks = [*first.children(), *second.children()]
        pids = [process.pid for process in (first, second, *ranks)]
        assert {address.ip for address in listening(pids)} == {"127.0.0.1"}

        body = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True, "stream": True}
        url = f"http://127.0.0.1:{port}/v1/completions"
        with httpx.stream("POST", url, json=body, timeout=60, trust_env=False) as response:
            lines = response.iter_lines()
            next(lines)
            ranks[1].kill()
            assert any('"error"' in line and "rank 1" in line for line in lines)
        assert (first.wait(60), second.wait(60)) == (1, 1)
    assert not running(pids)
    for log in logs:
        assert log.read_text().count(f"rank 1 (pid {ranks[1].pid}) died") == 1, log.read_text()
        assert "Traceback" not in log.read_text()
