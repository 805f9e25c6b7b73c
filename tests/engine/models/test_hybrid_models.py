"""What is particular to the families with recurrent layers: their files, configs and formats."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from benchmarks.lib.tiny import VOCAB_SIZE, oracle, oracle_logits, tiny_checkpoint
from nibble.engine.checkpoint.config_json import read_config
from nibble.engine.layers.architecture import MambaConfig
from nibble.engine.models.registry import describe
from nibble.kernels.dispatch.backend import Backend
from tests.engine.forward import load, run, run_split
from tests.support import DEVICE, LOGIT_LIMITS, distance, shared

IDS = torch.randint(VOCAB_SIZE, (2, 9), generator=torch.Generator().manual_seed(0))
EXACT = 1e-4
LIGHTNING = "nvidia--NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4"
SUPER = "nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-NVFP4"
QWEN = "nvidia--Qwen3.6-35B-A3B-NVFP4"
# Every layer, and narrow.
CUT_DOWN = {
    "hidden_size": 128,
    "vocab_size": 4096,
    "num_attention_heads": 4,
    "head_dim": 32,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 64,
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "ssm_state_size": 16,
    "linear_num_value_heads": 4,
    "linear_num_key_heads": 2,
    "linear_value_head_dim": 16,
    "linear_key_head_dim": 16,
}


def rewrite(folder, rename, extra):
    tensors = {rename(k): t for k, t in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {name: torch.ones(3) for name in extra}, folder / "model.safetensors")


@pytest.mark.parametrize("prefix", ["backbone.", "model."])
@pytest.mark.parametrize("fused", [False, True])
def test_nemotron_loads_under_either_prefix_with_its_experts_fused_or_not(
    tmp_path, caplog, prefix, fused
):
    folder = tiny_checkpoint(tmp_path / "saved", "nemotron_h")
    expected = oracle_logits(folder, IDS)
    if fused:
        oracle(folder).save_pretrained(folder := tmp_path / "fused", save_original_format=False)
    names = load_file(folder / "model.safetensors")
    assert any(name.endswith("experts.up_proj") for name in names) == fused

    def rename(name):
        return name if name.startswith("lm_head") else prefix + name.partition(".")[2]

    rewrite(folder, rename, ["mtp.layers.0.mixer.q_proj.weight"])
    assert distance(run_split(folder, IDS, 2), expected) < EXACT
    assert "unused" not in caplog.text


def test_every_spelling_of_nemotron_s_layers_is_the_same_model():
    old, new = ["mamba", "moe", "attention", "mlp"], ["linear_attention", "moe", "full_attention"]
    spellings = [
        {"hybrid_override_pattern": "ME*-M", "time_step_limit": [0, float("inf")]},
        {"layers_block_type": [*old, "mamba"], "time_step_limit": [0, {"__float__": "Infinity"}]},
        {"layers_block_type": [*new, "mlp", "linear_attention"], "time_step_limit": [0.0, None]},
    ]
    (model,) = {describe({"model_type": "nemotron_h"} | keys) for keys in spellings}
    assert [isinstance(block, MambaConfig) for (block,) in model.layers] == [1, 0, 0, 0, 1]


@pytest.mark.parametrize("key", ["hybrid_override_pattern", "layers_block_type"])
def test_overriding_the_number_of_layers_shortens_nemotron(tmp_path, key):
    layers = "ME*" if key == "hybrid_override_pattern" else ["mamba", "moe", "attention"]
    config = {"model_type": "nemotron_h", "num_hidden_layers": 1, key: layers}
    (tmp_path / "config.json").write_text(json.dumps(config))
    whole, short = (describe(read_config(tmp_path, o)) for o in ({}, {"num_hidden_layers": 2}))
    assert len(whole.layers) == 3 and short.layers == whole.layers[:2]


def test_mamba_s_dt_is_kept_within_the_config_s_limits(tmp_path):
    folder = tiny_checkpoint(tmp_path, "nemotron_h", time_step_limit=[0.3, 0.9])
    if oracle(folder).model.layers[0].mixer.time_step_limit[0] != 0.3:
        pytest.skip("this version of transformers ignores time_step_limit")
    assert distance(run(load(folder), IDS, [8, 1]), oracle_logits(folder, IDS)) < EXACT


def test_nemotron_builds_no_rotary_table(tmp_path):
    model = load(tiny_checkpoint(tmp_path, "nemotron_h", max_position_embeddings=2**40))
    assert model.max_positions == 2**40 and model.blocks[2].spec.rotary is None


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("nemotron_h", {"attention_bias": True, "tie_word_embeddings": True}),
        ("qwen3_5_moe_text", {"norm_topk_prob": False, "mlp_only_layers": [1]}),
    ],
)
def test_keys_that_transformers_ignores_for_a_family_change_nothing(tmp_path, family, keys):
    folder = tiny_checkpoint(tmp_path, family, **keys)
    assert distance(run(load(folder), IDS), oracle_logits(folder, IDS)) < EXACT


@pytest.mark.parametrize(("fused", "tied"), [(False, False), (True, False), (True, True)])
def test_qwen3_5_with_its_vision_tower_gives_the_text_logits_of_transformers(
    tmp_path, caplog, fused, tied
):
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "mrope_interleaved": True}
    text = oracle(tiny_checkpoint(tmp_path / "text", "qwen3_5_moe_text", rope_parameters=rope))
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"out_hidden_size": 64, "num_position_embeddings": 4, "patch_size": 2}
    config = transformers.Qwen3_5MoeConfig(
        text_config=text.config.to_dict(), vision_config=vision, tie_word_embeddings=tied
    )
    whole = transformers.Qwen3_5MoeForConditionalGeneration(config).eval()
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.set_experts_implementation("eager")
    whole.save_pretrained(tmp_path, save_original_format=not fused)
    rewrite(tmp_path, str, ["mtp.fc.weight"])
    with torch.no_grad():
        expected = whole(IDS, use_cache=False).logits
    assert distance(run_split(tmp_path, IDS, 2), expected) < EXACT
    assert "unused" not in caplog.text


def test_a_norm_that_adds_one_keeps_all_of_its_weight_in_bfloat16(tmp_path):
    folder = tiny_checkpoint(tmp_path, "qwen3_next", dtype=torch.bfloat16)
    saved = load_file(folder / "model.safetensors")["model.norm.weight"].float()
    assert torch.equal(load(folder, torch.bfloat16).norms[-1], saved + 1)
    assert not torch.equal((saved + 1).bfloat16().float(), saved + 1)


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "size"), [("qwen3_5_moe_text", 1), ("qwen3_next", 3)])
def test_delta_nets_run_through_triton(tmp_path, family, size):
    folder = tiny_checkpoint(tmp_path, family)
    logits = run_split(folder, IDS, size, [8, 1], dtype=torch.float16, device=DEVICE)
    assert distance(logits, oracle_logits(folder, IDS)) < 2 * LOGIT_LIMITS[torch.float16]


@pytest.mark.parametrize(
    ("name", "formats"),
    [
        (LIGHTNING, {"fp8": 4 * 23, "plain": 4 * 6, "nvfp4": 1}),
        (SUPER, {"nvfp4": 4 * 40 + 4 * 8 + 2 * 40, "plain": 1}),
        (QWEN, {"fp8": 3 * 30 + 4 * 10, "plain": 2 * 30, "nvfp4": 1}),
    ],
)
def test_dummy_weights_take_the_declared_formats_and_keep_streams_distinct(
    monkeypatch, name, formats
):
    seen, linear = [], Backend.linear

    def noting(self, weights, biases=None):
        seen.extend(weight.format for weight in weights)
        return linear(self, weights, biases)

    monkeypatch.setattr(Backend, "linear", noting)
    folder = shared("published", name)
    narrow = CUT_DOWN | ({"moe_latent_size": 64} if name == SUPER else {})
    model = load(folder, load_format="dummy", hf_overrides=narrow, max_model_len=64)
    assert {format: seen.count(format) for format in seen} == formats
    assert "Experts: nvfp4" in str(model.backend.choices())
    picks, route = [], model.backend.route
    model.backend.route = lambda *arguments: picks.append(route(*arguments)) or picks[-1]
    logits = run(model, torch.randint(4096, (64, 4), generator=torch.Generator().manual_seed(0)))
    assert len(logits[:, -1].argmax(-1).unique()) > 56
    load_of_last_layer = picks[-1][0][:, :4].flatten().bincount(minlength=32)
    assert 0 < load_of_last_layer.min() and load_of_last_layer.max() < 2 * 32


def test_qwen3_5_s_text_config_alone_is_the_same_model(tmp_path):
    folder = shared("published", QWEN)
    text = json.loads((folder / "config.json").read_text())["text_config"]
    (tmp_path / "config.json").write_text(json.dumps(text))
    assert describe(read_config(tmp_path)) == describe(read_config(folder))
