"""Tokens a second of the whole engine on random weights, beside vLLM's on the same card.

    python benchmarks/engine.py [--json FILE]

Without vLLM the peer's figures are the recorded ones. docs/performance.md has the method.
"""

import argparse
import multiprocessing
import os
import random
import statistics
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from common import RECORDED, Row, ceilings, describe_device, prepare_vllm, write_json
from models import CACHE_BYTES, MODELS, limit, write_folder

PROMPT, OUTPUT, LONG_PROMPT, LONG_PROMPTS = 128, 128, 2048, 16
STREAMS, CURVE = (1, 32, 256), (8, 96)
VLLM_BACKENDS = {"qwen3-30b-nvfp4": ("auto", "marlin"), "gpt-oss-20b": ("auto",)}
GREEDY, SAMPLED = {"temperature": 0}, {"temperature": 0.8, "top_p": 0.95}


class Timer:
    """One engine, called the same way whichever it is."""

    def __init__(self, model: str, backend: str | None) -> None:
        options: dict[str, Any] = {}
        if backend is None:
            from nibble.engine import LLM, SamplingParams
        else:
            from vllm import LLM, SamplingParams

            # The share of memory is only a start-up check, as the cache's size is given.
            options = {"moe_backend": backend, "gpu_memory_utilization": 0.1}
        self.params = SamplingParams
        self.llm = LLM(
            str(write_folder(model)),
            load_format="dummy",
            skip_tokenizer_init=True,
            max_model_len=4096,
            max_num_seqs=max(STREAMS),
            max_num_batched_tokens=8192,
            enable_prefix_caching=False,
            kv_cache_memory_bytes=CACHE_BYTES[model],
            **options,
        )
        self.distinct = 1.0  # falls if streams collapse onto one token, which skews the routing

    def seconds(self, requests: int, prompt: int, output: int, settings: Row) -> float:
        ids = [random.choices(range(1000, 150_000), k=prompt) for _ in range(requests)]
        params = self.params(max_tokens=output, ignore_eos=True, detokenize=False, **settings)
        began = time.perf_counter()
        done = self.llm.generate([{"prompt_token_ids": i} for i in ids], params, use_tqdm=False)
        elapsed = time.perf_counter() - began
        assert all(len(one.outputs[0].token_ids) == output for one in done)
        last_tokens = {one.outputs[0].token_ids[-1] for one in done}
        self.distinct = min(self.distinct, len(last_tokens) / requests)
        return elapsed

    def best(self, *work: int, settings: Row = GREEDY, tries: int = 5) -> float:
        # Not the median: some of vLLM's backends go on compiling as they meet new batch sizes.
        return min(self.seconds(*work, settings) for _ in range(tries))

    def decode(self, streams: int, settings: Row = GREEDY, tries: int = 5) -> float:
        whole, quarter = (
            self.best(streams, PROMPT, output, settings=settings, tries=tries)
            for output in (OUTPUT, OUTPUT // 4)
        )
        return streams * (OUTPUT - OUTPUT // 4) / (whole - quarter)

    def prefill(self) -> float:
        return LONG_PROMPTS * LONG_PROMPT / self.best(LONG_PROMPTS, LONG_PROMPT, 1)


def run_engine(model: str, backend: str | None, quick: bool, pipe: Connection) -> None:
    """Start, report ready, wait for the turn, and send back the figures."""
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    launched = time.perf_counter()
    timer = Timer(model, backend)
    timer.seconds(1, PROMPT, 1, GREEDY)
    result: Row = {"first_token_s": time.perf_counter() - launched}
    for streams in STREAMS:
        timer.best(streams, PROMPT, 4, tries=2)
    timer.best(LONG_PROMPTS, LONG_PROMPT, 1, tries=1)
    pipe.send("ready")
    pipe.recv()
    tries = 2 if quick else 5
    rates = {f"decode x{n}": timer.decode(n, tries=tries) for n in STREAMS}
    result["tokens_per_s"] = rates | {"prefill": timer.prefill()}
    result["curve"] = {n: rates[f"decode x{n}"] for n in STREAMS}
    if not quick:
        result["curve"] |= {n: timer.decode(n, tries=1) for n in CURVE}
    if backend is None:
        result["sampled_tokens_per_s"] = {n: timer.decode(n, SAMPLED, 3) for n in STREAMS}
    pipe.send(result | {"distinct_last_tokens": timer.distinct})
    if backend is not None:
        timer.llm.llm_engine.engine_core.shutdown()


def run_together(engines: list[tuple[str, str | None]], quick: bool) -> list[Row]:
    """They start side by side, and are measured one at a time while the others are idle."""
    context, started = multiprocessing.get_context("spawn"), []
    for engine in engines:
        pipe, theirs = context.Pipe()
        process = context.Process(target=run_engine, args=(*engine, quick, theirs))
        process.start()
        theirs.close()
        started.append((engine, pipe, process))
    for _, pipe, _ in started:
        pipe.poll(None)
    results = []
    for (model, backend), pipe, process in started:
        name = "nibble" if backend is None else f"vllm {backend}"
        try:
            pipe.recv()
            pipe.send("go")
            results.append({"model": model, "engine": name} | pipe.recv())
            print(results[-1], flush=True)
        except EOFError:
            print(f"{name} failed on {model}; its log is on standard error", flush=True)
        process.join()
    return results


def cells(engines: list[Row], bandwidth: float, rate: float) -> list[Row]:
    rows = []
    for ours in (engine for engine in engines if engine["engine"] == "nibble"):
        model = ours["model"]
        peers = [e for e in engines if e["model"] == model and e is not ours]
        for case, tokens_per_s in ours["tokens_per_s"].items():
            recorded = RECORDED["engine_tokens_per_s"][model][case], "vllm (recorded)"
            peer_rate, peer = max(
                ((e["tokens_per_s"][case], e["engine"]) for e in peers), default=recorded
            )
            step = (8192, LONG_PROMPT / 2, False)
            if case != "prefill":
                step = int(case.removeprefix("decode x")), PROMPT + OUTPUT * 5 / 8, True
            rows.append(
                {
                    "model": model,
                    "case": case,
                    "tokens_per_s": tokens_per_s,
                    "peer": peer,
                    "peer_tokens_per_s": peer_rate,
                    "limit_tokens_per_s": limit(model, *step, bandwidth, rate),
                    "speedup": tokens_per_s / peer_rate,
                }
            )
    return rows


def measure_card() -> tuple[str, tuple[float, float]]:
    limits = ceilings()
    return describe_device(*limits), limits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--no-peers", action="store_true", help="use the recorded figures")
    parser.add_argument("--quick", action="store_true", help="fewer tries, and no curve")
    args = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool(1) as pool:  # so that its memory is given back
        device, limits = pool.apply(measure_card)
    groups: list[list[tuple[str, str | None]]] = [[(model, None) for model in args.models]]
    if not args.no_peers and prepare_vllm():
        groups.append([(m, backend) for m in args.models for backend in VLLM_BACKENDS[m]])
    engines: list[Row] = []
    for group in groups:
        os.environ["NIBBLE_BENCHMARK_VLLM"] = "1" if group[0][1] else ""
        engines += run_together(group, args.quick)
        rows = cells(engines, *limits)
        write_json(
            args.json,
            {"device": device, "recorded": RECORDED["source"], "rows": rows, "engines": engines},
        )
    print(device)
    for row in rows:
        print(
            f"{row['model']:16} {row['case']:12} {row['tokens_per_s']:8.0f} tokens/s, "
            f"{row['speedup']:.2f}x {row['peer']}, "
            f"{row['tokens_per_s'] / row['limit_tokens_per_s']:.0%} of the limit"
        )
    if len(rows) < len(args.models) * (len(STREAMS) + 1):
        raise SystemExit("Nibble failed on a model")
    print(f"geometric mean {statistics.geometric_mean(row['speedup'] for row in rows):.3f}")


if __name__ == "__main__":
    main()
elif os.environ.get("NIBBLE_BENCHMARK_VLLM"):  # every child process, vLLM's engine core included
    import vllm_setup

    vllm_setup.prepare_process()
