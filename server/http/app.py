"""Builds the FastAPI application from the routes and the middleware."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.routing import Route

from nibble.configs.version import nibble_version
from nibble.engine.frontend.client import Client
from nibble.server.config import ServerConfig
from nibble.server.http.access_log import AccessLogMiddleware
from nibble.server.http.middleware import AuthMiddleware, ErrorMiddleware
from nibble.server.routes import chat, completions, messages, responses, status, tokens
from nibble.server.routes.request_body import Handler, handle_post
from nibble.server.routes.schemas import Schema
from nibble.server.serving.errors import as_api_error
from nibble.server.serving.service import Service
from nibble.server.serving.shared import Shared
from nibble.server.serving.stats_log import StatsLogger

if TYPE_CHECKING:
    from nibble.server.http.tracing import Tracing

logger = logging.getLogger(__name__)

# For each path, the body's schema and the handler, which runs in a worker thread.
_POSTS: dict[str, tuple[type[Schema], Handler[Any]]] = {
    "/v1/completions": (completions.CompletionRequest, completions.complete),
    "/v1/chat/completions": (chat.ChatCompletionRequest, chat.chat),
    "/v1/responses": (responses.ResponsesRequest, responses.respond),
    "/v1/responses/input_tokens": (responses.InputTokensRequest, responses.count_input_tokens),
    "/v1/messages": (messages.MessagesRequest, messages.message),
    "/v1/messages/count_tokens": (messages.CountTokensRequest, messages.count_tokens),
    "/tokenize": (tokens.TokenizeRequest, tokens.tokenize),
    "/detokenize": (tokens.DetokenizeRequest, tokens.detokenize),
}
_SCHEMA_PATH = "#/components/schemas/{model}"


class _App(FastAPI):
    model_names: list[str]

    def openapi(self) -> dict[str, Any]:
        """Add the request schemas, which FastAPI lacks because it does not parse the bodies."""
        schemas: Any = [(schema, "validation") for schema, _ in _POSTS.values()]
        _, found = models_json_schema(schemas, ref_template=_SCHEMA_PATH)
        for schema in found["$defs"].values():
            if "model" in schema["properties"]:
                schema["properties"]["model"] = {"enum": [*self.model_names, None]}
        return super().openapi() | {"components": {"schemas": found["$defs"]}}


def create_app(client: Client, config: ServerConfig, shared: Shared | None = None) -> FastAPI:
    service = Service(client, config, shared)
    tracing = _start_tracing(config.otlp_traces_endpoint, service.names[0])

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with contextlib.ExitStack() as stack:
            if tracing:
                stack.callback(tracing.close)
            if not (config.disable_log_stats or shared):  # The main process logs for all.
                periodic = StatsLogger(client, service.metrics).run(config.log_stats_interval)
                stack.callback(asyncio.create_task(periodic).cancel)
            async with service.running(app):
                yield

    app = _App(
        title="Nibble",
        version=nibble_version(),
        lifespan=lifespan,
        openapi_url=None if config.disable_fastapi_docs else "/openapi.json",  # /docs needs it.
        redoc_url=None,
        responses={"4XX": {"description": "An error object"}},  # in place of FastAPI's 422
    )
    app.model_names, app.state.metrics = service.names, service.metrics
    for path, (schema, handler) in _POSTS.items():
        _add_post(app, service, path, schema, handler)
    responses.add_routes(app, service)
    status.add_routes(app, service)
    app.add_exception_handler(HTTPException, _no_such_route)
    # Each middleware wraps those added before it.
    app.add_middleware(AuthMiddleware, api_keys=config.api_key)
    app.add_middleware(ErrorMiddleware)
    app.add_middleware(  # A browser's preflight request carries no API key.
        CORSMiddleware,
        allow_origins=config.allowed_origins,
        allow_methods=config.allowed_methods,
        allow_headers=config.allowed_headers,
        allow_credentials=config.allow_credentials,
    )
    app.add_middleware(
        AccessLogMiddleware,
        config=config,
        metrics=service.metrics,
        paths={route.path for route in app.routes if isinstance(route, Route)},
        trace=tracing.record if tracing else None,
    )
    return app


def _start_tracing(endpoint: str | None, model_name: str) -> "Tracing | None":
    if not endpoint:
        return None
    try:
        from nibble.server.http.tracing import Tracing

        return Tracing(endpoint, model_name)
    except ImportError:
        reason = "OpenTelemetry is not installed. Run pip install 'nibble-serve[otel]'"
    except ValueError as error:
        reason = str(error)
    logger.warning("--otlp-traces-endpoint is ignored: %s.", reason)
    return None


def _add_post(
    app: FastAPI, service: Service, path: str, schema: type[Schema], handler: Handler[Any]
) -> None:
    async def endpoint(request: Request) -> Response:
        return await handle_post(service, request, schema, handler)

    content = {"application/json": {"schema": {"$ref": _SCHEMA_PATH.format(model=schema.__name__)}}}
    body = {"requestBody": {"required": True, "content": content}}
    app.add_api_route(path, endpoint, methods=["POST"], name=handler.__name__, openapi_extra=body)


async def _no_such_route(request: Request, error: Exception) -> Response:
    return as_api_error(error).response(request.scope["path"])
