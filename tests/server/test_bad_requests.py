import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.lib.live_server import HI, MODEL, WEATHER
from nibble.engine.ipc.protocol import EngineOutputs, RequestFailure, SchedulerStats

TOOLS = [{"type": "function", "function": WEATHER}]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
GOOD = {
    "/v1/completions": {"prompt": "Hi"},
    "/v1/chat/completions": {"messages": HI},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": HI, "max_tokens": 9},
    "/v1/messages/count_tokens": {"messages": HI},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [1]},
}
COMPLETIONS, CHAT, RESPONSES, *_ = GOOD


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {"type": "string"}


def as_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def assert_refused(served, response, status, words):
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (status, status)
    assert error.keys() == {"message", "type", "param", "code"}
    assert words in error["message"] and len(error["message"]) < 1000
    assert not served.engine.requests


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (COMPLETIONS, {"prompt": None}, "prompt: Field required"),
        (COMPLETIONS, {"prompt": ""}, "empty"),
        (COMPLETIONS, {"prompt": []}, "prompt"),
        (COMPLETIONS, {"prompt": ["fine", 3]}, "prompt"),
        (COMPLETIONS, {"prompt": [1.5]}, "token ids"),
        (COMPLETIONS, {"prompt": [259]}, "vocabulary"),
        (COMPLETIONS, {"prompt": [[1], [-1]]}, "vocabulary"),
        (COMPLETIONS, {"prompt": "x" * 1024}, "maximum context length"),
        (COMPLETIONS, {"prompt": "x" * 2**22}, "maximum context length"),
        (COMPLETIONS, {"prompt": "\ud800"}, "surrogate"),
        (COMPLETIONS, {"prompt": ["x"] * 1025, "n": 2}, "2048"),
        (COMPLETIONS, {"stop_token_ids": [259]}, "stop_token_ids"),
        (COMPLETIONS, {"logit_bias": {"259": 1}}, "logit_bias"),
        (COMPLETIONS, {"logit_bias": {"1": float("nan")}}, "logit_bias"),
        (COMPLETIONS, {"temperature": float("nan")}, "temperature"),
        (COMPLETIONS, {"temperature": "warm"}, "temperature"),
        (COMPLETIONS, {"max_tokens": 0}, "echo"),
        (COMPLETIONS, {"max_tokens": 1025}, "max_tokens"),
        (COMPLETIONS, {"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
        (COMPLETIONS, {"seed": 2**64}, "seed"),
        (COMPLETIONS, {"n": 129}, "128"),
        (COMPLETIONS, {"logprobs": 21}, "logprobs"),
        (COMPLETIONS, {"stream": False, "stream_options": {}}, "stream_options"),
        (COMPLETIONS, {"suffix": "}"}, "suffix"),
        (COMPLETIONS, {"best_of": 3}, "best_of"),
        (COMPLETIONS, {"bad_words": [""]}, "bad_words"),
        (COMPLETIONS, {"structured_outputs": {"regex": "("}}, "structured_outputs"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"content": "Hi"}]}, "role"),
        (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "text only"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "--chat-template"),
        (CHAT, {"top_logprobs": 2}, "logprobs"),
        (CHAT, {"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "other"),
        (CHAT, {"tool_choice": "required"}, "no tools"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "json_schema"),
        (CHAT, as_format({"type": "nonsense"}), "nonsense"),
        (CHAT, as_format(nested(150)), "nested"),
        (CHAT, as_format({}) | {"structured_outputs": {"regex": "a"}}, "exactly one"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "whole conversation"),
        (RESPONSES, {"input": [{"type": "mcp_call"}]}, "mcp_call"),
        (RESPONSES, {"input": [{"role": 3}]}, "input.0.role"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request_costs_one_400_that_names_the_cause(served, path, body, words, stream):
    response = served.post(path, **GOOD[path] | {"stream": stream} | body)
    assert_refused(served, response, 400, words)


@pytest.mark.parametrize(
    "content", [b"", b"{", b"[1]", b'{"prompt": "\xff"}', b"[" * 5000 + b"]" * 5000], ids=len
)
def test_a_body_that_is_no_json_object_gets_the_same_error_object(served, content):
    assert_refused(served, served.http.post(COMPLETIONS, content=content), 400, "JSON")


def test_a_body_saved_with_a_byte_order_mark_is_read(served):
    content = '{"prompt": "Hi"}\r\n'.encode("utf-8-sig")
    assert served.http.post(COMPLETIONS, content=content).status_code == 200


def test_an_unknown_model_route_or_method_gets_an_error_object(served):
    assert_refused(served, served.complete(model="other"), 404, MODEL)
    assert_refused(served, served.http.get("/tokenizer_info"), 404, "Not Found")
    assert_refused(served, served.http.get(COMPLETIONS), 405, "Not Allowed")


@pytest.mark.parametrize(("kind", "status"), [("invalid_grammar", 400), ("internal", 500)])
def test_a_request_that_the_engine_fails_gets_its_status_before_any_chunk(served, kind, status):
    engine, failure = served.engine, RequestFailure("bad grammar", kind)
    engine.running.clear()
    engine.reply = lambda r: (
        engine.inject(EngineOutputs(SchedulerStats(), errors={r.id: failure})) or ""
    )
    response = served.complete(stream=True, structured_outputs={"regex": "a"})
    assert (response.status_code, response.json()["error"]["message"]) == (status, "bad grammar")


def test_a_bug_costs_one_500_and_keeps_the_prompt_out_of_the_log(served, monkeypatch, caplog):
    def prepare(prompt, *args, **options):
        raise KeyError(prompt)

    monkeypatch.setattr(served.client, "prepare", prepare)
    assert_refused(served, served.complete("my secret"), 500, "KeyError")
    assert "KeyError" in caplog.text and "my secret" not in caplog.text


def test_no_value_in_any_field_gives_a_500(served):
    schemas = served.http.get("/openapi.json").json()["components"]["schemas"]
    names = sorted({name for schema in schemas.values() for name in schema["properties"]})
    keys = st.sampled_from(["type", "role", "content", "text", "name", "function", "tool_calls"])
    words = st.sampled_from(["user", "assistant", "function", "text", "tool_result", "reasoning"])
    leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | words
    values = st.recursive(
        leaves,
        lambda inner: (
            st.lists(inner, max_size=2)
            | st.dictionaries(keys | st.sampled_from(names), inner, max_size=3)
        ),
        max_leaves=6,
    )

    @settings(max_examples=300)
    @given(st.sampled_from(list(GOOD)), st.dictionaries(st.sampled_from(names), values, max_size=3))
    def check(path, body):
        response = served.http.post(path, content=json.dumps(GOOD[path] | body))
        assert response.status_code in (200, 400, 404), response.text

    check()
