"""config.json is read as transformers reads it, and a bad one is refused before any download."""

import json
import logging

import pytest
import torch
import transformers

from benchmarks.lib.tiny import FAMILIES, tiny_checkpoint
from nibble.engine.checkpoint import hub
from nibble.engine.checkpoint.config_json import read_config
from nibble.engine.errors import CheckpointError, ConfigError
from nibble.engine.layers.builder import build_rotary
from nibble.engine.models.registry import describe
from nibble.engine.worker.startup.load_model import choose_dtype
from tests.engine.forward import CPU, load

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}


def read(folder, config, context=None):
    (folder / "config.json").write_text(json.dumps(config))
    return describe(read_config(folder, {}), context)


@pytest.mark.parametrize("family", FAMILIES)
def test_absent_keys_take_the_defaults_of_transformers(tmp_path, family):
    spelled_out = json.loads(transformers.AutoConfig.for_model(family).to_json_string(False))
    given = (
        {"head_dim": 128} if family == "glm4_moe" else {}
    )  # by default it would turn 21 channels
    assert read(tmp_path, {"model_type": family} | given) == read(tmp_path, spelled_out | given)


@pytest.mark.parametrize(
    ("config", "context", "positions"),
    [
        ({}, None, 512),
        ({"rope_theta": 5e5}, 100, 100),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, None, 1024),
        ({"rope_scaling": {"type": "dynamic", "factor": 4.0}}, None, 512),
        ({"rope_scaling": {"type": "dynamic", "factor": 4.0}}, 1500, 1500),
        ({"rope_scaling": LLAMA3, "rope_theta": 5e5}, None, 512),
        ({"rope_scaling": YARN}, None, 1024),
        ({"rope_scaling": {"type": "yarn", "factor": 2.0}}, None, 1024),
        ({"rope_scaling": YARN | {"truncate": False, "beta_fast": 16, "beta_slow": 2}}, 700, 700),
        ({"rope_scaling": YARN | {"attention_factor": 1.5}}, None, 1024),
        ({"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}}, None, 1024),
        ({"rope_parameters": YARN | {"rope_theta": 1e6, "partial_rotary_factor": 0.5}}, None, 1024),
        ({"rope_scaling": YARN, "partial_rotary_factor": 0.25}, None, 1024),
    ],
    ids=str,
)
def test_rotary_tables_match_transformers(tmp_path, config, context, positions):
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    config = {"model_type": "llama", "max_position_embeddings": 512} | config
    table = build_rotary(read(tmp_path, config, context).rope, CPU).table
    theirs = LlamaRotaryEmbedding(transformers.AutoConfig.from_pretrained(tmp_path))
    cos, sin = theirs(table, torch.arange(positions)[None])
    expected = torch.stack([cos[0], sin[0]], dim=1).chunk(2, dim=2)[0]
    torch.testing.assert_close(table, expected, atol=1e-3, rtol=0)


def test_rotary_dim_is_another_spelling_of_a_partial_rotation(tmp_path):
    family = {"model_type": "minimax_m2"}
    partial = read(tmp_path, family | {"partial_rotary_factor": 0.5})
    assert read(tmp_path, family | {"rotary_dim": 64}) == partial != read(tmp_path, family)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "mamba"}, r'model_type is "mamba".*qwen3_moe'),
        ({"model_type": None}, "model_type"),
        ({"hidden_act": "gelu"}, r'hidden_act is "gelu".*silu'),
        ({"rope_scaling": {"type": "longrope"}}, r'rope_type is "longrope".*yarn'),
        ({"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ({"rope_theta": "big"}, 'rope_theta is "big"'),
        ({"hidden_size": None}, "hidden_size is null"),
        ({"hidden_size": "2048"}, 'hidden_size is "2048", but must be a whole number'),
        ({"num_hidden_layers": 0}, "num_hidden_layers is 0"),
        ({"num_key_value_heads": 5}, "divisor of num_attention_heads"),
        ({"num_experts": 4}, r"num_experts_per_tok is 8.*\(4\)"),
        ({"head_dim": 33}, "head_dim is 33"),
        ({"norm_topk_prob": "yes"}, "true or false"),
        ({"mlp_only_layers": 3}, "mlp_only_layers is 3, but must be a list"),
        ({"layer_types": ["linear_attention"] * 24}, "layer_types"),
        ({"dtype": "int8"}, 'dtype is "int8"'),
        ({"model_type": "deepseek_v3", "n_group": 7}, "n_group is 7"),
        ({"model_type": "deepseek_v3", "topk_group": 9}, "topk_group is 9"),
        ({"model_type": "deepseek_v3", "scoring_func": "softmax"}, "scoring_func"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "MX"}, 'pattern is "MX"'),
        ({"model_type": "nemotron_h", "layers_block_type": ["conv"]}, "layers_block_type"),
        ({"model_type": "nemotron_h", "layers_block_type": []}, "layers_block_type"),
        ({"model_type": "nemotron_h", "n_groups": 3}, "n_groups is 3"),
        ({"model_type": "nemotron_h", "mlp_hidden_act": "silu"}, "mlp_hidden_act"),
        ({"model_type": "nemotron_h", "time_step_limit": [1, 0]}, "time_step_limit"),
        ({"model_type": "qwen3_next", "linear_num_key_heads": 5}, "linear_num_key_heads is 5"),
        ({"model_type": "qwen3_next", "layer_types": ["sliding_attention"] * 48}, "layer_types"),
    ],
    ids=str,
)
def test_a_bad_config_is_named_before_weights_are_fetched(tmp_path, monkeypatch, config, message):
    def locate(name, *, weights, **_):
        assert not weights
        return tmp_path

    monkeypatch.setattr(hub, "locate", locate)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_moe"} | config))
    with pytest.raises(CheckpointError, match=message):
        load("some/model", "auto")


@pytest.mark.parametrize("family", ["llama", "nemotron_h"])
def test_a_context_beyond_the_model_s_is_refused(family):
    with pytest.raises(ConfigError, match=r"--max-model-len 2049 .* 2048"):
        describe({"model_type": family, "max_position_embeddings": 2048}, 2049)


@pytest.mark.parametrize(
    ("family", "variable", "length"),
    [
        ("llama", "VLLM_ALLOW_LONG_MAX_MODEL_LEN", 3000),
        ("nemotron_h", "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN", 4000),
    ],
)
def test_a_variable_allows_a_longer_context(monkeypatch, caplog, family, variable, length):
    monkeypatch.setenv(variable, "1")
    for _ in range(2):
        model = describe({"model_type": family, "max_position_embeddings": 2048}, length)
        assert model.rope.max_positions == length
    assert caplog.text.count(f"{length} is more than the 2048 positions") == 1


@pytest.mark.parametrize(
    ("asked", "saved", "device", "dtype"),
    [
        ("auto", "float32", "cpu", torch.float32),
        ("auto", "float32", "cuda", torch.bfloat16),
        ("auto", "float16", "cuda", torch.float16),
        ("auto", None, "cpu", torch.bfloat16),
        ("float16", "bfloat16", "cuda", torch.float16),
    ],
)
def test_the_dtype_follows_the_checkpoint_unless_asked(monkeypatch, asked, saved, device, dtype):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    assert choose_dtype(asked, {"dtype": saved}, torch.device(device)) == dtype


def test_a_kernel_that_cannot_run_is_refused_before_loading(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qwen3_moe"}')
    with pytest.raises(ConfigError, match="--moe-backend dequant cannot run"):
        load(tmp_path, moe_backend="dequant")


def test_loading_is_timed_and_layers_share_one_rotary_table(tmp_path, caplog):
    with caplog.at_level(logging.INFO, logger="nibble"):
        model = load(tiny_checkpoint(tmp_path), max_model_len=100)
    assert caplog.text.count("Loaded qwen3_moe in") == caplog.text.count("Experts: plain") == 1
    first, second = (block.spec.rotary.table for block in model.blocks[::2])
    assert first is second and len(first) == model.max_positions == 100
