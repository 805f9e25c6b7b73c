"""The uvicorn server: its settings, its start-up and its graceful shutdown."""

import asyncio
import logging
import signal
import socket
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

import uvicorn

from nibble.engine.frontend.client import Client
from nibble.server.config import ServerConfig
from nibble.server.http.address import address_errors
from nibble.server.http.app import create_app
from nibble.server.http.protocol import HttpProtocol

logger = logging.getLogger(__name__)

_BACKLOG = 4096
_KEEP_ALIVE_SECONDS = 120  # longer than clients and proxies keep theirs, so that they close first
_ERROR_FLUSH_SECONDS = 1.0  # for errors to reach the clients of an engine that has stopped


def _uvicorn_config(app: Callable[..., Any], config: ServerConfig) -> uvicorn.Config:
    settings = uvicorn.Config(
        app,
        lifespan="on",
        http=HttpProtocol,
        ws="none",
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        root_path=config.root_path.rstrip("/"),
        log_config=None,
        access_log=False,
        log_level=config.uvicorn_log_level,
        ssl_keyfile=config.ssl_keyfile,
        ssl_certfile=config.ssl_certfile,
        ssl_ca_certs=config.ssl_ca_certs,
        ssl_cert_reqs=config.ssl_cert_reqs,
    )
    logging.getLogger("uvicorn.access").disabled = True  # AccessLogMiddleware writes that log.
    errors = logging.getLogger("uvicorn.error")
    errors.handlers = list(logging.getLogger("nibble").handlers)
    if errors.level == logging.INFO:  # At this level uvicorn logs each stage of its start and stop.
        errors.setLevel(logging.WARNING)
    return settings


class Server(uvicorn.Server):
    """Shuts down when the engine fails, or on a signal after draining the open requests."""

    def __init__(self, client: Client, config: ServerConfig) -> None:
        super().__init__(_uvicorn_config(create_app(client, config), config))
        self._client, self._options = client, config
        self._skip_drain = False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets
        with address_errors(self._options):  # two servers that load at once can both bind it
            sockets[0].listen(_BACKLOG)
        await super().startup(sockets)
        host, port = sockets[0].getsockname()[:2]
        scheme = "https" if self._options.ssl_certfile else "http"
        address = f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"
        logger.info("Serving %s at %s", self._client.config.model, address)

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._client.failure is not None

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._skip_drain |= self.should_exit and sig == signal.SIGINT
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        timeout = self._options.shutdown_timeout
        if self._client.num_unfinished:
            logger.info("Stopping: open requests have %g s. Ctrl-C ends them now.", timeout)
        deadline = time.monotonic() + timeout
        closing = asyncio.create_task(super().shutdown(sockets))
        while not (closing.done() or self._skip_drain or self._client.failure):
            if time.monotonic() >= deadline:
                break
            await asyncio.wait([closing], timeout=0.1)
        await asyncio.to_thread(self._client.close)  # requests that are still open get an error
        await asyncio.wait([closing], timeout=_ERROR_FLUSH_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        for task in self.server_state.tasks:
            task.cancel()
        await closing
