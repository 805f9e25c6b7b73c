"""DeepSeek-V3.2: DeepSeek-V3, with an indexer that picks the tokens that attention reads."""

from dataclasses import replace

from nibble.engine.layers.architecture import Architecture, IndexerConfig, LatentAttentionConfig
from nibble.engine.models import deepseek_v3
from nibble.engine.models.common import layer_indices, read_index_span, read_top_k
from nibble.engine.models.hf_config import HFConfig
from nibble.kernels.sparse_specs import Selection

DEFAULTS = deepseek_v3.DEFAULTS | {
    "max_position_embeddings": 163_840,
    "index_topk": 2048,
    "index_n_heads": 64,
    "index_head_dim": 128,
}


def describe(config: HFConfig, max_model_len: int | None) -> Architecture:
    model = deepseek_v3.describe(config, max_model_len)
    attention = with_indexers(config, deepseek_v3.read_latent_attention(config))
    layers = tuple((each, layer[1]) for each, layer in zip(attention, model.layers, strict=True))
    return replace(model, layers=layers)


def with_indexers(
    config: HFConfig, attention: LatentAttentionConfig, span_key: str | None = None
) -> list[LatentAttentionConfig]:
    """Each layer's attention. `span_key` gives the tokens that are pooled, if any are."""
    config.get_int("q_lora_rank")  # The indexer's queries come from it.
    span = read_index_span(config, span_key) if span_key else 1
    indexer = IndexerConfig(
        config.get_int("index_n_heads"),
        config.get_int("index_head_dim", minimum=max(attention.rope_dim, 1)),
        Selection(read_top_k(config, "index_topk", span), span),
        interleaved=config.get_bool("indexer_rope_interleave"),
    )
    return [replace(attention, indexer=replace(indexer, shared=s)) for s in _read_sharing(config)]


def _read_sharing(config: HFConfig) -> list[bool]:
    """Whether each layer takes the picks of the latest indexer before it."""
    indices, key = (
        layer_indices(config),
        config.resolve_alias("indexer_types", "index_topk_pattern"),
    )
    if not config.has(key):
        every = max(config.get_int("index_topk_freq", 1, minimum=0), 1)
        offset = config.get_int("index_skip_topk_offset", 2, minimum=0)
        return [i > 0 and max(i - offset + 1, 0) % every > 0 for i in indices]
    given = config.values[key]
    kinds = list(given) if isinstance(given, str) else config.get_list(key, str)
    shared = [kind in ("shared", "S") for kind in kinds]
    if len(kinds) < len(indices) or shared[0] or not set(kinds) <= {"full", "shared", "F", "S"}:
        config.reject(key, f"full or shared for each of {len(indices)} layers, and full at first")
    return shared[: len(indices)]
