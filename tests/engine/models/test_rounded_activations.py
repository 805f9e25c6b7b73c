"""With --emulate-activations, exports give the logits that their tools' own rounding gives."""

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.lib.tiny import tiny_checkpoint
from nibble.engine.config import EngineConfig
from nibble.engine.distributed.group import Ranks
from nibble.engine.worker.startup.load_model import load_model
from nibble.kernels.dispatch.machine import profile
from nibble.kernels.gemm.fp8 import layers as fp8_layers
from tests.engine.forward import CPU, load, run, run_split
from tests.support import ON_GPU, distance, shared

FIXTURES = [
    "deepseek_v3-quark-mxfp4",
    "kimi_k25-quark-mxfp4",
    "mixtral-ct-nvfp4",
    "nemotron_h-modelopt-mixed_w4a16",
    "qwen3_moe-ct-mxfp4",
    "qwen3_moe-ct-nvfp4",
    "qwen3_moe-modelopt-mixed",
    "qwen3_moe-modelopt-nvfp4",
]


def fixture(name):
    folder = shared("checkpoints", name)
    return folder, load_file(folder / "expected.safetensors")


@pytest.mark.parametrize("name", FIXTURES)
def test_emulation_gives_an_exports_rounded_logits(name):
    folder, expected = fixture(name)
    logits = run(load(folder, emulate_activations=True), expected["input_ids"])
    assert distance(logits, expected["logits_act_quant"]) < 0.001


@pytest.mark.parametrize("name", ["mixtral-ct-nvfp4", "qwen3_moe-ct-mxfp4"])
def test_shards_round_as_the_whole_does(name):
    folder, expected = fixture(name)
    logits = run_split(folder, expected["input_ids"], 3, emulate_activations=True)
    assert distance(logits, expected["logits_act_quant"]) < 0.001


def test_emulation_leaves_a_weight_only_export_alone():
    folder, expected = fixture("qwen3_moe-modelopt-nvfp4_no_input_scale")
    logits = run(load(folder, emulate_activations=True), expected["input_ids"])
    assert distance(logits, expected["logits"]) < 0.001


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="needs Triton's interpreter")
@pytest.mark.parametrize("name", ["mixtral-ct-nvfp4", "qwen3_moe-ct-mxfp4"])
def test_the_native_kernels_give_them_too(name):
    folder, expected = fixture(name)
    config = EngineConfig(str(folder), dtype="float32")
    model = load_model(config, Ranks(), CPU, machine=profile("b200"))
    logits = run(model, expected["input_ids"][:1, :3])
    assert distance(logits, expected["logits_act_quant"][:1, :3]) < 0.001


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="needs Triton's interpreter")
def test_the_fp8_kernels_give_them_too(monkeypatch):
    monkeypatch.setattr(fp8_layers, "dense_w8a16_tokens", lambda _: 0)
    folder, expected = fixture("nemotron_h-modelopt-mixed_w4a16")
    config = EngineConfig(str(folder), dtype="float32")
    model = load_model(config, Ranks(), CPU, machine=profile("l40s"))
    assert any("fp8 w8a8 runs on fp8" in line for line in model.backend.choices())
    logits = run(model, expected["input_ids"][:1, :3])
    assert distance(logits, expected["logits_act_quant"][:1, :3]) < 0.001


@pytest.mark.skipif(ON_GPU, reason="needs Triton's interpreter")
def test_native_runs_nemotrons_ungated_experts_as_the_emulation_does(tmp_path):
    layers = {"num_hidden_layers": 2, "hybrid_override_pattern": "*E"}
    folder, ids = tiny_checkpoint(tmp_path, "nemotron_h", **layers), torch.tensor([[5, 6]])
    nvfp4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "exclude_modules": ["lm_head"]}
    options = {"load_format": "dummy", "hf_overrides": {"quantization_config": nvfp4}}
    config = EngineConfig(str(folder), dtype="float32", **options)
    model = load_model(config, Ranks(), CPU, machine=profile("thor"))
    assert "Experts: nvfp4 w4a4 runs on native" in model.backend.choices()
    rounded, unrounded = (
        run(load(folder, emulate_activations=flag, **options), ids) for flag in (True, False)
    )
    assert distance(run(model, ids, [1, 1]), rounded) < 0.1 * distance(unrounded, rounded)
