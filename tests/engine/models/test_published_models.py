"""The config files of published models build, and shard without much waste."""

import json
import math

import pytest
import torch

from nibble.engine.checkpoint.config_json import read_config
from nibble.engine.distributed.sharding import split_channels, split_heads
from nibble.engine.layers.architecture import AttentionConfig, MLPConfig
from nibble.engine.models.registry import describe
from tests.engine.forward import load, run
from tests.support import shared

# The bits of an expert's weight, the bits of a scale, and the weights that share one.
PUBLISHED = {
    "Qwen--Qwen3-30B-A3B": (4, 16, 128),  # as its GPTQ and AWQ exports have them
    "Qwen--Qwen3-30B-A3B-FP8": (8, 32, 128),
    "deepseek-ai--DeepSeek-R1": (8, 32, 128),
    "mistralai--Mixtral-8x7B-v0.1": (4, 16, 128),
    "moonshotai--Kimi-K2.5": (4, 16, 32),
    "nvidia--DeepSeek-V3.1-NVFP4": (4, 8, 16),
    "nvidia--Kimi-K2.5-NVFP4": (4, 8, 16),
    "nvidia--MiniMax-M2.5-NVFP4": (4, 8, 16),
    "nvidia--Qwen3-235B-A22B-NVFP4": (4, 8, 16),
    "openai--gpt-oss-120b": (4, 8, 32),
    "openai--gpt-oss-20b": (4, 8, 32),
}
CUT_DOWN = {
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "hidden_size": 128,
    "intermediate_size": 256,
    "moe_intermediate_size": 128,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_local_experts": 16,
    "vocab_size": 512,
}


def assert_runs(folder):
    model = load(folder, "auto", load_format="dummy", hf_overrides=CUT_DOWN, max_model_len=64)
    logits = run(model, torch.arange(8).view(2, 4), [3, 1]).flatten(0, 1)
    assert logits.shape == (8, 512) and logits.dtype == torch.bfloat16
    assert logits.isfinite().all() and len(logits.argmax(-1).unique()) > 4


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_runs_with_dummy_weights(name):
    assert_runs(shared("published", name))


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "qwen3_moe", "head_dim": 128},
        {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}},
    ],
    ids=["qwen3_moe", "gpt_oss"],
)
def test_a_minimal_config_runs_with_dummy_weights(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_runs(tmp_path)


@pytest.mark.parametrize("name", PUBLISHED)
def test_padding_and_repeats_add_little_to_the_weights(name):
    model = describe(read_config(shared("published", name), {}))
    exact = total_bits(model, 1, *PUBLISHED[name], padded=False)
    assert total_bits(model, 1, *PUBLISHED[name]) <= 1.07 * exact
    for size in (2, 3, 4, 7, 8):
        assert total_bits(model, size, *PUBLISHED[name]) <= 1.14 * exact


def total_bits(model, size, bits, scale_bits, group, padded=True):
    """What all ranks hold, with the experts quantized and the rest in 16 bits."""
    hidden = model.hidden_size

    def matrix(n, k, each=16):
        return each * (-(-n // 16) * 16 * -(-k // 32) * 32 if padded else n * k)

    def mlp(width, bits=16, scale_bits=0, group=1):
        return sum(
            2 * matrix(len(part), hidden, bits + scale_bits / group)
            + matrix(hidden, len(part), bits + scale_bits / math.gcd(group, part.start))
            for part in split_channels(width, size, min(group, 32), group)
        )

    def feed_forward(shape):
        if isinstance(shape, MLPConfig):
            return mlp(shape.width)
        count = shape.router.num_experts
        routed = count * mlp(shape.width, bits, scale_bits, group) + size * matrix(count, hidden)
        return routed + (mlp(shape.shared.width) if shape.shared else 0)

    def attention(s):
        if isinstance(s, AttentionConfig):
            plan = split_heads(s.num_heads, s.num_kv_heads, s.head_dim, size)
            return sum(2 * matrix((len(p.queries) + len(p.kv)) * s.head_dim, hidden) for p in plan)
        head = matrix(s.nope_dim + s.rope_dim, s.q_lora_rank) + matrix(hidden, s.value_dim)
        head += matrix(s.nope_dim + s.value_dim, s.kv_lora_rank)
        return s.num_heads * head + size * matrix(
            s.q_lora_rank + s.kv_lora_rank + s.rope_dim, hidden
        )

    layers = sum(attention(first) + feed_forward(second) for first, second in model.layers)
    return layers + sum(2 * matrix(len(p), hidden) for p in split_channels(model.vocab_size, size))
