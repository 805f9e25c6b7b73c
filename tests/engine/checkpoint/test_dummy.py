"""Random weights have the layout that the real files would, and behave like a model's."""

import json

import pytest
import torch

from nibble.engine.checkpoint.dummy import random_weight
from nibble.kernels.weight import Format
from tests.engine.checkpoint import writers
from tests.engine.checkpoint.writers import EXPERTS, EXPORTS, NAMES, open_folder, save
from tests.engine.forward import load, run
from tests.support import DEVICE

ALL = slice(None)
ATTENTION, SHARED = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.shared_experts.up_proj"
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
MIXED = {ATTENTION: {"quant_algo": "FP8"}, EXPERTS: {"quant_algo": "W4A16_NVFP4"}}


def experts(weights, channels=ALL):
    [(_, spec)] = weights.experts(EXPERTS, NAMES, 2, 96, 160, range(2), channels)
    return spec


@pytest.mark.parametrize("format", Format)
def test_a_random_weight_has_the_standard_deviation_asked_for(format):
    weight = random_weight(format, (2, 64, 512), DEVICE, std=0.02)
    assert (weight.format, weight.n, weight.k) == (format, 64, 512)
    assert 0.014 < weight.dequantize().std() < 0.029
    assert abs(weight.dequantize().mean()) < 0.001


@pytest.mark.parametrize("name", EXPORTS)
def test_random_experts_are_laid_out_as_the_exporters_are(tmp_path, name):
    tensors, _ = writers.expert_tensors(EXPORTS[name].write, 2, 96, 160)
    save(tmp_path, tensors, EXPORTS[name].config)
    real, dummy = (
        open_folder(tmp_path, dtype=torch.float16, load_format=f) for f in ("auto", "dummy")
    )
    channels = slice(max(real.shard_alignment(EXPERTS), 16), 160)
    for got, expected in zip(
        *((s.up, s.down) for s in (experts(w, channels) for w in (dummy, real))), strict=True
    ):
        assert (got.format, got.n, got.k) == (expected.format, expected.n, expected.k)
        assert (got.group_size, got.kind[2]) == (expected.group_size, expected.kind[2])
        assert got.nbytes == expected.nbytes
        assert got.dequantize().isfinite().all()


@pytest.mark.parametrize(
    ("config", "option", "formats"),
    [
        (None, "int4", "plain plain plain int4"),
        (MODELOPT, None, "nvfp4 nvfp4 plain nvfp4"),
        (
            MODELOPT | {"ignore": ["language_model.model.layers.0.self_attn*"]},
            None,
            "plain nvfp4 nvfp4 nvfp4",
        ),
        (
            MODELOPT | {"quant_algo": "MIXED_PRECISION", "quantized_layers": MIXED},
            None,
            "fp8 plain plain nvfp4",
        ),
        (
            EXPORTS["ct-int4"].config | {"ignore": ["lm_head", "re:.*shared_experts.*"]},
            None,
            "int4 plain plain int4",
        ),
        (
            EXPORTS["quark-mxfp4"].config | {"exclude": ["*self_attn*", "lm_head"]},
            None,
            "plain mxfp4 plain mxfp4",
        ),
        ({"quant_method": "mxfp4"}, "mxfp4", "plain plain plain mxfp4"),
        (
            writers.gptq_config(4, 32, dynamic={"-:.*shared.*": {}, ".*attn": {"bits": 8}}),
            None,
            "int8 plain plain int4",
        ),
        (
            EXPORTS["awq"].config | {"modules_to_not_convert": ["q_proj"]},
            None,
            "plain int4 plain int4",
        ),
        (
            EXPORTS["awq"].config | {"modules_to_not_convert": ["gate"]},
            None,
            "int4 int4 plain int4",
        ),
        (EXPORTS["block-fp8"].config, None, "fp8 fp8 plain fp8"),
    ],
)
def test_the_config_decides_what_is_quantized(tmp_path, config, option, formats):
    weights = open_folder(save(tmp_path, {}, config), load_format="dummy", quantization=option)
    dense = [weights.linear(module, 8, 64, ALL, ALL) for module in (ATTENTION, SHARED, "lm_head")]
    assert [weight.format for weight in [*dense, experts(weights).up]] == formats.split()


def test_ranks_get_the_same_router_whatever_they_read_before(tmp_path):
    first, second = (open_folder(save(tmp_path, {}), load_format="dummy") for _ in range(2))
    experts(second)
    routers = [w.tensor("model.layers.0.mlp.gate.weight", (8, 64)) for w in (first, second)]
    assert torch.equal(*routers)
    assert not torch.equal(routers[0], first.tensor("model.layers.1.mlp.gate.weight", (8, 64)))


@pytest.mark.parametrize("format", ["nvfp4", "int4"])
def test_a_deep_random_model_keeps_streams_distinct_and_routing_spread(tmp_path, format):
    config = {"model_type": "qwen3_moe", "vocab_size": 8192, "hidden_size": 128, "head_dim": 32}
    config |= {"num_hidden_layers": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    config |= {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = load(tmp_path, load_format="dummy", quantization=format)
    picks, route = [], model.backend.route
    model.backend.route = lambda *arguments: picks.append(route(*arguments)) or picks[-1]
    logits = run(model, torch.randint(8192, (64, 4)))
    assert len(logits[:, -1].argmax(-1).unique()) > 56
    load_of_last_layer = picks[-1][0].flatten().bincount(minlength=16)
    assert 0 < load_of_last_layer.min() and load_of_last_layer.max() < 2 * 32
