"""What the attention kernels know when they are compiled: a layer's sizes, and their tiles."""

import functools
import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nibble.kernels.runtime.launch import next_power_of_2, nvidia_arch
from nibble.kernels.specs import Attention


@dataclass(frozen=True)
class Span:
    """A run of a head's channels, of which the first `2 * pairs` are turned."""

    width: int
    pairs: int = 0
    interleaved: bool = False
    planes: int = 1  # of at least 16 channels each, for the products

    @property
    def block(self) -> int:
        return max(16 * self.planes, next_power_of_2(self.width))


@dataclass(frozen=True)
class Geometry:
    """A key is `main` and then `tail`. A value, and so a head's output, is as wide as `main`.

    Only a latent cache has a tail, and its values are the keys' main part.
    """

    heads: int
    kv_heads: int
    group: int  # query head h reads KV head (h + offset) // group
    offset: int
    main: Span
    tail: Span
    latent: bool
    window: int  # 0 for none
    page_size: int
    page_stride: int
    scale: float  # for exp2
    eps: float
    fp8: bool
    ptx: bool  # FP8 is widened by inline assembly

    @property
    def width(self) -> int:
        return self.main.width + self.tail.width

    @property
    def page_bits(self) -> int:
        return self.page_size.bit_length() - 1

    @property
    def head_stride(self) -> int:
        return self.page_size * self.width

    @property
    def second_offset(self) -> int:
        """From a key in the cache to its second part: the value, or a latent's tail."""
        return self.main.width if self.latent else self.kv_heads * self.head_stride

    @property
    def second(self) -> Span:
        return self.tail if self.latent else replace(self.main, pairs=0, interleaved=False)

    @property
    def token_elements(self) -> int:
        """In a tile, padding included."""
        return self.main.block + self.second.block


def describe(heads: int, cache: Tensor, spec: Attention) -> Geometry:
    _, parts, kv_heads, page_size, width = cache.shape
    if not cache[0].is_contiguous():
        raise ValueError("each page of the KV cache must be contiguous")
    pairs = spec.rotary.table.shape[2] if spec.rotary else 0
    interleaved = bool(spec.rotary and spec.rotary.interleaved)
    if parts == 1:
        main, tail = Span(width - 2 * pairs), Span(2 * pairs, pairs, interleaved)
    else:
        main, tail = Span(width, pairs, interleaved), Span(0)
    fp8 = cache.itemsize == 1
    if fp8 and (main.width % 2 or spec.cache_scales is None):
        raise ValueError("an FP8 cache needs scales, and heads of an even size")
    group, offset = (heads, 0) if kv_heads == 1 else (spec.group_size, spec.head_offset)
    return Geometry(
        heads=heads,
        kv_heads=kv_heads,
        group=group,
        offset=offset,
        main=replace(main, planes=1 + fp8),
        tail=replace(tail, planes=1 + fp8),
        latent=parts == 1,
        window=spec.window or 0,
        page_size=page_size,
        page_stride=cache.stride(0),
        scale=spec.scale * math.log2(math.e),
        eps=float(spec.norm_eps),
        fp8=fp8,
        ptx=fp8 and nvidia_arch(cache.device) > 0,
    )


@dataclass(frozen=True)
class Tiles:
    rows: int  # a row is one head of one token
    keys: int
    warps: int
    stages: int
    programs_per_processor: int = 1  # decoding splits sequences until there are this many
    registers: int | None = None  # NVIDIA only: a cap that lets more programs share a processor

    @property
    def options(self) -> dict[str, int]:
        options = {"ROWS": self.rows, "KEYS": self.keys}
        options |= {"num_warps": self.warps, "num_stages": self.stages}
        return options | ({"maxnreg": self.registers} if self.registers else {})


# The large tiles need 227 KiB of shared memory, and the small ones fit in 64.
ROOMY = (90, 100, 103, 110)
# Measured on an H100 with the heads of gpt-oss (64 channels), Qwen3-30B (128) and Qwen3.6 (256).
HOPPER_PREFILL = {64: Tiles(128, 64, 8, 3, 1, 128), 128: Tiles(128, 64, 8, 2, 1, 128)}
SM90_PREFILL = {64: Tiles(128, 128, 4, 4), 128: Tiles(128, 128, 4, 2), 256: Tiles(128, 32, 4, 2)}
HOPPER_DECODE = {
    64: Tiles(8, 64, 4, 3, 2, 128),
    128: Tiles(8, 64, 4, 2, 2, 128),
    256: Tiles(8, 64, 8, 3, 1),
}
HOPPER_DECODE_FP8 = {
    64: Tiles(8, 64, 4, 4, 4, 128),
    128: Tiles(8, 64, 4, 3, 3, 168),
    256: Tiles(8, 64, 4, 3, 2),
}


@functools.cache
def prefill_tiles(geometry: Geometry, dtype: torch.dtype, arch: int) -> Tiles:
    block = geometry.main.block
    if dtype == torch.float32:
        return Tiles(16, 16, 4, 1)
    if arch == 90 and geometry.width in HOPPER_PREFILL and not (geometry.latent or geometry.fp8):
        return HOPPER_PREFILL[block]
    if arch in ROOMY and block <= 256:
        return Tiles(128, 64 if block <= 128 else 32, 8, 3)
    if arch == 90:
        return Tiles(64, 32, 8, 3)
    if arch and geometry.fp8 and block <= 256:  # with fewer rows, warps would repeat each other
        return Tiles(64, 32, 4, 2)
    return Tiles(max(16, min(64, 8192 // block)), 32 if block <= 256 else 16, 4, 2)


@functools.cache
def decode_tiles(geometry: Geometry, dtype: torch.dtype, arch: int) -> Tiles:
    block = geometry.main.block
    if dtype == torch.float32:
        return Tiles(16, 16, 4, 1, 2)
    rows = 16 if geometry.group <= 16 else 32  # 64 rows of a latent do not fit the registers
    measured = HOPPER_DECODE_FP8 if geometry.fp8 else HOPPER_DECODE
    if arch == 90 and rows == 16 and block in measured:
        tiles = measured[block]
        return tiles if geometry.group <= tiles.rows else replace(tiles, rows=rows)
    if arch >= 80 and block <= 256:  # about 70 KiB, which every NVIDIA GPU from Ampere on has
        return Tiles(rows, min(64, 16384 // geometry.token_elements), 4, 3, 2)
    if arch in ROOMY:
        return Tiles(rows, 64, 8, 3, 1)
    return Tiles(16, 32 if block <= 256 else 16, 4, 2, 2)
