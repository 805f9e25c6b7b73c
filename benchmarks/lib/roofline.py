"""The roofline of the benchmarks' models: their speed if only bytes and FLOPs took time."""

import math
from typing import NamedTuple

BF16, FP8, NVFP4, MXFP4 = 2, 1, 9 / 16, 17 / 32  # bytes for each weight, with its scales


class Sizes(NamedTuple):
    """A model's sizes. Weights are counted over all layers, and paired with the bytes of each."""

    dense: dict[float, int]  # the weights that every token uses, counted by bytes for each
    expert: tuple[int, float]  # one expert of every layer
    num_experts: int
    top_k: int
    head: tuple[int, float]  # lm_head
    full_layers: int  # layers of full attention
    windowed_layers: int = 0  # layers of attention over a sliding window
    state: int = 0  # float32 values of one sequence's recurrent state
    query_width: int = 4096  # heads x head size
    cached_width: int = 1024  # the values that one token adds to one layer's KV cache
    window: int = 128
    windowed_widths: tuple[int, int] | None = None  # those two for windowed layers, if they differ
    tied: bool = False  # lm_head is the embedding too

    def read_bytes(self, experts: float) -> float:
        """The bytes of weights that a step reads if it touches this many experts a layer."""
        dense = sum(size * count for size, count in self.dense.items())
        return dense + experts * math.prod(self.expert) + math.prod(self.head)

    @property
    def weight_bytes(self) -> float:
        """The bytes of all weights, the embedding included."""
        return self.read_bytes(self.num_experts) + (not self.tied) * self.head[0] * BF16


SIZES = {
    "qwen3-30b-nvfp4": Sizes(
        dense={NVFP4: 48 * 2048 * 9216, BF16: 48 * 2048 * 128},
        expert=(48 * 3 * 2048 * 768, NVFP4),
        num_experts=128,
        top_k=8,
        head=(151936 * 2048, BF16),
        full_layers=48,
    ),
    "gpt-oss-20b": Sizes(
        dense={BF16: 24 * 2880 * (9216 + 32)},
        expert=(24 * 3 * 2880 * 2880, MXFP4),
        num_experts=32,
        top_k=4,
        head=(201088 * 2880, BF16),
        full_layers=12,
        windowed_layers=12,
    ),
    "nemotron-3.5-lightning": Sizes(
        dense={
            FP8: 23 * 2688 * (10304 + 4096),  # Mamba's projections
            NVFP4: 23 * 2 * 2688 * 3712,  # shared experts
            BF16: 2688 * (6 * 8704 + 23 * 128),  # attention and routers
        },
        expert=(23 * 2 * 2688 * 1856, NVFP4),
        num_experts=128,
        top_k=6,
        head=(131072 * 2688, NVFP4),
        full_layers=6,
        state=23 * (64 * 64 * 128 + 3 * 6144),
        cached_width=512,
    ),
    "qwen3.6-35b": Sizes(
        dense={
            FP8: 2048 * (30 * 16384 + 10 * 13312),  # delta nets and attention
            NVFP4: 40 * 3 * 2048 * 512,  # shared experts
            BF16: 2048 * (30 * 64 + 40 * 257),  # gates and routers
        },
        expert=(40 * 3 * 2048 * 512, NVFP4),
        num_experts=256,
        top_k=8,
        head=(248320 * 2048, NVFP4),
        full_layers=10,
        state=30 * (32 * 128 * 128 + 3 * 8192),
    ),
    # Latent attention is counted with expanded keys and values, the form with the fewest FLOPs.
    "kimi-shard": Sizes(
        dense={
            BF16: 12 * (7168 * (2112 + 1024) + 1536 * 1536 + 512 * 2048) + 11 * 7168 * 384,
            NVFP4: 3 * 7168 * (2304 + 11 * 256),  # the dense MLP and shared experts
        },
        expert=(11 * 3 * 7168 * 256, NVFP4),
        num_experts=384,
        top_k=8,
        head=(20480 * 7168, BF16),
        full_layers=12,
        query_width=8 * (192 + 128) // 2,
        cached_width=576,
    ),
    "moonlight-16b-nvfp4": Sizes(
        dense={
            BF16: 27 * (2048 * (3072 + 576 + 2048) + 512 * 4096) + 26 * 2048 * 64,
            NVFP4: 3 * 2048 * (11264 + 26 * 2816),
        },
        expert=(26 * 3 * 2048 * 1408, NVFP4),
        num_experts=64,
        top_k=6,
        head=(163840 * 2048, BF16),
        full_layers=27,
        query_width=16 * (192 + 128) // 2,
        cached_width=576,
    ),
    # A full-attention layer has one projection for its keys and values.
    "gemma-4-26b-nvfp4": Sizes(
        dense={BF16: 2816 * (25 * 12288 + 5 * 17408 + 30 * (3 * 2112 + 128))},
        expert=(30 * 3 * 2816 * 704, NVFP4),
        num_experts=128,
        top_k=8,
        head=(262144 * 2816, BF16),
        full_layers=5,
        windowed_layers=25,
        query_width=16 * 512,
        cached_width=2 * 2 * 512,
        window=1024,
        windowed_widths=(16 * 256, 2 * 8 * 256),
        tied=True,
    ),
    "laguna-xs-nvfp4": Sizes(
        dense={
            BF16: 2048 * (10 * (14336 + 48) + 30 * (18432 + 64) + 39 * 256),
            NVFP4: 3 * 2048 * (8192 + 39 * 512),
        },
        expert=(39 * 3 * 2048 * 512, NVFP4),
        num_experts=256,
        top_k=8,
        head=(100352 * 2048, BF16),
        full_layers=10,
        windowed_layers=30,
        query_width=48 * 128,
        cached_width=2 * 8 * 128,
        window=512,
        windowed_widths=(64 * 128, 2 * 8 * 128),
    ),
}
SIZES["qwen3-30b-fp8"] = SIZES["qwen3-30b-nvfp4"]._replace(
    dense={FP8: 48 * 2048 * 9216, BF16: 48 * 2048 * 128}, expert=(48 * 3 * 2048 * 768, FP8)
)
SIZES["qwen3.6-35b-nvfp4"] = SIZES["qwen3.6-35b"]._replace(
    dense={
        NVFP4: 40 * 3 * 2048 * 512,
        BF16: 2048 * (30 * (16384 + 64) + 10 * 13312 + 40 * 257),
    },
    head=(248320 * 2048, BF16),
)


def roofline(
    model: str,
    tokens: int,
    context: float,
    decode: bool,
    bandwidth: float,
    rate: float,
    cache_bytes: int = BF16,
) -> float:
    """Tokens a second for steps of `tokens`, with uniform routing. `rate` is FLOPs a second."""
    s = SIZES[model]
    widths = s.query_width, s.cached_width
    queried, cached = (
        s.full_layers * context * full + s.windowed_layers * min(context, s.window) * windowed
        for full, windowed in zip(widths, s.windowed_widths or widths, strict=True)
    )
    moved = s.read_bytes(s.num_experts * (1 - (1 - s.top_k / s.num_experts) ** tokens))
    # A recurrent state is read and written, in float32.
    moved += decode * tokens * (cached * cache_bytes + 2 * 4 * s.state)
    weights = sum(s.dense.values()) + s.top_k * s.expert[0] + decode * s.head[0]
    flops = tokens * (2 * weights + 4 * queried + 4 * s.state)
    return tokens / max(moved / bandwidth, flops / rate)
