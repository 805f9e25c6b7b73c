"""The middleware before every route: the API key, the request id, and errors as error objects."""

import hashlib
import hmac
import re
from collections.abc import Sequence

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nibble.server.serving.errors import ApiError, as_api_error

_OPEN_PATHS = ("/health", "/metrics")
_REQUEST_ID = re.compile(rb"[\x20-\x7e]{1,256}")


class Gate:
    def __init__(self, app: ASGIApp, api_keys: Sequence[str]) -> None:
        self._app = app
        self._digests = [_digest(key.strip().encode(errors="surrogateescape")) for key in api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = dict(scope["headers"])
        request_id = _REQUEST_ID.fullmatch(headers.get(b"x-request-id", b""))
        started = False

        async def send_with_id(message: Message) -> None:
            nonlocal started
            if not started and request_id:
                message["headers"] = [*message["headers"], (b"x-request-id", request_id[0])]
            started = True
            await send(message)

        path = scope["path"].removeprefix(scope.get("root_path", ""))
        try:
            if self._digests and path not in _OPEN_PATHS and not self._has_key(headers):
                raise ApiError(401, "Send the server's API key as `Authorization: Bearer KEY`.")
            await self._app(scope, receive, send_with_id)
        except Exception as error:
            if started:
                raise
            await as_api_error(error).response(path)(scope, receive, send_with_id)

    def _has_key(self, headers: dict[bytes, bytes]) -> bool:
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offered = [token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")]
        # Digests have one length, so the time taken tells nothing of a key's.
        digests = [_digest(key.strip()) for key in offered if key.strip()]
        return sum(hmac.compare_digest(one, key) for one in digests for key in self._digests) > 0


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
