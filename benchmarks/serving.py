"""Times `nibble serve` over HTTP with random weights: start-up, streaming, and latency under load.

    python benchmarks/serving.py [--model FOLDER] [--json FILE]

FOLDER holds a config; the default is Qwen3-30B-A3B in NVFP4. docs/performance.md has the method.
"""

import argparse
import contextlib
import itertools
import json
import os
import shutil
import socket
import string
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from common import Row, write_json
from models import write_folder
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

NIBBLE = [sys.executable, "-m", "nibble.server"]
PROMPT, OUTPUT = 128, 128


def add_tokenizer(folder: Path, size: int) -> None:
    """A byte-level one of the model's size, so that the server detokenizes as it would for real."""
    words = ("Ġ" + "".join(word) for word in itertools.product(string.ascii_lowercase, repeat=4))
    tokens = itertools.chain(sorted(pre_tokenizers.ByteLevel.alphabet()), words)
    tokenizer = Tokenizer(models.BPE(dict(zip(tokens, range(size), strict=False)), []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')


@contextlib.contextmanager
def server(folder: Path, cache: str) -> Iterator[tuple[str, float]]:
    """Its address, and the seconds from the command to the first token."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, began = f"http://127.0.0.1:{port}", time.perf_counter()
    command = [*NIBBLE, "serve", str(folder), "--load-format", "dummy", "--port", str(port)]
    process = subprocess.Popen(
        command, env=os.environ | {"TRITON_CACHE_DIR": cache}, stdout=sys.stderr
    )
    body = json.dumps({"prompt": [1000] * PROMPT, "max_tokens": 1}).encode()
    request = urllib.request.Request(
        f"{url}/v1/completions", body, {"content-type": "application/json"}
    )
    try:
        while True:
            with contextlib.suppress(ConnectionError, urllib.error.URLError):
                urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read()
                break
            if process.poll() is not None or time.perf_counter() - began > 600:
                raise SystemExit("the server did not start")
            time.sleep(0.05)
        yield url, time.perf_counter() - began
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
        """As in engine.py: the time for all new tokens less the time for a quarter of them."""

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
        """Poisson arrivals, with prompts from 400 to 7,800 tokens."""
        sizes = "--input-len", 4096, "--output-len", 256, "--random-range-ratio", 0.9
        run = self.run("--request-rate", 5, "--num-prompts", 50, *sizes)
        return {key: run[key] for key in run if key.startswith(("median_", "p99_"))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", type=Path, metavar="FOLDER")
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, cache = Path(scratch, "model"), f"{scratch}/cache"
        shutil.copytree(args.model or write_folder("qwen3-30b-nvfp4"), folder)
        vocab_size = json.loads((folder / "config.json").read_text())["vocab_size"]
        add_tokenizer(folder, vocab_size)
        with server(folder, cache) as (_, cold):
            result: Row = {"cold_start_s": cold}
        with server(folder, cache) as (url, warm):
            load = Load(url, vocab_size)
            result["warm_start_s"] = warm
            result["streams"] = {streams: load.decode(streams) for streams in (1, 32, 256)}
            result["arrivals"] = load.arrivals()
    write_json(args.json, result)
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
