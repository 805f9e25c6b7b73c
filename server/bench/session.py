"""Performs the runs of one `nibble bench`, from finding the model to each run's figures."""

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
from nibble.server.bench import load, report
from nibble.server.bench.datasets import Dataset
from nibble.server.bench.stream import Stream


@dataclass
class Results:
    model: str
    runs: list[report.Run] = field(default_factory=list)
    streams: list[list[Stream]] = field(default_factory=list)  # one list for each run


async def measure(args: argparse.Namespace) -> Results:
    """Perform every run of the sweep, and print each one's figures as it ends."""
    chat = args.backend == "openai-chat" or (args.endpoint or "").endswith("/chat/completions")
    endpoint = args.endpoint or ("/v1/chat/completions" if chat else "/v1/completions")
    # All runs share one generator, so that none finds its prompts cached by the one before.
    rng = np.random.default_rng(args.seed % 2**64)
    sweep, dataset = _sweep(args), Dataset(args, chat, rng)
    async with load.open_session(_headers(args), args.timeout) as session:
        client = load.Client(_base_url(args), "/" + endpoint.lstrip("/"), session)
        listed = await client.first_model(args.ready_check_timeout_sec)
        if not (model := args.served_model_name or args.model or listed):
            raise ConfigError(f"{client.base_url}/v1/models lists no model; name one with --model")
        await dataset.connect(client, model)
        format = load.RequestFormat(chat, {"model": model} | _fields(args))
        if args.num_warmups:
            first_requests = [one[:1] for one in await dataset.take(args.num_warmups)]
            await _warm_up(client, load.Load(format, first_requests), sweep[0][0])
        results = Results(model)
        for concurrency, rate, count in sweep:
            arrivals = load.arrival_times(count, rate, args.burstiness, rng)
            work = load.Load(format, await dataset.take(count))
            arrivals = arrivals[: len(work.conversations)]
            run, streams = await _run(args, client, work, arrivals, concurrency)
            run["request_rate"] = None if rate == math.inf else rate
            print(report.format_run(run, args.percentile_metrics, args.metric_percentiles))
            results.runs.append(run)
            results.streams.append(streams)
    return results


async def _run(
    args: argparse.Namespace,
    client: load.Client,
    work: load.Load,
    arrivals: Sequence[float],
    concurrency: int | None,
) -> tuple[report.Run, list[Stream]]:
    failures, total = itertools.count(1), sum(map(len, work.conversations))
    disable = args.disable_tqdm or None  # None draws the bar only on a terminal
    with tqdm(total=total, unit="request", disable=disable, leave=False) as bar:

        def on_end(stream: Stream) -> None:
            if stream.error:
                bar.set_postfix(failed=next(failures), refresh=False)
            bar.update()

        gc.freeze()  # a full collection would show up as a gap between tokens
        started, cpu_started = time.perf_counter(), time.thread_time()
        streams = await work.send(client, arrivals, concurrency, on_end)
        seconds, cpu_seconds = time.perf_counter() - started, time.thread_time() - cpu_started
        gc.unfreeze()
    run = {"num_prompts": len(arrivals), "max_concurrency": concurrency}
    figures = report.summarize(streams, seconds, args.metric_percentiles, dict(args.goodput))
    return run | figures | {"client_cpu": cpu_seconds / seconds}, streams


async def _warm_up(client: load.Client, work: load.Load, concurrency: int | None) -> None:
    streams = await work.send(client, [0.0] * len(work.conversations), concurrency, lambda _: None)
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
