"""JSON for the wire, whole and as server-sent events.

It is ASCII: clients that split a stream with `splitlines` would cut a frame at a raw U+2028.
"""

import json
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

DONE = "data: [DONE]\n\n"


def json_response(
    body: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(encode(body), status, headers, "application/json")


def data(payload: dict[str, Any]) -> str:
    return f"data: {encode(payload)}\n\n"


def event(kind: str, **fields: Any) -> str:
    return f"event: {kind}\n{data({'type': kind, **fields})}"
