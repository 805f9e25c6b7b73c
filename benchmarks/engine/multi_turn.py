"""Times conversations whose history is three times the GPU's cache, with and without a host tier.

    python -m benchmarks.engine.multi_turn [--model NAME] [--vllm MOE_BACKEND] [--json FILE]

The weights are random. Conversations take turns in order, so that each has left the GPU's cache
when it returns. docs/offloading.md says what the figures mean.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from dataclasses import dataclass, fields
from itertools import cycle
from pathlib import Path
from typing import Any

from benchmarks.engine.engine_process import VLLM_VOCAB_SIZE
from benchmarks.lib.common import Row, prepare_vllm, write_json
from benchmarks.lib.models import MODELS, token_range

PAGE_SIZE = 16
_LONG_BF16 = {"dtype": "bfloat16", "max_position_embeddings": 131_072}


@dataclass(frozen=True)
class Load:
    conversations: int = 12
    history: int = 32_000  # tokens of each conversation before its first timed turn
    question: int = 128  # tokens that a turn adds
    answer: int = 256
    streams: int = 16  # that decode while conversations return
    stream_tokens: int = 1024
    turn_seconds: float = 0.5  # between the turns that come while the streams decode
    host_gib: float = 48.0

    @property
    def options(self) -> Row:
        return {
            "block_size": PAGE_SIZE,
            "num_gpu_blocks_override": self.conversations * self.history // 3 // PAGE_SIZE,
            "max_model_len": self.history + 4 * (self.question + self.answer),
            "max_num_seqs": self.streams + self.conversations,
            "enable_prefix_caching": True,
        }


class Conversations:
    """Random conversations on one engine, Nibble or vLLM."""

    def __init__(self, llm: Any, sampling_params: Any, token_ids: range, load: Load) -> None:
        self.llm, self.sampling_params, self.load = llm, sampling_params, load
        self._token_ids, self._random = token_ids, random.Random(0)
        self.histories = [self._text(load.history) for _ in range(load.conversations)]

    def generate(self, prompts: Sequence[list[int]], max_tokens: int) -> tuple[float, list[Any]]:
        params = self.sampling_params(
            max_tokens=max_tokens, temperature=0, ignore_eos=True, detokenize=False
        )
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        began = time.perf_counter()
        outputs = self.llm.generate(requests, params, use_tqdm=False)
        return time.perf_counter() - began, outputs

    def ask(self, history: list[int]) -> tuple[float, int]:
        """Return the seconds to a new question's first token, and the tokens that were cached."""
        seconds, (output,) = self.generate([history + self._text(self.load.question)], 1)
        return seconds, output.num_cached_tokens

    def first_tokens(self) -> Row:
        seconds, cached = zip(*map(self.ask, self.histories), strict=True)
        return {"first_token_s": statistics.median(seconds), "cached_tokens": min(cached)}

    def throughput(self, turns: int = 2) -> float:
        """Return the output tokens a second while all conversations want a turn at once."""
        total = 0.0
        for _ in range(turns):
            for history in self.histories:
                history += self._text(self.load.question)
            seconds, outputs = self.generate(self.histories, self.load.answer)
            total += seconds
            for history, output in zip(self.histories, outputs, strict=True):
                history += output.outputs[0].token_ids
        return turns * len(self.histories) * self.load.answer / total

    def streams_rate(self, returning: Iterator[list[int]]) -> float:
        """Return the tokens a second of short streams, while these conversations take turns."""
        load = self.load
        prompts = [self._text(load.question) for _ in range(load.streams)]
        with ThreadPoolExecutor(1) as pool:
            streams = pool.submit(self.generate, prompts, load.stream_tokens)
            for history in returning:
                seconds, _ = self.ask(history)
                if wait([streams], max(0.0, load.turn_seconds - seconds)).done:
                    break
        return load.streams * load.stream_tokens / streams.result()[0]

    def _text(self, length: int) -> list[int]:
        return self._random.choices(self._token_ids, k=length)


def measure(config: Row, load: Load, tier: bool, vllm_backend: str | None = None) -> Row:
    """Start one engine, and time the load on it."""
    options = load.options | ({"kv_offloading_size": load.host_gib} if tier else {})
    if vllm_backend:
        options["moe_backend"] = vllm_backend
    library = importlib.import_module("vllm" if vllm_backend else "nibble.engine")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        llm = library.LLM(folder, load_format="dummy", skip_tokenizer_init=True, **options)
        talk = Conversations(llm, library.SamplingParams, token_range(config), load)
        talk.first_tokens()
        result = talk.first_tokens() | {"output_tokens_per_s": talk.throughput()}
        if vllm_backend:  # Its `LLM` takes one call at a time.
            return result
        with llm:
            result["streams_beside_misses"] = talk.streams_rate(cycle(talk.histories))
            talk.ask(talk.histories[-1])
            result["streams_beside_gpu_hits"] = talk.streams_rate(cycle(talk.histories[-1:]))
            result["streams_alone"] = talk.streams_rate(iter(()))
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=MODELS, default="qwen3-30b-nvfp4")
    parser.add_argument("--vllm", metavar="MOE_BACKEND", help="time vLLM too, as with marlin")
    parser.add_argument("--json", type=Path, metavar="FILE")
    for option in fields(Load):
        name = "--" + option.name.replace("_", "-")
        parser.add_argument(name, type=option.type, default=option.default)
    args = parser.parse_args()
    if args.vllm and not prepare_vllm():
        parser.error("vLLM is not installed")
    load = Load(**{option.name: getattr(args, option.name) for option in fields(Load)})
    config, results = MODELS[args.model] | _LONG_BF16, {}
    for backend in dict.fromkeys([None, args.vllm]):
        if backend:
            os.environ[VLLM_VOCAB_SIZE] = str(config["vocab_size"])
        for tier in (True, False):
            # Each engine gets a process, whose end frees the GPU.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                result = pool.submit(measure, config, load, tier, backend).result()
            name = f"{'vllm' if backend else 'nibble'} {'with' if tier else 'without'} a host tier"
            results[name] = result
            print(
                name, *(f"\n  {key:24} {value:10.5g}" for key, value in result.items()), flush=True
            )
            write_json(args.json, {"model": args.model, "load": vars(load), "results": results})


if __name__ == "__main__":
    main()
elif VLLM_VOCAB_SIZE in os.environ:  # vLLM's processes import this module again.
    from benchmarks.engine import vllm_setup

    vllm_setup.prepare_process(int(os.environ[VLLM_VOCAB_SIZE]))
