"""Whole engines on tiny models with recurrent layers, against one forward pass of transformers."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from nibble.engine import LLM, SamplingParams
from nibble.engine.ipc.protocol import Abort, Grammar, Request, Sampling
from nibble.engine.worker.startup import memory, warmup
from nibble.engine.worker.startup.start import _minimal_runner
from nibble.kernels.specs import StateSpec
from tests.engine.scheduler.test_grammar_masks import Alternating, LateAlternating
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


@pytest.fixture(scope="module", params=["nemotron_h", "qwen3_next"])
def model(request, tmp_path_factory):
    return tiny_model(tmp_path_factory, request.param)


def spoil_states(engine):
    for name, spec in engine.runner.model.cache_specs.items():
        if isinstance(spec, StateSpec):
            engine.runner.caches[name].fill_(torch.nan)


@pytest.mark.parametrize("overlap", [False, True])
def test_chunks_mixed_batches_and_reused_slots_give_what_one_pass_gives(model, overlap):
    engine = start(model, overlap=overlap, enforce_eager=not overlap, max_num_seqs=4)
    warmup.run_heaviest(engine.runner, 20)
    spoil_states(engine)
    lengths = [1, 16, 17, 130, 5, 49, 2, 33]
    requests = [Request(i, prompt(n, i), Sampling(18 - 2 * i)) for i, n in enumerate(lengths)]
    assert_greedy(model, requests, run(engine, requests))
    assert bool(len(engine.runner.graphs)) == (ON_GPU and overlap)
    assert_idle(engine)


def test_the_compile_pass_meets_the_strides_that_serving_will(model):
    runner = start(model).runner
    minimal = _minimal_runner(type(runner), runner.model, runner.limits)
    strides = [
        [[part.stride() for part in spec.split(each.caches[name])] for each in (runner, minimal)]
        for name, spec in runner.model.cache_specs.items()
        if isinstance(spec, StateSpec)
    ]
    assert strides and all(real == dry for real, dry in strides)


@pytest.mark.gpu
def test_launching_a_step_neither_waits_for_the_gpu_nor_compiles(model, monkeypatch):
    assert_no_wait_and_no_compile(model, monkeypatch)


def test_prefix_hits_change_nothing_but_the_work(model):
    engine = start(model)
    first = Request(0, prompt(74), Sampling(26))
    history = first.prompt_token_ids + run(engine, [first])[0].tokens
    requests = [
        Request(1, history + prompt(9, 1), Sampling(5)),  # the next turn
        Request(2, history[:70] + prompt(30, 2), Sampling(5)),  # with the reply rewritten
        Request(3, history[:40] + prompt(30, 3), Sampling(5)),  # the first to part there
        Request(4, history[:40] + prompt(30, 4), Sampling(5)),
        Request(5, history[:74], Sampling(5)),
        Request(6, history, Sampling(5), cache_salt="other"),
    ]
    seen = run(engine, requests)
    assert [seen[request.id].cached for request in requests] == [96, 64, 0, 32, 64, 0]
    assert_greedy(model, requests, seen)
    assert_idle(engine)


@pytest.mark.parametrize("caching", [False, True])
def test_preemption_and_aborts_give_what_one_pass_gives(model, caching):
    engine = start(
        model, enable_prefix_caching=caching, num_gpu_blocks_override=6, max_model_len=None
    )
    requests = [Request(i, prompt(10 + i, i), Sampling(28)) for i in range(4)]
    others = [Request(8, prompt(9), Sampling(2)), Request(9, prompt(12), Sampling(40))]
    run(engine, others, until=[8])
    engine.handle(Abort([9]))
    assert_greedy(model, requests, run(engine, requests))
    assert engine.scheduler.stats.num_preemptions > 0
    assert_idle(engine)


@pytest.mark.skipif(ON_GPU, reason="in 16 bits, the batch changes the logits by a little")
@pytest.mark.parametrize("slots", [3, 16])
def test_a_cancelled_sample_does_not_advance_the_state_twice(model, slots, monkeypatch):
    monkeypatch.setattr(memory, "affordable_state_slots", lambda *_: slots)
    how = Sampling(10, temperature=1.5, grammar=Grammar(""))
    requests = [Request(i, prompt(12 + i, i), replace(how, seed=i)) for i in range(3)]
    punctual, late = start(model, Alternating, overlap=False), start(model, LateAlternating)
    expected, seen = run(punctual, requests), run(late, requests)
    assert [seen[i].tokens for i in range(3)] == [expected[i].tokens for i in range(3)]
    assert bool(late.scheduler.stats.num_preemptions) == (slots == 3)
    assert_idle(late)


def test_a_model_without_attention_caches_prefixes_too(tmp_path_factory):
    layers = {"hybrid_override_pattern": "ME", "num_hidden_layers": 2}
    model = tiny_model(tmp_path_factory, "nemotron_h", **layers)
    requests = [Request(i, prompt(40) + prompt(30, i + 1), Sampling(4)) for i in range(3)]
    seen = run(start(model, num_gpu_blocks_override=None), requests)
    assert [seen[i].cached for i in range(3)] == [0, 0, 32]
    assert_greedy(model, requests, seen)


@pytest.mark.slow
def test_uneven_ranks_agree_on_their_slots_and_share_prefixes(tmp_path_factory):
    heads = {"mamba_num_heads": 2, "n_groups": 1}  # so the third rank holds no state
    model = tiny_model(tmp_path_factory, "nemotron_h", **heads)
    ids, params = prompt(45), SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    llm = LLM(model.folder, tensor_parallel_size=3, device="cpu", kv_cache_memory_bytes=1 << 18)
    try:
        outputs = llm.generate([ids, ids], params, use_tqdm=False)
    finally:
        llm.close()
    assert [output.num_cached_tokens for output in outputs] == [0, 32]
    seen = [SimpleNamespace(tokens=list(output.outputs[0].token_ids)) for output in outputs]
    assert_greedy(model, [Request(i, ids, Sampling(8)) for i in range(2)], seen)
