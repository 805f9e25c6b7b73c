"""Turns any exception into an HTTP status and the error object of the API that was called."""

import logging
import traceback
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from nibble.engine.errors import EngineError, NibbleError, RequestError
from nibble.server.serving.sse import json_response

logger = logging.getLogger(__name__)

CLIENT_CLOSED_REQUEST = 499  # nginx's status for a client that left before any response

# For each status, the error's type in vLLM's API and in Anthropic's.
_TYPES = {
    400: ("BadRequestError", "invalid_request_error"),
    401: ("AuthenticationError", "authentication_error"),
    404: ("NotFoundError", "not_found_error"),
    413: ("RequestTooLargeError", "request_too_large"),
    429: ("RateLimitError", "rate_limit_error"),
    500: ("InternalServerError", "api_error"),
    503: ("ServiceUnavailableError", "api_error"),
}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class ApiError(NibbleError):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param = status, param
        self.headers = dict(_HEADERS.get(status, {}))

    def for_openai(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, _TYPES[400])[0]
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.status}
        return {"error": error}

    def for_anthropic(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, _TYPES[400])[1]
        return {"type": "error", "error": {"type": kind, "message": str(self)}}

    def response(self, path: str) -> Response:
        body = self.for_anthropic() if "/v1/messages" in path else self.for_openai()
        return json_response(body, self.status, self.headers)


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RequestError):
        return ApiError(400, str(error), error.param)
    if isinstance(error, NibbleError):
        return ApiError(503 if isinstance(error, EngineError) else 500, str(error))
    if isinstance(error, HTTPException):
        converted = ApiError(error.status_code, error.detail)
        converted.headers.update(error.headers or {})
        return converted
    # An exception's own text may quote a prompt, so the log gets only where it was raised.
    where = "".join(traceback.format_tb(error.__traceback__))
    logger.error("A request failed with %s\n%s", type(error).__name__, where)
    return ApiError(500, f"The server failed on this request ({type(error).__name__}).")
