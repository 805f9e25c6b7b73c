"""Qwen1.5-MoE and Qwen2-MoE: the shared expert's output has a sigmoid gate."""

from dataclasses import replace

from nibble.engine.layers.architecture import Architecture, MLPConfig, MoEConfig
from nibble.engine.models.common import (
    layer_indices,
    read_architecture,
    read_attention,
    read_router,
    with_sliding_windows,
)
from nibble.engine.models.hf_config import HFConfig

DEFAULTS = {
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "max_position_embeddings": 32_768,
    "qkv_bias": True,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "moe_intermediate_size": 1408,
    "shared_expert_intermediate_size": 5632,
    "num_experts": 60,
    "num_experts_per_tok": 4,
}


def describe(config: HFConfig, max_model_len: int | None) -> Architecture:
    attention = replace(
        read_attention(config), qkv_bias=config.get_bool("qkv_bias"), out_bias=False
    )
    sliding, last = (
        config.get_bool("use_sliding_window"),
        config.get_int("max_window_layers", 0, minimum=0),
    )
    attentions = with_sliding_windows(
        config, attention, lambda i: sliding and i % 2 == 0 and i < last
    )
    layers = zip(attentions, read_feed_forwards(config, read_shared_expert(config)), strict=True)
    return read_architecture(config, layers, attention.head_dim, max_model_len)


def read_shared_expert(config: HFConfig) -> MLPConfig | None:
    width = config.get_int("shared_expert_intermediate_size", 0, minimum=0)
    return MLPConfig(width, "shared_expert") if width else None


def read_feed_forwards(
    config: HFConfig, shared: MLPConfig | None = None
) -> list[MLPConfig | MoEConfig]:
    router = read_router(config, "num_local_experts", "num_experts")
    moe = MoEConfig(
        replace(router, renormalize=config.get_bool("norm_topk_prob")),
        config.get_int("moe_intermediate_size"),
        shared=shared,
        shared_gate="shared_expert_gate" if shared else None,
    )
    mlp = MLPConfig(config.get_int("intermediate_size"))
    dense, every = config.get_list("mlp_only_layers", int), config.get_int("decoder_sparse_step", 1)
    return [mlp if i in dense or (i + 1) % every else moe for i in layer_indices(config)]
