"""Binds the server's socket before the model loads, so that a busy port fails at once."""

import contextlib
import socket
from collections.abc import Iterator

from nibble.engine.errors import ConfigError
from nibble.server.config import ServerConfig


def bind(config: ServerConfig) -> socket.socket:
    """Return a bound socket. It refuses connections until the server calls `listen` on it."""
    with address_errors(config):
        family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
        sock = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        try:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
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
