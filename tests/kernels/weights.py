"""Random weights of every kind that the description can express."""

import math

import torch

from nibble.kernels.weight import Format, QuantWeight
from tests.support import DEVICE

KINDS = {
    "nvfp4": (Format.NVFP4, 16, {}),
    "mxfp4": (Format.MXFP4, 32, {}),
    "int4": (Format.INT4, 128, {}),
    "int4-group-32": (Format.INT4, 32, {}),
    "int4-asymmetric": (Format.INT4, 32, {"zeros": True}),
    "int4-asymmetric-128": (Format.INT4, 128, {"zeros": True}),
    "int4-group-48": (Format.INT4, 48, {"zeros": True, "scale_dtype": torch.float32}),
    "int4-act-order": (Format.INT4, 32, {"zeros": True, "scattered": True}),
    "int8-channel": (Format.INT8, 1 << 20, {}),
    "int8-asymmetric": (Format.INT8, 128, {"zeros": True}),
    "fp8-tensor": (Format.FP8, 0, {}),
    "fp8-block": (Format.FP8, 128, {"scale_dtype": torch.float32}),
    "mxfp8": (Format.FP8, 32, {"scale_dtype": torch.bfloat16}),
    "plain": (Format.PLAIN, 0, {}),
}


def random_weight(kind, *shape, dtype=torch.float16, device=DEVICE):
    """Its product with unit inputs is of about unit size."""
    format, group, options = KINDS[kind]
    *lead, n, k = shape
    unit = 1 / math.sqrt(k)

    def uniform(*size):
        return torch.rand(size, device=device) + 0.5

    def integers(stop, *size):
        return torch.randint(stop, size, dtype=torch.uint8, device=device)

    if format is Format.PLAIN:
        return QuantWeight(format, (torch.randn(shape, device=device) * unit).to(dtype))
    codes = integers(256, *lead, n, k * format.bits // 8)
    groups = (*lead, n, -(-k // max(group, 1)))
    if format is Format.FP8:
        codes = (torch.randn(shape, device=device) * 64).clamp(-448, 448).to(torch.float8_e4m3fn)
        if not group:
            return QuantWeight(format, codes, global_scale=uniform(*lead) * unit / 64)
        scales = uniform(*groups) * unit / 64
        scales = scales.log2().round().exp2() if kind == "mxfp8" else scales
        return QuantWeight(format, codes, scales.to(options["scale_dtype"]), group)
    if format is Format.NVFP4:
        scales = (uniform(*groups) * 256).to(torch.float8_e4m3fn)
        return QuantWeight(format, codes, scales, 16, global_scale=uniform(*lead) * unit / 768)
    if format is Format.MXFP4:
        scales = (uniform(*groups) * unit / 3).log2().round() + 127
        return QuantWeight(format, codes, scales.to(torch.uint8), 32)
    scales = (uniform(*groups) * unit * 3 / 2**format.bits).to(options.get("scale_dtype", dtype))
    zeros = integers(2**format.bits, *groups) if options.get("zeros") else None
    index = None
    if options.get("scattered"):
        index = (uniform(*lead, k).argsort(-1) // group).int()
    return QuantWeight(format, codes, scales, group, zeros, group_index=index)
