"""A draft that cannot serve costs a warning that names the cause, and never the launch."""

import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.lib.tiny import tiny_checkpoint
from nibble.engine.checkpoint.config_json import read_config
from nibble.engine.config import EngineConfig
from nibble.engine.distributed.control import Control
from nibble.engine.distributed.group import Ranks
from nibble.engine.models.drafts.registry import describe_draft, read_draft_config
from nibble.engine.models.registry import describe
from nibble.engine.tools.explain import explain
from nibble.engine.worker.startup.load_speculation import load_speculation
from nibble.kernels.dispatch.machine import profile
from tests.engine.drafts import random_drafts
from tests.engine.drafts.teacher import load
from tests.support import shared


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    tiny_checkpoint(root / "target")
    random_drafts.eagle3(root / "eagle3", "llama")
    random_drafts.with_mtp(root / "glm", "glm4_moe")
    return root


@pytest.fixture
def refusal(folders, caplog):
    def refusal(options, target="target"):
        assert load(folders / target, options)[1] is None
        (warning,) = (r.getMessage() for r in caplog.records if r.levelno == logging.WARNING)
        assert warning.startswith("The model is served without speculation: ")
        return warning

    return refusal


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"vocab_size": 300}, "a vocabulary of 300, not 259"),
        ({"hidden_size": 128}, "a hidden size of 128, not 64"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 2, 9]}, "1, 2, 9, but the model has 2 layers"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 2]}, "fc.weight"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000, but must be at most"),
        ({"head_dim": 10**9}, "heads 1000000000 channels"),
        ({"eagle_config": "yes"}, "eagle_config"),
        ({"use_aux_hidden_state": False}, "use_aux_hidden_state is false"),
        ({"architectures": ["MedusaModel"]}, "MedusaModel is not an EAGLE-3"),
        ({"model_type": "gemma4"}, "model_type"),
        ({"draft_vocab_size": 100}, "lm_head.weight"),
        ({"fc_norm": True}, "fc_norm.0.weight is missing"),
    ],
)
def test_a_draft_that_does_not_fit_is_left_out(folders, refusal, tmp_path, config, cause):
    random_drafts.edit_config(shutil.copytree(folders / "eagle3", tmp_path / "draft"), **config)
    assert cause in refusal({"model": str(tmp_path / "draft")})


def test_a_draft_whose_tokens_lie_outside_the_vocabulary_is_left_out(folders, refusal, tmp_path):
    draft = shutil.copytree(folders / "eagle3", tmp_path / "draft")
    random_drafts.edit_config(draft, draft_vocab_size=8)
    small = {"lm_head.weight": torch.randn(8, 64), "d2t": torch.full((8,), 255)}
    save_file(load_file(draft / "model.safetensors") | small, draft / "model.safetensors")
    assert "d2t names tokens" in refusal({"model": str(draft)})


def test_a_draft_that_is_missing_is_left_out(refusal):
    assert "'/no/such/draft' does not exist" in refusal({"model": "/no/such/draft"})


def test_mtp_is_left_out_of_a_family_without_it(refusal):
    assert "not qwen3_moe" in refusal({"method": "mtp"})


def test_mtp_is_left_out_where_the_export_dropped_it(refusal):
    assert "has no MTP layers" in refusal({"method": "mtp"}, "glm/layer")


def test_mtp_is_left_out_where_the_config_counts_no_layer(folders, caplog):
    how = {"load_format": "dummy", "hf_overrides": {"num_nextn_predict_layers": 0}}
    assert load(folders / "glm", {"method": "mtp"}, **how)[1] is None
    assert "its num_nextn_predict_layers is 0" in caplog.text


@pytest.mark.parametrize(
    ("others", "cause"),
    [
        (["None"], "the hosts differ in --speculative-config"),
        ([..., "no such folder", None], "no such folder"),
        ([..., None, "another shape"], "the hosts have different drafts"),
    ],
)
def test_a_rank_speculates_only_if_every_other_does_alike(folders, caplog, others, cause):
    """`others` has what another rank answers in turn, where an ellipsis agrees with this one."""
    answers, control = iter(others), Control()
    control.all_gather = lambda own: [own, own if (other := next(answers)) is ... else other]
    config = EngineConfig(
        str(folders / "target"), speculative_config={"model": str(folders / "eagle3")}
    )
    assert load_speculation(config, load(config.model, {})[0], Ranks(), control) is None
    assert cause in caplog.text


def test_the_log_mentions_mtp_layers_only_where_they_lie_unused(folders, caplog):
    caplog.set_level(logging.INFO, "nibble")
    load(folders / "glm/layer", {})
    load(folders / "glm", {"method": "mtp"})
    assert "--speculative-config" not in caplog.text
    load(folders / "glm", {})
    assert """--speculative-config '{"method": "mtp"}'""" in caplog.text


@pytest.mark.parametrize(
    ("keys", "windows", "causal"),
    [
        ({}, [None, None], (False, False)),
        ({"layer_types": ["sliding_attention", "full_attention"]}, [8, None], (True, False)),
        ({"layer_types": ["sliding_attention"] * 2, "is_causal": False}, [8, 8], (False, False)),
        ({"use_swa": True, "swa_window_size": 4}, [4, 4], (False, False)),
    ],
)
def test_a_block_drafters_windows_and_masks_follow_its_config(folders, keys, windows, causal):
    config = {"architectures": ["DFlashDraftModel"], "model_type": "qwen3", "num_hidden_layers": 2}
    config |= {"vocab_size": 259, "hidden_size": 64, "mask_token_id": 1, "target_layer_ids": [0]}
    target = describe(read_config(folders / "target"))
    draft = describe_draft(config | {"sliding_window": 8} | keys, target)
    assert [attention.window for attention, _ in draft.decoder.layers] == windows
    assert draft.wiring.causal == causal


def test_explain_counts_the_drafts_weights_and_its_cache(folders):
    options = {"speculative_config": {"model": str(folders / "eagle3")}}
    (plain,), (both,), (missing,) = (
        explain(
            EngineConfig(str(folders / "target"), kv_cache_memory_bytes=3 << 20, **more),
            profile("h100"),
        ).ranks
        for more in ({}, options, {"speculative_config": {"model": "/no/such/draft"}})
    )
    stored = load_file(folders / "eagle3" / "model.safetensors")
    size = 2 * sum(tensor.numel() for name, tensor in stored.items() if "embed" not in name)
    assert both.weight_bytes - plain.weight_bytes == both.draft_bytes
    assert size <= both.draft_bytes < 1.5 * size
    assert both.kv_cache_tokens == pytest.approx(plain.kv_cache_tokens * 4 / 5, abs=16)
    assert missing == plain


@pytest.mark.parametrize(
    ("draft", "target", "taps", "num_tokens"),
    [
        ("training-SpecForge--gpt-oss-20B-eagle3", "openai--gpt-oss-20b", (1, 11, 21), 3),
        ("training-SpecForge--qwen3-30B-A3B-eagle3.1", "Qwen--Qwen3-30B-A3B", (2, 24, 45), 3),
        ("training-TorchSpec--kimi_k25_eagle3_mla", "moonshotai--Kimi-K2.5", (1, 29, 57), 3),
        (
            "training-SpecForge--qwen3.5-35b-a3b-dflash",
            "nvidia--Qwen3.6-35B-A3B-NVFP4",
            (2, 11, 20),
            15,
        ),
        ("incoai--Qwen3.6-35B-A3B-DFlash2", "nvidia--Qwen3.6-35B-A3B-NVFP4", (2, 7, 12), 7),
    ],
)
def test_published_drafts_suit_their_targets(draft, target, taps, num_tokens):
    model = describe(read_config(shared("published", target)))
    found = describe_draft(read_draft_config(shared("published-new", draft)), model)
    assert (found.taps[:3], found.num_tokens) == (taps, num_tokens)
    assert found.decoder.rope.max_positions == model.rope.max_positions
