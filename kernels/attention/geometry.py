"""An attention layer's sizes, as compile-time constants of the kernels."""

import math
from dataclasses import dataclass, field

from torch import Tensor

from nibble.kernels.runtime.launch import next_power_of_2, nvidia_arch
from nibble.kernels.specs import Attention


@dataclass(frozen=True)
class Span:
    """A run of a head's channels, of which RoPE rotates the first `2 * pairs`."""

    width: int
    pairs: int = 0
    interleaved: bool = False
    planes: int = 1  # 2 with an FP8 cache; see fp8.py
    normalized: bool = False  # by an RMS norm without a weight

    @property
    def block(self) -> int:
        """The width in a tile: a power of two, with at least 16 channels in each plane."""
        return max(16 * self.planes, next_power_of_2(self.width))


@dataclass(frozen=True)
class Geometry:
    """The sizes and options of one layer on one rank.

    A key's channels are `main` and then `pe`. A value, and a head's output, is as wide as `main`.
    Only a latent cache has `pe`, its RoPE channels, and its values are its keys' `main` part.
    """

    heads: int
    kv_heads: int
    group: int  # query head h reads KV head (h + offset) // group
    offset: int
    main: Span
    pe: Span
    latent: bool
    window: int  # 0 for none
    page_size: int
    page_stride: int
    scale: float  # the softmax scale times log2(e)
    eps: float
    fp8: bool
    ptx: bool  # whether FP8 is upcast by inline PTX
    value_norm: bool = field(default=False, kw_only=True)

    @property
    def width(self) -> int:
        return self.main.width + self.pe.width

    @property
    def page_bits(self) -> int:
        return self.page_size.bit_length() - 1

    @property
    def head_stride(self) -> int:
        return self.page_size * self.width

    @property
    def second_offset(self) -> int:
        """The distance from a key in the cache to its value or, in a latent cache, its `pe`."""
        return self.main.width if self.latent else self.kv_heads * self.head_stride

    @property
    def second(self) -> Span:
        value = Span(self.main.width, planes=self.main.planes, normalized=self.value_norm)
        return self.pe if self.latent else value

    @property
    def token_elements(self) -> int:
        """The elements that one token takes in a tile, padding included."""
        return self.main.block + self.second.block

    @property
    def token_bytes(self) -> int:
        """The bytes that one token takes in a tile of a 16-bit or FP8 cache."""
        return self.token_elements * (1 if self.fp8 else 2)

    @property
    def summary(self) -> str:
        """What decides the kernels' speed, as a part of a timed choice's name."""
        heads = f"{self.heads} heads over {self.kv_heads} of {self.width}"
        return f"{heads}, window {self.window}, pages of {self.page_size}{', fp8' * self.fp8}"


def describe(heads: int, cache: Tensor, spec: Attention) -> Geometry:
    """Derive the geometry from the number of query heads, the cache and the spec."""
    _, _, kv_heads, page_size, width = cache.shape
    if not cache[0].is_contiguous():
        raise ValueError("each page of the KV cache must be contiguous")
    pairs = spec.rotary.table.shape[2] if spec.rotary else 0
    interleaved = bool(spec.rotary and spec.rotary.interleaved)
    fp8 = cache.itemsize == 1
    if fp8 and (width % 2 or spec.cache_scales is None):
        raise ValueError("an FP8 cache needs scales, and heads of an even size")
    group, offset = (heads, 0) if kv_heads == 1 else (spec.group_size, spec.head_offset)
    return Geometry(
        heads=heads,
        kv_heads=kv_heads,
        group=group,
        offset=offset,
        main=Span(width, pairs, interleaved, planes=1 + fp8),
        pe=Span(0),
        latent=False,
        window=spec.window or 0,
        page_size=page_size,
        page_stride=cache.stride(0),
        scale=spec.scale * math.log2(math.e),
        eps=float(spec.norm_eps),
        fp8=fp8,
        ptx=fp8 and nvidia_arch(cache.device) > 0,
        value_norm=spec.value_norm,
    )
