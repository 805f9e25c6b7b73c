"""The child process that runs one engine, Nibble or vLLM, and times it when its parent says so."""

import contextlib
import importlib
import json
import os
import sys
import time
import traceback
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.engine.workloads import Batch, Timer, Workload
from benchmarks.lib.common import Row
from benchmarks.lib.models import token_range

# It is set in vLLM's processes, which need the size of the vocabulary to fill dummy weights.
VLLM_VOCAB_SIZE = "NIBBLE_BENCHMARK_VLLM_VOCAB_SIZE"


@dataclass(frozen=True)
class Peer:
    """vLLM with one MoE backend."""

    name: str
    moe_backend: str
    environment: dict[str, str] = field(default_factory=dict)
    prefill_only: bool = False  # It is spared the cells in which prefill hardly counts.


@dataclass(frozen=True)
class Job:
    """One engine to start, and the workloads to time on it in order."""

    model: str
    config: Row  # config.json
    workloads: tuple[Workload, ...]
    options: Row  # keywords for `LLM`
    peer: Peer | None = None  # None is Nibble
    gpu_bytes: float = 0
    draft_config: Row | None = None  # the config.json of the draft that `options` speculate with

    @property
    def engine(self) -> str:
        return f"vllm {self.peer.name}" if self.peer else "nibble"

    @property
    def autotunes(self) -> bool:
        """Whether its start times kernels, for which it needs the GPU to itself."""
        return bool(self.options.get("autotune"))


def run(job: Job, folder: Path, pipe: Connection) -> None:
    """Import the library, start the engine, and time each workload.

    Every stage but the first waits for a message, and each sends (a failure or None, figures).
    """
    os.setpgrp()  # so that the parent can kill it with all that it has started
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    try:
        library = _import_library(job)
        pipe.send((None, {}))
        pipe.recv()
        began = time.perf_counter()
        timer = _start_engine(job, library, folder)
        timer.seconds(Batch(1, min(128, job.options["max_model_len"] // 2), 1))
        started = {"first_token_s": time.perf_counter() - began}
        if job.peer is None:  # It depends on free memory, which other engines share.
            started["lm_head_screened"] = timer.llm._client.ready.lm_head_screened
        for workload in job.workloads:
            workload.warm_up(timer)
        speculates = job.peer is None and "speculative_config" in job.options
        if speculates and not timer.llm._client.stats.num_drafts:
            raise RuntimeError("Nibble drafted nothing; a warning in its log says why")
        pipe.send((None, started))
        for workload in job.workloads:
            pipe.recv()
            pipe.send((None, workload.measure(timer)))
    except Exception as error:
        traceback.print_exc()  # first, since the parent kills this process on the message
        with contextlib.suppress(OSError):
            pipe.send((f"{type(error).__name__}: {' '.join(str(error).split())[:300]}", {}))


def _import_library(job: Job) -> Any:
    if job.peer is None:
        return importlib.import_module("nibble.engine")
    vocab_size = job.config["vocab_size"]
    os.environ.update(job.peer.environment | {VLLM_VOCAB_SIZE: str(vocab_size)})
    from benchmarks.engine import vllm_setup

    vllm_setup.prepare_process(vocab_size)
    vllm_setup.inspect_model(job.config["architectures"][0])
    return importlib.import_module("vllm")


def _start_engine(job: Job, library: Any, folder: Path) -> Timer:
    options = {"enable_prefix_caching": False} | job.options
    if job.peer:
        # The share of memory is only a start-up check, as the cache's size is given.
        options |= {"moe_backend": job.peer.moe_backend, "gpu_memory_utilization": 0.1}
        if "linear_attention" in job.config.get("layer_types", ()):
            options["gdn_prefill_backend"] = "triton"  # the default needs FlashInfer
    if "kernel_target" in options:  # It is a first start, without the tiles of an earlier one.
        os.environ["XDG_CACHE_HOME"] = str(folder)
    (folder / "config.json").write_text(json.dumps(job.config))
    if job.draft_config:
        (draft := folder / "draft").mkdir()
        (draft / "config.json").write_text(json.dumps(job.draft_config))
        options["speculative_config"] = options["speculative_config"] | {"model": str(draft)}
    llm = library.LLM(str(folder), load_format="dummy", skip_tokenizer_init=True, **options)
    return Timer(llm, library.SamplingParams, token_range(job.config))
