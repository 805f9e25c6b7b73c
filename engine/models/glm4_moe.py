"""GLM-4.5 and its successors: DeepSeek-V3's experts, with grouped-query attention."""

from dataclasses import replace

from nibble.engine.layers.architecture import Architecture
from nibble.engine.models.common import (
    read_architecture,
    read_attention,
    read_grouped_feed_forwards,
)
from nibble.engine.models.hf_config import HFConfig

DEFAULTS = {
    "vocab_size": 151_552,
    "intermediate_size": 10_944,
    "num_hidden_layers": 46,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
    "first_k_dense_replace": 1,
    "num_mtp_layers": 1,
}


def describe(config: HFConfig, max_model_len: int | None) -> Architecture:
    qk_norm = config.get_bool("use_qk_norm")
    attention = replace(
        read_attention(config), out_bias=False, qk_norm="per_head" if qk_norm else None
    )
    layers = [(attention, each) for each in read_grouped_feed_forwards(config)]
    return read_architecture(config, layers, attention.head_dim, max_model_len)
