"""The sparse families' MTP layers, n-gram tables, published configs and refusals."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.engine.sparse import MODELS as BENCHMARKED
from nibble.engine.checkpoint import host_table
from nibble.engine.config import EngineConfig
from nibble.engine.distributed.host_memory import GIB, HostMemory
from nibble.engine.errors import CheckpointError, ConfigError
from nibble.engine.models.registry import describe
from nibble.engine.tools.explain import explain
from nibble.kernels.dispatch.machine import profile
from nibble.kernels.gemm.quantize import quantize
from nibble.kernels.weight import Format
from tests.engine.checkpoint.writers import EXPORTS, SPELLINGS, named
from tests.engine.drafts.test_draft_models import IDS, chain, first_drafts, rms_norm
from tests.engine.forward import load, run, run_split
from tests.engine.models.published_layouts import add_mtp_layer, edit_tensors, write
from tests.engine.models.sparse_layouts import LAYOUTS
from tests.engine.models.test_published_layouts import every_tensor_is_used  # noqa: F401
from tests.support import distance, shared

SLOW = pytest.mark.slow
_M3, _M3_MTP = r"language_model\.model\.", "language_model.model.mtp.layers.0"
MTP_NAMES = {
    "glm_moe_dsa": {
        "model.layers.0": "model.layers.4",
        "model.norm": "model.layers.4.shared_head.norm",
    },
    "minimax_m3_vl_text": {
        f"{_M3}layers.0": f"{_M3_MTP}.transformer_layer",
        f"{_M3}norm": f"{_M3_MTP}.final_layernorm",
        "model.layers.0": _M3_MTP,
    },
}
# The tensors of a model of one layer that become the MTP layer's, and the joining modules' names.
STREAM_MTP = {
    "deepseek_v4": (
        {r"layers\.0": "mtp.0", "norm": "mtp.0.norm", "hc_head": "mtp.0.hc_head"},
        [f"mtp.0.{name}" for name in ("enorm", "hnorm", "e_proj", "h_proj")],
    ),
    "qwen4_exp_text": (
        {r"model\.language_model\.(?=layers|hyper)": "mtp."},
        [
            f"mtp.{kind}fc_{part}"
            for kind, part in [
                ("pre_", "norm_embedding"),
                ("pre_", "norm_hidden"),
                ("", "embedding"),
                ("", "hidden"),
            ]
        ],
    ),
}


@SLOW
@pytest.mark.parametrize("family", MTP_NAMES)
def test_the_mtp_layer_is_a_sparse_layer_after_the_projection(tmp_path, family):
    model = write(tmp_path, family, 0, LAYOUTS, num_nextn_predict_layers=1)
    is_minimax = "minimax" in family
    layer, (*norms, projection) = add_mtp_layer(model, family, MTP_NAMES[family], LAYOUTS)
    target, decoder = model.oracle, layer.get_decoder()
    eps = decoder.config.rms_norm_eps

    def step(tokens, states):
        parts = zip((target.get_input_embeddings()(tokens), states), norms, strict=True)
        joined = torch.cat([rms_norm(x, weight + is_minimax, eps) for x, weight in parts], 2)
        before = []
        with decoder.norm.register_forward_pre_hook(lambda _, x: before.extend(x)):
            hidden = decoder(inputs_embeds=joined @ projection.T, use_cache=False).last_hidden_state
        return target.lm_head(hidden), before[0] if is_minimax else hidden

    drafts = chain(step, target.get_decoder()(IDS, use_cache=False).last_hidden_state)
    assert first_drafts(model.folder, {"method": "mtp"}, size=2)[0] == drafts


@SLOW
@pytest.mark.parametrize("family", STREAM_MTP)
def test_the_mtp_layer_takes_and_feeds_back_all_streams(tmp_path, family):
    (renames, modules), is_qwen = STREAM_MTP[family], "qwen" in family
    model = write(tmp_path, family, 0, LAYOUTS)
    layer = write(
        tmp_path / "layer", family, 1, LAYOUTS, num_hidden_layers=1, **LAYOUTS[family].mtp_layer
    )
    joining = (
        1 + torch.randn(64) / 2,
        1 + torch.randn(256 if is_qwen else 64) / 2,
        *torch.randn(2, 64, 64) / 8,
    )
    added = {f"{name}.weight": weight for name, weight in zip(modules, joining, strict=True)}
    for name, tensor in load_file(layer.folder / "model.safetensors").items():
        added |= {
            re.sub(old, new, name, count=1): tensor
            for old, new in renames.items()
            if re.match(old, name)
        }
    edit_tensors(model.folder, lambda stored: stored | added)

    def streams_of(whole, ids, first=None):
        """The streams after the last layer, given those before the first, and the final states."""
        decoder, last = whole.get_decoder(), []
        replaced = decoder.layers[0].register_forward_pre_hook(
            lambda _, x: x if first is None else (first.view(x[0].shape), *x[1:])
        )
        with replaced, decoder.layers[-1].register_forward_hook(lambda *call: last.append(call[2])):
            hidden = decoder(ids, use_cache=False).last_hidden_state
        return last[0].flatten(2), hidden

    def step(tokens, states):
        embedding_norm, state_norm, embedding_projection, state_projection = joining
        embeddings = rms_norm(model.oracle.get_input_embeddings()(tokens), embedding_norm + is_qwen)
        normed = rms_norm(states.unflatten(2, (-1, len(state_norm))), state_norm + is_qwen)
        joined = normed.view(1, -1, 4, 64) @ state_projection.T
        fed_back, hidden = streams_of(
            layer.oracle, tokens, joined + (embeddings @ embedding_projection.T)[:, :, None]
        )
        return model.oracle.lm_head(hidden), fed_back

    drafts = chain(step, streams_of(model.oracle, IDS)[0])
    assert first_drafts(model.folder, {"method": "mtp"}, size=2)[0] == drafts


@SLOW
@pytest.mark.parametrize(
    ("family", "experts", "others"),
    [
        ("deepseek_v4", "deepseek-fp4", "deepseek-fp8-32x32"),
        ("deepseek_v32", "block-fp8", "block-fp8"),
        ("glm_moe_dsa", "quark-mxfp4", "quark-mxfp4"),
        ("minimax_m3_vl_text", "mxfp8", "mxfp8"),
        ("glm5_next_text", "modelopt-nvfp4", "plain"),
        ("qwen4_exp_text", "modelopt-nvfp4", "plain"),
    ],
)
def test_an_export_gives_what_its_values_give(tmp_path, family, experts, others):
    model, writers = write(tmp_path, family, 0, LAYOUTS), EXPORTS | SPELLINGS
    exact, stored = {}, load_file(model.folder / "model.safetensors")
    for name, tensor in list(stored.items()):
        export = experts if ".experts." in name else others
        in_layer = re.search(r"layers\.\d+\..*(proj\w*|w[123]|w[kqo]\w*)\.weight", name)
        if in_layer and export != "plain" and "vis" not in name and tensor.shape[1] % 32 == 0:
            tensors, exact[name] = writers[export].write(*tensor.shape)
            del stored[name]
            stored |= named(name.removesuffix(".weight"), tensors)
    assert exact
    plain = shutil.copytree(model.folder, tmp_path / "plain")
    edit_tensors(plain, lambda tensors: tensors | exact)
    edit_tensors(model.folder, lambda _: stored)
    quantization = writers[others if "v4" in family else experts].config
    logits = run_split(model.folder, IDS, 3, hf_overrides={"quantization_config": quantization})
    assert distance(logits, run(load(plain), IDS)) < 1e-3


@SLOW
@pytest.mark.parametrize("format", [Format.FP8, Format.NVFP4])
def test_a_quantized_ngram_table_gives_what_its_values_give(tmp_path, format):
    model = write(tmp_path, "qwen4_exp_text", 0, LAYOUTS)
    tensors = load_file(model.folder / "model.safetensors")
    shards = sorted(name for name in tensors if ".shard_" in name)
    table, module = torch.cat([tensors[name] for name in shards]), shards[0].split(".shard_")[0]
    if format is Format.FP8:
        parts = {"weight": (table * 8).to(torch.float8_e4m3fn)}
        values, stored = (
            parts["weight"].float() / 8,
            {f"{module}.weight_scale": torch.tensor(1 / 8)},
        )
    else:
        weight = quantize(table, format, 16)
        parts = {"weight": weight.codes, "weight_scale": weight.scales}
        values, stored = weight.dequantize(), {f"{module}.weight_scale_2": weight.global_scale}
    for part, whole in parts.items():
        stored |= {f"{module}.shard_{i}.{part}": rows for i, rows in enumerate(whole.chunk(4))}
    edit_tensors(model.folder, lambda tensors: tensors | stored)
    edit_tensors(
        model.resaved, lambda tensors: tensors | dict(zip(shards, values.chunk(4), strict=True))
    )
    assert distance(run_split(model.folder, IDS, 3), run(load(model.resaved), IDS)) < 1e-4


def test_an_ngram_table_beyond_the_containers_memory_is_refused(monkeypatch):
    monkeypatch.setattr(host_table, "host_memory", lambda: HostMemory("the container", GIB, 1000))
    assert host_table.empty_part(10, 100, torch.device("cpu")).shape == (10, 100)
    with pytest.raises(ConfigError, match=r"the container has 1\.0 GiB.*FP8 or NVFP4"):
        host_table.empty_part(11, 100, torch.device("cpu"))


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("deepseek_v41", "model_type", "deepseek_v41"),
        ("deepseek_v32", "index_topk", 1 << 20),
        ("deepseek_v32", "q_lora_rank", None),
        ("glm_moe_dsa", "indexer_types", ["shared"] * 78),
        ("glm5_next", "index_kpool", 3),
        ("glm5_next", "index_kpool_always_select_tail", False),
        ("minimax_m3_vl", "swiglu_alpha", 1.0),
        ("qwen4_exp", "indexer_kv_heads", 2),
        ("deepseek_v4", "compress_ratios", [2] * 43),
        ("deepseek_v4", "hc_mult", 3),
    ],
)
def test_a_variant_that_is_not_built_is_refused_by_its_key(family, key, value):
    with pytest.raises(CheckpointError, match=f"{key} is "):
        describe({"model_type": family, key: value})


@SLOW
@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("nvidia--GLM-5.3-Flash-NVFP4", 188),
        ("nvidia--DeepSeek-V4-Flash-NVFP4", 172),
        ("RedHatAI--DeepSeek-V4-Flash-NVFP4-FP8", 168),
        ("deepseek-ai--DeepSeek-V4-Flash", 160),
        ("nvidia--MiniMax-M3-NVFP4", 248),
    ],
)
def test_explain_plans_a_published_config(name, billions):
    config = EngineConfig(str(shared("published-new", name)), max_model_len=4096)
    plan = explain(config, profile("h100"))
    assert plan.ranks[0].weight_bytes / 1e9 == pytest.approx(billions, rel=0.06)


def test_explain_takes_the_ngram_table_from_unified_memory(tmp_path):
    text = BENCHMARKED["qwen3.8-flash-next"] | {"num_hidden_layers": 4}

    def planned(card, rows):
        (tmp_path / "config.json").write_text(json.dumps(text | {"ngram_vocab_size_base": rows}))
        return explain(EngineConfig(str(tmp_path), max_model_len=4096), profile(card))

    small, large = planned("spark", 200_000), planned("spark", 30_000_000)
    assert small.fits and not large.fits and planned("h100", 30_000_000).fits
    assert large.ranks[0].host_table_bytes > large.machine.gpu.memory_bytes
