"""Measures screening of the LM head: its survivors on a real model, and its speed on a GPU.

    python -m benchmarks.kernels.lm_head survivors [--model MODEL] [--tokens 128] [--json FILE]
    python -m benchmarks.kernels.lm_head speed [--json FILE]

`survivors` takes a model's real head and its hidden states on the Python language reference. It
runs the kernels, so without a GPU set TRITON_INTERPRET=1.

`speed` uses random heads of full size. So that those cannot flatter it, it first widens the bounds
until at least as large a share of the tokens survives as `survivors` found on Granite.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from benchmarks.lib.common import GRANITE, read_text, write_json
from nibble.engine.ipc.protocol import Sampling
from nibble.engine.worker.runner.sampler import Sampler
from nibble.kernels.dispatch.backend import Backend
from nibble.kernels.lm_head import bounds, survivors
from nibble.kernels.runtime.timing import time_graph
from nibble.kernels.sampling.state import SamplerInputs

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CASES: dict[str, dict[str, Any]] = {
    "greedy": {},
    "temperature 1": {"temperature": 1.0},
    "top-k 20, top-p 0.95": {"temperature": 0.6, "top_k": 20, "top_p": 0.95},
}
# The mean share of Granite's tokens that survive in each case, from `survivors`, rounded up.
GRANITE_SHARES = dict(zip(CASES, (1e-4, 1e-4, 2e-3), strict=True))
HEADS = {"Qwen3-30B-A3B": (151_936, 2048), "gpt-oss": (201_088, 2880)}
BATCHES = (1, 8, 16)


def sampler_inputs(backend: Backend, case: str, count: int, vocab_size: int) -> SamplerInputs:
    sampler = Sampler(count, vocab_size, backend)
    sampler.admit([(row, Sampling(1, row, **CASES[case]), [], []) for row in range(count)])
    rows = torch.arange(count, dtype=torch.int32, device=DEVICE)
    return sampler.inputs(rows, torch.ones_like(rows), None)


def count_survivors(backend: Backend, lower: Tensor, upper: Tensor, inputs: SamplerInputs) -> int:
    return int(survivors.list_survivors(lower, upper, 0, inputs, backend.workspace)[0])


def real_head(name: str, num_tokens: int) -> tuple[Tensor, Tensor]:
    """Return a model's LM head, and its inputs for every fourth position of some text."""
    import transformers

    text = read_text()[: 40 * num_tokens]
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    hidden = model.model(ids[:, : 4 * num_tokens]).last_hidden_state[0, 3::4]
    hidden /= getattr(model.config, "logits_scaling", 1)
    return model.lm_head.weight.to(DEVICE), hidden.to(DEVICE)


def measure_survivors(args: argparse.Namespace) -> list[dict[str, Any]]:
    if DEVICE.type == "cpu":  # The interpreter's time goes with the number of programs.
        bounds._TILE, survivors.CHUNK = {"BLOCK_N": 2048, "BLOCK_K": 512}, tl.constexpr(1024)
    weight, hidden = real_head(args.model, args.tokens)
    backend, copy = Backend(DEVICE, weight.dtype), bounds.quantize(weight)
    batches = [bounds.bound_logits(x, copy) for x in hidden.split(max(BATCHES))]
    each = [pair for low, high in batches for pair in zip(low.split(1), high.split(1), strict=True)]
    rows = []
    for case in CASES:
        inputs = sampler_inputs(backend, case, 1, len(weight))
        counts = torch.tensor(
            [
                count_survivors(backend, *pair, inputs._replace(lengths=inputs.lengths + position))
                for position, pair in enumerate(each)
            ]
        ).float()
        figures = {"median": counts.median(), "mean": counts.mean(), "most": counts.max()}
        figures["mean_share"] = counts.mean() / len(weight)
        rows.append({"case": case} | {name: float(value) for name, value in figures.items()})
    return rows


def loosened(
    backend: Backend, x: Tensor, copy: bounds.Int8Copy, inputs: SamplerInputs, wanted: float
) -> tuple[bounds.Int8Copy, int]:
    """Widen the copy's bounds until at least `wanted` tokens survive. Return it with its count."""
    while (count := count_survivors(backend, *bounds.bound_logits(x, copy), inputs)) < wanted:
        copy = copy._replace(radius=1.05 * copy.radius)
    return copy, count


def time_with_sampler(backend: Backend, head: Callable[[], Tensor], inputs: SamplerInputs) -> float:
    return time_graph([lambda: backend.sample(head(), *inputs)] * 4, seconds=0.01)


def measure_speed(args: argparse.Namespace) -> list[dict[str, Any]]:
    backend, rows = Backend(DEVICE, torch.bfloat16), []
    for name, (n, k) in HEADS.items():
        weight = torch.randn(n, k, device=DEVICE, dtype=backend.dtype) * k**-0.5
        tight = bounds.quantize(weight)
        for case, share in GRANITE_SHARES.items():
            for size in BATCHES:
                x, inputs = torch.randn_like(weight[:size]), sampler_inputs(backend, case, size, n)
                copy, count = loosened(backend, x, tight, inputs, share * n * size)
                full = partial(backend.lm_head, x, weight)
                screened = partial(backend.screened_lm_head, x, weight, copy, 0, inputs)
                same = backend.sample(full(), *inputs).equal(backend.sample(screened(), *inputs))
                row = {"head": name, "case": case, "seqs": size, "survivors": count, "same": same}
                row["full_us"] = time_with_sampler(backend, full, inputs)
                rows.append(row | {"screened_us": time_with_sampler(backend, screened, inputs)})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["survivors", "speed"])
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--tokens", type=int, default=128, help="the positions to count at")
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()
    if args.what == "speed" and DEVICE.type != "cuda":
        parser.error("`speed` needs a GPU")
    torch.manual_seed(0)
    with torch.no_grad():
        rows = measure_speed(args) if args.what == "speed" else measure_survivors(args)
    write_json(args.json, {"rows": rows})
    for row in rows:
        shown = (f"{value:.4g}" if isinstance(value, float) else value for value in row.values())
        print("  ".join(f"{name}={value}" for name, value in zip(row, shown, strict=True)))


if __name__ == "__main__":
    main()
