"""The whole-engine benchmarks need a GPU for their figures, but not for their logic."""

import json
from dataclasses import replace

import psutil
import pytest
import torch
from safetensors import safe_open

from benchmarks.engine import engine_pool, rank_share, report, sparse, throughput, timeline
from benchmarks.engine.engine_process import Job, Peer
from benchmarks.engine.workloads import (
    Batch,
    LongContextDecode,
    LongRequests,
    ShortRequests,
    SpeculativeDecode,
    Timer,
)
from benchmarks.kernels import fixed_maximum
from benchmarks.lib import models, random_files, roofline
from benchmarks.lib.tiny import tiny_checkpoint
from nibble.engine.checkpoint.config_json import read_config
from nibble.engine.distributed.group import Ranks
from nibble.engine.models.drafts.registry import describe_draft, flatten_sections
from nibble.engine.models.registry import describe
from nibble.server.cli.main import main
from tests.engine import forward
from tests.support import shared

PEAK = 3.11e12, 762e12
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
    assert os.environ["MODE"] == "grouped"
    return nibble.engine.LLM(folder, **options)
"""


def invented(job, speed):
    """A result in which every cell has this rate, or takes its reciprocal in seconds."""
    result = {"model": job.model, "engine": job.engine, "options": job.options}
    for workload in job.workloads:
        if isinstance(workload, LongRequests):
            result["seconds"] = dict.fromkeys(workload.cases, 1 / speed)
        elif isinstance(workload, ShortRequests):
            cases = [*(f"decode x{n}" for n in workload.streams), "prefill"]
            result["tokens_per_s"] = dict.fromkeys(cases, speed)
        elif isinstance(workload, SpeculativeDecode):
            cases = [f"{workload.draft} x{n}" for n in workload.streams]
            result["tokens_per_s"] = dict.fromkeys(cases, speed)
        else:
            cases = [f"decode x{n} at {prompt}" for n, prompt, _ in workload.batches]
            result["tokens_per_s"] = dict.fromkeys(cases, speed)
    return job, result


def full_plan():
    cells = "short", "long", "kv-cache"
    return throughput.plan(list(models.MODELS), cells, throughput.PEER_NAMES, quick=False)


def weight_bytes(folder, capsys):
    main(["explain", str(folder), "--gpu", "h100", "--json"])
    return json.loads(capsys.readouterr().out)["ranks"][0]["weight_bytes"]


def test_the_report_has_eight_short_and_nine_long_cells_against_the_fastest_peer():
    speeds = {"nibble": 6, "vllm humming-grouped": 3}
    results = [invented(job, speeds.get(job.engine, 2)) for job in full_plan()]
    found = report.build(results, [], PEAK)
    assert [row["speedup"] for row in found["rows"]] == pytest.approx([3, 3, 3, 2] * 2)
    assert [row["speedup"] for row in found["long"]] == pytest.approx([3, 2, 2] * 3)
    assert len({(row["model"], row["case"]) for row in found["long"]}) == 9
    assert all(row["side_by_side"] for row in found["rows"] + found["long"])
    plain, fp8 = (row["limit_tokens_per_s"] for row in found["kv_cache"][1::2])
    assert 1.3 * plain < fp8 < 2 * plain
    report.show(found)


def test_speculation_is_compared_with_vllms_and_other_drafts_with_plain_decoding():
    jobs = throughput.plan(list(models.MODELS), ["speculation", "drafts"], ["marlin"], quick=False)
    speculating = [job for job in jobs if "speculative_config" in job.options]
    results = [invented(job, 6 if job in speculating and not job.peer else 2) for job in jobs]
    found = report.build(results, [], PEAK)
    assert [row["side_by_side"] for row in found["speculation"]] == [True] * 3 + [False] * 3
    assert [row["speedup"] for row in found["speculation"][:4]] == [3, 3, 3, 6 / 521]
    assert [row.get("speedup") for row in found["drafts"]] == ([None] * 3 + [3] * 6) * 2
    report.show(found)
    for job in speculating:
        if job.draft_config:
            draft = describe_draft(flatten_sections(job.draft_config), describe(job.config))
            assert draft.method == job.options["speculative_config"]["method"]


def test_each_portable_path_has_a_table_of_eight_cells_against_vllms_short_ones():
    cells = "portable", "portable-amd", "portable-rules"
    jobs = throughput.plan(
        list(models.MODELS), cells, ["humming", "marlin", "triton-kernels"], True
    )
    speeds = {("b200", True): 4e6, ("mi300x", True): 2e6, ("b200", False): 3e6}
    keys = [(job.options.get("kernel_target"), job.autotunes) for job in jobs]
    results = [invented(job, speeds.get(key, 1e6)) for job, key in zip(jobs, keys, strict=True)]
    found = report.build(results, [], PEAK)
    tables = {table: found[table] for table in report.TABLES if found[table]}
    speedups = {table: [row["speedup"] for row in rows] for table, rows in tables.items()}
    assert speedups == {"portable": [4] * 8, "portable_amd": [2] * 8, "portable_rules": [3] * 8}
    report.show(found)


def test_a_peer_that_failed_or_was_left_out_is_never_a_gain():
    jobs = throughput.plan(["qwen3-30b-nvfp4"], ["short", "long"], ["humming", "marlin"], False)
    ours, humming, marlin = (invented(job, 1e-3) for job in jobs)
    del humming[1]["seconds"]
    humming[1]["failure"] = "while being timed, it ran out of time"
    found = report.build([ours, humming], [], PEAK)
    peers = ["vllm marlin (recorded)"] * 2 + ["vllm humming"] * 2 + ["vllm humming (recorded)"] * 2
    peers.append("vllm humming-grouped (recorded)")
    assert [row["peer"] for row in found["rows"] + found["long"]] == peers
    assert [row["side_by_side"] for row in found["rows"]] == [False, False, True, True]
    assert [line[:32] for line in found["failures"]] == ["vllm humming failed on qwen3-30b"]
    marlin[1]["tokens_per_s"]["decode x1"] = 1
    first = report.build([ours, humming], [marlin[1]], PEAK)["rows"][0]
    assert (first["peer"], first["side_by_side"]) == ("vllm marlin (earlier run)", False)


def test_the_options_select_engines_and_one_serves_short_and_long_cells_alike():
    names = ["gpt-oss-20b", "kimi-shard", "qwen3-30b-fp8"]
    jobs = throughput.plan(names, ["long"], ["kimi-shard:humming", "marlin"], quick=False)
    assert [(job.model, job.engine) for job in jobs] == [
        ("gpt-oss-20b", "nibble"),
        ("kimi-shard", "nibble"),
        ("kimi-shard", "vllm humming"),
    ]
    (short,), (both,) = (
        throughput.plan(names[:1], cells, [], quick=False)
        for cells in (["short"], ["long", "short"])
    )
    assert both.workloads == short.workloads + jobs[0].workloads


def test_an_engine_that_compiles_in_both_tries_of_the_shorter_batch_gains_no_speed():
    timer, compiling = Timer(None, None, range(9)), iter([2.5, 2.0])
    timer.seconds = lambda batch: (
        batch.output / 100 + (next(compiling, 0) if batch.output < 400 else 0)
    )
    assert timer.decode_rate(Batch(1, 8, 400), tries=2) == pytest.approx(100)


def test_a_work_tile_counts_as_repeated_only_if_a_late_key_far_outscores_the_first_ones():
    q, k = torch.ones(2, 512, 64), torch.zeros(1, 512, 64)
    k[0, 400] = 1  # Its score of 64 is under the limit, which is 96 ln 2.
    assert fixed_maximum.repeated_share(q, k) == 0
    assert fixed_maximum.repeated_share(2 * q, k) == 1 / 4
    k[0, 0] = 1
    assert fixed_maximum.repeated_share(2 * q, k) == 0


def test_a_peer_that_would_run_nothing_is_refused(monkeypatch, capsys):
    monkeypatch.setattr(throughput, "prepare_vllm", lambda: True)
    monkeypatch.setattr("sys.argv", ["", "--models", "kimi-shard", "--peers", "humming", "marlin"])
    with pytest.raises(SystemExit):
        throughput.parse_arguments()
    assert "--peers marlin runs none of these" in capsys.readouterr().err


@pytest.mark.parametrize("gib", [40, 79])
def test_engines_start_together_only_as_far_as_the_gpu_holds_them(gib):
    jobs = full_plan()
    groups = engine_pool.launch_groups(jobs, gib << 30)
    assert sorted(index for group in groups for index in group) == list(range(len(jobs)))
    assert len(groups) < len(jobs)
    for group in (group for group in groups if len(group) > 1):
        assert sum(jobs[index].gpu_bytes for index in group) < gib << 30
        assert len({jobs[index].peer is None for index in group}) == 1


@pytest.mark.parametrize("model", throughput.LONG_CACHE_BYTES)
def test_an_engine_is_given_the_room_to_screen_its_lm_head(tmp_path, capsys, model):
    ours, peer = throughput.plan([model], ["short", "long"], ["humming"], quick=False)
    (tmp_path / "config.json").write_text(json.dumps(ours.config))
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in ours.options.items()]
    main(["explain", str(tmp_path), "--gpu", "h100", "--json", *flags])
    copy = json.loads(capsys.readouterr().out)["ranks"][0]["lm_head_copy_bytes"]
    assert 0 < copy == pytest.approx(ours.gpu_bytes - peer.gpu_bytes, rel=0.05)


@pytest.mark.slow
def test_engines_are_timed_one_by_one_and_one_that_fails_costs_only_a_note(tmp_path, monkeypatch):
    loader = tmp_path / "vllm" / "model_executor" / "model_loader"
    loader.mkdir(parents=True)
    (loader / "dummy_loader.py").touch()
    (tmp_path / "vllm" / "__init__.py").write_text(VLLM)
    monkeypatch.syspath_prepend(tmp_path)
    config = json.loads((tiny_checkpoint(tmp_path / "model") / "config.json").read_text())
    short = ShortRequests((1, 3), (2,), 8, 16, Batch(2, 16, 1), sampled=True, tries=2)
    long, too_long = (LongRequests({"two": Batch(2, prompt, 8)}) for prompt in (40, 400))
    options = {"max_model_len": 64, "device": "cpu", "max_num_seqs": 3}
    ours = Job("tiny", config, (LongContextDecode((Batch(2, 40, 16),)), too_long, long), options)
    peers = (Peer(name, name, {"MODE": "grouped"}) for name in ("refuses", "dies", "works"))
    jobs = [ours, *(replace(ours, workloads=(short, long), peer=peer) for peer in peers)]
    before = set(psutil.Process().children(recursive=True))
    with engine_pool.spawned(jobs) as children:
        seen = [dict(child.result) for child in engine_pool.time_engines(children, 1 << 40, 300)]
    first, first_failed, refused, died, last_short, last = seen
    assert list(first["tokens_per_s"]) == ["decode x2 at 40"]
    assert first["lm_head_screened"] is False and "lm_head_screened" not in last
    assert first_failed["failure"].startswith("while being timed")
    assert first_failed["tokens_per_s"] == first["tokens_per_s"]
    assert refused["failure"] == "while starting, ValueError: no such backend"
    assert died["failure"] == "while starting, its process died"
    assert list(last_short["tokens_per_s"]) == ["decode x1", "decode x3", "prefill"]
    assert "seconds" not in last_short
    assert list(last["seconds"]) == ["two"]
    left = set(psutil.Process().children(recursive=True)) - before
    assert all("resource_tracker" in process.cmdline()[-1] for process in left)

    with engine_pool.spawned([ours]) as children:
        (late,) = engine_pool.time_engines(children, 1, timeout=0)
    assert "ran out of time" in late.result["failure"]


@pytest.mark.parametrize(
    ("model", "published"),
    [
        ("nemotron-3.5-lightning", "nvidia--NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4"),
        ("qwen3.6-35b", "nvidia--Qwen3.6-35B-A3B-NVFP4"),
    ],
)
def test_the_hybrids_are_the_published_models_and_their_rooflines_count_their_weights(
    tmp_path, capsys, model, published
):
    (tmp_path / "config.json").write_text(json.dumps(models.MODELS[model]))
    folders = tmp_path, shared("published", published)
    ours, theirs = (describe(read_config(folder), 4096) for folder in folders)
    assert ours.layers == theirs.layers
    ours, theirs = (weight_bytes(folder, capsys) for folder in folders)
    assert ours == theirs
    assert roofline.SIZES[model].weight_bytes == pytest.approx(ours, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        "kimi-shard",
        "qwen3-30b-fp8",
        "qwen3.6-35b-nvfp4",
        "moonlight-16b-nvfp4",
        "gemma-4-26b-nvfp4",
        "laguna-xs-nvfp4",
    ],
)
def test_a_models_roofline_counts_the_weights_that_the_engine_loads(tmp_path, capsys, model):
    (tmp_path / "config.json").write_text(json.dumps(models.MODELS[model]))
    # Block FP8 is held with a scale for each row, which adds 3%.
    tolerance = 0.04 if "fp8" in model else 0.01
    loaded = weight_bytes(tmp_path, capsys)
    assert roofline.SIZES[model].weight_bytes == pytest.approx(loaded, rel=tolerance)


@pytest.mark.parametrize(
    ("model", "published"),
    [
        ("gemma-4-26b-nvfp4", "nvidia--Gemma-4-26B-A4B-NVFP4"),
        ("laguna-xs-nvfp4", "poolside--Laguna-XS.2-FP8"),
    ],
)
def test_gemma_and_laguna_have_the_published_models_layers(tmp_path, model, published):
    (tmp_path / "config.json").write_text(json.dumps(models.MODELS[model]))
    folders = tmp_path, shared("published-new", published)
    overrides = {"max_position_embeddings": 4096}
    ours, theirs = (describe(read_config(folder, overrides)) for folder in folders)
    assert ours.layers == theirs.layers
    assert (ours.hidden_size, ours.logit_cap) == (theirs.hidden_size, theirs.logit_cap)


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
    assert found["rows"] == {"norms": 2, "GEMMs after norms": 5, "indexSelect": 3, "new": 2}
    assert (found["step_us"], found["idle_us"]) == (12, 100)


def test_a_ranks_share_runs_every_layer_and_is_charged_its_own_collectives():
    sizes = {"vocab_size": 1024, "hidden_size": 64, "intermediate_size": 256, "q_lora_rank": 32}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 8, "kv_lora_rank": 32}
    sizes |= {"n_routed_experts": 16, "moe_intermediate_size": 256, "max_position_embeddings": 64}
    config = models.KIMI_K2_5 | sizes | {"num_hidden_layers": 6, "dtype": "float32"}
    share = rank_share.RankShare(config, rank_share.SPLITS["DP 8"], forward.CPU)
    assert len(share.model.blocks) == 12
    # The timer gives the number of the rank's own sequences.
    rows = rank_share.measure(config, [9], 4, forward.CPU, lambda step: len(step()))
    assert [row["rank_ms"] for row in rows] == [9, 8, 2, 1]
    assert rows[2]["link_ms"] == pytest.approx(5 * (12.8 + 12.5) / 1000)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.8-flash-next", "deepseek-v4-flash"])
def test_the_sparse_benchmark_runs_its_steps_and_counts_only_the_routed_experts(name):
    sizes = {"hidden_size": 128, "num_hidden_layers": 4, "moe_intermediate_size": 128}
    sizes |= {"num_attention_heads": 2, "o_groups": 2, "q_lora_rank": 128, "o_lora_rank": 128}
    sizes |= {"linear_num_value_heads": 2, "linear_num_key_heads": 2, "index_n_heads": 2}
    sizes |= {"ngram_vocab_size_base": 50, "dtype": "float32", "num_experts_per_tok": 2}
    rows = []
    for count in 4, 8:
        config = sparse.MODELS[name] | sizes | {"num_experts": count, "n_routed_experts": count}
        model = sparse.load(config, Ranks(), 160, forward.CPU)
        rows.append(sparse.measure(model, 16, 160, 1e3, lambda step: len(step())))
    assert (rows[0]["decode_ms"], rows[0]["prefill_ms"]) == ([1, 1], [16] * 5)
    assert rows[1]["share_of_bandwidth"] == pytest.approx(rows[0]["share_of_bandwidth"], rel=0.01)
