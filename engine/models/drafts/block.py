"""The block drafters DFlash, DFlash2 and DSpark, which have the layers of Qwen3."""

from dataclasses import replace
from typing import Any

from nibble.engine.layers.architecture import Architecture, AttentionConfig
from nibble.engine.layers.drafts.architecture import (
    BlockDraftConfig,
    DFlash2Config,
    DraftArchitecture,
)
from nibble.engine.models.common import layer_indices
from nibble.engine.models.drafts.common import (
    read_decoder,
    read_head_size,
    read_taps,
    require_defaults,
)
from nibble.engine.models.hf_config import HFConfig

_SLIDING = "sliding_attention"
_FIXED = {
    "use_aux_hidden_state": True,
    "attention_mode": "gqa",
    "markov_head_type": "vanilla",
    "projector_type": "dspark",
    "attention_value_scale": 1,
    "input_embedding_scale": 1,
    "output_multiplier": 1,
    "final_logit_softcapping": 0,
    "is_neox_style": True,
}


def describe(config: HFConfig, target: Architecture, method: str) -> DraftArchitecture:
    require_defaults(config, _FIXED)
    decoder = _read_layers(config, target)
    mask_token = config.get_int("mask_token_id", minimum=0)
    if mask_token >= target.vocab_size:
        config.reject("mask_token_id", f"below the model's vocabulary size ({target.vocab_size})")
    is_dspark = method == "dspark"
    anchored = is_dspark and not config.has("speculators_model_type")
    wiring = BlockDraftConfig(
        mask_token,
        _read_causal(config, len(decoder.layers)),
        config.with_defaults({"sample_from_anchor": anchored}).get_bool("sample_from_anchor"),
        config.get_int("markov_rank", minimum=0) if is_dspark else 0,
    )
    if config.has("selector_rank"):
        wiring = replace(wiring, dflash2=_read_dflash2(config, decoder))
    return DraftArchitecture(
        method,
        decoder,
        wiring,
        read_taps(config, target),
        read_head_size(config, target),
        config.get_int("block_size", 16, minimum=2) - (not wiring.sample_from_anchor),
    )


def _read_layers(config: HFConfig, target: Architecture) -> Architecture:
    # The `speculators` layout may call these layers Llama's, but they always have Qwen3's QK norm.
    config.get_choice("model_type", ("qwen3", "llama"))
    overrides: dict[str, Any] = {"model_type": "qwen3"}
    if config.has("swa_window_size"):
        overrides["sliding_window"] = config.get_int("swa_window_size")
    if config.get_bool("use_swa") and _SLIDING not in config.get_list("layer_types", str):
        overrides["layer_types"] = [_SLIDING] * len(layer_indices(config))
    decoder = read_decoder(config, target, overrides)
    sinks = config.get_bool(
        config.resolve_alias("attention_sink_bias", "add_swa_attention_sink_bias")
    )
    layers = [
        (replace(attention, sinks=sinks), mlp)
        for attention, mlp in decoder.layers
        if isinstance(attention, AttentionConfig)
    ]
    return replace(decoder, layers=tuple(layers))


def _read_causal(config: HFConfig, depth: int) -> tuple[bool, ...]:
    """Read whether each layer is causal. By default, only those of the sliding type are."""
    if config.has(key := config.resolve_alias("is_causal", "causal")):
        return (config.get_bool(key),) * depth
    types = config.get_list("layer_types", str)
    if config.get_bool("sliding_window_non_causal") or not types:
        return (False,) * depth
    return tuple(kind == _SLIDING for kind in types[:depth])


def _read_dflash2(config: HFConfig, decoder: Architecture) -> DFlash2Config:
    if decoder.hidden_size % config.get_int("conv_group_size"):
        config.reject("conv_group_size", f"a divisor of hidden_size ({decoder.hidden_size})")
    keys = "conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"
    return DFlash2Config(*map(config.get_int, keys))
