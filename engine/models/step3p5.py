"""Step-3.5 and the text model of Step-3.7: gated attention, and settings that differ by layer."""

from dataclasses import replace

from nibble.engine.layers.architecture import (
    Architecture,
    AttentionConfig,
    LayerConfig,
    MLPConfig,
    MoEConfig,
    OutputGate,
)
from nibble.engine.models.common import (
    check_layer_kinds,
    layer_indices,
    read_architecture,
    read_attention,
    read_sigmoid_router,
)
from nibble.engine.models.hf_config import HFConfig
from nibble.engine.models.rope import for_layer_type, read_rope, with_rope
from nibble.kernels.specs import Activation

DEFAULTS = {
    "vocab_size": 128_815,
    "intermediate_size": 11_264,
    "num_hidden_layers": 45,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 128_000,
    "rms_norm_eps": 1e-5,
    "moe_intermediate_size": 1280,
    "share_expert_dim": 1280,
    "n_routed_experts": 288,
    "num_experts_per_tok": 8,
}
# The published keys, and transformers' names for them.
RENAMED = {
    "num_attention_groups": "num_key_value_heads",
    "moe_top_k": "num_experts_per_tok",
    "share_expert_dims": "share_expert_dim",
}
SUPPORTED = {
    "att_impl_type": "GQA",
    "use_head_wise_attn_gate": True,
    "use_moe_router_bias": True,
    "moe_router_activation": "sigmoid",
    "norm_expert_weight": True,
}
LAYER_TYPES = ("full_attention", "sliding_attention")


def describe(config: HFConfig, max_model_len: int | None) -> Architecture:
    for key, value in SUPPORTED.items():
        config.require(key, value)
    if not all(config.values.get("use_rope_layers") or ()):
        config.reject("use_rope_layers", "empty, or true for every layer")
    indices = layer_indices(config)
    layers = [read_layer(config, index) for index in indices]
    # The context is that of the layers without a window, which alone have a rope scaling.
    first = next((i for i in indices if _layer_type(config, i) == "full_attention"), 0)
    rope_config, dim = _rope_config(config, first), config.get_int("head_dim")
    return replace(read_architecture(rope_config, layers, dim, max_model_len), norms_add_one=True)


def read_layer(config: HFConfig, index: int) -> LayerConfig:
    """Describe one layer. The indices after the model's last are those of the MTP layers."""
    config = config.with_values(
        **{name: config.get_int(key) for key, name in RENAMED.items() if config.has(key)}
    )
    mlp = MLPConfig(
        config.get_int("intermediate_size"),
        bias=config.get_bool("mlp_bias"),
        activation=_read_activation(config, "swiglu_limits_shared", index),
    )
    feed_forward = _read_moe(config, index, mlp) if _has_experts(config, index) else mlp
    return _read_attention(config, index), feed_forward


def _listed(config: HFConfig, key: str, index: int, allowed: tuple[str, ...]) -> str | None:
    """A layer's item of a list, if it has one. transformers moves the MTP layers' to another."""
    items = config.get_list(key, str) + config.get_list(f"mtp_{key}", str)
    check_layer_kinds(config, key, items, allowed)
    return items[index] if index < len(items) else None


def _layer_type(config: HFConfig, index: int) -> str:
    return _listed(config, "layer_types", index, LAYER_TYPES) or "full_attention"


def _has_experts(config: HFConfig, index: int) -> bool:
    if listed := _listed(config, "mlp_layer_types", index, ("dense", "sparse")):
        return listed == "sparse"
    if not config.has("moe_layers_enum"):
        return index in layer_indices(config)[3:]
    given = config.values["moe_layers_enum"]  # "3,4,5", or a list
    numbers = str(given).strip("[]").replace(",", " ").split()
    if not all(map(str.isdecimal, numbers)):
        config.reject("moe_layers_enum", 'the numbers of the layers with experts, such as "3,4,5"')
    return index in map(int, numbers)


def _rope_config(config: HFConfig, index: int) -> HFConfig:
    layer_type, rope = _layer_type(config, index), config.section("rope_parameters")
    if rope.has(layer_type):
        return for_layer_type(config, layer_type, {})
    scaled = layer_type in (config.get_list("yarn_only_types", str) or ["full_attention"])
    key = "partial_rotary_factors"
    own = {
        "rope_theta": rope.for_layer("rope_theta", index).values.get("rope_theta"),
        "partial_rotary_factor": config.for_layer(key, index).get_positive(key, 1.0),
    }
    return with_rope(config, {**rope.values, **own} if scaled else own)


def _read_attention(config: HFConfig, index: int) -> AttentionConfig:
    heads, window = config.get_int("num_attention_heads"), None
    if _layer_type(config, index) == "sliding_attention":
        heads = config.section("attention_other_setting").get_int("num_attention_heads", heads)
        heads = config.get_int("num_sliding_attention_heads", heads)
        window = config.get_int("sliding_window")
    attention = read_attention(config.with_values(num_attention_heads=heads))
    return replace(
        attention,
        scale=config.get_positive("query_pre_attn_scalar", attention.head_dim) ** -0.5,
        window=window,
        qk_norm="per_head",
        gate=OutputGate("g_proj", per_head=True),
        rope=read_rope(_rope_config(config, index), attention.head_dim, None),
    )


def _read_activation(config: HFConfig, key: str, index: int) -> Activation:
    limits = config.values.get(key)
    if isinstance(limits, list) and index >= len(limits):  # transformers drops the MTP layers'
        return Activation()
    limit = config.for_layer(key, index).get_float(key, 0)
    return Activation("limited_silu", limit) if limit else Activation()


def _read_moe(config: HFConfig, index: int, mlp: MLPConfig) -> MoEConfig:
    router = replace(
        read_sigmoid_router(config, "moe_num_experts", "n_routed_experts"),
        float32=True,
        choice_bias=("router_bias", "gate.e_score_correction_bias"),
        scale=config.get_positive("moe_router_scaling_factor", 1.0),
    )
    return MoEConfig(
        router,
        config.get_int("moe_intermediate_size"),
        modules=("moe", "mlp"),
        activation=_read_activation(config, "swiglu_limits", index),
        shared=replace(mlp, width=config.get_int("share_expert_dim")),
        shared_modules=("share_expert", "mlp.shared_experts"),
    )
