import contextlib

import pytest

from benchmarks.lib.live_server import until
from tests.server.servers import AGENT_REPLY, AGENT_TEMPLATE, stub_server


@pytest.fixture(scope="session")
def stub_files(tmp_path_factory):
    return tmp_path_factory.mktemp("stub")


@pytest.fixture(scope="module")
def shared_server(stub_files):
    with stub_server(stub_files, {"chat_template": AGENT_TEMPLATE}) as served:
        yield served


@pytest.fixture
def served(shared_server):
    """An idle server whose stub engine replies `Hello!`, a byte a token."""
    engine = shared_server.engine
    engine.reply = "Hello!"
    engine.requests.clear()
    engine.aborted.clear()
    yield shared_server
    engine.running.set()
    until(lambda: not engine.open)


@pytest.fixture
def agent(served):
    """The same, replying with reasoning, text and two tool calls."""
    served.engine.reply = AGENT_REPLY
    return served


@pytest.fixture
def serve(stub_files):
    """Starts a server of the test's own, with options."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(
            stub_server(stub_files, *args, **options)
        )
