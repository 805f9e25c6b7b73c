"""Reads a POST's body within the limits, then parses it and calls its route in a worker thread."""

import asyncio
import codecs
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from nibble.engine.errors import RequestError
from nibble.server.config import MAX_JSON_CONTAINERS, MAX_JSON_VALUES
from nibble.server.routes.schemas import Schema
from nibble.server.serving.errors import ApiError
from nibble.server.serving.response import GenerationResponse
from nibble.server.serving.service import Service

Body = TypeVar("Body", bound=Schema)
Handler = Callable[[Service, Body], Response]

# docs/server.md states these limits.
_FREE_BYTES = 16 * 1024  # a body up to this size is never refused for lack of memory
_LARGE_BYTES = 256 * 1024
_LARGEST_BODIES_HELD = 16
_RESERVED_BYTES = 256 * 2**20  # beyond those, for bodies that are not large
_VALUE_BYTES = 64  # about what a parsed JSON value takes, besides its text


async def handle_post(
    service: Service, request: Request, schema: type[Body], handler: Handler[Body]
) -> Response:
    service.check_health()
    service.waker.admitting = True
    body = _BodyReader(service)
    try:
        await body.read(request)
        arrived_at = time.monotonic()
        work = partial(_handle, service, body.content, schema, handler)
        response = await service.request_pool.run(work, body.is_large, request.is_disconnected)
    finally:
        service.body_bytes -= body.counted
    if isinstance(response, GenerationResponse):
        response.arrived_at = arrived_at
    return response


def _handle(
    service: Service, content: bytearray, schema: type[Body], handler: Handler[Body]
) -> Response:
    num_values = _count_values(content)
    response = handler(service, validate(schema, _parse(content)))
    if isinstance(response, GenerationResponse):
        response.request_bytes = len(content) + _VALUE_BYTES * num_values
    return response


class _BodyReader:
    """Reads one body. Bodies share a budget, which the large ones cannot use up."""

    def __init__(self, service: Service) -> None:
        self.content = bytearray()
        self.counted = 0
        self._service = service

    @property
    def is_large(self) -> bool:
        return len(self.content) > _LARGE_BYTES

    async def read(self, request: Request) -> None:
        self._check_size(int(request.headers.get("content-length", 0)))
        stall_timeout = self._service.config.stall_timeout
        try:
            async with asyncio.timeout(stall_timeout) as deadline:
                async for chunk in request.stream():
                    self._add(chunk)
                    deadline.reschedule(asyncio.get_running_loop().time() + stall_timeout)
        except (TimeoutError, ClientDisconnect):
            error = ApiError(408, "The request's body stopped before its end.")
            error.headers["connection"] = "close"
            raise error from None

    def _add(self, chunk: bytes) -> None:
        service = self._service
        self.content += chunk
        self._check_size(len(self.content))
        if len(self.content) > _FREE_BYTES:
            service.body_bytes += len(self.content) - self.counted
            self.counted = len(self.content)
            limit = _LARGEST_BODIES_HELD * service.config.max_body_bytes
            if service.body_bytes > limit + (0 if self.is_large else _RESERVED_BYTES):
                raise ApiError(429, "Too many large requests are waiting. Try again shortly.")

    def _check_size(self, num_bytes: int) -> None:
        if num_bytes > (limit := self._service.config.max_body_bytes):
            raise ApiError(413, f"The request's body is over the limit of {limit} bytes.")


def _count_values(content: bytearray) -> int:
    """Return an upper bound on a body's JSON values, if it is within the limits."""
    # The parser holds the GIL, so its work is bounded beforehand. Punctuation in strings counts
    # too, but a text with this many fits no model's context.
    containers = content.count(b"[") + content.count(b"{")
    if containers > MAX_JSON_CONTAINERS or (commas := content.count(b",")) > MAX_JSON_VALUES:
        raise ApiError(
            413,
            f"The request's body is over the limit of {MAX_JSON_VALUES} values, or of "
            f"{MAX_JSON_CONTAINERS} arrays and objects.",
        )
    return containers + commas


def _parse(content: bytearray) -> Any:
    try:  # refuses bad UTF-8, lone surrogates and nesting over 200 deep
        return from_json(content.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        cause = " (a lone surrogate is not text)" if "hex escape" in str(error) else ""
        raise RequestError(f"The request's body is not valid UTF-8 JSON: {error}{cause}.") from None


def validate(schema: type[Body], value: Any) -> Body:
    if not isinstance(value, dict):
        raise RequestError("The request's body must be a JSON object.")
    try:
        return schema.model_validate(value)
    except ValidationError as invalid:
        problems = invalid.errors(include_url=False, include_input=False, include_context=False)
    # Of a union's members, the one that matched furthest is the one that was meant.
    problem = max(problems, key=lambda problem: len(problem["loc"]))
    path = _path_in(value, problem["loc"], keep_last=problem["type"] == "missing")
    raise RequestError(f"{'.'.join(path)}: {problem['msg'][:500]}", path[0] if path else None)


def _path_in(value: Any, location: tuple[int | str, ...], keep_last: bool) -> list[str]:
    """Return an error's location without the names that pydantic gives to a union's members."""
    path = []
    for step in location[:-1] if keep_last else location:
        if step in value if isinstance(value, dict) else isinstance(step, int):
            value = value[step]
            path.append(str(step)[:100])
    return [*path, str(location[-1])] if keep_last else path
