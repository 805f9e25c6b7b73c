"""The multi-token prediction (MTP) layer that some families store beside the model.

It is one more layer of the model's own family, so it is described by changing a few keys of the
model's config.json. Where several are stored, the first drafts every token.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from nibble.engine.checkpoint.files import MTP_LAYER_KEYS
from nibble.engine.errors import ConfigError
from nibble.engine.layers.architecture import (
    Architecture,
    GatedResidualConfig,
    HyperConnectionsConfig,
)
from nibble.engine.layers.decoder import FINAL_TAP, FIRST_STREAM_TAP
from nibble.engine.layers.drafts.architecture import DraftArchitecture, MTPConfig
from nibble.engine.models import common, registry, step3p5
from nibble.engine.models.hf_config import HFConfig
from nibble.engine.speculative_config import DEFAULT_SPECULATIVE_TOKENS

_COUNT_KEYS = (*MTP_LAYER_KEYS, "mtp_num_hidden_layers")


def _deepseek(config: HFConfig, target: Architecture) -> tuple[Architecture, MTPConfig]:
    layer = f"model.layers.{len(target.layers)}"
    decoder = _describe(config, num_hidden_layers=1, mlp_layer_types=["sparse"])
    names = replace(decoder.names, layer=layer, final_norm=f"{layer}.shared_head.norm")
    return replace(decoder, names=names), _usual_modules(layer)


def _deepseek_v4(config: HFConfig, target: Architecture) -> tuple[Architecture, MTPConfig]:
    kinds = {"layer_types": ["sliding_attention"], "mlp_layer_types": ["moe"]}
    decoder = _describe(config, num_hidden_layers=1, **kinds)
    assert isinstance(decoder.streams, HyperConnectionsConfig)
    names = replace(decoder.names, layer="mtp.{}", final_norm="mtp.0.norm")
    streams = replace(decoder.streams, head=("mtp.0.hc_head_",))
    modules = MTPConfig(
        "mtp.0.enorm", "mtp.0.hnorm", "mtp.0.e_proj", state_projection="mtp.0.h_proj"
    )
    return replace(decoder, names=names, streams=streams), modules


def _glm5_next(config: HFConfig, target: Architecture) -> tuple[Architecture, MTPConfig]:
    return _deepseek(config.with_values(layer_types=["full_attention"], mhc=False), target)


def _minimax_m3(config: HFConfig, target: Architecture) -> tuple[Architecture, MTPConfig]:
    sparse = {**config.section("sparse_attention_config").values, "sparse_disable_index_value": 1}
    kinds = {"layer_types": ["indexed_attention"], "mlp_layer_types": ["sparse"]}
    decoder = _describe(config, num_hidden_layers=1, sparse_attention_config=sparse, **kinds)
    layer = "mtp.layers.0"
    names = replace(
        decoder.names, layer=f"{layer}.transformer_layer", final_norm=f"{layer}.final_layernorm"
    )
    # It reads the target's states after the final norm, but feeds back its own before.
    return replace(decoder, names=names), replace(_usual_modules(layer), feeds_back_normed=False)


def _qwen4(config: HFConfig, target: Architecture) -> tuple[Architecture, MTPConfig]:
    decoder, modules = _qwen(config.with_values(ple_layer_ids=[]), target)
    assert isinstance(decoder.streams, GatedResidualConfig)
    streams = replace(decoder.streams, head="mtp.hyper_connection_mixer")
    modules = replace(
        modules,
        projection="mtp.fc_embedding",
        state_projection="mtp.fc_hidden",
        norm_spans_streams=True,
    )
    return replace(decoder, streams=streams), modules


def _hy(config: HFConfig, target: Architecture) -> tuple[Architecture, MTPConfig]:
    decoder, modules = _deepseek(config, target)
    names = replace(decoder.names, final_norm=f"{decoder.names.layer}.final_layernorm")
    return replace(decoder, names=names), modules


def _mimo(config: HFConfig, target: Architecture) -> tuple[Architecture, MTPConfig]:
    decoder = _describe(
        config, num_hidden_layers=1, layer_types=["sliding_attention"], mlp_layer_types=["dense"]
    )
    layer, norms = "mtp.layers.0", ("input_layernorm", "pre_mlp_layernorm")
    names = replace(decoder.names, layer=layer, norms=norms, final_norm=f"{layer}.final_layernorm")
    return replace(decoder, names=names), _usual_modules(layer)


def _step(config: HFConfig, target: Architecture) -> tuple[Architecture, MTPConfig]:
    index = len(target.layers)
    blocks = step3p5.read_layer(config.with_defaults(common.DEFAULTS | step3p5.DEFAULTS), index)
    layer = f"model.layers.{index}"
    shared_head = f"{layer}.transformer.shared_head"
    names = replace(target.names, layer=layer, final_norm=f"{shared_head}.norm")
    modules = replace(
        _usual_modules(layer),
        head=f"{shared_head}.output",
        normed_states=False,
        feeds_back_normed=False,
    )
    return replace(target, layers=(blocks,), names=names), modules


def _qwen(config: HFConfig, target: Architecture) -> tuple[Architecture, MTPConfig]:
    decoder = _describe(
        config, num_hidden_layers=1, layer_types=["full_attention"], mlp_only_layers=[]
    )
    names = replace(decoder.names, layer="mtp.layers.{}", final_norm="mtp.norm")
    modules = MTPConfig("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc")
    return replace(decoder, names=names), modules


def _nemotron(config: HFConfig, target: Architecture) -> tuple[Architecture, MTPConfig]:
    types = config.get_list("mtp_layers_block_type", str) or ["attention", "moe"]
    pattern = config.values.get("mtp_hybrid_override_pattern") or "*E"
    if pattern != "*E" or types not in (["attention", "moe"], ["full_attention", "moe"]):
        raise ConfigError("the MTP layers are not attention and then experts, which Nibble needs")
    decoder = _describe(config, layers_block_type=types)
    names = replace(decoder.names, layer="mtp.layers.{}", final_norm="mtp.layers.1.final_layernorm")
    return replace(decoder, names=names), _usual_modules("mtp.layers.0")


FAMILIES: dict[str, Callable[[HFConfig, Architecture], tuple[Architecture, MTPConfig]]] = {
    **dict.fromkeys(("deepseek_v3", "glm4_moe", "glm4_moe_lite", "kimi_k2", "kimi_k25"), _deepseek),
    **dict.fromkeys(("qwen3_next", "qwen3_5_moe", "qwen3_5_moe_text"), _qwen),
    **dict.fromkeys(("deepseek_v32", "glm_moe_dsa"), _deepseek),
    "deepseek_v4": _deepseek_v4,
    **dict.fromkeys(("glm5_next", "glm5_next_text"), _glm5_next),
    **dict.fromkeys(("minimax_m3_vl", "minimax_m3_vl_text"), _minimax_m3),
    **dict.fromkeys(("qwen4_exp", "qwen4_exp_text"), _qwen4),
    "hy_v3": _hy,
    "mimo_v2_flash": _mimo,
    "nemotron_h": _nemotron,
    **dict.fromkeys(("step3p5", "step3p7"), _step),
}


def describe(hf_config: Mapping[str, Any], target: Architecture) -> DraftArchitecture:
    """Describe the MTP layer of the model that `hf_config` belongs to."""
    model_type = str(hf_config.get("model_type"))
    if model_type not in FAMILIES:
        raise ConfigError(f"Nibble knows MTP layers for {', '.join(FAMILIES)}, not {model_type}")
    if empty := [key for key in _COUNT_KEYS if hf_config.get(key) == 0]:
        raise ConfigError(f"the model has no MTP layers: its {empty[0]} is 0")
    decoder, modules = FAMILIES[model_type](HFConfig(hf_config), target)
    taps: tuple[int, ...] = (FINAL_TAP if modules.normed_states else len(target.layers),)
    if decoder.streams:
        taps = tuple(FIRST_STREAM_TAP - index for index in range(decoder.streams.count))
    return DraftArchitecture(
        "mtp",
        replace(decoder, rope=target.rope),
        modules,
        taps,
        target.vocab_size,
        DEFAULT_SPECULATIVE_TOKENS,
    )


def _describe(config: HFConfig, **overrides: Any) -> Architecture:
    return registry.describe({**config.values, **overrides})


def _usual_modules(layer: str) -> MTPConfig:
    return MTPConfig(f"{layer}.enorm", f"{layer}.hnorm", f"{layer}.eh_proj")
