"""Readers for the parts of config.json that several families share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from nibble.engine.checkpoint.files import MTP_LAYER_KEYS
from nibble.engine.layers.architecture import (
    Architecture,
    AttentionConfig,
    HyperConnectionsConfig,
    LayerConfig,
    MLPConfig,
    MoEConfig,
    RouterConfig,
)
from nibble.engine.models.hf_config import HFConfig
from nibble.engine.models.rope import read_rope

# Here and in each family, defaults are those of the config class in transformers.
DEFAULTS = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
}
# Names in `layer_types` for attention with an indexer, which each family describes by other keys.
SPARSE_TYPES = ("indexed_attention", "deepseek_sparse_attention", "qwen_sparse_attention")
MAX_LAYERS = 4096  # More can only be a mistake, and describing them would take all the memory.
MAX_PICKS = 4096  # The top-k kernel holds four times as many scores in registers.


def read_architecture(
    config: HFConfig, layers: Iterable[LayerConfig], rope_dim: int, max_model_len: int | None
) -> Architecture:
    """Complete an `Architecture` from its layers and the keys that most families have."""
    config.get_choice("hidden_act", ("silu", "swish"), "silu")
    return Architecture(
        vocab_size=config.get_int("vocab_size"),
        hidden_size=config.get_int("hidden_size"),
        norm_eps=config.get_positive("rms_norm_eps"),
        rope=read_rope(config, rope_dim, max_model_len),
        layers=tuple(layers),
        tied=config.get_bool("tie_word_embeddings"),
        num_draft_layers=config.get_int(config.resolve_alias(*MTP_LAYER_KEYS), 0, minimum=0),
    )


def layer_indices(config: HFConfig) -> range:
    if (depth := config.get_int("num_hidden_layers")) > MAX_LAYERS:
        config.reject("num_hidden_layers", f"at most {MAX_LAYERS}")
    return range(depth)


def check_layer_kinds(
    config: HFConfig, key: str, kinds: Sequence[str], allowed: Sequence[str]
) -> None:
    """Refuse the list of `kinds` under `key`, unless it is empty or names one for each layer."""
    count = len(layer_indices(config))
    if kinds and (len(kinds) < count or not set(kinds) <= set(allowed)):
        config.reject(key, f"{' or '.join(allowed)} for each of {count} layers")


def read_layer_types(config: HFConfig, kind: str, otherwise: Callable[[int], bool]) -> list[bool]:
    """Whether each layer is of type `kind` rather than full attention.

    `layer_types` decides if the config has it, and `otherwise(index)` if not.
    """
    indices, types = layer_indices(config), config.get_list("layer_types", str)
    types = ["full_attention" if name in SPARSE_TYPES and name != kind else name for name in types]
    check_layer_kinds(config, "layer_types", types, ("full_attention", kind))
    return [types[i] == kind if types else otherwise(i) for i in indices]


def read_grouped_heads(config: HFConfig, heads_key: str, groups_key: str) -> tuple[int, int]:
    """Read a number of heads and the number of groups, or KV heads, that must divide it."""
    heads = config.get_int(heads_key)
    groups = config.get_int(groups_key, heads)
    if heads % groups:
        config.reject(groups_key, f"a divisor of {heads_key} ({heads})")
    return heads, groups


def read_attention(config: HFConfig) -> AttentionConfig:
    heads, kv_heads = read_grouped_heads(config, "num_attention_heads", "num_key_value_heads")
    dim = config.get_int("head_dim", config.get_int("hidden_size") // heads)
    bias = config.get_bool("attention_bias")
    return AttentionConfig(heads, kv_heads, dim, dim**-0.5, qkv_bias=bias, out_bias=bias)


def with_sliding_windows(
    config: HFConfig, attention: AttentionConfig, is_sliding: Callable[[int], bool]
) -> list[AttentionConfig]:
    """Each layer's attention, with a window where `layer_types` or else `is_sliding` gives one."""
    sliding = read_layer_types(config, "sliding_attention", is_sliding)
    window = (config.get_int("sliding_window", 0, minimum=0) or None) if any(sliding) else None
    return [
        replace(attention, window=window) if has_window else attention for has_window in sliding
    ]


def read_index_span(config: HFConfig, key: str, most: int = 256) -> int:
    """Read the number of tokens that are pooled, compressed or picked together."""
    return _read_power_of_two(config, key, most)


def read_top_k(config: HFConfig, key: str, span: int = 1) -> int:
    """Read the number of an indexer's picks, from a budget that counts `span` for each."""
    budget = config.get_int(key)
    if budget % span or budget > MAX_PICKS * span:
        config.reject(key, f"a multiple of {span} up to {MAX_PICKS * span}")
    return budget // span


def read_num_streams(config: HFConfig, key: str) -> int:
    return _read_power_of_two(config, key, 8)


def read_hyper_connections(config: HFConfig) -> HyperConnectionsConfig:
    return HyperConnectionsConfig(
        read_num_streams(config.with_defaults({"hc_mult": 4}), "hc_mult"),
        config.get_int("hc_sinkhorn_iters", 20),
        config.get_float("hc_eps", 1e-6),
    )


def _read_power_of_two(config: HFConfig, key: str, most: int) -> int:
    value = config.get_int(key)
    if not 2 <= value <= most or value.bit_count() > 1:
        config.reject(key, f"a power of two from 2 to {most}")
    return value


def read_router(config: HFConfig, *aliases: str) -> RouterConfig:
    """Read a softmax top-k router. `aliases` are the keys that may hold the number of experts."""
    count = config.get_int(config.resolve_alias(*aliases))
    top_k = config.get_int("num_experts_per_tok")
    if top_k > count:
        config.reject("num_experts_per_tok", f"at most the number of experts ({count})")
    return RouterConfig(count, top_k)


def read_sigmoid_router(config: HFConfig, *aliases: str) -> RouterConfig:
    """Read a top-k router with sigmoid scores, no groups, and weights that sum to 1."""
    return replace(read_router(config, *aliases), scoring="sigmoid")


def read_sparse_layers(config: HFConfig, otherwise: Callable[[int], bool]) -> list[bool]:
    """Whether each layer has experts, by `mlp_layer_types` or else by `otherwise(index)`."""
    indices, types = layer_indices(config), config.get_list("mlp_layer_types", str)
    check_layer_kinds(config, "mlp_layer_types", types, ("dense", "sparse"))
    return [types[i] == "sparse" if types else otherwise(i) for i in indices]


def read_grouped_feed_forwards(
    config: HFConfig, router: RouterConfig | None = None
) -> list[MLPConfig | MoEConfig]:
    """Each layer's MLP or MoE as in DeepSeek-V3: a few dense layers first, then MoE layers."""
    width = config.get_int("moe_intermediate_size")
    shared_width = width * config.get_int("n_shared_experts", 0, minimum=0)
    shared = MLPConfig(shared_width, "shared_experts") if shared_width else None
    moe = MoEConfig(router or read_grouped_router(config), width, shared=shared)
    mlp = MLPConfig(config.get_int("intermediate_size"))
    first = config.get_int("first_k_dense_replace", 0, minimum=0)
    every = config.get_int("moe_layer_freq", 1)
    sparse = read_sparse_layers(config, lambda i: i >= first and i % every == 0)
    return [moe if is_sparse else mlp for is_sparse in sparse]


def read_grouped_router(config: HFConfig) -> RouterConfig:
    """Read DeepSeek-V3's router: sigmoid scores, a correction bias and grouped top-k."""
    config.get_choice("scoring_func", ["sigmoid"], "sigmoid")
    config.get_choice("topk_method", ["noaux_tc"], "noaux_tc")
    router = read_router(config, "num_local_experts", "n_routed_experts")
    groups, top_groups = config.get_int("n_group", 1), config.get_int("topk_group", 1)
    if router.num_experts % groups:
        config.reject("n_group", f"a divisor of the number of experts ({router.num_experts})")
    if top_groups > groups or top_groups * router.num_experts // groups < router.top_k:
        config.reject(
            "topk_group", f"at most n_group ({groups}), with {router.top_k} experts to pick"
        )
    return replace(
        router,
        scoring="sigmoid",
        renormalize=config.get_bool("norm_topk_prob"),
        choice_bias=("gate.e_score_correction_bias",),
        num_groups=groups,
        top_groups=top_groups,
        scale=config.get_positive("routed_scaling_factor"),
    )
