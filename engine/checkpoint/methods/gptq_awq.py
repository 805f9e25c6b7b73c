"""Parses the configs of GPTQ and AWQ."""

from nibble.engine.checkpoint.methods.common import (
    Json,
    Unsupported,
    checked_group_size,
    integer_format,
)
from nibble.engine.checkpoint.quant_config import (
    PER_CHANNEL,
    ModulePatterns,
    QuantConfig,
    QuantScheme,
)
from nibble.kernels.weight import Format


def parse_gptq(config: Json) -> QuantConfig:
    def parse_scheme(settings: Json) -> QuantScheme:
        size = checked_group_size(settings.get("group_size", PER_CHANNEL))
        return QuantScheme(
            integer_format(settings["bits"]),
            size,
            zero_points=not settings.get("sym", True),
            act_order=bool(settings.get("desc_act")) and size != PER_CHANNEL,
        )

    layout = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
    if layout not in ("gptq", "gptq_v2") or config.get("is_marlin_format"):
        raise Unsupported(f"GPTQ's checkpoint_format {layout.replace('gptq', 'marlin')!r}")
    if config.get("rotation") or config.get("adapter"):
        raise Unsupported("GPTQ with a rotation or an adapter")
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


def parse_awq(config: Json) -> QuantConfig:
    version = str(config.get("version") or config.get("format") or "gemm").lower()
    if version != "gemm" or config.get("backend") == "llm-awq":
        raise Unsupported(f"AWQ's version {version!r} (only AutoAWQ's 'gemm' layout is read)")
    bits = config["w_bit"] if "w_bit" in config else config["bits"]
    if bits != 4:
        raise Unsupported(f"{bits}-bit AWQ")
    size = config["q_group_size"] if "q_group_size" in config else config["group_size"]
    skipped = [f"*{part}*" for part in config.get("modules_to_not_convert") or []]
    scheme = QuantScheme(Format.INT4, checked_group_size(size), zero_points=True)
    return QuantConfig(
        "awq", scheme, excluded=ModulePatterns(["lm_head", *skipped]), awq_order=True
    )
