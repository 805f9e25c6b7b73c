"""Nemotron-H and Nemotron 3: each layer is one of Mamba-2, attention, an MLP and experts."""

import math
from collections.abc import Callable
from dataclasses import replace

from nibble.engine.layers.architecture import (
    Architecture,
    AttentionShape,
    BlockShape,
    MambaShape,
    MLPShape,
    MoEShape,
    Names,
)
from nibble.engine.models.common import read_attention, read_grouped_heads, read_grouped_router
from nibble.engine.models.hf_config import Keys
from nibble.engine.models.rope import without_rope
from nibble.kernels.specs import Activation

DEFAULTS = {
    "vocab_size": 131_072,
    "intermediate_size": 21_504,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 4096,
    "layer_norm_epsilon": 1e-5,
    "hybrid_override_pattern": "ME*-",
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "conv_kernel": 4,
    "use_conv_bias": True,
    "moe_intermediate_size": 7688,
    "moe_shared_expert_intermediate_size": 7688,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
}
NAMES = Names(("model.embeddings", "model.embedding"), ("norm",), "model.norm_f")
LETTERS = {
    "mamba": "M",
    "linear_attention": "M",
    "attention": "*",
    "full_attention": "*",
    "mlp": "-",
    "moe": "E",
}
RELU2 = Activation("relu2")


def describe(keys: Keys, context: int | None) -> Architecture:
    keys.choice("mlp_hidden_act", ["relu2"], "relu2")
    readers: dict[str, Callable[[Keys], BlockShape]]
    readers = {"M": _read_mamba, "*": _read_attention, "-": _read_mlp, "E": _read_moe}
    return Architecture(
        vocab_size=keys.count("vocab_size"),
        hidden_size=keys.count("hidden_size"),
        norm_eps=keys.positive("layer_norm_epsilon"),
        rope=without_rope(keys, context),
        layers=tuple((readers[letter](keys),) for letter in _read_pattern(keys)),
        names=NAMES,
        tied=keys.flag("tie_word_embeddings"),
    )


def _read_pattern(keys: Keys) -> str:
    """A letter for each layer. As in transformers, this overrules `num_hidden_layers`."""
    key = keys.spelling("layers_block_type", "layer_types", "hybrid_override_pattern")
    if key == "hybrid_override_pattern":
        pattern = keys.values[key]
        if not (isinstance(pattern, str) and pattern and set(pattern) <= set(LETTERS.values())):
            keys.refuse(
                key, "a letter for each layer: M (Mamba), * (attention), - (MLP) or E (MoE)"
            )
        return pattern
    types = keys.items(key, str)
    if not (types and set(types) <= set(LETTERS)):
        keys.refuse(key, f"one of these for each layer: {', '.join(LETTERS)}")
    return "".join(LETTERS[name] for name in types)


def _read_mamba(keys: Keys) -> MambaShape:
    keys.choice("mamba_hidden_act", ("silu", "swish"), "silu")
    groups_key = keys.spelling("mamba_n_groups", "n_groups")
    heads, groups = read_grouped_heads(keys, "mamba_num_heads", groups_key)
    return MambaShape(
        num_heads=heads,
        num_key_heads=groups,
        value_dim=keys.count("mamba_head_dim"),
        key_dim=keys.count("ssm_state_size"),
        conv_taps=keys.count(keys.spelling("mamba_d_conv", "conv_kernel")),
        conv_bias=keys.flag(keys.spelling("mamba_conv_bias", "use_conv_bias")),
        bias=keys.flag("use_bias"),
        dt_limits=_read_step_limits(keys),
    )


def _read_step_limits(keys: Keys) -> tuple[float, float]:
    key = keys.spelling("mamba_dt_limit", "time_step_limit")
    given = keys.values.get(key) or [0, math.inf]
    # JSON has no infinity. transformers writes `Infinity` or an object, and other tools null.
    endless = ({"__float__": "Infinity"}, None)
    match given:
        case [int() | float() as low, high] if high in endless and low >= 0:
            return float(low), math.inf
        case [int() | float() as low, int() | float() as high] if 0 <= low <= high:
            return float(low), float(high)
    keys.refuse(key, "the least and the greatest step, such as [0.0, Infinity]")


def _read_attention(keys: Keys) -> AttentionShape:
    """It has no biases, whatever `attention_bias` says."""
    return replace(read_attention(keys), module="mixer", qkv_bias=False, out_bias=False)


def _read_mlp(keys: Keys, key: str = "intermediate_size", module: str = "mixer") -> MLPShape:
    return MLPShape(keys.count(key), module, keys.flag("mlp_bias"), RELU2)


def _read_moe(keys: Keys) -> MoEShape:
    shared = None
    if keys.count("n_shared_experts", 0, least=0):
        shared = _read_mlp(keys, "moe_shared_expert_intermediate_size", "shared_experts")
    return MoEShape(
        replace(read_grouped_router(keys), float32=True),
        keys.count("moe_intermediate_size"),
        modules=("mixer",),
        projections=(None, "up_proj", "down_proj"),
        activation=RELU2,
        shared=shared,
        latent=keys.count("moe_latent_size", 0, least=0) or None,
        latent_bias=keys.flag("mlp_bias"),
    )
