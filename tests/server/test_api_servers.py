"""Several API servers, in real processes and on stub replicas, behave as one server."""

import json
import signal

import psutil
import pytest

from benchmarks.lib.live_server import Served, until
from benchmarks.serving import front_end
from tests.engine.launcher.launching import running

pytestmark = pytest.mark.slow
# The kernel spreads connections by a hash, so that many of them reach both of two servers.
NUM_CONNECTIONS = 24


def api_servers(served):
    children = psutil.Process(served.process.pid).children()
    return [child for child in children if "nibble.server.cli.api_server" in child.cmdline()]


def endless_stream(served):
    body = {"prompt": "a", "max_tokens": 8000, "stream": True}
    return served.http.stream("POST", "/v1/completions", json=body)


def test_they_share_responses_metrics_and_routing_and_drain_together(tmp_path):
    with front_end.stub_server(tmp_path, 0.002, "-dp", 2, "-asc", 2) as served:
        clients = [Served(served.port) for _ in range(NUM_CONNECTIONS)]
        previous = None
        for turn, client in enumerate(clients):
            body = {"input": "x" * 200, "max_output_tokens": 2, "previous_response_id": previous}
            response = client.post("/v1/responses", **body).json()
            assert response["usage"]["input_tokens"] > 200 * (turn + 1)
            previous = response["id"]
        connections = [len(server.net_connections("tcp")) for server in api_servers(served)]
        assert len(connections) == 2 and min(connections) > 1
        # The conversation has stayed on the replica that holds it, and another takes the other.
        assert served.complete("other", max_tokens=3).json()["choices"][0]["text"] == "~~~"
        for client in clients[:4]:
            counts = [client.metric("generation_tokens_total", engine=label) for label in "01"]
            assert counts == [2 * NUM_CONNECTIONS, 3]
        assert clients[0].http.delete(f"/v1/responses/{previous}").status_code == 200
        assert {each.http.get(f"/v1/responses/{previous}").status_code for each in clients} == {404}

        with endless_stream(served) as stream:  # Its client hangs up.
            next(stream.iter_lines())
        labels = {"engine": "0", "finished_reason": "abort"}
        until(lambda: served.metric("request_success_total", **labels))
        pids = [child.pid for child in psutil.Process(served.process.pid).children()]
        body = {"prompt": "a", "max_tokens": 200, "stream": True}
        with served.http.stream("POST", "/v1/completions", json=body) as stream:
            served.process.send_signal(signal.SIGTERM)
            assert stream.read().count(front_end.MARK) == 200
        assert served.process.wait(60) == 0
        for client in clients:
            client.http.close()
    log = (tmp_path / "log").read_text()
    assert not running(pids) and log.count("Serving") == 1 and "Traceback" not in log


@pytest.mark.parametrize("victim", ["API server", "rank"])
def test_any_death_ends_all_of_them_with_its_cause(tmp_path, victim):
    with front_end.stub_server(tmp_path, 0.01, "-dp", 2, "-asc", 2) as served:
        children = psutil.Process(served.process.pid).children()
        with endless_stream(served) as stream:
            lines = stream.iter_lines()
            next(lines)
            idle = min(api_servers(served), key=lambda each: len(each.net_connections("tcp")))
            rank = next(child for child in children if "rank=1" in child.cmdline())
            (killed := rank if victim == "rank" else idle).kill()
            (error,) = (json.loads(line[6:])["error"] for line in lines if '"error"' in line)
        assert victim in error["message"] and f"(pid {killed.pid})" in error["message"]
        assert served.process.wait(60) == 1
    log = (tmp_path / "log").read_text()
    assert log.count(f"(pid {killed.pid})") == 1 and "Traceback" not in log
    assert not running([child.pid for child in children])


def test_a_frozen_api_server_ends_all_of_them(tmp_path):
    flags = "-asc", 2, "--distributed-timeout-seconds", 3, "--log-stats-interval", 0.2
    with front_end.stub_server(tmp_path, 0.01, "-dp", 2, *flags) as served:
        children = psutil.Process(served.process.pid).children()
        api_servers(served)[0].suspend()
        assert served.process.wait(60) == 1
    log = (tmp_path / "log").read_text()
    assert "has not answered for 3 s" in log and "Traceback" not in log
    assert not running([child.pid for child in children])
