"""The families that Nibble serves, by `model_type`. Each module has `DEFAULTS` and `describe`."""

from collections.abc import Mapping
from typing import Any

from nibble.engine.layers.architecture import Architecture
from nibble.engine.models import (
    common,
    deepseek_v3,
    deepseek_v4,
    deepseek_v32,
    gemma4,
    glm4_moe,
    glm4_moe_lite,
    glm5_next,
    glm_moe_dsa,
    gpt_oss,
    granitemoe,
    hy_v3,
    kimi_linear,
    laguna,
    llama,
    mimo_v2_flash,
    minimax_m2,
    minimax_m3,
    mistral4,
    mixtral,
    nemotron_h,
    qwen2_moe,
    qwen3,
    qwen3_5_moe,
    qwen3_moe,
    qwen3_next,
    qwen3_vl_moe,
    qwen4_exp,
    step3p5,
)
from nibble.engine.models.hf_config import HFConfig

FAMILIES = {
    "deepseek_v3": deepseek_v3,
    "deepseek_v32": deepseek_v32,
    "deepseek_v4": deepseek_v4,
    "gemma4": gemma4,
    "gemma4_text": gemma4,
    "glm4_moe": glm4_moe,
    "glm4_moe_lite": glm4_moe_lite,
    "glm5_next": glm5_next,
    "glm5_next_text": glm5_next,
    "glm_moe_dsa": glm_moe_dsa,
    "gpt_oss": gpt_oss,
    "granitemoe": granitemoe,
    "hy_v3": hy_v3,
    "kimi_k2": deepseek_v3,
    "kimi_k25": deepseek_v3,
    "kimi_linear": kimi_linear,
    "laguna": laguna,
    "llama": llama,
    "mimo_v2_flash": mimo_v2_flash,
    "minimax_m2": minimax_m2,
    "minimax_m3_vl": minimax_m3,
    "minimax_m3_vl_text": minimax_m3,
    "mistral4": mistral4,
    "mixtral": mixtral,
    "nemotron_h": nemotron_h,
    "qwen2_moe": qwen2_moe,
    "qwen3": qwen3,
    "qwen3_5_moe": qwen3_5_moe,
    "qwen3_5_moe_text": qwen3_5_moe,
    "qwen3_moe": qwen3_moe,
    "qwen3_next": qwen3_next,
    "qwen3_vl_moe": qwen3_vl_moe,
    "qwen3_vl_moe_text": qwen3_vl_moe,
    "qwen4_exp": qwen4_exp,
    "qwen4_exp_text": qwen4_exp,
    "step3p5": step3p5,
    "step3p7": step3p5,
}


def describe(hf_config: Mapping[str, Any], max_model_len: int | None = None) -> Architecture:
    """Turn a config.json into an `Architecture`, checking all that needs no weights."""
    config = HFConfig(hf_config)
    family = FAMILIES[config.get_choice("model_type", list(FAMILIES))]
    return family.describe(config.with_defaults(common.DEFAULTS | family.DEFAULTS), max_model_len)
