"""The `nibble` command. Each subcommand imports what it needs when it runs, so --help is quick."""

import argparse
import logging
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from nibble.configs.version import nibble_version
from nibble.engine import log
from nibble.engine.errors import NibbleError
from nibble.engine.launcher.signals import SignalWatcher

if TYPE_CHECKING:
    from nibble.server.cli.flags import ServeArgs

logger = logging.getLogger(__name__)


def _parse_serve_args(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> "ServeArgs":
    from nibble.server.cli.flags import parse

    args = parse(parser, arguments)
    log.configure(level=logging.getLevelNamesMapping().get(args.server.log_level or ""))
    for warning in args.warnings:
        logger.warning("%s", warning)
    return args


def serve(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> int:
    with SignalWatcher(sigterm_status=0) as signals:
        args = _parse_serve_args(parser, arguments)
        from nibble.server.cli.serve import run

        return run(args, signals)


def explain(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> int:
    from nibble.server.cli.explain import run

    return run(parser, arguments)


def check(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> int:
    parser.add_argument("--kernel-target", metavar="CARD", help="that card's kernels, on Hopper")
    card = parser.parse_args(arguments).kernel_target

    from nibble.engine.tools.check import check as check_kernels

    return 0 if check_kernels(lambda line: print(line, flush=True), kernel_target=card) else 1


def quantize(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> int:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name or a folder")
    parser.add_argument("out", metavar="OUT", help="the folder to write")
    parser.add_argument("--format", required=True, choices=["nvfp4", "mxfp4", "int4", "int8"])
    parser.add_argument("--revision", help="a branch, tag or commit of MODEL")
    args = parser.parse_args(arguments)

    with SignalWatcher():
        from nibble.engine.tools.quantize import quantize_checkpoint

        log.configure()
        quantize_checkpoint(args.model, args.out, args.format, revision=args.revision)
    return 0


def tune(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> int:
    """Run `nibble tune`, which takes the flags of `serve` so that it can reuse a launch line."""
    with SignalWatcher():
        args = _parse_serve_args(parser, arguments)
        from nibble.engine.tools.tune import tune as tune_tiles

        tune_tiles(args.engine)
    return 0


def parse_bench_args(
    parser: argparse.ArgumentParser, arguments: Sequence[str]
) -> argparse.Namespace:
    from nibble.server.bench import options
    from nibble.server.cli.flag_table import FlagTable

    table = FlagTable(parser, options.NEWER_FLAGS)
    options.add_arguments(table.group)
    return parser.parse_args([*map(table.normalize, arguments)])


def bench(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> int:
    from nibble.server.bench import command

    return command.run(parse_bench_args(parser, arguments)) or 0


Command = Callable[[argparse.ArgumentParser, Sequence[str]], int]
COMMANDS: dict[str, tuple[Command, str]] = {
    "serve": (serve, "Serve a model over the OpenAI API."),
    "explain": (explain, "Say which kernels a model would get, and whether it would fit."),
    "check": (check, "Run every kernel against its reference on this GPU, as a report to paste."),
    "quantize": (quantize, "Write a copy of a model with its experts quantized."),
    "tune": (tune, "Time tile sizes for a model on this GPU, and cache the fastest."),
    "bench": (bench, "Put load on any OpenAI-compatible server and measure it."),
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="nibble", description="An inference server for quantized mixture-of-experts models."
    )
    parser.add_argument("-v", "--version", action="version", version=nibble_version())
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    name = parser.parse_args(argv[:1]).command
    command, summary = COMMANDS[name]
    log.hide_progress_bars_if_redirected()
    try:
        return command(argparse.ArgumentParser(f"nibble {name}", description=summary), argv[1:])
    except NibbleError as error:
        print(f"nibble {name}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
