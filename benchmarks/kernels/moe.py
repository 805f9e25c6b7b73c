"""Times one MoE block, from hidden states and routing to the summed output, beside vLLM's kernels.

    python -m benchmarks.kernels.moe [--json FILE]

Without vLLM the peers' figures are the recorded ones. docs/performance.md has the method.
"""

import argparse
import contextlib
import functools
import gc
import itertools
import multiprocessing
import os
import statistics
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from benchmarks.kernels import moe_cases, vllm_moe
from benchmarks.kernels.moe_cases import FORMATS, SHAPES, TOKENS, Batch, Block, Layer
from benchmarks.lib.common import RECORDED, Row, ceilings, describe_device, prepare_vllm, write_json
from nibble.kernels.dispatch.backend import Backend
from nibble.kernels.runtime.launch import cdiv
from nibble.kernels.runtime.timing import time_graph

OURS = "nibble"
ERROR_LIMITS = {OURS: 0.01} | dict.fromkeys(vllm_moe.PEERS, 0.015)
CHECKED_TOKENS = 64
OTHER_FORMATS = ("int4-asym", "int8", "int8-asym")
BACKEND = Backend(torch.device("cuda"), torch.bfloat16)

Limits = tuple[float, float]


def build(name: str, layer: Layer, tokens: Sequence[int]) -> Block:
    if name != OURS:
        return vllm_moe.build(vllm_moe.PEERS[name], layer, tokens)
    count = layer.shape.experts
    experts = BACKEND.experts(layer.spec(), range(count), count)  # what the engine's layers call
    return lambda batch: experts(batch.hidden, batch.ids, batch.weights)


def measure(
    layer: Layer, names: Sequence[str], tokens: Sequence[int], limits: Limits, skewed: bool = False
) -> list[Row]:
    """Measure a row for each count of tokens. A kernel whose output is wrong is not timed."""
    batches = {n: moe_cases.random_batches(layer.shape, n, skewed) for n in sorted(tokens)[::-1]}
    checked = {n: slice(None, None, cdiv(n, CHECKED_TOKENS)) for n in batches}
    samples = [[part[checked[n]] for part in vars(batches[n][0]).values()] for n in batches]
    joined = Batch(*map(torch.cat, zip(*samples, strict=True)))
    sizes = [len(sample[0]) for sample in samples]
    exact = functools.cache(lambda clamped: moe_cases.exact(layer, joined, clamped).split(sizes))
    rows = {
        n: {"tokens": n, "floor_us": moe_cases.floor(layer, b, *limits), "times": {}, "errors": {}}
        for n, b in batches.items()
    }
    for name in names:
        try:
            copies = [build(name, layer, tokens) for _ in range(moe_cases.copies_needed(layer))]
            clamped = name != OURS and vllm_moe.PEERS[name].clamped
            for n, expected in zip(batches, exact(clamped), strict=True):
                got = copies[0](batches[n][0])[checked[n]].float()
                error = rows[n]["errors"][name] = float((got - expected).norm() / expected.norm())
                if error < ERROR_LIMITS[name]:
                    rows[n]["times"][name] = moe_cases.time_block(copies, batches[n])
                else:
                    print(f"{name} is {error:.3g} from float32 at {n} tokens", flush=True)
            del copies
        except Exception as failure:
            print(f"{name} was not measured: {failure!r:.300}", flush=True)
        release()
    return [rows[n] for n in tokens]


def release() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def worker(shape: str, format: str, tokens: list[int], peers: bool, pipe: Connection) -> None:
    """Compile in parallel with the other workers, then measure when given the GPU."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    layer = moe_cases.random_layer(SHAPES[shape], format)
    names = [
        OURS,
        *(n for n, peer in vllm_moe.PEERS.items() if peers and format in peer.formats),
    ]
    for name in names:
        with contextlib.suppress(Exception):  # `measure` reports it
            block = build(name, layer, tokens)
            for n in sorted(tokens, reverse=True):
                block(moe_cases.random_batches(layer.shape, n)[0])
            del block
        release()
    torch.cuda.synchronize()
    pipe.send("ready")
    limits = pipe.recv()
    pipe.send(measure(layer, names, tokens, limits))
    if format == "nvfp4":
        pipe.send(measure(layer, names, tokens, pipe.recv(), skewed=True))


def run_case(case: tuple[str, str], pipe: Connection, limits: Limits) -> list[Row]:
    """Let one worker measure. If a kernel's fault kills it, the other workers' rows are kept."""
    try:
        pipe.send(limits)
        return pipe.recv()
    except (EOFError, OSError):
        print(*case, "was not measured: its process died", flush=True)
        return []


def summarize(shape: str, format: str, row: Row, use_recorded: bool) -> Row:
    times = row["times"]
    ours = times.get(OURS)
    peer = min(times.keys() - {OURS}, key=times.get, default=None)
    peer_us = times.get(peer)
    recorded = RECORDED["moe_us"].get(f"{shape} {format}", {}).get(str(row["tokens"]))
    if peer is None and use_recorded and recorded:
        peer, peer_us = f"{recorded[0]} (recorded)", recorded[1]
    return {
        "shape": shape,
        "format": format,
        "tokens": row["tokens"],
        "us": ours,
        "floor_us": row["floor_us"],
        "peer": peer,
        "peer_us": peer_us,
        "speedup": peer_us / ours if ours and peer_us else None,
        "error": row["errors"].get(OURS),
        "all_us": times,
    }


def dense_rows() -> list[Row]:
    """Time an 8192 x 8192 linear layer beside cuBLAS's bf16 GEMM."""
    rows = []
    plain = list(torch.randn(3, 8192, 8192, device="cuda", dtype=torch.bfloat16) / 90)
    for format in FORMATS:
        weight = moe_cases.random_matrix(format, 8192, 8192)
        copies: list[Callable] = [BACKEND.linear([weight]) for _ in range(8)]
        for tokens in (1, 4, 16, 256, 4096):
            x = torch.randn(tokens, 8192, device="cuda").bfloat16()
            expected = x.float() @ weight.dequantize().T
            error = float((copies[0](x) - expected).norm() / expected.norm())
            if not error < ERROR_LIMITS[OURS]:
                raise SystemExit(f"the dense {format} layer is {error:.3g} from float32")
            ours = time_graph([functools.partial(layer, x) for layer in copies])
            peer = time_graph([functools.partial(torch.matmul, x, w.T) for w in plain * 2])
            row = {"format": format, "tokens": tokens, "us": ours, "bf16_us": peer}
            rows.append(row | {"speedup": peer / ours, "error": error})
    return rows


def print_table(title: str, rows: Sequence[Row]) -> None:
    print(f"\n{title}: microseconds (speed-up over the fastest peer, or else ratio to the floor)")
    for name, group in itertools.groupby(rows, lambda row: f"{row['shape']} {row['format']}"):
        cells = (
            f"{row['us']:7.1f} ({row['speedup'] or row['us'] / row['floor_us']:.2f})"
            if row["us"]
            else "wrong".rjust(14)
            for row in group
        )
        print(name.ljust(22), *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--tokens", nargs="+", type=int, default=list(TOKENS))
    parser.add_argument("--no-peers", action="store_true", help="use the recorded figures")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    peers = not args.no_peers and prepare_vllm()
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

    context, pipes = multiprocessing.get_context("spawn"), {}
    others = [("qwen3-30b", format) for format in OTHER_FORMATS]
    for case in [*itertools.product(args.shapes, args.formats), *others]:
        pipes[case], theirs = context.Pipe()
        context.Process(target=worker, args=(*case, args.tokens, peers, theirs)).start()
        theirs.close()
    for pipe in pipes.values():
        with contextlib.suppress(EOFError):  # `run_case` reports it.
            pipe.recv()
    limits = ceilings()
    result: Row = {
        "device": describe_device(*limits),
        "rows": [],
        "skewed": [],
        "other_formats": [],
    }
    result["peers"] = "measured in this run" if peers else f"recorded: {RECORDED['source']}"
    runs = [(case, "other_formats" if case in others else "rows") for case in pipes]
    for case, key in runs + [(case, "skewed") for case in pipes if case[1] == "nvfp4"]:
        use_recorded = key == "rows" and not peers
        rows = run_case(case, pipes[case], limits)
        result[key] += [summarize(*case, row, use_recorded) for row in rows]
        write_json(args.json, result)
    result["dense"] = dense_rows()
    write_json(args.json, result)

    print(result["device"], f"Peers: {result['peers']}", sep="\n")
    for key in ("rows", "skewed", "other_formats"):
        print_table(key, result[key])
    print(
        "\ndense:", *(f"{r['format']} x{r['tokens']} {r['speedup']:.2f};" for r in result["dense"])
    )
    if speedups := [row["speedup"] for row in result["rows"] if row["speedup"]]:
        mean = statistics.geometric_mean(speedups)
        print(f"\n{len(speedups)} cells: geometric mean {mean:.3f}, lowest {min(speedups):.3f}")
    cells = len(args.shapes) * len(args.formats) * len(args.tokens)
    if sum(bool(row["us"]) for row in result["rows"]) < cells:
        raise SystemExit("some cells were wrong or failed")


if __name__ == "__main__":
    main()
