"""Counts how often Hopper's prefill repeats a work tile, on a real model's attention scores.

    python -m benchmarks.kernels.fixed_maximum [TEXT_FILE] [--model MODEL] [--json FILE]

The kernel subtracts the first KV tile's maximum from all of a row's scores, and repeats any work
tile in which a row's sum then overflows. Random weights never cause that. transformers runs the
model here, on the CPU. By default the text is the Python language reference.
"""

import argparse
import math
import statistics
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AutoModel, AutoTokenizer

from benchmarks.lib.common import GRANITE, read_text, write_json
from nibble.kernels.attention.sm90_mainloop import MAX_ROW_SUM
from nibble.kernels.attention.tiles import SM90_PREFILL


def repeated_share(q: Tensor, k: Tensor) -> float:
    """The share of work tiles that overflow, for scaled q [heads, T, D] and k [KV heads, T, D]."""
    tiles, group = SM90_PREFILL[q.shape[2]], len(q) // len(k)
    tile_tokens, positions = tiles.block_m // group, torch.arange(q.shape[1])
    repeated = []
    for queries, keys in zip(q.split(group), k, strict=True):
        for rows in positions.split(tile_tokens):
            seen = positions[: rows[-1] + 1]
            scores = (queries[:, rows] @ keys[seen].T).masked_fill_(seen > rows[:, None], -math.inf)
            log_sums = scores.logsumexp(2) - scores[..., : tiles.block_n].amax(2)
            repeated.append(float(log_sums.max()) > math.log(MAX_ROW_SUM.value))
    return statistics.mean(repeated)


def measure(name: str, text: str, num_tokens: int) -> list[float]:
    """Each layer's share of repeated work tiles, in one prompt."""
    shares = []

    def attend(
        _: Any, q: Tensor, k: Tensor, v: Tensor, *__: Any, scaling: float, **___: Any
    ) -> Any:
        shares.append(repeated_share(q[0] * scaling, k[0]))
        out = F.scaled_dot_product_attention(
            q, k, v, is_causal=True, scale=scaling, enable_gqa=True
        )
        return out.transpose(1, 2), None

    AttentionInterface.register("counting", attend)
    model = AutoModel.from_pretrained(name, dtype=torch.float32, attn_implementation="counting")
    ids = AutoTokenizer.from_pretrained(name)(
        text[: 20 * num_tokens], return_tensors="pt"
    ).input_ids
    with torch.inference_mode():
        model(ids[:, :num_tokens], use_cache=False)
    return shares


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", nargs="?", type=Path, metavar="TEXT_FILE")
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--tokens", type=int, default=16384, help="the most to take from the text")
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()
    shares = measure(args.model, read_text(args.text), args.tokens)
    write_json(args.json, {"model": args.model, "repeated_share_by_layer": shares})
    print("Work tiles that are repeated, by layer:", *(f"{share:.1%}" for share in shares))
    print(f"Over all layers: {statistics.mean(shares):.2%}")


if __name__ == "__main__":
    main()
