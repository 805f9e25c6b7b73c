"""A picture of the runs. Only this file needs matplotlib."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nibble.server.bench.report import Run, latencies_ms, load_label
from nibble.server.bench.stream import Stream

_PANELS = {"ttft": "Time to first token", "itl": "Time between tokens"}


def draw(path: Path, title: str, runs: Sequence[Run], streams: Sequence[list[Stream]]) -> None:
    figure = Figure(figsize=(14, 4.5), layout="constrained")
    figure.suptitle(title, parse_math=False)
    tradeoff, *panels = figure.subplots(1, 3)
    for index, (run, its_streams) in enumerate(zip(runs, streams, strict=True)):
        color = f"C{index}"
        label = load_label(run) + (f" ({run['failed']} failed)" if run["failed"] else "")
        speed = 1000 / run["median_tpot_ms"] if run["median_tpot_ms"] else np.nan
        tradeoff.plot(speed, run["output_throughput"], "o", color=color, label=label)
        latencies = [latencies_ms(stream) for stream in its_streams if stream.error is None]
        for axes, metric in zip(panels, _PANELS, strict=True):
            _distribution(axes, [ms for request in latencies for ms in request[metric]], color)
    tradeoff.set(
        title="Throughput against speed",
        xlabel="Tokens/s of one stream (median)",
        ylabel="Output tokens/s in all",
        xlim=(0, 1.05 * tradeoff.get_xlim()[1]),
        ylim=(0, 1.05 * tradeoff.get_ylim()[1]),
    )
    tradeoff.legend()
    for axes, name in zip(panels, _PANELS.values(), strict=True):
        axes.set(title=name, xlabel="Milliseconds", ylabel="Percentile")
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    figure.savefig(path)


def _distribution(axes: Axes, values: list[float], color: str) -> None:
    if values:
        percentiles = np.linspace(0, 100, 501)
        axes.plot(np.percentile(values, percentiles), percentiles, color=color)
        axes.set_xscale("symlog", linthresh=1)
