"""Parses the config of NVIDIA's ModelOpt."""

from dataclasses import replace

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

# The algorithms that fix the group size.
_ALGORITHMS = {
    "NVFP4": replace(NVFP4, activation_bits=4, static_input=True),
    "W4A16_NVFP4": NVFP4,
    "MXFP4": replace(MXFP4, activation_bits=4),
    "W4A16_MXFP4": MXFP4,
    "W4A8_MXFP4_FP8": replace(MXFP4, activation_bits=8, static_input=True),
    "MXFP8": replace(MXFP8, activation_bits=8),
    "FP8": QuantScheme(Format.FP8, activation_bits=8, static_input=True),
    "W8A16_FP8": QuantScheme(Format.FP8),
    "FP8_PER_CHANNEL_PER_TOKEN": QuantScheme(Format.FP8, PER_CHANNEL, activation_bits=8),
}


def parse_modelopt(config: Json) -> QuantConfig:
    config = config.get("quantization", config)
    excluded = ModulePatterns(config.get("exclude_modules", config.get("ignore", ["lm_head"])))
    if config["quant_algo"] is None:  # only the KV cache was calibrated
        return QuantConfig("modelopt")
    if config["quant_algo"] != "MIXED_PRECISION":
        return QuantConfig("modelopt", _scheme(config), excluded=excluded)
    layers = config["quantized_layers"].items()
    rules = group_rules((module, _scheme(settings)) for module, settings in layers)
    return QuantConfig("modelopt", None, rules, excluded)


def _scheme(settings: Json) -> QuantScheme:
    algorithm, size = str(settings["quant_algo"]).upper(), settings.get("group_size")
    if algorithm in ("FP8_PB_WO", "FP8_BLOCK_SCALES"):  # "per block, weight only", and W8A8
        scheme = block_fp8([size or 128] * 2)
        return scheme if algorithm == "FP8_PB_WO" else replace(scheme, activation_bits=8)
    if algorithm == "INT8_PB_WO":
        return QuantScheme(Format.INT8, checked_group_size(size))
    if algorithm not in _ALGORITHMS:
        raise Unsupported(f"ModelOpt's quant_algo {settings['quant_algo']!r}")
    scheme = _ALGORITHMS[algorithm]
    if size and scheme.group_size > 0 and size != scheme.group_size:
        raise Unsupported(f"{algorithm} with group_size {size}")
    return scheme
