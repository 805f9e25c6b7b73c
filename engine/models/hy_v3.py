"""Tencent's Hy3: a QK norm, sigmoid routing and a shared expert."""

from dataclasses import replace

from nibble.engine.layers.architecture import Architecture, MLPConfig, MoEConfig
from nibble.engine.models.common import (
    read_architecture,
    read_attention,
    read_sigmoid_router,
    read_sparse_layers,
)
from nibble.engine.models.hf_config import HFConfig

DEFAULTS = {
    "vocab_size": 120_832,
    "intermediate_size": 13_312,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "qk_norm": True,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 11_158_840.0,
    "moe_intermediate_size": 1536,
    "num_experts": 192,
    "num_experts_per_tok": 8,
    "num_shared_experts": 1,
    "route_norm": True,
    "router_scaling_factor": 2.826,
    "first_k_dense_replace": 1,
}


def describe(config: HFConfig, max_model_len: int | None) -> Architecture:
    qk_norm = config.get_bool("qk_norm")
    attention = replace(read_attention(config), qk_norm="per_head" if qk_norm else None)
    mlp = MLPConfig(config.get_int("intermediate_size"), bias=config.get_bool("mlp_bias"))
    moe, first = _read_moe(config, mlp), config.get_int("first_k_dense_replace", 0, minimum=0)
    sparse = read_sparse_layers(config, lambda i: i >= first)
    layers = [(attention, moe if is_sparse else mlp) for is_sparse in sparse]
    return read_architecture(config, layers, attention.head_dim, max_model_len)


def _read_moe(config: HFConfig, mlp: MLPConfig) -> MoEConfig:
    config.require("moe_router_use_sigmoid", True)
    router = replace(
        read_sigmoid_router(config, "num_local_experts", "num_experts"),
        modules=("router.gate", "gate"),
        float32=True,
        renormalize=config.get_bool("route_norm"),
        choice_bias=("expert_bias", "e_score_correction_bias"),
        scale=config.get_positive("router_scaling_factor"),
    )
    width = config.get_int(config.resolve_alias("expert_hidden_dim", "moe_intermediate_size"))
    shared_width = width * config.get_int("num_shared_experts", 0, minimum=0)
    return MoEConfig(
        router,
        width,
        shared=replace(mlp, width=shared_width) if shared_width else None,
        shared_modules=("mlp.shared_mlp", "mlp.shared_experts"),
    )
