"""Tiny trained models keep their greedy tokens when their experts are quantized on load."""

import json

import pytest

from nibble.engine import LLM, SamplingParams
from tests.support import shared


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["qwen3_moe-eagle3", "deepseek_v3-mtp", "qwen3_5_moe-mtp"])
def test_a_trained_model_gives_its_greedy_tokens_under_nvfp4(folder):
    expected = json.loads(shared("drafts", folder, "expected.json").read_text())
    prompts, tokens = expected["prompts"], expected["greedy_tokens"]
    params = SamplingParams(temperature=0, max_tokens=len(tokens[0]), ignore_eos=True)
    small = {"max_model_len": 128, "max_num_seqs": 8, "max_num_batched_tokens": 128}
    model = str(shared("drafts", expected["target"]))
    with LLM(model, quantization="nvfp4", kv_cache_memory_bytes=1 << 26, **small) as llm:
        together = llm.generate(prompts, params, use_tqdm=False)
        (alone,) = llm.generate(prompts[:1], params, use_tqdm=False)
    assert [list(output.outputs[0].token_ids) for output in together] == tokens
    assert list(alone.outputs[0].token_ids) == tokens[0]
