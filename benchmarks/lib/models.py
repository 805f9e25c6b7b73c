"""The configs of the models that the engine's benchmarks run, with random weights."""

import json
import tempfile
from pathlib import Path
from typing import Any


def quantization_config(format: str, group: int, *unquantized: str) -> dict[str, Any]:
    """The `quantization_config` of a weight-only checkpoint, with patterns to leave in 16 bits."""
    if format == "mxfp4":
        return {"quant_method": "mxfp4"}
    weights = {"num_bits": 4, "symmetric": True, "group_size": group}
    if format == "int4":
        packing, weights = "pack-quantized", weights | {"type": "int", "strategy": "group"}
    else:
        packing = "nvfp4-pack-quantized"
        weights |= {"type": "float", "strategy": "tensor_group"}
    return {
        "quant_method": "compressed-tensors",
        "format": packing,
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head", "re:.*mlp.gate$", *unquantized],
    }


def mixed_precision(fp8: list[str], nvfp4: list[str]) -> dict[str, Any]:
    """A ModelOpt config with a format for each layer. Other layers stay in 16 bits."""
    layers = {name: {"quant_algo": "FP8"} for name in fp8}
    layers |= {name: {"quant_algo": "W4A16_NVFP4", "group_size": 16} for name in nvfp4}
    about = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers, "exclude_modules": []}
    return {"quant_method": "modelopt"} | about


_QWEN3 = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
_QWEN3_6 = {  # the text model alone
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "model_type": "qwen3_5_moe_text",
    "vocab_size": 248320,
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 10,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "rope_parameters": {"rope_theta": 10_000_000, "partial_rotary_factor": 0.25},
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_DEEPSEEK_V3 = {  # with NVFP4 MLPs and experts, and 16-bit attention
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "max_position_embeddings": 131072,
    "hidden_act": "silu",
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "n_group": 1,
    "topk_group": 1,
    "num_nextn_predict_layers": 0,
    "quantization_config": quantization_config("nvfp4", 16, "re:.*self_attn.*"),
}
KIMI_K2_5 = _DEEPSEEK_V3 | {  # the text model; as published, only its routed experts are int4
    "vocab_size": 163840,
    "hidden_size": 7168,
    "num_hidden_layers": 61,
    "intermediate_size": 18432,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "q_lora_rank": 1536,
    "n_routed_experts": 384,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "routed_scaling_factor": 2.827,
    "dtype": "bfloat16",
    "quantization_config": quantization_config(
        "int4", 32, "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*"
    ),
}
_BLOCK_FP8 = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
    "modules_to_not_convert": ["lm_head", *(f"model.layers.{i}.mlp.gate" for i in range(48))],
}

MODELS: dict[str, dict[str, Any]] = {
    "qwen3-30b-nvfp4": _QWEN3 | {"quantization_config": quantization_config("nvfp4", 16)},
    "qwen3-30b-fp8": _QWEN3 | {"quantization_config": _BLOCK_FP8},
    "gpt-oss-20b": {  # the rest is the default of transformers' GptOssConfig
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "vocab_size": 201088,
        "num_hidden_layers": 24,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "swiglu_limit": 7.0,
        "quantization_config": quantization_config("mxfp4", 32),
    },
    "nemotron-3.5-lightning": {
        "architectures": ["NemotronHForCausalLM"],
        "model_type": "nemotron_h",
        "vocab_size": 131072,
        "hidden_size": 2688,
        "num_hidden_layers": 52,
        "hybrid_override_pattern": "MEMEM*" + "EMEMEM*" * 4 + "EMEMEMEM*EMEMEMEME",
        "num_attention_heads": 32,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "mamba_num_heads": 64,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
        "n_groups": 8,
        "conv_kernel": 4,
        "n_routed_experts": 128,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
        "routed_scaling_factor": 2.5,
        "quantization_config": mixed_precision(
            ["*.mixer.in_proj", "*.mixer.out_proj"], ["*.experts", "*.shared_experts", "lm_head"]
        ),
    },
    "qwen3.6-35b": _QWEN3_6
    | {
        "quantization_config": mixed_precision(
            ["*.in_proj_qkv", "*.in_proj_z", "*.out_proj", "*.self_attn.?_proj"],
            ["*.experts", "*.shared_expert", "lm_head"],
        ),
    },
    # Only the experts are quantized, so vLLM can run it without its FP8 GEMMs.
    "qwen3.6-35b-nvfp4": _QWEN3_6
    | {
        "quantization_config": quantization_config(
            "nvfp4", 16, "re:.*shared_expert_gate$", "re:.*_attn.*"
        ),
    },
    # Twelve layers of what one of eight tensor-parallel ranks holds of Kimi-K2.5.
    "kimi-shard": _DEEPSEEK_V3
    | {
        "vocab_size": 163840 // 8,
        "hidden_size": 7168,
        "num_hidden_layers": 12,
        "intermediate_size": 18432 // 8,
        "num_attention_heads": 64 // 8,
        "num_key_value_heads": 64 // 8,
        "q_lora_rank": 1536,
        "n_routed_experts": 384,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048 // 8,
        "routed_scaling_factor": 2.827,
    },
    # Moonlight-16B-A3B, whose shapes have no tuned tiles.
    "moonlight-16b-nvfp4": _DEEPSEEK_V3
    | {
        "vocab_size": 163840,
        "hidden_size": 2048,
        "num_hidden_layers": 27,
        "intermediate_size": 11264,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": None,
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1408,
        "routed_scaling_factor": 2.446,
    },
    # The text model of nvidia/Gemma-4-26B-A4B-NVFP4, in which only the experts are quantized.
    "gemma-4-26b-nvfp4": {
        "architectures": ["Gemma4ForCausalLM"],
        "model_type": "gemma4_text",
        "vocab_size": 262144,
        "hidden_size": 2816,
        "hidden_size_per_layer_input": 0,
        "num_hidden_layers": 30,
        "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 5,
        "sliding_window": 1024,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 256,
        "num_global_key_value_heads": 2,
        "global_head_dim": 512,
        "attention_k_eq_v": True,
        "intermediate_size": 2112,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
        "final_logit_softcapping": 30.0,
        "quantization_config": quantization_config(
            "nvfp4", 16, "re:.*self_attn.*", r"re:.*\.mlp\..*", "re:.*router.*"
        ),
    },
    # Laguna-XS, with 16-bit attention as in Poolside's exports. The rest is LagunaConfig's default.
    "laguna-xs-nvfp4": {
        "architectures": ["LagunaForCausalLM"],
        "model_type": "laguna",
        "vocab_size": 100352,
        "layer_types": (["full_attention"] + ["sliding_attention"] * 3) * 10,
        "num_attention_heads_per_layer": [48, 64, 64, 64] * 10,
        "moe_routed_scaling_factor": 2.5,
        "quantization_config": quantization_config("nvfp4", 16, "re:.*self_attn.*"),
    },
}
# The KV cache and recurrent states that MAX_STREAMS short requests need.
CACHE_BYTES = {
    "qwen3-30b-nvfp4": 7 << 30,
    "qwen3-30b-fp8": 7 << 30,
    "gpt-oss-20b": 5 << 30,
    "nemotron-3.5-lightning": 8 << 30,
    "qwen3.6-35b": 10 << 30,
    "qwen3.6-35b-nvfp4": 8 << 30,
    "kimi-shard": 2 << 30,
    "moonlight-16b-nvfp4": 4 << 30,
    "gemma-4-26b-nvfp4": 10 << 30,
    "laguna-xs-nvfp4": 8 << 30,
}
MAX_STREAMS = dict.fromkeys(MODELS, 256) | {
    "nemotron-3.5-lightning": 128,
    "qwen3.6-35b": 128,
    "qwen3.6-35b-nvfp4": 64,
    "gemma-4-26b-nvfp4": 128,
    "laguna-xs-nvfp4": 128,
}


def token_range(config: dict[str, Any]) -> range:
    """The token ids that random prompts are made of."""
    end = min(150_000, config.get("vocab_size", 150_000))
    return range(end // 150, end)


def write_folder(model: str) -> Path:
    """Write the model's config.json to a new temporary folder, and return that."""
    folder = Path(tempfile.mkdtemp(prefix=f"{model}-"))
    (folder / "config.json").write_text(json.dumps(MODELS[model] | {"dtype": "bfloat16"}))
    return folder
