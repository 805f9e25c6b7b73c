"""The containers' health check, on a stand-in process with the server's command line."""

import argparse
import contextlib
import shutil
import socket
import ssl
import subprocess
import sys

import pytest

from nibble.engine.errors import EngineError
from nibble.server.cli import healthcheck
from nibble.server.cli.flags import parse
from nibble.server.serving.service import Service
from tests.server.servers import stub_server

WAIT = "print(flush=True); import sys; sys.stdin.read()"
START_AND_WAIT = (
    f"import subprocess, sys; subprocess.run([sys.executable, '-c', {WAIT!r}, *sys.argv[1:]])"
)


@pytest.fixture
def check(tmp_path):
    def status(*flags, program=WAIT, name="/opt/venv/bin/nibble serve"):
        command = [sys.executable, "-c", program, *name.split(), "model", *map(str, flags)]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, cwd=tmp_path, stdin=pipe, stdout=pipe) as process:
            process.stdout.readline()
            return healthcheck.main(process.pid)

    return status


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with stub_server(tmp_path_factory.mktemp("model"), api_key=["key"]) as served:
        yield served


def test_the_images_host_is_only_a_default(monkeypatch, tmp_path):
    def host(*flags):
        return parse(argparse.ArgumentParser(), ["model", *flags]).server.host

    (tmp_path / "own.yaml").write_text("host: 127.0.0.3")
    monkeypatch.setenv("NIBBLE_HOST", "0.0.0.0")
    assert host() == "0.0.0.0"
    assert host("--host", "127.0.0.2") == "127.0.0.2"
    assert host("--config", str(tmp_path / "own.yaml")) == "127.0.0.3"


def test_it_follows_the_users_port_however_that_is_given(check, served, tmp_path):
    (tmp_path / "own.yaml").write_text(f"port: {served.port}")
    assert check("--host", "0.0.0.0", "--port", served.port, "--api-key", "key") == 0
    assert check(f"--port={served.port}", program=START_AND_WAIT) == 0
    assert check("--config", "own.yaml") == 0


def test_it_follows_the_users_host(check, tmp_path):
    with stub_server(tmp_path, host="127.0.0.2") as served:
        assert check("--host", "127.0.0.2", "--port", served.port) == 0


def test_a_server_that_still_loads_is_unhealthy(check, capsys):
    with contextlib.closing(socket.socket()) as sock:
        sock.bind(("127.0.0.1", 0))
        assert check("--port", sock.getsockname()[1]) == 1
    assert "refused" in capsys.readouterr().out
    assert check("--port", 0) == 1
    assert "does not listen yet" in capsys.readouterr().out


def test_a_server_whose_engine_failed_is_unhealthy(check, served, monkeypatch, capsys):
    def fail(self):
        raise EngineError("rank 0 died")

    monkeypatch.setattr(Service, "check_health", fail)
    assert check("--port", served.port) == 1
    assert "/health answered 5" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["-m nibble.server", "-mnibble.server serve", "/bin/vllm serve"])
def test_it_finds_the_server_under_each_name_of_its_command(check, served, name):
    assert check("--port", served.port, name=name) == 0


@pytest.mark.parametrize("name", ["other serve", "-m nibble.server bench"])
def test_a_container_without_a_server_is_unhealthy(check, capsys, name):
    assert check(name=name) == 1
    assert "is not `nibble serve`" in capsys.readouterr().out


def test_a_host_without_http_is_healthy_while_it_runs(check):
    assert check("-tp", 2, "--nnodes", 2, "--node-rank", 1, "--port", 0) == 0


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not on PATH")
@pytest.mark.parametrize("client_certificates", [ssl.CERT_NONE, ssl.CERT_REQUIRED])
def test_it_passes_under_tls(check, tmp_path, client_certificates):
    pem = str(tmp_path / "server.pem")
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=example.invalid"
    made = subprocess.check_output([*request.split(), "-keyout", "-"], stderr=subprocess.DEVNULL)
    (tmp_path / "server.pem").write_bytes(made)
    options = {"ssl_certfile": pem, "ssl_ca_certs": pem, "ssl_cert_reqs": client_certificates}
    with stub_server(tmp_path, **options) as served:
        flags = ["--ssl-certfile", pem, "--ssl-cert-reqs", int(client_certificates)]
        assert check("--port", served.port, *flags) == 0
        assert check("--port", served.port) == 1
