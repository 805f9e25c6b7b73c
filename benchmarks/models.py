"""The models that are timed whole. Only their configs are needed: the weights are random."""

import json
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
}
CACHE_BYTES = {"qwen3-30b-nvfp4": 7 << 30, "gpt-oss-20b": 5 << 30}


class Sizes(NamedTuple):
    """For the hardware limit: weights in one layer, and bytes for each."""

    layers: int
    attention: int
    attention_bytes: float
    expert: int
    expert_bytes: float
    num_experts: int
    top_k: int
    head: int  # all of lm_head, in 16 bits
    query_width: int
    cached_width: int  # keys and values
    windowed: float  # the share of layers that see only 128 tokens


SIZES = {
    "qwen3-30b-nvfp4": Sizes(
        48, 2048 * 9216, 9 / 16, 3 * 2048 * 768, 9 / 16, 128, 8, 151936 * 2048, 4096, 1024, 0
    ),
    "gpt-oss-20b": Sizes(
        24, 2880 * 9216, 2, 3 * 2880 * 2880, 17 / 32, 32, 4, 201088 * 2880, 4096, 1024, 0.5
    ),
}


def limit(
    model: str, tokens: int, context: float, decode: bool, bandwidth: float, rate: float
) -> float:
    """Tokens a second if a step cost only its bytes or its arithmetic, with uniform routing."""
    s = SIZES[model]
    seen = s.windowed * min(context, 128) + (1 - s.windowed) * context
    touched = s.num_experts * (1 - (1 - s.top_k / s.num_experts) ** tokens)
    layer_bytes = s.attention * s.attention_bytes + touched * s.expert * s.expert_bytes
    layer_bytes += decode * tokens * seen * s.cached_width * 2
    layer_flops = 2 * (s.attention + s.top_k * s.expert) + 4 * seen * s.query_width
    flops = tokens * (s.layers * layer_flops + decode * 2 * s.head)
    return tokens / max((s.layers * layer_bytes + 2 * s.head) / bandwidth, flops / rate)


def write_folder(model: str) -> Path:
    folder = Path(tempfile.mkdtemp(prefix=f"{model}-"))
    (folder / "config.json").write_text(json.dumps(MODELS[model] | {"dtype": "bfloat16"}))
    return folder
