"""Parses the configs that models' own makers write: `fp8`, its relatives, and gpt-oss's `mxfp4`."""

from dataclasses import replace

from nibble.engine.checkpoint.methods.common import Json, Unsupported, block_fp8, checked_group_size
from nibble.engine.checkpoint.quant_config import (
    MXFP4,
    NVFP4,
    ModulePatterns,
    QuantConfig,
    QuantScheme,
)
from nibble.kernels.weight import Format


def parse_fp8(config: Json) -> QuantConfig:
    """FP8 by block or by tensor. The routed experts may be FP4, as DeepSeek-V4's and MiMo's are."""
    if config.get("fmt", "e4m3") not in ("e4m3", "float8_e4m3fn"):
        raise Unsupported(f"FP8 fmt {config['fmt']!r}")
    block = config.get("weight_block_size")
    scheme = block_fp8(block) if block else QuantScheme(Format.FP8)
    static = config.get("activation_scheme") == "static"
    scheme = replace(scheme, activation_bits=8, static_input=static)
    skipped = config.get("modules_to_not_convert") or config.get("ignored_layers") or []
    parsed = QuantConfig("fp8", scheme, excluded=ModulePatterns(["lm_head", *skipped]))
    if str(config.get("moe_quant_algo")).upper() == "NVFP4":  # ModelOpt has redone the experts.
        nvfp4 = replace(NVFP4, activation_bits=4, static_input=True)
        return _with_experts(replace(parsed, method="modelopt"), nvfp4)
    if (config.get("store_dtype") or config.get("expert_dtype")) in ("fp4", "mxfp4"):
        return _with_experts(parsed, MXFP4)
    return parsed


def parse_mxfp8(config: Json) -> QuantConfig:
    return parse_fp8({**config, "weight_block_size": config.get("weight_block_size") or [1, 32]})


def parse_w4afp8(config: Json) -> QuantConfig:
    """Block FP8 with routed experts in signed int4, which run with 16-bit activations here."""
    size = checked_group_size(config.get("moe_group_size") or config.get("group_size") or 128)
    block = config.get("weight_block_size") or [128, 128]
    dense = parse_fp8({**config, "weight_block_size": block, "activation_scheme": "dynamic"})
    return _with_experts(
        replace(dense, method="w4afp8"), QuantScheme(Format.INT4, size, signed=True)
    )


def parse_gpt_oss(config: Json) -> QuantConfig:
    excluded = ModulePatterns(config.get("modules_to_not_convert"))
    return _with_experts(QuantConfig("mxfp4", excluded=excluded), MXFP4)


def _with_experts(config: QuantConfig, scheme: QuantScheme) -> QuantConfig:
    return replace(config, rules=[(ModulePatterns(["*.experts"]), scheme)])
