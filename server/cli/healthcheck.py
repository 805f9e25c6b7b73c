"""A container's health check: `python -m nibble.server.cli.healthcheck [PID]` exits 0 if healthy.

It reads the address from the command line of the `nibble serve` at or under PID (default 1),
so it follows the user's --host, --port, --config and TLS options.
"""

import argparse
import contextlib
import http.client
import itertools
import ssl
import sys
from pathlib import Path

import psutil

from nibble.engine.errors import NibbleError
from nibble.server.cli.flags import parse
from nibble.server.cli.main import COMMANDS
from nibble.server.config import ServerConfig

_TIMEOUT_SECONDS = 10
_LOOPBACK = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}


def check(pid: int) -> None:
    process, arguments = _find_server(psutil.Process(pid))
    with contextlib.chdir(process.cwd()):  # --config may be a relative path
        args = parse(argparse.ArgumentParser("nibble serve"), arguments)
    if args.engine.node_rank > 0:  # Such a host serves no HTTP, and exits when its ranks fail.
        return
    port = args.server.port or _listening_port(process)
    with contextlib.closing(_connection(args.server, port)) as connection:
        connection.connect()
        if args.server.ssl_cert_reqs == ssl.CERT_REQUIRED:  # We have no client certificate.
            return
        connection.request("GET", "/health")
        if (status := connection.getresponse().status) != 200:
            raise NibbleError(f"/health answered {status}")


def _find_server(root: psutil.Process) -> tuple[psutil.Process, list[str]]:
    """Return the innermost server process and its flags. An init process repeats its command."""
    for process in reversed([root, *root.children(recursive=True)]):
        with contextlib.suppress(psutil.Error):
            if (arguments := _serve_arguments(process.cmdline())) is not None:
                return process, arguments
    raise NibbleError(f"process {root.pid} is not `nibble serve` and has not started it")


def _serve_arguments(words: list[str]) -> list[str] | None:
    """Return what follows `nibble serve`, `vllm serve` or `python -m nibble.server`, or None."""
    for index, (word, following) in enumerate(itertools.pairwise(words), 1):
        is_module = word.removeprefix("-m") == "nibble.server"
        if following == "serve" and (is_module or Path(word).stem in ("nibble", "vllm")):
            return words[index + 1 :]
        if is_module and following not in COMMANDS:
            return words[index:]
    return None


def _listening_port(process: psutil.Process) -> int:
    for connection in process.net_connections("tcp"):
        if connection.status == psutil.CONN_LISTEN:
            return connection.laddr.port
    raise NibbleError("the server does not listen yet")


def _connection(config: ServerConfig, port: int) -> http.client.HTTPConnection:
    host = config.host.strip("[]")
    host = _LOOPBACK.get(host, host)
    if not config.ssl_certfile or config.ssl_cert_reqs == ssl.CERT_REQUIRED:
        return http.client.HTTPConnection(host, port, timeout=_TIMEOUT_SECONDS)
    # The certificate is for the server's public name, and nothing secret is sent.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return http.client.HTTPSConnection(host, port, timeout=_TIMEOUT_SECONDS, context=context)


def main(pid: int = 1) -> int:
    try:
        check(pid)
    except (NibbleError, OSError, psutil.Error, http.client.HTTPException) as error:
        print(f"unhealthy: {error}")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:2])))
