"""Round-to-nearest weight quantization to a 4-bit or 8-bit format, in plain torch.

Constants are multiplied by, never divided by: torch turns such a division into a multiplication
only on a GPU, and the two devices would then round differently.
"""

import math

import torch
from torch import Tensor

from nibble.kernels.weight import Format, QuantWeight

GROUP_SIZES = {Format.NVFP4: 16, Format.MXFP4: 32, Format.INT4: 32, Format.INT8: 128}

# Values quantized at a time: on the CPU few enough to stay in cache, on a GPU enough to fill it.
_CPU_CHUNK, _GPU_CHUNK = 1 << 18, 1 << 24
_E2M1_MAX, _E4M3_MAX = 6.0, 448.0
_TINY = 2.0**-100  # a scale for zeros that can still be divided by


def group_size_for(format: Format, k: int) -> int:
    """The group size for rows of `k` values. Integers take a smaller one that divides `k`."""
    size = GROUP_SIZES[format]
    unit = size if format.is_fp4 else 8 // format.bits
    if k % unit:
        raise ValueError(f"{format} needs a multiple of {unit} inputs, not {k}")
    return math.gcd(size, k) if k % 16 == 0 else k


def quantize(
    matrix: Tensor, format: Format, group_size: int | None = None, largest: Tensor | None = None
) -> QuantWeight:
    """Quantize a finite matrix [..., N, K] to `format`. Integers are symmetric.

    For a shard of a matrix, pass the whole matrix's `group_size` and its `largest` magnitude [...],
    which sets NVFP4's global scale.
    """
    *leading, n, k = matrix.shape
    size = group_size or group_size_for(format, k)
    if k % size or (format.is_fp4 and size != GROUP_SIZES[format]):
        raise ValueError(f"{k} inputs cannot be {format} in groups of {size}")
    rows = matrix.reshape(math.prod(leading) * n, k)
    scale_dtype = {Format.NVFP4: torch.float8_e4m3fn, Format.MXFP4: torch.uint8}
    codes = rows.new_empty(len(rows), k * format.bits // 8, dtype=torch.uint8)
    scales = rows.new_empty(len(rows), k // size, dtype=scale_dtype.get(format, matrix.dtype))
    global_scale = None
    if format is Format.NVFP4:
        if largest is None:
            largest = torch.maximum(matrix.amax((-2, -1)), -matrix.amin((-2, -1)))
        global_scale = _global_scale(largest)
        row_scale = global_scale.reshape(-1, 1).expand(-1, n).reshape(-1, 1, 1)
    step = max(1, (_CPU_CHUNK if matrix.is_cpu else _GPU_CHUNK) // max(k, 1))
    for first in range(0, len(rows) if k else 0, step):
        chunk = slice(first, first + step)
        groups = rows[chunk].to(torch.float32, copy=True).unflatten(1, (-1, size))
        if format is Format.NVFP4:
            fields, chunk_scales = _nvfp4(groups, row_scale[chunk])
        elif format is Format.MXFP4:
            fields, chunk_scales = _mxfp4(groups)
        else:
            fields, chunk_scales = _integers(groups, format.bits, scales.dtype)
        scales[chunk] = chunk_scales.squeeze(-1)
        fields = fields.flatten(1).to(torch.int16).to(torch.uint8).contiguous()
        if format.bits == 4:
            pairs = fields.view(torch.int16)
            fields = pairs.bitwise_or_(pairs >> 4)  # both nibbles in the low byte
        codes[chunk] = fields
    codes, scales = (tensor.view(*leading, n, tensor.shape[1]) for tensor in (codes, scales))
    return QuantWeight(format, codes, scales, size, global_scale=global_scale)


def _global_scale(largest: Tensor) -> Tensor:
    """NVFP4's global scale: a power of two, so that compressed-tensors' reciprocal is exact."""
    least = (largest.float() * (1 / (_E2M1_MAX * _E4M3_MAX))).clamp(min=_TINY)
    return _power_of_two((least.view(torch.int32) >> 23) + 1)


def _power_of_two(biased_exponent: Tensor) -> Tensor:
    return (biased_exponent << 23).view(torch.float32)


def _nvfp4(groups: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
    magnitudes = groups.abs()
    scales = magnitudes.amax(-1, keepdim=True) * (1 / _E2M1_MAX) / global_scale
    scales = scales.clamp_(2**-9, _E4M3_MAX).to(torch.float8_e4m3fn)
    return _e2m1(magnitudes.div_(scales.float() * global_scale), groups), scales


def _mxfp4(groups: Tensor) -> tuple[Tensor, Tensor]:
    magnitudes = groups.abs()
    # Two below the largest value's exponent, which goes up by one from a mantissa of 1.75: from
    # there, clipping to 6 would lose more than coarser steps do.
    bits = magnitudes.amax(-1, keepdim=True).clamp_(min=_TINY).view(torch.int32)
    exponents = ((bits + (1 << 21)) >> 23) - 2
    return _e2m1(magnitudes.div_(_power_of_two(exponents)), groups), exponents


def _e2m1(magnitudes: Tensor, signed: Tensor) -> Tensor:
    """Round to the nearest E2M1 codes, as floats, with ties to even. It overwrites its inputs.

    The code of a magnitude m is 2m up to 2, m + 2 up to 4 and m/2 + 4 beyond: the least of them.
    """
    codes = magnitudes + 2
    torch.minimum(codes, magnitudes.mul_(2), out=codes)
    torch.minimum(codes, magnitudes.mul_(0.25).add_(4).clamp_(max=7), out=codes)
    return codes.round_().add_(signed.lt_(0), alpha=8)


def _integers(groups: Tensor, bits: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    middle = 2 ** (bits - 1)
    scales = groups.abs().amax(-1, keepdim=True) * (1 / (middle - 0.5))
    smallest = max(_TINY, torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps)
    scales = scales.clamp_(min=smallest).to(dtype)
    return groups.div_(scales.float()).round_().clamp_(-middle, middle - 1).add_(middle), scales
