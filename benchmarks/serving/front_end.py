"""Measures how many tokens `nibble serve` can stream, with stubs in place of the replicas.

    python -m benchmarks.serving.front_end [--api-server-count N] [--replicas N] [--streams N]

By default, eight replicas each give 256 chats a token every 13 ms: 157,000 a second. All else is
real: HTTP, templates, tokenizing, routing, detokenizing, parsers and metrics. A front end that
falls behind merges tokens into fewer chunks. The CPU times tell how many cores a rate needs.
"""

import argparse
import asyncio
import contextlib
import json
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import uvloop

from benchmarks.lib.common import Row, write_json
from benchmarks.lib.live_server import Served, announced_port

MARK = b"~"  # The text of the stubs' token. Nothing else in a response has it.
PROMPT_TOKENS, OUTPUT_TOKENS = 1024, 1024
_STUBBED = "from benchmarks.serving.stub_replica import serve; serve()"


@contextlib.contextmanager
def stub_server(folder: Path, step_seconds: float, *flags: Any) -> Iterator[Served]:
    """Start a server on stubs, which logs to `folder / "log"`. The result also has `process`."""
    from benchmarks.lib.tiny import EOS, VOCAB_SIZE, write_tokenizer

    write_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "eos_token_id": EOS}))
    script = {"token": MARK[0], "step_seconds": step_seconds, "vocab_size": VOCAB_SIZE}
    line = [folder, "--port", 0, "--hf-overrides", json.dumps(script), *flags]
    with (folder / "log").open("w") as log:
        command = [sys.executable, "-c", _STUBBED, *map(str, line)]
        process = subprocess.Popen(command, stderr=log, cwd=Path(__file__).parents[2])
    try:
        served = Served(announced_port(process, folder / "log"))
        served.process = process
        with served.http:
            yield served
    finally:
        process.terminate()
        process.wait()


class _Chats(asyncio.Protocol):
    """A connection that streams one chat after another, and only counts what it reads."""

    def __init__(self, counts: Any) -> None:
        self._counts = counts

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self._ask(random.randint(1, OUTPUT_TOKENS))  # so that the chats do not all end together

    def data_received(self, data: bytes) -> None:
        self._counts[0] += data.count(MARK)
        self._counts[1] += data.count(b"data: ")
        if data.endswith(b"0\r\n\r\n"):
            self._ask(OUTPUT_TOKENS)

    def _ask(self, max_tokens: int) -> None:
        chat = [{"role": "user", "content": os.urandom(PROMPT_TOKENS // 2).hex()}]
        body = json.dumps({"messages": chat, "max_tokens": max_tokens, "stream": True})
        head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}"
        self._transport.write(f"{head}\r\n\r\n{body}".encode())


def _load(port: int, streams: int, counts: Any) -> None:
    async def run() -> None:
        loop = asyncio.get_running_loop()
        for _ in range(streams):
            await loop.create_connection(partial(_Chats, counts), "127.0.0.1", port)
        await asyncio.Event().wait()

    uvloop.run(run())


def measure(served: Served, streams: int, num_loaders: int, seconds: float) -> Row:
    main = psutil.Process(served.process.pid)
    others = [each for each in main.children() if "stub_replica" not in each.cmdline()]
    context = multiprocessing.get_context("spawn")
    counts = [context.RawArray("q", 2) for _ in range(num_loaders)]
    loaders = [
        context.Process(target=_load, args=(served.port, len(range(i, streams, num_loaders)), own))
        for i, own in enumerate(counts)
    ]

    def read() -> list[float]:
        cpu = [sum(sum(p.cpu_times()[:2]) for p in group) for group in ([main], others)]
        return [time.monotonic(), *map(sum, zip(*counts, strict=True)), *cpu]

    for loader in loaders:
        loader.start()
    try:
        while not all(own[0] for own in counts) and all(each.is_alive() for each in loaders):
            time.sleep(0.1)
        time.sleep(seconds / 2)
        before = read()
        time.sleep(seconds)
        elapsed, tokens, chunks, *cpu = (b - a for a, b in zip(before, read(), strict=True))
    finally:
        for loader in loaders:
            loader.terminate()
            loader.join()
    return {
        "tokens_per_s": tokens / elapsed,
        "tokens_per_chunk": tokens / chunks,
        "main_us_per_token": 1e6 * cpu[0] / tokens,  # It is the API server, if there is only one.
        "api_servers_us_per_token": 1e6 * cpu[1] / tokens,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--api-server-count", type=int, default=8)
    parser.add_argument("--replicas", type=int, default=8)
    parser.add_argument("--streams", type=int, default=2048, help="on all replicas together")
    parser.add_argument("--step-ms", type=float, default=13)
    parser.add_argument("--load-processes", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()
    flags = "-dp", args.replicas, "--api-server-count", args.api_server_count
    with (
        tempfile.TemporaryDirectory() as folder,
        stub_server(Path(folder), args.step_ms / 1e3, *flags) as served,
    ):
        result = {"offered_tokens_per_s": 1e3 * args.streams / args.step_ms}
        result |= measure(served, args.streams, args.load_processes, args.seconds)
    write_json(args.json, result)
    print(json.dumps({name: round(value, 2) for name, value in result.items()}))


if __name__ == "__main__":
    main()
