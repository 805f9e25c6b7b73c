"""Parses the config of compressed-tensors, which llm-compressor and `nibble quantize` write."""

import re
from dataclasses import replace

from nibble.engine.checkpoint.methods.common import (
    Json,
    Unsupported,
    block_fp8,
    checked_group_size,
    integer_format,
)
from nibble.engine.checkpoint.quant_config import (
    MXFP4,
    NVFP4,
    PER_CHANNEL,
    ModulePatterns,
    QuantConfig,
    QuantScheme,
)
from nibble.kernels.weight import Format

# The version of `nibble quantize`'s output. Raise it when an older Nibble would misread that.
EXPORT_VERSION = 1

_FORMATS = re.compile(
    r"((nvfp4-|mxfp4-)?pack|mxfp8|float|int|naive)-quantized|dense|mixed-precision"
)
# A transform at one of these locations was multiplied into the weights before they were saved.
_FOLDED = ("weight_input", "weight_output")


def parse_compressed_tensors(config: Json) -> QuantConfig:
    if config.get("nibble_format_version", 0) > EXPORT_VERSION:
        raise Unsupported("the output of a newer `nibble quantize` (upgrade Nibble)")
    _check_transforms(config.get("transform_config") or {})
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise Unsupported("sparsity_config (weights stored sparse)")
    default, rules = None, []
    for group in (config.get("config_groups") or {}).values():
        if not group.get("weights"):
            continue
        layout = group.get("format") or config.get("format") or "dense"
        if not _FORMATS.fullmatch(layout):
            raise Unsupported(f"compressed-tensors format {layout!r}")
        scheme = _weights(group["weights"])
        if inputs := group.get("input_activations"):
            static = inputs.get("dynamic") is not True
            scheme = replace(scheme, activation_bits=inputs["num_bits"], static_input=static)
        if "Linear" in group["targets"]:
            default = scheme
        else:
            rules.append((ModulePatterns(group["targets"]), scheme))
    return QuantConfig("compressed-tensors", default, rules, ModulePatterns(config.get("ignore")))


def _weights(weights: Json) -> QuantScheme:
    bits, kind, size = weights["num_bits"], weights.get("type", "int"), weights.get("group_size")
    strategy = weights.get("strategy") or ("group" if size else "tensor")
    if kind == "float" and bits == 4 and size in (16, 32):
        return NVFP4 if size == 16 else MXFP4
    if kind != "int" and (kind, bits) != ("float", 8):
        raise Unsupported(f"{bits}-bit type {kind!r} with group_size {size}")
    scheme = QuantScheme(
        integer_format(bits) if kind == "int" else Format.FP8,
        zero_points=not weights.get("symmetric", True),
        act_order=weights.get("actorder") in ("group", "dynamic", True),
    )
    if strategy == "block" and kind == "float":
        block = weights["block_structure"]
        return block_fp8(map(int, block.split("x") if isinstance(block, str) else block))
    if strategy not in ("tensor", "channel", "group"):
        raise Unsupported(f"strategy {strategy!r} for {scheme.format}")
    if strategy == "group":
        return replace(scheme, group_size=checked_group_size(size))
    return replace(scheme, group_size=PER_CHANNEL if strategy == "channel" else 0)


def _check_transforms(transforms: Json) -> None:
    for name, group in (transforms.get("config_groups") or {}).items():
        for step in group.get("apply") or []:
            if step["location"] not in _FOLDED:
                where = f"{name!r} in transform_config, at {step['location']!r}"
                raise Unsupported(f"a rotation at run time ({where})")
