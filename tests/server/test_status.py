"""The routes that generate nothing, and the API key."""

import re

import pytest

from benchmarks.lib.live_server import HI, MODEL, until
from benchmarks.lib.tiny import CHAT_TEMPLATE
from nibble.configs.version import nibble_version
from nibble.engine.ipc.protocol import EngineOutputs, ResetPrefixCache, SchedulerStats


def test_every_served_name_has_a_model_card_and_is_served(serve):
    served = serve(served_model_name=["org/one", "two"])
    cards = served.http.get("/v1/models").json()["data"]
    root = served.client.config.model
    assert [(card["id"], card["root"], card["max_model_len"]) for card in cards] == [
        ("org/one", root, 1024),
        ("two", root, 1024),
    ]
    assert served.openai().models.retrieve("org/one").id == "org/one"
    assert served.complete(model="two").json()["model"] == "org/one"
    assert served.http.get("/version").json() == {"version": nibble_version()}


def test_tokenizing_gives_what_generation_uses_and_detokenizing_undoes_it(served):
    answer = served.post("/tokenize", prompt="é", model=served.client.config.model).json()
    assert answer == {"tokens": [195, 169], "count": 2, "max_model_len": 1024, "token_strs": None}
    assert served.post("/detokenize", tokens=answer["tokens"]).json() == {"prompt": "é"}
    tokens = served.post("/tokenize", messages=HI, model=MODEL).json()["tokens"]
    assert tokens == served.chat(return_token_ids=True).json()["prompt_token_ids"]
    refused = [
        served.post("/tokenize"),
        served.post("/tokenize", prompt="x" * 4_000_001),
        served.post("/detokenize", tokens=[259]),
    ]
    assert [response.status_code for response in refused] == [400] * 3


def test_the_tokenizer_is_described_on_request(serve):
    info = serve(enable_tokenizer_info_endpoint=True).http.get("/tokenizer_info").json()
    assert (info["eos_token"], info["chat_template"]) == ("<|im_end|>", CHAT_TEMPLATE)


@pytest.mark.parametrize("path", ["/reset_prefix_cache", "/flush_cache"])
def test_the_prefix_cache_can_be_emptied(served, monkeypatch, path):
    sent = []
    monkeypatch.setattr(served.engine, "send", sent.append)
    assert served.post(path).status_code == 200
    assert sent == [ResetPrefixCache()]


def test_metrics_count_the_work_under_vllms_names(serve):
    name = 'a "quoted"\nname\\'
    served = serve(served_model_name=[name])
    served.complete("abc", n=2)
    served.complete("ab", max_tokens=3, stream=True)
    served.engine.inject(EngineOutputs(SchedulerStats(2, 0, 0.25, 3, 40, 16)))
    until(lambda: served.client.stats.num_preemptions)
    expected = {
        "prompt_tokens_total": 5,
        "generation_tokens_total": 17,
        "num_requests_running": 2,
        "num_requests_waiting": 0,
        "kv_cache_usage_perc": 0.25,
        "num_preemptions_total": 3,
        "prefix_cache_queries_total": 40,
        "prefix_cache_hits_total": 16,
        "gpu_prefix_cache_queries_total": 40,
        "gpu_prefix_cache_hits_total": 16,
        "inter_token_latency_seconds_count": 14,
        "request_prompt_tokens_sum": 8,
        "request_generation_tokens_sum": 17,
        "request_max_num_generation_tokens_sum": 10,
    }
    for timed in ["time_to_first_token", "e2e_request_latency", "request_time_per_output_token"]:
        expected[f"{timed}_seconds_count"] = 3
    for phase in ["queue", "prefill", "decode", "inference"]:
        expected[f"request_{phase}_time_seconds_count"] = 3
    assert {key: served.metric(key, model_name=name, engine="0") for key in expected} == expected
    ended = [served.metric("request_success_total", finished_reason=r) for r in ("stop", "length")]
    assert ended == [2, 1]
    assert served.metric("request_generation_tokens_bucket", le="5.0") == 1
    assert served.http.head("/metrics").status_code == 200
    assert served.metric("cache_config_info", block_size="16", num_gpu_blocks="4096") == 1


def test_the_openapi_document_defines_all_that_it_refers_to(served):
    document = served.http.get("/openapi.json")
    named = set(re.findall(r"#/components/schemas/(\w+)", document.text))
    assert (
        "ChatCompletionRequest" in named
        and named <= document.json()["components"]["schemas"].keys()
    )


def test_the_api_key_guards_all_but_health_and_metrics(serve):
    served = serve(api_key=["one", "zwölf"])
    paths = served.http.get("/openapi.json", headers={"x-api-key": "one"}).json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path]]
    routes += [("get", "/openapi.json"), ("get", "/docs"), ("get", "/flush_cache")]
    unguarded = {path for how, path in routes if served.http.request(how, path).status_code != 401}
    assert unguarded == {"/health", "/metrics"}
    for value, status in [
        ("Bearer one", 200),
        ("bearer zwölf", 200),
        ("Bearer on", 401),
        ("Bearer", 401),
        ("Basic one", 401),
    ]:
        response = served.http.get("/v1/models", headers={b"authorization": value.encode()})
        assert response.status_code == status
    assert served.anthropic("one").messages.create(model=MODEL, messages=HI, max_tokens=1).content


def test_a_browser_may_call_from_the_allowed_origins_only(serve):
    served = serve(api_key=["key"], allowed_origins=["https://ui.example"])

    def preflight(origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        return served.http.options("/v1/completions", headers=headers).status_code

    assert (preflight("https://ui.example"), preflight("https://other.example")) == (200, 400)


def test_behind_a_proxys_prefix_the_routes_and_the_key_still_work(serve):
    served = serve(api_key=["key"], root_path="/llm/")
    assert served.http.get("/health").status_code == 200
    assert served.http.get("/v1/models").status_code == 401
    assert served.openai("key").models.list().data[0].id == MODEL


def test_a_request_id_comes_back_on_responses_and_errors(served):
    for body in ({"prompt": "Hi"}, {"prompt": "Hi", "stream": True}, {}):
        response = served.http.post("/v1/completions", json=body, headers={"x-request-id": "r-1"})
        assert response.headers["x-request-id"] == "r-1"
