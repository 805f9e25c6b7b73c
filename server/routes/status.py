"""The routes for health, models, version and metrics, and for resetting the prefix cache."""

from fastapi import FastAPI, Response

from nibble.configs.version import nibble_version
from nibble.server.routes import tokens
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
    async def models() -> Response:
        service.check_health()  # Several tools use this route as their readiness probe.
        cards = [_model_card(service, name) for name in service.names]
        return json_response({"object": "list", "data": cards})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        if not name:
            return await models()
        service.check_model(name)
        return json_response(_model_card(service, name))

    @app.get("/version")
    async def get_version() -> Response:
        return json_response({"version": nibble_version()})

    @app.head("/metrics", include_in_schema=False)  # aiperf's first probe
    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(service.metrics.exposition(), media_type="text/plain; version=0.0.4")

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


def _model_card(service: Service, name: str) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": service.started_at,
        "owned_by": "nibble",
        "root": service.client.config.model,
        "parent": None,
        "max_model_len": service.client.ready.max_model_len,
    }
