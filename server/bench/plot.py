"""Plots the runs of `nibble bench`. Only this file needs matplotlib."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from nibble.server.bench.report import Run, latencies_ms, load_label
from nibble.server.bench.stream import Stream

_PANELS = {"ttft": "Time to first token", "itl": "Inter-token latency"}
_SHORTEST_MS = 0.1  # Chunks that arrive together are 0 ms apart, which a log axis cannot show.


def draw(path: Path, title: str, runs: Sequence[Run], streams: Sequence[list[Stream]]) -> None:
    """Plot throughput against the speed of one stream, and each run's latency distributions."""
    figure = Figure(figsize=(14, 5), layout="constrained")
    figure.suptitle(title, parse_math=False)
    tradeoff, *panels = figure.subplots(1, 3)
    _plot_tradeoff(tradeoff, runs)
    latencies = [[latencies_ms(one) for one in run if one.error is None] for run in streams]
    for axes, (metric, name) in zip(panels, _PANELS.items(), strict=True):
        axes.set(title=name, xlabel="Milliseconds", ylabel="Percentile")
        _plot_percentiles(axes, [[ms for one in run for ms in one[metric]] for run in latencies])
    for axes in figure.axes:
        axes.grid(alpha=0.3)
        axes.xaxis.set_major_formatter(FuncFormatter(_plain_number))
        axes.yaxis.set_major_formatter(FuncFormatter(_plain_number))
    figure.legend(loc="outside lower center", ncols=min(len(runs), 4), frameon=False)
    figure.savefig(path)


def _plot_tradeoff(axes: Axes, runs: Sequence[Run]) -> None:
    """A point for each run, joined in order of load. A sweep of rates has a line for each limit."""
    sweeps_rates = len({run["request_rate"] for run in runs}) > 1
    lines: dict[int | None, list[Run]] = {}
    for index, run in enumerate(runs):
        label = load_label(run) + (f" ({run['failed']} failed)" if run["failed"] else "")
        axes.plot(*_point(run), "o", color=f"C{index}", label=label, zorder=3)
        if run["median_tpot_ms"]:
            lines.setdefault(run["max_concurrency"] if sweeps_rates else None, []).append(run)
    load = "request_rate" if sweeps_rates else "max_concurrency"
    for line in lines.values():
        line.sort(key=lambda run: run[load] or math.inf)
        axes.plot(*zip(*map(_point, line), strict=True), color="grey", linewidth=1)
    axes.set(
        title="Throughput against speed",
        xlabel="Tokens/s of one stream (median)",
        ylabel="Output tokens/s in all",
        xlim=(0, 1.05 * axes.get_xlim()[1]),
        ylim=(0, 1.05 * axes.get_ylim()[1]),
    )
    axes.locator_params(nbins=6)


def _point(run: Run) -> tuple[float, float]:
    speed = 1000 / run["median_tpot_ms"] if run["median_tpot_ms"] else math.nan
    return speed, run["output_throughput"]


def _plot_percentiles(axes: Axes, runs: Sequence[list[float]]) -> None:
    """A curve for each run, on a log axis if the values span more than a factor of ten."""
    percentiles = np.linspace(0, 100, 501)
    for index, values in enumerate(runs):
        if values:
            curve = np.percentile(values, percentiles).clip(_SHORTEST_MS)
            axes.plot(curve, percentiles, color=f"C{index}")
    low, high = axes.dataLim.intervalx
    if any(runs) and high > 10 * low:
        axes.set_xscale("log")
        multiples = (1,) if high > 3000 * low else (1, 3) if high > 100 * low else (1, 2, 5)
        axes.xaxis.set_major_locator(LogLocator(subs=multiples, numticks=12))
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_xlim(0, 1.05 * axes.get_xlim()[1])
        axes.locator_params(axis="x", nbins=6)


def _plain_number(value: float, _position: int) -> str:
    return f"{value:,.10g}"
