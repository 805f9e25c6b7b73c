"""Qwen3-MoE."""

from dataclasses import replace

from nibble.engine.layers.architecture import Architecture
from nibble.engine.models.common import read_architecture, read_attention, with_sliding_windows
from nibble.engine.models.hf_config import HFConfig
from nibble.engine.models.qwen2_moe import read_feed_forwards

DEFAULTS = {
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32_768,
    "sliding_window": 4096,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}


def describe(config: HFConfig, max_model_len: int | None) -> Architecture:
    attention = replace(read_attention(config), qk_norm="per_head")
    attentions = with_sliding_windows(
        config, attention, lambda _: config.get_bool("use_sliding_window")
    )
    layers = zip(attentions, read_feed_forwards(config), strict=True)
    return read_architecture(config, layers, attention.head_dim, max_model_len)
