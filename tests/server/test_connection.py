"""Request headers, and connections that stay idle."""

import contextlib
import socket
import time

import pytest

from benchmarks.lib.live_server import until
from nibble.server.config import MAX_HEAD_BYTES
from tests.server.servers import read_all

LINE = b"POST /v1/completions HTTP/1.1\r\n"


def connect(served):
    return socket.create_connection(("127.0.0.1", served.port), timeout=60)


def test_an_offer_of_http_2_as_java_makes_it_keeps_the_body(served):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "HTTP2-Settings": "AAEA", "Upgrade": "h2c"}
    for _ in range(2):  # on one connection
        response = served.http.post("/v1/completions", json={"prompt": "Hi"}, headers=offer)
        assert response.json()["choices"][0]["text"] == "Hello!"


def test_an_upgrade_header_keeps_the_body_wherever_the_reads_are_cut(served):
    body = b'{"prompt": "Hi",\r\n\r\n"max_tokens": 9}'
    offer = b"Connection: Upgrade, close\r\nUpgrade: h2c\r\n\r\n"
    request = LINE + b"content-length: %d\r\n" % len(body) + offer + body
    for cut in [len(LINE), *range(request.index(b"close"), request.index(body) + 1)]:
        sock = connect(served)
        sock.sendall(request[:cut])
        time.sleep(0.005)
        sock.sendall(request[cut:])
        assert "Hello!" in read_all(sock)


def test_headers_without_end_are_cut_off(served):
    with connect(served) as sock, pytest.raises(ConnectionError):
        sock.sendall(LINE + b"cookie: " + b"x" * 2**26)


def test_the_limit_on_headers_is_each_requests_own_and_spares_the_body(served):
    large = {"cookie": "x" * (MAX_HEAD_BYTES // 2)}
    body = {"prompt": "Hi", "padding": "x" * 4 * MAX_HEAD_BYTES}
    for _ in range(3):
        assert served.http.post("/v1/completions", json=body, headers=large).status_code == 200


def test_an_idle_connection_is_closed_but_not_one_that_waits_for_its_response(serve, monkeypatch):
    monkeypatch.setattr("nibble.server.http.uvicorn_server._KEEP_ALIVE_SECONDS", 0.5)
    served = serve()
    served.engine.running.clear()
    waiting = served.send("/v1/completions", prompt="Hi")
    until(lambda: served.engine.open)
    with contextlib.ExitStack() as stack:
        idle, partial = (stack.enter_context(connect(served)) for _ in range(2))
        partial.sendall(LINE + b"host")
        assert idle.recv(1) == partial.recv(1) == b""
    served.engine.running.set()
    assert "Hello!" in read_all(waiting)
