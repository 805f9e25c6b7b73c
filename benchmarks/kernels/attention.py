"""Times attention, norm and routing on a GPU, each after a check against its torch twin.

    python -m benchmarks.kernels.attention [--json FILE] [--only PATTERN] [--no-peers]

A time is the median over replays of a CUDA graph, which holds one call for each of several copies
of the cache or weights; the L2 cache is flushed before each replay. Consecutive calls overlap by
programmatic dependent launch, as they do in a model. Nibble's time includes QK norm, RoPE, the
cache write and paging, while torch's SDPA is given finished, contiguous keys and values. Where vLLM
can be imported, its FlashAttention 3 is timed too, on a paged cache that is already written.
Neither peer has sinks, and neither is timed with an FP8 cache or for MLA.
"""

import argparse
import functools
import json
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from nibble.kernels.attention import paged
from nibble.kernels.attention.mla import launcher as mla
from nibble.kernels.elementwise import norm
from nibble.kernels.moe import router as routing
from nibble.kernels.reference import attention as paged_twin
from nibble.kernels.reference import mla as mla_twin
from nibble.kernels.reference import norm as norm_twin
from nibble.kernels.reference import routing as routing_twin
from nibble.kernels.runtime.workspace import Workspace
from nibble.kernels.specs import MLA, Attention, AttentionMetadata, CacheSpec, Rotary, Router

DEVICE, DTYPE = torch.device("cuda"), torch.bfloat16
WORKSPACE = Workspace(torch.device("cuda"))
PAGE_SIZE = 16
FLUSH_BYTES = 256 << 20
ERROR_LIMIT = 0.015
PEERS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}

Row = dict[str, Any]


@dataclass(frozen=True)
class Model:
    heads: int
    cache: CacheSpec
    pairs: int
    norm: bool = False
    sinks: bool = False


MODELS = {
    "qwen3-30b": Model(32, CacheSpec(4, 128), 64, norm=True),
    "gpt-oss": Model(64, CacheSpec(8, 64), 32, sinks=True),
    "kimi-tp8": Model(8, CacheSpec(1, 576, latent=True), 32),
    "mla-tp8": Model(16, CacheSpec(1, 576, latent=True), 32),
    "qwen3.6": Model(16, CacheSpec(2, 256), 32, norm=True),
    "nemotron": Model(32, CacheSpec(2, 128), 0),
    "gemma-4": Model(16, CacheSpec(2, 512), 256, norm=True),
}
MODELS |= {
    f"{name} fp8": replace(model, cache=replace(model.cache, dtype=torch.float8_e4m3fn))
    for name, model in MODELS.items()
}
TOKENS = [1, 32, 256, 8192]


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=DTYPE, device=DEVICE)


def copies(tensor: Tensor) -> list[Tensor]:
    return [tensor.clone() for _ in range(min(max(FLUSH_BYTES // tensor.nbytes, 2), 48))]


def microseconds(call: Callable[[Tensor], object], inputs: Sequence[Tensor]) -> float:
    call(inputs[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for tensor in inputs:
            call(tensor)
    flush, times = torch.zeros(FLUSH_BYTES // 4, device=DEVICE), []
    for _ in range(9):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        flush.sum()  # a read, so that no dirty lines are left to write back
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(1000 * start.elapsed_time(end) / len(inputs))
    return statistics.median(times)


def checked_error(got: Tensor, expected: Tensor) -> float:
    error = float((got.float() - expected.float()).norm() / expected.float().norm())
    if not error < ERROR_LIMIT:
        raise SystemExit(f"the kernel is {error:.3g} from its twin; the limit is {ERROR_LIMIT}")
    return error


@dataclass(frozen=True)
class Lengths:
    """A step of equal sequences."""

    count: int
    length: int
    new: int  # the tokens of each that are in this step

    def __str__(self) -> str:
        if self.new == 1:
            return f"decode {self.count}x{self.length}"
        context = f" after {self.length - self.new}" if self.new < self.length else ""
        return f"prefill {self.count}x{self.new}{context}"

    @property
    def num_scores(self) -> float:
        """The pairs of a query and a key that it sees, for one head."""
        return self.count * self.new * (self.length - self.new / 2)

    def metadata(self) -> AttentionMetadata:
        """Describe the step, on shuffled pages."""
        table = torch.randperm(self.count * self.length // PAGE_SIZE, device=DEVICE)
        table, rows = table.view(self.count, -1), torch.arange(self.count + 1, device=DEVICE)
        positions = torch.arange(self.length - self.new, self.length, device=DEVICE)
        slots = table[:, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        return AttentionMetadata(
            query_start_loc=(rows * self.new).int(),
            seq_lens=torch.full_like(rows[1:], self.length).int(),
            rows=rows[:-1].int(),
            page_table=table.int(),
            positions=positions.repeat(self.count).int(),
            slot_mapping=slots.flatten().int(),
            decode_only=self.new == 1,
        )

    def random_cache(self, spec: CacheSpec) -> Tensor:
        shape = spec.shape(self.count * self.length // PAGE_SIZE, PAGE_SIZE)
        return randn(*shape).to(spec.dtype or DTYPE)

    def random_rotary(self, pairs: int, interleaved: bool) -> Rotary:
        angles = 6 * torch.rand(self.length, pairs, device=DEVICE)
        return Rotary(torch.stack([angles.cos(), angles.sin()], 1), interleaved)


DECODES = [(1, 256), (32, 256), (256, 256), (12, 8192), (32, 8192), (1, 32768)]
PREFILLS = [(4, 2048, 2048), (1, 16384, 16384), (1, 60000, 8192), (1, 60000, 512), (1, 60000, 32)]
STEPS = [Lengths(*sizes, 1) for sizes in DECODES] + [Lengths(*sizes) for sizes in PREFILLS]


class Step:
    """The inputs of ordinary attention, which its peers are timed on too."""

    def __init__(self, model: Model, lengths: Lengths) -> None:
        self.model, self.metadata = model, lengths.metadata()
        self.count, self.length, self.new = lengths.count, lengths.length, lengths.new
        kv_heads, dim, fp8 = model.cache.num_heads, model.cache.head_dim, model.cache.dtype
        self.spec = Attention(
            scale=dim**-0.5,
            group_size=model.heads // kv_heads,
            rotary=lengths.random_rotary(model.pairs, False) if model.pairs else None,
            q_norm=randn(dim) if model.norm else None,
            k_norm=randn(dim) if model.norm else None,
            sinks=randn(model.heads).float() if model.sinks else None,
            cache_scales=torch.full((2, kv_heads), 0.9, device=DEVICE) if fp8 else None,
        )
        projected = randn(self.count * self.new, model.heads + 2 * kv_heads, dim)
        self.q, self.k, self.v = projected.split([model.heads, kv_heads, kv_heads], 1)
        self.cache = lengths.random_cache(model.cache)

    def run(self, cache: Tensor, module: ModuleType = paged) -> Tensor:
        scratch = [WORKSPACE] if module is paged else []
        return module.attend(self.q, self.k, self.v, cache, self.metadata, self.spec, *scratch)

    def peer_microseconds(self, peer: SDPBackend) -> float | None:
        kv_heads, dim = self.model.cache.num_heads, self.model.cache.head_dim
        q = randn(self.count, self.model.heads, self.new, dim)

        def call(kv: Tensor) -> Tensor:
            return F.scaled_dot_product_attention(q, *kv, is_causal=self.new > 1, enable_gqa=True)

        inputs = copies(randn(2, self.count, kv_heads, self.length, dim))
        with sdpa_kernel(peer):
            try:
                call(inputs[0])
            except RuntimeError:  # this build of torch lacks the backend, or it refuses the shape
                return None
            return microseconds(call, inputs)

    def flash3_microseconds(self) -> float | None:
        attend = flash3()
        if attend is None:
            return None
        q = self.q.contiguous()

        def call(kv: Tensor) -> Tensor:
            return attend(
                q,
                *kv,
                max_seqlen_q=self.new,
                cu_seqlens_q=self.metadata.query_start_loc,
                max_seqlen_k=self.length,
                seqused_k=self.metadata.seq_lens,
                block_table=self.metadata.page_table,
                causal=True,
                fa_version=3,
            )

        inputs = copies(self.cache.permute(1, 0, 3, 2, 4).contiguous())
        try:
            call(inputs[0])
        except Exception as error:
            print(f"FlashAttention 3 refused: {error!r}")
            return None
        return microseconds(call, inputs)


@functools.cache
def flash3() -> Callable[..., Tensor] | None:
    try:
        from vllm.vllm_flash_attn import flash_attn_varlen_func
    except Exception as error:  # a vLLM built for another torch fails in many ways
        print(f"FlashAttention 3 is left out: {error!r}")
        return None
    return flash_attn_varlen_func


def attention_row(model: Model, lengths: Lengths, peers: bool) -> Row:
    step = Step(model, lengths)
    error = checked_error(step.run(step.cache), step.run(step.cache.clone(), paged_twin))
    time = microseconds(step.run, copies(step.cache))
    flops = 4 * model.heads * model.cache.head_dim * lengths.num_scores
    row = {"us": time, "error": error} | rate(lengths, time, step.cache.nbytes, flops)
    if peers and not model.cache.dtype:
        if lengths.new in (1, lengths.length):  # SDPA's causal mask starts at the first key.
            row |= {f"{name}_us": step.peer_microseconds(peer) for name, peer in PEERS.items()}
        row["flash3_us"] = step.flash3_microseconds()
    return row


def mla_row(model: Model, lengths: Lengths, peers: bool) -> Row:
    """Time all of MLA between its projections. Operations are counted as in the expanded form."""
    cache, metadata = lengths.random_cache(model.cache), lengths.metadata()
    spec = MLA(
        scale=192**-0.5,
        kv_up=randn(model.heads, 256, 512) / 512**0.5,
        nope_dim=128,
        kv_norm=randn(512),
        rotary=lengths.random_rotary(model.pairs, True),
        cache_scales=torch.full((2, 1), 0.9, device=DEVICE) if model.cache.dtype else None,
    )
    q, kv = randn(len(metadata.positions), model.heads, 192), randn(len(metadata.positions), 576)

    def run(cache: Tensor) -> Tensor:
        return mla.attend_latent(q, kv, cache, metadata, spec, WORKSPACE)

    error = checked_error(run(cache), mla_twin.attend_latent(q, kv, cache.clone(), metadata, spec))
    time, flops = microseconds(run, copies(cache)), 640 * model.heads * lengths.num_scores
    return {"us": time, "error": error} | rate(lengths, time, cache.nbytes, flops)


def rate(lengths: Lengths, time: float, cache_bytes: int, flops: float) -> Row:
    if lengths.new == 1:
        return {"gb_per_s": cache_bytes / time / 1e3}
    return {"tflop_per_s": flops / time / 1e6}


def norm_row(tokens: int, hidden: int) -> Row:
    x, residual, weight = randn(tokens, hidden), randn(tokens, hidden), randn(hidden)
    results = (module.rms_norm(x, weight, 1e-6, residual.clone()) for module in (norm, norm_twin))
    error = checked_error(*results)
    time = microseconds(lambda total: norm.rms_norm(x, weight, 1e-6, total), copies(residual))
    return {"us": time, "error": error, "gb_per_s": 4 * x.nbytes / time / 1e3}


def route_row(tokens: int, hidden: int, experts: int, top_k: int) -> Row:
    x, router = randn(tokens, hidden), Router(randn(experts, hidden) / hidden**0.5, top_k)
    # Compared as a weight for every expert, since near ties may come in either order.
    picks = routing.route(x, router, WORKSPACE), routing_twin.route(x, router)
    zeros = torch.zeros(tokens, experts, device=DEVICE)
    error = checked_error(*(zeros.scatter(1, ids.long(), weights) for ids, weights in picks))
    time = microseconds(
        lambda w: routing.route(x, replace(router, weight=w), WORKSPACE), copies(router.weight)
    )
    return {"us": time, "error": error}


def cases(peers: bool) -> Iterator[tuple[str, Callable[[], Row]]]:
    for name, model in MODELS.items():
        row = mla_row if model.cache.latent else attention_row
        for lengths in STEPS:
            yield f"{name} {lengths}", functools.partial(row, model, lengths, peers)
    for tokens in TOKENS:
        yield f"qwen3-30b norm {tokens}", functools.partial(norm_row, tokens, 2048)
    for name, sizes in {"qwen3-30b": (2048, 128, 8), "gpt-oss": (2880, 32, 4)}.items():
        for tokens in TOKENS:
            yield f"{name} route {tokens}", functools.partial(route_row, tokens, *sizes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows there")
    parser.add_argument("--only", default="", metavar="PATTERN", help="such as 'fp8|nemotron'")
    parser.add_argument("--no-peers", action="store_true", help="time Nibble alone")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    torch.manual_seed(0)
    rows = []
    for name, measure in cases(not args.no_peers):
        if re.search(args.only, name):
            row = measure()
            figures = (f"{key} {value:.4g}" for key, value in row.items() if value is not None)
            print(f"{name:42}", "  ".join(figures), flush=True)
            rows.append({"case": name} | row)
    if args.json:
        report = {"device": torch.cuda.get_device_name(), "rows": rows}
        args.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
