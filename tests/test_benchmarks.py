"""The whole-engine benchmarks need a GPU for their figures, but not for their logic."""

import json
from dataclasses import replace

import psutil
import pytest
import torch
from safetensors import safe_open

from benchmarks.engine import engine_pool, engine_process, throughput, timeline
from benchmarks.lib import models, random_files
from benchmarks.lib.tiny import tiny_checkpoint
from nibble.engine.checkpoint.config_json import read_config
from nibble.engine.models.registry import describe
from nibble.server.cli.main import main
from tests.engine import forward
from tests.support import shared

CARD = 3.11e12, 762e12
SMALL = {"hidden_size": 64, "moe_intermediate_size": 32, "head_dim": 16, "vocab_size": 1024}
SMALL |= {"num_hidden_layers": 3, "num_experts": 16, "num_experts_per_tok": 2}
# Stands in for the peer: its backend's name says how it behaves.
VLLM = """
import os, time
from nibble.engine import SamplingParams
import nibble.engine

ModelRegistry = None

def LLM(folder, moe_backend, **options):
    if moe_backend == "refuses":
        raise ValueError("no such backend")
    if moe_backend == "dies":
        os._exit(1)
    return nibble.engine.LLM(folder, **options)
"""


def invented(job, rate):
    cases = [f"decode x{n} at {length}" for n, length in job.work.long]
    cases = cases or [*(f"decode x{n}" for n in job.work.streams), "prefill"]
    result = {"model": job.model, "engine": job.engine, "distinct_last_tokens": 1}
    return job, result | {"tokens_per_s": dict.fromkeys(cases, rate)}


def weight_bytes(folder, capsys):
    main(["explain", str(folder), "--gpu", "h100", "--json"])
    return json.loads(capsys.readouterr().out)["ranks"][0]["weight_bytes"]


def test_rows_are_the_eight_cells_and_a_missing_peer_is_never_a_gain():
    jobs = throughput.plan(list(throughput.MODELS), long_context=True, peers=True, quick=False)
    results = [invented(job, 100) for job in jobs]
    results[-2] = jobs[-2], {"failure": "while starting, it ran out of time"}
    found = throughput.report(results, CARD)
    assert [row["peer"] for row in found["rows"]] == ["vllm (recorded)"] * 4 + ["vllm auto"] * 4
    assert (len(found["hybrids"]), len(found["long_context"])) == (8, 4)
    assert [line[:32] for line in found["failures"]] == ["vllm marlin failed on qwen3-30b-"]
    plain, fp8 = (row["limit_tokens_per_s"] for row in found["long_context"][1::2])
    assert 1.3 * plain < fp8 < 2 * plain
    throughput.show(found)


@pytest.mark.parametrize(("gib", "sizes"), [(79, [2, 2, 2, 3]), (40, [1] * 9)])
def test_engines_start_together_as_far_as_the_card_holds_them(gib, sizes):
    jobs = throughput.plan(list(throughput.MODELS), long_context=True, peers=True, quick=False)
    children = [type("Child", (), {"job": job}) for job in jobs]
    assert list(map(len, engine_pool.waves(children, gib << 30))) == sizes


@pytest.mark.slow
def test_engines_are_timed_in_turn_and_one_that_fails_costs_only_a_note(tmp_path, monkeypatch):
    loader = tmp_path / "vllm" / "model_executor" / "model_loader"
    loader.mkdir(parents=True)
    (loader / "dummy_loader.py").touch()
    (tmp_path / "vllm" / "__init__.py").write_text(VLLM)
    monkeypatch.syspath_prepend(tmp_path)
    config = json.loads((tiny_checkpoint(tmp_path / "model") / "config.json").read_text())
    work = engine_process.Work(
        (1, 3), (2,), prompt=8, output=16, prefill=(2, 16), sampled=True, tries=2
    )
    ours = engine_process.Job("tiny", config, work, {"max_model_len": 64, "device": "cpu"})
    long = replace(ours, work=replace(work, long=((2, 40),)))
    jobs = [long, *(replace(ours, backend=name) for name in ("refuses", "dies", "auto"))]
    before = set(psutil.Process().children(recursive=True))
    with engine_pool.spawned(jobs) as children:
        results = [result for _, result in engine_pool.take_turns(children, 1 << 40, patience=300)]
    assert list(results[0]["tokens_per_s"]) == ["decode x2 at 40"]
    assert results[1]["failure"] == "while starting, ValueError: no such backend"
    assert results[2]["failure"] == "while starting, its process died"
    assert list(results[3]["tokens_per_s"]) == ["decode x1", "decode x3", "prefill"]
    left = set(psutil.Process().children(recursive=True)) - before
    assert all("resource_tracker" in process.cmdline()[-1] for process in left)

    with engine_pool.spawned([ours]) as children:
        [(_, late)] = engine_pool.take_turns(children, 1, patience=0)
    assert "ran out of time" in late["failure"]


@pytest.mark.parametrize(
    ("model", "published"),
    [
        ("nemotron-3.5-lightning", "nvidia--NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4"),
        ("qwen3.6-35b", "nvidia--Qwen3.6-35B-A3B-NVFP4"),
    ],
)
def test_the_hybrids_are_the_published_models_and_their_limits_count_their_weights(
    tmp_path, capsys, model, published
):
    (tmp_path / "config.json").write_text(json.dumps(models.MODELS[model]))
    folders = tmp_path, shared("published", published)
    ours, theirs = (describe(read_config(folder), 4096) for folder in folders)
    assert ours.layers == theirs.layers
    ours, theirs = (weight_bytes(folder, capsys) for folder in folders)
    assert ours == theirs
    assert models.SIZES[model].held_bytes == pytest.approx(ours, rel=0.01)


def test_the_random_checkpoint_loads_whole_and_tells_tokens_apart(tmp_path, caplog):
    random_files.write_checkpoint(tmp_path, models.MODELS["qwen3-30b-nvfp4"] | SMALL)
    for path in (paths := list(tmp_path.glob("*.safetensors"))):
        assert safe_open(path, "pt").keys()
    assert 0 < random_files.cached_share(paths) <= 1
    logits = forward.run(forward.load(tmp_path), torch.arange(64)[None])
    assert logits.isfinite().all()
    assert len(logits.argmax(-1).unique()) > 50
    assert "unused" not in caplog.text


def test_a_kernel_that_the_timeline_does_not_know_is_shown_by_name():
    strange = "void at::native::(anonymous namespace)::indexSelect<int, 2>(at::Info<int>)"
    events = [("_rms_norm", 0, 2), ("moe_gemv", 1, 7), (strange, 107, 110), ("new", 111, 112)]
    found = timeline.charge(events, steps=1)
    assert found["rows"] == {"norms": 2, "products after norms": 5, "indexSelect": 3, "new": 2}
    assert (found["step_us"], found["idle_us"]) == (12, 100)
