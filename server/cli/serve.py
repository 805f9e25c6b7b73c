"""Runs `nibble serve`: binds the port, starts the engine, serves, and shuts down."""

import contextlib
import resource
import ssl
from collections.abc import Iterator
from typing import TypeVar

from nibble.engine.config import EngineConfig
from nibble.engine.distributed.cores import usable_cores
from nibble.engine.errors import ConfigError, NibbleError
from nibble.engine.frontend.replicas import EngineHandle, launch_engine
from nibble.engine.launcher.process import EngineProcess
from nibble.engine.launcher.signals import SignalWatcher, cleanup_on_signal
from nibble.server.cli.explain import advise_offloading
from nibble.server.cli.flags import ServeArgs
from nibble.server.cli.startup_log import log_options, log_resolved
from nibble.server.config import ServerConfig
from nibble.server.http.address import bind, warn_if_exposed

Engine = TypeVar("Engine", bound=EngineHandle)


def run(args: ServeArgs, signals: SignalWatcher) -> int:
    log_options(args)
    if args.engine.node_rank > 0:
        with _running(EngineProcess(args.engine)) as ranks:
            ranks.wait()
        return 0

    _check_certificates(args.server)
    _raise_open_file_limit()
    with bind(args.server) as sock, contextlib.ExitStack() as stack:
        warn_if_exposed(args.server, sock.getsockname()[0])
        engine = stack.enter_context(_running(launch_engine(args.engine)))
        if (count := _count_api_servers(args)) > 1:
            from nibble.server.cli import api_servers

            with _advising_offload(args.engine):
                api_servers.serve(args, count, engine, sock, signals)
            return 0
        # These imports take a second or two, so they overlap the engine's start-up.
        from nibble.engine.frontend.client import Client
        from nibble.server.http.uvicorn_server import Server, tune_interpreter

        with _advising_offload(args.engine):
            client = Client(args.engine, engine)
        log_resolved(client)
        server = Server(client, args.server)
        tune_interpreter()
        signals.hand_over(server.handle_exit)  # From here on there are requests to drain.
        server.run([sock])
        if client.failure:
            raise client.failure
    return 0


def _count_api_servers(args: ServeArgs) -> int:
    """By default each replica gets one, as in vLLM, as far as the ranks leave cores for them."""
    spare_cores = usable_cores() - len(args.engine.local_ranks)
    return args.server.api_server_count or min(args.engine.data_parallel_size, spare_cores)


@contextlib.contextmanager
def _running(engine: Engine) -> Iterator[Engine]:
    with cleanup_on_signal(engine.close), contextlib.closing(engine):
        yield engine


@contextlib.contextmanager
def _advising_offload(config: EngineConfig) -> Iterator[None]:
    """Add the size that would do to an error that suggests --cpu-offload-gb."""
    try:
        yield
    except NibbleError as error:
        if "--cpu-offload-gb" in str(error) and (advice := advise_offloading(config)):
            error.args = (f"{error}\nBy an estimate, {advice}",)
        raise


def _check_certificates(config: ServerConfig) -> None:
    """Load the TLS files now. uvicorn would only do so after the model has loaded."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        if config.ssl_certfile:
            context.load_cert_chain(config.ssl_certfile, config.ssl_keyfile)
        if config.ssl_ca_certs:
            context.load_verify_locations(config.ssl_ca_certs)
    except OSError as error:
        message = f"--ssl-certfile, --ssl-keyfile or --ssl-ca-certs cannot be loaded: {error}"
        raise ConfigError(message) from None


def _raise_open_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
