"""The text model of GLM-5.3-Flash.

It has Kimi Delta Attention, sparse latent attention without RoPE, and hyper-connections.
"""

from dataclasses import replace

from nibble.engine.layers.architecture import Architecture, MLPConfig, MoEConfig
from nibble.engine.models import deepseek_v3, deepseek_v32, glm_moe_dsa, kimi_linear
from nibble.engine.models.common import (
    read_architecture,
    read_grouped_feed_forwards,
    read_hyper_connections,
    read_layer_types,
)
from nibble.engine.models.hf_config import HFConfig
from nibble.engine.models.rope import with_rope, without_rope
from nibble.kernels.specs import Activation

DEFAULTS = glm_moe_dsa.DEFAULTS | {
    "hidden_size": 4096,
    "num_hidden_layers": 45,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 256,
    "qk_rope_head_dim": 0,
    "max_position_embeddings": 1_048_576,
    "n_routed_experts": 288,
    "swiglu_limit": 10.0,
    "index_kpool": 16,
    "linear_num_heads": 64,
    "linear_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "linear_lower_bound": -5.0,
    "mhc": True,
}


def describe(config: HFConfig, max_model_len: int | None) -> Architecture:
    for key in "index_kpool_always_select_tail", "index_kpool_compress", "mla_use_nope":
        config.require(key, True)
    config.require("qk_rope_head_dim", 0)
    config = with_rope(config, {})
    attention = replace(
        deepseek_v3.read_latent_attention(config, rotates=False),
        norm_eps=config.get_positive("rms_norm_eps"),
    )
    kda = kimi_linear.read_kda(config)
    if kda.lower_bound is None and config.has("linear_lower_bound"):
        if type(bound := config.values["linear_lower_bound"]) not in (int, float) or bound >= 0:
            config.reject("linear_lower_bound", "a number below 0")
        kda = replace(kda, lower_bound=bound)
    linear = read_layer_types(config, "linear_attention", lambda i: i % 4 < 3)
    sparse = deepseek_v32.with_indexers(config, attention, "index_kpool")
    mixers = [kda if is_kda else each for is_kda, each in zip(linear, sparse, strict=True)]
    first = next((each for is_kda, each in zip(linear, sparse, strict=True) if not is_kda), None)
    if first and first.indexer and first.indexer.shared:
        config.reject("indexer_types", "full for the first layer with attention")
    activation = Activation("clamped_silu", config.get_positive("swiglu_limit"))
    feed_forwards = (_clamped(each, activation) for each in read_grouped_feed_forwards(config))
    return replace(
        read_architecture(config, zip(mixers, feed_forwards, strict=True), 2, None),
        rope=without_rope(config, max_model_len),
        streams=read_hyper_connections(config) if config.get_bool("mhc") else None,
    )


def _clamped(block: MLPConfig | MoEConfig, activation: Activation) -> MLPConfig | MoEConfig:
    if isinstance(block, MoEConfig) and block.shared:
        block = replace(block, shared=replace(block.shared, activation=activation))
    return replace(block, activation=activation)
