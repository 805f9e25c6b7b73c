"""Dense Qwen3."""

from dataclasses import replace

from nibble.engine.layers.architecture import Architecture, MLPConfig
from nibble.engine.models.common import read_architecture, read_attention, with_sliding_windows
from nibble.engine.models.hf_config import HFConfig

DEFAULTS = {
    "vocab_size": 151_936,
    "intermediate_size": 22_016,
    "num_key_value_heads": 32,
    "head_dim": 128,
    "max_position_embeddings": 32_768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def describe(config: HFConfig, max_model_len: int | None) -> Architecture:
    attention = replace(read_attention(config), qk_norm="per_head")
    sliding, first = (
        config.get_bool("use_sliding_window"),
        config.get_int("max_window_layers", 0, minimum=0),
    )
    mlp = MLPConfig(config.get_int("intermediate_size"))
    attentions = with_sliding_windows(config, attention, lambda i: sliding and i >= first)
    layers = [(each, mlp) for each in attentions]
    return read_architecture(config, layers, attention.head_dim, max_model_len)
