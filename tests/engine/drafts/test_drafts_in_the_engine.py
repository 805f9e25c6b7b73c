"""Whole engines with draft models: the target's own tokens, at the acceptance that was trained."""

from types import SimpleNamespace

import pytest

from benchmarks.lib.tiny import tiny_checkpoint
from nibble.engine import LLM, SamplingParams
from nibble.engine.ipc.protocol import Request, Sampling
from tests.engine.drafts import random_drafts
from tests.engine.drafts.test_draft_models import TRAINED, trained
from tests.engine.worker.test_loop import (
    assert_greedy,
    assert_idle,
    assert_no_wait_and_no_compile,
    prompt,
    run,
    start,
    tiny_model,
)
from tests.support import ON_GPU

PINNED = {"adaptive": False}


def assert_acceptance(stats, expected, num_prompts):
    by_step = expected["by_draft_tokens"][str(len(stats.num_accepted_per_position))]
    steps = [count for each in by_step["accepted_by_step"][:num_prompts] for count in each]
    found = 1 + sum(stats.num_accepted_per_position) / stats.num_drafts
    assert found == pytest.approx(1 + sum(steps) / len(steps), rel=0.05)


@pytest.mark.parametrize("name", TRAINED)
def test_a_trained_draft_is_accepted_as_often_as_in_its_training_library(name):
    folder, options, expected = trained(name)
    # Prefill is chunked, and shares its steps with decoding.
    engine = start(SimpleNamespace(folder=folder), speculative_config=options | PINNED)
    prompts = expected["prompts"][:4]
    seen = run(engine, [Request(i, ids, Sampling(64)) for i, ids in enumerate(prompts)])
    assert [seen[i].tokens for i in range(4)] == expected["greedy_tokens"][:4]
    assert_acceptance(engine.scheduler.stats, expected, 4)
    assert_idle(engine)


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="three ranks need three GPUs")
@pytest.mark.parametrize("name", ["qwen3_moe-eagle3", "qwen3_moe-dspark", "qwen3_5_moe-mtp"])
def test_three_ranks_accept_as_often_as_one(name):
    folder, options, expected = trained(name)
    params = SamplingParams(temperature=0, max_tokens=64, ignore_eos=True)
    how = {"dtype": "float32", "max_model_len": 128, "tensor_parallel_size": 3}
    with LLM(folder, speculative_config=options | PINNED, **how) as llm:
        outputs = llm.generate(expected["prompts"], params, use_tqdm=False)
        assert_acceptance(llm._client.stats, expected, len(outputs))
    assert [list(output.outputs[0].token_ids) for output in outputs] == expected["greedy_tokens"]


def test_a_drafts_sliding_window_gets_pages_of_its_own(tmp_path, tmp_path_factory):
    model = tiny_model(tmp_path_factory, "qwen3_moe")
    random_drafts.dflash2(tmp_path, layer_types=["sliding_attention"] * 2, sliding_window=8)
    engine = start(model, speculative_config={"model": str(tmp_path)} | PINNED)
    assert {group.window for group in engine.runner.num_pages} == {None, 8}
    requests = [Request(i, prompt(length, i), Sampling(12)) for i, length in enumerate([70, 3])]
    assert_greedy(model, requests, run(engine, requests))
    assert engine.scheduler.stats.num_drafts > 0
    assert_idle(engine)


def test_a_random_block_drafter_gives_a_benchmark_distinct_tokens_to_verify(tmp_path):
    model = SimpleNamespace(folder=tiny_checkpoint(tmp_path / "target"))
    random_drafts.dflash2(tmp_path / "draft")
    synthetic = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 4}
    options = {"model": str(tmp_path / "draft"), "num_speculative_tokens": 3} | synthetic | PINNED
    engine = start(model, speculative_config=options, load_format="dummy")
    assert len(set(run(engine, [Request(0, prompt(9), Sampling(40))])[0].tokens)) > 30


def test_a_draft_that_leaves_too_little_cache_is_dropped(tmp_path, caplog):
    model = SimpleNamespace(folder=tiny_checkpoint(tmp_path / "target"))
    random_drafts.eagle3(tmp_path / "draft")
    # The context's keys and values in two layers, with two heads of 32.
    room = 256 * 2 * 2 * 2 * 32 * (2 if ON_GPU else 4)
    cache = {"num_gpu_blocks_override": None, "kv_cache_memory_bytes": room}
    engine = start(model, speculative_config={"model": str(tmp_path / "draft")}, **cache)
    assert "served without speculation: it leaves too little memory" in caplog.text
    assert run(engine, [Request(0, prompt(250), Sampling(4))])[0].end == "length"
    assert engine.scheduler.stats.num_drafts == 0


@pytest.mark.gpu
@pytest.mark.parametrize("write_draft", [random_drafts.dflash2, random_drafts.eagle3])
def test_drafting_neither_waits_for_the_gpu_nor_compiles(tmp_path, monkeypatch, write_draft):
    write_draft(tmp_path / "draft")
    options = {"speculative_config": {"model": str(tmp_path / "draft")} | PINNED}
    monkeypatch.setattr(
        "tests.engine.worker.test_loop.start", lambda *args, **more: start(*args, **more | options)
    )
    model = SimpleNamespace(folder=tiny_checkpoint(tmp_path / "target"))
    assert_no_wait_and_no_compile(model, monkeypatch)
