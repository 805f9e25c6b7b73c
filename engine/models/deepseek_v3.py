"""DeepSeek-V3 and R1, Kimi-K2, and the text model of Kimi-K2.5."""

from dataclasses import replace

from nibble.engine.layers.architecture import Architecture, LatentAttentionConfig, RouterConfig
from nibble.engine.models.common import read_architecture, read_grouped_feed_forwards
from nibble.engine.models.hf_config import HFConfig
from nibble.engine.models.rope import softmax_scale_factor

DEFAULTS = {
    "vocab_size": 129_280,
    "hidden_size": 7168,
    "intermediate_size": 18_432,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "max_position_embeddings": 4096,
    "rope_interleave": True,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 3,
    "num_mtp_layers": 1,
}


def describe(config: HFConfig, max_model_len: int | None) -> Architecture:
    return assemble(config, read_latent_attention(config), None, max_model_len)


def read_latent_attention(config: HFConfig, rotates: bool = True) -> LatentAttentionConfig:
    nope_dim = config.get_int("qk_nope_head_dim")
    rope_dim = config.get_int("qk_rope_head_dim") if rotates else 0
    if rope_dim % 2:
        config.reject("qk_rope_head_dim", "even")
    return LatentAttentionConfig(
        num_heads=config.get_int("num_attention_heads"),
        q_lora_rank=config.get_int("q_lora_rank", 0, minimum=0) or None,
        kv_lora_rank=config.get_int("kv_lora_rank"),
        nope_dim=nope_dim,
        rope_dim=rope_dim,
        value_dim=config.get_int("v_head_dim"),
        scale=(nope_dim + rope_dim) ** -0.5 * softmax_scale_factor(config),
        bias=config.get_bool("attention_bias"),
    )


def assemble(
    config: HFConfig,
    attention: LatentAttentionConfig,
    router: RouterConfig | None,
    max_model_len: int | None,
) -> Architecture:
    """Describe a model of this attention, with DeepSeek's router unless another is given."""
    layers = [(attention, each) for each in read_grouped_feed_forwards(config, router)]
    model = read_architecture(config, layers, attention.rope_dim, max_model_len)
    return replace(model, rope=replace(model.rope, interleaved=config.get_bool("rope_interleave")))
