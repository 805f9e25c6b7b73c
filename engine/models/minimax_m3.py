"""The text model of MiniMax-M3, in which each KV head attends to blocks that an indexer picks."""

from dataclasses import replace

from nibble.engine.layers.architecture import (
    NUMBERED_PROJECTIONS,
    Architecture,
    AttentionConfig,
    IndexerConfig,
    MLPConfig,
    MoEConfig,
)
from nibble.engine.models.common import (
    layer_indices,
    read_architecture,
    read_attention,
    read_index_span,
    read_layer_types,
    read_sigmoid_router,
    read_sparse_layers,
    read_top_k,
)
from nibble.engine.models.hf_config import HFConfig
from nibble.kernels.sparse_specs import Selection
from nibble.kernels.specs import Activation

DEFAULTS = {
    "vocab_size": 200_064,
    "hidden_size": 6144,
    "intermediate_size": 3072,
    "dense_intermediate_size": 12_288,
    "shared_intermediate_size": 3072,
    "num_hidden_layers": 60,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 524_288,
    "rope_theta": 5_000_000.0,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "routed_scaling_factor": 2.0,
    "swiglu_limit": 7.0,
    "index_n_heads": 4,
    "index_head_dim": 128,
    "index_block_size": 128,
    "index_topk_blocks": 16,
    "index_local_blocks": 1,
}
# The published keys of `sparse_attention_config`, and those that transformers makes of them.
RENAMED = {
    "sparse_num_index_heads": "index_n_heads",
    "sparse_index_dim": "index_head_dim",
    "sparse_block_size": "index_block_size",
    "sparse_topk_blocks": "index_topk_blocks",
    "sparse_local_block": "index_local_blocks",
}
FIXED = {
    "use_gemma_norm": True,
    "use_qk_norm": True,
    "qk_norm_type": "per_head",
    "attention_output_gate": False,
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "swiglu_alpha": 1.702,
}


def describe(config: HFConfig, max_model_len: int | None) -> Architecture:
    for key, supported in FIXED.items():
        config.require(key, supported)
    activation = Activation("clamped_swiglu", config.get_positive("swiglu_limit"))
    router = replace(
        read_sigmoid_router(config, "num_local_experts"),
        float32=True,
        choice_bias=("e_score_correction_bias", "gate.e_score_correction_bias"),
        scale=config.get_positive("routed_scaling_factor"),
    )
    shared_width = config.get_int("shared_intermediate_size")
    moe = MoEConfig(
        router,
        config.get_int("intermediate_size"),
        ("block_sparse_moe", "mlp"),
        NUMBERED_PROJECTIONS,
        activation,
        MLPConfig(shared_width, "shared_experts", activation=activation),
    )
    width = config.get_int("dense_intermediate_size")
    # transformers 5.17 saves a dense layer's MLP under the experts' name.
    mlp = MLPConfig(width, activation=activation, aliases=("block_sparse_moe",))
    has_experts = read_sparse_layers(config, lambda i: _flag(config, "moe_layer_freq", i, 1))
    attention = _read_attention_layers(config)
    layers = zip(attention, (moe if each else mlp for each in has_experts), strict=True)
    plain = config.with_values(hidden_act="silu")  # It is published as swigluoai.
    model = read_architecture(plain, layers, attention[0].head_dim, max_model_len)
    return replace(model, norms_add_one=True)


def _read_attention_layers(config: HFConfig) -> list[AttentionConfig]:
    dense, own = (
        replace(read_attention(config), qk_norm="per_head"),
        config.section("sparse_attention_config"),
    )
    own.require("sparse_score_type", "max")
    own.require("sparse_init_block", 0)
    config = config.with_values(
        **{new: own.values[old] for old, new in RENAMED.items() if own.has(old)}
    )
    indexed = read_layer_types(
        config, "indexed_attention", lambda i: _flag(own, "sparse_attention_freq", i, 0)
    )
    if not any(indexed):
        return [dense for _ in indexed]
    if not all(
        _flag(own, "sparse_disable_index_value", i, 1) for i in layer_indices(config) if indexed[i]
    ):
        own.reject("sparse_disable_index_value", "1 for each layer with sparse attention")
    if config.get_int("index_n_heads") != dense.num_kv_heads:
        config.reject("index_n_heads", f"the number of KV heads ({dense.num_kv_heads})")
    span, local = read_index_span(config, "index_block_size"), config.get_int("index_local_blocks")
    # The local blocks, of which the last is the token's own, always use up some of the picks.
    config.get_int("index_topk_blocks", minimum=local + 1)
    top_k = read_top_k(config, "index_topk_blocks") - local
    selection = Selection(top_k, span, local=(local - 1) * span + 1, by_head=True)
    indexer = IndexerConfig(dense.num_kv_heads, config.get_int("index_head_dim"), selection)
    return [replace(dense, indexer=indexer) if each else dense for each in indexed]


def _flag(config: HFConfig, key: str, layer: int, default: int) -> bool:
    return config.for_layer(key, layer).get_int(key, default, minimum=0) > 0
