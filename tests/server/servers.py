"""Servers on a free loopback port: one in a thread before a stub engine, or the real command."""

import contextlib
import json
import re
import socket
import subprocess
import sys
import threading
import time

import anthropic
import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from nibble.server import address, listener
from nibble.server.config import ServerConfig
from tests.stub import stub_client
from tests.tiny import CHAT_TEMPLATE

MODEL = "tiny"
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
# Its comment is what picks the parsers; its first lines show what the template was given.
AGENT_TEMPLATE = (
    "{# <think> </think> <tool_call> #}"
    "{% if tools %}tools={{ tools | tojson }}\n{% endif %}"
    "{% if enable_thinking is defined %}thinking={{ enable_thinking }}\n{% endif %}"
    "{% if reasoning_effort is defined %}effort={{ reasoning_effort }}\n{% endif %}"
    "{% for m in messages %}"
    "{% if m.reasoning %}thought={{ m.reasoning }}\n{% endif %}"
    "{% for call in m.tool_calls %}call={{ call.id }}:{{ call.function | tojson }}\n{% endfor %}"
    "{% if m.tool_call_id %}result={{ m.tool_call_id }}\n{% endif %}"
    "{% endfor %}" + CHAT_TEMPLATE
)
AGENT_REPLY = (
    "<think>\nTwo cities.\n</think>\n\nLooking.\n"
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call>'
)


def until(condition, seconds=60):
    """Wait for something that another thread or process brings about, and return it."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


def frames(response):
    """The JSON of each frame, read as strictly as the strictest load tester does."""
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    *found, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(frame.startswith("data: {") and len(frame.splitlines()) == 1 for frame in found)
    return [json.loads(frame.removeprefix("data: ")) for frame in found]


class Served:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        # Building the default TLS context takes longer than most tests do.
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False, verify=False)

    def post(self, path, **body):
        return self.http.post(path, content=json.dumps(body))

    def complete(self, prompt="Hi", **body):
        return self.post("/v1/completions", prompt=prompt, **body)

    def chat(self, messages=HI, **body):
        return self.post("/v1/chat/completions", messages=messages, **body)

    def openai(self, key="none"):
        direct = openai.DefaultHttpxClient(trust_env=False, verify=False)
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key, max_retries=0, http_client=direct
        )

    def anthropic(self, key="none"):
        direct = anthropic.DefaultHttpxClient(trust_env=False, verify=False)
        return anthropic.Anthropic(
            base_url=self.url, api_key=key, max_retries=0, http_client=direct
        )

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        (value,) = [
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"vllm:{name}" and labels.items() <= sample.labels.items()
        ]
        return value

    def send(self, path, **body):
        """A socket on which a request has been sent, and nothing read."""
        content = json.dumps(body).encode()
        return self.send_bytes(path, len(content), content)

    def send_bytes(self, path, length, content):
        sock = socket.socket()
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        sock.settimeout(60)
        sock.connect(("127.0.0.1", self.port))
        head = f"POST {path} HTTP/1.1\r\nhost: x\r\nconnection: close\r\ncontent-length: {length}"
        sock.sendall(head.encode() + b"\r\n\r\n" + content)
        return sock


def read_all(sock):
    with sock, sock.makefile("rb") as stream:
        return stream.read().decode()


@contextlib.contextmanager
def stub_server(folder, engine_options=None, **options):
    """Also has .client, .engine (the stub), .server and .thread. `options` are ServerConfig's."""
    client, engine = stub_client(folder, **engine_options or {})
    config = ServerConfig(
        **{"port": 0, "served_model_name": [MODEL], "shutdown_timeout": 0} | options
    )
    with address.bind(config) as sock:
        served = Served(sock.getsockname()[1])
        served.client, served.engine, served.server = (
            client,
            engine,
            listener.Server(client, config),
        )
        served.thread = threading.Thread(target=served.server.run, args=([sock],), daemon=True)
        served.thread.start()
        try:
            until(lambda: served.server.started or not served.thread.is_alive())
            assert served.server.started
            yield served
        finally:
            served.http.close()
            served.server.should_exit = True
            served.thread.join()


@contextlib.contextmanager
def command(log, *arguments):
    """`nibble serve` as a process that writes to the file `log`."""
    with log.open("w") as output:
        argv = [sys.executable, "-m", "nibble.server", *map(str, arguments)]
        process = subprocess.Popen(argv, stdout=output, stderr=output)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(60)
        finally:
            process.kill()


@contextlib.contextmanager
def real_server(log, model, *flags):
    """Also has .process, and .ranks as psutil's processes."""
    with command(log, model, "--port", 0, "--served-model-name", MODEL, *flags) as process:

        def address():
            assert process.poll() is None, log.read_text()
            return re.search(r"Serving .* at http://127.0.0.1:(\d+)", log.read_text())

        served = Served(int(until(address, seconds=500)[1]))
        served.process, served.ranks = process, psutil.Process(process.pid).children()
        with served.http:
            yield served
