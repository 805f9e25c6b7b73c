"""Whatever slice a rank asks for, it gets exactly the exporter's values."""

import json
import logging

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nibble.engine.checkpoint import file_weights, safetensors
from nibble.kernels.gemm.quantize import GROUP_SIZES, quantize
from tests.engine.checkpoint import writers
from tests.engine.checkpoint.writers import (
    EXPERTS,
    EXPORTS,
    NAMES,
    SPELLINGS,
    expert_tensors,
    named,
    open_folder,
    save,
    values,
)
from tests.support import DEVICE

ALL = slice(None)
COUNT, HIDDEN, WIDTH = 3, 96, 160


def spans(size, unit=1):
    ends = st.integers(0, size // unit).map(lambda units: units * unit)
    return st.tuples(ends, ends).map(lambda pair: slice(*sorted(pair)))


def experts(weights, held=range(COUNT), channels=ALL):
    return weights.experts(EXPERTS, NAMES, COUNT, HIDDEN, WIDTH, held, channels)


def check_any_share(weights, exact, biases=None):
    @settings(max_examples=15)
    @given(spans(COUNT), spans(WIDTH, weights.shard_alignment(EXPERTS)))
    def check(held, channels):
        stacks = experts(weights, range(COUNT)[held], channels)
        assert sorted(e for ids, _ in stacks for e in ids) == list(range(COUNT)[held])
        for ids, spec in stacks:
            assert spec.down.codes.device.type == DEVICE.type
            assert torch.equal(values(spec.gate), exact[0][ids, channels])
            assert torch.equal(values(spec.up), exact[1][ids, channels])
            assert torch.equal(values(spec.down), exact[2][ids, :, channels])
            if biases:
                assert torch.equal(spec.gate_bias.cpu(), biases[0][ids, channels])
                assert torch.equal(spec.up_bias.cpu(), biases[1][ids, channels])
                assert torch.equal(spec.down_bias.cpu(), biases[2][ids])

    check()


@pytest.mark.parametrize("name", EXPORTS)
def test_any_slice_of_a_matrix_has_its_exact_values(tmp_path, name):
    export, (n, k) = EXPORTS[name], (136, 160)
    tensors, exact = export.write(n, k)
    weights = open_folder(save(tmp_path, named("lm_head", tensors), export.config))
    assert str(weights.linear("lm_head", n, k, ALL, ALL).scheme) == export.scheme
    assert torch.equal(weights.tensor("lm_head.weight", (n, k), slice(3, 9)).cpu(), exact[3:9])

    @settings(max_examples=40)
    @given(spans(n), spans(k, weights.shard_alignment("lm_head")))
    def check(rows, columns):
        assert torch.equal(
            values(weights.linear("lm_head", n, k, rows, columns)), exact[rows, columns]
        )

    check()


@pytest.mark.parametrize("name", EXPORTS)
def test_any_shard_of_the_experts_has_its_exact_values(tmp_path, name, caplog):
    tensors, exact = expert_tensors(EXPORTS[name].write, COUNT, HIDDEN, WIDTH)
    weights = open_folder(save(tmp_path, tensors, EXPORTS[name].config))
    assert len(experts(weights, range(2))) == 1
    weights.finish()
    assert not caplog.records  # neither another rank's experts nor input scales are unused
    check_any_share(weights, exact)


@pytest.mark.parametrize("name", SPELLINGS)
def test_another_config_for_the_same_reader_gives_the_exact_values(tmp_path, name, caplog):
    export, (n, k) = SPELLINGS[name], (136, 160)
    tensors, exact = export.write(n, k)
    weights = open_folder(save(tmp_path, named("model.a", tensors), export.config))
    weight = weights.linear("model.a", n, k, slice(3, 133), slice(32, k))
    weights.finish()
    assert str(weight.scheme) == export.scheme and not caplog.records
    assert torch.equal(values(weight), exact[3:133, 32:])


def test_reading_on_several_threads_fills_every_expert(tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors, "_CHUNK_BYTES", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    tensors, exact = expert_tensors(writers.nvfp4, COUNT, HIDDEN, WIDTH)
    check_any_share(open_folder(save(tmp_path, tensors)), exact)


def fuse(layout, exact):
    """Plain experts as 3-D tensors."""
    gate, up, down = exact
    if layout == "granitemoe":
        block = {"input_linear.weight": torch.cat([gate, up], 1), "output_linear.weight": down}
        return named("model.layers.0.mlp", block), None
    if layout == "qwen3_moe":
        return named(EXPERTS, {"gate_up_proj": torch.cat([gate, up], 1), "down_proj": down}), None
    biases = [torch.randn(matrix.shape[:2]) for matrix in exact]
    tensors = {
        "gate_up_proj": torch.stack([gate, up], 2).flatten(1, 2).mT,
        "gate_up_proj_bias": torch.stack(biases[:2], 2).flatten(1),
        "down_proj": down.mT,
        "down_proj_bias": biases[2],
    }
    return named(EXPERTS, tensors), biases


@pytest.mark.parametrize("format", [None, *GROUP_SIZES])
@pytest.mark.parametrize("layout", ["separate", "granitemoe", "qwen3_moe", "gpt_oss"])
def test_plain_experts_give_one_model_at_any_split(tmp_path, monkeypatch, layout, format):
    monkeypatch.setattr(file_weights, "_BATCH_VALUES", 2 * HIDDEN * WIDTH)
    tensors, exact = expert_tensors(writers.plain, COUNT, HIDDEN, WIDTH)
    exact, biases = [matrix.bfloat16() for matrix in exact], None
    if layout != "separate":
        tensors, biases = fuse(layout, exact)
    weights = open_folder(save(tmp_path, tensors, model_type=layout), quantization=format)
    exact = [values(quantize(m.to(DEVICE), format)) if format else m.float() for m in exact]
    assert experts(weights)[0][1].down.format == (format or "plain")
    check_any_share(weights, exact, biases)


def test_gpt_oss_blocks_alternate_gate_and_up(tmp_path):
    tensors, exact, biases = {}, [], []
    for name, n, k in [("gate_up_proj", 2 * WIDTH, HIDDEN), ("down_proj", HIDDEN, WIDTH)]:
        flat, matrix = writers.mxfp4(COUNT * n, k)
        tensors[f"{name}_blocks"] = flat["weight"].view(COUNT, n, -1, 16)
        tensors[f"{name}_scales"] = flat["weight_scale"].view(COUNT, n, -1)
        tensors[f"{name}_bias"] = bias = torch.randn(COUNT, n)
        halves = [slice(0, None, 2), slice(1, None, 2)] if name == "gate_up_proj" else [ALL]
        exact += [matrix.view(COUNT, n, k)[:, half] for half in halves]
        biases += [bias[:, half] for half in halves]
    save(tmp_path, named(EXPERTS, tensors), {"quant_method": "mxfp4"}, model_type="gpt_oss")
    check_any_share(open_folder(tmp_path), exact, biases)


def test_quarks_gpt_oss_has_a_module_for_each_expert_whose_rows_alternate(tmp_path):
    tensors, made = {}, []
    for expert in range(COUNT):
        for name, n, k in [("gate_up_proj", 2 * WIDTH, HIDDEN), ("down_proj", HIDDEN, WIDTH)]:
            (stored, matrix), bias = writers.mxfp4(n, k), torch.randn(n)
            stored |= {"bias": bias, "input_scale": torch.tensor(0.5)}
            tensors |= named(f"{EXPERTS}.{expert}.{name}", stored)
            made.append((matrix, bias))
    both, down = ([torch.stack(part) for part in zip(*made[i::2], strict=True)] for i in (0, 1))
    exact, biases = ([b[:, 0::2], b[:, 1::2], d] for b, d in zip(both, down, strict=True))
    mxfp4 = EXPORTS["quark-mxfp4"].config["global_quant_config"]["weight"]
    config = writers.quark_config(mxfp4, {"dtype": "fp8_e4m3", "is_dynamic": False})
    weights = open_folder(save(tmp_path, tensors, config, model_type="gpt_oss"))
    assert str(experts(weights)[0][1].up.scheme) == "mxfp4 w4a8"
    check_any_share(weights, exact, biases)


def test_the_tensors_decide_what_is_quantized(tmp_path):
    export = EXPORTS["modelopt-nvfp4"]
    tensors, exact = expert_tensors(export.write, COUNT, HIDDEN, WIDTH)
    for expert, write in [(1, writers.plain), (2, EXPORTS["block-fp8"].write)]:
        module = f"{EXPERTS}.{expert}.up_proj"
        tensors = {name: tensor for name, tensor in tensors.items() if module not in name}
        stored, exact[1][expert] = write(WIDTH, HIDDEN)
        tensors |= named(module, stored)
    weights = open_folder(save(tmp_path, tensors, export.config | {"ignore": ["*down_proj"]}))
    assert [spec.up.format for _, spec in experts(weights)] == ["nvfp4", "plain", "fp8"]
    check_any_share(weights, exact)


def test_modules_may_differ_in_bits_and_group_size(tmp_path):
    narrow, wide = writers.gptq(16, 128, 4, 32), writers.gptq(16, 128, 8, 64)
    config = writers.gptq_config(4, 32, dynamic={r"+:.*\.b$": {"bits": 8, "group_size": 64}})
    # The config's pattern misses model.c.
    tensors = named("model.a", narrow[0]) | named("model.b", wide[0]) | named("model.c", wide[0])
    weights = open_folder(save(tmp_path, tensors, config))
    for module, (_, exact) in [("model.a", narrow), ("model.b", wide), ("model.c", wide)]:
        assert torch.equal(values(weights.linear(module, 16, 128, ALL, ALL)), exact)
    assert (weights.group_size("model.a"), weights.group_size("model.b")) == (32, 64)


def test_auto_round_has_exceptions_by_name_and_by_pattern(tmp_path):
    made = {
        "model.a": writers.gptq(16, 128, 4, 32, symmetric=True),
        "model.attn.q": writers.gptq(16, 128, 8, 64, symmetric=True),
        "model.b": writers.gptq(16, 128, 4, 128),
        "model.c": writers.plain(16, 128),
    }
    exceptions = {
        r"attn\.[qkv]": {"bits": 8, "group_size": 64},
        "model.b": {"group_size": 128, "sym": False},
        "model.c": {"bits": 16, "data_type": "float"},
    }
    tensors = {k: t for name, (own, _) in made.items() for k, t in named(name, own).items()}
    save(
        tmp_path,
        tensors,
        writers.auto_round_config("auto_round:auto_gptq", extra_config=exceptions),
    )
    real, dummy = (
        open_folder(tmp_path, DEVICE, torch.float16, load_format=f) for f in ("auto", "dummy")
    )
    for module, (_, exact) in made.items():
        weight = real.linear(module, 16, 128, ALL, ALL)
        assert torch.equal(values(weight), exact.half().float() if module == "model.c" else exact)
        assert dummy.linear(module, 16, 128, ALL, ALL).kind == weight.kind


@pytest.mark.parametrize("v2", [False, True])
def test_symmetric_gptq_keeps_no_zero_points_or_group_index(tmp_path, v2):
    tensors, exact = writers.gptq(16, 64, 4, 32, symmetric=True, v2=v2)
    save(tmp_path, named("lm_head", tensors), EXPORTS["gptq-int4-symmetric"].config)
    weight = open_folder(tmp_path).linear("lm_head", 16, 64, ALL, ALL)
    assert weight.zeros is None and weight.group_index is None
    assert torch.equal(values(weight), exact)


def test_experts_that_calibration_missed_take_the_largest_input_scale(tmp_path):
    export = EXPORTS["ct-nvfp4"]
    tensors, _ = expert_tensors(export.write, COUNT, HIDDEN, WIDTH)
    del tensors[f"{EXPERTS}.0.up_proj.input_global_scale"]
    tensors[f"{EXPERTS}.1.up_proj.input_global_scale"] = torch.tensor([2.0])
    [(_, spec)] = experts(open_folder(save(tmp_path, tensors, export.config)))
    assert spec.up.input_scale.tolist() == [0.5, 0.5, 0.25]


@pytest.mark.parametrize(
    ("name", "file", "content"),
    [
        ("modelopt-nvfp4", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
        ("w4afp8", "hf_quant_config.json", {"quantization": {"quant_algo": "MIXED_PRECISION"}}),
        ("gptq-int4", "quantize_config.json", {"bits": 4, "group_size": 32, "sym": False}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ],
)
def test_an_exporters_own_config_file_is_enough(tmp_path, name, file, content):
    tensors, exact = EXPORTS[name].write(16, 64)
    save(tmp_path, named("lm_head", tensors), file="quantized-4bit.safetensors")
    (tmp_path / file).write_text(json.dumps(content), encoding="utf-8-sig")
    weight = open_folder(tmp_path).linear("lm_head", 16, 64, ALL, ALL)
    assert str(weight.scheme) == EXPORTS[name].scheme
    assert torch.equal(values(weight), exact)


@pytest.mark.parametrize("name", ["awq", "gptq-int4"])
def test_a_method_may_be_named_after_vllms_kernel(tmp_path, name):
    tensors, exact = EXPORTS[name].write(16, 64)
    config = dict(EXPORTS[name].config)
    config["quant_method"] += "_marlin"
    weights = open_folder(save(tmp_path, named("lm_head", tensors), config))
    assert torch.equal(values(weights.linear("lm_head", 16, 64, ALL, ALL)), exact)


@pytest.mark.parametrize(
    "prefix", ["", "language_model.model.", *("model." + "language_model." * n for n in (0, 1, 3))]
)
def test_a_wrapped_text_model_has_its_usual_names(tmp_path, prefix):
    weights = open_folder(save(tmp_path, {f"{prefix}norm.weight": torch.arange(4.0)}))
    assert weights.has("model.norm") and weights.has("model") and not weights.has("model.no")
    assert weights.tensor("model.norm.weight", (4,), slice(1, 3)).tolist() == [1, 2]


def test_only_tensors_that_should_have_been_used_are_listed(tmp_path, caplog):
    quiet = ["vision_tower.a.weight", "mtp.fc.weight", "model.k_proj.k_scale", "model.skipped.bias"]
    stray = [f"model.layers.{layer}.odd.weight" for layer in range(3)]
    weights = open_folder(save(tmp_path, dict.fromkeys(quiet + stray, torch.ones(2))))
    weights.skip("model.skipped.")
    with caplog.at_level(logging.WARNING):
        weights.finish()
    assert caplog.messages == [
        "3 unused tensor(s) in the checkpoint: "
        "'model.layers.0.odd.weight' in model.safetensors and 2 like it"
    ]
