"""Times a model that is held to a part of the GPU, against the limit that the host's link sets.

    python -m benchmarks.engine.expert_offload [--gpu-gib 24] [--json FILE]

The model is gpt-oss-120b with random weights, whose routing is uniform: no expert is hot.
expert_routing.py measures what real routing gains. docs/offloading.md has the method.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch

from benchmarks.engine.workloads import SAMPLED, Batch, Timer
from benchmarks.lib.common import Row, write_json
from benchmarks.lib.models import MODELS, token_range
from nibble.engine import LLM, SamplingParams
from nibble.engine.config import EngineConfig
from nibble.engine.tools.explain import explain
from nibble.kernels.dispatch.machine import Machine

GIB = 1 << 30
MARGIN_GIB = 1  # above `nibble explain`'s estimate of the least size
GPT_OSS_120B = MODELS["gpt-oss-20b"] | {"num_hidden_layers": 36, "num_local_experts": 128}


def link_bandwidth() -> float:
    """Measure the bytes a second that the copy engines bring from pinned memory."""
    host = torch.empty(GIB, dtype=torch.uint8, pin_memory=True)
    device, best = host.cuda(), float("inf")
    for _ in range(5):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        device.copy_(host, non_blocking=True)
        end.record()
        end.synchronize()
        best = min(best, start.elapsed_time(end) / 1000)
    return GIB / best


def plan(folder: Path, options: Row, machine: Machine | None = None) -> Row:
    """Return a --cpu-offload-gb with which the model fits, and what that moves."""
    size = explain(EngineConfig(str(folder), **options), machine).cpu_offload_gb_to_fit
    if not size:
        raise SystemExit("The model fits without offloading, or does not fit even with it")
    size += MARGIN_GIB
    (rank,) = explain(EngineConfig(str(folder), cpu_offload_gb=size, **options), machine).ranks
    return {"cpu_offload_gb": size, **vars(rank.offload)}


def measure(timer: Timer, planned: Row, bandwidth: float, output: int, prompt: int) -> Row:
    # Sampling keeps the stream from repeating a token, whose experts would then become hot.
    decode = timer.decode_rate(Batch(1, 16, output), tries=2, sampling=SAMPLED)
    repeats = timer.repeats
    prefill = prompt / timer.best(Batch(1, prompt, 1), tries=2)
    return {
        "link_gb_per_s": bandwidth / 1e9,
        "decode_tokens_per_s": decode,
        "decode_share_of_limit": decode * planned["bytes_per_token"] / bandwidth,
        "repeats": repeats,
        "prefill_tokens_per_s": prefill,
        "prefill_share_of_limit": prefill / prompt * planned["host_bytes"] / bandwidth,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gpu-gib", type=float, default=24, help="of the GPU's memory to use")
    parser.add_argument("--prompt", type=int, default=8192, help="tokens of the timed prefill")
    parser.add_argument("--output", type=int, default=128, help="tokens of the timed stream")
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()
    bandwidth = link_bandwidth()
    torch.cuda.empty_cache()
    options = {
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "gpu_memory_utilization": args.gpu_gib * GIB / torch.cuda.mem_get_info()[1],
        "max_model_len": 2 * args.prompt,
        "max_num_batched_tokens": args.prompt,
        "max_num_seqs": 8,
        "enable_prefix_caching": False,
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(GPT_OSS_120B | {"dtype": "bfloat16"}))
        result = plan(Path(folder), options)
        with LLM(folder, cpu_offload_gb=result["cpu_offload_gb"], **options) as llm:
            timer = Timer(llm, SamplingParams, token_range(GPT_OSS_120B))
            result |= measure(timer, result, bandwidth, args.output, args.prompt)
    write_json(args.json, result)
    for name, value in result.items():
        print(f"{name:24} {value:.5g}")


if __name__ == "__main__":
    main()
