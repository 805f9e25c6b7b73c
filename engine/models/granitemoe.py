"""Granite MoE, which scales the embedding, residuals, attention scores and logits."""

from dataclasses import replace

from nibble.engine.layers.architecture import Architecture, MoEConfig
from nibble.engine.models.common import (
    layer_indices,
    read_architecture,
    read_attention,
    read_router,
)
from nibble.engine.models.hf_config import HFConfig

DEFAULTS = {
    "vocab_size": 32_000,
    "intermediate_size": 11_008,
    "max_position_embeddings": 2048,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}


def describe(config: HFConfig, max_model_len: int | None) -> Architecture:
    attention = replace(
        read_attention(config), scale=config.get_positive("attention_multiplier", 1)
    )
    router = replace(read_router(config, "num_local_experts"), modules=("router.layer", "router"))
    moe = MoEConfig(router, config.get_int("intermediate_size"), modules=("block_sparse_moe",))
    layers = [(attention, moe) for _ in layer_indices(config)]
    return replace(
        read_architecture(config, layers, attention.head_dim, max_model_len),
        embedding_scale=config.get_positive("embedding_multiplier", 1),
        residual_scale=config.get_positive("residual_multiplier", 1),
        logit_scale=1 / config.get_positive("logits_scaling", 1),
    )
