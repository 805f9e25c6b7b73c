import json
import shutil
from dataclasses import replace

import pytest
import torch

from benchmarks.lib.tiny import tiny_checkpoint
from nibble.engine.checkpoint import hub
from nibble.engine.config import EngineConfig
from nibble.engine.distributed.control import Control
from nibble.engine.distributed.group import Group, Ranks
from nibble.engine.tools.explain import explain
from nibble.engine.worker.loop import Engine
from nibble.engine.worker.startup.load_model import load_model
from nibble.kernels.dispatch.machine import profile
from nibble.server.cli.main import main
from tests.engine.checkpoint import writers
from tests.engine.forward import load
from tests.support import shared

QWEN = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 4,
    "hidden_size": 256,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 96,
    "vocab_size": 1000,
    "head_dim": 32,
}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


@pytest.fixture
def ask(capsys):
    def ask(model, flags, text=False):
        arguments = [str(model), *flags.split(), *["--json"] * (not text)]
        assert main(["explain", *arguments]) == 0
        out = capsys.readouterr().out
        return out if text else json.loads(out)

    return ask


def write(folder, **config):
    (folder / "config.json").write_text(json.dumps(QWEN | config))
    return folder


def summary(answer):
    return [
        (
            e["scheme"],
            e["kernel"],
            {k: [r["cause"] for r in v] for k, v in e["passed_over"].items()},
        )
        for e in answer["moe"]
    ]


def loaded_bytes(folder, size, triton, **options):
    groups = (Group(rank, size) for rank in range(size))
    options |= {"dtype": torch.float16, "triton": triton}
    return [load(folder, ranks=Ranks(g, g), **options).weight_bytes for g in groups]


def planned_bytes(folder, size, card, **options):
    config = EngineConfig(str(folder), dtype="float16", tensor_parallel_size=size, **options)
    return [rank.weight_bytes for rank in explain(config, profile(card)).ranks]


@pytest.mark.parametrize("card", ["h100", "cpu"])
@pytest.mark.parametrize(
    "options", [{}, {"quantization": "mxfp4"}, {"enable_expert_parallel": True}], ids=str
)
def test_the_bytes_of_each_rank_are_those_that_the_loader_holds(tmp_path, card, options):
    write(tmp_path, quantization_config=None if "quantization" in options else NVFP4)
    held = loaded_bytes(tmp_path, 3, card != "cpu", load_format="dummy", **options)
    assert planned_bytes(tmp_path, 3, card, **options) == held


@pytest.mark.parametrize(
    "name",
    [
        "deepseek_v3-ct-w4a16_g32",
        "gpt_oss-openai-mxfp4",
        "kimi_k25-quark-mxfp4",
        "mixtral-awq-int4",
        "mixtral-gptq-int4_asym_actorder",
        "mixtral-gptq-int8",
        "qwen3_moe-ct-w4a16",
        "qwen3_moe-modelopt-mixed",
    ],
)
def test_the_bytes_agree_with_the_exporters_real_files(name):
    folder = shared("checkpoints", name)
    held = loaded_bytes(folder, 2, True)
    assert planned_bytes(folder, 2, "h100") == pytest.approx(held, rel=0.01)


@pytest.mark.parametrize(("card", "kernel"), [("b200", "native"), ("mi350x", "aiter")])
def test_the_bytes_include_the_chosen_kernels_own_padding(tmp_path, card, kernel):
    mxfp4 = {"dtype": "fp4", "group_size": 32, "scale_format": "e8m0"}
    settings = {"weight": mxfp4, "input_tensors": mxfp4}
    write(tmp_path, quantization_config={"quant_method": "quark", "global_quant_config": settings})
    padded, plain = (planned_bytes(tmp_path, 1, card, moe_backend=k) for k in (kernel, "dequant"))
    if kernel == "aiter":  # each of three matrices grows from a width of 96 to 128
        codes, scales = 3 * 32 * 256 // 2, 2 * 32 * 8 + 256 * 4
        assert padded[0] - plain[0] == pytest.approx(4 * 8 * (codes + scales), rel=0.02)
    else:
        config = EngineConfig(str(tmp_path), dtype="float16", load_format="dummy")
        held = load_model(config, Ranks(), torch.device("cpu"), machine=profile(card)).weight_bytes
        assert padded == [held] != plain


def test_tensors_overrule_the_config_where_they_are_at_hand(ask, tmp_path):
    folder = shared("checkpoints", "qwen3_moe-modelopt-nvfp4_no_input_scale")
    expected = [("nvfp4 w4a16", "dequant", {"native": ["checkpoint"]})]
    assert summary(ask(folder, "--gpu b200")) == expected
    for path in folder.glob("*config.json"):
        shutil.copy(path, tmp_path)
    assert summary(ask(tmp_path, "--gpu b200")) == [("nvfp4 w4a4", "native", {})]


@pytest.mark.parametrize(
    ("name", "has_files", "dtype", "reason"),
    [
        ("ct-mxfp8", False, "bfloat16", None),
        ("auto-round-gptq", False, "float16", None),
        ("auto-round-gptq", False, "bfloat16", "these weights need float16"),
        ("w4afp8", True, "bfloat16", "these weights need float16"),
        ("quark-int4-of-fp8", True, "float16", "not 16-bit floats"),
    ],
)
def test_the_type_of_the_scales_decides_on_hoppers_kernels(
    ask, tmp_path, name, has_files, dtype, reason
):
    export = (writers.EXPORTS | writers.SPELLINGS)[name]
    if has_files:
        writers.save(tmp_path, writers.expert_tensors(export.write, 8, 256, 128)[0])
    write(
        tmp_path, num_hidden_layers=1, moe_intermediate_size=128, quantization_config=export.config
    )
    experts = ask(tmp_path, f"--gpu h100 --dtype {dtype}", text=True).partition("Linear layers")[0]
    assert (reason or "fast paths: sm90_persistent_gemm, sm90_gemv") in experts


def test_schemes_come_commonest_first(ask, tmp_path):
    algorithms = ["FP8", "NVFP4", "NVFP4", "NVFP4"]
    layers = {f"model.layers.{i}.mlp.experts": {"quant_algo": a} for i, a in enumerate(algorithms)}
    mixed = NVFP4 | {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    answer = ask(write(tmp_path, quantization_config=mixed), "--gpu h100 -tp 4")
    assert summary(answer) == [
        ("nvfp4 w4a4", "dequant", {"native": ["hardware"]}),
        ("fp8 w8a8", "fp8", {"native": ["hardware", "checkpoint"]}),
    ]
    assert len(answer["ranks"]) == 4 and answer["fits"] is True


def test_a_model_that_does_not_fit_is_an_answer_and_no_error(ask, tmp_path):
    write(tmp_path, num_experts=512, hidden_size=4096, moe_intermediate_size=2048)  # 96 GiB
    assert ask(tmp_path, "--gpu h100")["fits"] is False
    assert "does not fit" in ask(tmp_path, "--gpu h100", text=True)
    assert ask(tmp_path, "--gpu h100 -tp 2")["fits"] is True
    assert ask(tmp_path, "--gpu h100 --quantization int4")["fits"] is True
    assert ask(tmp_path, "--gpu h100 -tp 2 --gpu-memory-utilization 0.5")["fits"] is False


def test_weights_that_fit_without_a_cache_get_advice_on_making_room(ask, tmp_path):
    write(tmp_path, num_experts=256, hidden_size=4096, moe_intermediate_size=2048)  # 48 GiB
    assert "Raise --gpu-memory" in ask(tmp_path, "--gpu h100 --gpu-memory-utilization 0.6", True)
    assert "smaller checkpoint" in ask(tmp_path, "--gpu l40s", text=True)


def test_only_a_context_that_was_asked_for_must_fit_whole(ask, tmp_path):
    write(tmp_path, max_position_embeddings=32768)
    flags = "--gpu h100 --kv-cache-memory-bytes 2097152"  # a token takes 2 KiB
    assert "shortened from 32,768 to about 1,024" in ask(tmp_path, flags, text=True)
    assert ask(tmp_path, f"{flags} --max-model-len 1024")["fits"] is True
    assert ask(tmp_path, f"{flags} --max-model-len 1025")["fits"] is False


def test_unified_memory_keeps_a_reserve_for_the_host(tmp_path):
    config, thor = EngineConfig(str(write(tmp_path)), gpu_memory_utilization=1.0), profile("thor")
    discrete = replace(thor, gpu=replace(thor.gpu, unified=False))
    shared_room, room = (explain(config, m).ranks[0].kv_cache_bytes for m in (thor, discrete))
    assert room - shared_room == 8 << 30


@pytest.mark.parametrize(
    ("kernel", "words"),
    [("native", ["cannot run", "[hardware]", "[checkpoint]"]), ("natve", ["is not one of"])],
)
def test_a_kernel_that_cannot_work_is_an_error_with_every_reason(tmp_path, capsys, kernel, words):
    assert main(["explain", str(write(tmp_path)), "--gpu", "h100", "--moe-backend", kernel]) == 1
    out, error = capsys.readouterr()
    assert not out and all(word in error for word in words)


def test_no_weights_are_downloaded(ask, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(hub, "_from_hugging_face", lambda *a: asked.extend(a[3]) or tmp_path)
    write(tmp_path)
    assert ask("some/model", "")["served"]
    assert asked and not any("safetensors" in pattern for pattern in asked)


def test_a_family_that_is_not_served_still_gets_kernels_and_reasons(ask, tmp_path):
    write(tmp_path, model_type="novel_moe", quantization_config=NVFP4)
    answer = ask(tmp_path, "--gpu mi350x")
    reasons = {"aiter": ["checkpoint"], "native": ["hardware"]}
    assert summary(answer) == [("nvfp4 w4a4", "dequant", reasons)]
    assert (answer["served"], answer["ranks"], answer["fits"]) == (False, [], None)
    assert "not served yet" in ask(tmp_path, "--gpu mi350x", text=True)


def test_every_published_config_is_explained(ask):
    for folder in shared("published").glob("*/"):
        answer = ask(folder, "--gpu b200")
        kernel = {"nvfp4 w4a4": "native", "fp8 w8a8": "fp8"}.get(answer["moe"][0]["scheme"])
        assert answer["moe"][0]["kernel"] == (kernel or "dequant"), folder
        assert ("nvfp4" in answer["moe"][0]["scheme"]) == ("NVFP4" in folder.name), folder


@pytest.mark.parametrize(
    ("name", "layers", "floats"),  # of recurrent layers, and of each one's two states
    [
        ("NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4", 23, 64 * 64 * 128 + 3 * 6144),
        ("NVIDIA-Nemotron-3-Super-120B-A12B-NVFP4", 40, 128 * 64 * 128 + 3 * 10240),
        ("Qwen3.6-35B-A3B-NVFP4", 30, 32 * 128 * 128 + 3 * 8192),
    ],
)
def test_the_published_hybrids_are_sized_with_their_states(ask, name, layers, floats):
    answer = ask(shared("published", f"nvidia--{name}"), "--gpu spark")
    (rank,) = answer["ranks"]
    assert rank["state_bytes"] == answer["num_states"] * layers * floats * 4
    assert answer["fits"] and 32 < answer["max_num_seqs"] < answer["num_states"]
    held = rank["weight_bytes"] + rank["state_bytes"] + rank["kv_cache_bytes"]
    assert 0.8 < held / answer["gpu"]["memory_bytes"] < 0.9


def test_states_and_pages_are_those_that_the_engine_allocates(ask, tmp_path):
    tiny_checkpoint(tmp_path, "nemotron_h")
    config = EngineConfig(str(tmp_path), device="cpu", kv_cache_memory_bytes=1 << 20)
    engine = Engine(config, Ranks(), Control(), torch.device("cpu"))
    flags = "--gpu cpu --kv-cache-memory-bytes 1048576"
    answer = ask(tmp_path, flags)
    assert answer["num_states"] == engine.runner.limits.num_state_slots
    assert answer["max_num_seqs"] == engine.ready.max_num_seqs
    assert answer["ranks"][0]["kv_cache_tokens"] == 16 * engine.ready.num_pages
    assert sum(cache.nbytes for cache in engine.runner.caches.values()) <= 1 << 20
    assert f"room for {answer['num_states']}," in ask(tmp_path, flags, text=True)
    cramped = ask(tmp_path, "--gpu cpu --kv-cache-memory-bytes 9000", text=True)
    assert "does not fit" in cramped and "recurrent state takes" in cramped


def test_an_fp8_cache_holds_twice_the_tokens(ask, tmp_path):
    flags = "--gpu h100 --kv-cache-memory-bytes 2097152 --kv-cache-dtype"
    auto, fp8 = (ask(write(tmp_path), f"{flags} {kind}")["ranks"][0] for kind in ("auto", "fp8"))
    assert (auto["kv_cache_tokens"], fp8["kv_cache_tokens"]) == (1024, 2048)


def test_nemotron_lightning_on_thor_has_the_one_cause_checkpoint(ask):
    folder = shared("published", "nvidia--NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4")
    expected = [("nvfp4 w4a16", "dequant", {"native": ["checkpoint"]})]
    assert summary(ask(folder, "--gpu thor")) == expected


@pytest.mark.parametrize("tied", [False, True])
def test_a_large_lm_heads_int8_copy_is_counted_unless_the_cache_needs_the_room(tmp_path, ask, tied):
    folder = write(tmp_path, vocab_size=600_000, tie_word_embeddings=tied)

    def first_rank(flags=""):
        return ask(folder, f"--gpu h100 --dtype bfloat16 {flags}")["ranks"][0]

    screened, plain = first_rank(), first_rank("--disable-kernels screened_lm_head")
    copy = screened["lm_head_copy_bytes"]
    assert 1 < copy / (600_000 * 256) < 1.4 and plain["lm_head_copy_bytes"] == 0
    assert screened["kv_cache_bytes"] == plain["kv_cache_bytes"] - copy
    assert screened["weight_bytes"] == plain["weight_bytes"]
    assert first_rank("-tp 2")["lm_head_copy_bytes"] == pytest.approx(copy / 2, rel=0.01)
    assert first_rank("-tp 4")["lm_head_copy_bytes"] == 0  # The shards are too small to gain.
    assert not first_rank(f"--kv-cache-memory-bytes {plain['kv_cache_bytes']}")[
        "lm_head_copy_bytes"
    ]
    assert "Screening the LM head takes another 0.19 GiB" in ask(folder, "--gpu h100", text=True)


def test_the_suggested_split_has_the_most_cache_when_it_is_asked_for(ask, tmp_path):
    """Tensor parallelism repeats the one KV head on each rank, so replicas hold more."""
    folder = write(tmp_path, num_key_value_heads=1, num_hidden_layers=1)
    line = "--gpu h100 --kv-cache-memory-bytes 1048576 --max-model-len 1024"
    best, *others = ask(folder, f"{line} -tp 4")["splits"]
    assert (best["data_parallel_size"], best["tensor_parallel_size"]) == (4, 1)
    totals = {each["data_parallel_size"]: each["total_tokens"] for each in others}
    assert totals[1] * 4 == totals[2] * 2 == best["total_tokens"]
    text = ask(folder, f"{line} -dp 4", text=True)
    rows = [row.split() for row in text.split("Rank  Replica")[1].splitlines()[1:5]]
    tokens = f"{best['replica_tokens']:,}"
    assert [(row[1], row[-1]) for row in rows] == [(str(i), tokens) for i in range(4)]
    assert "-dp 4, as given, leaves the most cache" in text


def test_a_pipelines_stages_share_the_layers_by_their_bytes(ask, tmp_path):
    """The first five layers have a small MLP in place of experts, so they count for little."""
    light = {"mlp_only_layers": [0, 1, 2, 3, 4], "intermediate_size": 32, "vocab_size": 64}
    folder = write(tmp_path, num_hidden_layers=9, num_experts=256, **light)
    whole, answer = (ask(folder, f"--device cpu -pp {count}") for count in (1, 2))
    assert answer["stages"] == [[0, 7], [7, 9]]
    total = sum(rank["weight_bytes"] for rank in answer["ranks"])
    assert total == pytest.approx(whole["ranks"][0]["weight_bytes"], rel=0.001)
    assert "Layers" in ask(folder, "--device cpu -pp 2", text=True)
