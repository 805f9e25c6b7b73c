"""Times the recurrent layers' kernels on a GPU, each beside its distance from its torch twin.

    python -m benchmarks.kernels.recurrent [--json FILE] [--only WORD]

A time is the median over replays of a CUDA graph, which holds one call for each of several copies
of the cache, together larger than L2. Consecutive calls overlap by programmatic dependent launch,
as they do in a model. Bandwidth counts each input, output and saved state once.
"""

import argparse
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nibble.kernels.dispatch.backend import Backend
from nibble.kernels.runtime.timing import time_graph
from nibble.kernels.specs import (
    Convolution,
    DeltaRule,
    GatedNorm,
    Mamba,
    RecurrentMetadata,
    StateSpec,
)

DEVICE, DTYPE = torch.device("cuda"), torch.bfloat16
CACHE_BYTES = 128 << 20
ERROR_LIMIT = 0.015
# The tokens of each sequence.
STEPS = {
    "decode 1": [1],
    "decode 32": [1] * 32,
    "decode 256": [1] * 256,
    "prefill 1 x 8192": [8192],
    "prefill 64 x 128": [128] * 64,
    "mixed 255 + 1792": [1] * 255 + [1792],
}


@dataclass(frozen=True)
class Operation:
    name: str
    run: Callable[[Backend, Tensor], Tensor]  # on a cache
    state_spec: StateSpec
    token_bytes: int  # read or written
    sequence_bytes: int = 0


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=DTYPE, device=DEVICE)


def convolution(
    x: Tensor, state_spec: StateSpec, step: RecurrentMetadata, biased: bool
) -> Operation:
    width, taps = state_spec.conv_channels, state_spec.conv_taps
    spec = Convolution(randn(taps, width), randn(width) if biased else None)

    def run(backend: Backend, cache: Tensor) -> Tensor:
        return backend.convolve(x, state_spec.split(cache)[0], step, spec)

    return Operation("convolution", run, state_spec, 2 * x[0].nbytes, 8 * (taps - 1) * width)


def norm(z: Tensor, state_spec: StateSpec, groups: int, gate_first: bool) -> Operation:
    x, width = randn(*z.shape), z.shape[1]
    spec = GatedNorm(randn(width), 1e-5, width // groups, groups, gate_first)
    return Operation(
        "gated norm", lambda on, _: on.gated_norm(x, z, spec), state_spec, 3 * x[0].nbytes
    )


def mamba_layer(heads: int, num_tokens: int, step: RecurrentMetadata) -> Iterator[Operation]:
    width, groups, dim, state_dim = heads * 64, 8, 64, 128
    parts = [width, groups * state_dim, groups * state_dim]
    state_spec = StateSpec(sum(parts), 4, heads, dim, state_dim)
    widths = [width, state_spec.conv_channels, heads]
    z, mixed, dt = randn(num_tokens, sum(widths)).split(widths, 1)
    x, b, c = randn(num_tokens, state_spec.conv_channels).split(parts, 1)
    b, c = (each.unflatten(1, (groups, state_dim)) for each in (b, c))
    rates = -torch.linspace(0.1, 16, heads, device=DEVICE)
    spec = Mamba(rates, randn(heads).float(), randn(heads).float() - 4, heads // groups)

    def run(backend: Backend, cache: Tensor) -> Tensor:
        state = state_spec.split(cache)[1]
        return backend.mamba(x.unflatten(1, (heads, dim)), b, c, dt, state, step, spec)

    yield convolution(mixed, state_spec, step, biased=True)
    yield Operation("mamba", run, state_spec, sum(widths) * DTYPE.itemsize, 8 * width * state_dim)
    yield norm(z, state_spec, groups, gate_first=True)


def delta_layer(num_tokens: int, step: RecurrentMetadata) -> Iterator[Operation]:
    key_heads, heads, dim = 16, 32, 128
    parts = [key_heads, key_heads, heads]
    state_spec = StateSpec(sum(parts) * dim, 4, heads, dim, dim)
    widths = [state_spec.conv_channels, heads * dim, heads, heads]
    mixed, z, b, a = randn(num_tokens, sum(widths)).split(widths, 1)
    q, k, v = randn(num_tokens, sum(parts), dim).split(parts, 1)
    rates = torch.linspace(0.1, 16, heads, device=DEVICE)
    spec = DeltaRule(rates.log(), randn(heads).float() - 4, heads // key_heads)

    def run(backend: Backend, cache: Tensor) -> Tensor:
        return backend.delta_rule(q, k, v, a, b, state_spec.split(cache)[1], step, spec)

    yield convolution(mixed, state_spec, step, biased=False)
    yield Operation(
        "delta rule", run, state_spec, sum(widths) * DTYPE.itemsize, 8 * heads * dim * dim
    )
    yield norm(z, state_spec, heads, gate_first=False)


def kda_layer(num_tokens: int, step: RecurrentMetadata) -> Iterator[Operation]:
    heads, dim = 32, 128
    state_spec = StateSpec(3 * heads * dim, 4, heads, dim, dim)
    q, k, v = randn(num_tokens, 3, heads, dim).unbind(1)
    a, b = randn(num_tokens, heads, dim), randn(num_tokens, heads)
    rates = torch.linspace(1, 16, heads, device=DEVICE)
    spec = DeltaRule(rates.log(), randn(heads, dim).float() - 4, 1)

    def run(backend: Backend, cache: Tensor) -> Tensor:
        return backend.delta_rule(q, k, v, a, b, state_spec.split(cache)[1], step, spec)

    yield Operation("KDA", run, state_spec, 5 * a[0].nbytes, 8 * heads * dim * dim)


LAYERS: dict[str, Callable[[int, RecurrentMetadata], Iterator[Operation]]] = {
    "nemotron-lightning": partial(mamba_layer, 64),
    "nemotron-super": partial(mamba_layer, 128),
    "qwen3.6": delta_layer,
    "kimi-linear": kda_layer,
}


def describe(counts: Sequence[int]) -> RecurrentMetadata:
    starts = torch.tensor([0, *accumulate(counts)], dtype=torch.int32, device=DEVICE)
    slots = torch.randperm(len(counts), dtype=torch.int32, device=DEVICE)
    return RecurrentMetadata(starts, slots, slots, decode_only=max(counts) == 1)


def measure(operation: Operation, counts: Sequence[int]) -> dict[str, float]:
    ours, twin = Backend(DEVICE, DTYPE), Backend(DEVICE, DTYPE, triton=False)
    cache = torch.randn(operation.state_spec.shape(len(counts)), device=DEVICE)
    caches = [cache.clone() for _ in range(min(max(CACHE_BYTES // cache.nbytes, 4), 64))]
    pairs = (operation.run(ours, caches[0]), operation.run(twin, cache)), (caches[0], cache)
    errors = [(got.float() - expected).norm() / expected.float().norm() for got, expected in pairs]
    error = float(torch.stack(errors).max())
    if not error < ERROR_LIMIT:
        raise SystemExit(f"{operation.name} is {error:.3g} from its twin, past {ERROR_LIMIT}")
    time = time_graph([partial(operation.run, ours, each) for each in caches])
    moved = sum(counts) * operation.token_bytes + len(counts) * operation.sequence_bytes
    return {"us": time, "gb_per_s": moved / time / 1e3, "error": error}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", type=Path)
    parser.add_argument("--only", default="", help="only rows whose name holds this word")
    arguments = parser.parse_args()
    rows: list[dict[str, Any]] = []
    for model, layer in LAYERS.items():
        for step, counts in STEPS.items():
            for operation in layer(sum(counts), describe(counts)):
                name = f"{model:20}{step:18}{operation.name:14}"
                if arguments.only in name:
                    found = measure(operation, counts)
                    print(name, "{us:9.1f} us {gb_per_s:7.0f} GB/s {error:9.1e}".format(**found))
                    rows.append({"model": model, "step": step, "kernel": operation.name, **found})
    if arguments.json:
        arguments.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
