"""Whole engines on tiny models, against one plain forward pass of transformers."""

import random
import struct
import threading
from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import triton

from benchmarks.lib.tiny import VOCAB_SIZE, oracle, tiny_checkpoint
from nibble.engine.config import EngineConfig
from nibble.engine.distributed.control import Control
from nibble.engine.distributed.group import Ranks
from nibble.engine.errors import EngineError, RequestError
from nibble.engine.grammar.matcher import Matcher
from nibble.engine.ipc import codec
from nibble.engine.ipc.channel import Channel
from nibble.engine.ipc.protocol import (
    Abort,
    Grammar,
    Request,
    ResetPrefixCache,
    Sampling,
    Submit,
    TokenLogprobs,
)
from nibble.engine.worker.loop import Engine
from nibble.engine.worker.runner import logprobs, model_runner
from nibble.engine.worker.startup import warmup
from tests.support import DEVICE, ON_GPU

# In logits, whose spread is about 3. On a GPU the model runs in float16, where a near tie in
# routing may go the other way, so a few tokens may be far off.
TOLERANCE, STRAY_SHARE = (0.1, 0.03) if ON_GPU else (0.002, 0.0)


@pytest.fixture(scope="module", params=["qwen3_moe", "gpt_oss"])  # the second has sliding windows
def model(request, tmp_path_factory):
    return tiny_model(tmp_path_factory, request.param)


def tiny_model(tmp_path_factory, family, **config):
    folder = tiny_checkpoint(tmp_path_factory.mktemp(family), family, **config)
    return SimpleNamespace(folder=folder, oracle=oracle(folder))


def start(model, make_matcher=None, control=None, overlap=True, **options):
    """`overlap` runs it as on a GPU, with padded steps that overlap."""
    defaults = {
        "dtype": "float16" if ON_GPU else "float32",
        "max_model_len": 256,
        "max_num_seqs": 6,
        "max_num_batched_tokens": 48,
        "num_gpu_blocks_override": 128,
    }
    config = EngineConfig(str(model.folder), **defaults | options)
    engine = Engine(config, Ranks(), control or Control(), DEVICE, make_matcher)
    engine.overlap = overlap
    engine.runner.buckets.padded |= overlap
    return engine


def prompt(length, seed=0):
    return random.Random(seed).choices(range(256), k=length)


def run(engine, requests, until=None):
    """Everything reported about each request, until `until` (or else they all) have ended."""
    engine.handle(Submit(requests))
    seen = defaultdict(lambda: SimpleNamespace(tokens=[], logprobs=[], end=None, error=None))
    while not all(seen[i].end or seen[i].error for i in until or [r.id for r in requests]):
        if (report := engine.step()) is None:
            continue
        report = codec.decode(codec.encode(report))
        for field in ("tokens", "logprobs"):
            for i, values in getattr(report, field).items():
                getattr(seen[i], field).extend(values)
        once = {"scheduled": "cached", "prompt_logprobs": "scores", "finished": "end"}
        for field, name in once.items():
            for i, value in getattr(report, field).items():
                setattr(seen[i], name, value)
        for i, failure in report.errors.items():
            seen[i].error, seen[i].error_kind = failure.message, failure.kind
    return seen


def exact_logprobs(model, ids):
    with torch.no_grad():
        return model.oracle(torch.tensor([ids]), use_cache=False).logits[0].log_softmax(1)


def assert_close(errors):
    assert (~(torch.cat(errors).abs() <= TOLERANCE)).float().mean() <= STRAY_SHARE


def assert_greedy(model, requests, seen):
    gaps = []
    for request in requests:
        tokens = seen[request.id].tokens
        assert len(tokens) == request.sampling.max_tokens
        exact = exact_logprobs(model, request.prompt_token_ids + tokens[:-1])[-len(tokens) :]
        gaps.append(exact.max(1).values - exact[range(len(tokens)), tokens])
    assert_close(gaps)


def assert_idle(engine):
    while engine.has_work:
        engine.step()
    assert all(pool.num_free == pool.size for pool in engine.scheduler.cache.all_pools)


@pytest.mark.parametrize("overlap", [False, True])
def test_chunks_and_mixed_batches_give_what_one_forward_pass_gives(model, overlap):
    engine = start(model, overlap=overlap, enforce_eager=not overlap)
    lengths = [1, 16, 17, 130, 5, 48, 49, 2, 33]
    requests = [Request(i, prompt(n, i), Sampling(20 - 2 * i)) for i, n in enumerate(lengths)]
    seen = run(engine, requests)
    assert_greedy(model, requests, seen)
    assert {seen[request.id].end for request in requests} == {"length"}
    assert bool(len(engine.runner.graphs)) == (ON_GPU and overlap)
    assert_idle(engine)


def test_steps_too_large_for_a_graph_give_the_same(model):
    engine = start(model, max_num_batched_tokens=2200, max_num_seqs=9, num_gpu_blocks_override=150)
    requests = [Request(i, prompt(230 + i, i), Sampling(2)) for i in range(9)]
    assert_greedy(model, requests, run(engine, requests))


def test_warming_up_leaves_no_trace(model):
    engine = start(model)
    buckets = engine.runner.buckets
    steps = warmup.bucket_steps(engine.runner, buckets.small(), engine.runner.sample_variants())
    for step in steps + warmup.bucket_steps(
        engine.runner.with_distinct_blocks(), buckets.large(), []
    ):
        step()
    warmup.run_heaviest(engine.runner, 20)
    requests = [Request(0, prompt(20), Sampling(12))]
    assert_greedy(model, requests, run(engine, requests))


@pytest.mark.gpu
def test_launching_a_step_neither_waits_for_the_gpu_nor_compiles(model, monkeypatch):
    assert_no_wait_and_no_compile(model, monkeypatch)


def assert_no_wait_and_no_compile(model, monkeypatch):
    sizes = {"max_num_seqs": 20, "max_num_batched_tokens": 1024, "num_gpu_blocks_override": None}
    engine, compiled = start(model, Counting, **sizes), []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **k: compiled.append(k["repr"])
    )
    how = Sampling(1, temperature=1, top_p=0.9, presence_penalty=1, logprobs=2, prompt_logprobs=2)
    torch.cuda.set_sync_debug_mode("error")  # it lets an event's wait pass
    try:
        for count, length in [(1, 3), (3, 200), (20, 37), (9, 150)]:
            run(engine, [Request(i, prompt(length, i), Sampling(1 + i)) for i in range(count)])
        seen = run(engine, [Request(0, prompt(30), how), counting(1, "39")])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (seen[0].end, seen[1].end, compiled) == ("length", "stop", [])


def test_prefix_hits_change_nothing_but_the_work(model):
    engine = start(model)
    first = Request(0, prompt(70), Sampling(30))
    history = first.prompt_token_ids + run(engine, [first])[0].tokens
    requests = [
        Request(1, history + prompt(9, 1), Sampling(8)),  # the next turn
        Request(2, history[:40] + prompt(9, 2), Sampling(8)),
        Request(3, history[:64], Sampling(8)),  # its last page is needed for the logits
        Request(4, history, Sampling(8), cache_salt="other"),
    ]
    seen = run(engine, requests)
    assert [seen[i].cached for i in (1, 2, 3, 4)] == [96, 32, 48, 0]
    assert_greedy(model, requests, seen)
    engine.handle(ResetPrefixCache())
    assert run(engine, [replace(first, id=5)])[5].cached == 0


def test_samples_of_one_prompt_share_its_prefill_in_the_same_step(model):
    requests = [Request(i, prompt(33), Sampling(6)) for i in range(4)]
    seen = run(start(model), requests)
    assert [seen[i].cached for i in range(4)] == [0, 32, 32, 32]
    assert_greedy(model, requests, seen)


@pytest.mark.parametrize("caching", [False, True])
def test_preemption_gives_what_one_forward_pass_gives(model, caching):
    options = {"num_gpu_blocks_override": 7, "max_model_len": None}
    engine = start(model, enable_prefix_caching=caching, **options)
    requests = [Request(i, prompt(10 + i, i), Sampling(45)) for i in range(5)]
    assert_greedy(model, requests, run(engine, requests))
    assert engine.scheduler.stats.num_preemptions > 0
    assert_idle(engine)


@pytest.mark.skipif(ON_GPU, reason="in 16 bits, the batch changes the logits by a little")
def test_seeds_and_penalties_survive_padding_overlap_and_preemption(model):
    how = Sampling(40, temperature=1.5, top_p=0.95, frequency_penalty=1, repetition_penalty=1.3)
    requests = [Request(i, prompt(12, i), replace(how, seed=i)) for i in range(5)]
    alone = run(start(model, overlap=False, max_num_seqs=1), requests)
    crowded = start(model, num_gpu_blocks_override=6, max_model_len=None)
    together = run(crowded, requests)
    assert crowded.scheduler.stats.num_preemptions > 0
    assert [together[i].tokens for i in range(5)] == [alone[i].tokens for i in range(5)]


def test_every_prompt_and_output_token_gets_its_logprobs_even_if_cached(model, monkeypatch):
    monkeypatch.setattr(model_runner, "PROMPT_LOGPROBS_ROWS", 32)
    engine, ids = start(model), prompt(110)
    run(engine, [Request(0, ids, Sampling(1))])
    seen = run(
        engine,
        [
            Request(1, ids[:7], Sampling(9, logprobs=5)),
            Request(2, ids, Sampling(6, logprobs=2, prompt_logprobs=3)),
            Request(3, ids[:1], Sampling(2, prompt_logprobs=0)),
        ],
    )
    ids += seen[2].tokens
    rows = struct.iter_unpack("=fi3i3f", seen[2].scores)
    entries = [TokenLogprobs(*row[:2], [*row[2:5]], [*row[5:]]) for row in rows] + seen[2].logprobs
    exact = exact_logprobs(model, ids[:-1])
    own = torch.tensor([entry.logprob for entry in entries]) - exact[range(115), ids[1:]]
    best = torch.tensor([entry.top_logprobs[0] for entry in entries]) - exact.max(1).values
    assert_close([own, best])
    assert [len(entry.top_ids) for entry in entries] == [3] * 109 + [2] * 6
    assert [len(entry.top_ids) for entry in seen[1].logprobs] == [5] * 9
    assert (seen[3].scores, seen[3].logprobs) == (b"", [])


def test_only_the_rows_that_ask_get_logprobs_and_a_large_count_burdens_no_other(model, monkeypatch):
    engine, computed, compute = start(model, max_logprobs=-1), set(), logprobs.compute

    def record(logits, rows, token_ids, top):
        computed.add((len(rows), top))
        return compute(logits, rows, token_ids, top)

    warmup.run_heaviest(engine.runner, -1)
    monkeypatch.setattr(logprobs, "compute", record)
    counts = [None, 0, VOCAB_SIZE, None, 3]
    requests = [Request(i, prompt(5, i), Sampling(4, logprobs=n)) for i, n in enumerate(counts)]
    seen = run(engine, requests)
    assert computed == {(2, 3), (1, VOCAB_SIZE)}
    for request, count in zip(requests, counts, strict=True):
        tokens, entries = seen[request.id].tokens, seen[request.id].logprobs
        assert [len(entry.top_ids) for entry in entries] == ([] if count is None else [count] * 4)
        if entries:
            exact = exact_logprobs(model, request.prompt_token_ids + tokens[:-1])[-4:]
            assert_close([torch.tensor([one.logprob for one in entries]) - exact[range(4), tokens]])


def test_a_cpu_runs_no_step_past_a_stop_token(model, monkeypatch):
    engine, steps = start(model, overlap=False), []
    forward = engine.runner.forward
    monkeypatch.setattr(engine.runner, "forward", lambda step: (steps.append(step), forward(step)))
    seen = run(
        engine, [Request(0, prompt(5), Sampling(9, logit_bias={7: 100}, stop_token_ids=[7]))]
    )
    assert_idle(engine)
    assert (seen[0].tokens, seen[0].end, len(steps)) == ([7], "stop", 1)


def test_logits_that_are_not_finite_fail_their_request_alone(model, monkeypatch):
    engine = start(model, enforce_eager=True)
    forward = engine.runner.model.forward

    def spoil(tokens, batch):
        corrupt = batch.attention["full"].positions == 20
        return forward(tokens, batch).masked_fill(corrupt[:, None], torch.nan)

    monkeypatch.setattr(engine.runner.model, "forward", spoil)
    good = Request(0, prompt(9), Sampling(8))
    seen = run(engine, [good, Request(1, prompt(21, 1), Sampling(8))])
    assert "not finite" in seen[1].error and seen[1].tokens == []
    assert_greedy(model, [good], seen)
    assert_idle(engine)


class Counting(Matcher):
    """Allows only the token after the last one, from `source` up to 40; 13 is a fault."""

    def __init__(self, request):
        if not request.sampling.grammar.source.isdigit():
            raise RequestError("no such grammar")
        self.next = int(request.sampling.grammar.source)

    def fill_mask(self, mask):
        if self.next == 13:
            raise RequestError("too complex")
        mask[:] = 0
        mask.view("uint32")[self.next // 32] = 1 << self.next % 32

    def accept(self, token):
        self.next = token + 1
        self.finished = token == 40


def counting(request_id, source):
    return Request(request_id, prompt(60), Sampling(30, grammar=Grammar(source)))


def test_a_mask_follows_the_token_just_before_it_and_binds_no_one_else(model):
    engine, free = start(model, Counting), Request(0, prompt(9), Sampling(25))
    seen = run(engine, [free, counting(1, "28"), counting(2, "10"), counting(3, "x")])
    assert (seen[1].tokens, seen[1].end) == (list(range(28, 41)), "stop")
    assert (seen[2].tokens, seen[2].error) == ([10, 11, 12], "too complex")
    assert (seen[3].error, seen[3].error_kind) == ("no such grammar", "invalid_grammar")
    assert_greedy(model, [free], seen)
    assert_idle(engine)


def test_a_grammar_that_compiles_slowly_stalls_no_one(model):
    class Compiling(Counting):
        ready = False

    engine = start(model, Compiling)
    requests = [counting(0, "39"), counting(1, "39"), Request(2, prompt(9), Sampling(5))]
    assert run(engine, requests, until=[2])[2].end == "length"
    engine.handle(Abort([1]))
    Compiling.ready = True
    seen = run(engine, [], until=[0])
    assert (seen[0].tokens, seen[1].tokens) == ([39, 40], [])


def follower_of_a_finished_leader(model, monkeypatch, overlap):
    """Return a second rank, whose `follow` will get all the messages that the first has sent."""
    monkeypatch.setattr("gc.freeze", lambda: None)
    control, sent = Control(), []
    leader = start(model, Counting, control, overlap)
    follower = start(model, control=control, overlap=overlap)

    def receive():
        if not sent:
            raise EOFError
        return codec.decode(sent.pop(0))

    control.broadcast, control.receive = lambda message: sent.append(codec.encode(message)), receive
    control.size = 2
    how = Sampling(14, temperature=1, logit_bias={3: 2.0}, logprobs=1, prompt_logprobs=1)
    run(leader, [Request(0, prompt(70), how), counting(1, "35")])
    return follower


@pytest.mark.parametrize("overlap", [False, True])
def test_a_following_rank_samples_the_same_tokens(model, monkeypatch, overlap):
    follower, results = follower_of_a_finished_leader(model, monkeypatch, overlap), []
    sample = follower.runner.sample

    def record(step, masks):
        results.append((step, sample(step, masks)))
        return results[-1][1]

    monkeypatch.setattr(follower.runner, "sample", record)
    follower.follow()
    leaders = [checksum for step, _ in results for checksum in step.token_checksums]
    assert len(set(leaders)) > 9
    assert leaders == [result.checksum() for _, result in results[: len(leaders)]]
    assert not any(result.logprobs or any(result.prompt_logprobs) for _, result in results)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_rank_that_samples_one_other_token_stops_within_two_steps(model, monkeypatch, overlap):
    follower, steps = follower_of_a_finished_leader(model, monkeypatch, overlap), []
    sample = follower.runner.sample

    def diverge(step, masks):
        steps.append(step)
        result = sample(step, masks)
        result.wait()
        return replace(result, tokens=result.tokens + 1) if len(steps) == 9 else result

    monkeypatch.setattr(follower.runner, "sample", diverge)
    with pytest.raises(EngineError, match="sampled other tokens than rank 0"):
        follower.follow()
    assert 9 < len(steps) <= 11


def test_a_served_abort_frees_the_cache_and_closing_ends_the_loop(model, monkeypatch):
    monkeypatch.setattr("gc.freeze", lambda: None)
    engine, (ours, theirs) = start(model), Channel.pair()
    assert (engine.ready.vocab_size, engine.ready.num_pages) == (VOCAB_SIZE, 128)
    thread = threading.Thread(target=engine.serve, args=(theirs,), daemon=True)
    thread.start()
    ours.send(Submit([Request(0, prompt(9), Sampling(240))]))
    assert ours.receive().stats.cache_usage > 0
    ours.send(Abort([0, 99]))
    while (report := ours.receive()).stats.num_running:
        pass
    assert (report.stats.cache_usage, report.finished) == (0, {})
    ours.close()
    thread.join(60)
    assert not thread.is_alive()
