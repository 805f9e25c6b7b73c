"""Nemotron-H and Nemotron 3: each layer is one of Mamba-2, attention, an MLP and experts."""

import math
from collections.abc import Callable
from dataclasses import replace

from nibble.engine.layers.architecture import (
    Architecture,
    AttentionConfig,
    BlockConfig,
    MambaConfig,
    MLPConfig,
    ModuleNames,
    MoEConfig,
)
from nibble.engine.models.common import read_attention, read_grouped_heads, read_grouped_router
from nibble.engine.models.hf_config import HFConfig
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
NAMES = ModuleNames(("model.embeddings", "model.embedding"), ("norm",), "model.norm_f")
LETTERS = {
    "mamba": "M",
    "linear_attention": "M",
    "attention": "*",
    "full_attention": "*",
    "mlp": "-",
    "moe": "E",
}
RELU2 = Activation("relu2")


def describe(config: HFConfig, max_model_len: int | None) -> Architecture:
    config.get_choice("mlp_hidden_act", ["relu2"], "relu2")
    readers: dict[str, Callable[[HFConfig], BlockConfig]]
    readers = {"M": _read_mamba, "*": _read_attention, "-": _read_mlp, "E": _read_moe}
    return Architecture(
        vocab_size=config.get_int("vocab_size"),
        hidden_size=config.get_int("hidden_size"),
        norm_eps=config.get_positive("layer_norm_epsilon"),
        rope=without_rope(config, max_model_len),
        layers=tuple((readers[letter](config),) for letter in _read_pattern(config)),
        names=NAMES,
        tied=config.get_bool("tie_word_embeddings"),
    )


def _read_pattern(config: HFConfig) -> str:
    """The letter of each layer's type. As in transformers, it overrules `num_hidden_layers`."""
    key = config.resolve_alias("layers_block_type", "layer_types", "hybrid_override_pattern")
    if key == "hybrid_override_pattern":
        pattern = config.values[key]
        if not (isinstance(pattern, str) and pattern and set(pattern) <= set(LETTERS.values())):
            config.reject(
                key, "a letter for each layer: M (Mamba), * (attention), - (MLP) or E (MoE)"
            )
        return pattern
    types = config.get_list(key, str)
    if not (types and set(types) <= set(LETTERS)):
        config.reject(key, f"one of these for each layer: {', '.join(LETTERS)}")
    return "".join(LETTERS[name] for name in types)


def _read_mamba(config: HFConfig) -> MambaConfig:
    config.get_choice("mamba_hidden_act", ("silu", "swish"), "silu")
    groups_key = config.resolve_alias("mamba_n_groups", "n_groups")
    heads, groups = read_grouped_heads(config, "mamba_num_heads", groups_key)
    return MambaConfig(
        num_heads=heads,
        num_key_heads=groups,
        value_dim=config.get_int("mamba_head_dim"),
        key_dim=config.get_int("ssm_state_size"),
        conv_kernel_size=config.get_int(config.resolve_alias("mamba_d_conv", "conv_kernel")),
        conv_bias=config.get_bool(config.resolve_alias("mamba_conv_bias", "use_conv_bias")),
        bias=config.get_bool("use_bias"),
        dt_limits=_read_dt_limits(config),
    )


def _read_dt_limits(config: HFConfig) -> tuple[float, float]:
    key = config.resolve_alias("mamba_dt_limit", "time_step_limit")
    given = config.values.get(key) or [0, math.inf]
    # JSON has no infinity. transformers writes `Infinity` or an object, and other tools null.
    infinities = ({"__float__": "Infinity"}, None)
    match given:
        case [int() | float() as low, high] if high in infinities and low >= 0:
            return float(low), math.inf
        case [int() | float() as low, int() | float() as high] if 0 <= low <= high:
            return float(low), float(high)
    config.reject(key, "the lower and upper limits of dt, such as [0.0, Infinity]")


def _read_attention(config: HFConfig) -> AttentionConfig:
    """Read an attention layer, which has no biases whatever `attention_bias` says."""
    return replace(read_attention(config), module="mixer", qkv_bias=False, out_bias=False)


def _read_mlp(config: HFConfig, key: str = "intermediate_size", module: str = "mixer") -> MLPConfig:
    return MLPConfig(config.get_int(key), module, config.get_bool("mlp_bias"), RELU2)


def _read_moe(config: HFConfig) -> MoEConfig:
    shared = None
    if config.get_int("n_shared_experts", 0, minimum=0):
        shared = _read_mlp(config, "moe_shared_expert_intermediate_size", "shared_experts")
    return MoEConfig(
        replace(read_grouped_router(config), float32=True),
        config.get_int("moe_intermediate_size"),
        modules=("mixer",),
        projections=(None, "up_proj", "down_proj"),
        activation=RELU2,
        shared=shared,
        latent=config.get_int("moe_latent_size", 0, minimum=0) or None,
        latent_bias=config.get_bool("mlp_bias"),
    )
