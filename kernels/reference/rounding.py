"""Fake quantization of activations in plain torch, as a checkpoint's scheme describes it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nibble.kernels.weight import Format, QuantWeight

# Mantissa bits, the smallest normal value and the largest value.
_E2M1, _E4M3 = (1, 1.0, 6.0), (3, 2.0**-6, 448.0)
_MIN_SCALE = 2.0**-126


def round_inputs(x: Tensor, weight: QuantWeight) -> Tensor:
    """Quantize a matrix's inputs [T, K] by its scheme, and dequantize them to float32."""
    x = x.float()
    if weight.activation_bits >= 16:
        return x
    if weight.activation_bits == 4 and weight.format.is_fp4:
        return _round_to_fp4(x, weight)
    integers = weight.format in (Format.INT4, Format.INT8)
    largest = 2 ** (weight.activation_bits - 1) - 1 if integers else _E4M3[2]
    scale = weight.input_scale
    if scale is None:  # dynamic: for each token, or for each of a block-scaled FP8 weight's groups
        k = weight.k
        size = min(weight.group_size or k, k) if weight.format is Format.FP8 else k
        groups = F.pad(x.abs(), (0, -k % size)).unflatten(1, (-1, size))
        # A GPU multiplies by the reciprocal of a Python number, which would move the many ties.
        scale = (groups.amax(-1) / x.new_full((), largest)).clamp(min=_MIN_SCALE)
        scale = scale.repeat_interleave(size, dim=1)[:, :k]
    x = x / scale
    return (
        x.round().clamp(-largest - 1, largest) if integers else _round_to_float(x, *_E4M3)
    ) * scale


def _round_to_fp4(x: Tensor, weight: QuantWeight) -> Tensor:
    groups = x.unflatten(1, (-1, weight.group_size))
    largest = groups.abs().amax(-1, keepdim=True)
    if weight.format is Format.NVFP4:
        global_scale = x.new_ones(()) if weight.input_scale is None else weight.input_scale
        scales = _round_to_float(largest / (6 * global_scale), *_E4M3) * global_scale
    else:
        power = _floor_power_of_2(largest)
        scales = (power / torch.where(largest >= 1.75 * power, 2, 4)).clamp(min=_MIN_SCALE)
    return (_round_to_float(groups / scales.where(scales != 0, 1), *_E2M1) * scales).flatten(1)


def _round_to_float(x: Tensor, mantissa_bits: int, min_normal: float, largest: float) -> Tensor:
    """Round to a small float format. Ties go to even, and values out of range saturate."""
    x = x.clamp(-largest, largest)
    step = _floor_power_of_2(x).clamp(min=min_normal) * 2.0**-mantissa_bits
    return (x / step).round() * step


def _floor_power_of_2(x: Tensor) -> Tensor:
    return (x.view(torch.int32) & 0x7F800000).view(torch.float32)
