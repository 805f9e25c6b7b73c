"""Kimi-Linear: Kimi Delta Attention, latent attention without RoPE, and DeepSeek-V3's experts."""

from dataclasses import replace

from nibble.engine.layers.architecture import (
    NUMBERED_PROJECTIONS,
    Architecture,
    KDAConfig,
    MLPConfig,
    MoEConfig,
)
from nibble.engine.models import deepseek_v3
from nibble.engine.models.common import (
    layer_indices,
    read_architecture,
    read_grouped_feed_forwards,
    read_layer_types,
)
from nibble.engine.models.hf_config import HFConfig
from nibble.engine.models.rope import with_rope, without_rope

DEFAULTS = deepseek_v3.DEFAULTS | {
    "vocab_size": 163_840,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 27,
    "num_attention_heads": 32,
    "q_lora_rank": None,
    "linear_num_heads": 32,
    "linear_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 1_048_576,
    "rms_norm_eps": 1e-5,
    "moe_intermediate_size": 1024,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.446,
    "first_k_dense_replace": 1,
    "num_mtp_layers": 0,
}
# The published keys, and DeepSeek's names for them.
RENAMED = {
    "model_max_length": "max_position_embeddings",
    "moe_renormalize": "norm_topk_prob",
    "num_expert_group": "n_group",
    "num_experts": "num_local_experts",
    "num_experts_per_token": "num_experts_per_tok",
    "num_shared_experts": "n_shared_experts",
}
# Kimi-K3's text model has this `model_type` too, and these keys.
KIMI_K3_KEYS = ("attn_res_block_size", "routed_expert_hidden_size", "mla_use_output_gate")


def describe(config: HFConfig, max_model_len: int | None) -> Architecture:
    for key in KIMI_K3_KEYS:
        if config.values.get(key):
            config.reject(key, "absent: it belongs to Kimi-K3, which Nibble does not support")
    config.require("mla_use_nope", True)
    config.require("moe_router_activation_func", "sigmoid")
    renamed = {name: config.values[key] for key, name in RENAMED.items() if config.has(key)}
    config = with_rope(config.with_values(**renamed), {})
    kda, attention = read_kda(config), deepseek_v3.read_latent_attention(config)
    layers = zip(
        (kda if is_kda else attention for is_kda in _read_kda_layers(config)),
        map(_with_names, read_grouped_feed_forwards(config)),
        strict=True,
    )
    rope = without_rope(config, max_model_len)
    return replace(read_architecture(config, layers, 2, None), rope=rope)


def read_kda(config: HFConfig) -> KDAConfig:
    """Read the published `linear_attn_config`, or the keys that transformers makes of it."""
    own = config.section("linear_attn_config")
    own.require("use_full_rank_gate", False)
    lower_bound = own.values.get("gate_lower_bound")
    if lower_bound is not None and not (type(lower_bound) in (int, float) and lower_bound < 0):
        own.reject("gate_lower_bound", "a number below 0")
    return KDAConfig(
        own.get_int("num_heads", config.get_int("linear_num_heads")),
        own.get_int("head_dim", config.get_int("linear_head_dim")),
        own.get_int("short_conv_kernel_size", config.get_int("linear_conv_kernel_dim")),
        lower_bound,
    )


def _read_kda_layers(config: HFConfig) -> list[bool]:
    own = config.section("linear_attn_config")
    if config.has("layer_types") or not own.has("kda_layers"):
        return read_layer_types(config, "linear_attention", lambda i: i == 0 or i % 4 > 0)
    numbers = own.get_list("kda_layers", int)
    if 0 in numbers:
        own.reject("kda_layers", "a list of layers, counted from 1")
    return [index + 1 in numbers for index in layer_indices(config)]


def _with_names(block: MLPConfig | MoEConfig) -> MLPConfig | MoEConfig:
    if isinstance(block, MLPConfig):
        return replace(block, aliases=("block_sparse_moe",))  # as transformers saves it
    return replace(block, modules=("block_sparse_moe", "mlp"), projections=NUMBERED_PROJECTIONS)
