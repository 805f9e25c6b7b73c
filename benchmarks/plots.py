"""Plots the results of moe.py, as docs/performance.md shows them, and those of throughput.py.

python -m benchmarks.plots [--moe FILE] [--engine FILE] [--out docs]
"""

import argparse
import json
from itertools import groupby
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.lib.common import Row


def plot_moe(result: Row) -> Figure:
    figure = Figure((11, 3.2), layout="constrained")
    shapes = [(name, list(rows)) for name, rows in groupby(result["rows"], lambda r: r["shape"])]
    panels = figure.subplots(1, len(shapes), sharey=True, squeeze=False)[0]
    for axes, (shape, rows) in zip(panels, shapes, strict=True):
        for format, group in groupby(rows, lambda row: row["format"]):
            tokens, speedups = zip(*((row["tokens"], row["speedup"]) for row in group), strict=True)
            axes.plot(tokens, speedups, marker="o", markersize=4, label=format)
        axes.axhline(1, color="grey", linewidth=1)
        axes.set(title=shape, xscale="log", xlabel="tokens")
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("speed-up over the fastest peer")
    panels[-1].legend()
    return figure


def plot_engine(result: Row) -> Figure:
    figure = Figure((9, 3.6), layout="constrained")
    models = list(dict.fromkeys(row["model"] for row in result["rows"]))
    for axes, model in zip(figure.subplots(1, len(models), squeeze=False)[0], models, strict=True):
        for engine in (e for e in result["engines"] if e["model"] == model and e.get("curve")):
            curve = sorted((int(streams), rate) for streams, rate in engine["curve"].items())
            points = [(rate / streams, rate) for streams, rate in curve]
            axes.plot(*zip(*points, strict=True), marker="o", markersize=4, label=engine["engine"])
            if engine["engine"] == "nibble":
                for (streams, _), point in zip(curve, points, strict=True):
                    axes.annotate(str(streams), point, (4, 4), textcoords="offset points", size=8)
        axes.set(title=model, xlabel="tokens/s for each stream", ylabel="tokens/s in all")
        axes.set(yscale="log", xlim=(0, None))
        axes.grid(alpha=0.3)
        axes.legend()
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--moe", type=Path, metavar="FILE")
    parser.add_argument("--engine", type=Path, metavar="FILE")
    parser.add_argument("--out", type=Path, default=Path("docs"), metavar="FOLDER")
    args = parser.parse_args()
    for name, path, plot in (("moe", args.moe, plot_moe), ("engine", args.engine, plot_engine)):
        if path:
            plot(json.loads(path.read_text())).savefig(args.out / f"{name}.png", dpi=110)


if __name__ == "__main__":
    main()
