"""Measures what heavy clients cost the others, on a tiny model under `ulimit -v` of 8 GiB.

    python -m benchmarks.serving.isolation [--only echo tokenize]

The exit status is 1 if a client got a wrong response, or if the HTTP process kept a small request
waiting for over 0.2 s. docs/clients.md has the method.
"""

import argparse
import contextlib
import math
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

from benchmarks.lib.live_server import ADDRESS_SPACE_BYTES, Served, real_server, until
from benchmarks.serving.heavy_clients import CLIENTS, CONTEXT, HeavyClient, names

MIB = 2**20
MAX_WAIT_SECONDS = 0.2


@contextlib.contextmanager
def capped_server(folder: Path) -> Iterator[Served]:
    """Serve a tiny model, with a limit on each process's address space."""
    from benchmarks.lib.tiny import tiny_checkpoint  # the clients' processes do without torch

    model = tiny_checkpoint(folder / "model", "qwen2_moe", max_position_embeddings=CONTEXT)
    flags = f"--device cpu --dtype float32 --max-model-len {CONTEXT} --max-num-seqs 256"
    flags += " --num-gpu-blocks-override 16384 --max-num-batched-tokens 512"
    with real_server(folder / "log", model, *flags.split(), ulimit_v=ADDRESS_SPACE_BYTES) as served:
        yield served


def _run(client: HeavyClient, port: int) -> int:
    return client(Served(port), math.inf)


def _cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def measure(served: Served, client: HeavyClient) -> tuple[str, bool]:
    """Run a client in another process, and time small requests beside it. Returns a table row."""
    http, rank = psutil.Process(served.process.pid), served.ranks[0]
    slowest = busiest = 0.0
    http_bytes = engine_bytes = 0
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(names, 0).result()  # once it has imported the clients
        cpu_before = _cpu_seconds(http)
        heavy, started = pool.submit(_run, client, served.port), time.monotonic()
        while not heavy.done():
            cpu_asked, asked = _cpu_seconds(http), time.monotonic()
            served.post("/tokenize", prompt="Hi").raise_for_status()
            slowest = max(slowest, time.monotonic() - asked)
            # On a busy host, this says how much of a wait was the server's own doing.
            busiest = max(busiest, _cpu_seconds(http) - cpu_asked)
            http_bytes = max(http_bytes, http.memory_info().rss)
            engine_bytes = max(engine_bytes, rank.memory_info().rss)
            time.sleep(0.02)
    seconds = time.monotonic() - started
    cpu = _cpu_seconds(http) - cpu_before
    row = f"{client.__name__:20} {seconds:7.1f} {cpu:6.1f} {slowest:8.3f} {busiest:11.2f}"
    row += f" {http_bytes // MIB:8} {engine_bytes // MIB:8}"
    if error := heavy.exception():
        return f"{row}  FAILED: {error!r:.200}", False
    return f"{row} {heavy.result() / MIB:8.1f}", slowest <= MAX_WAIT_SECONDS


def main() -> int:
    by_name = {client.__name__: client for client in CLIENTS}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=by_name, default=list(by_name))
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # leaves a core to the HTTP process
    passed = True
    chosen = parser.parse_args().only
    with tempfile.TemporaryDirectory() as scratch, capped_server(Path(scratch)) as served:
        served.chat(max_tokens=1).raise_for_status()  # the first chat imports the renderer
        print(f"{'':20} seconds CPU, s  wait, s wait, CPU s HTTP MiB rank MiB read MiB")
        for name in chosen:
            row, fine = measure(served, by_name[name])
            print(row, flush=True)
            passed &= fine
            until(lambda: not served.metric("num_requests_running"))
    return not passed


if __name__ == "__main__":
    sys.exit(main())
