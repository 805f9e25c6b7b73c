"""An MLA layer's sizes, as compile-time constants of the kernels."""

import math
from dataclasses import dataclass

from torch import Tensor

from nibble.kernels.attention.geometry import Geometry, Span
from nibble.kernels.runtime.launch import nvidia_arch
from nibble.kernels.specs import MLA


@dataclass(frozen=True)
class LatentGeometry(Geometry):
    """The geometry of the absorbed form, in which `main` is the latent, and the expanded sizes."""

    nope: Span  # the channels of an expanded key that come from the latent
    v: Span  # Within a kernel, `value` would name the constexpr itself.

    @property
    def query_width(self) -> int:
        return self.nope.width + self.pe.width

    @property
    def kv_width(self) -> int:
        """The channels of one head's expanded key and value, without k_pe."""
        return self.nope.width + self.v.width

    @property
    def pe_column(self) -> int:
        """Where k_pe begins in a row of the expansion buffer, after all heads' keys and values."""
        return self.heads * self.kv_width

    @property
    def expanded_width(self) -> int:
        return self.pe_column + self.pe.width

    @property
    def head_group(self) -> int:
        """The heads whose expanded attention runs at one time, so that their KV stays in L2."""
        return max(count for count in range(1, 9) if self.heads % count == 0)


def describe(cache: Tensor, spec: MLA) -> LatentGeometry:
    """Derive the geometry from the cache and the spec."""
    (heads, kv_width, rank), (page_size, width) = spec.kv_up.shape, cache.shape[3:]
    if not (cache[0].is_contiguous() and spec.kv_up.is_contiguous()):
        raise ValueError("kv_up and each page of the KV cache must be contiguous")
    fp8 = cache.itemsize == 1
    if fp8 and (rank % 2 or width % 2 or spec.cache_scales is None):
        raise ValueError("an FP8 cache needs scales, and a latent of an even size")
    pairs = spec.rotary.table.shape[2] if spec.rotary else 0
    interleaved = bool(spec.rotary and spec.rotary.interleaved)
    return LatentGeometry(
        heads=heads,
        kv_heads=1,
        group=heads,
        offset=0,
        main=Span(rank, planes=1 + fp8),
        pe=Span(width - rank, pairs, interleaved, planes=1 + fp8),
        latent=True,
        window=0,
        page_size=page_size,
        page_stride=cache.stride(0),
        scale=spec.scale * math.log2(math.e),
        eps=float(spec.norm_eps),
        fp8=fp8,
        ptx=fp8 and nvidia_arch(cache.device) > 0,
        nope=Span(spec.nope_dim),
        v=Span(kv_width - spec.nope_dim),
    )
