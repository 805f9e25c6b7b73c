"""Checkpoints written by the real quantization tools give the logits that come with them."""

import pytest
import torch
from safetensors.torch import load_file

from tests.engine.forward import load, run, run_split
from tests.support import DEVICE, LOGIT_LIMITS, ON_GPU, distance, shared

FIXTURES = [
    "deepseek_v3-ct-w4a16_g32",
    "deepseek_v3-quark-mxfp4",
    "deepseek_v3-quark-mxfp4_w4a16",
    "gpt_oss-openai-mxfp4",
    "kimi_k25-quark-mxfp4",
    "mixtral-awq-int4",
    "mixtral-ct-nvfp4",
    "mixtral-gptq-int4",
    "mixtral-gptq-int4_asym_actorder",
    "mixtral-gptq-int8",
    "nemotron_h-modelopt-mixed_w4a16",
    "qwen3_moe-ct-mxfp4",
    "qwen3_moe-ct-nvfp4",
    "qwen3_moe-ct-nvfp4a16",
    "qwen3_moe-ct-w4a16",
    "qwen3_moe-ct-w4a16_actorder",
    "qwen3_moe-ct-w4a16_asym",
    "qwen3_moe-ct-w8a16",
    "qwen3_moe-modelopt-mixed",
    "qwen3_moe-modelopt-nvfp4",
    "qwen3_moe-modelopt-nvfp4_no_input_scale",
    "qwen3_moe-modelopt-nvfp4_w4a16",
]
SAVED_IN_FLOAT16 = [name for name in FIXTURES if "awq" in name or "gptq" in name]
IN_FLOAT16 = [
    *SAVED_IN_FLOAT16,
    "deepseek_v3-ct-w4a16_g32",
    "gpt_oss-openai-mxfp4",
    "qwen3_moe-modelopt-mixed",
]
CASES = [(name, torch.bfloat16) for name in FIXTURES]
CASES += [(name, torch.float16) for name in IN_FLOAT16]
CASES += [] if ON_GPU else [(name, torch.float32) for name in FIXTURES]
CHUNKS = [22, 1, 1]  # a prefill, then decoding


def fixture(name):
    folder = shared("checkpoints", name)
    expected = load_file(folder / "expected.safetensors")
    return folder, expected["input_ids"], expected["logits"]


@pytest.mark.parametrize(("name", "dtype"), CASES, ids=str)
def test_an_export_gives_its_expected_logits(name, dtype):
    folder, ids, expected = fixture(name)
    model = load(folder, dtype, DEVICE)
    assert model.backend.triton == ON_GPU
    assert distance(run(model, ids, CHUNKS), expected) < LOGIT_LIMITS[dtype]


@pytest.mark.parametrize(
    ("size", "by_expert"),
    [(3, False), (3, True)] + [pytest.param(n, False, marks=pytest.mark.slow) for n in (2, 4, 7)],
)
@pytest.mark.parametrize("name", FIXTURES)
def test_an_export_gives_them_on_any_number_of_ranks(name, size, by_expert):
    folder, ids, expected = fixture(name)
    logits = run_split(folder, ids, size, enable_expert_parallel=by_expert)
    assert distance(logits, expected) < LOGIT_LIMITS[torch.float32]


@pytest.mark.gpu
@pytest.mark.parametrize("size", [2, 3, 4])
def test_shards_of_mamba_run_through_triton(size):
    """Its two groups of B and C, and of the norm, are whole on two ranks and cut on more."""
    folder, ids, expected = fixture("nemotron_h-modelopt-mixed_w4a16")
    logits = run_split(folder, ids, size, CHUNKS, dtype=torch.bfloat16, device=DEVICE)
    assert distance(logits, expected) < LOGIT_LIMITS[torch.bfloat16]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "by_expert"),
    [
        ("qwen3_moe-modelopt-nvfp4", False),
        ("gpt_oss-openai-mxfp4", False),
        ("deepseek_v3-ct-w4a16_g32", True),
    ],
)
def test_uneven_shards_run_through_triton(name, by_expert):
    folder, ids, expected = fixture(name)
    options = {"dtype": torch.bfloat16, "device": DEVICE, "enable_expert_parallel": by_expert}
    logits = run_split(folder, ids, 3, CHUNKS, **options)
    assert distance(logits, expected) < LOGIT_LIMITS[torch.bfloat16]
