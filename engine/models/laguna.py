"""Poolside's Laguna: query heads and RoPE that differ by layer, and a softplus output gate."""

from dataclasses import replace

from nibble.engine.layers.architecture import (
    Architecture,
    AttentionConfig,
    MLPConfig,
    MoEConfig,
    OutputGate,
)
from nibble.engine.models.common import (
    read_architecture,
    read_attention,
    read_layer_types,
    read_sigmoid_router,
    read_sparse_layers,
)
from nibble.engine.models.hf_config import HFConfig
from nibble.engine.models.rope import for_layer_type, read_rope

DEFAULTS = {
    "vocab_size": 100_352,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 40,
    "num_attention_heads": 48,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "gating": True,
    "sliding_window": 512,
    "max_position_embeddings": 131_072,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "mlp_only_layers": [0],
}
FULL_ROPE = {"rope_theta": 500_000.0, "partial_rotary_factor": 0.5}
SLIDING_ROPE = {"rope_theta": 10_000.0}
UNSUPPORTED = (
    "moe_apply_router_weight_on_input",
    "moe_router_logit_softcapping",
    "swa_attention_sink_enabled",
    "use_bidirectional_attention",
)


def describe(config: HFConfig, max_model_len: int | None) -> Architecture:
    for key in UNSUPPORTED:
        config.require(key, False)
    full = for_layer_type(config, "full_attention", FULL_ROPE)
    sliding = for_layer_type(config, "sliding_attention", SLIDING_ROPE)
    if config.has("swa_rope_parameters"):  # an older place for that section
        sliding = sliding.with_values(rope_parameters=config.values["swa_rope_parameters"])
    attentions = [
        _read_attention(sliding if is_sliding else full, index, is_sliding)
        for index, is_sliding in enumerate(
            read_layer_types(config, "sliding_attention", lambda _: False)
        )
    ]
    mlp, moe = MLPConfig(config.get_int("intermediate_size")), _read_moe(config)
    dense = config.get_list("mlp_only_layers", int)
    sparse = read_sparse_layers(config, lambda i: i not in dense)
    layers = zip(attentions, (moe if is_sparse else mlp for is_sparse in sparse), strict=True)
    return read_architecture(full, layers, attentions[0].head_dim, max_model_len)


def _read_attention(config: HFConfig, index: int, is_sliding: bool) -> AttentionConfig:
    key = "num_attention_heads_per_layer"
    heads = config.for_layer(key, index).get_int(key, config.get_int("num_attention_heads"))
    attention = read_attention(config.with_values(num_attention_heads=heads))
    if (gating := config.values["gating"]) not in (True, "per-head", "per-element"):
        config.reject("gating", 'true, "per-head" or "per-element"')
    return replace(
        attention,
        window=config.get_int("sliding_window") if is_sliding else None,
        qk_norm="per_head",
        gate=OutputGate("g_proj", per_head=gating != "per-element", softplus=True),
        rope=read_rope(config, attention.head_dim, None) if is_sliding else None,
    )


def _read_moe(config: HFConfig) -> MoEConfig:
    config.require("norm_topk_prob", True)
    router = replace(
        read_sigmoid_router(config, "num_local_experts", "num_experts"),
        choice_bias=("experts.e_score_correction_bias", "gate.e_score_correction_bias"),
        scale=config.get_positive("moe_routed_scaling_factor", 1.0),
    )
    shared_width = config.get_int("shared_expert_intermediate_size", 0, minimum=0)
    return MoEConfig(
        router,
        config.get_int("moe_intermediate_size"),
        shared=MLPConfig(shared_width) if shared_width else None,
        shared_modules=("mlp.shared_expert", "mlp.shared_experts"),
    )
