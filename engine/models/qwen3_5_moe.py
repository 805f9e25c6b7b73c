"""The text model of Qwen3.5 and Qwen3.6: Qwen3-Next with unfused delta-net projections.

It uses M-RoPE, whose three axes are equal on text, so ordinary RoPE gives the same result.
"""

from nibble.engine.layers.architecture import Architecture
from nibble.engine.models import qwen3_next
from nibble.engine.models.hf_config import HFConfig

DEFAULTS = qwen3_next.DEFAULTS | {
    "vocab_size": 248_320,
    "num_hidden_layers": 40,
    "num_experts": 256,
    "num_experts_per_tok": 8,
}
# Configs may carry these keys of Qwen3-Next, which this family's model does not read.
FIXED = {"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 1}


def describe(config: HFConfig, max_model_len: int | None) -> Architecture:
    return qwen3_next.describe(
        HFConfig({**config.values, **FIXED}), max_model_len, interleaved_qkvz=False
    )
