"""The parts of config.json that families read alike."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from nibble.engine.layers.architecture import (
    Architecture,
    AttentionShape,
    LayerShape,
    MLPShape,
    MoEShape,
    RouterShape,
)
from nibble.engine.models.hf_config import Keys
from nibble.engine.models.rope import read_rope

# Here and in each family, defaults are those of the config class in transformers.
DEFAULTS = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
}


def read_architecture(
    keys: Keys, layers: Iterable[LayerShape], rope_dim: int, context: int | None
) -> Architecture:
    keys.choice("hidden_act", ("silu", "swish"), "silu")
    drafts = keys.spelling("num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules")
    return Architecture(
        vocab_size=keys.count("vocab_size"),
        hidden_size=keys.count("hidden_size"),
        norm_eps=keys.positive("rms_norm_eps"),
        rope=read_rope(keys, rope_dim, context),
        layers=tuple(layers),
        tied=keys.flag("tie_word_embeddings"),
        num_draft_layers=keys.count(drafts, 0, least=0),
    )


def layer_indices(keys: Keys) -> range:
    return range(keys.count("num_hidden_layers"))


def read_layer_types(keys: Keys, kind: str, otherwise: Callable[[int], bool]) -> list[bool]:
    """Whether each layer is of `kind` rather than full attention, by `layer_types` if it is set."""
    indices, types = layer_indices(keys), keys.items("layer_types", str)
    if types and (len(types) < len(indices) or not set(types) <= {"full_attention", kind}):
        keys.refuse("layer_types", f"full_attention or {kind} for each of {len(indices)} layers")
    return [types[i] == kind if types else otherwise(i) for i in indices]


def read_grouped_heads(keys: Keys, heads_key: str, groups_key: str) -> tuple[int, int]:
    heads = keys.count(heads_key)
    groups = keys.count(groups_key, heads)
    if heads % groups:
        keys.refuse(groups_key, f"a divisor of {heads_key} ({heads})")
    return heads, groups


def read_attention(keys: Keys) -> AttentionShape:
    heads, kv_heads = read_grouped_heads(keys, "num_attention_heads", "num_key_value_heads")
    dim = keys.count("head_dim", keys.count("hidden_size") // heads)
    bias = keys.flag("attention_bias")
    return AttentionShape(heads, kv_heads, dim, dim**-0.5, qkv_bias=bias, out_bias=bias)


def with_windows(
    keys: Keys, attention: AttentionShape, slides: Callable[[int], bool]
) -> list[AttentionShape]:
    """Each layer's attention. `layer_types` says which have a window; without it, `slides` does."""
    sliding = read_layer_types(keys, "sliding_attention", slides)
    window = (keys.count("sliding_window", 0, least=0) or None) if any(sliding) else None
    return [replace(attention, window=window) if slid else attention for slid in sliding]


def read_router(keys: Keys, *spellings: str) -> RouterShape:
    """`spellings` are the keys that may hold the number of experts."""
    count, top_k = keys.count(keys.spelling(*spellings)), keys.count("num_experts_per_tok")
    if top_k > count:
        keys.refuse("num_experts_per_tok", f"at most the number of experts ({count})")
    return RouterShape(count, top_k)


def read_grouped_feed_forwards(keys: Keys) -> list[MLPShape | MoEShape]:
    """DeepSeek-V3's plan, which others share: a few dense layers, then grouped sigmoid routing."""
    width = keys.count("moe_intermediate_size")
    shared_width = width * keys.count("n_shared_experts", 0, least=0)
    shared = MLPShape(shared_width, "shared_experts") if shared_width else None
    moe = MoEShape(read_grouped_router(keys), width, shared=shared)
    mlp = MLPShape(keys.count("intermediate_size"))
    first, every = keys.count("first_k_dense_replace", 0, least=0), keys.count("moe_layer_freq", 1)
    return [moe if i >= first and i % every == 0 else mlp for i in layer_indices(keys)]


def read_grouped_router(keys: Keys) -> RouterShape:
    keys.choice("scoring_func", ["sigmoid"], "sigmoid")
    keys.choice("topk_method", ["noaux_tc"], "noaux_tc")
    router = read_router(keys, "num_local_experts", "n_routed_experts")
    groups, top_groups = keys.count("n_group", 1), keys.count("topk_group", 1)
    if router.num_experts % groups:
        keys.refuse("n_group", f"a divisor of the number of experts ({router.num_experts})")
    if top_groups > groups or top_groups * router.num_experts // groups < router.top_k:
        keys.refuse(
            "topk_group", f"at most n_group ({groups}), with {router.top_k} experts to pick"
        )
    return replace(
        router,
        scoring="sigmoid",
        renormalize=keys.flag("norm_topk_prob"),
        choice_bias="gate.e_score_correction_bias",
        num_groups=groups,
        top_groups=top_groups,
        scale=keys.positive("routed_scaling_factor"),
    )
