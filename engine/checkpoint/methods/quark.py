"""Parses the config of AMD's Quark."""

from dataclasses import replace
from typing import Any

from nibble.engine.checkpoint.methods.common import Json, Unsupported, block_fp8, checked_group_size
from nibble.engine.checkpoint.quant_config import (
    MXFP4,
    MXFP8,
    NVFP4,
    PER_CHANNEL,
    ModulePatterns,
    QuantConfig,
    QuantScheme,
    group_rules,
)
from nibble.kernels.weight import Format


def parse_quark(config: Json) -> QuantConfig:
    for step in _as_list(config.get("algo_config")):
        # Offline rotations are folded into the weights; online ones must be applied at run time.
        if online := [key for key in ("online_r1_rotation", "r3", "r4") if step.get(key)]:
            raise Unsupported(f"a rotation at run time ({online[0]} in algo_config)")
    layers = (config.get("layer_quant_config") or {}).items()
    overall = config["global_quant_config"]
    return QuantConfig(
        "quark",
        _scheme(overall) if overall.get("weight") else None,
        group_rules((name, _scheme(layer)) for name, layer in layers if layer.get("weight")),
        ModulePatterns(config.get("exclude")),
        awq_order=(config.get("export") or {}).get("pack_method", "reorder") == "reorder",
    )


def _as_list(value: Any) -> list[Json]:
    """Quark writes a single stage or algorithm as an object, and several as a list."""
    return value if isinstance(value, list) else [value] if value else []


def _scheme(settings: Json) -> QuantScheme:
    scheme, inputs = _weights(_as_list(settings["weight"])), _as_list(settings.get("input_tensors"))
    if not inputs or scheme.format is Format.INT4:  # int4 runs with 16-bit activations
        return scheme
    bits = {"fp4": 4, "fp8_e4m3": 8}.get(inputs[0]["dtype"], 16)
    return replace(scheme, activation_bits=bits, static_input=not inputs[-1].get("is_dynamic"))


def _weights(stages: list[Json]) -> QuantScheme:
    """A second stage quantizes either the first one's scales or, once more, its values."""
    match stages:
        case [{"dtype": "fp4", "group_size": 32, "scale_format": "e8m0"}]:
            return MXFP4
        case [{"dtype": "fp4", "group_size": 16}, {"dtype": "fp8_e4m3", "is_scale_quant": True}]:
            return NVFP4
        case [{"dtype": "fp8_e4m3", "group_size": 32, "scale_format": "e8m0"}]:
            return MXFP8
        case [{"dtype": "fp8_e4m3", "qscheme": "per_tensor"}]:
            return QuantScheme(Format.FP8)
        case [{"dtype": "fp8_e4m3", "qscheme": "per_channel"}]:
            return QuantScheme(Format.FP8, PER_CHANNEL)
        case [{"dtype": "fp8_e4m3", "qscheme": "per_block"} as weight]:
            return block_fp8(weight["block_size"])
        case [{"dtype": "int4" | "uint4", "qscheme": "per_group"} as weight]:
            return _int4(weight, checked_group_size(weight["group_size"]))
        case [{"dtype": "int4" | "uint4", "qscheme": "per_channel"} as weight] | [
            {"dtype": "fp8_e4m3", "qscheme": "per_tensor"},
            {"dtype": "int4", "qscheme": "per_channel", "symmetric": True} as weight,
        ]:
            return _int4(weight, PER_CHANNEL)
    described = (
        f"{s['dtype']!r} ({s.get('qscheme')}, group_size {s.get('group_size')})" for s in stages
    )
    raise Unsupported(f"Quark's {' and then '.join(described)}")


def _int4(weight: Json, group_size: int) -> QuantScheme:
    signed = weight["dtype"] == "int4"
    zero_points = not (signed and weight.get("symmetric", True))
    return QuantScheme(Format.INT4, group_size, zero_points=zero_points, signed=signed)
