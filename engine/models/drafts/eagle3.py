"""EAGLE-3, with the layers of Llama or Qwen3, or with Kimi's latent attention."""

from dataclasses import replace

from nibble.engine.layers.architecture import Architecture, AttentionConfig, LatentAttentionConfig
from nibble.engine.layers.drafts.architecture import DraftArchitecture, Eagle3Config
from nibble.engine.models.drafts.common import (
    read_decoder,
    read_head_size,
    read_taps,
    require_defaults,
)
from nibble.engine.models.hf_config import HFConfig
from nibble.engine.speculative_config import DEFAULT_SPECULATIVE_TOKENS

_LATENT = ("kimi_k2", "deepseek_v2", "deepseek_v3")
_FIXED = {
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
    "parallel_drafting": False,
}


def describe(config: HFConfig, target: Architecture) -> DraftArchitecture:
    require_defaults(config, _FIXED)
    dense = None
    if config.get_choice("model_type", ("llama", "qwen3", *_LATENT)) in _LATENT:
        depth = config.get_int("num_hidden_layers")
        dense = {"model_type": "deepseek_v3", "first_k_dense_replace": depth}
    decoder = read_decoder(config, target, dense)
    (attention, mlp), *others = decoder.layers
    assert isinstance(attention, AttentionConfig | LatentAttentionConfig)
    first = replace(attention, input_size=2 * decoder.hidden_size), mlp
    # The `speculators` layout has its own default, as in vLLM.
    config = config.with_defaults({"norm_before_residual": config.has("speculators_model_type")})
    wiring = Eagle3Config(
        norm_taps_together=config.get_bool("norm_before_fc"),
        norm_each_tap=config.get_bool("fc_norm"),
        norm_before_residual=config.get_bool("norm_before_residual"),
        norm_output=config.get_bool("norm_output"),
    )
    depth = len(target.layers)
    return DraftArchitecture(
        "eagle3",
        replace(decoder, layers=(first, *others)),
        wiring,
        read_taps(config, target, default=(2, depth // 2, depth - 3)),
        read_head_size(config, target),
        config.get_int("speculative_tokens", DEFAULT_SPECULATIVE_TOKENS),
    )
