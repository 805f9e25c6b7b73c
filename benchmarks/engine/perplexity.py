"""Measures what an FP8 KV cache costs in perplexity, against the model's own dtype.

    python -m benchmarks.engine.perplexity [TEXT_FILE] [--model MODEL] [--json FILE]

By default the text is the Python language reference, as `help()` has it. It is cut into windows,
each scored on its own. The standard error comes from the two runs' differences, token by token.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.lib.common import GRANITE, read_text, write_json
from nibble.engine import LLM, SamplingParams


def score(model: str, args: argparse.Namespace, **options: Any) -> np.ndarray:
    """The negative log likelihood of every token but each window's first."""
    options |= {"dtype": args.dtype, "max_model_len": args.window + 1}
    text = read_text(args.text)
    with LLM(model, **options) as llm:
        ids = llm.get_tokenizer().encode(text)[: args.tokens]
        windows = [ids[start : start + args.window] for start in range(0, len(ids), args.window)]
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        outputs = llm.generate([{"prompt_token_ids": window} for window in windows], params)
    return -np.array(
        [
            entries[token].logprob
            for window, output in zip(windows, outputs, strict=True)
            for token, entries in zip(window[1:], output.prompt_logprobs[1:], strict=True)
        ]
    )


def compare(before: np.ndarray, after: np.ndarray) -> dict[str, float]:
    """The change in perplexity between two runs' scores, with its standard error."""
    change = after - before
    return {
        "change_percent": float(100 * np.expm1(change.mean())),
        "standard_error_percent": float(100 * change.std() / len(change) ** 0.5),
    }


def parse_args(doc: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=doc.splitlines()[0])
    parser.add_argument("text", nargs="?", type=Path, metavar="TEXT_FILE")
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--tokens", type=int, default=8192, help="the most to take from the text")
    parser.add_argument("--window", type=int, default=2048)
    parser.add_argument("--json", type=Path, metavar="FILE")
    return parser.parse_args()


def main() -> None:
    args = parse_args(__doc__)
    auto, fp8 = (score(args.model, args, kv_cache_dtype=cache) for cache in ("auto", "fp8"))
    report = {
        "tokens": len(auto),
        "perplexity_auto": float(np.exp(auto.mean())),
        "perplexity_fp8": float(np.exp(fp8.mean())),
        **compare(auto, fp8),
    }
    write_json(args.json, report)
    for name, value in report.items():
        print(f"{name:24} {value:.5g}")


if __name__ == "__main__":
    main()
