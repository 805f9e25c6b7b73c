"""Clients that hang up, stall or send too much, and a server that stops."""

import contextlib
import itertools
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from benchmarks.lib.live_server import HI, until
from nibble.engine.ipc.protocol import EngineOutputs, SchedulerStats
from nibble.server.serving.collector import LoopWaker
from tests.server.servers import frames, read_all

ROUTES = {
    "/v1/completions": {"prompt": "Hi"},
    "/v1/chat/completions": {"messages": HI},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": HI, "max_tokens": 9},
}


def held(served, path="/v1/completions", **body):
    """The socket of a request that the engine has taken, and does not advance."""
    served.engine.running.clear()
    before = len(served.engine.open)
    sock = served.send(path, **ROUTES[path] | body)
    until(lambda: len(served.engine.open) > before)
    return sock


def streaming(served, path="/v1/completions"):
    """The same, for a stream that has had its first token."""
    sock = held(served, path, stream=True)
    served.engine.inject(
        EngineOutputs(SchedulerStats(), tokens={served.engine.requests[-1].id: [65]})
    )
    assert sock.recv(12) == b"HTTP/1.1 200"
    return sock


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize("start", [held, streaming, lambda *args: held(*args, stream=True)])
def test_a_client_that_hangs_up_is_dropped_without_waiting_for_a_token(served, path, start):
    start(served, path).close()
    until(lambda: served.engine.aborted == [served.engine.requests[0].id])


def test_many_streams_at_once_each_get_their_own_tokens(served):
    served.engine.reply = lambda request: request.prompt_token_ids * 20
    prompts = [f"{number}," for number in range(64)]
    with ThreadPoolExecutor(32) as pool:
        answers = pool.map(
            lambda p: frames(served.complete(p, stream=True, max_tokens=99)), prompts
        )
        texts = ["".join(frame["choices"][0]["text"] for frame in answer) for answer in answers]
    assert texts == [prompt * 20 for prompt in prompts]


def test_one_step_wakes_the_event_loop_once_for_all_streams(served, monkeypatch):
    socks, wakes, wake = [held(served, stream=True) for _ in range(20)], [], LoopWaker._wake
    monkeypatch.setattr(
        LoopWaker, "_wake", lambda waker: wakes.append(len(waker.due)) or wake(waker)
    )
    served.engine.inject(
        EngineOutputs(SchedulerStats(), tokens={id_: [65] for id_ in served.engine.open})
    )
    for sock in socks:
        with sock:
            assert sock.recv(12) == b"HTTP/1.1 200"
    assert wakes == [20]


def test_a_stalled_reader_delays_no_one_and_later_gets_its_tokens_merged(serve):
    served = serve({"max_model_len": 2**20})
    served.engine.reply = lambda request: itertools.repeat(120)
    served.engine.tokens_per_step = 10
    body = {"prompt": "Hi", "stream": True, "max_tokens": 200_000, "return_token_ids": True}
    sock = served.send("/v1/completions", **body)
    until(lambda: served.engine.requests)
    assert served.complete(max_tokens=3).json()["choices"][0]["text"] == "xxx"
    until(lambda: not served.engine.open)
    text = read_all(sock)
    assert text.count("120") >= 200_000 and "[DONE]" in text
    assert text.count("data: ") < 20_000  # one for each step


def test_a_reader_that_stalls_for_too_long_is_dropped(serve):
    served = serve({"max_model_len": 2**40}, stall_timeout=0.2)
    served.engine.reply = lambda request: itertools.repeat(120)
    with served.send("/v1/completions", prompt="Hi", stream=True, max_tokens=2**30):
        until(lambda: served.engine.aborted)


def test_a_body_that_stops_arriving_gets_408(serve):
    sock = serve(stall_timeout=0.2).send_bytes("/v1/completions", 100, b'{"prompt"')
    assert read_all(sock).startswith("HTTP/1.1 408")


def test_a_body_over_the_limit_gets_413_whether_or_not_it_declares_its_length(serve):
    served = serve(max_body_bytes=1000)
    assert read_all(served.send_bytes("/v1/completions", 1001, b"")).startswith("HTTP/1.1 413")
    assert served.http.post("/v1/completions", content=iter([b" " * 600] * 2)).status_code == 413
    assert served.complete().status_code == 200


@pytest.mark.parametrize("items", [b"1," * 4_000_001, b"[]," * 500_001], ids=["values", "arrays"])
def test_a_body_of_too_many_values_is_refused_unparsed(served, items):
    assert served.http.post("/v1/completions", content=b"[" + items).status_code == 413


def test_choices_cannot_multiply_a_long_prompt_without_bound(serve):
    served = serve({"max_model_len": 2**20})
    for body in ({"n": 128}, {"n": 8, "echo": True, "logprobs": 20}):
        response = served.complete([1] * 40_000, **body)
        assert response.status_code == 400 and "split the request" in response.text


def test_large_prompts_hold_up_only_each_other_and_share_a_budget(serve, monkeypatch):
    served, go_on, waiting = serve(max_body_bytes=300_000), threading.Event(), []
    prepare = served.client.prepare

    def slow_for_large(prompt, *args, **options):
        if len(prompt) > 1000:
            waiting.append(prompt)
            go_on.wait()
        return prepare(prompt, *args, **options)

    monkeypatch.setattr(served.client, "prepare", slow_for_large)
    with ThreadPoolExecutor(20) as pool:
        try:
            large = [pool.submit(served.complete, "x" * 290_000) for _ in range(20)]
            until(lambda: waiting and sum(future.done() for future in large) >= 4)
            assert served.complete().status_code == 200
        finally:
            go_on.set()
        assert {future.result().status_code for future in large} == {400, 429}
    assert served.complete("x" * 290_000).status_code == 400  # the budget is back


def test_many_bodies_of_middling_size_share_a_budget_too(serve, monkeypatch):
    monkeypatch.setattr("nibble.server.routes.request_body._RESERVED_BYTES", 100_000)
    served, prompt = serve(max_body_bytes=100_000), "x" * 90_000
    with contextlib.ExitStack() as stack:
        for _ in range(17):
            stack.enter_context(served.send_bytes("/tokenize", 100_000, b" " * 99_000))
        until(lambda: served.post("/tokenize", prompt=prompt).status_code == 429)
        assert served.complete().status_code == 200
    until(lambda: served.post("/tokenize", prompt=prompt).status_code == 200)


def test_a_full_queue_gets_429_until_there_is_room(serve):
    served = serve(max_queued_sequences=0)
    with held(served, prompt=["a", "b"], n=128):
        response = served.chat()
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    until(lambda: served.engine.aborted)
    served.engine.running.set()
    assert served.complete(["a"] * 300).status_code == 200  # more than the queue, but alone


def test_when_the_engine_fails_open_requests_fail_and_the_server_stops(serve):
    served = serve(shutdown_timeout=600)
    streams, whole = [streaming(served, path) for path in ROUTES], held(served)
    served.engine.fail("rank 1 ran out of memory")
    text = read_all(whole)
    assert text.startswith("HTTP/1.1 503") and "rank 1 ran out of memory" in text
    for stream in streams:
        assert '"error":{' in (text := read_all(stream)) and "out of memory" in text
    until(lambda: not served.thread.is_alive())
    assert served.engine.closed


def test_health_and_the_model_list_fail_with_the_engine(serve, monkeypatch):
    served = serve()

    async def stay_up(counter):
        return served.server.should_exit

    monkeypatch.setattr(served.server, "on_tick", stay_up)
    assert served.http.get("/health").status_code == 200
    served.engine.fail("rank 1 died")
    until(lambda: served.client.failure)
    answers = [served.http.get("/health"), served.http.get("/v1/models"), served.complete()]
    assert [answer.status_code for answer in answers] == [503] * 3


def test_after_sigterm_open_requests_finish_and_new_ones_are_refused(serve):
    served = serve(shutdown_timeout=600)
    sock = held(served)
    served.server.handle_exit(signal.SIGTERM, None)

    def refuses():
        try:
            return not served.http.get("/health")
        except httpx.TransportError:
            return True

    until(refuses)
    served.engine.running.set()
    assert '"text":"Hello!"' in read_all(sock)
    until(lambda: not served.thread.is_alive())


@pytest.mark.parametrize(
    ("patience", "signals"), [(0.1, [signal.SIGTERM]), (600, [signal.SIGINT] * 2)]
)
def test_at_the_deadline_or_a_second_ctrl_c_open_requests_get_an_error(serve, patience, signals):
    served = serve(shutdown_timeout=patience)
    sock = streaming(served)
    with served.send_bytes("/v1/completions", 100, b"{"):  # nor does this one keep it up
        for number in signals:
            served.server.handle_exit(number, None)
        assert "shut down" in read_all(sock)
        until(lambda: not served.thread.is_alive())
