"""Mistral Small 4's text model: DeepSeek-V3 with a softmax router, and queries that grow."""

from dataclasses import replace

from nibble.engine.layers.architecture import Architecture, QueryScaling
from nibble.engine.models import deepseek_v3
from nibble.engine.models.common import read_grouped_router
from nibble.engine.models.hf_config import HFConfig
from nibble.engine.models.rope import with_rope

DEFAULTS = deepseek_v3.DEFAULTS | {
    "vocab_size": 131_072,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "q_lora_rank": 1024,
    "kv_lora_rank": 256,
    "qk_nope_head_dim": 64,
    "max_position_embeddings": 1_048_576,
    "n_routed_experts": 128,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.0,
    "first_k_dense_replace": 0,
    "num_mtp_layers": 0,
}
DEFAULT_SCALING = {
    "rope_type": "yarn",
    "factor": 128.0,
    "original_max_position_embeddings": 8192,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def describe(config: HFConfig, max_model_len: int | None) -> Architecture:
    rope = config.section("rope_parameters")
    if not rope.has("rope_type"):
        rope = rope.with_defaults(DEFAULT_SCALING)
    # Its partial_rotary_factor only restates qk_rope_head_dim, as a share of the whole head.
    config = with_rope(config, {**rope.values, "partial_rotary_factor": None})
    attention = deepseek_v3.read_latent_attention(config)
    if beta := rope.get_float("llama_4_scaling_beta", 0):
        period = rope.get_int("original_max_position_embeddings")
        attention = replace(attention, query_scaling=QueryScaling(beta, period))
    config.require("scoring_func", "softmax")
    grouped = read_grouped_router(config.with_values(scoring_func=None, topk_method=None))
    router = replace(grouped, scoring="softmax", choice_bias=())
    return deepseek_v3.assemble(config, attention, router, max_model_len)
