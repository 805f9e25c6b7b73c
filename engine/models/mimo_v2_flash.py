"""MiMo-V2-Flash: values smaller than keys, and windowed layers with sinks and more KV heads."""

from dataclasses import replace

from nibble.engine.layers.architecture import Architecture, AttentionConfig, MLPConfig, MoEConfig
from nibble.engine.models.common import (
    read_architecture,
    read_attention,
    read_grouped_router,
    read_layer_types,
    read_sparse_layers,
)
from nibble.engine.models.hf_config import HFConfig
from nibble.engine.models.rope import for_layer_type, read_rope

DEFAULTS = {
    "vocab_size": 152_576,
    "intermediate_size": 16_384,
    "num_hidden_layers": 48,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 192,
    "v_head_dim": 128,
    "attention_value_scale": 0.707,
    "add_swa_attention_sink_bias": True,
    "sliding_window": 129,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
FULL_ROPE = {"rope_theta": 5_000_000.0, "partial_rotary_factor": 0.334}
SLIDING_ROPE = FULL_ROPE | {"rope_theta": 10_000.0}


def describe(config: HFConfig, max_model_len: int | None) -> Architecture:
    config.require("n_shared_experts", 0)
    config = config.with_values(
        rms_norm_eps=config.get_positive(config.resolve_alias("layernorm_epsilon", "rms_norm_eps")),
        routed_scaling_factor=config.get_positive("routed_scaling_factor", 1.0),
    )
    full = _read_attention(config, config.get_bool("add_full_attention_sink_bias"))
    windowed = _read_sliding_attention(config)
    sliding = read_layer_types(
        config,
        "sliding_attention",
        lambda i: _read_flag(config, "hybrid_layer_pattern", i, i > 0 and (i + 1) % 6 > 0),
    )
    router = replace(read_grouped_router(config), float32=True)
    moe = MoEConfig(router, config.get_int("moe_intermediate_size"))
    mlp = MLPConfig(config.get_int("intermediate_size"))
    sparse = read_sparse_layers(config, lambda i: _read_flag(config, "moe_layer_freq", i, i > 0))
    layers = [
        (windowed if is_sliding else full, moe if is_sparse else mlp)
        for is_sliding, is_sparse in zip(sliding, sparse, strict=True)
    ]
    full_config = for_layer_type(config, "full_attention", FULL_ROPE)
    return read_architecture(full_config, layers, full.head_dim, max_model_len)


def _read_flag(config: HFConfig, key: str, index: int, default: bool) -> bool:
    return config.for_layer(key, index).get_bool(key) if config.has(key) else default


def _read_attention(config: HFConfig, sinks: bool) -> AttentionConfig:
    attention, value_dim = read_attention(config), config.get_int("v_head_dim")
    if value_dim > attention.head_dim:
        config.reject("v_head_dim", f"at most head_dim ({attention.head_dim})")
    scale = config.get_positive("attention_value_scale", 1.0)
    return replace(attention, out_bias=False, sinks=sinks, value_dim=value_dim, value_scale=scale)


def _read_sliding_attention(config: HFConfig) -> AttentionConfig:
    """Read the windowed layers, whose keys begin with `swa_` where they differ."""
    sizes = {key: config.get_int(key) for key in ("num_attention_heads", "head_dim", "v_head_dim")}
    sizes["num_key_value_heads"] = 2 * config.get_int("num_key_value_heads")
    own = {key: config.get_int(f"swa_{key}", size) for key, size in sizes.items()}
    sinks = config.get_bool("add_swa_attention_sink_bias")
    attention = _read_attention(config.with_values(**own), sinks)
    rope_config = for_layer_type(config, "sliding_attention", SLIDING_ROPE)
    if config.has("swa_rope_theta"):
        theta = {"rope_theta": config.get_positive("swa_rope_theta")}
        rope = {**rope_config.section("rope_parameters").values, **theta}
        rope_config = rope_config.with_values(rope_parameters=rope)
    # As in transformers and SGLang, sliding_window_size does not count the token itself.
    window = config.get_int("sliding_window_size", config.get_int("sliding_window") - 1) + 1
    return replace(attention, window=window, rope=read_rope(rope_config, attention.head_dim, None))
