"""A real MoE, served as `make serve` serves it."""

import math
import sys
from pydoc_data.topics import topics

import pytest
import torch

from benchmarks.lib.live_server import MODEL, real_server
from nibble.engine.config import EngineConfig
from nibble.engine.distributed.group import Ranks
from nibble.engine.worker.startup.load_model import load_model

pytestmark = pytest.mark.slow

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


class TestServed:
    @pytest.fixture(scope="class")
    @classmethod
    def log(cls, tmp_path_factory):
        return tmp_path_factory.mktemp("granite") / "server.log"

    @pytest.fixture(scope="class")
    @classmethod
    def granite(cls, log):
        with real_server(
            log, GRANITE, "--quantization", "nvfp4", "--max-model-len", 2048
        ) as served:
            yield served

    def test_the_log_says_that_the_experts_are_nvfp4(self, granite, log):
        assert "Experts: nvfp4" in log.read_text()

    @pytest.mark.parametrize(
        ("question", "answer"),
        [("What is the capital of France?", "Paris"), ("Which planet is the largest?", "Jupiter")],
    )
    def test_the_openai_sdk_gets_sensible_answers(self, granite, question, answer):
        messages = [{"role": "user", "content": question}]
        chunks = granite.openai().chat.completions.create(
            model=MODEL, messages=messages, temperature=0, max_tokens=24, stream=True
        )
        assert answer in "".join(chunk.choices[0].delta.content for chunk in chunks)

    @pytest.mark.skipif(
        sys.version_info[:2] != (3, 11), reason="the limit is for Python 3.11's text"
    )
    def test_perplexity_on_pythons_manual_is_at_most_11_5(self, granite):
        names = ["objects", "exceptions", "execmodel", "debugger"]
        texts = [" ".join(topics[name].split()) for name in names]
        prompts = [granite.post("/tokenize", prompt=text).json()["tokens"][:256] for text in texts]
        answer = granite.openai().completions.create(
            model=MODEL, prompt=prompts, echo=True, logprobs=0, max_tokens=0
        )
        scores = [score for c in answer.choices for score in c.logprobs.token_logprobs[1:]]
        perplexity = math.exp(-sum(scores) / len(scores))
        print(f"perplexity {perplexity:.3f}")
        assert len(scores) == 4 * 255 and perplexity <= 11.5


def is_nvfp4(matrix):
    """Whether each 16 values of a row are E2M1 numbers times one E4M3 scale."""
    blocks = matrix.float().abs().view(-1, 16)
    fits = torch.zeros(len(blocks), dtype=torch.bool)
    for largest in E2M1[1:]:
        scales = (blocks.amax(1, keepdim=True) / largest).to(torch.float8_e4m3fn).float()
        fits |= (blocks[..., None] == scales[..., None] * E2M1).any(2).all(1)
    return bool(fits.all())


def test_the_experts_that_the_engine_computes_with_hold_nvfp4_values():
    config = EngineConfig(GRANITE, quantization="nvfp4", max_model_len=2048)
    model = load_model(config, Ranks(), torch.device("cpu"))
    for block in model.blocks[1::2]:
        (stack,) = block.stacks
        for matrices in (stack.mlp.gate, stack.mlp.up, stack.mlp.down):
            # The CPU expands the blocks on load, and applies each expert's global scale last.
            rows = torch.cat([expert.dequantize()[::128] for expert in matrices.weights])
            assert rows.any() and is_nvfp4(rows)
    unquantized = model.blocks[0].out.parts[0].weights[0].dequantize()
    assert not is_nvfp4(unquantized[:8])
