"""Times the whole engine on random weights, beside vLLM on the same GPU.

    python -m benchmarks.engine.throughput [--models NAME ...] [--peers [MODEL:]NAME ...]
        [--cells short long kv-cache speculation drafts portable portable-amd ...]
        [--peers-from FILE ...] [--json FILE]

A backend of vLLM's that is not timed stands in with its recorded figures, and the results say so.
The JSON is rewritten as each figure comes. docs/performance.md has the method.
"""

import argparse
import json
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks.engine import report
from benchmarks.engine.engine_pool import spawned, time_engines
from benchmarks.engine.engine_process import VLLM_VOCAB_SIZE, Job, Peer
from benchmarks.engine.workloads import (
    Batch,
    LongContextDecode,
    LongRequests,
    ShortRequests,
    SpeculativeDecode,
    Workload,
)
from benchmarks.lib import drafts
from benchmarks.lib.common import (
    Row,
    ceilings,
    describe_device,
    prepare_vllm,
    write_json,
)
from benchmarks.lib.models import CACHE_BYTES, MAX_STREAMS, MODELS
from benchmarks.lib.roofline import BF16, SIZES

# Each peer and the models that it runs. Humming comes first, as it wins the most cells.
PEERS = [
    (
        Peer("humming", "humming"),
        (
            "qwen3-30b-nvfp4",
            "gpt-oss-20b",
            "kimi-shard",
            "qwen3.6-35b-nvfp4",
            "moonlight-16b-nvfp4",
        ),
    ),
    (
        Peer("marlin", "marlin"),
        ("qwen3-30b-nvfp4", "qwen3.6-35b-nvfp4", "moonlight-16b-nvfp4", "gemma-4-26b-nvfp4"),
    ),
    (Peer("triton-kernels", "triton"), ("gpt-oss-20b",)),
    (
        Peer("humming-grouped", "humming", {"VLLM_HUMMING_MOE_GEMM_TYPE": "grouped"}, True),
        (
            "qwen3-30b-nvfp4",
            "gpt-oss-20b",
            "kimi-shard",
            "qwen3.6-35b-nvfp4",
            "moonlight-16b-nvfp4",
        ),
    ),
]
PEER_NAMES = [peer.name for peer, _ in PEERS]
PEER_CHOICES = PEER_NAMES + [f"{model}:{peer.name}" for peer, models in PEERS for model in models]

LONG_CASES = {
    "8k/1k x1": Batch(1, 8192, 1024),
    "8k/1k x12": Batch(12, 8192, 1024),
    "first token of 60k": Batch(1, 60_000, 1),
}
# The models that have long cells, and a KV cache that holds all twelve requests.
LONG_CACHE_BYTES = {"qwen3-30b-nvfp4": 21 << 29, "gpt-oss-20b": 4 << 30, "kimi-shard": 2 << 30}
SHORT_MODEL_LEN, LONG_MODEL_LEN = 4096, 61_440

KV_CACHE_MODEL = "qwen3-30b-nvfp4"
KV_CACHE_WORKLOAD = LongContextDecode((Batch(1, 32_000, 128), Batch(24, 8192, 128)))
KV_CACHE_BYTES = {"auto": 19 << 30, "fp8": 10 << 30}

# The `speculation` cells, which vLLM runs too.
SPECULATION = {"qwen3-30b-nvfp4": drafts.QWEN3_EAGLE3, "gpt-oss-20b": drafts.GPT_OSS_EAGLE3}
SPECULATION_STREAMS, SPECULATION_CACHE_BYTES = (1, 8, 32), 5 << 29
# The `drafts` cells, which are compared with Nibble's own rate without a draft.
_NEVER_RIGHT = replace(drafts.QWEN3_EAGLE3, name="never right", tokens_per_step=1.0)
OTHER_DRAFTS = {
    "qwen3-30b-nvfp4": ((drafts.QWEN3_EAGLE3, _NEVER_RIGHT), (1, 32, 256)),
    "qwen3.6-35b": ((drafts.QWEN3_6_MTP, drafts.QWEN3_6_DFLASH), (1, 8, 32)),
}
OTHER_DRAFTS_CACHE_BYTES, DRAFT_BYTES = 21 << 29, 2 << 30
# The short cells again, on another card's kernels. Each has the table of its name in the JSON.
PORTABLE = {table.replace("_", "-"): options for table, options in report.PORTABLE.items()}
CELLS = ("short", "long", "kv-cache", "speculation", "drafts", *PORTABLE)

STEP = 8192  # the most tokens in a step of either engine, as in `vllm serve` on an H100
WORKING_BYTES = 3.5 * 2**30  # an engine's CUDA context, graphs and largest step


def plan(
    models: Sequence[str], cells: Sequence[str], peers: Sequence[str], quick: bool
) -> list[Job]:
    """The engines to start, Nibble's first. One engine serves a model's short and long cells."""
    jobs = [_model_job(model, cells, None, quick) for model in models]
    for dtype, cache_bytes in KV_CACHE_BYTES.items() if "kv-cache" in cells else ():
        options = {"kv_cache_dtype": dtype, "enable_prefix_caching": True}
        options |= {"max_model_len": 32_768, "max_num_seqs": 24}
        jobs.append(_job(KV_CACHE_MODEL, [KV_CACHE_WORKLOAD], cache_bytes, None, options))
    speculating = [model for model in models if model in SPECULATION and "speculation" in cells]
    jobs += [_speculation_job(model, None, quick) for model in speculating]
    for model in models if "drafts" in cells else ():
        jobs += _other_draft_jobs(model, quick)
    portable = [options for name, options in PORTABLE.items() if name in cells]
    jobs += [_portable_job(model, options, quick) for options in portable for model in models]
    for peer, its_models in PEERS:
        for model in models:
            if model in its_models and {peer.name, f"{model}:{peer.name}"} & set(peers):
                compared = portable and model in report.HEADLINE_MODELS
                jobs.append(
                    _model_job(model, [*cells, "short"] if compared else cells, peer, quick)
                )
                if model in speculating and not peer.prefill_only:
                    jobs.append(_speculation_job(model, peer, quick))
    return [job for job in jobs if job.workloads]


def _model_job(model: str, cells: Sequence[str], peer: Peer | None, quick: bool) -> Job:
    short = ShortRequests(streams=(1, 32, MAX_STREAMS[model]), tries=2 if quick else 5)
    if model in report.HEADLINE_MODELS:
        short = replace(short, sampled=peer is None)
    if quick or model not in report.HEADLINE_MODELS:
        short = replace(short, curve=())
    long, max_num_seqs = LongRequests(LONG_CASES), MAX_STREAMS[model]
    cache_bytes = max(CACHE_BYTES[model], LONG_CACHE_BYTES.get(model, 0))
    if peer and peer.prefill_only:  # with fewer sequences, it captures fewer graphs
        short, max_num_seqs = replace(short, streams=(), curve=()), short.prefill.requests
        long = LongRequests(
            {case: b for case, b in LONG_CASES.items() if b.output == 1 or b.requests > 1}
        )
    workloads: list[Workload] = [short] if "short" in cells else []
    options = {"max_model_len": SHORT_MODEL_LEN, "max_num_seqs": max_num_seqs}
    if "long" not in cells or model not in LONG_CACHE_BYTES:
        return _job(model, workloads, CACHE_BYTES[model], peer, options)
    options["max_model_len"] = LONG_MODEL_LEN
    return _job(model, [*workloads, long], cache_bytes, peer, options)


def _portable_job(model: str, options: Row, quick: bool) -> Job:
    short = ShortRequests(streams=(1, 32, MAX_STREAMS[model]), curve=(), tries=2 if quick else 5)
    options = options | {"max_model_len": SHORT_MODEL_LEN, "max_num_seqs": MAX_STREAMS[model]}
    workloads = [short] if model in report.HEADLINE_MODELS else []
    return _job(model, workloads, CACHE_BYTES[model], None, options)


def _speculation_job(model: str, peer: Peer | None, quick: bool) -> Job:
    draft = SPECULATION[model]
    workload = SpeculativeDecode(draft.name, SPECULATION_STREAMS, tries=2 if quick else 3)
    return _draft_job(model, draft, workload, SPECULATION_CACHE_BYTES, peer)


def _other_draft_jobs(model: str, quick: bool) -> Iterator[Job]:
    its_drafts, streams = OTHER_DRAFTS.get(model, ((), ()))
    for draft in (None, *its_drafts) if its_drafts else ():
        name = draft.name if draft else report.NO_DRAFT
        workload = SpeculativeDecode(name, streams, 128, 256, 2 if quick else 3, against_plain=True)
        yield _draft_job(model, draft, workload, OTHER_DRAFTS_CACHE_BYTES, None)


def _draft_job(
    model: str,
    draft: drafts.Draft | None,
    workload: SpeculativeDecode,
    cache_bytes: int,
    peer: Peer | None,
) -> Job:
    options: Row = {"max_model_len": 2048, "max_num_seqs": max(workload.streams)}
    if draft is None:
        return _job(model, [workload], cache_bytes, peer, options)
    options["speculative_config"] = draft.speculative_config
    job = _job(model, [workload], cache_bytes, peer, options)
    return replace(job, draft_config=draft.config, gpu_bytes=job.gpu_bytes + DRAFT_BYTES)


def _job(
    model: str, workloads: Sequence[Workload], cache_bytes: int, peer: Peer | None, options: Row
) -> Job:
    config = MODELS[model] | {"dtype": "bfloat16"}
    if options["max_model_len"] == LONG_MODEL_LEN:
        config["max_position_embeddings"] = 131_072
    gpu_bytes = SIZES[model].weight_bytes + cache_bytes + WORKING_BYTES
    head_weights, bytes_each = SIZES[model].head
    if peer is None and bytes_each == BF16:  # Room for the int8 copy that a lone engine would make.
        gpu_bytes += head_weights
    options = options | {"kv_cache_memory_bytes": cache_bytes, "max_num_batched_tokens": STEP}
    return Job(model, config, tuple(workloads), options, peer, gpu_bytes)


def measure_gpu() -> tuple[str, report.PeakRates, int]:
    """The GPU's description, peak rates and bytes of memory."""
    import torch

    peak = ceilings()
    return describe_device(*peak), peak, torch.cuda.get_device_properties(0).total_memory


def _earlier_peers(path: str) -> list[Row]:
    try:
        engines = json.loads(Path(path).read_bytes())["engines"]
        return [result for result in engines if result["engine"] != "nibble"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise argparse.ArgumentTypeError(f"{path} is no result of this script: {error}") from None


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--json", type=Path, metavar="FILE")
    add("--models", nargs="+", choices=MODELS, default=list(LONG_CACHE_BYTES))
    add("--cells", nargs="+", choices=CELLS, default=["short", "long"])
    add(
        "--peers",
        nargs="+",
        choices=PEER_CHOICES,
        metavar="[MODEL:]NAME",
        help=f"of {', '.join(PEER_NAMES)}; by default all, if vLLM is installed",
    )
    add("--no-peers", action="store_const", const=[], dest="peers", help="time Nibble alone")
    add("--peers-from", nargs="+", type=_earlier_peers, default=[], metavar="FILE")
    add("--quick", action="store_true", help="short cells get two tries instead of five")
    add("--timeout", type=float, default=330, help="seconds for a start, or for a workload")
    args = parser.parse_args()
    has_vllm = args.peers != [] and prepare_vllm()
    if args.peers and not has_vllm:
        parser.error("--peers needs vLLM, which is not installed")
    for name in args.peers or ():
        if not any(job.peer for job in plan(args.models, args.cells, [name], args.quick)):
            parser.error(f"--peers {name} runs none of these --models in these --cells")
    if args.peers is None:
        args.peers = PEER_NAMES if has_vllm else []
    return args


def main() -> None:
    args = parse_arguments()
    if not (jobs := plan(args.models, args.cells, args.peers, args.quick)):
        raise SystemExit(
            f"These models have no such cells. Long ones are for {', '.join(LONG_CACHE_BYTES)}, "
            f"speculation for {', '.join(SPECULATION)}, drafts for {', '.join(OTHER_DRAFTS)} "
            f"and portable ones for {', '.join(report.HEADLINE_MODELS)}"
        )
    earlier = [result for results in args.peers_from for result in results]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the engines are killed
    timed, began = [], time.monotonic()
    with spawned(jobs) as children:
        with multiprocessing.get_context("spawn").Pool(1) as pool:  # which gives its memory back
            device, peak, gpu_bytes = pool.apply(measure_gpu)
        print(device, flush=True)
        for child in time_engines(children, gpu_bytes, args.timeout):
            timed = [other for other in children if other in timed or other is child]
            print(f"after {time.monotonic() - began:.0f} s: {child.result}", flush=True)
            found = report.build([(one.job, one.result) for one in timed], earlier, peak)
            write_json(args.json, {"device": device} | found)
    report.show(found)
    if any("failure" in child.result for child in children if child.job.peer is None):
        raise SystemExit("Nibble failed on a model; its log is on standard error")


if __name__ == "__main__":
    main()
elif VLLM_VOCAB_SIZE in os.environ:  # vLLM's engine core, where it is spawned and not forked
    from benchmarks.engine import vllm_setup

    vllm_setup.prepare_process(int(os.environ[VLLM_VOCAB_SIZE]))
