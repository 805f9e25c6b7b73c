"""Binds the server's socket before the model loads, so that a busy port fails at once."""

import contextlib
import ipaddress
import logging
import socket
import ssl
from collections.abc import Iterator

from nibble.engine.errors import ConfigError
from nibble.server.config import ServerConfig

logger = logging.getLogger(__name__)


def bind(config: ServerConfig, shared: bool = False) -> socket.socket:
    """Return a bound socket. It refuses connections until the server calls `listen` on it.

    Several `shared` sockets can listen on one port.
    """
    with address_errors(config):
        family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
        sock = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        try:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if shared:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            # Linux then drops a client that has stopped reading, which aborts its request.
            if hasattr(socket, "TCP_USER_TIMEOUT"):
                with contextlib.suppress(OSError):  # some sandboxes lack it
                    milliseconds = int(config.stall_timeout * 1000)
                    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
            sock.bind((config.host.strip("[]"), config.port))
        except OSError:
            sock.close()
            raise
    return sock


def url_of(config: ServerConfig, sock: socket.socket) -> str:
    host, port = sock.getsockname()[:2]
    scheme = "https" if config.ssl_certfile else "http"
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"


def warn_if_exposed(config: ServerConfig, bound_address: str) -> None:
    """Warn if other machines can reach the server, and it asks them for no key or certificate."""
    needs_certificate = config.ssl_certfile and config.ssl_cert_reqs == ssl.CERT_REQUIRED
    if not (config.api_key or needs_certificate or ipaddress.ip_address(bound_address).is_loopback):
        logger.warning(
            "The server listens on %s with no API key, so anyone who can reach it can use it. "
            "Set --api-key or VLLM_API_KEY, or use --host 127.0.0.1.",
            bound_address,
        )


@contextlib.contextmanager
def address_errors(config: ServerConfig) -> Iterator[None]:
    """Turn a failure to bind or listen into an error that names the flags to change."""
    try:
        yield
    except OSError as error:
        raise ConfigError(
            f"cannot listen on {config.host} port {config.port}: {error.strerror or error}. "
            "Choose another --host or --port."
        ) from None
