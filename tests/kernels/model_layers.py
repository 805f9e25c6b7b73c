"""The GEMM layers of four model families at their real sizes, as tensors without data."""

from dataclasses import dataclass

import torch

from nibble.kernels.gemm.dequant import layers
from nibble.kernels.specs import Activation, FeedForward
from tests.kernels.weights import random_weight
from tests.support import WORKSPACE

BF16 = torch.bfloat16


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


@dataclass(frozen=True)
class Experts:
    kind: str
    count: int
    top_k: int
    hidden: int
    width: int
    activation: str = "silu"

    def build(self):
        """A function that launches the layer for a number of tokens."""
        shapes = [(self.width, self.hidden)] * 2 + [(self.hidden, self.width)]
        gate, up, down = (
            random_weight(self.kind, self.count, *shape, dtype=BF16, device="meta")
            for shape in shapes
        )
        biases = [empty(self.count, n) for n, _ in shapes if self.activation == "clamped_swiglu"]
        gate = None if self.activation == "relu2" else gate
        spec = FeedForward(gate, up, down, Activation(self.activation, 7.0), *biases)
        layer = layers.Experts(spec, range(self.count), self.count, BF16, WORKSPACE)
        dtypes = torch.int32, torch.float32
        return lambda n: layer(
            empty(n, self.hidden), *(empty(n, self.top_k, dtype=dtype) for dtype in dtypes)
        )


@dataclass(frozen=True)
class Dense:
    kind: str
    n: int
    k: int
    dtype: torch.dtype = BF16

    def build(self):
        weight = random_weight(self.kind, self.n, self.k, dtype=self.dtype, device="meta")
        layer = layers.Linear([weight], [None], self.dtype, WORKSPACE)
        return lambda n: layer(empty(n, self.k, dtype=self.dtype))


# Each model's experts, and its narrowest projection, which is the hardest to fill a card with.
MODELS = {
    "Qwen3-30B-A3B": (Experts("nvfp4", 128, 8, 2048, 768), Dense("nvfp4", 2048, 4096)),
    "gpt-oss-20b": (
        Experts("mxfp4", 32, 4, 2880, 2880, "clamped_swiglu"),
        Dense("plain", 2880, 4096),
    ),
    "Kimi-K2.5, one of eight ranks": (
        Experts("int4-group-32", 384, 8, 7168, 256),
        Dense("plain", 2112, 7168),
    ),
    "Nemotron-3.5-Lightning": (
        Experts("nvfp4", 128, 6, 2688, 1856, "relu2"),
        Dense("fp8-tensor", 2688, 4096),
    ),
}
