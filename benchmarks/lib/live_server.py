"""Starts `nibble serve` on a free loopback port, and calls it."""

import contextlib
import json
import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import anthropic
import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

MODEL = "tiny"
ADDRESS_SPACE_BYTES = 8 * 2**30  # the `ulimit_v` of the checks that cap memory
HI = [{"role": "user", "content": "Hi"}]
WEATHER = {
    "name": "weather",
    "description": "The weather in a city",
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": ["Oslo", "Rome"]}},
        "required": ["city"],
        "additionalProperties": False,
    },
}


def until(condition: Callable[[], Any], seconds: float = 60) -> Any:
    """Poll a condition until it is true, and return its value."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


class Served:
    """Clients for a server on a loopback port."""

    def __init__(self, port: int) -> None:
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        # Building the default TLS context takes longer than most tests do.
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False, verify=False)

    def post(self, path: str, **body: Any) -> httpx.Response:
        return self.http.post(path, content=json.dumps(body))

    def complete(self, prompt: Any = "Hi", **body: Any) -> httpx.Response:
        return self.post("/v1/completions", prompt=prompt, **body)

    def chat(self, messages: Any = HI, **body: Any) -> httpx.Response:
        return self.post("/v1/chat/completions", messages=messages, **body)

    def openai(self, key: str = "none") -> openai.OpenAI:
        direct = openai.DefaultHttpxClient(trust_env=False, verify=False)
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key, max_retries=0, http_client=direct
        )

    def anthropic(self, key: str = "none") -> anthropic.Anthropic:
        direct = anthropic.DefaultHttpxClient(trust_env=False, verify=False)
        return anthropic.Anthropic(
            base_url=self.url, api_key=key, max_retries=0, http_client=direct
        )

    def metric(self, name: str, **labels: str) -> float:
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        (value,) = [
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"vllm:{name}" and labels.items() <= sample.labels.items()
        ]
        return value

    def send(self, path: str, **body: Any) -> socket.socket:
        """Send a request on a raw socket, and return that with the response unread."""
        content = json.dumps(body).encode()
        return self.send_bytes(path, len(content), content)

    def send_bytes(self, path: str, length: int, content: bytes) -> socket.socket:
        sock = socket.socket()
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        sock.settimeout(60)
        sock.connect(("127.0.0.1", self.port))
        head = f"POST {path} HTTP/1.1\r\nhost: x\r\nconnection: close\r\ncontent-length: {length}"
        sock.sendall(head.encode() + b"\r\n\r\n" + content)
        return sock


@contextlib.contextmanager
def command(log: Path, *arguments: Any, ulimit_v: int = 0) -> Iterator[subprocess.Popen[bytes]]:
    """Run `nibble serve` as a process that writes to the file `log`. `ulimit_v` is in bytes."""
    with log.open("w") as output:
        argv = [sys.executable, "-m", "nibble.server", *map(str, arguments)]
        if ulimit_v:
            argv = ["sh", "-c", f'ulimit -v {ulimit_v // 1024} && exec "$@"', "sh", *argv]
        process = subprocess.Popen(argv, stdout=output, stderr=output)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(60)
        finally:
            process.kill()


def announced_port(process: subprocess.Popen[bytes], log: Path) -> int:
    """Wait until a server has logged its address."""

    def address() -> re.Match[str] | None:
        assert process.poll() is None, log.read_text()
        return re.search(r"Serving .* at http://127.0.0.1:(\d+)", log.read_text())

    return int(until(address, seconds=500)[1])


@contextlib.contextmanager
def real_server(log: Path, model: str | Path, *flags: Any, ulimit_v: int = 0) -> Iterator[Served]:
    """Start a server and wait until it listens.

    The result also has `process`, and `ranks`, which are psutil's processes.
    """
    flags = ("--port", 0, "--served-model-name", MODEL, *flags)
    with command(log, model, *flags, ulimit_v=ulimit_v) as process:
        served = Served(announced_port(process, log))
        served.process, served.ranks = process, psutil.Process(process.pid).children()
        with served.http:
            yield served
