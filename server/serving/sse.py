"""Encodes JSON responses and server-sent events (SSE).

The output is ASCII: clients that split a stream with `splitlines` would cut an event at U+2028.
"""

import json
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

DONE = "data: [DONE]\n\n"


def json_response(
    body: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(to_json(body), status, headers, "application/json")


def sse_data(payload: dict[str, Any]) -> str:
    return f"data: {to_json(payload)}\n\n"


def sse_event(kind: str, **fields: Any) -> str:
    return f"event: {kind}\n{sse_data({'type': kind, **fields})}"
