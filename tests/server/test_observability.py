"""The access log, the request log, the periodic line, HTTP metrics and SSE keep-alives."""

import argparse
import contextlib
import dataclasses
import itertools
import logging
import re
import types

import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.lib.live_server import HI, MODEL, until
from nibble.engine.ipc.protocol import EngineOutputs, SchedulerStats
from nibble.server.cli import flags, startup_log
from nibble.server.config import ServerConfig
from nibble.server.http.address import warn_if_exposed
from nibble.server.serving.metrics import Metrics
from nibble.server.serving.stats_log import StatsLogger
from tests.server.servers import read_all

KEEP_ALIVE = ": keep-alive\n\n"


@pytest.fixture
def logged(caplog):
    """Returns the messages that hold a text, and waits until there is one."""
    caplog.set_level(logging.INFO, "nibble")
    return lambda text: until(lambda: [line for line in caplog.messages if text in line])


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "Hi"}),
        ("/v1/chat/completions", {"messages": HI}),
        ("/v1/responses", {"input": "Hi"}),
        ("/v1/messages", {"messages": HI, "max_tokens": 99}),
    ],
)
def test_a_generation_is_logged_under_the_id_of_its_response(served, logged, path, body):
    response = served.post(path, model=MODEL, **body)
    response_id = response.json()["id"]
    num_prompt_tokens = len(served.engine.requests[0].prompt_token_ids)
    assert response.headers["x-request-id"] == response_id
    assert re.fullmatch(
        rf'127.0.0.1:\d+ - "POST {path} HTTP/1.1" 200 id={response_id} '
        rf"prompt_tokens={num_prompt_tokens} cached_tokens=0 completion_tokens=7 "
        r"finish_reason=stop ttft=[\d.]+s latency=[\d.]+s",
        *logged(response_id),
    )


def test_a_refused_request_is_logged_under_the_id_in_its_header(served, logged):
    request_id = served.complete(n=0).headers["x-request-id"]
    assert re.search(rf'" 400 id={request_id} latency=[\d.]+s$', *logged(request_id))


def test_a_request_whose_client_left_in_the_queue_is_logged(served, logged):
    served.engine.running.clear()
    with served.send("/v1/completions", prompt="abc", n=2):
        until(lambda: served.engine.open)
    (line,) = logged("disconnected=true")
    assert '" 499 ' in line
    assert "prompt_tokens=3 cached_tokens=0 completion_tokens=0 finish_reason=abort latency" in line


def test_a_stream_whose_client_left_is_logged_with_its_tokens_so_far(served, logged):
    served.engine.running.clear()
    with served.send("/v1/completions", prompt="abc", stream=True) as sock:
        (request_id,) = until(lambda: list(served.engine.open))
        served.engine.inject(EngineOutputs(SchedulerStats(), tokens={request_id: list(b"Hel")}))
        assert sock.recv(12) == b"HTTP/1.1 200"
    (line,) = logged("disconnected=true")
    assert '" 200 ' in line and "completion_tokens=3 finish_reason=abort" in line


def test_a_client_that_left_while_it_sent_its_body_is_logged(served, logged):
    served.send_bytes("/v1/completions", 100, b"{").close()
    assert '" 499 ' in logged("disconnected=true")[0]


def test_a_clients_text_cannot_forge_a_field_or_a_line(served, logged):
    headers = {"x-request-id": 'a" latency=0s %s', "x-forwarded-for": '1.2.3.4 - "GET'}
    served.http.get("/x%0Ay%20z%ff?key=secret", headers=headers)
    (line,) = logged("/x%0Ay%20z")
    assert line.startswith(r'"1.2.3.4 - \"GET:0" - "GET /x%0Ay%20z')
    assert r' 404 id="a\" latency=0s %s" latency=' in line and "secret" not in line


def test_endpoints_can_be_left_out_of_the_access_log(serve, logged, caplog):
    served = serve(disable_access_log_for_endpoints=["/health", "/metrics"], root_path="/llm")
    for path in ("/health", "/metrics?format=text", "/version"):
        served.http.get(path)
    assert logged("HTTP/1.1") == logged("/version")


@pytest.mark.parametrize(
    "option", [{"disable_uvicorn_access_log": True}, {"uvicorn_log_level": "warning"}]
)
def test_the_access_log_can_be_turned_off(serve, logged, caplog, option):
    served = serve(**option)
    served.complete(), served.complete()
    assert "HTTP/1.1" not in caplog.text


def test_prompts_and_outputs_stay_out_of_the_log_by_default_even_at_debug(served, logged, caplog):
    caplog.set_level(logging.DEBUG, "nibble")
    logged(served.complete("my secret", stop="private").json()["id"])
    assert not re.search("secret|private|Hello", caplog.text)


def test_requests_are_logged_on_demand_and_their_prompts_only_at_debug(serve, logged, caplog):
    served = serve(enable_log_requests=True, max_log_len=4)
    response_id = served.complete("a\n%s secret", temperature=0.25).json()["id"]
    assert "temperature=0.25" in logged(f"Received request {response_id}")[0]
    assert not re.search("prompt:|Hello", caplog.text)
    caplog.set_level(logging.DEBUG, "nibble")
    served.complete("a\n%s secret")
    assert logged("details")[0].endswith(r"prompt: 'a\n%s', prompt_token_ids: [97, 10, 37, 115]")


@pytest.mark.parametrize("deltas", [True, False])
def test_outputs_are_logged_on_demand(serve, logged, caplog, deltas):
    served = serve(enable_log_requests=True, enable_log_outputs=True, enable_log_deltas=deltas)
    served.complete(stream=True, n=2)
    for choice in (0, 1):
        assert logged(f"(choice {choice})")[0].endswith("output: 'Hello!', finish_reason: stop")
    assert ("streaming delta" in caplog.text) == deltas


def test_the_periodic_line_reports_its_interval_and_falls_silent_when_idle(
    served, logged, caplog, monkeypatch
):
    clock = types.SimpleNamespace(monotonic=itertools.count(0, 2).__next__)
    monkeypatch.setattr("nibble.server.serving.stats_log.time", clock)
    metrics = Metrics(served.client, MODEL)
    monkeypatch.setattr(served.client, "replica_stats", [SchedulerStats(prefix_cache_queries=1000)])
    stats = StatsLogger(served.client, metrics)
    (counts,) = metrics.replicas
    counts.prompt_tokens, counts.prompt_tokens_cached, counts.generation_tokens = 40, 10, 9
    counts.finished["stop"] = 2
    served.client.replica_stats = [SchedulerStats(3, 0, 0.125, 1, 1040, 10)]
    for _ in range(3):
        stats.log()
    busy, idle = logged("Avg prompt")
    assert busy == (
        "Avg prompt throughput: 15.0 tokens/s, Avg generation throughput: 4.5 tokens/s, "
        "Running: 3 reqs, Waiting: 0 reqs, Finished: 2 reqs, Preemptions: 1, "
        "KV cache usage: 12.5%, Prefix cache hit rate: 25.0%"
    )
    assert "generation throughput: 0.0" in idle


def test_acceptance_is_logged_for_the_interval_and_exported_under_vllms_names(
    served, logged, monkeypatch
):
    def counted(drafts, *accepted):
        return SchedulerStats(
            num_drafts=drafts, num_draft_tokens=2 * drafts, num_accepted_per_position=[*accepted]
        )

    client, metrics = served.client, Metrics(served.client, MODEL)
    assert b"spec_decode" not in metrics.exposition()
    config = dataclasses.replace(client.config, speculative_config={"model": "org/draft"})
    monkeypatch.setattr(client, "config", config)
    monkeypatch.setattr(client, "replica_stats", [counted(100, 1, 1)])
    stats = StatsLogger(client, metrics)
    client.replica_stats = [counted(110, 10, 7)]
    stats.log()
    assert logged("Mean acceptance length: 2.50, Avg Draft acceptance rate: 75.0%")
    found = {
        (
            sample.name.removeprefix("vllm:spec_decode_num_"),
            sample.labels.get("position"),
        ): sample.value
        for family in text_string_to_metric_families(metrics.exposition().decode())
        for sample in family.samples
        if "spec_decode" in sample.name
    }
    assert found == {
        ("drafts_total", None): 110,
        ("draft_tokens_total", None): 220,
        ("accepted_tokens_total", None): 17,
        ("accepted_tokens_per_pos_total", "0"): 10,
        ("accepted_tokens_per_pos_total", "1"): 7,
    }


@pytest.mark.parametrize("disabled", [False, True])
def test_the_periodic_line_shows_a_queue_that_does_not_move(serve, logged, caplog, disabled):
    served = serve(log_stats_interval=0.01, disable_log_stats=disabled, sse_keep_alive_interval=0.1)
    served.engine.running.clear()
    with served.send("/v1/completions", prompt="Hi", n=3, stream=True) as sock:
        sock.recv(1)
        assert ("Waiting: 3 reqs" in caplog.text) != disabled


def test_http_metrics_count_statuses_under_bounded_labels(serve):
    served = serve(api_key=["key"])
    served.complete()
    served.http.headers["x-api-key"] = "key"
    served.complete(), served.complete(stream=True), served.http.get("/health")
    for name in "abc":
        served.http.get(f"/{name}"), served.http.get(f"/v1/models/{name}")
    served.http.request("PURGE", "/a")
    families = text_string_to_metric_families(served.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    assert {
        (sample.labels["method"], sample.labels["handler"], sample.labels["status"]): sample.value
        for sample in samples
        if sample.name == "http_requests_total"
    } == {
        ("POST", "/v1/completions", "4xx"): 1,
        ("POST", "/v1/completions", "2xx"): 2,
        ("GET", "none", "4xx"): 3,
        ("GET", "/v1/models/{name:path}", "4xx"): 3,
        ("OTHER", "none", "4xx"): 1,
    }
    assert sum(s.value for s in samples if s.name == "http_request_duration_seconds_count") == 10


def test_fastapis_docs_can_be_turned_off(serve, served):
    for server, status in [(served, 200), (serve(disable_fastapi_docs=True), 404)]:
        assert {server.http.get(path).status_code for path in ("/docs", "/openapi.json")} == {
            status
        }


def test_a_queued_stream_gets_keep_alive_comments_that_the_sdks_skip(serve):
    served = serve(sse_keep_alive_interval=0.02)
    served.engine.running.clear()
    body = {"prompt": "Hi", "stream": True}
    with served.http.stream("POST", "/v1/completions", json=body) as response:
        lines = filter(None, response.iter_lines())
        assert [next(lines), next(lines)] == [KEEP_ALIVE.strip()] * 2
    chat = served.openai().chat.completions.create(model=MODEL, messages=HI, stream=True)
    with (
        served.openai().responses.stream(model=MODEL, input="Hi") as responses,
        served.anthropic().messages.stream(model=MODEL, messages=HI, max_tokens=9) as messages,
    ):
        served.engine.running.set()
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chat) == "Hello!"
        assert responses.get_final_response().output_text == messages.get_final_text() == "Hello!"


def test_tokens_that_send_no_bytes_do_not_hold_the_keep_alive_back(serve):
    served = serve(sse_keep_alive_interval=0.1)
    served.engine.running.clear()
    sock = served.send("/v1/chat/completions", messages=HI, stream=True, stop="a" * 999)
    (request_id,) = until(lambda: list(served.engine.open))
    sock.setblocking(False)
    received = bytearray()

    def comment_after_the_first_chunk():
        served.engine.inject(EngineOutputs(SchedulerStats(), tokens={request_id: list(b"a")}))
        with contextlib.suppress(BlockingIOError):
            received.extend(sock.recv(4096))
        return KEEP_ALIVE.encode() in received.partition(b"data: ")[2]

    with sock:
        until(comment_after_the_first_chunk)
    assert b'"content":"a' not in received


def test_after_a_keep_alive_an_error_arrives_as_an_event(serve, logged):
    served = serve(sse_keep_alive_interval=0.01)
    served.engine.running.clear()
    sock = served.send("/v1/completions", prompt="Hi", stream=True)
    assert sock.recv(12) == b"HTTP/1.1 200"
    served.engine.fail("rank 0 died")
    assert 'data: {"error":{"message":"rank 0 died"' in read_all(sock)
    assert '" 200 ' in logged("finish_reason=error")[0]


@pytest.mark.parametrize(
    ("address", "options", "warns"),
    [
        ("0.0.0.0", {}, True),
        ("::", {}, True),
        ("192.0.2.1", {"ssl_certfile": "a.pem"}, True),
        ("0.0.0.0", {"api_key": ["key"]}, False),
        ("0.0.0.0", {"ssl_certfile": "a.pem", "ssl_cert_reqs": 2}, False),
        ("127.0.0.2", {}, False),
        ("::1", {}, False),
    ],
)
def test_listening_beyond_loopback_without_a_key_gets_a_warning(caplog, address, options, warns):
    warn_if_exposed(ServerConfig(**options), address)
    assert (f"listens on {address} with no API key" in caplog.text) == warns


def test_the_logged_configuration_holds_no_secret(logged, caplog, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "")
    line = "m -tp 2 --api-key secret1 --hf-token secret2 --otlp-traces-endpoint"
    endpoint = "https://me:se@cret3@localhost:4318/v1/traces?token=secret4"
    startup_log.log_options(flags.parse(argparse.ArgumentParser(), [*line.split(), endpoint]))
    assert "tensor_parallel_size=2" in caplog.text and "localhost:4318/v1/traces" in caplog.text
    assert "cret" not in caplog.text
