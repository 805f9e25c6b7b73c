"""Parses the quantization config of each `quant_method` into a `QuantConfig`."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from nibble.engine.checkpoint.config_json import read_json
from nibble.engine.checkpoint.quant_config import (
    MXFP4,
    NVFP4,
    PER_CHANNEL,
    ModulePatterns,
    QuantConfig,
    QuantScheme,
)
from nibble.engine.errors import CheckpointError
from nibble.kernels.weight import Format

# The version of `nibble quantize`'s output. Raise it when an older Nibble would misread that.
EXPORT_VERSION = 1

# The config files that some exporters write beside config.json.
_OWN_FILES = {"gptq": "quantize_config.json", "awq": "quant_config.json"}

Json = Mapping[str, Any]


class _Unsupported(Exception):
    """A config asks for a feature that Nibble lacks. The message names the feature."""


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
    quant_config = _parse(folder / "config.json", inline) if inline else QuantConfig("")
    # ModelOpt may leave its source model's FP8 config in config.json, or nothing at all.
    if (
        quant_config.method in ("", "fp8", "modelopt")
        and (path := folder / "hf_quant_config.json").exists()
    ):
        own = _parse(path, read_json(path) | {"quant_method": "modelopt"})
        if own.schemes and not (quant_config.method == "modelopt" and quant_config.schemes):
            return own
    return quant_config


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
            raise _Unsupported(f"quantization method {method!r}")
        return _PARSERS[method](config)
    except _Unsupported as feature:
        raise CheckpointError(
            f"{path}: {feature} is not supported. Nibble reads NVFP4, MXFP4, FP8, int4 and int8 "
            f"weights from these methods: {', '.join(_PARSERS)}"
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


def _integer(bits: int) -> Format:
    if bits not in (4, 8):
        raise _Unsupported(f"{bits}-bit quantization")
    return Format.INT4 if bits == 4 else Format.INT8


def _group_size(size: Any) -> int:
    if not isinstance(size, int) or (size < 1 and size != PER_CHANNEL):
        raise ValueError(f"a group size of {size!r} is neither a positive integer nor -1")
    return size


def _modelopt(config: Json) -> QuantConfig:
    config = config.get("quantization", config)
    fp8 = QuantScheme(Format.FP8, activation_bits=8)
    algorithms = {
        "NVFP4": replace(NVFP4, activation_bits=4, static_input=True),
        "W4A16_NVFP4": NVFP4,
        "FP8": replace(fp8, static_input=True),
        "FP8_PER_CHANNEL_PER_TOKEN": replace(fp8, group_size=PER_CHANNEL),
    }

    def parse_scheme(settings: Json) -> QuantScheme:
        algorithm = str(settings["quant_algo"]).upper()
        if algorithm not in algorithms:
            raise _Unsupported(f"ModelOpt's quant_algo {settings['quant_algo']!r}")
        if "NVFP4" in algorithm and (settings.get("group_size") or 16) != 16:
            raise _Unsupported(f"NVFP4 with group_size {settings['group_size']}")
        return algorithms[algorithm]

    excluded = ModulePatterns(config.get("exclude_modules", config.get("ignore", ["lm_head"])))
    if config["quant_algo"] is None:  # only the KV cache was calibrated
        return QuantConfig("modelopt")
    if config["quant_algo"] != "MIXED_PRECISION":
        return QuantConfig("modelopt", parse_scheme(config), excluded=excluded)
    modules: dict[QuantScheme, list[str]] = {}
    for module, settings in config["quantized_layers"].items():
        modules.setdefault(parse_scheme(settings), []).append(module)
    return QuantConfig(
        "modelopt", None, [(ModulePatterns(m), s) for s, m in modules.items()], excluded
    )


def _compressed_tensors(config: Json) -> QuantConfig:
    if config.get("nibble_format_version", 0) > EXPORT_VERSION:
        raise _Unsupported("the output of a newer `nibble quantize` (upgrade Nibble)")
    if (config.get("transform_config") or {}).get("config_groups"):
        raise _Unsupported("transform_config (rotated weights)")
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise _Unsupported("sparsity_config (weights stored sparse)")
    default, rules = None, []
    for group in (config.get("config_groups") or {}).values():
        if not group.get("weights"):
            continue
        layout = group.get("format") or config.get("format") or "dense"
        if not re.fullmatch(
            r"((nvfp4-|mxfp4-)?pack|float|int|naive)-quantized|dense|mixed-precision", layout
        ):
            raise _Unsupported(f"compressed-tensors format {layout!r}")
        scheme = _compressed_tensors_weights(group["weights"])
        if inputs := group.get("input_activations"):
            static = inputs.get("dynamic") is not True
            scheme = replace(scheme, activation_bits=inputs["num_bits"], static_input=static)
        if "Linear" in group["targets"]:
            default = scheme
        else:
            rules.append((ModulePatterns(group["targets"]), scheme))
    return QuantConfig("compressed-tensors", default, rules, ModulePatterns(config.get("ignore")))


def _compressed_tensors_weights(weights: Json) -> QuantScheme:
    bits, kind, size = weights["num_bits"], weights.get("type", "int"), weights.get("group_size")
    strategy = weights.get("strategy") or ("group" if size else "tensor")
    if kind == "float" and bits == 4 and size in (16, 32):
        return NVFP4 if size == 16 else MXFP4
    if kind != "int" and (kind, bits) != ("float", 8):
        raise _Unsupported(f"{bits}-bit type {kind!r} with group_size {size}")
    scheme = QuantScheme(
        _integer(bits) if kind == "int" else Format.FP8,
        zero_points=not weights.get("symmetric", True),
        act_order=weights.get("actorder") in ("group", "dynamic", True),
    )
    if strategy == "block" and kind == "float":
        block = weights["block_structure"]
        rows, columns = map(int, block.split("x") if isinstance(block, str) else block)
        return replace(scheme, group_size=_group_size(columns), block_rows=_group_size(rows))
    if strategy not in ("tensor", "channel", "group"):
        raise _Unsupported(f"strategy {strategy!r} for {scheme.format}")
    if strategy == "group":
        return replace(scheme, group_size=_group_size(size))
    return replace(scheme, group_size=PER_CHANNEL if strategy == "channel" else 0)


def _quark(config: Json) -> QuantConfig:
    def parse_scheme(settings: Json) -> QuantScheme:
        weight, inputs = settings["weight"], settings.get("input_tensors")
        if not isinstance(weight, dict):
            raise _Unsupported("Quark's quantization in several stages")
        dtype, qscheme = weight["dtype"], weight.get("qscheme")
        if (dtype, weight.get("group_size"), weight.get("scale_format")) == ("fp4", 32, "e8m0"):
            found = MXFP4
        elif dtype == "fp8_e4m3" and qscheme in ("per_tensor", "per_channel"):
            found = QuantScheme(Format.FP8, 0 if qscheme == "per_tensor" else PER_CHANNEL)
        else:
            raise _Unsupported(
                f"Quark's {dtype!r} ({qscheme}, group_size {weight.get('group_size')})"
            )
        if not inputs:
            return found
        bits = {"fp4": 4, "fp8_e4m3": 8}.get(inputs["dtype"], 16)
        return replace(found, activation_bits=bits, static_input=not inputs.get("is_dynamic"))

    for step in config.get("algo_config") or []:
        # Offline rotations are folded into the weights; online ones must be applied at run time.
        if any(step.get(key) for key in ("online_r1_rotation", "r3", "r4")):
            raise _Unsupported("Quark's online rotation")
    layers = (config.get("layer_quant_config") or {}).items()
    rules = [
        (ModulePatterns([name]), parse_scheme(settings))
        for name, settings in layers
        if settings.get("weight")
    ]
    overall = config["global_quant_config"]
    default = parse_scheme(overall) if overall.get("weight") else None
    return QuantConfig("quark", default, rules, ModulePatterns(config.get("exclude")))


def _gpt_oss(config: Json) -> QuantConfig:
    excluded = ModulePatterns(config.get("modules_to_not_convert"))
    return QuantConfig("mxfp4", None, [(ModulePatterns(["*.experts"]), MXFP4)], excluded)


def _gptq(config: Json) -> QuantConfig:
    def parse_scheme(settings: Json) -> QuantScheme:
        size = _group_size(settings.get("group_size", PER_CHANNEL))
        return QuantScheme(
            _integer(settings["bits"]),
            size,
            zero_points=not settings.get("sym", True),
            act_order=bool(settings.get("desc_act")) and size != PER_CHANNEL,
        )

    layout = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
    if layout not in ("gptq", "gptq_v2") or config.get("is_marlin_format"):
        raise _Unsupported(f"GPTQ's checkpoint_format {layout.replace('gptq', 'marlin')!r}")
    if config.get("rotation") or config.get("adapter"):
        raise _Unsupported("GPTQ with a rotation or an adapter")
    rules, skipped = [], [] if config.get("lm_head") else ["lm_head"]
    for pattern, changes in (config.get("dynamic") or {}).items():
        if pattern.startswith("-:"):
            skipped.append(f"re:{pattern[2:]}")
        else:
            rules.append(
                (
                    ModulePatterns([f"re:{pattern.removeprefix('+:')}"]),
                    parse_scheme({**config, **changes}),
                )
            )
    return QuantConfig(
        "gptq",
        parse_scheme(config),
        rules,
        ModulePatterns(skipped),
        zeros_minus_one=layout == "gptq",
    )


def _awq(config: Json) -> QuantConfig:
    version = str(config.get("version") or config.get("format") or "gemm").lower()
    if version != "gemm" or config.get("backend") == "llm-awq":
        raise _Unsupported(f"AWQ's version {version!r} (only AutoAWQ's 'gemm' layout is read)")
    bits = config["w_bit"] if "w_bit" in config else config["bits"]
    if bits != 4:
        raise _Unsupported(f"{bits}-bit AWQ")
    size = config["q_group_size"] if "q_group_size" in config else config["group_size"]
    skipped = [f"*{part}*" for part in config.get("modules_to_not_convert") or []]
    scheme = QuantScheme(Format.INT4, _group_size(size), zero_points=True)
    return QuantConfig("awq", scheme, excluded=ModulePatterns(["lm_head", *skipped]))


def _fp8(config: Json) -> QuantConfig:
    if config.get("fmt", "e4m3") not in ("e4m3", "float8_e4m3fn"):
        raise _Unsupported(f"FP8 fmt {config['fmt']!r}")
    block = config.get("weight_block_size")
    rows, columns = map(_group_size, block) if block else (1, 0)
    static = config.get("activation_scheme") == "static"
    scheme = QuantScheme(Format.FP8, columns, rows, activation_bits=8, static_input=static)
    skipped = config.get("modules_to_not_convert") or config.get("ignored_layers") or []
    return QuantConfig("fp8", scheme, excluded=ModulePatterns(["lm_head", *skipped]))


_PARSERS: dict[str, Callable[[Json], QuantConfig]] = {
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "quark": _quark,
    "mxfp4": _gpt_oss,
    "gptq": _gptq,
    "awq": _awq,
    "fp8": _fp8,
}
