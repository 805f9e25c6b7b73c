"""The outermost middleware: it gives each request an id, a log line, HTTP metrics and a span."""

import http
import logging
import time
from collections.abc import Callable, Collection
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nibble.server.config import ServerConfig
from nibble.server.http.middleware import route_path
from nibble.server.serving.errors import CLIENT_CLOSED_REQUEST
from nibble.server.serving.metrics import Metrics
from nibble.server.serving.request_log import RequestRecord, quoted

logger = logging.getLogger(__name__)
logger.setLevel(logging.INFO)  # As in vLLM, --uvicorn-log-level decides, not --log-level.

_UNCOUNTED_PATHS = ("/health", "/metrics", "/version")
_MAX_LOGGED_CHARACTERS = 256


class AccessLogMiddleware:
    """Reports a request when it ends, however it ends. `paths` are those of the app's routes."""

    def __init__(
        self,
        app: ASGIApp,
        config: ServerConfig,
        metrics: Metrics,
        paths: Collection[str],
        trace: Callable[[Scope, RequestRecord], None] | None,
    ) -> None:
        self._app, self._metrics, self._paths, self._trace = app, metrics, paths, trace
        verbose = config.uvicorn_log_level in ("info", "debug", "trace")
        self._enabled = verbose and not config.disable_uvicorn_access_log
        self._unlogged_paths = config.disable_access_log_for_endpoints

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        record, complete = RequestRecord(scope), False

        async def tracked_receive() -> Message:
            message = await receive()
            if message["type"] == "http.disconnect" and not complete:
                record.disconnected = True
            return message

        async def tracked_send(message: Message) -> None:
            nonlocal complete
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", record.id.encode())]
                record.status = None if record.disconnected else message["status"]
            else:
                complete = not message.get("more_body")
            await send(message)

        try:
            await self._app(scope, tracked_receive, tracked_send)
        finally:
            self._report(scope, record)

    def _report(self, scope: Scope, record: RequestRecord) -> None:
        path, latency = route_path(scope), time.monotonic() - record.arrived_at
        status = record.status or (CLIENT_CLOSED_REQUEST if record.disconnected else 500)
        if self._enabled and path not in self._unlogged_paths:
            logger.info("%s %d %s", _request_line(scope), status, _details(record, latency))
        if path not in _UNCOUNTED_PATHS:
            # Labels never hold a client's own text, so their number is bounded.
            method = scope["method"] if scope["method"] in http.HTTPMethod.__members__ else "OTHER"
            known = path if path in self._paths else "none"
            handler = getattr(scope.get("route"), "path", known)
            self._metrics.http.observe(handler, method, status, latency)
        if self._trace:
            self._trace(scope, record)


def _request_line(scope: Scope) -> str:
    """Format the start of uvicorn's access line, without the query, which may hold a secret."""
    # Behind a trusted proxy, the host is whatever X-Forwarded-For holds.
    host, port = scope.get("client") or ("-", 0)
    client = quoted(f"{host[:_MAX_LOGGED_CHARACTERS]}:{port}")
    path = quote(scope["path"][:_MAX_LOGGED_CHARACTERS], errors="replace")
    return f'{client} - "{scope["method"]} {path} HTTP/{scope["http_version"]}"'


def _details(record: RequestRecord, latency: float) -> str:
    fields: dict[str, object] = {"id": quoted(record.id)}
    if record.response_id not in (None, record.id):
        fields["response_id"] = record.response_id
    if generation := record.generation:
        fields["prompt_tokens"] = generation.prompt_tokens
        fields["cached_tokens"] = generation.cached_tokens
        fields["completion_tokens"] = generation.completion_tokens
        fields["finish_reason"] = "error" if record.failed else ",".join(generation.finish_reasons)
        if generation.first_token_at:
            fields["ttft"] = f"{generation.first_token_at - record.arrived_at:.3f}s"
    fields["latency"] = f"{latency:.3f}s"
    if record.disconnected:
        fields["disconnected"] = "true"
    return " ".join(f"{name}={value}" for name, value in fields.items())
