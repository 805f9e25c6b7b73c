"""The routes for health, models, version and metrics, and for resetting the prefix cache."""

import asyncio

from fastapi import FastAPI, Request, Response

from nibble.configs.version import nibble_version
from nibble.server.routes import messages, tokens
from nibble.server.routes.schemas import Json
from nibble.server.serving.service import Service
from nibble.server.serving.sse import json_response


def add_routes(app: FastAPI, service: Service) -> None:
    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> Response:
        service.check_health()
        return Response()

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        service.check_health()  # Several tools use this route as their readiness probe.
        cards = [_model_card(service, name, request) for name in service.names]
        body: Json = {"object": "list", "data": cards}
        if _from_anthropic_client(request):
            body |= {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
        return json_response(body)

    @app.get("/v1/models/{name:path}")
    async def model(name: str, request: Request) -> Response:
        if not name:
            return await models(request)
        service.check_model(name)
        return json_response(_model_card(service, name, request))

    @app.get("/version")
    async def get_version() -> Response:
        return json_response({"version": nibble_version()})

    @app.head("/metrics", include_in_schema=False)  # aiperf's first probe
    @app.get("/metrics")
    async def metrics() -> Response:
        text = await asyncio.to_thread(service.exposition)  # Eight replicas have 4,000 lines.
        return Response(text, media_type="text/plain; version=0.0.4")

    if service.config.enable_tokenizer_info_endpoint:

        @app.get("/tokenizer_info")
        async def tokenizer_info() -> Response:
            return tokens.tokenizer_info(service)

    @app.api_route("/flush_cache", methods=["GET", "POST"], include_in_schema=False)  # SGLang's
    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> Response:
        service.check_health()
        service.client.reset_prefix_cache()
        return json_response({"success": True})


def _from_anthropic_client(request: Request) -> bool:
    return "anthropic-version" in request.headers


def _model_card(service: Service, name: str, request: Request) -> Json:
    anthropic = messages.model_card(service, name) if _from_anthropic_client(request) else {}
    return anthropic | {
        "id": name,
        "object": "model",
        "created": service.started_at,
        "owned_by": "nibble",
        "root": service.client.config.model,
        "parent": None,
        "max_model_len": service.client.ready.max_model_len,
    }
