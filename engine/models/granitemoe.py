"""Granite's mixtures of experts, which scale the embedding, residuals, scores and logits."""

from dataclasses import replace

from nibble.engine.layers.architecture import Architecture, MoEShape
from nibble.engine.models.common import (
    layer_indices,
    read_architecture,
    read_attention,
    read_router,
)
from nibble.engine.models.hf_config import Keys

DEFAULTS = {
    "vocab_size": 32_000,
    "intermediate_size": 11_008,
    "max_position_embeddings": 2048,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}


def describe(keys: Keys, context: int | None) -> Architecture:
    attention = replace(read_attention(keys), scale=keys.positive("attention_multiplier", 1))
    router = replace(read_router(keys, "num_local_experts"), modules=("router.layer", "router"))
    moe = MoEShape(router, keys.count("intermediate_size"), modules=("block_sparse_moe",))
    layers = [(attention, moe) for _ in layer_indices(keys)]
    return replace(
        read_architecture(keys, layers, attention.head_dim, context),
        embedding_scale=keys.positive("embedding_multiplier", 1),
        residual_scale=keys.positive("residual_multiplier", 1),
        logit_scale=1 / keys.positive("logits_scaling", 1),
    )
