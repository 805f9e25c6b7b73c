"""Llama, and the dense models that are saved as it."""

from nibble.engine.layers.architecture import Architecture, MLPShape
from nibble.engine.models.common import layer_indices, read_architecture, read_attention
from nibble.engine.models.hf_config import Keys

DEFAULTS = {
    "vocab_size": 32_000,
    "intermediate_size": 11_008,
    "max_position_embeddings": 2048,
}


def describe(keys: Keys, context: int | None) -> Architecture:
    attention = read_attention(keys)
    mlp = MLPShape(keys.count("intermediate_size"), bias=keys.flag("mlp_bias"))
    layers = [(attention, mlp) for _ in layer_indices(keys)]
    return read_architecture(keys, layers, attention.head_dim, context)
