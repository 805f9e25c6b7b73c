"""Gemma 4's text model: norms after blocks, an MLP beside the experts, and heads of two sizes."""

from dataclasses import replace

from nibble.engine.layers.architecture import (
    Architecture,
    AttentionConfig,
    MLPConfig,
    MoEConfig,
    RouterConfig,
    SandwichConfig,
)
from nibble.engine.models.common import read_architecture, read_attention, read_layer_types
from nibble.engine.models.hf_config import HFConfig
from nibble.engine.models.rope import for_layer_type, read_rope
from nibble.kernels.specs import Activation

DEFAULTS = {
    "vocab_size": 262_144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "sliding_window": 512,
    "max_position_embeddings": 131_072,
    "hidden_size_per_layer_input": 256,
    "tie_word_embeddings": True,
}
FULL_ROPE = {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25}
SLIDING_ROPE = {"rope_theta": 10_000.0}
GELU = Activation("gelu_tanh")


def describe(config: HFConfig, max_model_len: int | None) -> Architecture:
    config.require("hidden_activation", "gelu_pytorch_tanh")
    config.require("use_bidirectional_attention", "vision")
    for key in ("hidden_size_per_layer_input", "num_kv_shared_layers"):  # as in E2B and E4B
        config.require(key, 0)
    full_config = for_layer_type(config, "full_attention", FULL_ROPE)
    full = _read_attention(config.with_values(**_global_heads(config)))
    if config.get_bool("attention_k_eq_v"):
        full = replace(full, value_module="k_proj")
    windowed = _read_attention(config)
    sliding_config = for_layer_type(config, "sliding_attention", SLIDING_ROPE)
    rope = read_rope(sliding_config, windowed.head_dim, None)
    windowed = replace(windowed, window=config.get_int("sliding_window"), rope=rope)
    feed_forward = SandwichConfig(
        MLPConfig(config.get_int("intermediate_size"), activation=GELU),
        _read_moe(config) if config.get_bool("enable_moe_block") else None,
    )
    sliding = read_layer_types(config, "sliding_attention", lambda i: (i + 1) % 6 > 0)
    sliding[-1] = False  # as in transformers, whatever the config says
    layers = [(windowed if is_sliding else full, feed_forward) for is_sliding in sliding]
    return replace(
        read_architecture(full_config, layers, full.head_dim, max_model_len),
        embedding_scale=config.get_int("hidden_size") ** 0.5,
        rounds_embedding_scale=True,
        logit_cap=config.get_float("final_logit_softcapping", 0) or None,
    )


def _global_heads(config: HFConfig) -> dict[str, int]:
    """The keys in which the layers without a window differ."""
    if config.has("per_layer_config"):  # transformers saves them so, once for each such layer
        by_layer = config.section("per_layer_config")
        saved = [dict(by_layer.section(layer).values) for layer in by_layer.values] or [{}]
        if any(other != saved[0] for other in saved):
            config.reject("per_layer_config", "the same for all full-attention layers")
        return saved[0]
    heads = {"head_dim": config.get_int("global_head_dim")}
    if config.get_bool("attention_k_eq_v") and config.has("num_global_key_value_heads"):
        heads["num_key_value_heads"] = config.get_int("num_global_key_value_heads")
    return heads


def _read_attention(config: HFConfig) -> AttentionConfig:
    return replace(read_attention(config), scale=1.0, qk_norm="per_head", value_norm=True)


def _read_moe(config: HFConfig) -> MoEConfig:
    count, top_k = config.get_int("num_experts"), config.get_int("top_k_experts")
    if top_k > count:
        config.reject("top_k_experts", f"at most the number of experts ({count})")
    router = RouterConfig(
        count, top_k, modules=("router.proj",), expert_scales="router.per_expert_scale"
    )
    width = config.get_int(
        config.resolve_alias("expert_intermediate_size", "moe_intermediate_size")
    )
    return MoEConfig(router, width, modules=("",), activation=GELU)
