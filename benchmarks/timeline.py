"""Where the time of one step goes, kernel by kernel.

    python benchmarks/timeline.py [--json FILE]

Kernels overlap by dependent launch, so each is charged from the end of the one before to its own.
"""

import argparse
import random
import time
from collections import Counter
from pathlib import Path

import torch
from common import Row, write_json
from models import CACHE_BYTES, MODELS, write_folder
from torch.profiler import DeviceType, ProfilerActivity, profile

from nibble.engine import log
from nibble.engine.config import EngineConfig
from nibble.engine.core.loop import Engine
from nibble.engine.parallel.control import Control
from nibble.engine.parallel.group import Ranks
from nibble.engine.protocol import Abort, Request, Sampling, Submit

CASES = {"decode x1": 1, "decode x32": 32, "decode x256": 256, "prefill": 16}


def measure(engine: Engine, case: str, first_id: int) -> Row:
    prefill = case == "prefill"
    prompts = [
        random.choices(range(1000, 150_000), k=2048 if prefill else 200) for _ in range(CASES[case])
    ]
    requests = [
        Request(first_id + i, ids, Sampling(1 if prefill else 200)) for i, ids in enumerate(prompts)
    ]
    engine.handle(Submit(requests))
    steps, host = 2 if prefill else 4, []
    while engine.scheduler.load.num_waiting and not prefill:
        engine.step()
    for _ in range(1 if prefill else 4):
        engine.step()
    for _ in range(0 if prefill else 5):  # with an idle GPU, a step's call takes the host's time
        torch.cuda.synchronize()
        began = time.perf_counter()
        engine.step()
        host.append(time.perf_counter() - began)
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(steps):
            engine.step()
        torch.cuda.synchronize()
    engine.handle(Abort([request.id for request in requests]))
    while engine.has_work:
        engine.step()

    events = [event for event in profiler.events() if event.device_type == DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.end)
    spent: Counter[str] = Counter()
    calls: Counter[str] = Counter()
    previous, before = events[0].time_range.start, "start"
    for event in events:
        kernel = event.name.removeprefix("void ").split("<")[0][-40:]
        # The products share two kernels; what comes before one tells which it is.
        name = f"{kernel} after {before}" if kernel.startswith(("by_t", "nvjet")) else kernel
        spent[name] += (event.time_range.end - previous) / steps
        calls[name] += 1
        previous, before = event.time_range.end, kernel
    kernels = [{"kernel": k, "calls": calls[k] / steps, "us": us} for k, us in spent.most_common()]
    return {"step_us": spent.total(), "host_us": 1e6 * min(host, default=0), "kernels": kernels}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()
    log.configure()
    config = EngineConfig(
        str(write_folder(args.model)),
        load_format="dummy",
        max_model_len=4096,
        max_num_batched_tokens=8192,
        enable_prefix_caching=False,
        kv_cache_memory_bytes=CACHE_BYTES[args.model],
    )
    engine = Engine(config, Ranks(), Control(), torch.device("cuda", 0))
    result = {case: measure(engine, case, 1000 * i) for i, case in enumerate(CASES)}
    write_json(args.json, result)
    for case, row in result.items():
        print(f"{args.model} {case}: {row['step_us']:.0f} us a step; host {row['host_us']:.0f} us")
        for k in (k for k in row["kernels"] if k["us"] > 0.004 * row["step_us"]):
            each = k["us"] / k["calls"]
            print(f"  {k['us']:8.0f} us = {k['calls']:3.0f} x {each:7.1f}  {k['kernel']}")


if __name__ == "__main__":
    main()
