"""Responses that are sent in slices, and the memory budget that open requests share."""

import contextlib
import itertools
import json

import pytest

from benchmarks.lib.live_server import HI, until
from nibble.server.serving import slices
from nibble.server.serving.budget import MemoryBudget
from nibble.server.serving.errors import ApiError
from tests.server.servers import frames, read_all

KIB, MIB = 2**10, 2**20
ECHOED = [*HI, {"role": "assistant", "content": 'é"\n😀' * 9}]
CHAT = {"messages": ECHOED, "continue_final_message": True, "logprobs": True, "top_logprobs": 2}
COMPLETION = {"prompt": ["é😀 and more", "b"], "logprobs": 2}
SCORED = {"prompt": "Hi", "logprobs": 20, "max_tokens": 2**19}  # 173 bytes a token


def comparable(response):
    """The JSON of each chunk, or of the body, without its id and time."""
    streamed = "event-stream" in response.headers["content-type"]
    parts = frames(response) if streamed else [response.json()]
    return [part | {"id": 0, "created": 0} for part in parts]


@pytest.mark.parametrize("repeated", [100, 10**6])
@pytest.mark.parametrize("extra", [{"stream": True}, {"prompt_logprobs": 3}, {}])
@pytest.mark.parametrize(
    ("path", "body"), [("/v1/completions", COMPLETION), ("/v1/chat/completions", CHAT)]
)
def test_a_response_is_the_same_however_it_is_sliced(
    served, monkeypatch, path, body, extra, repeated
):
    monkeypatch.setattr(served.engine, "tokens_per_step", 99)
    body = body | extra | {"echo": True, "n": 3, "return_token_ids": True}
    whole = served.post(path, **body)
    for name, value in {"SLICE_BYTES": 50, "_BATCH_VALUES": 2, "_BATCH_CHARACTERS": 3}.items():
        monkeypatch.setattr(slices, name, value)
    monkeypatch.setattr(slices, "REPEATED_BYTES", repeated)
    sliced = served.post(path, **body)
    assert whole.status_code == 200 and comparable(sliced) == comparable(whole)
    assert "content-length" not in sliced.headers
    assert body.get("stream") or "content-length" in whole.headers


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_repeats_huge_instructions_and_tools_in_slices(served, stream):
    schema = {"properties": {}, "required": [], "enum": [1.5, None, True, {"é": ["a"]}]}
    tools = [{"type": "function", "name": "f", "parameters": schema}]
    body = {"instructions": "é" * 1_000_000, "tools": tools, "truncate_prompt_tokens": 9}
    text = served.post("/v1/responses", input="Hi", stream=stream, **body).text
    last = json.loads(text.rpartition("data: ")[2])
    response = last["response"] if stream else last
    assert response["instructions"] == body["instructions"]
    assert response["tools"][0]["parameters"] == schema
    assert response["output"][0]["content"][0]["text"] == "Hello!"


def test_long_texts_and_token_lists_are_tokenized_and_detokenized_in_slices(served, monkeypatch):
    text = "é word" * 20_000
    answer = served.post("/tokenize", prompt=text, return_token_strs=True).json()
    assert answer["tokens"] == list(text.encode()) and len(answer["token_strs"]) == answer["count"]
    assert served.post("/detokenize", tokens=answer["tokens"]).json() == {"prompt": text}
    monkeypatch.setattr("nibble.server.routes.tokens.MAX_DETOKENIZE_BYTES", 100)
    refusal = served.post("/detokenize", tokens=[257] * 20)  # a special token is many bytes
    assert refusal.status_code == 400 and "limit of 100 bytes" in refusal.text


def test_a_response_is_encoded_only_as_fast_as_it_is_read(serve, monkeypatch):
    served, sizes, next_slice = serve(), [], slices.next_slice

    def counted(pieces):
        data, more = next_slice(pieces)
        sizes.append(len(data))
        return data, more

    monkeypatch.setattr("nibble.server.serving.sliced_response.next_slice", counted)
    messages = [*HI, {"role": "assistant", "content": "x" * 1_000_000}]
    body = {"messages": messages, "echo": True, "n": 128, "truncate_prompt_tokens": 9}
    with served.send("/v1/chat/completions", **body) as sock:
        assert sock.recv(12) == b"HTTP/1.1 200"
        for _ in range(20):
            assert served.complete().status_code == 200
    assert max(sizes) < 2 * slices.SLICE_BYTES and sum(sizes) < 16 * MIB  # of 128


@pytest.fixture
def endless(serve):
    """A server with a budget of 16 MiB, whose engine replies `x` without end."""
    served = serve({"max_model_len": 2**20}, max_buffered_bytes=16 * MIB)
    served.engine.reply = lambda request: itertools.repeat(120)
    served.engine.tokens_per_step = 500
    return served


def test_an_output_that_is_certain_to_be_too_large_is_refused_before_it_runs(endless):
    refusal = endless.complete(**SCORED, min_tokens=2**16)
    assert refusal.status_code == 400 and f"limit of {8 * MIB} bytes" in refusal.text
    assert not endless.engine.requests


def test_an_output_that_only_could_be_too_large_runs_until_it_is(endless):
    refusal = endless.complete(**SCORED, n=4)
    assert refusal.status_code == 400 and f"limit of {8 * MIB} bytes" in refusal.text
    until(lambda: len(endless.engine.aborted) == 4)
    endless.engine.reply = "Hello!"
    assert endless.chat(n=128, logprobs=True, top_logprobs=20).status_code == 200


def test_a_stream_is_charged_only_for_what_its_client_has_yet_to_read(serve):
    served = serve({"max_model_len": 2**20}, max_buffered_bytes=400 * KIB)
    served.engine.reply = lambda request: itertools.repeat(120)
    served.engine.running.clear()
    body = {"prompt": "Hi", "max_tokens": 2**19, "stream": True}
    with served.send("/v1/completions", **body) as sock:
        until(lambda: served.engine.open)
        for _ in range(20):  # 1 MB in all
            served.engine.send_tokens([120] * 10_000)
            received = b""
            while b"finish_reason" not in received:
                received += sock.recv(2**16)
            assert b"error" not in received
        assert not served.engine.aborted
        served.engine.send_tokens([120] * 100_000)
        assert f"limit of {200 * KIB} bytes" in read_all(sock)


def test_a_client_that_stops_reading_is_dropped_once_its_output_is_over_the_limit(endless):
    with endless.send("/v1/completions", **SCORED, stream=True) as sock:
        until(lambda: endless.engine.aborted)
        assert read_all(sock).startswith("HTTP/1.1 200")
    assert endless.complete(max_tokens=2).json()["choices"][0]["text"] == "xx"


def test_large_requests_get_429_while_the_budget_is_short_and_small_ones_are_served(endless):
    large = {"prompt": [1] * 30_000, "prompt_logprobs": 20, "max_tokens": 1}  # 5 MiB
    endless.engine.running.clear()
    with contextlib.ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(endless.send("/v1/completions", **large))
        until(lambda: len(endless.engine.open) == 2)
        refusal = endless.complete(**large)
        assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
        stack.enter_context(endless.send("/v1/completions", prompt="Hi"))
        until(lambda: len(endless.engine.open) == 3)
    until(lambda: not endless.engine.open)
    with endless.send("/v1/completions", **large):
        until(lambda: endless.engine.open)


def test_when_requests_outgrow_the_budget_together_the_largest_is_dropped():
    budget, dropped = MemoryBudget(16 * MIB, max_requests=100), []
    accounts = [budget.open(KIB, lambda e, n=n: dropped.append((n, e.status))) for n in range(4)]
    for account, size in zip(accounts, [5, 7, 3, 0], strict=True):
        account.hold(size * MIB)
    with pytest.raises(ApiError, match="Try again"):
        budget.open(MIB, dropped.append)
    assert not dropped
    accounts[3].hold(2 * MIB)
    assert dropped == [(1, 429)]
    for account in accounts:
        account.close()
    assert budget.used == 0


def test_prompts_with_the_same_options_get_their_own_seeds_and_limits(served):
    served.complete([[1] * 1020, [1]], n=2, max_tokens=9, min_tokens=5, logit_bias={"7": 1})
    sent = [request.sampling for request in served.engine.requests]
    assert [(one.max_tokens, one.min_tokens) for one in sent] == [(4, 4)] * 2 + [(9, 5)] * 2
    assert len({one.seed for one in sent}) == 4
    assert [one.logit_bias for one in sent] == [{7: 1.0}] * 4
