"""The text model of Qwen3-VL's MoEs: Qwen3-MoE, whose RoPE equals their M-RoPE on text."""

from nibble.engine.layers.architecture import Architecture
from nibble.engine.models import qwen3_moe
from nibble.engine.models.hf_config import HFConfig

DEFAULTS = {
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "max_position_embeddings": 128_000,
    "rope_theta": 500_000.0,
    "moe_intermediate_size": 1408,
    "num_experts": 60,
    "num_experts_per_tok": 4,
}


def describe(config: HFConfig, max_model_len: int | None) -> Architecture:
    # This family's model reads neither key.
    fixed = config.with_values(norm_topk_prob=True, use_sliding_window=False)
    return qwen3_moe.describe(fixed, max_model_len)
