"""The flags of `nibble bench`, named as in vLLM's benchmarks where those have the same thing."""

import argparse
import json
import math
from collections.abc import Callable
from typing import Any

METRICS = ("ttft", "tpot", "itl", "e2el")
# These would take away abbreviations that an earlier release accepted, such as --save.
NEWER_FLAGS = ("--disable-shuffle", "--max-turns", "--no-oversample", "--save-detailed")


def add_arguments(group: Callable[[str], Callable[..., object]]) -> None:
    """Add the flags. `group` starts a section of the help, and returns its `add_argument`."""
    add = group("server")
    # With this, a `vllm bench serve` line needs only its first word changed.
    add("mode", nargs="?", choices=["serve"], help=argparse.SUPPRESS)
    _add_server(add)
    _add_load(group("load (a list such as 1,8,64 is a sweep)"))
    _add_prompts(group("prompts"))
    _add_results(group("results"))


def _add_server(add: Callable[..., object]) -> None:
    add("--base-url", help="in place of --host and --port")
    add("--host", default="127.0.0.1", help="default %(default)s")
    add("--port", type=_number(int, 1, 65535), default=8000, help="default %(default)s")
    add("--backend", choices=["openai", "vllm", "openai-chat"], default="openai")
    add("--endpoint", help="default /v1/completions, or /v1/chat/completions for openai-chat")
    add("--model", help="default: the first that the server lists")
    add("--served-model-name", help="the name to send, where it differs from --model")
    add("--api-key", help="default $OPENAI_API_KEY")
    add("--header", nargs="+", action="extend", type=_header, default=[], metavar="NAME=VALUE")
    add("--timeout", type=_positive, default=600.0, help="seconds of silence that fail a request")
    add("--ready-check-timeout-sec", type=_number(float, 0), default=0.0, help="wait for a server")


def _add_load(add: Callable[..., object]) -> None:
    add("--num-prompts", type=_list(_count), default=[1000], help="for all runs, or one for each")
    add("--max-concurrency", type=_list(_count), default=[None], help="default: no limit")
    add("--request-rate", type=_list(_positive), default=[math.inf], help="per second; default inf")
    add("--burstiness", type=_positive, default=1.0, help="1 is Poisson; less is burstier")
    add("--num-warmups", type=_number(int, 0), default=0, help="requests that are not measured")
    add("--seed", type=int, default=0, help="of prompts and arrivals")


def _add_prompts(add: Callable[..., object]) -> None:
    add("--dataset-name", choices=["random", "prefix_repetition", "custom", "sharegpt"])
    add("--dataset-path", help="a ShareGPT file, or JSONL with `prompt` or `messages` on each line")
    add("--disable-shuffle", action="store_true", help="take ShareGPT's conversations in order")
    add("--no-oversample", action="store_true", help="never repeat a file's prompts within a run")
    add(
        "--max-turns",
        type=_count,
        default=2,
        help="messages in a conversation, the user's and the assistant's: 6 makes three requests",
    )
    add("--input-len", "--random-input-len", type=_count, default=1024, help="default %(default)s")
    add(
        "--output-len",
        "--random-output-len",
        "--prefix-repetition-output-len",
        "--custom-output-len",
        "--sharegpt-output-len",
        type=_count,
        help="default 128; for a file, the length that it gives, or else 256",
    )
    add("--random-range-ratio", type=_number(float, 0, 1), default=0.0, help="lengths vary by this")
    add("--random-prefix-len", type=_number(int, 0), default=0, help="tokens that all share")
    add("--prefix-repetition-prefix-len", type=_count, default=256)
    add("--prefix-repetition-suffix-len", type=_count, default=256)
    add("--prefix-repetition-num-prefixes", type=_count, default=10)
    add("--tokenizer", help="the source of random words, and of ShareGPT's lengths")
    add("--trust-remote-code", action="store_true")
    add("--skip-tokenizer-init", action="store_true", help="send token ids instead of text")
    add("--vocab-size", type=_count, default=256, help="those ids are below it; default 256")
    add("--ignore-eos", action=argparse.BooleanOptionalAction, help="default: on, but for a file")
    add("--temperature", type=_number(float, 0, 1e6))
    add("--top-p", type=_number(float, 0, 1))
    add("--top-k", type=int)
    add("--extra-body", type=_json_object, default={}, help="JSON fields to add to each request")


def _add_results(add: Callable[..., object]) -> None:
    add("--goodput", nargs="+", action="extend", type=_goal, default=[], metavar="METRIC:MS")
    add("--percentile-metrics", type=_list(_metric), default=list(METRICS))
    add("--metric-percentiles", type=_list(_number(float, 0, 100)), default=[90.0, 99.0])
    add("--save-result", action="store_true", help="write JSON, under a name with the date")
    add("--save-detailed", action="store_true", help="add each request's times and text to it")
    add("--result-filename", "--json", metavar="FILE", help="write JSON to this file")
    add("--result-dir", default=".")
    add("--plot", metavar="FILE", help="a .png, .svg or .pdf; needs matplotlib")
    add("--disable-tqdm", action="store_true", help="no progress bar")


def _number(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if low <= (value := kind(text)) <= high:
                return value
        except ValueError:
            pass
        what = "a whole number" if kind is int else "a number"
        limits = f"from {low:g} " + ("up" if high == math.inf else f"to {high:g}")
        raise argparse.ArgumentTypeError(f"{text!r} is not {what} {limits}")

    return parse


_count = _number(int, 1)
_positive = _number(float, 0.001)


def _list(parse: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: [parse(part.strip()) for part in text.split(",")]


def _metric(text: str) -> str:
    if text not in METRICS:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(METRICS)}")
    return text


def _goal(text: str) -> tuple[str, float]:
    name, _, limit = text.partition(":")
    if name not in ("ttft", "tpot", "e2el"):
        raise argparse.ArgumentTypeError(f"{text!r} is not ttft:MS, tpot:MS or e2el:MS")
    return name, _number(float, 0)(limit)


def _header(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name.strip() and equals and text.isprintable()):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE on one line")
    return name.strip(), value.strip()


def _json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object")
