"""Where the time of one step goes, kernel by kernel.

    python -m benchmarks.engine.timeline MODEL [--kv-cache-dtype fp8] [--kernel-target GPU]
        [--json FILE]

Kernels overlap by programmatic dependent launch (PDL), so each is charged the time from the
previous kernel's end to its own.
"""

import argparse
import random
import re
import time
from collections import Counter
from pathlib import Path

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from benchmarks.lib.common import Row, write_json
from benchmarks.lib.models import CACHE_BYTES, MAX_STREAMS, MODELS, token_range, write_folder
from nibble.engine import log
from nibble.engine.config import EngineConfig
from nibble.engine.distributed.control import Control
from nibble.engine.distributed.group import Ranks
from nibble.engine.ipc.protocol import Abort, Request, Sampling, Submit
from nibble.engine.worker.loop import Engine

# A kernel that is in none of these gets a row under its own name.
ROWS = {
    "norms": "_rms_norm|_sandwich.*",
    "attention": "attend_.*|write_cache|_output_gate",
    "routing": "(norm_)?router_.*|moe_sort",
    "sums of experts": "moe_sum|_add_shared",
    "recurrence": "_?(delta|mamba|conv|gated_norm).*",
}
GEMM = re.compile(".*_gem[mv](_small_m)?|nvjet.*")
IDLE_US = 20  # a longer gap is the host's doing, or the profiler's


def kernel_name(raw: str) -> str:
    """Strip C++ namespaces and arguments from a profiler's name."""
    name = raw.removeprefix("void ").replace("(anonymous namespace)::", "")
    return re.split(r"<|(?<! )\(", name)[0].rpartition("::")[2]


def charge(events: list[tuple[str, float, float]], steps: int) -> Row:
    """Sum events (name, start, end) into the microseconds of a step, by kernel and by row."""
    spent: Counter[tuple[str, str]] = Counter()
    calls: Counter[tuple[str, str]] = Counter()
    events = sorted(events, key=lambda event: event[2])
    previous, before, idle = events[0][1], "start", 0.0
    for raw, start, end in events:
        if start - previous > IDLE_US:
            previous, idle = start, idle + start - previous
        kernel = kernel_name(raw)
        kind = next((row for row, names in ROWS.items() if re.fullmatch(names, kernel)), kernel)
        kind = "GEMMs" if GEMM.fullmatch(kernel) else kind
        # All GEMMs share a few kernels, so one is identified by the kernel before it.
        key = f"GEMMs after {before}" if kind == "GEMMs" else kind, kernel
        spent[key] += (end - previous) / steps
        calls[key] += 1
        previous, before = end, kind
    rows: Counter[str] = Counter()
    for (row, _), us in spent.items():
        rows[row] += us
    kernels = [
        {"row": row, "kernel": kernel, "calls": calls[row, kernel] / steps, "us": us}
        for (row, kernel), us in spent.most_common()
    ]
    totals = {"step_us": spent.total(), "idle_us": idle / steps}
    return totals | {"rows": dict(rows.most_common()), "kernels": kernels}


def measure(engine: Engine, tokens: range, count: int, prefill: bool, first_id: int) -> Row:
    prompts = [random.choices(tokens, k=2048 if prefill else 200) for _ in range(count)]
    requests = [
        Request(first_id + i, ids, Sampling(1 if prefill else 200)) for i, ids in enumerate(prompts)
    ]
    engine.handle(Submit(requests))
    steps, host = 2 if prefill else 4, []
    while engine.scheduler.stats.num_waiting and not prefill:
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

    on_gpu = (event for event in profiler.events() if event.device_type == DeviceType.CUDA)
    events = [(event.name, event.time_range.start, event.time_range.end) for event in on_gpu]
    return charge(events, steps) | {"host_us": 1e6 * min(host, default=0)}


def show(title: str, found: Row) -> None:
    times = (
        f"{key.removesuffix('_us')} {found[key]:.0f} us" for key in found if key.endswith("_us")
    )
    print(f"{title}: {', '.join(times)}")
    for row, us in found["rows"].items():
        kernels = (k for k in found["kernels"] if k["row"] == row)
        parts = (f"{k['calls']:g} x {k['us'] / k['calls']:.1f} {k['kernel']}" for k in kernels)
        print(f"  {us:8.0f} us  {row}: {', '.join(parts)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--kv-cache-dtype", choices=["auto", "fp8"], default="auto")
    parser.add_argument("--kernel-target", metavar="GPU", help="run that card's kernels and rules")
    args = parser.parse_args()
    log.configure()
    config = EngineConfig(
        str(write_folder(args.model)),
        load_format="dummy",
        max_model_len=4096,
        max_num_seqs=MAX_STREAMS[args.model],
        kv_cache_dtype=args.kv_cache_dtype,
        max_num_batched_tokens=8192,
        enable_prefix_caching=False,
        kv_cache_memory_bytes=CACHE_BYTES[args.model],
        kernel_target=args.kernel_target,
        autotune=False,
    )
    engine = Engine(config, Ranks(), Control(), torch.device("cuda", 0))
    cases = {f"decode x{n}": n for n in (1, 32, MAX_STREAMS[args.model])} | {"prefill": 16}
    tokens, result = token_range(MODELS[args.model]), {}
    for index, (case, count) in enumerate(cases.items()):
        result[case] = measure(engine, tokens, count, case == "prefill", 1000 * index)
        write_json(args.json, result)
        show(f"{args.model} {case}", result[case])


if __name__ == "__main__":
    main()
