"""Times the families with sparse attention at 8k and 128k tokens, with random weights.

    python -m benchmarks.engine.sparse [--models NAME ...] [--tp N] [--json FILE]

Each model has its full width, but only the four layers that repeat in it, and no LM head. With
--tp, one rank's share runs without collectives. Steps are CUDA graphs, and the caches are random,
so picks are scattered over the whole context.

The share of the bandwidth limit counts only the weights that one token reads, and not its caches.
A long prompt's rate comes from four chunks that are spread evenly over it.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.engine.rank_share import gpu_milliseconds
from benchmarks.lib.common import Row, ceilings, describe_device, write_json
from benchmarks.lib.models import quantization_config
from nibble.engine.config import EngineConfig
from nibble.engine.distributed.group import Ranks
from nibble.engine.distributed.mesh import Mesh
from nibble.engine.layers.batch import Batch
from nibble.engine.layers.builder import build_rotary
from nibble.engine.layers.decoder import Model
from nibble.engine.layers.feed_forward import MoE
from nibble.engine.worker.startup.load_model import load_model
from nibble.kernels.dispatch.probes.attention import step_metadata
from nibble.kernels.dispatch.probes.operation import Random, Step
from nibble.kernels.specs import CacheSpec, RecurrentMetadata

PAGE_SIZE, SHORT, LONG = 16, 8192, 131_072


def _nvfp4_experts(*others: str) -> dict[str, Any]:
    """As in NVIDIA's exports, where only the routed experts are quantized."""
    kept = "re:.*attn.*", "re:.*shared_expert.*", "re:.*hyper_connection.*", *others
    return {"quantization_config": quantization_config("nvfp4", 16, *kept)}


# What is not given here is the family's default, which is the published size.
MODELS: dict[str, dict[str, Any]] = {
    "deepseek-v3.2": {"model_type": "deepseek_v32", "first_k_dense_replace": 0} | _nvfp4_experts(),
    "glm-5.2": {"model_type": "glm_moe_dsa", "first_k_dense_replace": 0}
    | {"index_topk_pattern": "FSSS"}
    | _nvfp4_experts(),
    "qwen3.8-flash-next": {
        "model_type": "qwen4_exp",
        "hidden_size": 2560,
        "num_attention_heads": 24,
        "partial_rotary_factor": 0.25,
        "linear_num_value_heads": 48,
        "output_gate_type": "sigmoid",
        "moe_intermediate_size": 640,
        "shared_expert_intermediate_size": 640,
        "indexer_n_heads": 4,
        "indexer_head_dim": 128,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
        "num_hidden_layers": 16,  # Its one n-gram embedding would weigh too much in four.
        "ple_layer_ids": [2],
        "ngram_vocab_size_base": 200_000,  # a hundredth of the table
        "eos_token_id": 0,
    }
    | _nvfp4_experts("re:.*ple.*"),
    "minimax-m3": {"model_type": "minimax_m3_vl", "rotary_dim": 64}
    | {"sparse_attention_config": {"sparse_attention_freq": 1}}
    | _nvfp4_experts(),
    "glm-5.3-flash": {"model_type": "glm5_next", "first_k_dense_replace": 0, "index_kpool": 4}
    | _nvfp4_experts(),
    "deepseek-v4-flash": {
        "model_type": "deepseek_v4",
        "compress_ratios": [4, 128, 4, 128],
        "num_hash_layers": 0,
        "expert_dtype": "fp4",
        "quantization_config": {
            "quant_method": "fp8",
            "scale_fmt": "ue8m0",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": ["*.compressor.*", "*.weights_proj", "lm_head"],
        },
    },
}


def load(hf_config: dict[str, Any], ranks: Ranks, context: int, device: torch.device) -> Model:
    common = {"num_hidden_layers": 4, "vocab_size": 4096, "max_position_embeddings": context}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(common | hf_config))
        return load_model(EngineConfig(folder, load_format="dummy"), ranks, device)


def bytes_for_one_token(model: Model) -> float:
    """The weights that one token's pass through the layers reads."""
    head = model.embedding.lm_head
    assert head
    total: float = model.weight_bytes - model.embedding.table.nbytes - head.linear.nbytes
    ropes = {getattr(block, "rope", None) for layer in model.architecture.layers for block in layer}
    total -= sum(build_rotary(rope, torch.device("meta")).table.nbytes for rope in ropes if rope)
    for block in model.blocks:
        if isinstance(block, MoE):
            router = block.router
            unread = (router.num_experts - router.top_k) / (router.num_experts + router.num_shared)
            total -= unread * sum(stack.nbytes for stack in block.stacks)
    return total


def step(model: Model, num_tokens: int, length: int) -> Callable[[], object]:
    """Return a pass over the last `num_tokens` of one sequence."""
    random, specs = Random(model.backend), model.cache_specs
    metadata, num_pages = step_metadata(random, Step((num_tokens,), (length,)), PAGE_SIZE)
    caches = {
        name: random.normal(*spec.shape(num_pages, PAGE_SIZE), dtype=spec.dtype)
        if isinstance(spec, CacheSpec)
        else torch.zeros(spec.shape(2), device=random.device)
        for name, spec in specs.items()
    }
    groups = {spec.group: metadata for spec in specs.values() if isinstance(spec, CacheSpec)}
    states = RecurrentMetadata(metadata.query_start_loc, *[metadata.rows] * 2, num_tokens == 1)
    # Without the all-reduce, only the tokens in this rank's shard have an embedding.
    tokens = random.ints(torch.randint(len(model.embedding.ids), (num_tokens,)).tolist())
    return lambda: model.forward(tokens, Batch(caches, groups, states))


def measure(
    model: Model,
    short: int,
    long: int,
    bandwidth: float,
    timer: Callable[[Callable[[], object]], float] = gpu_milliseconds,
) -> Row:
    def decode(length: int) -> float:
        """One step in 128 ends an entry of 128 tokens. All are timed as ending an entry of four."""
        return (127 * timer(step(model, 1, length - 4)) + timer(step(model, 1, length))) / 128

    decode_ms = [decode(short), decode(long)]
    ends = [long * eighths // 8 + short // 2 for eighths in (1, 3, 5, 7)]
    first, *chunks = (timer(step(model, short, end)) for end in (short, *ends))
    return {
        "decode_ms": decode_ms,
        "share_of_bandwidth": bytes_for_one_token(model) / bandwidth / decode_ms[0] * 1e3,
        "decode_slowdown": decode_ms[1] / decode_ms[0],
        "prefill_ms": [first, *chunks],
        "prefill_rate_kept": first * len(chunks) / sum(chunks),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()
    peak, rows = ceilings(), []
    print(describe_device(*peak))
    print("| Model | Bandwidth used | Decode step, 128k / 8k | Prefill rate, 128k / 8k |")
    print("|---|--:|--:|--:|")
    for name in args.models:
        ranks = Ranks.unconnected(Mesh(tensor=args.tp), 0)
        model = load(MODELS[name], ranks, LONG, torch.device("cuda", 0))
        with ranks.without_collectives():
            row = measure(model, SHORT, LONG, peak[0])
        rows.append({"model": name, "tp": args.tp} | row)
        cells = f"{row['share_of_bandwidth']:.0%} | {row['decode_slowdown']:.2f}"
        print(f"| {name} | {cells} | {row['prefill_rate_kept']:.2f} |", flush=True)
        write_json(args.json, {"device": describe_device(*peak), "rows": rows})
        del model
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
