"""MiniMax-M2: Mixtral's experts with sigmoid routing, and a QK norm that spans all heads."""

from dataclasses import replace

from nibble.engine.layers.architecture import Architecture
from nibble.engine.models.common import layer_indices, read_architecture, read_attention
from nibble.engine.models.hf_config import HFConfig
from nibble.engine.models.mixtral import read_moe

DEFAULTS = {
    "vocab_size": 200_064,
    "hidden_size": 3072,
    "intermediate_size": 1536,
    "num_hidden_layers": 62,
    "num_attention_heads": 48,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 196_608,
    "rope_theta": 5_000_000.0,
    "use_qk_norm": True,
    "use_routing_bias": True,
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
}


def describe(config: HFConfig, max_model_len: int | None) -> Architecture:
    config.get_choice("qk_norm_type", ["per_layer"], "per_layer")
    config.get_choice("scoring_func", ["sigmoid"], "sigmoid")
    attention = read_attention(config)
    if config.get_bool("use_qk_norm"):
        attention = replace(attention, qk_norm="all_heads")
    moe = read_moe(config)
    choice_bias = ("e_score_correction_bias",) if config.get_bool("use_routing_bias") else ()
    router = replace(moe.router, float32=True, scoring="sigmoid", choice_bias=choice_bias)
    moe = replace(moe, router=router)
    layers = [(attention, moe) for _ in layer_indices(config)]
    return read_architecture(config, layers, attention.head_dim, max_model_len)
