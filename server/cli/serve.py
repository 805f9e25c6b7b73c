"""The life of `nibble serve`: take the port, load the model, serve, and stop."""

import contextlib
import gc
import logging
import os
import resource
import ssl
import sys
from collections.abc import Iterator

from nibble.engine import log
from nibble.engine.config import EngineConfig
from nibble.engine.errors import ConfigError
from nibble.engine.launcher.process import EngineProcess
from nibble.engine.launcher.signals import SignalWatcher, cleanup_on_signal
from nibble.server.cli.flags import Launch
from nibble.server.config import ServerConfig
from nibble.server.http.address import bind

logger = logging.getLogger(__name__)


def run(launch: Launch, signals: SignalWatcher) -> int:
    log.configure()
    for warning in launch.warnings:
        logger.warning(warning)
    if launch.hf_token:
        os.environ["HF_TOKEN"] = launch.hf_token
    if launch.engine.node_rank > 0:
        with _running_engine(launch.engine) as engine:
            engine.wait()
        return 0

    _check_certificates(launch.server)
    _allow_many_connections()
    with bind(launch.server) as sock, _running_engine(launch.engine) as engine:
        # These take a second or two, which the engine spends starting.
        from nibble.engine.frontend.client import Client
        from nibble.server.http.uvicorn_server import Server

        client = Client(launch.engine, engine)
        server = Server(client, launch.server)
        gc.freeze()  # or each full collection walks every library, and every stream waits
        sys.setswitchinterval(0.001)  # a thread busy with a template gives way to the streams
        signals.hand_over(server.handle_exit)  # From here on there are requests to drain.
        server.run([sock])
        if client.failure:
            raise client.failure
    return 0


@contextlib.contextmanager
def _running_engine(config: EngineConfig) -> Iterator[EngineProcess]:
    engine = EngineProcess(config)
    with cleanup_on_signal(engine.close), contextlib.closing(engine):
        yield engine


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
