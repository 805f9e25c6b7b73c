"""Speculative decoding in whole engines: whatever is drafted, the tokens are plain decoding's."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from benchmarks.lib.tiny import tiny_checkpoint
from nibble.engine import LLM, SamplingParams
from nibble.engine.ipc.protocol import Grammar, Request, Sampling
from nibble.engine.worker.speculation import ngram
from nibble.engine.worker.speculation.proposer import Proposer, Speculation
from nibble.engine.worker.startup import warmup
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
from tests.support import DEVICE, ON_GPU

in_float32 = pytest.mark.skipif(ON_GPU, reason="in 16 bits, the batch changes the logits a little")
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "adaptive": False}
RANDOM = Sampling(22, temperature=1.5, top_p=0.95)


def slow(family):
    return pytest.param(family, marks=pytest.mark.slow)


# Sliding windows, the delta rule, Mamba and MLA.
@pytest.fixture(
    scope="module", params=["gpt_oss", "qwen3_next", slow("nemotron_h"), slow("deepseek_v3")]
)
def model(request, tmp_path_factory):
    return tiny_model(tmp_path_factory, request.param)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return SimpleNamespace(folder=tiny_checkpoint(tmp_path_factory.mktemp("small"), "qwen3_moe"))


class Knowing(Proposer):
    """Drafts the true continuations, but for a wrong token at two positions of every seven."""

    def __init__(self, requests, outputs):
        self.texts = {
            (*r.prompt_token_ids, r.sampling.seed): r.prompt_token_ids + outputs[r.id].tokens
            for r in requests
        }

    def allocate(self, limits):
        shape = limits.max_num_seqs + 1, limits.max_model_len
        self.table = torch.zeros(shape, dtype=torch.int32, device=DEVICE)

    def admit(self, admissions):
        for new in admissions:
            text = self.texts.get((*new.prompt_ids, new.sampling.seed), [0])
            drafts = [token ^ (at % 7 in (1, 2)) for at, token in enumerate(text)]
            self.table[new.row, : len(text)] = torch.tensor(drafts)

    def observe(self, step):
        pass

    def propose(self, ahead, count):
        return self.table[ahead.rows[:, None], ahead.lengths[:count].T]


def speculating(model, requests, expected, *args, adaptive=False, **options):
    speculation = Speculation(Knowing(requests, expected), 3, adaptive)
    with mock.patch(
        "nibble.engine.worker.startup.load_speculation.load_speculation", return_value=speculation
    ):
        return start(model, *args, **options)


def assert_same(engine, requests, expected):
    seen = run(engine, requests)
    for request in requests:
        got, wanted = seen[request.id], expected[request.id]
        assert (got.tokens, got.end) == (wanted.tokens, wanted.end)
        for ours, theirs in zip(got.logprobs, wanted.logprobs, strict=True):
            assert (ours.rank, ours.top_ids) == (theirs.rank, theirs.top_ids)
            assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-3)
    stats = engine.scheduler.stats
    assert stats.num_drafts > stats.num_accepted_per_position[0] > 0
    assert_idle(engine)
    return seen


def test_accepted_and_rejected_drafts_give_what_one_forward_pass_gives(model):
    lengths = [1, 17, 70, 5, 2]
    requests = [Request(i, prompt(n, i), Sampling(28 - 4 * i)) for i, n in enumerate(lengths)]
    engine = speculating(model, requests, run(start(model), requests), max_num_seqs=3)
    for step in warmup.verify_steps(engine.runner):
        step()
    assert_greedy(model, requests, run(engine, requests))
    assert all(engine.scheduler.stats.num_accepted_per_position)
    assert bool(len(engine.runner.graphs)) == ON_GPU
    assert_idle(engine)


@in_float32
def test_seeds_penalties_and_logprobs_survive_preemption_and_prefix_hits(model):
    options = [
        {"frequency_penalty": 1.5, "repetition_penalty": 1.3, "logprobs": 2},
        {"top_k": 5, "presence_penalty": 2},
        {"min_p": 0.05, "logprobs": 0},
        {"temperature": 0, "frequency_penalty": 0.3},
    ]
    requests = [
        Request(i, prompt(16) + prompt(3 + i, i), replace(RANDOM, seed=i, **more))
        for i, more in enumerate(options)
    ]
    plain = start(model, overlap=False)
    expected = run(plain, requests)
    engine = speculating(model, requests, expected, num_gpu_blocks_override=7, max_model_len=None)
    assert_same(engine, requests, expected)
    assert engine.scheduler.stats.num_preemptions > 0
    next_turn = [Request(9, requests[3].prompt_token_ids + expected[3].tokens, Sampling(4))]
    assert assert_same(engine, next_turn, run(plain, next_turn))[9].cached > 0


@in_float32
def test_grammars_with_late_masks_share_verify_steps_with_free_sequences(model):
    requests = [
        Request(i, prompt(9 + i, i), replace(RANDOM, seed=i, grammar=grammar))
        for i, grammar in enumerate([Grammar(""), None, Grammar(""), None])
    ]
    expected = run(start(model, Alternating, overlap=False), requests)
    assert_same(speculating(model, requests, expected, LateAlternating), requests, expected)


@in_float32
@pytest.mark.parametrize("overlap", [False, True])
def test_stops_and_limits_fall_inside_a_run_of_accepted_drafts(small, overlap):
    plain, base = start(small, overlap=False), Request(0, prompt(8), RANDOM)
    tokens = run(plain, [base])[0].tokens
    variants = [{"max_tokens": n} for n in range(2, 8)]
    variants += [{"stop_token_ids": [tokens[n]]} for n in range(3, 7)]
    variants += [{"stop_token_ids": tokens[3:6], "min_tokens": n} for n in (4, 5)]
    requests = [Request(i, prompt(8), replace(RANDOM, **v)) for i, v in enumerate(variants)]
    requests.append(Request(20, prompt(8), replace(RANDOM, max_tokens=24)))  # the whole context
    expected = run(plain, requests)
    assert {expected[i].end for i in range(6, 10)} == {"stop"}
    engine = speculating(small, requests[-1:], expected, overlap=overlap, max_model_len=32)
    assert_same(engine, requests, expected)


@in_float32
def test_changing_the_draft_count_and_an_fp8_cache_change_no_token(small):
    requests = [Request(i, prompt(9, i), replace(RANDOM, max_tokens=45, seed=i)) for i in range(2)]
    expected = run(start(small, kv_cache_dtype="fp8", overlap=False), requests)
    engine = speculating(small, requests, expected, adaptive=True, kv_cache_dtype="fp8")
    forward, counts = engine.runner.forward, set()
    engine.runner.forward = lambda step: (counts.add(step.num_drafts), forward(step))
    assert_same(engine, requests, expected)
    assert counts == {0, 1, 3}


@pytest.mark.parametrize("history", [64, 512])
def test_ngram_lookup_keeps_each_text_and_drafts_what_repeats(small, monkeypatch, history):
    monkeypatch.setattr(ngram, "MAX_HISTORY", history)
    engine = start(small, speculative_config=NGRAM)
    run(engine, [Request(0, [9] * 70, Sampling(41, allowed_token_ids=[5]))])
    assert engine.scheduler.stats.num_accepted_per_position == [10, 10, 10]
    request = Request(1, prompt(70), replace(RANDOM, allowed_token_ids=[5, 6]))
    text = request.prompt_token_ids + run(engine, [request])[1].tokens
    ring = engine.runner.speculation.proposer._history[0].tolist()
    assert [ring[at % history] for at in range(60, len(text))] == text[60:]


def test_synthetic_acceptance_has_the_given_rates(small):
    options = NGRAM | {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2.8}
    engine = start(small, speculative_config=options, load_format="dummy")
    run(engine, [Request(i, prompt(3, i), Sampling(60)) for i in range(6)])
    stats = engine.scheduler.stats
    rates = [count / stats.num_drafts for count in stats.num_accepted_per_position]
    assert rates == pytest.approx([1, 0.8, 0], abs=0.1)


@pytest.mark.gpu
def test_launching_a_verify_step_neither_waits_for_the_gpu_nor_compiles(model, monkeypatch):
    with_ngram = lambda *args, **options: start(*args, **options, speculative_config=NGRAM)  # noqa: E731
    monkeypatch.setattr("tests.engine.worker.test_loop.start", with_ngram)
    assert_no_wait_and_no_compile(model, monkeypatch)


@pytest.mark.slow
@in_float32
def test_three_ranks_give_the_choices_and_stop_strings_of_one_without_drafts(small):
    params = SamplingParams(n=3, seed=1, max_tokens=60, allowed_token_ids=[97, 98], stop="aaaa")
    texts = []
    for options in ({}, {"tensor_parallel_size": 3, "speculative_config": NGRAM}):
        with LLM(str(small.folder), dtype="float32", max_model_len=128, **options) as llm:
            (output,) = llm.generate("abba", params, use_tqdm=False)
        texts.append([(one.text, list(one.token_ids), one.stop_reason) for one in output.outputs])
    assert texts[0] == texts[1]
