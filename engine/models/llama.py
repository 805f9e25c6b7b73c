"""Llama, and the dense models that are saved as it."""

from nibble.engine.layers.architecture import Architecture, MLPConfig
from nibble.engine.models.common import layer_indices, read_architecture, read_attention
from nibble.engine.models.hf_config import HFConfig

DEFAULTS = {
    "vocab_size": 32_000,
    "intermediate_size": 11_008,
    "max_position_embeddings": 2048,
}


def describe(config: HFConfig, max_model_len: int | None) -> Architecture:
    attention = read_attention(config)
    mlp = MLPConfig(config.get_int("intermediate_size"), bias=config.get_bool("mlp_bias"))
    layers = [(attention, mlp) for _ in layer_indices(config)]
    return read_architecture(config, layers, attention.head_dim, max_model_len)
