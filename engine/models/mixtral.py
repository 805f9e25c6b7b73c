"""Mixtral."""

from nibble.engine.layers.architecture import Architecture, MoEShape
from nibble.engine.models.common import read_architecture, read_attention, read_router, with_windows
from nibble.engine.models.hf_config import Keys

DEFAULTS = {
    "vocab_size": 32_000,
    "intermediate_size": 14_336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1_000_000.0,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}


def describe(keys: Keys, context: int | None) -> Architecture:
    attention, moe = read_attention(keys), read_moe(keys)
    layers = [(each, moe) for each in with_windows(keys, attention, lambda _: True)]
    return read_architecture(keys, layers, attention.head_dim, context)


def read_moe(keys: Keys) -> MoEShape:
    return MoEShape(
        read_router(keys, "num_experts", "num_local_experts"),
        keys.count("intermediate_size"),
        modules=("block_sparse_moe", "mlp"),
        projections=("w1", "w3", "w2"),
    )
