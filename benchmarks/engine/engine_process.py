"""One engine in a process of its own, called the same way whichever it is."""

import contextlib
import importlib
import json
import os
import random
import sys
import time
import traceback
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.lib.common import Row, share_bytecode
from benchmarks.lib.models import token_range

GREEDY, SAMPLED = {"temperature": 0}, {"temperature": 0.8, "top_p": 0.95}
VLLM_PROCESS = "NIBBLE_BENCHMARK_VLLM"


@dataclass(frozen=True)
class Work:
    streams: tuple[int, ...] = (1, 32, 256)
    curve: tuple[int, ...] = (8, 96)  # more numbers of streams, tried once
    prompt: int = 128
    output: int = 128
    prefill: tuple[int, int] = (16, 2048)  # prompts, and the tokens of each
    long: tuple[tuple[int, int], ...] = ()  # streams and their contexts, in place of all that
    sampled: bool = False
    tries: int = 5


@dataclass(frozen=True)
class Job:
    model: str
    config: Row
    work: Work
    options: Row = field(default_factory=dict)  # for LLM
    backend: str | None = None  # vLLM's; None for Nibble
    gpu_bytes: float = 0

    @property
    def engine(self) -> str:
        return "nibble" if self.backend is None else f"vllm {self.backend}"


class Timer:
    def __init__(self, job: Job, library: Any, folder: Path) -> None:
        options = {"max_model_len": 4096, "enable_prefix_caching": False} | job.options
        if job.backend:
            # The share of memory is only a start-up check, as the cache's size is given.
            options |= {"moe_backend": job.backend, "gpu_memory_utilization": 0.1}
        (folder / "config.json").write_text(json.dumps(job.config))
        self.work, self.tokens, self.params = (
            job.work,
            token_range(job.config),
            library.SamplingParams,
        )
        self.llm = library.LLM(
            str(folder),
            load_format="dummy",
            skip_tokenizer_init=True,
            max_num_seqs=max(job.work.streams),
            max_num_batched_tokens=8192,
            **options,
        )
        self.distinct = 1.0  # falls if streams collapse onto one token, which skews the routing

    def prompts(self, count: int, length: int) -> list[Row]:
        """Long ones are the same each time, so that the prefix cache spares their prefill."""
        source = random.Random(length if self.work.long else None)
        return [{"prompt_token_ids": source.choices(self.tokens, k=length)} for _ in range(count)]

    def seconds(self, requests: int, prompt: int, output: int, settings: Row = GREEDY) -> float:
        prompts = self.prompts(requests, prompt)
        params = self.params(max_tokens=output, ignore_eos=True, detokenize=False, **settings)
        began = time.perf_counter()
        done = self.llm.generate(prompts, params, use_tqdm=False)
        elapsed = time.perf_counter() - began
        assert all(len(one.outputs[0].token_ids) == output for one in done)
        last_tokens = {one.outputs[0].token_ids[-1] for one in done}
        self.distinct = min(self.distinct, len(last_tokens) / requests)
        return elapsed

    def best(self, *sizes: int, tries: int, settings: Row = GREEDY) -> float:
        # Not the median: some of vLLM's backends go on compiling as they meet new batch sizes.
        return min(self.seconds(*sizes, settings) for _ in range(tries))

    def decode(self, streams: int, prompt: int, tries: int, settings: Row = GREEDY) -> float:
        outputs = self.work.output, self.work.output // 4
        whole, quarter = (
            self.best(streams, prompt, n, tries=tries, settings=settings) for n in outputs
        )
        return streams * (outputs[0] - outputs[1]) / (whole - quarter)

    def warm_up(self) -> None:
        for streams in self.work.streams:
            self.best(streams, self.work.prompt, 4, tries=2)
        self.seconds(*self.work.prefill, 1)

    def measure(self) -> Row:
        work = self.work
        if work.long:
            return {"tokens_per_s": dict(self._long_case(*case) for case in work.long)}
        curve = {n: self.decode(n, work.prompt, work.tries) for n in work.streams}
        rates = {f"decode x{n}": rate for n, rate in curve.items()}
        prompts, length = work.prefill
        rates["prefill"] = prompts * length / self.best(prompts, length, 1, tries=work.tries)
        curve |= {n: self.decode(n, work.prompt, 1) for n in work.curve}
        result: Row = {"tokens_per_s": rates, "curve": curve}
        if work.sampled:
            sampled = {n: self.decode(n, work.prompt, 2, SAMPLED) for n in work.streams}
            result["sampled_tokens_per_s"] = sampled
        return result

    def _long_case(self, streams: int, context: int) -> tuple[str, float]:
        self.seconds(streams, context, 1)
        return f"decode x{streams} at {context}", self.decode(streams, context, 2)


def run(job: Job, folder: Path, pipe: Connection) -> None:
    """Import, start and measure, each when told to. After each: (a failure or None, figures)."""
    os.setpgrp()  # so that it can be ended with all that it has started
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    try:
        library = _import(job)
        pipe.send((None, {}))
        pipe.recv()
        began = time.perf_counter()
        timer = Timer(job, library, folder)
        timer.seconds(1, job.work.prompt, 1)
        started = {"first_token_s": time.perf_counter() - began}
        timer.warm_up()
        pipe.send((None, started))
        pipe.recv()
        pipe.send((None, timer.measure() | {"distinct_last_tokens": timer.distinct}))
    except Exception as error:
        traceback.print_exc()  # first: the message gets this process killed
        with contextlib.suppress(OSError):
            pipe.send((f"{type(error).__name__}: {' '.join(str(error).split())[:300]}", {}))


def _import(job: Job) -> Any:
    if job.backend is None:
        return importlib.import_module("nibble.engine")
    share_bytecode()
    os.environ[VLLM_PROCESS] = "1"
    from benchmarks.engine import vllm_setup

    vllm_setup.prepare_process()
    vllm_setup.inspect_model(job.config["architectures"][0])
    return importlib.import_module("vllm")
