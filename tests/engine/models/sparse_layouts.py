"""Tiny models with sparse attention, whose picks, windows and groups are far shorter than a prompt.

Their indexers have many heads, since transformers has no rule for the ties that ReLU leaves at 0.
"""

import re

from tests.engine.models.published_layouts import _LATENT, _VISION, _YARN, Layout

_LIGHTNING = _LATENT | {"index_topk": 8, "index_n_heads": 24, "index_head_dim": 32}
_LIGHTNING |= {"first_k_dense_replace": 1}
_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_SPARSE = "deepseek_sparse_attention"
_SPARSE_LAYER = {"mlp_layer_types": ["sparse"]}


def _deepseek_v4_names(tensors):
    """transformers writes a few names that DeepSeek does not."""
    patterns = {
        r"^model\.": "",
        r"^embed_tokens": "embed",
        r"^lm_head": "head",
        r"^hc_head\.hc_": "hc_head_",
        r"\.attn\.norm\.": ".attn.kv_norm.",
    }
    for old, new in patterns.items():
        tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
    return tensors


LAYOUTS = {
    "deepseek_v32": Layout(
        _LIGHTNING
        | {"n_group": 4, "topk_group": 2, "rope_theta": 1e4}
        | {"rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
        mtp_layer=_SPARSE_LAYER,
    ),
    "glm_moe_dsa": Layout(
        _LIGHTNING | {"num_hidden_layers": 4, "index_topk_freq": 2, "index_skip_topk_offset": 1},
        mtp_layer=_SPARSE_LAYER,
    ),
    "qwen4_exp_text": Layout(
        {
            "num_hidden_layers": 3,
            "layer_types": ["full_attention", "linear_attention", "full_attention"],
            "num_key_value_heads": 2,
            "head_dim": 32,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}
            | {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
            "linear_num_value_heads": 6,
            "linear_num_key_heads": 2,
            "linear_value_head_dim": 16,
            "linear_key_head_dim": 32,
            "output_gate_type": "sigmoid",
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "shared_expert_intermediate_size": 64,
            "hc_lowrank": 24,
            "ple_layer_ids": [2],
            "heads_per_ngram": 2,
            "ngram_vocab_size_base": 50,
            "split_ngram_parts": 4,
            "indexer_n_heads": 20,
            "indexer_kv_heads": 1,
            "indexer_head_dim": 32,
            "indexer_budget": 12,
            "indexer_compress_ratio": 4,
        },
        {
            "model_type": "qwen4_exp",
            "vision_config": _TOWER | {"out_hidden_size": 64, "num_position_embeddings": 4},
        },
        mtp_layer={"layer_types": ["full_attention"], "ple_layer_ids": []},
    ),
    "minimax_m3_vl_text": Layout(
        {
            "num_hidden_layers": 3,
            "num_key_value_heads": 2,
            "head_dim": 32,
            "rotary_dim": 16,
            "partial_rotary_factor": 0.5,
            "hidden_act": "swigluoai",
            "swiglu_limit": 1.5,
            "dense_intermediate_size": 128,
            "shared_intermediate_size": 96,
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "moe_layer_freq": [0, 1, 1],
            "sparse_attention_config": {
                "sparse_index_dim": 32,
                "sparse_num_index_heads": 2,
                "sparse_topk_blocks": 3,
                "sparse_block_size": 4,
                "sparse_local_block": 1,
                "sparse_attention_freq": [0, 1, 1],
            },
        },
        {"model_type": "minimax_m3_vl", "vision_config": _VISION, "projector_hidden_size": 16},
        mtp_layer=_SPARSE_LAYER | {"layer_types": ["indexed_attention"]},
    ),
    "glm5_next_text": Layout(
        _LIGHTNING
        | {
            "num_hidden_layers": 3,
            "layer_types": [_SPARSE, "linear_attention", _SPARSE],
            "mlp_layer_types": ["dense", "sparse", "sparse"],
            "qk_rope_head_dim": 0,
            "index_topk": 12,
            "index_kpool": 4,
            "swiglu_limit": 1.2,
            "linear_attn_config": {"num_heads": 4, "head_dim": 32, "gate_lower_bound": -5.0},
        },
        {
            "model_type": "glm5_next",
            "vision_config": _TOWER
            | {"out_hidden_size": 64}
            | {"projection_intermediate_size": 16},
        },
    ),
    "deepseek_v4": Layout(
        {
            "num_hidden_layers": 3,
            "compress_ratios": [0, 4, 128, 0],
            "compress_rates": {
                "compressed_sparse_attention": 4,
                "heavily_compressed_attention": 32,
            },
            "num_hash_layers": 1,
            "head_dim": 32,
            "qk_rope_head_dim": 8,
            "q_lora_rank": 32,
            "o_groups": 2,
            "o_lora_rank": 32,
            "sliding_window": 6,
            "rope_scaling": _YARN,
            "index_topk": 3,
            "index_n_heads": 24,
            "index_head_dim": 16,
            "intermediate_size": 64,
            "n_routed_experts": 8,
            "num_experts_per_tok": 3,
            "swiglu_limit": 1.2,
        },
        publish=_deepseek_v4_names,
        mtp_layer={"compress_ratios": [0], "num_hash_layers": 0},
    ),
}
# What makes each family's indexers pick every candidate of a test's prompts.
DENSE = {
    "index_topk": 256,
    "indexer_budget": 256,
    "sparse_attention_config": LAYOUTS["minimax_m3_vl_text"].text["sparse_attention_config"]
    | {"sparse_topk_blocks": 64},
}
