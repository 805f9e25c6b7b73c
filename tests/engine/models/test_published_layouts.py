"""Families whose published keys or names differ from those that transformers writes."""

import functools
import json
import logging
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from benchmarks.lib.models import mixed_precision
from benchmarks.lib.tiny import VOCAB_SIZE, oracle_logits, tiny_checkpoint
from nibble.engine.checkpoint.config_json import read_config
from nibble.engine.checkpoint.quant_methods import read_quant_config
from nibble.engine.config import EngineConfig
from nibble.engine.errors import CheckpointError
from nibble.engine.ipc.protocol import Request, Sampling
from nibble.engine.models.registry import describe
from nibble.engine.tools.explain import explain
from nibble.engine.tools.quantize import quantize_checkpoint
from nibble.kernels.dispatch.machine import profile
from tests.engine.drafts.test_draft_models import IDS as DRAFT_IDS
from tests.engine.drafts.test_draft_models import chain, first_drafts, rms_norm
from tests.engine.forward import load, run, run_split
from tests.engine.models.published_layouts import LAYOUTS, add_mtp_layer, edit_tensors, write
from tests.engine.worker import test_loop as loop
from tests.engine.worker.test_speculation import speculating
from tests.support import DEVICE, LOGIT_LIMITS, ON_GPU, distance, shared

IDS = torch.randint(VOCAB_SIZE, (2, 21), generator=torch.Generator().manual_seed(0))
EXACT = 1e-4
SLOW = pytest.mark.slow
# For each family, where its checkpoints keep the tensors of the MTP layer.
MTP_NAMES = {
    "glm4_moe_lite": {
        "model.layers.0": "model.layers.2",
        "model.norm": "model.layers.2.shared_head.norm",
    },
    "hy_v3": {"model.layers.0": "model.layers.2", "model.norm": "model.layers.2.final_layernorm"},
    "mimo_v2_flash": {
        "model.layers.0.post_attention": "model.mtp.layers.0.pre_mlp",
        "model.layers.0": "model.mtp.layers.0",
        "model.norm": "model.mtp.layers.0.final_layernorm",
    },
    "step3p5": {
        "model.layers.0": "model.layers.2",
        "model.norm": "model.layers.2.transformer.shared_head.norm",
        "lm_head": "model.layers.2.transformer.shared_head.output",
    },
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return functools.cache(lambda family: write(tmp_path_factory.mktemp(family), family))


@pytest.fixture(autouse=True)
def every_tensor_is_used(caplog):
    yield
    ours = (record for record in caplog.get_records("call") if record.name.startswith("nibble"))
    assert [record.getMessage() for record in ours if record.levelno > logging.INFO] == []


@torch.no_grad()
def expected(model):
    return model.oracle(IDS, use_cache=False).logits


@pytest.mark.parametrize("family", LAYOUTS)
def test_chunks_decoding_and_three_ranks_match_transformers(written, family):
    model = written(family)
    logits = expected(model)
    assert distance(run(load(model.folder), IDS, [11, 8, 1, 1]), logits) < EXACT
    assert distance(run_split(model.folder, IDS, 3, [20, 1]), logits) < EXACT
    assert distance(run(load(model.resaved), IDS), logits) < EXACT


@SLOW
@pytest.mark.parametrize("family", LAYOUTS)
def test_idle_ranks_and_expert_parallelism_match_transformers(written, family):
    model = written(family)
    for size, by_expert in [(7, False), (3, True), (7, True)]:
        logits = run_split(model.folder, IDS, size, enable_expert_parallel=by_expert)
        assert distance(logits, expected(model)) < EXACT


@SLOW
@pytest.mark.parametrize("family", LAYOUTS)
def test_experts_are_quantized_alike_on_load_and_by_the_tool(written, tmp_path, family):
    model = written(family)
    alone = run(load(model.folder, quantization="mxfp4"), IDS)
    assert EXACT < distance(alone, expected(model)) < 0.5
    assert distance(run_split(model.folder, IDS, 3, quantization="mxfp4"), alone) < EXACT
    quantize_checkpoint(str(model.folder), tmp_path / "out", "mxfp4")
    assert distance(run(load(tmp_path / "out"), IDS), alone) < EXACT


@SLOW
@pytest.mark.parametrize("family", LAYOUTS)
def test_an_fp8_cache_stays_close(written, family):
    model = written(family)
    logits = run(load(model.folder, kv_cache_dtype="fp8"), IDS, [20, 1])
    assert EXACT < distance(logits, expected(model)) < 0.25


@SLOW
@pytest.mark.parametrize("family", LAYOUTS)
def test_the_engine_reuses_a_prefix_and_decodes_as_transformers_does(written, family):
    model = written(family)
    engine = loop.start(model, block_size=16)
    for index, length in enumerate([60, 70]):
        requests = [Request(index, loop.prompt(length), Sampling(8))]
        seen = loop.run(engine, requests)
        loop.assert_greedy(model, requests, seen)
    assert seen[1].cached == 48


@SLOW
def test_a_windowed_pool_of_the_least_size_serves_long_and_concurrent_requests(written):
    model, sizes = written("gemma4_text"), {"block_size": 4, "num_gpu_blocks_override": None}
    page_bytes = 2 * 4 * 64 * (2 if ON_GPU else 4)  # the same in both groups
    engine = loop.start(model, kv_cache_memory_bytes=(64 + 14) * page_bytes, **sizes)
    assert engine.runner.limits.max_windowed_pages == 14
    requests = [Request(i, loop.prompt(n, i), Sampling(12)) for i, n in enumerate([200, 9, 60, 30])]
    loop.assert_greedy(model, requests, loop.run(engine, requests))
    loop.assert_idle(engine)


@SLOW
@pytest.mark.parametrize("family", ["gemma4_text", "kimi_linear", "mistral4"])
def test_accepted_and_rejected_drafts_decode_as_transformers_does(written, family):
    model = written(family)
    requests = [Request(i, loop.prompt(n, i), Sampling(14)) for i, n in enumerate([3, 17])]
    engine = speculating(model, requests, loop.run(loop.start(model), requests))
    loop.assert_greedy(model, requests, loop.run(engine, requests))
    stats = engine.scheduler.stats
    assert stats.num_drafts > stats.num_accepted_per_position[0] > 0


@pytest.mark.gpu
@pytest.mark.parametrize("family", LAYOUTS)
def test_the_kernels_match_transformers(written, family):
    model = written(family)
    logits = run(load(model.folder, torch.float16, DEVICE), IDS[:1], [11, 8, 1, 1])
    assert distance(logits, expected(model)[:1]) < 2 * LOGIT_LIMITS[torch.float16]


@SLOW
@pytest.mark.parametrize("family", MTP_NAMES)
def test_the_mtp_layer_is_a_layer_of_its_family_after_the_projection(tmp_path, family):
    model = write(tmp_path, family, num_nextn_predict_layers=1)
    layer, (embedding_norm, state_norm, projection) = add_mtp_layer(
        model, family, MTP_NAMES[family]
    )
    target, is_step = model.oracle, family == "step3p5"

    def states_of(whole, **inputs):
        """The states that a draft reads, and those after the final norm."""
        decoder, before = whole.get_decoder(), []
        with decoder.norm.register_forward_pre_hook(lambda _, x: before.extend(x)):
            hidden = decoder(**inputs, use_cache=False).last_hidden_state
        return before[0] if is_step else hidden, hidden

    def step(tokens, states):
        embeddings = rms_norm(target.get_input_embeddings()(tokens), embedding_norm + is_step, 1e-5)
        joined = (
            torch.cat([embeddings, rms_norm(states, state_norm + is_step, 1e-5)], 2) @ projection.T
        )
        fed_back, hidden = states_of(layer, inputs_embeds=joined)
        return (layer if is_step else target).lm_head(hidden), fed_back

    drafts = chain(step, states_of(target, input_ids=DRAFT_IDS)[0])
    assert first_drafts(model.folder, {"method": "mtp"}, size=2)[0] == drafts


@pytest.mark.parametrize("family", LAYOUTS)
def test_absent_keys_take_the_defaults_of_transformers(tmp_path, family):
    def read(config):
        (tmp_path / "config.json").write_text(json.dumps(config | unlike))
        return describe(read_config(tmp_path))

    unlike = {
        "qwen3_vl_moe_text": {"tie_word_embeddings": False},  # It is the wrapper's key.
        "gemma4_text": {"hidden_size_per_layer_input": 0},
    }.get(family, {})
    spelled_out = json.loads(transformers.AutoConfig.for_model(family).to_json_string(False))
    if family == "mimo_v2_flash" and spelled_out["sliding_window"] == 128:
        pytest.skip("this version of transformers has MiMo's window one key too short")
    assert read({"model_type": family}) == read(spelled_out)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("laguna", "moe_router_logit_softcapping", 30.0),
        ("laguna", "moe_apply_router_weight_on_input", True),
        ("laguna", "gating", False),
        ("laguna", "num_attention_heads_per_layer", [48]),
        ("gemma4", "hidden_size_per_layer_input", 256),
        ("gemma4", "use_bidirectional_attention", "all"),
        ("step3p5", "moe_layers_enum", "3-44"),
        ("step3p5", "partial_rotary_factors", [0.5]),
        ("step3p5", "use_head_wise_attn_gate", False),
        ("kimi_linear", "mla_use_nope", False),
        ("kimi_linear", "attn_res_block_size", 12),
        ("hy_v3", "mlp_layer_types", ["sparse"]),
        ("mimo_v2_flash", "v_head_dim", 256),
        ("mimo_v2_flash", "hybrid_layer_pattern", [2] * 48),
        ("mistral4", "scoring_func", "sigmoid"),
    ],
)
def test_a_variant_that_is_not_built_is_refused_by_its_key(family, key, value):
    with pytest.raises(CheckpointError, match=f"{key} is "):
        describe({"model_type": family, key: value})


@SLOW
def test_lagunas_gate_may_have_a_value_for_each_channel(tmp_path):
    model = write(tmp_path, "laguna", gating="per-element", attention_bias=True)
    assert distance(run_split(model.folder, IDS, 3), expected(model)) < EXACT


@SLOW
def test_a_dense_gemma_may_have_values_of_its_own(tmp_path):
    model = write(tmp_path, "gemma4_text", enable_moe_block=False, attention_k_eq_v=False)
    assert distance(run_split(model.folder, IDS, 3), expected(model)) < EXACT


def test_mistrals_softmax_scale_can_be_made_that_of_its_native_format(written):
    native = {"rope_parameters": {"mscale_all_dim": 0, "attention_factor": 1.0}}
    architecture = describe(read_config(written("mistral4").folder, native))
    assert (architecture.layers[0][0].scale, architecture.rope.attention_factor) == (64**-0.5, 1)


def test_mistrals_fp8_has_one_scale_for_each_matrix(written, tmp_path):
    def quantized(tensors):
        for name in [name for name in tensors if "layers." in name and "language" in name]:
            if "_proj" in name and tensors[name].ndim > 1:
                fused = tensors[name].ndim == 3
                scale = tensors[name].abs().amax((-2, -1), keepdim=fused) / 448
                tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
                stem = f"{name}_" if fused else name.removesuffix("weight")
                tensors |= {f"{name}_scale_inv": scale, f"{stem}activation_scale": scale.squeeze()}
        return tensors

    model = written("mistral4")
    shutil.copytree(model.folder, tmp_path, dirs_exist_ok=True)
    edit_tensors(tmp_path, quantized)
    scheme = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    logits = run_split(tmp_path, IDS, 2, hf_overrides={"quantization_config": scheme})
    assert EXACT < distance(logits, expected(model)) < 0.25


def block_fp8(matrix, size=32):
    """The codes, the scales and the values that they stand for. Blocks' scales differ widely."""
    n, k = matrix.shape[-2:]
    blocks = *matrix.shape[:-2], -(-n // size), k // size
    scales = matrix.abs().max() / 448 * (1 + 9 * torch.rand(blocks))
    spread = scales.repeat_interleave(size, -2).repeat_interleave(size, -1)[..., :n, :]
    codes = (matrix / spread).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread


def transposed_fp8_experts(tensors):
    for name in [name for name in tensors if ".experts." in name]:
        yield name, f"{name}_scale_inv", *block_fp8(tensors[name])


def joined_fp8_keys_and_values(tensors):
    """Layer 1 has two heads, each with a key of 48 rows and a value of 32."""
    names = [f"model.layers.1.self_attn.{part}_proj.weight" for part in "kv"]
    codes, scales, exact = block_fp8(torch.cat([tensors[n].view(2, -1, 64) for n in names], 1))
    parts = zip(codes.split(48, 1), scales.split(2, 1), exact.split(48, 1), strict=True)
    for name, part in zip(names, parts, strict=True):
        yield name, f"{name}_scale_inv", *(tensor.flatten(0, 1) for tensor in part)


@pytest.mark.parametrize(
    ("family", "quantize"),
    [("qwen3_vl_moe_text", transposed_fp8_experts), ("mimo_v2_flash", joined_fp8_keys_and_values)],
)
def test_a_makers_irregular_block_fp8_gives_its_exact_values(written, tmp_path, family, quantize):
    plain, fp8 = (shutil.copytree(written(family).folder, tmp_path / name) for name in "ab")
    stored, rounded = {}, {}
    for name, scale_name, codes, scales, exact in quantize(load_file(plain / "model.safetensors")):
        stored |= {name: codes, scale_name: scales}
        rounded[name] = exact
    edit_tensors(plain, lambda tensors: tensors | rounded)
    edit_tensors(fp8, lambda tensors: tensors | stored)
    scheme = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
    logits = run_split(fp8, IDS, 2, hf_overrides={"quantization_config": scheme})
    assert distance(logits, run(load(plain), IDS)) < EXACT


def test_nemotrons_text_model_is_read_out_of_its_wrapper(tmp_path):
    logits = oracle_logits(tiny_checkpoint(tmp_path, "nemotron_h"), IDS)
    text = json.loads((tmp_path / "config.json").read_text())
    wrapper = {"model_type": "NemotronH_Nano_Omni_Reasoning_V3", "llm_config": text}
    (tmp_path / "config.json").write_text(json.dumps(wrapper))
    towers = "mlp1.0", "vision_model.radio_model", "sound_encoder.encoder", "sound_projection.norm"
    edit_tensors(
        tmp_path,
        lambda tensors: (
            {f"language_model.{name}": t for name, t in tensors.items()}
            | {f"{tower}.weight": torch.ones(2) for tower in towers}
        ),
    )
    assert distance(run(load(tmp_path), IDS), logits) < EXACT
    by_layer = mixed_precision(["language_model.backbone.layers.0.mixer.in_proj"], [])
    scheme = read_quant_config(tmp_path, {"quantization_config": by_layer})
    assert scheme.declared("model.layers.0.mixer.in_proj").format == "fp8"


@SLOW
@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("Qwen--Qwen3-VL-30B-A3B-Instruct", 2 * 30.5),
        ("XiaomiMiMo--MiMo-V2-Flash", 309),
        ("nvidia--Gemma-4-26B-A4B-NVFP4", 18.2),
        ("stepfun-ai--Step-3.7-Flash-FP8", 198),
        ("poolside--Laguna-S-2.1-FP8", 121),
    ],
)
def test_explain_plans_a_published_config(name, billions):
    config = EngineConfig(str(shared("published-new", name)), max_model_len=4096)
    plan = explain(config, profile("h100"))
    assert plan.ranks[0].weight_bytes == pytest.approx(billions * 1e9, rel=0.06)
