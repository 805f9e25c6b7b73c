"""The uvicorn server: its settings, its start-up and its graceful shutdown."""

import asyncio
import gc
import logging
import signal
import socket
import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

import uvicorn

from nibble.engine.frontend.client import Client
from nibble.server.config import ServerConfig
from nibble.server.http.address import address_errors, url_of
from nibble.server.http.app import create_app
from nibble.server.http.protocol import HttpProtocol
from nibble.server.serving.request_pool import ignore_lost_interrupts
from nibble.server.serving.shared import Shared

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


def tune_interpreter() -> None:
    """Prepare this process for serving. Call it once everything is imported and built."""
    gc.freeze()  # Otherwise each full collection walks every library while streams wait.
    sys.setswitchinterval(0.001)  # A thread that renders a template yields the GIL sooner.
    sys.unraisablehook = ignore_lost_interrupts


class Server(uvicorn.Server):
    """Shuts down when the engine fails, or on a signal after draining the open requests."""

    def __init__(self, client: Client, config: ServerConfig, shared: Shared | None = None) -> None:
        self.app = create_app(client, config, shared)
        super().__init__(_uvicorn_config(self.app, config))
        self._client, self._options = client, config
        self._skip_drain = False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets
        with address_errors(self._options):  # two servers that load at once can both bind it
            sockets[0].listen(_BACKLOG)
        await super().startup(sockets)
        self.announce(sockets[0])

    def announce(self, sock: socket.socket) -> None:
        logger.info("Serving %s at %s", self._client.config.model, url_of(self._options, sock))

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
