"""Drafts are wired as they were trained. A mistake would only show as a low acceptance."""

import json
import logging

import pytest
import torch
import torch.nn.functional as F

from benchmarks.lib.tiny import oracle, tiny_checkpoint
from nibble.engine.layers.drafts.dflash2 import _convolve
from tests.engine import forward
from tests.engine.drafts import random_drafts
from tests.engine.drafts.random_drafts import HIDDEN, OUTPUT, PROMPT, TAPS
from tests.engine.drafts.teacher import drafts_along, load
from tests.support import shared

TRAINED = [f"qwen3_moe-{kind}" for kind in ("eagle3", "eagle3_plain", "dflash", "dspark")]
TRAINED += ["deepseek_v3-mtp", "qwen3_5_moe-mtp"]
IDS = torch.tensor([PROMPT + OUTPUT])


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("target"))


@pytest.fixture(autouse=True)
def every_tensor_is_used_and_nothing_is_refused(caplog):
    yield
    ours = (record for record in caplog.get_records("call") if record.name.startswith("nibble"))
    assert [record.getMessage() for record in ours if record.levelno > logging.INFO] == []


def trained(name):
    """A trained draft's target, its `speculative_config` and its expected results."""
    expected = json.loads(shared("drafts", name, "expected.json").read_text())
    options = {"method": "mtp"} if "mtp" in name else {"model": str(shared("drafts", name))}
    return shared("drafts", expected["target"]), options, expected


def first_drafts(folder, options, size=1, **more):
    """The drafts after the prompt and a few more tokens, on which all ranks must agree."""
    by_rank = forward.on_ranks(
        size,
        lambda ranks: drafts_along(*load(folder, options, ranks, **more), PROMPT, OUTPUT, 3)[0],
    )
    assert all(drafts == by_rank[0] for drafts in by_rank)
    return by_rank[0]


def rms_norm(x, weight, eps=1e-6):
    return F.rms_norm(x, weight.shape, weight, eps)


@torch.no_grad()
def chain(step, states, count=3):
    """Draft after the prompt's first output, where `step(tokens, states)` runs a whole sequence."""
    tokens, states = IDS[:, 1 : len(PROMPT) + 1], states[:, : len(PROMPT)]
    for _ in range(count):
        logits, fed_back = step(tokens, states)
        tokens = torch.cat([tokens, logits[:, -1:].argmax(2)], 1)
        states = torch.cat([states, fed_back[:, -1:]], 1)
    return tokens[0, -count:].tolist()


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("name", TRAINED)
def test_a_trained_draft_drafts_what_its_training_library_does(name, size):
    folder, options, expected = trained(name)

    def run(ranks):
        model, speculation = load(folder, options, ranks)
        prompt, output = expected["prompts"][0], expected["greedy_tokens"][0]
        return speculation.max_drafts, drafts_along(model, speculation, prompt, output, 4)[0]

    for count, drafts in forward.on_ranks(size, run):
        assert drafts == expected["by_draft_tokens"][str(count)]["drafts"][0][:4]


@pytest.mark.parametrize("name", ["qwen3_moe-eagle3_plain", "qwen3_moe-dflash", "deepseek_v3-mtp"])
def test_a_draft_that_is_quantized_on_load_keeps_most_of_its_acceptance(name, caplog):
    caplog.set_level(logging.INFO, "nibble")
    folder, options, expected = trained(name)
    model, speculation = load(folder, options | {"quantization": "int8"})
    assert "int8" in caplog.text
    _, accepted = drafts_along(
        model, speculation, expected["prompts"][0], expected["greedy_tokens"][0], 6
    )
    exact = expected["by_draft_tokens"][str(speculation.max_drafts)]["accepted_by_step"][0]
    assert sum(accepted) >= 0.8 * sum(exact[:6])


@pytest.mark.parametrize("family", random_drafts.MTP_LAYOUTS)
def test_each_familys_mtp_layer_is_its_own_layer_after_the_projection(tmp_path, family):
    layer, (embedding_norm, state_norm, projection) = random_drafts.with_mtp(tmp_path, family)
    model, add = oracle(tmp_path), family == "qwen3_next"
    eps = getattr(model.config, "layer_norm_epsilon", None) or model.config.rms_norm_eps

    def step(tokens, states):
        embeddings = rms_norm(model.get_input_embeddings()(tokens), embedding_norm + add, eps)
        joined = torch.cat([embeddings, rms_norm(states, state_norm + add, eps)], 2) @ projection.T
        hidden = layer.base_model(inputs_embeds=joined, use_cache=False).last_hidden_state
        return model.lm_head(hidden), hidden

    expected = chain(step, model.base_model(IDS, use_cache=False).last_hidden_state)
    assert first_drafts(tmp_path, {"method": "mtp"}, size=2)[0] == expected


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("deepseek_v3", {"model_type": "kimi_k2", "fc_norm": True, "norm_output": True}),
        ("qwen3", {"norm_before_fc": True, "norm_before_residual": True}),
    ],
)
def test_eagle3s_variants_match_the_modules_of_transformers(tmp_path, target, family, config):
    model, tensors = random_drafts.eagle3(tmp_path, family, **config)
    layer, inner = model.model.layers[0], model.model

    def step(tokens, states):
        normed = rms_norm(states, tensors["layers.0.hidden_norm.weight"])
        x = torch.cat([layer.input_layernorm(inner.embed_tokens(tokens)), normed], 2)
        rope = inner.rotary_emb(x, torch.arange(x.shape[1])[None])
        mask = torch.full((1, 1, x.shape[1], x.shape[1]), -torch.inf).triu(1)
        stream = normed if config.get("norm_before_residual") else states
        stream = stream + layer.self_attn(x, position_embeddings=rope, attention_mask=mask)[0]
        stream = stream + layer.mlp(layer.post_attention_layernorm(stream))
        hidden = inner.norm(stream)
        return model.lm_head(hidden), hidden if config.get("norm_output") else stream

    entering = oracle(target)(IDS, output_hidden_states=True).hidden_states
    taps = [entering[tap] for tap in TAPS]
    if config.get("fc_norm"):
        taps = [rms_norm(tap, tensors[f"fc_norm.{i}.weight"]) for i, tap in enumerate(taps)]
    taps = torch.cat(taps, 2)
    if config.get("norm_before_fc"):
        taps = rms_norm(taps, tensors["input_norm.weight"])
    expected = chain(step, taps @ tensors["fc.weight"].T)
    assert first_drafts(target, {"model": str(tmp_path)}, size=5)[0] == expected


def test_dflash2_drafts_alike_however_it_is_sharded(tmp_path, target):
    windows = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
    random_drafts.dflash2(tmp_path, use_sliding_window=True, **windows)
    options = {"method": "dflash", "model": str(tmp_path)}
    assert first_drafts(target, options, size=5) == first_drafts(target, options)


def test_dflash2s_selector_follows_the_best_edge_among_the_candidates(tmp_path, target):
    tensors = random_drafts.dflash2(tmp_path)
    draft = load(target, {"model": str(tmp_path)})[1].proposer.draft
    before, after, projection = (
        tensors[f"candidate_selector.{name}"]
        for name in ("predecessor_codebook", "successor_codebook", "hidden_projection.weight")
    )
    logits, hidden, tokens = torch.randn(3, len(before)), torch.randn(3, HIDDEN), [7]
    for scores, state in zip(logits, hidden, strict=True):
        total = scores + after @ (before[tokens[-1]] * (projection @ state))
        tokens.append(max(scores.topk(4).indices.tolist(), key=total.__getitem__))
    chosen = draft.selector.choose(torch.tensor([7]).int(), logits[None], hidden, draft.vocabulary)
    assert chosen.tolist() == [tokens[1:]] != [logits.argmax(1).tolist()]


def test_dflash2s_convolution_looks_back_within_one_sequences_pass():
    x, weights = torch.arange(1.0, 5)[:, None], torch.tensor([1.0, 10, 100]).expand(2, 2, 3)
    assert _convolve(x, weights[..., None]).flatten().tolist() == [1, 12, 3, 34]
