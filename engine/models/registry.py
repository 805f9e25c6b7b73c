"""The families that Nibble serves, by `model_type`. Each module has `DEFAULTS` and `describe`."""

from collections.abc import Mapping
from typing import Any

from nibble.engine.layers.architecture import Architecture
from nibble.engine.models import (
    common,
    deepseek_v3,
    glm4_moe,
    gpt_oss,
    granitemoe,
    llama,
    minimax_m2,
    mixtral,
    nemotron_h,
    qwen2_moe,
    qwen3,
    qwen3_5_moe,
    qwen3_moe,
    qwen3_next,
)
from nibble.engine.models.hf_config import HFConfig

FAMILIES = {
    "deepseek_v3": deepseek_v3,
    "glm4_moe": glm4_moe,
    "gpt_oss": gpt_oss,
    "granitemoe": granitemoe,
    "kimi_k2": deepseek_v3,
    "kimi_k25": deepseek_v3,
    "llama": llama,
    "minimax_m2": minimax_m2,
    "mixtral": mixtral,
    "nemotron_h": nemotron_h,
    "qwen2_moe": qwen2_moe,
    "qwen3": qwen3,
    "qwen3_5_moe": qwen3_5_moe,
    "qwen3_5_moe_text": qwen3_5_moe,
    "qwen3_moe": qwen3_moe,
    "qwen3_next": qwen3_next,
}


def describe(hf_config: Mapping[str, Any], max_model_len: int | None = None) -> Architecture:
    """Turn a config.json into an `Architecture`, checking all that needs no weights."""
    config = HFConfig(hf_config)
    family = FAMILIES[config.get_choice("model_type", list(FAMILIES))]
    return family.describe(config.with_defaults(common.DEFAULTS | family.DEFAULTS), max_model_len)
