"""An OpenTelemetry span for each generation, under vLLM's names. It needs the `otel` extra."""

import logging
import os
import threading
import time
from typing import Any

from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from starlette.datastructures import Headers
from starlette.types import Scope

from nibble.server.serving.request_log import RequestRecord

_FLUSH_SECONDS = 2.0  # A collector that is down must not hold up the server's exit.


class Tracing:
    """Exports spans in batches, from a thread. Raises ValueError for settings that cannot work."""

    def __init__(self, endpoint: str, model_name: str) -> None:
        self._model_name = model_name
        resource = Resource.create()
        if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            resource = resource.merge(Resource({SERVICE_NAME: "nibble"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("nibble")
        library_logger = logging.getLogger("opentelemetry")
        library_logger.handlers = list(logging.getLogger("nibble").handlers)
        library_logger.setLevel(logging.ERROR)  # It warns at each retry.

    def record(self, scope: Scope, request: RequestRecord) -> None:
        """Emit the span of a request that has ended, as a child of its `traceparent` header."""
        if not (stats := request.generation):
            return
        now, now_ns = time.monotonic(), time.time_ns()
        attributes: dict[str, Any] = {
            "request.id": request.id,
            "request.n": stats.params.n,
            "request.max_tokens": stats.params.max_tokens,
            "request.temperature": stats.params.temperature,
            "request.top_p": stats.params.top_p,
            "response.id": request.response_id,
            "response.model": self._model_name,
            "response.finish_reasons": stats.finish_reasons,
            "usage.num_sequences": stats.num_sequences,
            "usage.prompt_tokens": stats.prompt_tokens,
            "usage.completion_tokens": stats.completion_tokens,
        }
        for name, start, end in [
            ("e2e", request.arrived_at, now),
            ("time_to_first_token", request.arrived_at, stats.first_token_at),
            ("time_in_queue", stats.submitted_at, stats.scheduled_at or now),
            ("time_in_model_prefill", stats.scheduled_at, stats.first_token_at),
            ("time_in_model_decode", stats.first_token_at, stats.last_token_at),
            ("time_in_model_inference", stats.scheduled_at, stats.last_token_at),
        ]:
            attributes[f"latency.{name}"] = end - start if start and end else None
        span = self._tracer.start_span(
            "llm_request",
            TraceContextTextMapPropagator().extract(Headers(scope=scope)),
            SpanKind.SERVER,
            {f"gen_ai.{name}": value for name, value in attributes.items() if value is not None},
            start_time=now_ns - int((now - request.arrived_at) * 1e9),
        )
        if request.failed or "error" in stats.finish_reasons:
            span.set_status(StatusCode.ERROR)
        span.end(now_ns)

    def close(self) -> None:
        flush = threading.Thread(target=self._provider.shutdown, daemon=True)
        flush.start()
        flush.join(_FLUSH_SECONDS)


def _exporter(endpoint: str) -> SpanExporter:
    general = os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL") or "grpc"
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or general
    if protocol == "grpc":
        return GrpcExporter(endpoint, insecure=not endpoint.startswith("https://"))
    if protocol == "http/protobuf":
        return HttpExporter(endpoint)
    raise ValueError(f"the OTLP protocol is {protocol!r}; use grpc or http/protobuf")
