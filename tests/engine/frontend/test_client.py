import itertools
import json
import queue
import threading

import pytest

from benchmarks.lib.tiny import EOS, VOCAB_SIZE
from nibble.engine import SamplingParams, StructuredOutputsParams
from nibble.engine.config import EngineConfig
from nibble.engine.errors import CheckpointError, ConfigError, EngineError, RequestError
from nibble.engine.frontend.client import Client
from nibble.engine.frontend.text.model_files import load_model_files
from nibble.engine.ipc.protocol import EngineOutputs, RequestFailure, SchedulerStats
from tests.engine.frontend.vocabularies import write_sentencepiece
from tests.stub import StubEngine, stub_client, stub_folder


@pytest.fixture
def start(tmp_path):
    clients = []

    def start(reply="Hello!", **options):
        client, engine = stub_client(tmp_path, reply, **options)
        clients.append(client)
        return client, engine

    yield start
    for client in clients:
        client.close()


def submit(client, prompt="hi", **params):
    deltas = queue.SimpleQueue()
    return client.submit(client.prepare(prompt, client.params(**params)), deltas.put), deltas


def drain(deltas):
    """The text, the token ids and the last delta of one choice."""
    seen = [deltas.get(timeout=10)]
    while not seen[-1].finish_reason:
        seen.append(deltas.get(timeout=10))
    ids = [token for delta in seen for token in delta.token_ids]
    assert seen[-1].num_tokens == len(ids)
    return "".join(delta.text for delta in seen), ids, seen[-1]


def endless(request):
    return itertools.repeat(97)


@pytest.mark.parametrize("tokens_per_step", [1, 3, 100])
@pytest.mark.parametrize(
    ("params", "text", "count", "reasons"),
    [
        ({}, "ab.cé.d", 9, ("stop", None)),
        ({"max_tokens": 5}, "ab.c\ufffd", 5, ("length", None)),
        ({"max_tokens": 0}, "", 0, ("length", None)),
        ({"stop": "cé"}, "ab.", 6, ("stop", "cé")),
        ({"stop": "cé", "max_tokens": 6}, "ab.", 6, ("stop", "cé")),
        ({"stop": "cé", "include_stop_str_in_output": True}, "ab.cé", 6, ("stop", "cé")),
        ({"stop": ".dx"}, "ab.cé.d", 9, ("stop", None)),
        ({"stop": ".", "min_tokens": 3}, "ab.cé", 7, ("stop", ".")),
        ({"stop": ".c", "min_tokens": 3}, "ab", 4, ("stop", ".c")),
        ({"stop_token_ids": [99]}, "ab.", 4, ("stop", 99)),
        ({"stop_token_ids": [99], "include_stop_str_in_output": True}, "ab.c", 4, ("stop", 99)),
        ({"ignore_eos": True, "max_tokens": 11}, "ab.cé.d", 11, ("length", None)),
        ({"detokenize": False}, "", 9, ("stop", None)),
    ],
)
def test_an_output_ends_as_asked(start, tokens_per_step, params, text, count, reasons):
    client, engine = start("ab.cé.d")
    engine.tokens_per_step = tokens_per_step
    got, ids, last = drain(submit(client, **params)[1])
    assert (got, (last.finish_reason, last.stop_reason)) == (text, reasons)
    assert ids == [*"ab.cé.d".encode(), EOS, EOS, EOS][:count]


def test_a_stop_string_ends_the_request_in_the_engine(start):
    client, engine = start(endless)
    generation, deltas = submit(client, stop="aaa")
    drain(deltas)
    client.close()
    assert engine.aborted == generation.request_ids
    assert deltas.empty()


def test_special_tokens_are_hidden_unless_kept(start):
    client, _ = start([256, 97, 257])
    assert drain(submit(client)[1])[0] == "a"
    assert drain(submit(client, skip_special_tokens=False)[1])[0] == "<|endoftext|>a<|im_start|>"
    deltas = queue.SimpleQueue()
    client.submit(client.prepare("hi", client.params(), keep_token_ids=[257]), deltas.put)
    assert drain(deltas)[0] == "a<|im_start|>"


def test_a_prompt_is_scored_without_any_output(start):
    client, _ = start()
    generation, deltas = submit(client, "ab", max_tokens=0, prompt_logprobs=2, logprobs=2)
    assert not drain(deltas)[2].logprobs.data
    (second,) = generation.prompt_logprobs.unpack(b"b", chr)
    assert [(v.decoded_token, v.rank) for v in second.values()] == [("b", 1), ("c", 2)]


def test_the_end_of_a_step_is_announced_once_for_all_streams(start):
    client, _ = start("ab")
    deltas, counts = [], queue.SimpleQueue()
    client.on_step = lambda: counts.put(len(deltas))
    client.submit(client.prepare("hi", client.params(n=5)), deltas.append)
    assert [counts.get(timeout=10) for _ in range(3)] == [5, 10, 15]


def test_an_engine_failure_reaches_every_request_once(start):
    client, engine = start()
    engine.running.clear()
    streams = [submit(client, n=2)[1] for _ in range(3)]
    engine.fail("rank 1 ran out of memory")
    assert [str(drain(deltas)[2].error) for deltas in streams] == ["rank 1 ran out of memory"] * 3
    with pytest.raises(EngineError, match="rank 1"):
        submit(client)
    client.close()
    assert client.failure and client.num_unfinished == 0
    assert all(deltas.empty() for deltas in streams)


def test_closing_ends_open_requests_but_is_no_failure(start):
    client, engine = start()
    engine.running.clear()
    generation, deltas = submit(client)
    client.close()
    client.abort(generation)
    assert isinstance(drain(deltas)[2].error, EngineError)
    assert client.failure is None


def test_one_requests_trouble_leaves_the_others_running(start):
    client, engine = start()
    engine.running.clear()
    dropped, dropped_deltas = submit(client, n=2)
    broken = client.submit(client.prepare("hi", client.params()), lambda delta: 1 / 0)
    _, deltas = submit(client)
    engine.inject(
        EngineOutputs(
            SchedulerStats(),
            errors={dropped.request_ids[0]: RequestFailure("the logits are not finite")},
        )
    )
    assert "not finite" in str(drain(dropped_deltas)[2].error)
    engine.running.set()
    assert drain(deltas)[0] == "Hello!"
    assert engine.aborted == dropped.request_ids + broken.request_ids


def test_abort_is_safe_from_any_thread_at_any_time(start):
    client, engine = start(endless)

    def churn():
        for _ in range(100):
            generation, _ = submit(client, n=2, max_tokens=3)
            client.abort(generation)
            client.abort(generation)

    threads = [threading.Thread(target=churn) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert drain(submit(client, max_tokens=2)[1])[0] == "aa"
    assert (client.num_unfinished, engine.open, client.failure) == (0, {}, None)
    assert len(engine.aborted) == len(set(engine.aborted))


@pytest.mark.parametrize(
    ("prompt", "params", "name"),
    [
        ("", {}, "prompt"),
        ([], {}, "prompt"),
        (None, {}, "prompt"),
        ("a\udc00", {}, "prompt"),
        ("a" * 32, {}, "prompt"),
        pytest.param("a" * 10**7, {}, "prompt", id="huge"),
        ([VOCAB_SIZE], {}, "prompt"),
        ([-1], {}, "prompt"),
        ([1.5], {}, "prompt"),
        ("a", {"stop_token_ids": [VOCAB_SIZE]}, "stop_token_ids"),
        ("a", {"logit_bias": {VOCAB_SIZE: 1}}, "logit_bias"),
        ("a", {"logprobs": 21}, "logprobs"),
        ("a", {"max_tokens": 33}, "max_tokens"),
        ("a", {"truncate_prompt_tokens": 33}, "truncate_prompt_tokens"),
        ("a", {"structured_outputs": StructuredOutputsParams(choice=[])}, "structured_outputs"),
    ],
)
def test_a_bad_request_is_refused_by_name(start, prompt, params, name):
    client, _ = start(max_model_len=32)
    with pytest.raises(RequestError, match=name) as caught:
        submit(client, prompt, **params)
    assert caught.value.param == name


def test_the_output_is_capped_and_the_prompt_cut_to_fit_the_context(start):
    client, _ = start(max_model_len=32)
    (sampling,) = client.prepare("a" * 30, SamplingParams(max_tokens=99, min_tokens=9)).choices
    assert (sampling.max_tokens, sampling.min_tokens) == (2, 2)
    for keep, kept in [(3, b"abc"), (-1, b"a" * 29 + b"bc")]:
        prepared = client.prepare("a" * 10**7 + "bc", SamplingParams(truncate_prompt_tokens=keep))
        assert bytes(prepared.prompt_token_ids) == kept


def test_seeds_repeat_from_run_to_run_and_differ_between_choices(start):
    def seeds(client, **params):
        return [c.seed for c in client.prepare("a", SamplingParams(n=3, **params)).choices]

    first, again, other = (start(seed=seed)[0] for seed in (1, 1, 2))
    assert seeds(first) == seeds(again) != seeds(other)
    assert len({*seeds(first), *seeds(first), *seeds(first, seed=5), *seeds(first, seed=6)}) == 12
    assert seeds(first, seed=-5) == seeds(other, seed=-5)
    assert all(0 <= seed < 2**63 for seed in seeds(first, seed=-5))


def test_defaults_and_every_eos_come_from_the_generation_config(start, tmp_path):
    stub_folder(tmp_path, temperature=0.6, top_k=20, max_new_tokens=9, eos_token_id=[10, 256])
    client, _ = start(override_generation_config={"top_k": 5})
    (sampling,) = client.prepare("a", client.params(temperature=None, top_p=0.5)).choices
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == (0.6, 5, 0.5)
    assert (sampling.max_tokens, sampling.stop_token_ids) == (9, [10, 256, EOS])
    client, _ = start(generation_config="vllm")
    (sampling,) = client.prepare("a", client.params()).choices
    assert (sampling.temperature, sampling.stop_token_ids) == (1.0, [10, 256, EOS])


def test_a_wrappers_list_of_eos_ids_adds_to_its_text_models(tmp_path):
    config = {"eos_token_id": [1, 106], "text_config": {"eos_token_id": 1}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    files = load_model_files(EngineConfig(str(tmp_path), skip_tokenizer_init=True))
    assert files.eos_token_ids == {1, 106}


@pytest.mark.parametrize(("own", "stops"), [({}, [2, EOS]), ({"eos_token_id": 10}, [10, EOS])])
def test_the_eos_of_config_json_counts_only_without_another(start, tmp_path, own, stops):
    (stub_folder(tmp_path, **own) / "config.json").write_text('{"eos_token_id": 2}')
    client, _ = start()
    assert client.prepare("a", client.params()).choices[0].stop_token_ids == stops


def test_token_ids_work_without_a_tokenizer(start, tmp_path):
    (stub_folder(tmp_path) / "tokenizer.json").unlink()
    client, _ = start("a", skip_tokenizer_init=True)
    assert drain(submit(client, [1, 2])[1])[:2] == ("", [97, EOS])
    with pytest.raises(RequestError, match="skip_tokenizer_init"):
        submit(client, "text")


def test_the_tokenizer_may_come_from_elsewhere(start, tmp_path_factory):
    write_sentencepiece(folder := tmp_path_factory.mktemp("pieces"))
    client, _ = start(tokenizer=str(folder))
    assert client.encode("a") == [1, 263]


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"tokenizer": "/absent/folder"}, CheckpointError, "absent"),
        ({"chat_template": "{% if %}"}, ConfigError, "chat_template, line 1"),
        ({"override_generation_config": {"top_p": 7}}, ConfigError, "top_p"),
    ],
)
def test_a_failed_start_leaves_no_engine(tmp_path, options, error, cause):
    engine = StubEngine()
    with pytest.raises(error, match=cause):
        Client(EngineConfig(str(stub_folder(tmp_path)), **options), engine)
    assert engine.closed
