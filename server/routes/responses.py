"""OpenAI's /v1/responses, with its token count and its stored responses."""

import json
from typing import Annotated, Any, Literal

from fastapi import FastAPI, Request, Response
from pydantic import Field

from nibble.engine.errors import RequestError
from nibble.server.config import MAX_MESSAGES, MAX_TOOLS
from nibble.server.routes import responses_input
from nibble.server.routes.client_tools import ClientTools
from nibble.server.routes.conversation import ChatRequest, Conversation, Effort, render
from nibble.server.routes.openapi import ResponsesTool
from nibble.server.routes.request_body import validate
from nibble.server.routes.responses_input import Item
from nibble.server.routes.responses_output import ResponsesResponse
from nibble.server.routes.schemas import GenerationFields, Json, Schema
from nibble.server.routes.tokens import encode
from nibble.server.serving.errors import ApiError
from nibble.server.serving.service import Service
from nibble.server.serving.sse import json_response

_NOT_STORED = (
    "was not found. The server keeps only recent responses, in memory, and none that had store "
    "set to false."
)
_RESEND = "Send the whole conversation in input."


class Reasoning(Schema):
    effort: Effort | None = None


class Text(Schema):
    format: Json = Field(default_factory=lambda: {"type": "text"})


class InputTokensRequest(Schema):
    """The fields that decide the prompt."""

    model: str | None = None
    input: str | Annotated[list[Item], Field(max_length=MAX_MESSAGES, fail_fast=True)] = Field(
        default_factory=list
    )
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[ResponsesTool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    reasoning: Reasoning = Field(default_factory=Reasoning)
    chat_template_kwargs: Json = Field(default_factory=dict)
    # These are refused.
    conversation: Any = None
    prompt: Any = None
    background: bool = False


class ResponsesRequest(InputTokensRequest, GenerationFields):
    max_output_tokens: int | None = None
    parallel_tool_calls: bool = True
    text: Text = Field(default_factory=Text)
    metadata: Annotated[dict[str, str], Field(max_length=1024)] = Field(default_factory=dict)
    store: bool = True
    thinking_token_budget: int | None = None


def respond(service: Service, request: ResponsesRequest) -> ResponsesResponse:
    items = _all_items(service, request)
    tools = responses_input.client_tools(request.tools, items)
    settings = {
        "instructions": request.instructions,
        "max_output_tokens": request.max_output_tokens,
        "metadata": request.metadata,
        "parallel_tool_calls": request.parallel_tool_calls,
        "previous_response_id": request.previous_response_id,
        "reasoning": dict(request.reasoning),
        "text": dict(request.text),
        "tool_choice": request.tool_choice,
        "tools": list(filter(responses_input.can_show, request.tools)),
    }
    try:
        json.dumps(settings, allow_nan=False)
    except ValueError:
        raise RequestError("tools and text cannot hold NaN or infinity", "tools") from None
    form = request.text.format
    chat = request.generation_fields() | _conversation(request, items, tools)
    chat["max_tokens"] = request.max_output_tokens
    chat["thinking_token_budget"] = request.thinking_token_budget
    chat["parallel_tool_calls"] = request.parallel_tool_calls
    chat["response_format"] = {"type": form.get("type"), "json_schema": form}
    to_store = [item.as_json() for item in items] if request.store else None
    if to_store is not None and not service.responses.can_hold(to_store):
        to_store = None
    return ResponsesResponse(service, validate(ChatRequest, chat), tools, settings, to_store)


def count_input_tokens(service: Service, request: InputTokensRequest) -> Response:
    service.check_model(request.model)
    items = _all_items(service, request)
    tools = responses_input.client_tools(request.tools, items)
    prompt = render(service, validate(Conversation, _conversation(request, items, tools)))
    count = len(encode(service, prompt, False))
    return json_response({"object": "response.input_tokens", "input_tokens": count})


def add_routes(app: FastAPI, service: Service) -> None:
    @app.get("/v1/responses/{response_id}")
    async def get_response(response_id: str, request: Request) -> Response:
        if request.query_params.get("stream") == "true":
            raise RequestError("a stored response cannot be streamed: drop stream", "stream")
        if body := service.responses.get("response", response_id):
            return Response(body, media_type="application/json")
        raise ApiError(404, f"The response {response_id[:100]!r} {_NOT_STORED}")

    @app.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str) -> Response:
        if service.responses.delete(response_id):
            return json_response({"id": response_id, "object": "response", "deleted": True})
        raise ApiError(404, f"The response {response_id[:100]!r} {_NOT_STORED}")


def _conversation(request: InputTokensRequest, items: list[Item], tools: ClientTools) -> Json:
    for name in ("conversation", "prompt", "background"):
        if getattr(request, name):
            raise RequestError(f"{name} is not supported: leave it out. {_RESEND}", name)
    return {
        "messages": responses_input.chat_messages(request.instructions, items, tools),
        "tools": list(tools.offered.values()) or None,
        "tool_choice": responses_input.chat_tool_choice(request.tool_choice, tools),
        "reasoning_effort": request.reasoning.effort,
        "chat_template_kwargs": request.chat_template_kwargs,
    }


def _all_items(service: Service, request: InputTokensRequest) -> list[Item]:
    """Return the previous response's conversation and the input, with references resolved."""
    items: list[Item] = []
    loaded = 0  # bytes; a short request may refer to a large item many times

    def load(kind: Literal["conversation", "item"], id_: str, param: str) -> Any:
        nonlocal loaded
        if (stored := service.responses.get(kind, id_)) is None:
            what = "item" if kind == "item" else "previous response"
            raise RequestError(f"The {what} {id_[:100]!r} {_NOT_STORED} {_RESEND}", param)
        loaded += len(stored)
        if loaded > (limit := service.config.max_body_bytes):
            raise ApiError(413, f"The request's stored items are over the limit of {limit} bytes.")
        return json.loads(stored)

    if request.previous_response_id:
        earlier = load("conversation", request.previous_response_id, "previous_response_id")
        items += map(Item.model_validate, earlier)
    for item in [Item(content=request.input)] if isinstance(request.input, str) else request.input:
        items.append(
            Item.model_validate(load("item", item.id, "input")) if item.is_reference else item
        )
    if not items:
        raise RequestError("input is required: give text, or a list of at least one item", "input")
    return items
