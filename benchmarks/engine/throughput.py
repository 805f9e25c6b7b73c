"""Tokens a second of the whole engine on random weights, beside vLLM's on the same card.

    python -m benchmarks.engine.throughput [--models NAME ...] [--long-context] [--json FILE]

Without vLLM the peer's figures are the recorded ones. docs/performance.md has the method.
"""

import argparse
import multiprocessing
import os
import signal
import statistics
import sys
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.engine.engine_pool import spawned, take_turns
from benchmarks.engine.engine_process import VLLM_PROCESS, Job, Work
from benchmarks.lib.common import RECORDED, Row, ceilings, describe_device, prepare_vllm, write_json
from benchmarks.lib.models import CACHE_BYTES, MAX_STREAMS, MODELS, SIZES, limit

VLLM_BACKENDS = {"qwen3-30b-nvfp4": ("auto", "marlin"), "gpt-oss-20b": ("auto",)}
LONG_MODEL, LONG_CASES = "qwen3-30b-nvfp4", ((1, 32000), (24, 8192))
LONG_CACHE_BYTES = {"auto": 19 << 30, "fp8": 10 << 30}
WORKING_BYTES = 3.5 * 2**30  # an engine's context, graphs and largest step

Results = list[tuple[Job, Row]]
Ceilings = tuple[float, float]


def make_job(
    model: str, work: Work, cache: int, backend: str | None = None, **options: object
) -> Job:
    options["kv_cache_memory_bytes"] = cache
    gpu_bytes = SIZES[model].held_bytes + cache + WORKING_BYTES
    return Job(model, MODELS[model] | {"dtype": "bfloat16"}, work, options, backend, gpu_bytes)


def plan(models: list[str], long_context: bool, peers: bool, quick: bool) -> list[Job]:
    work = Work(curve=(), tries=2) if quick else Work()
    compared = [model for model in models if model in VLLM_BACKENDS]
    jobs = [make_job(m, replace(work, sampled=True), CACHE_BYTES[m]) for m in compared]
    for model in (model for model in models if model not in compared):
        own = replace(work, streams=(1, 32, MAX_STREAMS[model]), curve=())
        jobs.append(make_job(model, own, CACHE_BYTES[model]))
    for dtype, cache in LONG_CACHE_BYTES.items() if long_context else ():
        own = replace(work, streams=(max(LONG_CASES)[0],), long=LONG_CASES)
        options = {"kv_cache_dtype": dtype, "max_model_len": 32768, "enable_prefix_caching": True}
        jobs.append(make_job(LONG_MODEL, own, cache, **options))
    for model in compared if peers else ():
        jobs += [make_job(model, work, CACHE_BYTES[model], name) for name in VLLM_BACKENDS[model]]
    return jobs


def own_rows(job: Job, result: Row, card: Ceilings) -> list[Row]:
    work, cache_bytes = job.work, 1 if job.options.get("kv_cache_dtype") == "fp8" else 2
    extra = work.output * 5 / 8  # the mean number of new tokens over the part that is timed
    steps = {f"decode x{n}": (n, work.prompt + extra, True) for n in work.streams}
    steps |= {f"decode x{n} at {length}": (n, length + extra, True) for n, length in work.long}
    steps["prefill"] = 8192, work.prefill[1] / 2, False
    return [
        {
            "model": job.model,
            "case": case,
            "tokens_per_s": rate,
            "limit_tokens_per_s": limit(job.model, *steps[case], *card, cache_bytes),
        }
        for case, rate in result["tokens_per_s"].items()
    ]


def beside_peer(row: Row, results: Results) -> Row:
    """Until every backend has been timed, the recorded figure stands for the missing ones."""
    model, case = row["model"], row["case"]
    peers = [r for job, r in results if job.backend and job.model == model]
    rates = [(peer["tokens_per_s"][case], peer["engine"]) for peer in peers]
    if len(rates) < len(VLLM_BACKENDS[model]):
        rates.append((RECORDED["engine_tokens_per_s"][model][case], "vllm (recorded)"))
    rate, peer = max(rates)
    return row | {"peer": peer, "peer_tokens_per_s": rate, "speedup": row["tokens_per_s"] / rate}


def report(results: Results, card: Ceilings) -> Row:
    timed = [(job, result) for job, result in results if "failure" not in result]
    found: Row = {"recorded": RECORDED["source"]}
    found |= {key: [] for key in ("rows", "engines", "hybrids", "long_context")}
    for job, result in timed:
        rows = [] if job.backend else own_rows(job, result, card)
        spread = {"distinct_last_tokens": result["distinct_last_tokens"]}
        if job.work.long:
            cache = {"kv_cache_dtype": job.options["kv_cache_dtype"]}
            found["long_context"] += [row | cache | spread for row in rows]
        elif job.model in VLLM_BACKENDS:
            found["rows"] += [beside_peer(row, timed) for row in rows]
            found["engines"].append(result)
        else:
            found["hybrids"] += [row | spread for row in rows]
    found["failures"] = [
        f"{job.engine} failed on {job.model} with {job.options} {result['failure']}"
        for job, result in results
        if "failure" in result
    ]
    return found


def show(found: Row) -> None:
    for row in found["rows"] + found["hybrids"] + found["long_context"]:
        rate, notes = row["tokens_per_s"], []
        if "peer" in row:
            notes.append(f"{row['speedup']:.2f}x {row['peer']}")
        if "kv_cache_dtype" in row:
            notes.append(f"{row['kv_cache_dtype']} cache")
        notes.append(f"{rate / row['limit_tokens_per_s']:.0%} of the limit")
        print(f"{row['model']:22} {row['case']:19} {rate:8.0f} tokens/s, {', '.join(notes)}")
    if found["rows"]:
        print(
            f"geometric mean {statistics.geometric_mean(r['speedup'] for r in found['rows']):.3f}"
        )
    for failure in found["failures"]:
        print(failure)


def measure_card() -> tuple[str, Ceilings, int]:
    import torch

    card = ceilings()
    return describe_device(*card), card, torch.cuda.get_device_properties(0).total_memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(VLLM_BACKENDS))
    parser.add_argument("--long-context", action="store_true", help="with and without an FP8 cache")
    parser.add_argument("--no-peers", action="store_true", help="use the recorded figures")
    parser.add_argument("--quick", action="store_true", help="fewer tries, and no curve")
    parser.add_argument("--patience", type=float, default=330, help="seconds for an engine's start")
    args = parser.parse_args()
    jobs = plan(args.models, args.long_context, not args.no_peers and prepare_vllm(), args.quick)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the engines are ended
    results, began = [], time.monotonic()
    with spawned(jobs) as children:
        with multiprocessing.get_context("spawn").Pool(1) as pool:  # which gives its memory back
            device, card, gpu_bytes = pool.apply(measure_card)
        print(device, flush=True)
        for job, result in take_turns(children, gpu_bytes, args.patience):
            results.append((job, result))
            print(f"after {time.monotonic() - began:.0f} s: {result}", flush=True)
            write_json(args.json, {"device": device} | report(results, card))
    show(report(results, card))
    if any("failure" in result for job, result in results if job.backend is None):
        raise SystemExit("Nibble failed on a model; its log is on standard error")


if __name__ == "__main__":
    main()
elif os.environ.get(VLLM_PROCESS):  # vLLM's engine core, where it is spawned and not forked
    from benchmarks.engine import vllm_setup

    vllm_setup.prepare_process()
