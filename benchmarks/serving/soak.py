"""Soaks `nibble serve` on a tiny model with good, heavy, abandoned and malformed requests.

    python -m benchmarks.serving.soak [--requests 20000] [--connections 1000]

The exit status is 1 unless every request got the right response, the cache ran short, both of
its tiers end free, and memory stayed flat. docs/clients.md has the method.
"""

import argparse
import asyncio
import random
import resource
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import psutil
from tqdm import tqdm

from benchmarks.lib.live_server import ADDRESS_SPACE_BYTES, Served, real_server
from benchmarks.lib.tiny import tiny_checkpoint
from benchmarks.serving.traffic import BAD, GOOD, HEAVY, Connection, learn_answers

MIB = 2**20
# 64 sequences of about 5 pages each compete for 128.
FLAGS = "--device cpu --max-model-len 512 --max-num-seqs 64 --num-gpu-blocks-override 128"
HOST_TIER = "--kv-offloading-ratio 4"
BOTH_KINDS_OF_PAGE = {
    "layer_types": ["sliding_attention", "full_attention"],
    "use_sliding_window": True,
    "sliding_window": 24,
}
TIMEOUT_SECONDS = 300  # for one request
HEAVY_EVERY = 100  # requests
ALLOWED_GROWTH = 8 * MIB  # under 1 KB for each request of a full run's second half


@dataclass
class Outcome:
    passed: Counter[str] = field(default_factory=Counter)  # by kind of request
    failed: Counter[str] = field(default_factory=Counter)  # by kind and cause
    memory: list[int] = field(default_factory=list)  # resident bytes, at even steps of the run
    metrics: dict[str, float] = field(default_factory=dict)  # afterwards
    tracebacks: int = 0  # in the server's log
    seconds: float = 0.0

    def quarters(self) -> list[float]:
        size = len(self.memory) // 4
        return [statistics.median(self.memory[at * size : (at + 1) * size]) for at in range(4)]

    def problems(self) -> list[str]:
        found = [f"{count} x {cause}" for cause, count in self.failed.most_common()]
        found += [f"{name} is still {self.metrics[name]}" for name in _GAUGES if self.metrics[name]]
        if not self.metrics["num_preemptions_total"]:
            found.append("nothing was preempted")
        if not self.metrics["kv_offload_load_bytes_total"]:
            found.append("nothing came back from the host tier")
        _, second, _, last = self.quarters()  # the first is for allocators and threads to settle
        if last - second > ALLOWED_GROWTH:
            found.append(f"memory grew by {(last - second) / MIB:.1f} MiB")
        if self.tracebacks:
            found.append(f"the log has {self.tracebacks} tracebacks")
        return found


_GAUGES = ("kv_cache_usage_perc", "kv_offload_cpu_cache_usage_perc")
_GAUGES += ("num_requests_running", "num_requests_waiting")
_COUNTERS = ("num_preemptions_total", "generation_tokens_total", "prefix_cache_hits_total")
_COUNTERS += ("external_prefix_cache_hits_total", "kv_offload_load_bytes_total")


def soak(requests: int, connections: int, seed: int = 0) -> Outcome:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65536), hard))
    with tempfile.TemporaryDirectory() as scratch:
        model = tiny_checkpoint(Path(scratch, "model"), "qwen2_moe", **BOTH_KINDS_OF_PAGE)
        log = Path(scratch, "log")
        flags = ["--dtype", "float32", *FLAGS.split(), *HOST_TIER.split()]
        with real_server(log, model, *flags, ulimit_v=ADDRESS_SPACE_BYTES) as served:
            outcome = asyncio.run(_load(served, requests, connections, seed))
            deadline = time.monotonic() + 30  # the last hang-ups have yet to reach the engine
            while any(map(served.metric, _GAUGES)) and time.monotonic() < deadline:
                time.sleep(0.1)
            outcome.metrics = {name: served.metric(name) for name in _GAUGES + _COUNTERS}
        outcome.tracebacks = log.read_text().count("Traceback")
    return outcome


async def _load(served: Served, requests: int, connections: int, seed: int) -> Outcome:
    outcome, answers = Outcome(), learn_answers(served, random.Random(seed))
    processes = [psutil.Process(served.process.pid), *served.ranks]
    progress = tqdm(total=requests, disable=None)

    async def work(numbers: Iterator[int]) -> None:
        async with aiohttp.ClientSession(served.url) as session:
            for number in numbers:
                rng = random.Random(f"{seed} {number}")
                kind = rng.choice(GOOD if number % 3 else BAD)
                if number % HEAVY_EVERY == 0:
                    kind = HEAVY[number // HEAVY_EVERY % len(HEAVY)]
                try:
                    async with asyncio.timeout(TIMEOUT_SECONDS):
                        await kind(Connection(session, served.port, rng, answers))
                    outcome.passed[kind.__name__] += 1
                except Exception as error:
                    outcome.failed[f"{kind.__name__}: {error!r:.200}"] += 1
                    if isinstance(error, TimeoutError) or served.process.poll() is not None:
                        return
                progress.update()
                if number % max(requests // 100, 1) == 0:
                    outcome.memory.append(sum(one.memory_info().rss for one in processes))

    numbers, began = iter(range(requests)), time.monotonic()
    with progress:
        await asyncio.gather(*(work(numbers) for _ in range(connections)))
    outcome.seconds = time.monotonic() - began
    return outcome


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--connections", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if not 0 < args.connections <= args.requests or args.requests < 100:
        parser.error("it takes at least 100 requests, and at least one for each connection")
    outcome = soak(args.requests, args.connections, args.seed)
    for name, count in [*sorted(outcome.passed.items()), *outcome.metrics.items()]:
        print(f"{name:28} {count:10g}")
    print("MiB in each quarter:", *(f"{size / MIB:.1f}" for size in outcome.quarters()))
    print(f"{outcome.passed.total()} of {args.requests} passed in {outcome.seconds:.0f} s")
    for problem in outcome.problems():
        print(f"FAILED: {problem}")
    return bool(outcome.problems())


if __name__ == "__main__":
    sys.exit(main())
