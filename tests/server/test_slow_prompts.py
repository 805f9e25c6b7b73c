"""Chats whose template takes long to render, or never ends."""

import contextlib
import math
import signal
import sys
import traceback

import pytest

from benchmarks.lib.live_server import until
from benchmarks.lib.tiny import CHAT_TEMPLATE
from nibble.server.serving import request_pool

TEMPLATE = (
    "{% if messages[-1].content == 'endless' %}"
    "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    "{% endif %}" + CHAT_TEMPLATE
)
ENDLESS = [{"role": "user", "content": "endless"}]
CHAT = "/v1/chat/completions"


def rendering():
    """Whether any thread is inside a Jinja template."""
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    return any(frame.f_code.co_filename == "<template>" for stack in stacks for frame, _ in stack)


@pytest.fixture
def start(serve, monkeypatch):
    """Starts a server with one thread a level. `attempts` has an item for each render."""

    def start(last_seconds):
        monkeypatch.setattr(request_pool, "_LEVELS", ((0.005, 1), (0.005, 1), (last_seconds, 1)))
        monkeypatch.setattr(request_pool, "_POLL_SECONDS", 0.005)
        monkeypatch.setattr(sys, "unraisablehook", request_pool.ignore_lost_interrupts)
        served = serve({"chat_template": TEMPLATE})
        render, served.attempts = served.client.render_chat, []

        def tracked(messages, **options):
            served.attempts.append(messages[-1]["content"])
            return render(messages, **options)

        monkeypatch.setattr(served.client, "render_chat", tracked)
        return served

    return start


def test_a_prompt_that_takes_too_long_gets_400_on_every_route(start):
    served = start(0.02)
    for path, body in {
        CHAT: {"messages": ENDLESS, "stream": True},
        "/tokenize": {"messages": ENDLESS},
        "/v1/messages": {"messages": ENDLESS, "max_tokens": 1},
        "/v1/responses/input_tokens": {"input": "endless"},
    }.items():
        refusal = served.post(path, **body)
        assert refusal.status_code == 400 and "over 0.02 s of CPU time" in refusal.text


def test_slow_prompts_leave_the_threads_to_others_and_stop_when_their_clients_leave(start):
    served = start(math.inf)
    with contextlib.ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(served.send(CHAT, messages=ENDLESS))
        until(lambda: len(served.attempts) >= 9)  # two for each, and one on the last level
        assert served.complete().status_code == 200
        assert served.complete("x" * 300_000, truncate_prompt_tokens=9).status_code == 200
    count = 'http_requests_total{handler="/v1/chat/completions",method="POST",status="4xx"} 4'
    until(lambda: count in served.http.get("/metrics").text)
    assert not rendering()


def test_an_interrupted_request_starts_again_and_is_answered(start, monkeypatch):
    served = start(math.inf)
    render = served.client.render_chat

    def slow_twice(messages, **options):
        return render(ENDLESS if len(served.attempts) < 2 else messages, **options)

    monkeypatch.setattr(served.client, "render_chat", slow_twice)
    assert served.chat().json()["choices"][0]["message"]["content"] == "Hello!"
    assert served.attempts == ["endless", "endless", "Hi"]


def test_an_interrupt_that_a_finalizer_discards_is_sent_again_quietly(start, monkeypatch, capfd):
    served = start(0.02)
    render = served.client.render_chat

    class Finalized:
        def __del__(self):
            render(ENDLESS)

    def finalizing(messages, **options):
        Finalized()
        return render(messages, **options)

    monkeypatch.setattr(served.client, "render_chat", finalizing)
    assert served.chat(ENDLESS).status_code == 400
    assert capfd.readouterr().err == ""


def test_a_slow_prompt_does_not_keep_a_stopped_server_alive(start):
    served = start(math.inf)
    with served.send(CHAT, messages=ENDLESS):
        until(lambda: len(served.attempts) == 3 and rendering())
        served.server.handle_exit(signal.SIGTERM, None)
        until(lambda: not served.thread.is_alive() and not rendering())
