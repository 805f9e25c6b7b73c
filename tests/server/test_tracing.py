"""OpenTelemetry spans, as a collector on loopback receives them."""

import contextlib
import http.server
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as services

from benchmarks.lib.live_server import MODEL, until
from tests.server.servers import stub_server

TRACE_ID, PARENT_ID = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@contextlib.contextmanager
def grpc_collector(exports):
    class Collector(services.TraceServiceServicer):
        def Export(self, request, context):
            exports.append(request)
            return messages.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    services.add_TraceServiceServicer_to_server(Collector(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"grpc://127.0.0.1:{port}"
    finally:
        server.stop(None).wait()


@contextlib.contextmanager
def http_collector(exports):
    class Collector(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            exports.append(messages.ExportTraceServiceRequest.FromString(body))
            self.send_response_only(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1/traces"
        finally:
            server.shutdown()


def attributes(holder):
    def plain(value):
        content = getattr(value, value.WhichOneof("value"))
        return list(map(plain, content.values)) if value.HasField("array_value") else content

    return {entry.key.removeprefix("gen_ai."): plain(entry.value) for entry in holder.attributes}


@pytest.mark.parametrize(
    ("protocol", "collector"), [("", grpc_collector), ("http/protobuf", http_collector)]
)
def test_each_generation_is_a_span_under_its_callers(stub_files, monkeypatch, protocol, collector):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", protocol)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("nibble.server.http.tracing._FLUSH_SECONDS", 60)
    exports = []
    with collector(exports) as url, stub_server(stub_files, otlp_traces_endpoint=url) as served:
        headers = {"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-01", "x-request-id": "r-1"}
        body = {"prompt": "my secret", "n": 2, "temperature": 0.5, "max_tokens": 20}
        response = served.http.post("/v1/completions", json=body, headers=headers)
        served.http.get("/v1/models")
        served.engine.running.clear()
        with served.send("/v1/completions", prompt="Hi"):
            until(lambda: served.engine.open)
        until(lambda: not served.engine.open)
    batches = [batch for export in exports for batch in export.resource_spans]
    served_span, aborted = [span for batch in batches for span in batch.scope_spans[0].spans]
    assert attributes(batches[0].resource)["service.name"] == "nibble"
    assert served_span.name == "llm_request" and "secret" not in str(exports)
    assert (served_span.trace_id.hex(), served_span.parent_span_id.hex()) == (TRACE_ID, PARENT_ID)
    found = attributes(served_span)
    expected = {
        "request.id": "r-1",
        "request.n": 2,
        "request.temperature": 0.5,
        "request.max_tokens": 20,
        "response.id": response.json()["id"],
        "response.model": MODEL,
        "usage.prompt_tokens": 9,
        "usage.completion_tokens": 14,
    }
    assert found.items() >= expected.items()
    seconds = (served_span.end_time_unix_nano - served_span.start_time_unix_nano) / 1e9
    assert found["latency.e2e"] == pytest.approx(seconds, abs=1e-6)
    assert 0 <= found["latency.time_in_queue"] < found["latency.time_to_first_token"] < seconds
    assert attributes(aborted)["response.finish_reasons"] == ["abort"]
    assert not aborted.parent_span_id


def test_a_collector_that_never_answers_delays_no_request(stub_files, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("nibble.server.http.tracing._FLUSH_SECONDS", 0)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(60)
        url = f"127.0.0.1:{silent.getsockname()[1]}"
        with stub_server(stub_files, otlp_traces_endpoint=url) as served:
            served.complete()
            with silent.accept()[0]:
                assert served.complete().status_code == 200


def test_without_the_extra_the_server_starts_with_a_warning(serve, monkeypatch, caplog):
    monkeypatch.delitem(sys.modules, "nibble.server.http.tracing", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    assert serve(otlp_traces_endpoint="127.0.0.1:1").complete().status_code == 200
    assert "--otlp-traces-endpoint is ignored" in caplog.text and "[otel]" in caplog.text


def test_an_unknown_protocol_gets_a_warning(serve, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/json")
    assert serve(otlp_traces_endpoint="127.0.0.1:1").complete().status_code == 200
    assert "use grpc or http/protobuf" in caplog.text
