"""The models that are timed whole. Only their configs are needed: the weights are random."""

import json
import math
import tempfile
from pathlib import Path
from typing import Any, NamedTuple


def quantization_config(format: str, group: int) -> dict[str, Any]:
    """That of a weight-only checkpoint."""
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
        "ignore": ["lm_head", "re:.*mlp.gate$"],
    }


def mixed_precision(fp8: list[str], nvfp4: list[str]) -> dict[str, Any]:
    """ModelOpt's, by layer. What it does not name stays in 16 bits."""
    layers = {name: {"quant_algo": "FP8"} for name in fp8}
    layers |= {name: {"quant_algo": "W4A16_NVFP4", "group_size": 16} for name in nvfp4}
    about = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers, "exclude_modules": []}
    return {"quant_method": "modelopt"} | about


MODELS: dict[str, dict[str, Any]] = {
    "qwen3-30b-nvfp4": {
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
        "quantization_config": quantization_config("nvfp4", 16),
    },
    "gpt-oss-20b": {  # the rest is the default of transformers' GptOssConfig
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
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
    "qwen3.6-35b": {  # the text model alone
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
        "quantization_config": mixed_precision(
            ["*.in_proj_qkv", "*.in_proj_z", "*.out_proj", "*.self_attn.?_proj"],
            ["*.experts", "*.shared_expert", "lm_head"],
        ),
    },
}
CACHE_BYTES = {
    "qwen3-30b-nvfp4": 7 << 30,
    "gpt-oss-20b": 5 << 30,
    "nemotron-3.5-lightning": 8 << 30,
    "qwen3.6-35b": 10 << 30,
}
MAX_STREAMS = dict.fromkeys(MODELS, 256) | {"nemotron-3.5-lightning": 128, "qwen3.6-35b": 128}

BF16, FP8, NVFP4, MXFP4 = 2, 1, 9 / 16, 17 / 32  # bytes a weight, with its scales


class Sizes(NamedTuple):
    """For the hardware limit. Weights are counted over all layers, with the bytes of each."""

    dense: dict[float, int]  # those that every token uses, by their bytes
    expert: tuple[int, float]  # one expert of every layer
    num_experts: int
    top_k: int
    head: tuple[int, float]
    full_layers: int  # of attention
    windowed_layers: int = 0  # which see only 128 tokens
    state: int = 0  # float32 values of one sequence's recurrent state
    query_width: int = 4096
    cached_width: int = 1024  # keys and values

    def read_bytes(self, experts: float) -> float:
        dense = sum(size * count for size, count in self.dense.items())
        return dense + experts * math.prod(self.expert) + math.prod(self.head)

    @property
    def held_bytes(self) -> float:
        return self.read_bytes(self.num_experts) + self.head[0] * BF16  # the embedding


SIZES = {
    "qwen3-30b-nvfp4": Sizes(
        dense={NVFP4: 48 * 2048 * 9216, BF16: 48 * 2048 * 128},
        expert=(48 * 3 * 2048 * 768, NVFP4),
        num_experts=128,
        top_k=8,
        head=(151936 * 2048, BF16),
        full_layers=48,
    ),
    "gpt-oss-20b": Sizes(
        dense={BF16: 24 * 2880 * (9216 + 32)},
        expert=(24 * 3 * 2880 * 2880, MXFP4),
        num_experts=32,
        top_k=4,
        head=(201088 * 2880, BF16),
        full_layers=12,
        windowed_layers=12,
    ),
    "nemotron-3.5-lightning": Sizes(
        dense={
            FP8: 23 * 2688 * (10304 + 4096),  # Mamba's projections
            NVFP4: 23 * 2 * 2688 * 3712,  # shared experts
            BF16: 2688 * (6 * 8704 + 23 * 128),  # attention and routers
        },
        expert=(23 * 2 * 2688 * 1856, NVFP4),
        num_experts=128,
        top_k=6,
        head=(131072 * 2688, NVFP4),
        full_layers=6,
        state=23 * (64 * 64 * 128 + 3 * 6144),
        cached_width=512,
    ),
    "qwen3.6-35b": Sizes(
        dense={
            FP8: 2048 * (30 * 16384 + 10 * 13312),  # delta nets and attention
            NVFP4: 40 * 3 * 2048 * 512,  # shared experts
            BF16: 2048 * (30 * 64 + 40 * 257),  # gates and routers
        },
        expert=(40 * 3 * 2048 * 512, NVFP4),
        num_experts=256,
        top_k=8,
        head=(248320 * 2048, NVFP4),
        full_layers=10,
        state=30 * (32 * 128 * 128 + 3 * 8192),
    ),
}


def limit(
    model: str,
    tokens: int,
    context: float,
    decode: bool,
    bandwidth: float,
    rate: float,
    cache_bytes: int = BF16,
) -> float:
    """Tokens a second if a step cost only its bytes or its arithmetic, with uniform routing."""
    s = SIZES[model]
    seen = s.windowed_layers * min(context, 128) + s.full_layers * context
    moved = s.read_bytes(s.num_experts * (1 - (1 - s.top_k / s.num_experts) ** tokens))
    moved += decode * tokens * (seen * s.cached_width * cache_bytes + 2 * 4 * s.state)  # in and out
    weights = sum(s.dense.values()) + s.top_k * s.expert[0] + decode * s.head[0]
    flops = tokens * (2 * weights + 4 * seen * s.query_width + 4 * s.state)
    return tokens / max(moved / bandwidth, flops / rate)


def token_range(config: dict[str, Any]) -> range:
    """The ids that prompts are drawn from."""
    end = min(150_000, config.get("vocab_size", 150_000))
    return range(end // 150, end)


def write_folder(model: str) -> Path:
    folder = Path(tempfile.mkdtemp(prefix=f"{model}-"))
    (folder / "config.json").write_text(json.dumps(MODELS[model] | {"dtype": "bfloat16"}))
    return folder
