"""Heavy clients against a real server whose memory is capped."""

import psutil
import pytest

from benchmarks.lib.live_server import until
from benchmarks.serving import heavy_clients
from benchmarks.serving.isolation import MIB, capped_server

pytestmark = pytest.mark.slow
pytest.importorskip("llguidance")

CLIENTS = ["prompt_logprobs", "echo", "top_logprobs"]
CLIENTS += ["slow_grammar", "json_mode", "deep_grammar", "many_choices", "many_properties"]


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    """Beyond `ulimit -v`, the HTTP process may allocate only 768 MiB more than it has now."""
    with capped_server(tmp_path_factory.mktemp("capped")) as served:
        served.chat(max_tokens=1).raise_for_status()
        process = psutil.Process(served.process.pid)
        process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + 768 * MIB,) * 2)
        yield served


@pytest.mark.parametrize("name", CLIENTS)
def test_a_heavy_client_is_served_and_leaves_the_server_as_it_was(capped, name):
    getattr(heavy_clients, name)(capped, 2 * MIB)
    assert capped.complete(guided_regex="ab").json()["choices"][0]["text"] == "ab"
    until(lambda: not any(map(capped.metric, ["num_requests_running", "num_requests_waiting"])))


@pytest.mark.parametrize(
    ("constraint", "words"),
    [
        ({"guided_choice": ["a"] * 65_537}, "65537 choices, over the limit of 65536"),
        ({"guided_json": heavy_clients.wide_object(4097, False)}, "over the limit of 4096"),
        ({"guided_regex": "("}, "structured_outputs cannot be enforced"),
    ],
    ids=["choices", "properties", "invalid"],
)
def test_a_grammar_beyond_a_limit_is_refused_before_the_first_chunk(capped, constraint, words):
    refusal = capped.complete(stream=True, n=4, **constraint)
    assert refusal.status_code == 400 and words in refusal.text
