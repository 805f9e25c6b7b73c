"""Times `nibble serve` over HTTP with random weights: start-up, streaming, and latency under load.

    python -m benchmarks.serving.streaming [--model FOLDER] [--start-only] [--json FILE]

By default it writes Qwen3-30B-A3B in NVFP4, 18 GB, to the temporary folder. A FOLDER without
weights needs only a config. docs/performance.md has the method.
"""

import argparse
import contextlib
import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from benchmarks.lib.common import Row, write_json
from benchmarks.lib.models import MODELS
from benchmarks.lib.random_files import cached_share, write_checkpoint, write_tokenizer
from nibble.engine.checkpoint.config_json import read_config

NIBBLE = [sys.executable, "-m", "nibble.server"]
PROMPT, OUTPUT = 128, 128


def prepare(model: Path | None, scratch: Path) -> Path:
    if model and any(model.glob("*.safetensors")):
        return model
    if model:
        shutil.copytree(model, scratch)
    else:
        scratch.mkdir()
        write_checkpoint(scratch, MODELS["qwen3-30b-nvfp4"])
    write_tokenizer(scratch, read_config(scratch)["vocab_size"])
    return scratch


@contextlib.contextmanager
def server(folder: Path, cache: str) -> Iterator[tuple[str, Row]]:
    """Start a server, and provide its address and its start-up figures.

    Those are the seconds from the command to a chat's first token, and the share of the weights
    that the page cache held before.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    weights = sorted(folder.glob("*.safetensors"))
    command = [*NIBBLE, "serve", str(folder), "--port", str(port)]
    command += [] if weights else ["--load-format", "dummy"]
    caches = {"TRITON_CACHE_DIR": f"{cache}/triton", "CUDA_CACHE_PATH": f"{cache}/cuda"}
    caches |= {"XDG_CACHE_HOME": cache}
    held = cached_share(weights) if weights else None
    url, began = f"http://127.0.0.1:{port}", time.perf_counter()
    process = subprocess.Popen(command, env=os.environ | caches, stdout=sys.stderr)
    chat = [{"role": "user", "content": " word" * PROMPT}]
    body = json.dumps({"messages": chat, "max_tokens": 1}).encode()
    request = urllib.request.Request(
        f"{url}/v1/chat/completions", body, {"content-type": "application/json"}
    )
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        while True:
            try:
                opener.open(request).read()
                break
            except urllib.error.HTTPError as error:
                raise SystemExit(f"the server refused a chat: {error.read().decode()}") from None
            except OSError:
                pass  # it does not listen yet
            if process.poll() is not None or time.perf_counter() - began > 600:
                raise SystemExit("the server did not start")
            time.sleep(0.05)
        yield url, {"start_s": time.perf_counter() - began, "in_page_cache": held}
    finally:
        process.terminate()
        process.wait()


class Load:
    def __init__(self, url: str, vocab_size: int) -> None:
        self.options = ["--base-url", url, "--skip-tokenizer-init", "--vocab-size", vocab_size]
        self.seeds = itertools.count()  # new prompts each time, so that none is cached

    def run(self, *options: object) -> Row:
        with tempfile.NamedTemporaryFile(suffix=".json") as out:
            fixed = ["--temperature", 0, "--seed", next(self.seeds), "--json", out.name]
            command = [*NIBBLE, "bench", *map(str, [*self.options, *fixed, *options])]
            subprocess.run(
                command, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
            return json.loads(Path(out.name).read_text())["runs"][0]

    def decode(self, streams: int) -> Row:
        """Decode throughput as in throughput.py: from a run's time less that of a shorter one."""

        def best(output: int) -> Row:
            sizes = "--num-prompts", streams, "--input-len", PROMPT, "--output-len", output
            return max(
                (self.run(*sizes) for _ in range(2)), key=lambda run: run["output_throughput"]
            )

        whole, quarter = best(OUTPUT), best(OUTPUT // 4)
        seconds = whole["duration"] - quarter["duration"]
        return {
            "decode_tokens_per_s": streams * (OUTPUT - OUTPUT // 4) / seconds,
            "with_prefill_tokens_per_s": whole["output_throughput"],
        }

    def arrivals(self) -> Row:
        """Latencies under Poisson arrivals, with prompts from 400 to 7,800 tokens."""
        sizes = "--input-len", 4096, "--output-len", 256, "--random-range-ratio", 0.9
        run = self.run("--request-rate", 5, "--num-prompts", 50, *sizes)
        return {key: run[key] for key in run if key.startswith(("median_", "p99_"))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", type=Path, metavar="FOLDER")
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--start-only", action="store_true", help="put no load on the server")
    args = parser.parse_args()
    result: Row = {}

    def record(**figures: object) -> None:
        result.update(figures)
        write_json(args.json, result)
        print(json.dumps(figures), flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        began = time.perf_counter()
        folder, cache = prepare(args.model, Path(scratch, "model")), f"{scratch}/cache"
        size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
        record(file_bytes=size, preparing_s=time.perf_counter() - began)
        with server(folder, cache) as (_, start):
            record(**{f"cold_{key}": value for key, value in start.items()})
        with server(folder, cache) as (url, start):
            record(**{f"warm_{key}": value for key, value in start.items()})
            if not args.start_only:
                load, streams = Load(url, read_config(folder)["vocab_size"]), {}
                for count in (1, 32, 256):
                    streams[count] = load.decode(count)
                    record(streams=streams)
                record(arrivals=load.arrivals())


if __name__ == "__main__":
    main()
