"""The command itself, on a tiny model with random weights."""

import json
import re
import socket
import subprocess
import sys
from typing import Literal
from unittest import mock

import psutil
import pytest
from pydantic import BaseModel

from benchmarks.lib.live_server import (
    ADDRESS_SPACE_BYTES,
    HI,
    MODEL,
    WEATHER,
    command,
    real_server,
    until,
)
from benchmarks.lib.tiny import oracle_logits, tiny_checkpoint
from nibble.engine.errors import ConfigError
from nibble.server.cli.main import main
from tests.server.servers import read_all

# What is tested here is the server, and on the CPU that needs no kernels compiled.
FLAGS = ["--device", "cpu", "--dtype", "float32", "--kv-cache-memory-bytes", "16M"]
ENDLESS = {"prompt": "Hi", "max_tokens": 1000, "ignore_eos": True, "stream": True}


class Trip(BaseModel):
    city: Literal["Oslo", "Rome"]
    by_train: bool


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("log") / "server.log"


@pytest.fixture(scope="module")
def real(model, log):
    with real_server(log, model, *FLAGS, "--api-key", "key") as served:
        served.http.headers["authorization"] = "Bearer key"
        yield served
        served.process.terminate()
        assert served.process.wait() == 0
        assert not any(rank.is_running() for rank in served.ranks)
    assert "Traceback" not in log.read_text()


def test_scores_through_the_api_are_the_models_also_after_a_prefix_hit(real, model):
    ids = list(b"A prompt that is long enough to fill two pages of the cache.")
    expected = oracle_logits(model, ids).log_softmax(-1)[range(len(ids) - 1), ids[1:]].tolist()
    for _ in range(2):
        answer = real.openai("key").completions.create(
            model=MODEL, prompt=[ids], echo=True, logprobs=1, max_tokens=1
        )
        assert answer.choices[0].logprobs.token_logprobs[1:-1] == pytest.approx(expected, abs=0.01)


def test_a_seeded_chat_streams_what_it_gives_whole_and_its_choices_differ(real):
    create = real.openai("key").chat.completions.create
    request = {"model": MODEL, "messages": HI, "max_tokens": 12, "seed": 3, "n": 2}
    whole = [choice.message.content for choice in create(**request).choices]
    streamed = ["", ""]
    for chunk in create(**request, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content
    assert streamed == whole and whole[0] != whole[1]


def test_cached_tokens_are_reported_until_the_cache_is_reset(real, log):
    def cached():
        usage = real.complete("my secret " * 4, max_tokens=1).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert (cached(), cached()) == (0, 32)
    real.post("/reset_prefix_cache")
    assert cached() == 0
    assert "POST /v1/completions" in log.read_text() and "my secret" not in log.read_text()


def test_the_log_opens_with_the_configuration_and_dates_every_line(real, log):
    lines = log.read_text().splitlines()
    assert "Engine options" in lines[0] and "kv_cache_memory_bytes=16777216" in lines[0]
    assert "api_key=['***']" in lines[1]
    assert any("Resolved options: device='cpu', max_model_len=" in line for line in lines)
    assert [line for line in lines if not re.match(r"\d{4}-\d\d-\d\d [\d:]{8} |    ", line)] == []


def test_the_openai_sdk_gets_structured_output_and_forced_calls_from_random_weights(real):
    sdk = real.openai("key")
    chat = sdk.chat.completions.parse(model=MODEL, messages=HI, response_format=Trip)
    assert isinstance(chat.choices[0].message.parsed, Trip)
    assert isinstance(
        sdk.responses.parse(model=MODEL, input="Hi", text_format=Trip).output_parsed, Trip
    )
    chat = sdk.chat.completions.create(
        model=MODEL,
        messages=HI,
        tools=[{"type": "function", "function": WEATHER}],
        tool_choice="required",
        parallel_tool_calls=False,
    )
    (call,) = chat.choices[0].message.tool_calls
    assert json.loads(call.function.arguments)["city"] in ("Oslo", "Rome")


def test_the_anthropic_sdk_streams_a_forced_call(real):
    with real.anthropic("key").messages.stream(
        model=MODEL,
        messages=HI,
        max_tokens=300,
        tools=[{"name": "weather", "input_schema": WEATHER["parameters"]}],
        tool_choice={"type": "tool", "name": "weather"},
    ) as events:
        answer = events.get_final_message()
    (call,) = answer.content
    assert answer.stop_reason == "tool_use" and call.input["city"] in ("Oslo", "Rome")


def test_a_client_that_hangs_up_leaves_the_cache_empty(real):
    before = real.metric("generation_tokens_total")
    with real.http.stream("POST", "/v1/completions", json=ENDLESS | {"n": 8}):
        assert real.metric("kv_cache_usage_perc") > 0
    until(lambda: real.metric("kv_cache_usage_perc") == real.metric("num_requests_running") == 0)
    assert real.metric("generation_tokens_total") - before < 8000


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


def test_when_a_rank_is_killed_requests_fail_and_the_server_exits_leaving_nothing(model, tmp_path):
    with real_server(tmp_path / "log", model, *FLAGS, "-tp", 2) as served:
        sock = served.send("/v1/completions", **ENDLESS)
        assert sock.recv(12) == b"HTTP/1.1 200"
        served.ranks[1].kill()
        assert '"code":503' in read_all(sock)
        assert served.process.wait(10) == 1
        assert not any(rank.is_running() for rank in served.ranks)
    assert "rank 1" in (tmp_path / "log").read_text().splitlines()[-1].lower()


@pytest.mark.slow
def test_a_second_host_runs_its_ranks_without_http_and_ends_with_the_first(model, tmp_path):
    shared = [*FLAGS, "-tp", 2, "--nnodes", 2, "--master-port", free_port()]
    with socket.create_server(("127.0.0.1", 0)) as taken:  # it would fail if it wanted a port
        own = ["--node-rank", 1, "--port", taken.getsockname()[1]]
        with command(tmp_path / "second", model, *shared, *own) as second:
            with real_server(tmp_path / "first", model, *shared) as served:
                assert served.complete(max_tokens=2, ignore_eos=True).status_code == 200
            assert second.wait(60) == 0


def test_sigterm_while_loading_leaves_nothing(model, tmp_path):
    arguments = [model, *FLAGS, "--port", 0]
    with command(tmp_path / "log", *arguments, ulimit_v=ADDRESS_SPACE_BYTES) as process:
        ranks = until(psutil.Process(process.pid).children)
        process.terminate()
        assert process.wait(60) == 0
    until(lambda: not any(rank.is_running() and rank.status() != "zombie" for rank in ranks))
    assert "Traceback" not in (tmp_path / "log").read_text()


def failure(tmp_path, *arguments):
    with command(tmp_path / "log", *arguments) as process:
        assert process.wait() == 1
    text = (tmp_path / "log").read_text()
    assert "Traceback" not in text and text.count("error:") == 1
    return text.splitlines()[-1]


def test_a_port_in_use_or_a_missing_certificate_is_found_before_the_model_is_read(tmp_path):
    absent = tmp_path / "absent"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in failure(tmp_path, absent, "--port", taken.getsockname()[1])
    assert "--ssl-certfile" in failure(tmp_path, absent, "--port", 0, "--ssl-certfile", absent)


def test_serve_warns_of_an_empty_key_and_of_an_open_address(monkeypatch, caplog, tmp_path):
    def no_engine(config):
        raise ConfigError("no engine")

    beyond_loopback = mock.MagicMock(**{"__enter__.return_value.getsockname": lambda: ("::", 80)})
    monkeypatch.setattr("nibble.server.cli.serve.bind", lambda config: beyond_loopback)
    monkeypatch.setattr("nibble.server.cli.serve.launch_engine", no_engine)
    monkeypatch.setenv("VLLM_API_KEY", "")
    assert main(["serve", str(tmp_path)]) == 1
    assert "VLLM_API_KEY is empty" in caplog.text and "listens on :: with no API key" in caplog.text


@pytest.mark.slow
def test_an_empty_key_and_a_cut_download_are_named_and_the_server_starts(monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_API_KEY", "")
    weights, log = tiny_checkpoint(tmp_path / "model") / "model.safetensors", tmp_path / "log"
    content = weights.read_bytes()
    weights.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    with real_server(log, weights.parent, *FLAGS, ulimit_v=ADDRESS_SPACE_BYTES) as served:
        assert served.http.get("/v1/models").status_code == 200
    for warning in ("VLLM_API_KEY is empty", f"{weights} looks damaged"):
        assert f"WARNING {warning}" in log.read_text()


def test_a_truncated_checkpoint_gets_one_message_and_a_failing_exit(tmp_path):
    weights = tiny_checkpoint(tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert "model.safetensors" in failure(tmp_path, weights.parent, *FLAGS, "--port", 0)


def test_quantize_writes_a_checkpoint_or_says_why_not(model, tmp_path, capsys):
    assert main(["quantize", str(model), str(tmp_path / "out"), "--format", "nvfp4"]) == 0
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert "nvfp4" in config["quantization_config"]["format"]
    assert (
        main(["quantize", str(tmp_path / "absent"), str(tmp_path / "x"), "--format", "int4"]) == 1
    )
    assert "absent" in capsys.readouterr().err.splitlines()[-1]


def test_quantize_leaves_no_partial_output_after_sigterm(model, tmp_path):
    program = """
import os, signal, sys
from nibble.engine.tools import quantize
from nibble.server.cli.main import main

def keep_writing(source, staging):
    os.kill(os.getpid(), signal.SIGTERM)
    for number in range(10**6):
        (staging / str(number)).touch()

quantize._copy_small_files = keep_writing
sys.exit(main(sys.argv[1:]))
"""
    arguments = ["quantize", model, tmp_path / "out", "--format", "int4"]
    done = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True)
    assert (done.returncode, done.stderr, list(tmp_path.iterdir())) == (143, b"", [])
