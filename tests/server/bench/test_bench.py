"""`nibble bench` against a mock server on loopback, which misbehaves when a prompt says so."""

import argparse
import asyncio
import json
import socket
import threading

import pytest
from aiohttp import web

from benchmarks.lib.tiny import write_tokenizer
from nibble.engine.errors import ConfigError
from nibble.server.bench import command, plot
from nibble.server.bench.stream import Stream
from nibble.server.cli.main import parse_bench_args


class Mock:
    """Its tokenizer makes a token of each byte."""

    def __init__(self):
        self.bodies, self.headers = [], []
        self.open = self.most_open = 0
        self.gate = 1  # no answer starts until this many requests have been open at once
        self.key = None

    async def models(self, request):
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.json_response({"error": {"message": "no key"}}, status=401)
        return web.json_response({"data": [{"id": "mock$^$"}]})

    async def tokenize(self, request):
        return web.json_response({"tokens": list((await request.json())["prompt"].encode())})

    async def generate(self, request):
        body = await request.json()
        self.bodies.append(body)
        self.headers.append(request.headers)
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        try:
            while self.most_open < self.gate:
                await asyncio.sleep(0.01)
            return await self.answer(request, body)
        finally:
            self.open -= 1

    async def answer(self, request, body):
        chat = "chat" in request.path
        prompt = body["messages"][-1]["content"] if chat else body["prompt"]
        count = body["max_completion_tokens" if chat else "max_tokens"]
        if prompt == "refuse":
            return web.json_response({"error": {"message": "too \x1b[2Jbusy"}}, status=429)
        if prompt == "whole":
            return web.json_response({"choices": [{"text": "a"}]})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)

        async def send(chunk):
            await response.write(f"data: {json.dumps(chunk)}\n\n".encode())

        for index in range(count):
            choice = {"delta": {"content": "a"}} if chat else {"text": "a"}
            reason = "length" if index == count - 1 else None
            await send({"choices": [choice | {"finish_reason": reason}]})
            if prompt == "cut":
                request.transport.close()
                return response
            if prompt == "error":
                await send({"error": {"message": "the engine died"}})
                return response
            if prompt == "stall":
                await asyncio.Event().wait()
        usage = {"prompt_tokens": len(prompt), "completion_tokens": count}
        await send({"choices": [], "usage": usage})
        await response.write(b"data: [DONE]\n\n")
        return response


@pytest.fixture
def mock():
    mock, app, loop = Mock(), web.Application(), asyncio.new_event_loop()
    app.router.add_get("/v1/models", mock.models)
    app.router.add_post("/tokenize", mock.tokenize)
    app.router.add_post("/v1/completions", mock.generate)
    app.router.add_post("/v1/chat/completions", mock.generate)
    runner = web.AppRunner(app, handler_cancellation=True)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0, backlog=512).start())
    mock.port = runner.addresses[0][1]
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield mock
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.run_until_complete(runner.cleanup())
    loop.close()


def parse(line, *more):
    return parse_bench_args(argparse.ArgumentParser(), [*line.split(), *map(str, more)])


@pytest.fixture
def bench(mock, tmp_path, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)

    def run(line, *more):
        path = tmp_path / "out" / "result.json"
        code = command.run(parse(line, *more, "--port", mock.port, "--result-filename", path))
        return code, json.loads(path.read_text())

    return run


def write_prompts(tmp_path, *prompts):
    path = tmp_path / "prompts.jsonl"
    path.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    return path


@pytest.mark.parametrize(
    ("short", "whole"),
    [
        ("--max 4", "--max-concurrency 4"),
        ("--save", "--save-result"),
        ("--disable", "--disable-tqdm"),
        ("--no", "--no-ignore-eos"),
        ("--max-t 4", "--max-turns 4"),
    ],
)
def test_a_newer_flag_takes_no_abbreviation_from_an_older_one(short, whole):
    assert parse(short) == parse(whole) != parse("")


@pytest.mark.parametrize("backend", ["openai", "openai-chat"])
def test_a_vllm_bench_line_runs_and_counts_every_token(bench, mock, backend):
    code, result = bench(
        f"serve --backend {backend} --dataset-name random --random-input-len 200 "
        "--random-output-len 8 --num-prompts 20 --max-concurrency 2 --goodput e2el:1e9"
    )
    assert (code, result["completed"], result["failed"]) == (0, 20, 0)
    assert result["total_output_tokens"] == 160
    assert result["total_input_tokens"] == pytest.approx(20 * 200, rel=0.05)
    assert result["request_goodput"] == result["request_throughput"]
    assert all(body["ignore_eos"] and body["model"] == "mock$^$" for body in mock.bodies)


@pytest.mark.parametrize("concurrency", [3, 256])
def test_concurrency_is_reached_and_never_passed(bench, mock, concurrency):
    mock.gate = concurrency
    code, _ = bench(f"--max-concurrency {concurrency} --num-prompts 300 --output-len 2")
    assert (code, mock.most_open) == (0, concurrency)


def test_arrivals_at_a_rate_do_not_wait_for_answers(bench, mock):
    mock.gate = 10
    code, result = bench("--request-rate 200 --num-prompts 10 --output-len 2")
    assert (code, result["completed"], result["request_rate"]) == (0, 10, 200)


def test_every_kind_of_failure_is_counted_and_named(bench, tmp_path, capsys):
    path = write_prompts(tmp_path, "fine", "refuse", "cut", "error", "stall", "whole")
    code, result = bench("--num-prompts 12 --output-len 4 --timeout 2 --dataset-path", path)
    assert (code, result["completed"], result["failed"]) == (1, 2, 10)
    assert result["total_output_tokens"] == 8
    assert list(result["errors"].values()) == [2] * 5
    out, err = capsys.readouterr()
    for cause in ["HTTP 429: too", "ClientPayloadError", "engine died", "timed out", "whole"]:
        assert cause in out
    assert "\x1b" not in out
    assert "\r" not in err  # a redirected log gets no progress bar


def test_a_run_in_which_all_fail_still_reports(bench, tmp_path):
    path, svg = write_prompts(tmp_path, "refuse"), tmp_path / "plot.svg"
    code, result = bench("--num-prompts 3 --dataset-path", path, "--plot", svg)
    assert (code, result["failed"], result["median_ttft_ms"]) == (1, 3, None)
    assert "3 failed" in svg.read_text()


def test_a_sweep_draws_new_prompts_for_each_run_and_plots(bench, mock, tmp_path):
    png = tmp_path / "plot.png"
    line = "--max-concurrency 1,4 --num-prompts 2,8 --num-warmups 3 --output-len 3 --plot"
    _, result = bench(line, png)
    runs = [(run["max_concurrency"], run["completed"]) for run in result["runs"]]
    assert runs == [(1, 2), (4, 8)]
    assert len({body["prompt"] for body in mock.bodies}) == 3 + 2 + 8
    assert png.read_bytes().startswith(b"\x89PNG")


def test_shared_prefixes_are_shared_and_the_rest_is_not(bench, mock):
    bench(
        "--dataset-name prefix_repetition --prefix-repetition-num-prefixes 3 --num-prompts 12 "
        "--prefix-repetition-prefix-len 20 --prefix-repetition-suffix-len 10 --output-len 1 "
        "--skip-tokenizer-init --vocab-size 1000"
    )
    prompts = [tuple(body["prompt"]) for body in mock.bodies]
    assert {len(prompt) for prompt in prompts} == {30}
    assert len({prompt[:20] for prompt in prompts}) == 3
    assert len({prompt[20:] for prompt in prompts}) == 12


def test_a_named_tokenizer_sets_the_length_of_prompts(bench, tmp_path):
    write_tokenizer(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    _, result = bench("--num-prompts 4 --input-len 500 --output-len 1 --tokenizer", tmp_path)
    assert result["total_input_tokens"] == pytest.approx(4 * 500, rel=0.05)


def write_sharegpt(tmp_path, *conversations):
    entries = [
        {
            "conversations": [
                {"from": ["human", "gpt"][i % 2], "value": t} for i, t in enumerate(one)
            ]
        }
        for one in conversations
    ]
    (tmp_path / "sharegpt.json").write_text(json.dumps(entries, indent=2))
    return "--dataset-name", "sharegpt", "--dataset-path", tmp_path / "sharegpt.json"


@pytest.mark.parametrize("counter", ["server", "tokenizer"])
def test_sharegpt_takes_lengths_from_the_answers_within_vllms_limits(
    bench, mock, tmp_path, counter
):
    unusable = [("Hi", "Hello"), ("x" * 1025, "Hello"), ("Hello", "Hi"), ("Hello", "x" * 2044), ()]
    more = write_sharegpt(tmp_path, ("First", "Five."), *unusable, ("Second", "Seven.."))
    if counter == "tokenizer":
        write_tokenizer(tmp_path)
        more += ("--tokenizer", tmp_path)
    bench("--num-prompts 3 --max-concurrency 1 --disable-shuffle", *more)
    sent = [(body["prompt"], body["max_tokens"]) for body in mock.bodies]
    assert sent == [("First", 5), ("Second", 7), ("First", 5)]
    _, result = bench("--num-prompts 9 --no-oversample --sharegpt-output-len 2", *more)
    assert (result["num_prompts"], result["total_output_tokens"]) == (4, 8)


def test_sharegpt_is_shuffled_by_the_seed_and_each_run_gets_new_prompts(bench, mock, tmp_path):
    more = write_sharegpt(tmp_path, *((f"Prompt {i:02}", "Answer") for i in range(20)))
    for _ in range(2):
        bench("--num-prompts 5 --max-concurrency 1,1", *more)
    prompts = [body["prompt"] for body in mock.bodies]
    assert prompts[:10] == prompts[10:] != sorted(prompts[:10])
    assert len(set(prompts)) == 10
    with pytest.raises(ConfigError, match="4 to 1024 tokens"):
        bench("", *write_sharegpt(tmp_path, ("Hi", "Hi")))


def test_a_conversation_resends_its_history_and_ends_at_a_failure(bench, mock, tmp_path):
    whole = "One?", "Four", "Two?", "Five.", "Three?", "Sixsix", "Never", "sent"
    more = write_sharegpt(tmp_path, whole, ("Fine", "Four", "refuse", "Four", "Never", "sent"))
    line = "--backend openai-chat --max-turns 6 --num-prompts 2 --max-concurrency 1"
    code, result = bench(line + " --disable-shuffle --save-detailed", *more)
    history = [(message["role"], message["content"]) for message in mock.bodies[2]["messages"]]
    assert [role for role, _ in history] == ["user", "assistant"] * 2 + ["user"]
    assert [text for _, text in history] == ["One?", "aaaa", "Two?", "aaaaa", "Three?"]
    assert (code, result["completed"], result["failed"], mock.most_open) == (1, 4, 1, 1)
    assert len(result["median_ttft_ms_by_turn"]) == 3
    assert (result["conversation_ids"], result["turns"]) == ([0, 0, 0, 1, 1], [0, 1, 2, 0, 1])
    assert result["output_lens"] == [4, 5, 6, 4, 0]
    assert result["generated_texts"] == ["a" * length for length in result["output_lens"]]
    assert [len(gaps) for gaps in result["itls"]] == [3, 4, 5, 3, 0]
    assert [error[:8] for error in result["errors"]] == [""] * 4 + ["HTTP 429"]
    assert result["error_counts"] == {result["errors"][-1]: 1}
    assert 1000 * sum(result["ttfts"]) / 4 == pytest.approx(result["mean_ttft_ms"])
    assert 1000 * sum(result["latencies"]) / 4 == pytest.approx(result["mean_e2el_ms"])
    assert result["start_times"][1] >= result["latencies"][0]


def test_random_conversations_grow_as_one_text_for_completions(bench, mock):
    _, result = bench("--max-turns 4 --num-prompts 1 --input-len 30 --output-len 3")
    first, second = (body["prompt"] for body in mock.bodies)
    assert second.startswith(first + "aaa") and len(second) > len(first) + 15
    assert "ttfts" not in result


def test_the_plot_joins_a_sweep_in_order_of_load_and_has_plain_ticks(tmp_path, monkeypatch):
    figures = []
    monkeypatch.setattr(plot.Figure, "savefig", lambda figure, path: figures.append(figure))
    common = {"request_rate": None, "failed": 0}
    runs = [
        common | {"max_concurrency": n, "median_tpot_ms": n, "output_throughput": 100 * n}
        for n in (10, 1, 4)
    ]
    streams = [[Stream(0, [ttft, ttft + 0.01], ended=9)] for ttft in (0.02, 0.3, 1.5)]
    plot.draw(tmp_path / "plot.png", "model", runs, streams)
    tradeoff, ttft, _ = figures[0].axes
    assert tradeoff.lines[-1].get_xydata().tolist() == [[1000, 100], [250, 400], [100, 1000]]
    assert {"20", "50", "100", "1,000"} <= {tick.get_text() for tick in ttft.get_xticklabels()}


def test_keys_headers_and_fields_reach_the_server(bench, mock):
    mock.key = "secret"
    with pytest.raises(ConfigError, match="--api-key"):
        bench("--num-prompts 1")
    _, result = bench(
        "--num-prompts 1 --api-key secret --header x-run=7 --temperature 0 --no-ignore-eos "
        '--model other --extra-body {"seed":3}'
    )
    (body,), (headers,) = mock.bodies, mock.headers
    assert (body["model"], body["temperature"], body["seed"]) == ("other", 0, 3)
    assert "ignore_eos" not in body
    assert (headers["Authorization"], headers["X-Run"]) == ("Bearer secret", "7")
    assert "secret" not in json.dumps(result)


def test_a_base_url_may_end_in_v1(bench, mock):
    assert bench(f"--num-prompts 1 --base-url http://127.0.0.1:{mock.port}/v1/")[0] == 0


def test_the_default_target_is_loopback():
    args = parse("")
    assert (args.base_url, args.host, args.port) == (None, "127.0.0.1", 8000)


def test_a_server_that_is_down_is_one_clear_error():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ConfigError, match="no server is ready at"):
            command.run(parse("--port", unused.getsockname()[1]))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--dataset-name custom", "--dataset-path"),
        ("--num-prompts 1,2,3 --max-concurrency 1,2", "3 values for 2"),
        ("--dataset-name sharegpt", "--dataset-path"),
        ("--max-turns 4 --dataset-path file", "--dataset-name sharegpt"),
        ("--max-turns 4 --skip-tokenizer-init", "as text"),
        ("--plot plot.txt", ".png"),
        ("--base-url ftp://127.0.0.1", "not a server's address"),
        ("--skip-tokenizer-init --backend openai-chat", "token ids"),
    ],
)
def test_options_that_cannot_work_are_refused_before_any_request(bench, mock, line, words):
    with pytest.raises(ConfigError, match=words):
        bench(line)
    assert not mock.bodies


@pytest.mark.parametrize(
    "line",
    ["--num-prompts 0", "--request-rate nan", "--goodput itl:5", "--extra-body []", "--header x"],
)
def test_bad_values_name_their_flag(line, capsys):
    with pytest.raises(SystemExit):
        parse(line)
    assert f"argument {line.split()[0]}" in capsys.readouterr().err
