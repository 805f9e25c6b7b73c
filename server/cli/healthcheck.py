"""A container's health check: `python -m nibble.server.cli.healthcheck [PID]` exits 0 if healthy.

It reads the address from the command line of the `nibble serve` at or under PID (default 1),
so it follows the user's --host, --port, --config and TLS options.
"""

import argparse
import contextlib
import http.client
import ssl
import sys
from pathlib import Path

import psutil

from nibble.engine.errors import NibbleError
from nibble.server.cli.flags import parse
from nibble.server.config import ServerConfig

_SECONDS = 10
_LOOPBACK = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}


def check(pid: int) -> None:
    process, arguments = _find_server(psutil.Process(pid))
    with contextlib.chdir(process.cwd()):  # --config may be a relative path
        launch = parse(argparse.ArgumentParser("nibble serve"), arguments)
    if launch.engine.node_rank > 0:  # such a host has no HTTP, and exits when its ranks fail
        return
    port = launch.server.port or _listening_port(process)
    with contextlib.closing(_connection(launch.server, port)) as connection:
        connection.connect()
        if launch.server.ssl_cert_reqs == ssl.CERT_REQUIRED:  # and we have no certificate
            return
        connection.request("GET", "/health")
        if (status := connection.getresponse().status) != 200:
            raise NibbleError(f"/health answered {status}")


def _find_server(root: psutil.Process) -> tuple[psutil.Process, list[str]]:
    """The innermost one: an init process has the same words on its command line."""
    for process in reversed([root, *root.children(recursive=True)]):
        with contextlib.suppress(psutil.Error):
            words = process.cmdline()
            for index, word in enumerate(words[1:]):
                if word == "serve" and Path(words[index]).stem == "nibble":
                    return process, words[index + 2 :]
    raise NibbleError(f"process {root.pid} is not `nibble serve` and has not started it")


def _listening_port(process: psutil.Process) -> int:
    for connection in process.net_connections("tcp"):
        if connection.status == psutil.CONN_LISTEN:
            return connection.laddr.port
    raise NibbleError("the server does not listen yet")


def _connection(config: ServerConfig, port: int) -> http.client.HTTPConnection:
    host = config.host.strip("[]")
    host = _LOOPBACK.get(host, host)
    if not config.ssl_certfile or config.ssl_cert_reqs == ssl.CERT_REQUIRED:
        return http.client.HTTPConnection(host, port, timeout=_SECONDS)
    # The certificate is for the server's public name, and nothing secret is sent.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return http.client.HTTPSConnection(host, port, timeout=_SECONDS, context=context)


def main(pid: int = 1) -> int:
    try:
        check(pid)
    except (NibbleError, OSError, psutil.Error, http.client.HTTPException) as error:
        print(f"unhealthy: {error}")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:2])))
