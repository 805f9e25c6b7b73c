"""Microseconds for the sampler inside a CUDA graph, and its agreement with the torch twin.

    python -m benchmarks.kernels.sampling [--vocab 151936] [--json FILE]

The L2 cache is not cleared: in a real step `lm_head` has just written the logits.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nibble.engine.ipc.protocol import Sampling
from nibble.engine.worker.runner.sampler import Sampler
from nibble.kernels.dispatch.backend import Backend

CASES: dict[str, dict[str, Any]] = {
    "greedy": {},
    "temperature": {"temperature": 0.8},
    "top-p 0.9": {"temperature": 0.8, "top_p": 0.9},
    "top-p 0.5": {"temperature": 0.8, "top_p": 0.5},
    "top-k 20, top-p 0.95": {"temperature": 0.6, "top_k": 20, "top_p": 0.95},
    "top-k 1000": {"temperature": 0.8, "top_k": 1000},
    "top-p 0.9, penalty": {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1},
}
BATCHES = (1, 32, 256)
POSITIONS = 20  # top-p's work depends on the noise, so one graph holds several
COMPARED = 2  # rows that the twin repeats


def make_logits(kind: str, count: int, vocab: int, device: torch.device) -> Tensor:
    """Make logits that are flat, as random weights give them, or peaked by Zipf's law."""
    logits = torch.randn(count, vocab, device=device)
    if kind == "peaked":
        logits -= 1.5 * (torch.randperm(vocab, device=device) + 1).log()
    return logits.bfloat16()


def admitted(settings: dict[str, Any], count: int, vocab: int, device: torch.device) -> Sampler:
    sampler = Sampler(count, vocab, Backend(device, torch.bfloat16))
    sampler.admit([(row, Sampling(99, row, **settings), range(100), []) for row in range(count)])
    return sampler


def measure(settings: dict[str, Any], logits: Tensor) -> tuple[float, bool]:
    count, vocab = logits.shape
    sampler = admitted(settings, count, vocab, logits.device)
    rows = torch.arange(count, dtype=torch.int32, device=logits.device)
    lengths = [torch.full_like(rows, 100 + position) for position in range(POSITIONS)]
    tokens = sampler.sample(logits, rows, lengths[0])
    twin = admitted(settings, COMPARED, vocab, torch.device("cpu"))
    expected = twin.sample(*(tensor[:COMPARED].cpu() for tensor in (logits, rows, lengths[0])))

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for length in lengths:
            sampler.sample(logits, rows, length)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()
    start.record()
    for _ in range(3):
        graph.replay()
    end.record()
    end.synchronize()
    micros = 1000 * start.elapsed_time(end) / (3 * POSITIONS)
    return micros, tokens[:COMPARED].tolist() == expected.tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vocab", type=int, default=151_936)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    torch.manual_seed(0)
    device, results = torch.device("cuda"), []
    print(f"{torch.cuda.get_device_name()}, {args.vocab} tokens, microseconds by number of rows")
    print(" " * 30 + "".join(f"{count:>9}" for count in BATCHES) + "  same as the twin")
    for kind in ("flat", "peaked"):
        logits = make_logits(kind, max(BATCHES), args.vocab, device)
        for name, settings in CASES.items():
            times, same = zip(*(measure(settings, logits[:n]) for n in BATCHES), strict=True)
            print(f"{kind:8}{name:22}" + "".join(f"{t:9.1f}" for t in times) + f"  {all(same)}")
            micros = dict(zip(BATCHES, times, strict=True))
            results.append({"logits": kind, "case": name, "us": micros, "same": all(same)})
    if args.json:
        report = {"device": torch.cuda.get_device_name(), "vocab": args.vocab, "rows": results}
        args.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
