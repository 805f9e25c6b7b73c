"""gpt-oss: attention sinks, a window on every other layer, biases, and a clamped SwiGLU."""

from dataclasses import replace

from nibble.engine.layers.architecture import Architecture, MoEConfig
from nibble.engine.models.common import (
    read_architecture,
    read_attention,
    read_router,
    with_sliding_windows,
)
from nibble.engine.models.hf_config import HFConfig
from nibble.kernels.specs import Activation

DEFAULTS = {
    "vocab_size": 201_088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000.0,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
}
DEFAULT_SCALING = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
SWIGLU_ALPHA = 1.702


def describe(config: HFConfig, max_model_len: int | None) -> Architecture:
    rope = config.section("rope_parameters")
    if not rope.has("rope_type"):
        config = HFConfig({**config.values, "rope_parameters": {**DEFAULT_SCALING, **rope.values}})
    if config.get_positive("swiglu_alpha", SWIGLU_ALPHA) != SWIGLU_ALPHA:
        config.reject("swiglu_alpha", str(SWIGLU_ALPHA))
    attention = replace(read_attention(config), sinks=True)
    router = read_router(config, "num_experts", "num_local_experts")
    moe = MoEConfig(
        replace(router, modules=("router",), bias=True),
        config.get_int("intermediate_size"),
        activation=Activation("clamped_swiglu", config.get_positive("swiglu_limit", 7.0)),
    )
    layers = [(each, moe) for each in with_sliding_windows(config, attention, lambda i: i % 2 == 0)]
    return read_architecture(config, layers, attention.head_dim, max_model_len)
