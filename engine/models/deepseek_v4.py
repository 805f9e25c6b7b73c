"""DeepSeek-V4: compressed attention, hyper-connections, and a few layers routed by token id."""

from dataclasses import replace

from nibble.engine.layers.architecture import (
    NUMBERED_PROJECTIONS,
    Architecture,
    CompressedAttentionConfig,
    IndexerConfig,
    MLPConfig,
    ModuleNames,
    MoEConfig,
    Rope,
)
from nibble.engine.models.common import (
    check_layer_kinds,
    layer_indices,
    read_architecture,
    read_grouped_heads,
    read_hyper_connections,
    read_index_span,
    read_router,
    read_top_k,
)
from nibble.engine.models.hf_config import HFConfig
from nibble.engine.models.rope import read_rope, with_rope
from nibble.kernels.sparse_specs import Selection
from nibble.kernels.specs import Activation

DEFAULTS = {
    "vocab_size": 129_280,
    "num_hidden_layers": 43,
    "num_attention_heads": 64,
    "head_dim": 512,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "max_position_embeddings": 1_048_576,
    "compress_rope_theta": 160_000.0,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "num_experts_per_tok": 6,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
    "num_hash_layers": 3,
    "num_nextn_predict_layers": 1,
}
NAMES = ModuleNames(("embed", "model.embed_tokens"), ("attn_norm", "ffn_norm"))
WINDOW, SPARSE, HEAVY = (
    "sliding_attention",
    "compressed_sparse_attention",
    "heavily_compressed_attention",
)
RATIOS = {WINDOW: 0, SPARSE: 4, HEAVY: 128}


def describe(config: HFConfig, max_model_len: int | None) -> Architecture:
    for key, supported in (
        ("num_key_value_heads", 1),
        ("n_shared_experts", 1),
        ("norm_topk_prob", True),
        ("mlp_bias", False),
    ):
        config.require(key, supported)
    heads, groups = read_grouped_heads(config, "num_attention_heads", "o_groups")
    dim, (plain, scaled) = config.get_int("head_dim"), _read_ropes(config, max_model_len)
    sizes = config.get_int("q_lora_rank"), groups, config.get_int("o_lora_rank")
    window = CompressedAttentionConfig(heads, dim, *sizes, config.get_int("sliding_window"), plain)
    rates = config.section("compress_rates").with_defaults(RATIOS)
    indexer = IndexerConfig(
        config.get_int("index_n_heads"),
        config.get_int("index_head_dim", minimum=2 * len(scaled.frequencies)),
        Selection(read_top_k(config, "index_topk"), read_index_span(rates, SPARSE, most=16)),
    )
    attention = {
        WINDOW: window,
        SPARSE: replace(window, rope=scaled, ratio=indexer.selection.span, indexer=indexer),
        HEAVY: replace(window, rope=scaled, ratio=read_index_span(rates, HEAVY)),
    }
    layers = zip(
        map(attention.__getitem__, _read_kinds(config)), _read_experts(config), strict=True
    )
    streams = replace(read_hyper_connections(config), head=("hc_head_", "model.hc_head.hc_"))
    model = read_architecture(with_rope(config, {}), layers, 2, None)
    return replace(
        model, rope=replace(plain, max_positions=scaled.max_positions), names=NAMES, streams=streams
    )


def _read_ropes(config: HFConfig, max_model_len: int | None) -> tuple[Rope, Rope]:
    """Read the RoPE of the layers with only a window, and the scaled one of the others."""
    rope = config.section("rope_parameters")
    plain, scaled = rope.section("main").values, rope.section("compress").values
    share = rope.get_positive("partial_rotary_factor", 1 / 8)
    dim = config.get_int("qk_rope_head_dim", int(config.get_int("head_dim") * share))
    if not (plain and scaled):
        plain = {"rope_theta": rope.get_positive("rope_theta", 10_000.0)}
        scaled = {**rope.values, "rope_theta": config.get_positive("compress_rope_theta")}

    def read(given: HFConfig, parameters: dict[str, object], length: int | None) -> Rope:
        whole = parameters | {"partial_rotary_factor": 1.0}
        return replace(read_rope(with_rope(given, whole), dim, length), interleaved=True)

    longest = read(config, {"attention_factor": 1.0, **scaled}, max_model_len)
    return read(config, {**plain}, None), longest


def _read_kinds(config: HFConfig) -> list[str]:
    """Read each layer's kind of attention. The published list also has the MTP layer's."""
    count, key = len(layer_indices(config)), config.resolve_alias("layer_types", "compress_ratios")
    if not config.has(key):
        return [SPARSE if i > 2 and i % 2 else HEAVY for i in range(count)]
    known = {name if key == "layer_types" else ratio: name for name, ratio in RATIOS.items()}
    given = config.get_list(key, str if key == "layer_types" else int)
    if len(given) < count or not set(given) <= set(known):
        config.reject(key, f"one of {', '.join(map(str, known))} for each of {count} layers")
    return [known[each] for each in given[:count]]


def _read_experts(config: HFConfig) -> list[MoEConfig]:
    config.get_choice("scoring_func", ["sqrtsoftplus"], "sqrtsoftplus")
    router = replace(
        read_router(config, "num_local_experts", "n_routed_experts"),
        scoring="sqrtsoftplus",
        scale=config.get_positive("routed_scaling_factor"),
    )
    width = config.get_int("moe_intermediate_size")
    activation = Activation("clamped_silu", config.get_positive("swiglu_limit"))
    shared = MLPConfig(width, "shared_experts", activation=activation)
    biased = replace(router, choice_bias=("gate.bias", "gate.e_score_correction_bias"))
    scored = MoEConfig(biased, width, ("ffn",), NUMBERED_PROJECTIONS, activation, shared)
    hashed = replace(scored, router=replace(router, hashed_tokens=config.get_int("vocab_size")))
    indices, first = layer_indices(config), config.get_int("num_hash_layers", 0, minimum=0)
    types = config.get_list("mlp_layer_types", str)
    check_layer_kinds(config, "mlp_layer_types", types, ("hash_moe", "moe"))
    return [hashed if (types[i] == "hash_moe" if types else i < first) else scored for i in indices]
