"""The `main` of one of several API servers. `api_servers.py` starts it, with its sockets."""

import contextlib
import json
import logging
import signal
import socket
import sys
from typing import cast

from nibble.engine import log
from nibble.engine.config import EngineConfig
from nibble.engine.errors import NibbleError
from nibble.engine.frontend.client import Client
from nibble.engine.frontend.hub import HubHandle
from nibble.engine.ipc.channel import Channel
from nibble.engine.ipc.protocol import Ready
from nibble.engine.ipc.rpc import Proxy, serve_calls
from nibble.server.cli.api_servers import Links
from nibble.server.cli.startup_log import log_resolved
from nibble.server.config import ServerConfig
from nibble.server.http.uvicorn_server import Server, tune_interpreter
from nibble.server.serving.response_store import Entries
from nibble.server.serving.shared import Shared


def main() -> None:
    listener, *descriptors = map(int, sys.argv[1:])
    links = Links(*map(Channel.inherit, descriptors))
    with socket.socket(fileno=listener) as sock, contextlib.suppress(EOFError):
        sock.set_inheritable(False)
        try:
            _serve(links, sock)
        except NibbleError as error:  # The main process reports it, once.
            links.control.send(str(error).encode(errors="backslashreplace").decode())


def _serve(links: Links, sock: socket.socket) -> None:
    class Engine(HubHandle):
        def wait_ready(self) -> Ready:
            links.control.send(None)
            return super().wait_ready()

    class ApiServer(Server):
        def announce(self, sock: socket.socket) -> None:
            logging.disable(logging.NOTSET)
            links.control.send(None)

    index, log_level, options = links.control.receive()
    log.configure(level=log_level)
    if index:  # The first one says all that there is to say about their start-up.
        logging.disable(logging.WARNING)
    engine_options, server_options = json.loads(options)
    engine_options["seed"] ^= index  # Otherwise the servers' first requests would sample alike.
    client = Client(EngineConfig(**engine_options), Engine(links.hub))
    log_resolved(client)
    shared = Shared(cast(Entries, Proxy(links.responses)), Proxy(links.exposition).exposition)
    server = ApiServer(client, ServerConfig(**server_options), shared)
    serve_calls(links.snapshots, server.app.state.metrics)
    tune_interpreter()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, server.handle_exit)
    links.control.send(None)
    links.control.receive()
    server.run([sock])


if __name__ == "__main__":
    main()
