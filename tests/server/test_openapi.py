"""schemathesis sends what /openapi.json describes, and what it forbids, to a real server."""

import re

import pytest
from hypothesis import HealthCheck, Phase, given, settings

from benchmarks.lib.live_server import HI, real_server
from benchmarks.lib.tiny import tiny_checkpoint
from tests.server.servers import AGENT_TEMPLATE

pytestmark = pytest.mark.slow

FLAGS = ["--device", "cpu", "--max-model-len", 512, "--chat-template", AGENT_TEMPLATE]
GOOD = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 4},
    "/v1/chat/completions": {"messages": HI, "max_tokens": 4},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 4},
    "/v1/responses/input_tokens": {"input": "Hi"},
    "/v1/messages": {"messages": HI, "max_tokens": 4},
    "/v1/messages/count_tokens": {"messages": HI},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [1]},
}


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    model = tiny_checkpoint(folder / "model", "llama", num_hidden_layers=1)
    with real_server(folder / "log", model, *FLAGS) as served:
        yield served
    assert "Traceback" not in (folder / "log").read_text()


@pytest.fixture(scope="module")
def api(real):
    import schemathesis

    return schemathesis.openapi.from_dict(real.http.get("/openapi.json").json())


@pytest.mark.parametrize("path", GOOD)
def test_schemathesis_finds_no_500(real, api, path):
    from schemathesis import GenerationMode

    operation, answered = api[path]["POST"], []

    def send(body):
        response = real.post(path, **body)
        assert response.status_code in (200, 400, 404), response.text
        assert not re.search(r'^(event: error|data: {"error")', response.text, re.MULTILINE)
        return response.status_code == 200

    @settings(max_examples=12, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(*(operation.as_strategy(generation_mode=mode) for mode in GenerationMode))
    def check(one, other):
        # One bad field hides the rest of a body, so each is also tried on a request that is good.
        for body in (case.body for case in (one, other) if isinstance(case.body, dict)):
            if len(repr(body)) > 400_000:  # rightly a 413, which the tests of the limits cover
                continue
            send(GOOD[path] | body)
            answered.extend(name for name in body if send(GOOD[path] | {name: body[name]}))

    check()
    assert answered
