"""The life of `nibble serve`: take the port, load the model, serve, and stop."""

import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal
import socket
import ssl
import sys
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import uvicorn

from nibble.engine import log
from nibble.engine.client import Client
from nibble.engine.errors import ConfigError
from nibble.engine.process import EngineProcess
from nibble.server.config import ServerConfig
from nibble.server.connection import Connection
from nibble.server.flags import Launch

logger = logging.getLogger(__name__)

_BACKLOG = 4096
_KEEP_ALIVE_SECONDS = 120  # longer than clients and proxies keep theirs, so that they close first
_LAST_WORDS_SECONDS = 1.0  # for errors to reach the clients of an engine that has stopped


def run(launch: Launch) -> int:
    log.configure()
    for warning in launch.warnings:
        logger.warning(warning)
    if launch.hf_token:
        os.environ["HF_TOKEN"] = launch.hf_token
    # Until there are requests to drain, a signal only has to unwind to the engine's `close`.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    if launch.engine.node_rank > 0:
        with contextlib.closing(EngineProcess(launch.engine)) as engine:
            engine.wait()
        return 0

    _check_certificates(launch.server)
    _allow_many_connections()
    with bind(launch.server) as sock, contextlib.closing(EngineProcess(launch.engine)) as engine:
        import nibble.server.app  # noqa: F401  # takes a second, which the engine spends loading

        client = Client(launch.engine, engine)
        server = Server(client, launch.server)
        gc.freeze()  # or each full collection walks all of transformers, and every stream waits
        sys.setswitchinterval(0.001)  # a thread busy with a template gives way to the streams
        server.run([sock])
        if client.failure:
            raise client.failure
    return 0


def bind(config: ServerConfig) -> socket.socket:
    """A socket that holds the address but refuses connections until the model is ready."""
    with _address_errors(config):
        family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
        sock = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        try:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            # The kernel drops a client that has stopped reading, which frees all that it held.
            if hasattr(socket, "TCP_USER_TIMEOUT"):
                with contextlib.suppress(OSError):  # some sandboxes lack it
                    milliseconds = int(config.stall_timeout * 1000)
                    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
            sock.bind((config.host.strip("[]"), config.port))
        except OSError:
            sock.close()
            raise
    return sock


@contextlib.contextmanager
def _address_errors(config: ServerConfig) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(
            f"cannot listen on {config.host} port {config.port}: {error.strerror or error}. "
            "Choose another --host or --port."
        ) from None


def _check_certificates(config: ServerConfig) -> None:
    """uvicorn would only read them once the model has loaded."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        if config.ssl_certfile:
            context.load_cert_chain(config.ssl_certfile, config.ssl_keyfile)
        if config.ssl_ca_certs:
            context.load_verify_locations(config.ssl_ca_certs)
    except OSError as error:
        message = f"--ssl-certfile, --ssl-keyfile or --ssl-ca-certs cannot be loaded: {error}"
        raise ConfigError(message) from None


def _allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))


def _uvicorn_config(app: Callable[..., Any], config: ServerConfig) -> uvicorn.Config:
    settings = uvicorn.Config(
        app,
        lifespan="on",
        http=Connection,
        ws="none",
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        root_path=config.root_path.rstrip("/"),
        log_config=None,
        log_level=config.uvicorn_log_level,
        ssl_keyfile=config.ssl_keyfile,
        ssl_certfile=config.ssl_certfile,
        ssl_ca_certs=config.ssl_ca_certs,
        ssl_cert_reqs=config.ssl_cert_reqs,
    )
    errors, requests = logging.getLogger("uvicorn.error"), logging.getLogger("uvicorn.access")
    errors.handlers = requests.handlers = list(logging.getLogger("nibble").handlers)
    requests.disabled = config.disable_uvicorn_access_log
    if errors.level == logging.INFO:  # at which it narrates its own start and stop
        errors.setLevel(logging.WARNING)
    return settings


class Server(uvicorn.Server):
    """Stops on a signal, once open requests have had their time, and when the engine fails."""

    def __init__(self, client: Client, config: ServerConfig) -> None:
        from nibble.server.app import create_app

        super().__init__(_uvicorn_config(create_app(client, config), config))
        self._client, self._options = client, config
        self._hurry = False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets
        with _address_errors(self._options):  # two servers that load at once can both bind it
            sockets[0].listen(_BACKLOG)
        await super().startup(sockets)
        host, port = sockets[0].getsockname()[:2]
        scheme = "https" if self._options.ssl_certfile else "http"
        address = f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"
        logger.info("Serving %s at %s", self._client.config.model, address)

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._client.failure is not None

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._hurry |= self.should_exit and sig == signal.SIGINT
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        patience = self._options.shutdown_timeout
        if self._client.num_open:
            logger.info("Stopping: open requests have %g s. Ctrl-C ends them now.", patience)
        deadline = time.monotonic() + patience
        closing = asyncio.create_task(super().shutdown(sockets))
        while not (closing.done() or self._hurry or self._client.failure):
            if time.monotonic() >= deadline:
                break
            await asyncio.wait([closing], timeout=0.1)
        await asyncio.to_thread(self._client.close)  # requests that are still open get an error
        await asyncio.wait([closing], timeout=_LAST_WORDS_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        for task in self.server_state.tasks:
            task.cancel()
        await closing
