"""Measures what keeping the hot experts on the GPU gains, on a real model's routing.

    python -m benchmarks.engine.expert_routing [TEXT_FILE ...] [--model MODEL] [--json FILE]

The model reads each text in turn, on any device. Its routes are then replayed a token at a time,
as in one stream, through the policy of --cpu-offload-gb. By default the texts are the Python
language reference and the source of argparse, so the subject changes halfway.
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks.lib.common import GRANITE, Row, read_text, write_json
from nibble.engine.config import EngineConfig
from nibble.engine.distributed.control import Control
from nibble.engine.distributed.group import Ranks
from nibble.engine.frontend.text.model_files import load_model_files
from nibble.engine.ipc.protocol import Request, Sampling, Submit
from nibble.engine.layers.feed_forward import MoE
from nibble.engine.worker.loop import Engine
from nibble.kernels.moe.expert_rows import DECAY, SWAP_MARGIN
from nibble.kernels.reference.fetch import update_scores

SHARES = (0.25, 0.5, 0.75)  # of the experts, on the GPU


def record_routes(model: str, texts: Sequence[str], num_tokens: int) -> np.ndarray:
    """Return whether each token used each expert: bool [layers, tokens, experts]."""
    config = EngineConfig(model, enforce_eager=True, max_model_len=num_tokens + 1, max_num_seqs=1)
    tokenizer = load_model_files(config).tokenizer
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    engine = Engine(config, Ranks(), Control(), device)
    blocks = [block for block in engine.runner.model.blocks if isinstance(block, MoE)]
    routes: list[list[Tensor]] = [[] for _ in blocks]

    def recording(stack: Callable[..., Tensor], seen: list[Tensor]) -> Callable[..., Tensor]:
        def call(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            seen.append(ids[ids[:, 0] >= 0].cpu())
            return stack(x, ids, weights)

        return call

    for block, seen in zip(blocks, routes, strict=True):
        block.stacks[0] = recording(block.stacks[0], seen)
    for text in texts:
        prompt = tokenizer.encode(text[: 20 * num_tokens])[:num_tokens]
        engine.handle(Submit([Request(0, prompt, Sampling(1))]))
        while engine.has_work:
            engine.step()
    ids = torch.stack([torch.cat(seen) for seen in routes]).numpy()
    return (ids[..., None] == np.arange(blocks[0].router.num_experts)).any(axis=2)


def replay(
    used: np.ndarray, share: float, decay: float = DECAY, margin: float = SWAP_MARGIN
) -> Row:
    """Return the share of routes that miss, and the trades for each miss."""
    count = used.shape[2]
    num_resident, misses, trades = round(share * count), 0, 0
    for layer in used:
        row_of, scores = np.arange(count), np.zeros(count, np.float32)
        for token in layer:
            misses += int((row_of[token] >= num_resident).sum())
            trades += bool(update_scores(token, row_of, scores, num_resident, decay, margin))
    return {"miss_rate": misses / int(used.sum()), "trades_per_miss": trades / max(misses, 1)}


def compare(used: np.ndarray) -> list[Row]:
    """Compare the policy with a fixed arbitrary choice, and with itself on uniform routing."""
    uniform = np.random.default_rng(0).permuted(used, axis=2)
    results = []
    for share in SHARES:
        real, flat = replay(used, share), replay(uniform, share)
        results.append(
            {
                "share_on_gpu": share,
                **real,
                "fewer_misses_by": (1 - share) / real["miss_rate"],
                "uniform_miss_rate": flat["miss_rate"],
                "uniform_trades_per_miss": flat["trades_per_miss"],
            }
        )
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("texts", nargs="*", type=Path, metavar="TEXT_FILE")
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--tokens", type=int, default=1024, help="to take from each text")
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()
    texts = [read_text(path) for path in args.texts] or [
        read_text(),
        Path(argparse.__file__).read_text().partition("class ")[2],
    ]
    results = compare(record_routes(args.model, texts, args.tokens))
    write_json(args.json, {"model": args.model, "results": results})
    for result in results:
        print(*(f"{name} {value:.3f}" for name, value in result.items()), sep=", ")


if __name__ == "__main__":
    main()
