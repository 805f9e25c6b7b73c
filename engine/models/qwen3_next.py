"""Qwen3-Next: gated delta nets, with gated attention in every few layers."""

from dataclasses import replace

from nibble.engine.layers.architecture import Architecture, DeltaNetConfig, OutputGate
from nibble.engine.models.common import (
    read_architecture,
    read_attention,
    read_grouped_heads,
    read_layer_types,
)
from nibble.engine.models.hf_config import HFConfig
from nibble.engine.models.qwen2_moe import read_feed_forwards, read_shared_expert

DEFAULTS = {
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 48,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "attn_output_gate": True,
    "partial_rotary_factor": 0.25,
    "max_position_embeddings": 32_768,
    "linear_num_value_heads": 32,
    "linear_num_key_heads": 16,
    "linear_value_head_dim": 128,
    "linear_key_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "norm_topk_prob": True,
}


def describe(
    config: HFConfig, max_model_len: int | None, interleaved_qkvz: bool = True
) -> Architecture:
    gate = OutputGate() if config.get_bool("attn_output_gate") else None
    attention = replace(read_attention(config), qk_norm="per_head", gate=gate)
    config.get_choice("output_gate_type", ("silu", "swish"), "silu")
    delta_net = DeltaNetConfig(
        *read_grouped_heads(config, "linear_num_value_heads", "linear_num_key_heads"),
        value_dim=config.get_int("linear_value_head_dim"),
        key_dim=config.get_int("linear_key_head_dim"),
        conv_kernel_size=config.get_int("linear_conv_kernel_dim"),
        interleaved_qkvz=interleaved_qkvz,
    )
    every = config.get_int("full_attention_interval", 4)
    linear = read_layer_types(config, "linear_attention", lambda i: (i + 1) % every > 0)
    mixers = [delta_net if is_linear else attention for is_linear in linear]
    layers = zip(mixers, read_feed_forwards(config, read_shared_expert(config)), strict=True)
    return replace(
        read_architecture(config, layers, attention.head_dim, max_model_len), norms_add_one=True
    )
