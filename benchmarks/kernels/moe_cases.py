"""The MoE blocks that are timed: their shapes, random weights and routing, and exact results."""

import functools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nibble.kernels.reference import matmul as twins
from nibble.kernels.runtime.timing import time_graph
from nibble.kernels.specs import Activation, FeedForward
from nibble.kernels.weight import Format, QuantWeight


@dataclass(frozen=True)
class Shape:
    experts: int
    top_k: int
    hidden: int
    width: int


@dataclass(frozen=True)
class Layer:
    shape: Shape
    gate_up: QuantWeight  # the gate rows, then the up rows
    down: QuantWeight

    @property
    def nbytes(self) -> int:
        return self.gate_up.nbytes + self.down.nbytes

    def spec(self, clamped: bool = False) -> FeedForward:
        width = self.shape.width
        gate, up = self.gate_up.rows(slice(width)), self.gate_up.rows(slice(width, None))
        return FeedForward(gate, up, self.down, Activation("clamped_swiglu" if clamped else "silu"))


@dataclass(frozen=True)
class Batch:
    hidden: Tensor  # bf16 [T, hidden]
    ids: Tensor  # int32 [T, top_k]
    weights: Tensor  # float32 [T, top_k]
    logits: Tensor  # bf16 [T, experts] that give this routing, for a peer with its own top-k


Block = Callable[[Batch], Tensor]

FORMATS = ("int4", "nvfp4", "mxfp4")
TOKENS = (1, 4, 16, 64, 256, 1024, 4096, 8192)
SHAPES = {
    "qwen3-30b": Shape(128, 8, 2048, 768),
    "gpt-oss-20b": Shape(32, 4, 2880, 2880),
    "kimi-k2-tp8": Shape(384, 8, 7168, 256),
    "mixtral-8x7b": Shape(8, 2, 4096, 14336),
}


def random_matrix(name: str, *shape: int, integer_group: int = 128) -> QuantWeight:
    """Make random codes, with scales that keep outputs near unit size. `name` may end in -asym."""
    format, (*lead, n, k) = Format(name.removesuffix("-asym")), shape
    group = {Format.NVFP4: 16, Format.MXFP4: 32}.get(format, integer_group)
    integers = functools.partial(torch.randint, dtype=torch.uint8, device="cuda")
    codes = integers(256, (*lead, n, k * format.bits // 8))
    spread = torch.rand(*lead, n, k // group, device="cuda") + 0.5
    unit = 1 / (2 ** (format.bits - 2) * math.sqrt(k))
    if format is Format.MXFP4:
        return QuantWeight(format, codes, ((spread * unit).log2().round() + 127).byte(), group)
    if format is Format.NVFP4:
        global_scale = (torch.rand(lead, device="cuda") + 0.5) * unit / 256
        return QuantWeight(
            format, codes, (spread * 256).to(torch.float8_e4m3fn), group, None, global_scale
        )
    middle = 2 ** (format.bits - 1)
    zeros = integers(middle - 2, middle + 2, spread.shape) if name.endswith("-asym") else None
    return QuantWeight(format, codes, (spread * unit).bfloat16(), group, zeros)


def random_layer(shape: Shape, format: str) -> Layer:
    group = math.gcd(128, shape.hidden, shape.width)
    matrix = functools.partial(random_matrix, format, shape.experts, integer_group=group)
    return Layer(shape, matrix(2 * shape.width, shape.hidden), matrix(shape.hidden, shape.width))


def random_batches(shape: Shape, tokens: int, skewed: bool = False) -> list[Batch]:
    """Make batches with uniform routing or, if `skewed`, with an expert's odds as 1 / its rank."""
    odds = torch.ones(shape.experts, device="cuda")
    odds = 1 / odds.cumsum(0) if skewed else odds

    def batch() -> Batch:
        ids = torch.multinomial(odds.expand(tokens, -1), shape.top_k)
        chosen = torch.randn(tokens, shape.top_k, device="cuda").mul(0.5).bfloat16()
        logits = chosen.new_full((tokens, shape.experts), -10).scatter(1, ids, chosen)
        hidden = torch.randn(tokens, shape.hidden, device="cuda").bfloat16()
        return Batch(hidden, ids.int(), chosen.float().softmax(1), logits)

    return [batch() for _ in range(12 if tokens <= 256 else 4)]


def exact(layer: Layer, batch: Batch, clamped: bool = False) -> Tensor:
    experts = twins.Experts(layer.spec(clamped), range(layer.shape.experts), torch.float32)
    return experts(batch.hidden.float(), batch.ids, batch.weights)


def copies_needed(layer: Layer) -> int:
    """The number of copies of the weights that keeps the L2 cache from serving them."""
    return max(2, min(4, math.ceil(1.2e9 / layer.nbytes)))


def time_block(copies: Sequence[Block], batches: Sequence[Batch]) -> float:
    """Time a batch in microseconds. Successive batches go to successive copies of the layer."""
    calls = [functools.partial(copies[i % len(copies)], batch) for i, batch in enumerate(batches)]
    for call in calls:
        call()
    return time_graph(calls)


def floor(layer: Layer, batches: Sequence[Batch], bandwidth: float, rate: float) -> float:
    """The roofline, in microseconds: reading the active experts once, or the FLOPs if longer."""
    shape = layer.shape
    touched = statistics.mean(len(batch.ids.unique()) for batch in batches)
    flops = 6 * shape.hidden * shape.width * batches[0].ids.numel()
    return 1e6 * max(layer.nbytes * touched / shape.experts / bandwidth, flops / rate)
