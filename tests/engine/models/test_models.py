"""Every family computes what transformers computes, on any number of ranks."""

import functools
import json
import logging

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.lib.tiny import FAMILIES, VOCAB_SIZE, oracle, oracle_logits, tiny_checkpoint
from tests.engine.forward import load, on_ranks, run, run_split
from tests.support import DEVICE, LOGIT_LIMITS, distance

IDS = torch.randint(VOCAB_SIZE, (2, 21), generator=torch.Generator().manual_seed(0))
EXACT = 1e-4
DEEPSEEK_YARN = {
    "rope_type": "yarn",
    "factor": 8.0,
    "original_max_position_embeddings": 128,
    "mscale": 1.0,
    "mscale_all_dim": 0.7,
}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
VARIANTS = {
    **{family: (family, {}) for family in FAMILIES},
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "many heads": (
        "llama",
        {"hidden_size": 96, "num_attention_heads": 12, "num_key_value_heads": 4},
    ),
    "qwen3 window": ("qwen3", WINDOW | {"max_window_layers": 1}),
    "qwen2_moe window": ("qwen2_moe", WINDOW | {"decoder_sparse_step": 2}),
    "qwen3_moe window": ("qwen3_moe", WINDOW | {"mlp_only_layers": [1], "norm_topk_prob": False}),
    "mixtral window": ("mixtral", {"sliding_window": 5}),
    "one-step queries": ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False}),
    "latent yarn": (
        "deepseek_v3",
        {"rope_parameters": DEEPSEEK_YARN, "attention_bias": True, "n_shared_experts": 2},
    ),
    "glm without norms": ("glm4_moe", {"use_qk_norm": False, "n_group": 1, "topk_group": 1}),
    "wide norm over split groups": (
        "minimax_m2",
        {"num_attention_heads": 12, "num_key_value_heads": 3},
    ),
    "latent experts": (
        "nemotron_h",
        {"moe_latent_size": 32, "mlp_bias": True, "use_bias": True, "use_conv_bias": False}
        | {"n_groups": 1, "conv_kernel": 2},
    ),
    "odd delta net": (
        "qwen3_next",
        {"linear_num_key_heads": 3, "linear_conv_kernel_dim": 3, "attention_bias": True}
        | {"shared_expert_intermediate_size": 80, "mlp_only_layers": [1]},
    ),
}


@pytest.fixture(scope="module")
def variant(tmp_path_factory):
    @functools.cache
    def make(name):
        family, config = VARIANTS[name]
        folder = tiny_checkpoint(tmp_path_factory.mktemp(family), family, **config)
        return folder, oracle_logits(folder, IDS)

    return make


@pytest.mark.parametrize("name", VARIANTS)
def test_prefill_chunks_and_decoding_match_transformers(variant, name):
    folder, expected = variant(name)
    assert distance(run(load(folder), IDS, [11, 8, 1, 1]), expected) < EXACT


@pytest.mark.parametrize(
    ("size", "by_expert"), [(2, False), (3, False), (4, False), (7, False), (3, True), (7, True)]
)
@pytest.mark.parametrize("name", VARIANTS)
def test_any_number_of_ranks_matches_transformers(variant, name, size, by_expert):
    folder, expected = variant(name)
    logits = run_split(folder, IDS, size, [20, 1], enable_expert_parallel=by_expert)
    assert distance(logits, expected) < EXACT


@pytest.mark.parametrize(
    "format",
    ["nvfp4"] + [pytest.param(name, marks=pytest.mark.slow) for name in ("mxfp4", "int4", "int8")],
)
@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in ("llama", "qwen3")])
def test_experts_quantized_on_load_are_the_same_on_any_number_of_ranks(variant, family, format):
    folder, plain = variant(family)
    alone = run(load(folder, quantization=format), IDS)
    assert EXACT < distance(alone, plain) < (0.1 if format == "int8" else 0.4)
    assert distance(run_split(folder, IDS, 3, quantization=format), alone) < EXACT


def test_ranks_may_outnumber_the_blocks_of_the_vocabulary(tmp_path):
    special = dict.fromkeys(["bos_token_id", "pad_token_id", "eos_token_id"], 0)
    folder, ids = tiny_checkpoint(tmp_path, "llama", vocab_size=40, **special), IDS % 40
    assert distance(run_split(folder, ids, 3), oracle_logits(folder, ids)) < EXACT


@pytest.mark.parametrize(
    "name",
    ["deepseek_v3"]
    + [
        pytest.param(name, marks=pytest.mark.slow)
        for name in ("qwen2_moe", "gpt_oss", "minimax_m2", "nemotron_h", "qwen3_next")
    ],
)
def test_the_triton_kernels_run_a_whole_model(variant, name):
    folder, expected = variant(name)
    model = load(folder, torch.float16, DEVICE, triton=True)
    assert distance(run(model, IDS[:1, :6], [5, 1]), expected[:1, :6]) < LOGIT_LIMITS[torch.float16]


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "granitemoe", "minimax_m2"])
def test_the_names_that_transformers_uses_in_memory_load_too(variant, tmp_path, family):
    folder, expected = variant(family)
    oracle(folder).save_pretrained(tmp_path, save_original_format=False)
    assert any("gate_up_proj" in name for name in load_file(tmp_path / "model.safetensors"))
    assert distance(run(load(tmp_path), IDS), expected) < EXACT


def test_a_tied_matrix_is_held_once_and_may_be_saved_as_the_head(variant, tmp_path):
    folder, expected = variant("tied")
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    model = load(tmp_path)
    assert distance(run(model, IDS), expected) < EXACT
    assert model.weight_bytes == sum(tensor.nbytes for tensor in tensors.values())
    model.embedding.table.zero_()
    assert not model.logits(torch.ones(1, model.hidden_size)).any()


@pytest.mark.parametrize("copy", [False, True])
def test_a_saved_head_overrules_the_tie_unless_it_is_a_copy(variant, tmp_path, copy):
    folder, _ = variant("tied")
    tensors = load_file(folder / "model.safetensors")
    table = tensors["model.embed_tokens.weight"]
    tensors["lm_head.weight"] = table.clone() if copy else table.flip(0)
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    assert distance(run_split(tmp_path, IDS, 2), oracle_logits(tmp_path, IDS)) < EXACT
    assert (load(tmp_path).weight_bytes == load(folder).weight_bytes) == copy


def test_ranks_hold_the_experts_once_between_them(tmp_path):
    folder = tiny_checkpoint(tmp_path, "qwen3_moe", num_hidden_layers=4, num_key_value_heads=4)
    sizes = on_ranks(4, lambda ranks: load(folder, ranks=ranks).weight_bytes)
    assert sum(sizes) < 1.02 * load(folder).weight_bytes
    # Three blocks of channels cannot be shared by four ranks, but over four layers they can.
    assert max(sizes) < 1.1 * min(sizes)


@pytest.mark.parametrize(("size", "by_expert"), [(1, False), (7, False), (3, True)])
def test_only_tensors_that_nothing_accounts_for_are_reported(tmp_path, caplog, size, by_expert):
    folder = tiny_checkpoint(tmp_path, "deepseek_v3", num_hidden_layers=3)
    config = json.loads((folder / "config.json").read_text())
    config |= {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {"model.stray.weight": torch.ones(3)}, folder / "model.safetensors")
    with caplog.at_level(logging.INFO, logger="nibble"):
        on_ranks(size, lambda ranks: load(folder, ranks=ranks, enable_expert_parallel=by_expert))
    assert caplog.text.count("model.stray.weight") == 1
    assert "model.layers" not in caplog.text
