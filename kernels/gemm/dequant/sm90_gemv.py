"""Launches Hopper's register-resident GEMV, a fast path over `moe_gemv` for the smallest batches.

cuda/sm90_gemv.cu describes the kernel. NVRTC compiles it for each weight layout and tile.
"""

import ctypes
import functools
from ctypes import c_float, c_int, c_void_p
from dataclasses import dataclass

import torch
from torch import Tensor

from nibble.kernels.gemm.dequant import sm90_persistent_gemm
from nibble.kernels.gemm.dequant.cuda_build import BLOCK_K, FormatSpec, build_kernel, constants
from nibble.kernels.gemm.dequant.layout import PackedWeight, WeightLayout
from nibble.kernels.gemm.dequant.tiles import RegisterGemvTile
from nibble.kernels.moe.permute import Routes
from nibble.kernels.runtime import nvrtc
from nibble.kernels.runtime.launch import cdiv, launch_kernel
from nibble.kernels.specs import Activation, PendingNorm
from nibble.kernels.weight import Format, QuantWeight

MAX_WARPS = 32
MAX_WARP_TILES = 32  # The main loop is unrolled.


class GemvParams(ctypes.Structure):
    """The kernel's argument, as cuda/sm90_gemv.cu declares it."""

    _fields_ = (
        *((name, c_void_p) for name in ("codes", "scales", "zeros", "alpha", "bias", "x", "out")),
        *((name, c_void_p) for name in ("topk_ids", "expert_map", "topk_weights")),
        *((name, c_void_p) for name in ("residual", "norm_weight", "new_residual")),
        *((name, c_int) for name in ("x_stride", "num_tokens")),
        *((name, c_float) for name in ("eps", "residual_scale", "limit")),
    )


def unsupported(weight: QuantWeight, dtype: torch.dtype) -> list[tuple[str, str]]:
    """Why the kernel cannot take this weight, as (cause, clause).

    It unpacks as the persistent GEMM does, and also takes unquantized weights.
    """
    if weight.format is not Format.PLAIN:
        return sm90_persistent_gemm.unsupported(weight, dtype)
    reasons = [] if dtype.itemsize == 2 else [("user", "--dtype is float32")]
    if weight.k == 0 or weight.k % BLOCK_K:
        reasons.append(("shape", f"K={weight.k} is not a positive multiple of {BLOCK_K}"))
    return reasons


def fits(layout: WeightLayout, routes_per_output: int, tile: RegisterGemvTile) -> bool:
    """Whether a tile stays within the limits on warps, shared memory and unrolling."""
    warps, warp_tiles = routes_per_output * tile.split_k, cdiv(layout.k // BLOCK_K, tile.split_k)
    has_room = shared_bytes(layout, routes_per_output, tile) <= nvrtc.MAX_SHARED_BYTES
    return tile.block_m <= 2 * warps <= 2 * MAX_WARPS and warp_tiles <= MAX_WARP_TILES and has_room


def shared_bytes(layout: WeightLayout, routes_per_output: int, tile: RegisterGemvTile) -> int:
    """The size of the kernel's `Shared`: each warp's staged activations and partial sums."""
    warp_tiles = cdiv(layout.k // BLOCK_K, tile.split_k)
    return routes_per_output * tile.split_k * tile.block_m * (2 * BLOCK_K * warp_tiles + 96)


def launch(
    x: Tensor | PendingNorm,
    weight: PackedWeight,
    tile: RegisterGemvTile,
    activation: Activation | None = None,
    routes: Routes | None = None,
    down: bool = False,
) -> Tensor:
    """Compute what `moe_gemv.launch` does. A dense layer's input may still await its norm."""
    norm, x = (x, x.x) if isinstance(x, PendingNorm) else (None, x)
    if x.stride(0) % 8 or x.data_ptr() % 16:
        x = x.clone(memory_format=torch.contiguous_format)
    layout = weight.layout
    num_tokens, top_k = (len(x), 0) if routes is None else routes.topk_ids.shape
    out = x.new_empty(num_tokens if down or not routes else num_tokens * top_k, layout.n)
    tensors = {"codes": weight.codes, "scales": weight.scales, "zeros": weight.zeros}
    tensors |= {"alpha": weight.alpha, "bias": weight.bias, "x": x, "out": out}
    if routes:
        tensors |= {"topk_ids": routes.topk_ids, "topk_weights": routes.topk_weights}
        tensors |= {"expert_map": routes.expert_map}
    if norm:
        tensors["norm_weight"] = norm.weight
        if norm.residual is not None:
            tensors["residual"], tensors["new_residual"] = norm.replace_residual()
    params = GemvParams(
        **{name: tensor.data_ptr() for name, tensor in tensors.items() if tensor is not None},
        x_stride=x.stride(0) * x.itemsize,
        num_tokens=num_tokens,
        eps=norm.eps if norm else 0.0,
        residual_scale=norm.scale if norm else 1.0,
        limit=activation.limit if activation else 0.0,
    )
    strip_words = tuple(
        0 if tensor is None else tensor.nbytes // 4 // (len(weight.codes) * layout.num_strips)
        for tensor in (weight.codes, weight.scales, weight.zeros)
    )
    spec, norm_dtype = (
        FormatSpec.of(layout, activation, x.dtype),
        norm.weight.dtype if norm else None,
    )
    variant = _Variant(
        spec, layout, strip_words, tile, top_k, down, norm_dtype, "residual" in tensors
    )
    blocks = layout.num_strips * cdiv(len(out), tile.block_m)
    launch_kernel(_kernel(variant), (blocks,), params, variant.shared_bytes, x.device)
    return out


@dataclass(frozen=True)
class _Variant:
    """What one build of the kernel is specialized for."""

    spec: FormatSpec
    layout: WeightLayout
    strip_words: tuple[int, ...]  # of codes, scales and zero points
    tile: RegisterGemvTile
    top_k: int  # It is 0 for a dense layer.
    down: bool
    norm_dtype: torch.dtype | None  # of the fused norm's weight
    has_residual: bool

    @property
    def routes_per_output(self) -> int:
        return self.top_k if self.down else 1

    @property
    def shared_bytes(self) -> int:
        return shared_bytes(self.layout, self.routes_per_output, self.tile)


@functools.cache
def _kernel(variant: _Variant) -> nvrtc.CudaKernel:
    layout, tile = variant.layout, variant.tile
    config = constants(
        N=layout.n,
        K=layout.k,
        NUM_STRIPS=layout.num_strips,
        STRIP_CODE_WORDS=variant.strip_words[0],
        STRIP_SCALE_WORDS=variant.strip_words[1],
        STRIP_ZERO_WORDS=variant.strip_words[2],
        GROUP_SHIFT=max(layout.group_size // BLOCK_K, 1).bit_length() - 1,
        ALPHA_PERIOD=layout.alpha_period,
        IS_ROUTED=int(variant.top_k > 0),
        IS_DOWN=int(variant.down),
        TOP_K=max(variant.top_k, 1),
        FUSED_NORM=int(variant.norm_dtype is not None),
        HAS_RESIDUAL=int(variant.has_residual),
        NORM_IS_FP32=int(variant.norm_dtype == torch.float32),
        BLOCK_M=tile.block_m,
        SPLIT_K=tile.split_k,
        STAGES=min(tile.num_stages, cdiv(layout.k // BLOCK_K, tile.split_k)),
        LATE_PDL=int(tile.late_pdl),
        EARLY_UNPACK=int(tile.early_unpack),
        SHARED_BYTES=variant.shared_bytes,
    )
    generated = {"gemv_config.cuh": config, "gemv_layout.cuh": nvrtc.layout_assertions(GemvParams)}
    threads = 32 * variant.routes_per_output * tile.split_k
    return build_kernel(tile.kernel, variant.spec, threads, generated, carveout=tile.carveout)
