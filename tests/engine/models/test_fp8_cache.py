"""`--kv-cache-dtype fp8`, from a checkpoint's scales to the logits."""

import json
import logging
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.qwen3_moe import modeling_qwen3_moe as modeling

from benchmarks.lib.tiny import oracle_logits, tiny_checkpoint
from nibble.engine import LLM, SamplingParams
from nibble.engine.config import EngineConfig
from nibble.engine.errors import CheckpointError
from nibble.engine.tools.explain import explain
from nibble.kernels.dispatch.backend import Backend
from nibble.kernels.dispatch.machine import profile
from tests.engine.forward import CPU, load, run, run_split
from tests.support import DEVICE, ON_GPU, distance, shared

FP8 = {"kv_cache_dtype": "fp8"}
IDS = torch.randint(256, (2, 24), generator=torch.Generator().manual_seed(0))
# Rounding is a step function, so a last bit of float32 now and then moves one value by a step.
SAME = 2e-3
# For keys and values of two heads. The first saturates, so that a mistaken scale shows.
SCALES = {"k": torch.tensor([0.002, 0.03]), "v": torch.tensor([0.07, 0.001])}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("plain"), num_key_value_heads=2)


def with_scales(source, folder, scales):
    """A copy with more tensors in each attention module."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tensors = load_file(source / "model.safetensors")
    for module in [name.removesuffix("o_proj.weight") for name in tensors if "o_proj.w" in name]:
        tensors |= {module + name: scale.clone() for name, scale in scales.items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


def rounding_oracle(folder, keys, values):
    """transformers, with keys and values rounded."""

    def rounded(x, scale):
        scale = torch.as_tensor(scale).view(-1, 1, 1)
        return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale

    def attend(module, q, k, v, *rest, **options):
        return exact(module, q, rounded(k, keys), rounded(v, values), *rest, **options)

    exact = modeling.eager_attention_forward
    with mock.patch.object(modeling, "eager_attention_forward", attend):
        return oracle_logits(folder, IDS)


@pytest.mark.parametrize(
    ("name", "shape"),
    [("{0}_proj.{0}_scale", ()), ("{0}_scale", (1,)), ("{0}_proj.output_scale", ())],
    ids=["modelopt", "compressed-tensors", "quark"],
)
def test_an_exporters_scales_are_used(plain, tmp_path, name, shape):
    keys, values = SCALES["k"][0], SCALES["v"][1]
    scales = {name.format("k"): keys.view(shape), name.format("v"): values.view(shape)}
    logits = run(load(with_scales(plain, tmp_path, scales), **FP8), IDS)
    assert distance(logits, rounding_oracle(plain, keys, values)) < SAME
    assert distance(logits, rounding_oracle(plain, 1.0, 1.0)) > 20 * SAME


def test_a_single_scale_serves_keys_and_values(plain, tmp_path):
    folder = with_scales(plain, tmp_path, {"kv_scale": torch.tensor(0.002)})
    assert distance(run(load(folder, **FP8), IDS), rounding_oracle(plain, 0.002, 0.002)) < SAME


@pytest.mark.parametrize("size", [1, 3])
def test_scales_by_head_follow_their_heads_however_a_prompt_is_cut(plain, tmp_path, size):
    scales = {f"{part}_scale": scale.view(2, 1, 1) for part, scale in SCALES.items()}
    logits = run_split(with_scales(plain, tmp_path, scales), IDS, size, [1, 17, 1, 5], **FP8)
    assert distance(logits, rounding_oracle(plain, *SCALES.values())) < SAME


@pytest.mark.parametrize("scale", [None, 0.0, -1.0, torch.nan, torch.inf])
def test_a_scale_that_is_absent_or_unusable_is_one(plain, tmp_path, caplog, scale):
    scales = {} if scale is None else {"k_scale": torch.tensor(scale)}
    logits = run(load(with_scales(plain, tmp_path, scales), **FP8), IDS)
    assert distance(logits, rounding_oracle(plain, 1.0, 1.0)) < SAME
    assert caplog.text.count("self_attn.k_scale") == (scale is not None)


def test_a_wrong_number_of_scales_is_an_error_only_where_they_are_needed(plain, tmp_path):
    folder = with_scales(plain, tmp_path, {"v_scale": torch.ones(5)})
    assert distance(run(load(folder), IDS), oracle_logits(plain, IDS)) < 1e-4
    with pytest.raises(CheckpointError, match="self_attn has 5 scales"):
        load(folder, **FP8)


def test_a_latent_takes_the_largest_scale_of_the_keys(tmp_path):
    source = tiny_checkpoint(tmp_path / "source", "deepseek_v3")
    exact = oracle_logits(source, IDS)

    def error(keys):
        scales = {"k_scale": torch.tensor(keys), "v_scale": torch.tensor(1e-5)}
        folder = with_scales(source, tmp_path / "scaled", scales)
        return distance(run(load(folder, **FP8), IDS, [22, 1, 1]), exact)

    assert SAME < error([1e-5, 0.02, 1e-5, 1e-5]) < 0.15 < error([1e-5])


@pytest.mark.parametrize(
    "name",
    [
        "qwen3_moe-modelopt-nvfp4",
        "nemotron_h-modelopt-mixed_w4a16",
        "gpt_oss-openai-mxfp4",
        "deepseek_v3-ct-w4a16_g32",
    ],
)
def test_an_export_stays_near_its_expected_logits(name, caplog):
    folder = shared("checkpoints", name)
    expected = load_file(folder / "expected.safetensors")
    with caplog.at_level(logging.INFO, "nibble"):
        model = load(folder, torch.bfloat16 if ON_GPU else torch.float32, DEVICE, **FP8)
    assert ("the checkpoint's scales" in caplog.text) == ("modelopt" in name)
    assert 1e-3 < distance(run(model, expected["input_ids"], [22, 1, 1]), expected["logits"]) < 0.1


@pytest.mark.parametrize(
    ("declaration", "hints"),
    [
        ({"quantization": {"kv_cache_quant_algo": "FP8"}}, 1),
        ({"kv_cache_scheme": {"num_bits": 8, "type": "float"}}, 1),
        ({"kv_cache_quant_config": {"*k_proj": {"output_tensors": {"dtype": "fp8_e4m3"}}}}, 1),
        ({"kv_cache_scheme": {"num_bits": 8, "type": "int"}}, 0),
        ({"kv_cache_scheme": None}, 0),
    ],
)
def test_auto_keeps_the_models_type_and_mentions_a_declared_fp8(
    plain, tmp_path, caplog, declaration, hints
):
    folder = with_scales(plain, tmp_path, {})
    options = {}
    if "quantization" in declaration:
        own = {"quantization": declaration["quantization"] | {"quant_algo": None}}
        (folder / "hf_quant_config.json").write_text(json.dumps(own))
    else:
        inline = declaration | {"quant_method": "modelopt", "quant_algo": None}
        options["hf_overrides"] = {"quantization_config": inline}
    with caplog.at_level(logging.INFO, "nibble"):
        model = load(folder, torch.bfloat16, **options)
    assert {spec.dtype for spec in model.cache_specs.values()} == {None}
    assert caplog.text.count("--kv-cache-dtype fp8 would halve it") == hints


def test_another_16_bit_type_is_ignored_with_a_warning(plain, caplog):
    caplog.set_level(logging.WARNING, "nibble")
    load(plain, torch.float16, kv_cache_dtype="float16")
    assert not caplog.text
    load(plain, torch.float16, kv_cache_dtype="bfloat16")
    assert "--kv-cache-dtype bfloat16 is ignored" in caplog.text


def test_each_vendor_gets_its_own_type():
    def cache_dtype(card):
        return Backend(CPU, torch.bfloat16, fp8_cache=True, machine=profile(card)).cache_dtype

    assert cache_dtype("mi300x") == torch.float8_e4m3fnuz
    assert cache_dtype("mi350x") == cache_dtype("h100") == torch.float8_e4m3fn


def test_the_same_bytes_hold_twice_the_tokens(plain):
    def tokens(**options):
        config = EngineConfig(str(plain), dtype="bfloat16", kv_cache_memory_bytes=2**20, **options)
        return explain(config, profile("h100")).ranks[0].kv_cache_tokens

    assert tokens(**FP8) == 2 * tokens() > 0


def test_the_engine_gives_the_same_answer_from_its_prefix_cache(plain):
    prompt, params = {"prompt_token_ids": IDS[0].tolist()}, SamplingParams(max_tokens=1, logprobs=1)
    expected = rounding_oracle(plain, 1.0, 1.0)[0, -1].log_softmax(0)
    options = {"dtype": "float32", "device": "cpu", "max_num_batched_tokens": 7}
    with LLM(plain, kv_cache_dtype="fp8_e4m3", max_model_len=64, **options) as llm:
        outputs = [llm.generate(prompt, params)[0] for _ in range(2)]
    assert [output.num_cached_tokens for output in outputs] == [0, 16]
    for output in outputs:
        for token, entry in output.outputs[0].logprobs[0].items():
            assert entry.logprob == pytest.approx(float(expected[token]), abs=SAME)
