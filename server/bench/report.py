"""Turns timed streams into figures, under the names that `vllm bench serve` gives them."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nibble.server.bench.stream import Stream

Run = dict[str, Any]

_TITLES = {
    "ttft": "To first token",
    "tpot": "Per output token",
    "itl": "Between tokens",
    "e2el": "Whole request",
}
_SHOWN_ERRORS = 5
_BUSY_CLIENT = 0.9


def latencies_ms(stream: Stream) -> dict[str, list[float]]:
    """A successful request's samples of each metric. One token gives no tpot and no itl."""
    assert stream.ended is not None
    times, later_tokens = stream.token_times, stream.output_tokens - 1
    return {
        "ttft": [1000 * (times[0] - stream.sent)],
        "tpot": [1000 * (stream.ended - times[0]) / later_tokens] if later_tokens > 0 else [],
        "itl": [1000 * (later - earlier) for earlier, later in itertools.pairwise(times)],
        "e2el": [1000 * (stream.ended - stream.sent)],
    }


def summarize(
    streams: Sequence[Stream],
    seconds: float,
    percentiles: Sequence[float],
    goals_ms: Mapping[str, float],
) -> Run:
    """A run's figures. A failed request adds to the duration, and to no count of tokens."""
    good = [stream for stream in streams if stream.error is None]
    latencies = [latencies_ms(stream) for stream in good]
    within_goals = sum(
        all(value <= limit for name, limit in goals_ms.items() for value in request[name])
        for request in latencies
    )
    inputs = sum(stream.usage.get("prompt_tokens", 0) for stream in good)
    outputs = sum(stream.output_tokens for stream in good)
    run: Run = {
        "duration": seconds,
        "completed": len(good),
        "failed": len(streams) - len(good),
        "errors": dict(Counter(stream.error for stream in streams if stream.error).most_common()),
        "without_usage": sum("completion_tokens" not in stream.usage for stream in good),
        "total_input_tokens": inputs,
        "total_cached_tokens": sum(stream.usage.get("cached_tokens", 0) for stream in good),
        "total_output_tokens": outputs,
        "request_throughput": len(good) / seconds,
        "request_goodput": within_goals / seconds if goals_ms else None,
        "output_throughput": outputs / seconds,
        "total_token_throughput": (inputs + outputs) / seconds,
    }
    for metric in _TITLES:
        values = np.array([value for request in latencies for value in request[metric]])
        names = ["mean", "std", "median", *map(_label, percentiles)]
        figures = [None] * len(names)
        if len(values):
            figures = [values.mean(), values.std(), *np.percentile(values, [50, *percentiles])]
        for name, figure in zip(names, figures, strict=True):
            run[f"{name}_{metric}_ms"] = None if figure is None else float(figure)
    if last_turn := max(stream.turn for stream in streams):
        run["median_ttft_ms_by_turn"] = [_median_ttft(good, turn) for turn in range(last_turn + 1)]
    return run


def _median_ttft(streams: Sequence[Stream], turn: int) -> float | None:
    values = [latencies_ms(stream)["ttft"][0] for stream in streams if stream.turn == turn]
    return float(np.median(values)) if values else None


def details(run: Run, streams: Sequence[Stream]) -> Run:
    """The lists that --save-detailed adds, with an item for each request. Times are in seconds.

    As in vLLM, `errors` is one of the lists, and a failed request has zeros for its figures.
    """
    nothing: dict[str, list[float]] = {"ttft": [0.0], "itl": [], "e2el": [0.0]}
    times = [nothing if stream.error else latencies_ms(stream) for stream in streams]
    start = min(stream.sent for stream in streams)
    return {
        "conversation_ids": [stream.conversation for stream in streams],
        "turns": [stream.turn for stream in streams],
        "input_lens": [stream.usage.get("prompt_tokens", 0) for stream in streams],
        "cached_lens": [stream.usage.get("cached_tokens", 0) for stream in streams],
        "output_lens": [0 if stream.error else stream.output_tokens for stream in streams],
        "start_times": [stream.sent - start for stream in streams],
        "ttfts": [request["ttft"][0] / 1000 for request in times],
        "itls": [[ms / 1000 for ms in request["itl"]] for request in times],
        "latencies": [request["e2el"][0] / 1000 for request in times],
        "generated_texts": [stream.text for stream in streams],
        "errors": [stream.error or "" for stream in streams],
        "error_counts": run["errors"],
    }


def load_label(run: Run) -> str:
    parts = [f"concurrency {run['max_concurrency']}"] if run["max_concurrency"] else []
    parts += [f"{run['request_rate']:g} requests/s"] if run["request_rate"] else []
    return ", ".join(parts) or "all at once"


def format_run(run: Run, metrics: Sequence[str], percentiles: Sequence[float]) -> str:
    lines = [
        f"Load        {load_label(run)}",
        f"Requests    {run['completed']:,} completed, {run['failed']:,} failed, "
        f"in {run['duration']:.2f} s",
        f"Tokens      {run['total_input_tokens']:,} in ({run['total_cached_tokens']:,} cached), "
        f"{run['total_output_tokens']:,} out",
        f"Throughput  {run['request_throughput']:,.2f} requests/s, "
        f"{run['output_throughput']:,.1f} output tokens/s, "
        f"{run['total_token_throughput']:,.1f} tokens/s in all",
    ]
    if run["request_goodput"] is not None:
        lines.append(f"Goodput     {run['request_goodput']:,.2f} requests/s")
    if by_turn := run.get("median_ttft_ms_by_turn"):
        medians = " / ".join(_cell(median).strip() for median in by_turn)
        lines.append(
            f"Turns       {run['num_prompts']:,} conversations; median ttft by turn {medians} ms"
        )
    names = ["mean", "median", *map(_label, percentiles)]
    lines.append(f"\n{'Milliseconds':<24}" + "".join(f"{name:>12}" for name in names))
    for metric in metrics:
        cells = "".join(_cell(run[f"{name}_{metric}_ms"]) for name in names)
        lines.append(f"{f'{_TITLES[metric]} ({metric})':<24}{cells}")
    return "\n".join(lines + _notes(run)) + "\n"


def format_sweep(runs: Sequence[Run]) -> str:
    columns = {
        "output tok/s": "output_throughput",
        "requests/s": "request_throughput",
        "goodput": "request_goodput",
        "median ttft": "median_ttft_ms",
        "median tpot": "median_tpot_ms",
    }
    width = max(len(load_label(run)) for run in runs)
    lines = [" " * width + "".join(f" {title:>12}" for title in [*columns, "failed"])]
    for run in runs:
        cells = "".join(f" {_cell(run[key])}" for key in columns.values())
        lines.append(f"{load_label(run):<{width}}{cells} {run['failed']:>12,}")
    return "\n".join(lines)


def printable(text: str) -> str:
    """Escape control characters, so that a server's text cannot steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _notes(run: Run) -> list[str]:
    errors = list(run["errors"].items())
    notes = [f"{count:,} failed: {printable(error)}" for error, count in errors[:_SHOWN_ERRORS]]
    if others := sum(count for _, count in errors[_SHOWN_ERRORS:]):
        notes.append(f"{others:,} failed for other reasons")
    if run["without_usage"]:
        notes.append(
            f"{run['without_usage']:,} answers had no usage: each of their chunks counts as one "
            "token, and their prompts as none"
        )
    if run["client_cpu"] > _BUSY_CLIENT:
        notes.append(f"This client's core was {run['client_cpu']:.0%} busy: it may be the limit")
    return ["", *notes] if notes else []


def _label(percentile: float) -> str:
    return f"p{percentile:g}"


def _cell(value: float | None) -> str:
    return f"{'-' if value is None else f'{value:,.2f}':>12}"
