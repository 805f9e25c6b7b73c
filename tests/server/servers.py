"""A server on a free loopback port, in a thread, before a stub engine."""

import contextlib
import json
import threading

from benchmarks.lib.live_server import MODEL, Served, until
from benchmarks.lib.tiny import CHAT_TEMPLATE
from nibble.server.config import ServerConfig
from nibble.server.http import address, uvicorn_server
from tests.stub import stub_client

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


def hermes_call(name, arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def frames(response):
    """The JSON of each frame, read as strictly as the strictest load tester does."""
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    *found, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(frame.startswith("data: {") and len(frame.splitlines()) == 1 for frame in found)
    return [json.loads(frame.removeprefix("data: ")) for frame in found]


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
            uvicorn_server.Server(client, config),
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
