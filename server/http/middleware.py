"""ASGI middleware for every route: the API key, and exceptions as the API's error objects."""

import hashlib
import hmac
from collections.abc import Sequence

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nibble.server.serving.errors import ApiError, as_api_error

_UNAUTHENTICATED_PATHS = ("/health", "/metrics")


def route_path(scope: Scope) -> str:
    """Return a request's path without the prefix that --root-path adds."""
    return scope["path"].removeprefix(scope.get("root_path", ""))


class AuthMiddleware:
    """Refuses a request that has none of the API keys, unless it is for /health or /metrics."""

    def __init__(self, app: ASGIApp, api_keys: Sequence[str]) -> None:
        self._app = app
        self._digests = [_digest(key.strip().encode(errors="surrogateescape")) for key in api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        guarded = scope["type"] == "http" and route_path(scope) not in _UNAUTHENTICATED_PATHS
        if self._digests and guarded and not self._has_key(dict(scope["headers"])):
            raise ApiError(401, "Send the server's API key as `Authorization: Bearer KEY`.")
        await self._app(scope, receive, send)

    def _has_key(self, headers: dict[bytes, bytes]) -> bool:
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offered = [token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")]
        # Digests all have one length, so the comparison's time does not reveal a key's length.
        digests = [_digest(key.strip()) for key in offered if key.strip()]
        return sum(hmac.compare_digest(one, key) for one in digests for key in self._digests) > 0


class ErrorMiddleware:
    """Answers an exception with an error object, unless the response has already started."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started = False

        async def tracked_send(message: Message) -> None:
            nonlocal started
            started = True
            await send(message)

        try:
            await self._app(scope, receive, tracked_send)
        except Exception as error:
            if started:
                raise
            await as_api_error(error).response(route_path(scope))(scope, receive, tracked_send)


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
