"""Measures the tiles that Nibble ships for this GPU's architecture, in configs/tuned/.

python -m benchmarks.kernels.tiles [--out FILE] [--trials FILE]
"""

import argparse
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.kernels import moe_cases
from nibble.configs import tiles as tuned
from nibble.kernels.gemm.dequant.layers import Experts, Gemm
from nibble.kernels.gemm.dequant.tiles import to_text
from nibble.kernels.gemm.dequant.tuning import BUCKETS, Job, tuner
from nibble.kernels.runtime.target import arch_name
from nibble.kernels.runtime.workspace import Workspace
from nibble.kernels.weight import Format, QuantWeight

DTYPE = torch.bfloat16
# The formats that these models are published in get every count of tokens.
PUBLISHED = {("qwen3-30b", "nvfp4"), ("gpt-oss-20b", "mxfp4"), ("kimi-k2-tp8", "int4")}
QWEN_ATTENTION = [(5120, 2048), (2048, 4096)]
GPT_OSS_ATTENTION = [(5120, 2880), (2880, 4096)]
WORKSPACE = Workspace(torch.device("cuda"))


def jobs() -> Iterator[Job]:
    for n, k in QWEN_ATTENTION:
        for format in ("nvfp4", "int4"):
            yield Job(
                Gemm([moe_cases.random_matrix(format, n, k)], [None], DTYPE, WORKSPACE), DTYPE
            )
    for n, k in GPT_OSS_ATTENTION:
        weight = QuantWeight(Format.PLAIN, torch.randn(n, k, device="cuda", dtype=DTYPE))
        yield Job(Gemm([weight], [None], DTYPE, WORKSPACE), DTYPE, buckets=BUCKETS[:7])
    for format in moe_cases.FORMATS:
        gemm = Gemm([moe_cases.random_matrix(format, 8192, 8192)], [None], DTYPE, WORKSPACE)
        yield Job(gemm, DTYPE, buckets=BUCKETS[:5])
    for name, shape in moe_cases.SHAPES.items():
        for format in moe_cases.FORMATS:
            spec = moe_cases.random_layer(shape, format).spec()
            experts = Experts(spec, range(shape.experts), shape.experts, DTYPE, WORKSPACE)
            buckets = BUCKETS if (name, format) in PUBLISHED else moe_cases.TOKENS
            yield Job(experts, DTYPE, shape.top_k, buckets)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, metavar="FILE")
    parser.add_argument("--trials", type=Path, metavar="FILE", help="write every timing there")
    parser.add_argument("--only", nargs="+", default=[""], help="problems with one of these words")
    parser.add_argument("--min-tokens", type=int, default=1)
    args = parser.parse_args()
    out = args.out or tuned.shipped_path(arch_name(torch.device("cuda")))
    trials = []
    with tuner() as tuning:
        todo = [job for job in jobs() if any(word in job.key for word in args.only)]
        todo = [replace(j, buckets=[n for n in j.buckets if n >= args.min_tokens]) for j in todo]
        for job in todo:
            tuning.prepare(job)
        for job in todo:
            timings = list(tuning.tune(job))
            cells = (f"{t.tokens}: {t.tuned:.1f} ({t.untuned / t.tuned:.2f})" for t in timings)
            print(job.key, "", *cells, flush=True)
            tuned.add(out, torch.cuda.get_device_name(), tuned.TileFile(tuning.results.tiles))
            for timing in timings:
                rounds = [
                    {to_text(tile): us for tile, us in times.items()} for times in timing.trials
                ]
                trials.append({"problem": job.key, "tokens": timing.tokens, "us": rounds})
            if args.trials:
                args.trials.write_text(json.dumps(trials))


if __name__ == "__main__":
    main()
