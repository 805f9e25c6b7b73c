"""The runs of one `nibble bench`, from finding the model to each run's figures."""

import argparse
import gc
import itertools
import math
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from tqdm import tqdm

from nibble.engine.errors import ConfigError
from nibble.server.bench import load, prompts, report
from nibble.server.bench.prompts import Sample, Vocabulary
from nibble.server.bench.stream import Stream


@dataclass
class Results:
    model: str
    runs: list[report.Run] = field(default_factory=list)
    streams: list[list[Stream]] = field(default_factory=list)  # of each run


async def measure(args: argparse.Namespace) -> Results:
    """Prints each run's figures as it ends."""
    chat = args.backend == "openai-chat" or (args.endpoint or "").endswith("/chat/completions")
    endpoint = args.endpoint or ("/v1/chat/completions" if chat else "/v1/completions")
    sweep, source = _sweep(args), _source(args, chat)
    async with load.open_session(_headers(args), args.timeout) as session:
        target = load.Target(_base_url(args), "/" + endpoint.lstrip("/"), session)
        listed = await target.first_model(args.ready_check_timeout_sec)
        if not (model := args.served_model_name or args.model or listed):
            raise ConfigError(f"{target.base_url}/v1/models lists no model; name one with --model")
        source = source or await _common_words(target, model)
        fields = {"model": model} | _fields(args)
        # One generator for all, so that no run finds its prompts cached by the one before.
        rng = np.random.default_rng(args.seed % 2**64)

        def bodies(count: int) -> list[bytes]:
            samples = prompts.make_samples(args, source, count, rng)
            return [load.request_body(sample, chat, fields) for sample in samples]

        if args.num_warmups:
            await _warm_up(target, bodies(args.num_warmups), sweep[0][0])
        results = Results(model)
        for concurrency, rate, count in sweep:
            arrivals = load.arrival_times(count, rate, args.burstiness, rng)
            run, streams = await _run(args, target, bodies(count), arrivals, concurrency)
            run["request_rate"] = None if rate == math.inf else rate
            print(report.format_run(run, args.percentile_metrics, args.metric_percentiles))
            results.runs.append(run)
            results.streams.append(streams)
    return results


async def _run(
    args: argparse.Namespace,
    target: load.Target,
    bodies: Sequence[bytes],
    arrivals: Sequence[float],
    concurrency: int | None,
) -> tuple[report.Run, list[Stream]]:
    failures = itertools.count(1)
    with tqdm(total=len(bodies), unit="request", disable=args.disable_tqdm, leave=False) as bar:

        def on_end(stream: Stream) -> None:
            if stream.error:
                bar.set_postfix(failed=next(failures), refresh=False)
            bar.update()

        gc.freeze()  # a full collection would show up as a gap between tokens
        started, cpu_started = time.perf_counter(), time.thread_time()
        streams = await load.drive(target, bodies, arrivals, concurrency, on_end)
        seconds, cpu_seconds = time.perf_counter() - started, time.thread_time() - cpu_started
        gc.unfreeze()
    run = {"num_prompts": len(bodies), "max_concurrency": concurrency}
    figures = report.summarize(streams, seconds, args.metric_percentiles, dict(args.goodput))
    return run | figures | {"client_cpu": cpu_seconds / seconds}, streams


async def _warm_up(target: load.Target, bodies: Sequence[bytes], concurrency: int | None) -> None:
    streams = await load.drive(target, bodies, [0.0] * len(bodies), concurrency, lambda _: None)
    if errors := [stream.error for stream in streams if stream.error]:
        first = report.printable(errors[0])
        print(f"{len(errors)} of {len(streams)} warm-up requests failed: {first}", file=sys.stderr)


def _sweep(args: argparse.Namespace) -> list[tuple[int | None, float, int]]:
    """Each run's concurrency, rate and number of requests."""
    loads = list(itertools.product(args.max_concurrency, args.request_rate))
    counts = args.num_prompts * len(loads) if len(args.num_prompts) == 1 else args.num_prompts
    if len(counts) != len(loads):
        raise ConfigError(
            f"--num-prompts has {len(counts)} values for {len(loads)} run(s); give one, or one each"
        )
    return [(*its_load, count) for its_load, count in zip(loads, counts, strict=True)]


def _source(args: argparse.Namespace, chat: bool) -> Vocabulary | list[Sample] | None:
    if args.dataset_name and (args.dataset_name == "custom") != bool(args.dataset_path):
        raise ConfigError("--dataset-name custom and --dataset-path FILE go together")
    if args.dataset_path:
        return prompts.read_samples(args.dataset_path, args.output_len, chat)
    if args.skip_tokenizer_init:
        if chat:
            raise ConfigError("--skip-tokenizer-init sends token ids, which need --backend openai")
        return Vocabulary(words=(), num_ids=args.vocab_size)
    if args.tokenizer:
        return prompts.tokenizer_vocabulary(args.tokenizer, args.trust_remote_code)
    return None


async def _common_words(target: load.Target, model: str) -> Vocabulary:
    words = Vocabulary().words
    count = await target.count_tokens(model, "".join(words))
    return Vocabulary(words, count / len(words) if count else 1.0)


def _fields(args: argparse.Namespace) -> dict[str, Any]:
    ignore_eos = not args.dataset_path if args.ignore_eos is None else args.ignore_eos
    fields = {name: getattr(args, name) for name in ("temperature", "top_p", "top_k")}
    fields["ignore_eos"] = ignore_eos or None  # a strict server refuses the field itself
    return {name: value for name, value in fields.items() if value is not None} | args.extra_body


def _headers(args: argparse.Namespace) -> dict[str, str]:
    key = (args.api_key or os.environ.get("OPENAI_API_KEY", "")).strip()
    if not key.isprintable():
        raise ConfigError("the API key holds a line break or another control character")
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return headers | {name.title(): value for name, value in args.header}


def _base_url(args: argparse.Namespace) -> str:
    host = f"[{args.host.strip('[]')}]" if ":" in args.host else args.host
    url = args.base_url or f"{host}:{args.port}"
    url = url if "://" in url else f"http://{url}"
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url.rstrip("/").removesuffix("/v1")  # as OpenAI's clients are given it
    except ValueError:
        pass
    raise ConfigError(f"{url!r} is not a server's address, such as http://127.0.0.1:8000")
