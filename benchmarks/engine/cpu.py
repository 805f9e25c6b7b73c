"""Times one stream of a real model on the CPU, beside transformers' `generate`.

python -m benchmarks.engine.cpu [MODEL] [--quantization nvfp4] [--json FILE]
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.lib.common import GRANITE, write_json
from nibble.engine import LLM, SamplingParams

QUESTION = [{"role": "user", "content": "Explain in detail how a refrigerator works."}]
NEW_TOKENS = 64


def tokens_per_second(generate: Callable[[int], int]) -> float:
    """The best of three whole requests, prompt included, after one to warm up."""
    generate(4)
    rates = []
    for _ in range(3):
        began = time.perf_counter()
        rates.append(generate(NEW_TOKENS) / (time.perf_counter() - began))
    return max(rates)


def time_nibble(model: str, quantization: str | None, prompt: list[int]) -> float:
    with LLM(model, device="cpu", quantization=quantization, enable_prefix_caching=False) as llm:

        def generate(count: int) -> int:
            params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
            (output,) = llm.generate([{"prompt_token_ids": prompt}], params, use_tqdm=False)
            return len(output.outputs[0].token_ids)

        return tokens_per_second(generate)


def time_transformers(name: str, dtype: torch.dtype, prompt: list[int]) -> float:
    model, ids = AutoModelForCausalLM.from_pretrained(name, dtype=dtype), torch.tensor([prompt])

    def generate(count: int) -> int:
        out = model.generate(ids, do_sample=False, min_new_tokens=count, max_new_tokens=count)
        return out.shape[1] - len(prompt)

    return tokens_per_second(generate)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default=GRANITE)
    parser.add_argument("--quantization", default="nvfp4")
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    rates = {f"nibble {args.quantization}": time_nibble(args.model, args.quantization, prompt)}
    for dtype in (torch.bfloat16, torch.float32):
        rates[f"transformers {dtype}"] = time_transformers(args.model, dtype, prompt)
    write_json(args.json, {"threads": torch.get_num_threads(), "tokens_per_s": rates})
    for name, rate in rates.items():
        print(f"{name:30} {rate:6.1f} tokens/s")


if __name__ == "__main__":
    main()
