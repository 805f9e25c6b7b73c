"""Turns the engines' timings into throughput.py's JSON and table, with speed-ups over vLLM."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from benchmarks.engine.engine_process import Job
from benchmarks.engine.workloads import (
    LongContextDecode,
    LongRequests,
    ShortRequests,
    SpeculativeDecode,
)
from benchmarks.lib.common import RECORDED, Row
from benchmarks.lib.roofline import roofline

HEADLINE_MODELS = ("qwen3-30b-nvfp4", "gpt-oss-20b")  # their short cells are the eight `rows`
# The tables of other cards' kernels, after a first start or by the rules alone, and their options.
PORTABLE: dict[str, Row] = {
    "portable": {"kernel_target": "b200", "autotune": True},
    "portable_amd": {"kernel_target": "mi300x", "autotune": True},
    "portable_rules": {"kernel_target": "b200", "autotune": False},
    "portable_amd_rules": {"kernel_target": "mi300x", "autotune": False},
}
TABLES = ("rows", "long", "other_models", "kv_cache", "speculation", "drafts", *PORTABLE)
NO_DRAFT = "no draft"

PeakRates = tuple[float, float]  # bytes read a second, and FLOPs a second


def build(results: Sequence[tuple[Job, Row]], earlier: Sequence[Row], peak: PeakRates) -> Row:
    """The JSON document. `earlier` holds vLLM's results from other runs."""
    engines = [result for _, result in results]
    peers = [(result, "this run") for job, result in results if job.peer]
    peers += [(result, "earlier run") for result in earlier]
    found: Row = {table: [] for table in TABLES}
    for job, result in results:
        for workload in () if job.peer else job.workloads:
            if isinstance(workload, LongRequests):
                found["long"] += _long_rows(result, peers)
            elif isinstance(workload, ShortRequests):
                found[_short_table(job)] += _short_rows(workload, result, peers, peak)
            elif isinstance(workload, SpeculativeDecode):
                table, rows = _draft_rows(workload, job, result, results, peers)
                found[table] += rows
            else:
                found["kv_cache"] += _kv_cache_rows(workload, result, peak)
    failures = [
        f"{result['engine']} failed on {result['model']} {result['failure']}"
        for result in engines
        if "failure" in result
    ]
    return {"recorded": RECORDED["source"]} | found | {"engines": engines, "failures": failures}


def _short_table(job: Job) -> str:
    portable = (name for name, ours in PORTABLE.items() if ours.items() <= job.options.items())
    return next(portable, "rows" if job.model in HEADLINE_MODELS else "other_models")


def _long_rows(result: Row, peers: Sequence[tuple[Row, str]]) -> list[Row]:
    return [
        _compare({"model": result["model"], "case": case, "seconds": seconds}, "seconds", peers)
        for case, seconds in result.get("seconds", {}).items()
    ]


def _short_rows(
    workload: ShortRequests, result: Row, peers: Sequence[tuple[Row, str]], peak: PeakRates
) -> list[Row]:
    context = _mean_context(workload.prompt, workload.output)
    steps = {f"decode x{n}": (n, context, True) for n in workload.streams}
    steps["prefill"] = 8192, workload.prefill.prompt / 2, False
    return [_compare(row, "tokens_per_s", peers) for row in _rate_rows(result, steps, peak)]


def _draft_rows(
    workload: SpeculativeDecode,
    job: Job,
    result: Row,
    results: Sequence[tuple[Job, Row]],
    peers: Sequence[tuple[Row, str]],
) -> tuple[str, list[Row]]:
    """The rows and their table. They are compared with Nibble without a draft, or with vLLM."""
    rates, repeats = result.get("tokens_per_s", {}), result.get("repeats", {})
    rows = [
        {"model": job.model, "case": case, "tokens_per_s": rate, "repeats": repeats.get(case)}
        for case, rate in rates.items()
    ]
    if not workload.against_plain:
        rows = [_compare(row, "tokens_per_s", peers) for row in rows]
        for row, (peer, _) in product(rows, peers):
            if (peer["model"], peer["engine"]) == (
                job.model,
                row.get("peer"),
            ) and "repeats" in peer:
                row["peer_repeats"] = peer["repeats"][row["case"]]
        return "speculation", rows
    plain = job.model, (replace(workload, draft=NO_DRAFT),)
    for other, timed in results:
        if (other.model, other.workloads) == plain and other is not job:
            for row, rate in zip(rows, timed.get("tokens_per_s", {}).values(), strict=False):
                row |= {"peer": NO_DRAFT, "speedup": row["tokens_per_s"] / rate}
    return "drafts", rows


def _kv_cache_rows(workload: LongContextDecode, result: Row, peak: PeakRates) -> list[Row]:
    steps = {
        f"decode x{requests} at {prompt}": (requests, _mean_context(prompt, output), True)
        for requests, prompt, output in workload.batches
    }
    dtype = {"kv_cache_dtype": result["options"]["kv_cache_dtype"]}
    return [row | dtype for row in _rate_rows(result, steps, peak)]


def _mean_context(prompt: int, output: int) -> float:
    """The mean context over the last three quarters of the output, which is the part timed."""
    return prompt + output * 5 / 8


def _rate_rows(
    result: Row, steps: dict[str, tuple[int, float, bool]], peak: PeakRates
) -> list[Row]:
    """Each throughput beside its roofline. A step is (tokens, context, whether it decodes)."""
    cache_bytes = 1 if result["options"].get("kv_cache_dtype") == "fp8" else 2
    return [
        {
            "model": result["model"],
            "case": case,
            "tokens_per_s": rate,
            "limit_tokens_per_s": roofline(result["model"], *steps[case], *peak, cache_bytes),
        }
        for case, rate in result.get("tokens_per_s", {}).items()
    ]


def _compare(row: Row, unit: str, peers: Sequence[tuple[Row, str]]) -> Row:
    """Add the speed-up over vLLM's fastest backend, and say where that figure comes from.

    The recorded figure competes until its backend has been timed, so leaving out vLLM's best
    backend cannot raise the speed-up. A backend's figure from this run replaces any other.
    """
    model, case = row["model"], row["case"]
    figures: dict[str, tuple[float, str]] = {}
    for result, source in peers:
        if result["model"] == model and case in result.get(unit, {}):
            figures.setdefault(result["engine"], (result[unit][case], source))
    if recorded := RECORDED[f"engine_{unit}"].get(model, {}).get(case):
        figures.setdefault(f"vllm {recorded[0]}", (recorded[1], "recorded"))
    if not figures:
        return row
    speedups = {
        peer: figure / row[unit] if unit == "seconds" else row[unit] / figure
        for peer, (figure, _) in figures.items()
    }
    peer = min(speedups, key=speedups.__getitem__)
    figure, source = figures[peer]
    return row | {
        "peer": peer if source == "this run" else f"{peer} ({source})",
        f"peer_{unit}": figure,
        "speedup": speedups[peer],
        "side_by_side": source == "this run",
        "peers_compared": sorted(figures),
    }


def show(found: Row) -> None:
    for table in TABLES:
        if table in PORTABLE and found[table]:
            print(f"{table}: this GPU, with the kernels of {PORTABLE[table]['kernel_target']}")
        for row in found[table]:
            print(f"{row['model']:22} {row['case']:19} {', '.join(_describe(row))}")
        if table in ("rows", "long", "speculation", *PORTABLE) and found[table]:
            speedups = [row["speedup"] for row in found[table]]
            mean = statistics.geometric_mean(speedups)
            print(f"geometric mean of {len(speedups)} cells {mean:.3f}, lowest {min(speedups):.3f}")
    for failure in found["failures"]:
        print(failure)


def _describe(row: Row) -> list[str]:
    is_rate = "tokens_per_s" in row
    notes = [f"{row['tokens_per_s']:8.0f} tokens/s" if is_rate else f"{row['seconds']:8.2f} s"]
    if "peer" in row:
        notes.append(f"{row['speedup']:.2f}x {row['peer']}")
    if "kv_cache_dtype" in row:
        notes.append(f"{row['kv_cache_dtype']} cache")
    if row.get("repeats") is not None:
        notes.append(f"{row['repeats']:.0%} of tokens repeated")
    if "peer_repeats" in row:
        notes.append(f"{row['peer_repeats']:.0%} of the peer's")
    if "limit_tokens_per_s" in row:
        notes.append(f"{row['tokens_per_s'] / row['limit_tokens_per_s']:.0%} of the roofline")
    return notes
