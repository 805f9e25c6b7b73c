"""Mixtral."""

from nibble.engine.layers.architecture import NUMBERED_PROJECTIONS, Architecture, MoEConfig
from nibble.engine.models.common import (
    read_architecture,
    read_attention,
    read_router,
    with_sliding_windows,
)
from nibble.engine.models.hf_config import HFConfig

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


def describe(config: HFConfig, max_model_len: int | None) -> Architecture:
    attention, moe = read_attention(config), read_moe(config)
    layers = [(each, moe) for each in with_sliding_windows(config, attention, lambda _: True)]
    return read_architecture(config, layers, attention.head_dim, max_model_len)


def read_moe(config: HFConfig) -> MoEConfig:
    return MoEConfig(
        read_router(config, "num_experts", "num_local_experts"),
        config.get_int("intermediate_size"),
        modules=("block_sparse_moe", "mlp"),
        projections=NUMBERED_PROJECTIONS,
    )
