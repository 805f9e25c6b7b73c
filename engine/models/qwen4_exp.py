"""The text model of Qwen3.8-Flash-Next.

It is Qwen3.5 with sparse attention, several residual streams, and an n-gram embedding.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from nibble.engine.layers.architecture import (
    Architecture,
    AttentionConfig,
    BlockConfig,
    DeltaNetConfig,
    GatedResidualConfig,
    IndexerConfig,
    NgramEmbeddingConfig,
)
from nibble.engine.models import qwen3_5_moe, qwen3_next
from nibble.engine.models.common import read_index_span, read_num_streams, read_top_k
from nibble.engine.models.hf_config import HFConfig
from nibble.kernels.sparse_specs import Selection

DEFAULTS = qwen3_5_moe.DEFAULTS | {
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "partial_rotary_factor": 1.0,
    "hc_count": 4,
    "hc_lowrank": 320,
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 8,
    "ngram_vocab_size_base": 20_000_000,
    "make_ngram_vocab_size_divisible_by": 128,
    "seed": 1234,
}
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15  # SplitMix64's increment


def describe(config: HFConfig, max_model_len: int | None) -> Architecture:
    sigmoid = (
        config.get_choice("output_gate_type", ("silu", "swish", "sigmoid"), "silu") == "sigmoid"
    )
    plain = config.with_values(output_gate_type=None, mlp_only_layers=[], decoder_sparse_step=1)
    model = qwen3_next.describe(plain, max_model_len, interleaved_qkvz=False)

    def changed(block: BlockConfig) -> BlockConfig:
        if isinstance(block, AttentionConfig):
            return replace(block, indexer=_read_indexer(config, 2 * len(model.rope.frequencies)))
        return replace(block, sigmoid_gate=sigmoid) if isinstance(block, DeltaNetConfig) else block

    sizes = read_num_streams(config, "hc_count"), config.get_int("hc_lowrank")
    return replace(
        model,
        layers=tuple(tuple(map(changed, layer)) for layer in model.layers),
        names=replace(model.names, norms=("attn_hyper_connection", "mlp_hyper_connection")),
        streams=GatedResidualConfig(
            *sizes, "model.hyper_connection_mixer", (*_read_ngrams(config),)
        ),
    )


def _read_indexer(config: HFConfig, rope_dim: int) -> IndexerConfig:
    config.require("indexer_kv_heads", 1)
    span = read_index_span(config, "indexer_compress_ratio")
    return IndexerConfig(
        config.get_int("indexer_n_heads"),
        config.get_int("indexer_head_dim", minimum=rope_dim),
        Selection(read_top_k(config, "indexer_budget", span), span),
    )


def _read_ngrams(config: HFConfig) -> Iterator[NgramEmbeddingConfig]:
    numbers = sorted(set(config.get_list("ple_layer_ids", int)))
    if not numbers:
        return
    if numbers[0] < 1 or numbers[-1] > config.get_int("num_hidden_layers"):
        config.reject("ple_layer_ids", "a list of layers, counted from 1")
    longest = config.get_int("ngram_size", minimum=2)
    heads = (longest - 1) * config.get_int("heads_per_ngram")
    if (width := config.get_int("ple_embed_dim", config.get_int("hidden_size"))) % heads:
        config.reject("ple_embed_dim", f"a multiple of the number of n-gram heads ({heads})")
    candidates = itertools.count(config.get_int("ngram_vocab_size_base", minimum=2))
    primes = (n for n in candidates if all(n % d for d in range(2, math.isqrt(n) + 1)))
    unit = config.get_int("make_ngram_vocab_size_divisible_by")
    bound = max((2**63 - 1) // config.get_int("vocab_size") // 2, 1)  # so that no product overflows
    for index, number in enumerate(numbers):
        seed = config.get_int("seed", minimum=0) + 10_007 * index
        draws = (_splitmix64(seed + _GOLDEN_GAMMA * (i + 2)) for i in range(longest))
        sizes = tuple(itertools.islice(primes, heads))
        yield NgramEmbeddingConfig(
            layer=number - 1,
            multipliers=tuple(2 * (draw % bound) + 1 for draw in draws),
            head_sizes=sizes,
            num_rows=-(-sum(sizes) // unit) * unit,
            head_dim=width // heads,
            conv_kernel_size=config.get_int("ple_conv_kernel_size"),
            eos_token=config.for_layer("eos_token_id", 0).get_int("eos_token_id", minimum=0),
        )


def _splitmix64(state: int) -> int:
    """The output of the SplitMix64 generator in a state."""
    value = state % 2**64
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        value = (value ^ value >> shift) * factor % 2**64
    return value ^ value >> 31
