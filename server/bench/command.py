"""The `nibble bench` command: runs the benchmark, and writes its JSON and its plot."""

import argparse
import asyncio
import contextlib
import importlib.util
import json
import os
import resource
from collections.abc import Callable
from datetime import datetime
from pathlib import Path

from nibble.engine.errors import ConfigError


def run(args: argparse.Namespace) -> int:
    """Run the benchmark and return the exit code, which is 1 if any request failed."""
    from nibble.server.bench import report, session  # aiohttp and numpy would slow --help

    started = datetime.now()
    json_path, plot_path = _json_path(args, started), _plot_path(args)
    _allow_many_sockets()
    with asyncio.Runner(loop_factory=_fast_loop()) as runner:
        results = runner.run(session.measure(args))
    if len(results.runs) > 1:
        print(report.format_sweep(results.runs))
    if json_path:
        head = {"date": started.isoformat(timespec="seconds"), "model_id": results.model}
        runs = results.runs
        if args.save_detailed:
            pairs = zip(runs, results.streams, strict=True)
            runs = [run | report.details(run, streams) for run, streams in pairs]
        only_run = runs[0] if len(runs) == 1 else {}  # vLLM's tools look at the top level
        json_path.write_text(json.dumps(head | only_run | {"runs": runs}, indent=2) + "\n")
        print(f"Wrote {json_path}")
    if plot_path:
        from nibble.server.bench import plot

        plot.draw(plot_path, report.printable(results.model), results.runs, results.streams)
        print(f"Wrote {plot_path}")
    return int(any(run["failed"] for run in results.runs))


def _json_path(args: argparse.Namespace, started: datetime) -> Path | None:
    if not (args.result_filename or args.save_result or args.save_detailed):
        return None
    return _writable(args.result_dir, args.result_filename or f"bench-{started:%Y%m%d-%H%M%S}.json")


def _plot_path(args: argparse.Namespace) -> Path | None:
    if not args.plot:
        return None
    if Path(args.plot).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ConfigError(f"--plot {args.plot} must end in .png, .svg or .pdf")
    if not importlib.util.find_spec("matplotlib"):
        raise ConfigError("--plot needs matplotlib: pip install matplotlib")
    return _writable(args.result_dir, args.plot)


def _writable(folder: str, name: str) -> Path:
    """The path of an output file. It is checked before the runs, so that no result is lost."""
    path = Path(os.path.expanduser(folder)) / Path(os.path.expanduser(name))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error}") from None
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ConfigError(f"cannot write {path}: it is a folder, or read-only")
    return path


def _allow_many_sockets() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _fast_loop() -> Callable[[], asyncio.AbstractEventLoop] | None:
    try:
        import uvloop  # uvicorn brings it, on the platforms that have it
    except ImportError:
        return None
    return uvloop.new_event_loop
