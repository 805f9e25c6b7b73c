"""Finds a checkpoint's quantization config, and has the parser of its `quant_method` read it."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from nibble.engine.checkpoint.config_json import read_json
from nibble.engine.checkpoint.methods.auto_round import parse_auto_round
from nibble.engine.checkpoint.methods.common import Json, Unsupported
from nibble.engine.checkpoint.methods.compressed_tensors import parse_compressed_tensors
from nibble.engine.checkpoint.methods.gptq_awq import parse_awq, parse_gptq
from nibble.engine.checkpoint.methods.modelopt import parse_modelopt
from nibble.engine.checkpoint.methods.native import (
    parse_fp8,
    parse_gpt_oss,
    parse_mxfp8,
    parse_w4afp8,
)
from nibble.engine.checkpoint.methods.quark import parse_quark
from nibble.engine.checkpoint.quant_config import QuantConfig
from nibble.engine.errors import CheckpointError

_PARSERS: dict[str, Callable[[Json], QuantConfig]] = {
    "modelopt": parse_modelopt,
    "compressed-tensors": parse_compressed_tensors,
    "quark": parse_quark,
    "auto-round": parse_auto_round,
    "gptq": parse_gptq,
    "awq": parse_awq,
    "fp8": parse_fp8,
    "mxfp8": parse_mxfp8,
    "w4afp8": parse_w4afp8,
    "mxfp4": parse_gpt_oss,
}
# The config files that some exporters write beside config.json.
_OWN_FILES = {"gptq": "quantize_config.json", "awq": "quant_config.json"}


def read_quant_config(folder: Path, hf_config: Json) -> QuantConfig:
    """Parse config.json's `quantization_config`, or the exporter's own config file."""
    inline = hf_config.get("quantization_config") or hf_config.get("compression_config") or {}
    if not isinstance(inline, dict):
        raise CheckpointError(f"{folder / 'config.json'}: quantization_config must be an object")
    method = _named_method(inline)
    for own_method, name in _OWN_FILES.items():
        if method in ("", own_method) and (folder / name).exists():
            both = {"quant_method": own_method} | read_json(folder / name) | inline
            return _parse(folder / ("config.json" if inline else name), both)
    quant_config = QuantConfig("")
    if inline:  # DeepSeek-V4 has `expert_dtype` outside its quantization config.
        settings = {"expert_dtype": hf_config.get("expert_dtype")} | inline
        quant_config = _parse(folder / "config.json", settings)
    # ModelOpt may leave its source model's FP8 config in config.json, or nothing at all.
    is_empty = quant_config.method in ("", "modelopt") and not quant_config.schemes
    if (is_empty or quant_config.method == "fp8") and (
        path := folder / "hf_quant_config.json"
    ).exists():
        own = _read_modelopt_file(path)
        if own.schemes:
            return own
    return quant_config


def _read_modelopt_file(path: Path) -> QuantConfig:
    match content := read_json(path):
        case {"quantization": {"quant_algo": "MIXED_PRECISION", **rest}} if (
            "quantized_layers" not in rest
        ):
            return _parse(path, {"quant_method": "w4afp8"})  # as TensorRT-LLM's script declares it
    return _parse(path, content | {"quant_method": "modelopt"})


def declares_fp8_cache(folder: Path, hf_config: Json) -> bool:
    """Whether the checkpoint was calibrated for an FP8 KV cache. It never raises."""
    configs = [hf_config.get("quantization_config") or hf_config.get("compression_config")]
    with suppress(CheckpointError):
        configs.append(read_json(folder / "hf_quant_config.json"))
    configs += [config.get("quantization") for config in configs if isinstance(config, dict)]
    keys = "kv_cache_quant_algo", "kv_cache_scheme", "kv_cache_quant_config"
    schemes = [config.get(key) for config in configs if isinstance(config, dict) for key in keys]
    return any(map(_is_fp8, schemes))


def _is_fp8(scheme: Any) -> bool:
    """Whether a KV-cache scheme is FP8.

    ModelOpt gives a name, compressed-tensors a type and its bits, and Quark nested rules.
    """
    if isinstance(scheme, dict) and "num_bits" in scheme:
        return (scheme.get("type"), scheme["num_bits"]) == ("float", 8)
    return "fp8" in str(scheme).lower()


def _parse(path: Path, config: Json) -> QuantConfig:
    try:
        method = _method(config)
        if method not in _PARSERS:
            raise Unsupported(f"quantization method {method!r}")
        return _PARSERS[method](config)
    except Unsupported as feature:
        raise CheckpointError(
            f"{path}: {feature} is not supported. Nibble reads NVFP4, MXFP4, MXFP8, FP8, int4 and "
            f"int8 weights from these methods: {', '.join(_PARSERS)}"
        ) from None
    except (LookupError, TypeError, ValueError, AttributeError, re.error) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else error
        raise CheckpointError(f"{path}: cannot read the quantization config: {problem}") from None


def _named_method(config: Json) -> str:
    """The normalized `quant_method`, without the `_marlin` that only picks vLLM's kernel."""
    method = str(config.get("quant_method") or config.get("quant_library") or "")
    return method.lower().replace("_", "-").removesuffix("-marlin")


def _method(config: Json) -> str:
    method = _named_method(config)
    if method.startswith("modelopt") or (
        not method and "quant_algo" in config.get("quantization", config)
    ):
        return "modelopt"
    return method
