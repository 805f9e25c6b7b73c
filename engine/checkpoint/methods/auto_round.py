"""Parses the config of Intel's AutoRound, whose tensors are laid out as other exporters' are."""

import re
from dataclasses import replace

import torch

from nibble.engine.checkpoint.methods.common import (
    Json,
    Unsupported,
    block_fp8,
    checked_group_size,
    integer_format,
)
from nibble.engine.checkpoint.quant_config import (
    MXFP4,
    MXFP8,
    NVFP4,
    ModulePatterns,
    QuantConfig,
    QuantScheme,
    group_rules,
)
from nibble.kernels.weight import Format

# The values of `packing_format`, after "auto_round:". Without a suffix, and with "gptqmodel", the
# layout is GPTQ's but zero points are stored as they are.
_GPTQ, _AWQ = ("auto_gptq", "gptq"), ("auto_awq", "awq")
_PACKINGS = (*_GPTQ, *_AWQ, "", "gptqmodel", "llm_compressor", "fp8", "fp8_static")
_SETTINGS = ("bits", "group_size", "sym", "data_type", "act_bits", "act_dynamic")
_REGEX_MARK = re.compile(r"[*+?^$()\[\]{}|\\]")
_LEADING_WILDCARD = re.compile(r"^\.\*\??")  # A second one would make matching quadratic.


def parse_auto_round(config: Json) -> QuantConfig:
    _check_rotations(config)
    packing = (config.get("packing_format") or "auto_gptq").removeprefix("auto_round").lstrip(":")
    if packing not in _PACKINGS:
        raise Unsupported(f"AutoRound's packing_format {config['packing_format']!r}")
    overall = {key: config[key] for key in _SETTINGS if config.get(key) is not None}
    exceptions: dict[str, QuantScheme | None] = {"lm_head": None}
    for name, changes in (config.get("extra_config") or {}).items():
        settings = overall | {key: value for key, value in changes.items() if value is not None}
        exceptions[_pattern(name)] = _scheme(settings, packing)
    return QuantConfig(
        "auto-round",
        _scheme(overall, packing),
        group_rules((name, scheme) for name, scheme in exceptions.items() if scheme),
        ModulePatterns(name for name, scheme in exceptions.items() if not scheme),
        zeros_minus_one=packing in _GPTQ,
        awq_order=packing in _AWQ,
    )


def _pattern(name: str) -> str:
    """A key of `extra_config` is a module's name, or a regex that may match anywhere in one."""
    if not _REGEX_MARK.search(name):
        return name
    return f"re:.*?(?:{_LEADING_WILDCARD.sub('', name)})"


def _check_rotations(config: Json) -> None:
    if config.get("rotation_config"):
        raise Unsupported("a rotation at run time (rotation_config)")
    spin = config.get("spinquant_config") or {}
    if (spin.get("r1") and spin.get("online_r1_rotation")) or spin.get("r3") or spin.get("r4"):
        raise Unsupported("a rotation at run time (an online R1, R3 or R4 in spinquant_config)")


def _scheme(settings: Json, packing: str) -> QuantScheme | None:
    bits, kind = settings["bits"], settings.get("data_type", "int")
    if bits >= 16:
        return None
    size, activation_bits = settings["group_size"], settings.get("act_bits", 16)
    if kind.startswith("int") and activation_bits >= 16:
        if packing in _AWQ and bits != 4:
            raise Unsupported(f"{bits}-bit AWQ")
        return QuantScheme(
            integer_format(bits),
            checked_group_size(size),
            zero_points=not settings.get("sym", True),
            scale_dtype=torch.float16,
        )
    if kind.startswith("mx_fp") and bits in (4, 8) and size == 32:
        scheme = MXFP4 if bits == 4 else MXFP8
    elif kind.startswith("nv_fp") and (bits, size) == (4, 16):
        scheme = NVFP4
    elif kind in ("fp", "fp8") and bits == 8 and isinstance(size, list):
        scheme = block_fp8(size)
    elif kind in ("fp", "fp8") and bits == 8 and size in (0, -1):  # per tensor, or per channel
        scheme = QuantScheme(Format.FP8, size)
    else:
        raise Unsupported(
            f"AutoRound's W{bits}A{activation_bits} with data_type {kind!r} and group_size {size}"
        )
    if activation_bits >= 16:
        return scheme
    static = scheme is NVFP4 or not settings.get("act_dynamic", True)
    return replace(scheme, activation_bits=activation_bits, static_input=static)
