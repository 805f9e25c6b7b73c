"""Requests that are within every limit, but ask for huge responses or for slow grammars.

Each function is one client. It raises unless the server responds as it should, and returns the
bytes that it read. It hangs up once it has read `most`.
"""

import json
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.lib.live_server import HI, Served, until

Json = dict[str, Any]
HeavyClient = Callable[[Served, float], int]

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
CONTEXT = 2048  # the server's --max-model-len must be at least this
SLOW_SCHEMA = {"type": "integer", "multipleOf": 999983}


def names(count: int, seed: int = 0) -> list[str]:
    rng = random.Random(seed)
    return [f"{rng.getrandbits(32):x}_{number}" for number in range(count)]


def wide_object(count: int, required: bool, seed: int = 0) -> Json:
    keys = names(count, seed)
    return {
        "type": "object",
        "properties": {key: {"type": "boolean"} for key in keys},
        "required": keys if required else [],
        "additionalProperties": False,
    }


def long_echo(characters: int) -> Json:
    """Return a chat whose every choice repeats a long assistant turn."""
    messages = [*HI, {"role": "assistant", "content": "x" * characters}]
    options = {"continue_final_message": True, "truncate_prompt_tokens": 16, "max_tokens": 1}
    return {"messages": messages, "echo": True, "n": 128, **options}


def _download(served: Served, path: str, most: float, **body: Any) -> int:
    size, tail = 0, b""
    with served.http.stream("POST", path, content=json.dumps(body), timeout=600) as response:
        assert response.status_code == 200, response.read()
        for chunk in response.iter_raw():
            size, tail = size + len(chunk), (tail + chunk[-500:])[-500:]
            if size >= most:
                return size
    assert tail.endswith(b"\n\n" if body.get("stream") else b"}"), "the response was cut short"
    assert b'"error":{' not in tail, tail
    return size


def _at_once(count: int, client: Callable[[int], int]) -> int:
    with ThreadPoolExecutor(count) as pool:
        return sum(pool.map(client, range(count)))


def prompt_logprobs(served: Served, most: float) -> int:
    """Four completions at once, each with 1,400 tokens, n: 128 and prompt_logprobs: 20."""
    body = {"prompt": [65] * 1400, "n": 128, "prompt_logprobs": 20, "max_tokens": 1}
    return _at_once(4, lambda _: _download(served, COMPLETIONS, most, **body))


def echo(served: Served, most: float) -> int:
    """Two chats with echo, n: 128 and a 16 MB assistant turn, one of them streamed."""
    body, most = long_echo(16_000_000), min(most, 2**28)  # of 2 GB each
    return _at_once(2, lambda number: _download(served, CHAT, most, **body, stream=bool(number)))


def top_logprobs(served: Served, most: float) -> int:
    """A chat with n: 128, top_logprobs: 20 and up to 300 tokens each."""
    length = int(min(300, most / 100_000))
    options = {"logprobs": True, "top_logprobs": 20, "max_tokens": length, "ignore_eos": True}
    return _download(served, CHAT, most, messages=HI, n=128, **options)


def stalled_readers(served: Served, most: float) -> int:
    """16 streams that each have 60 MB of logprobs to read, and read 12 bytes."""
    body = {"prompt": [66] * 1400, "n": 128, "echo": True, "logprobs": 20, "max_tokens": 1}
    sockets = [served.send(COMPLETIONS, **body, stream=True) for _ in range(16)]
    try:
        assert all(sock.recv(12) == b"HTTP/1.1 200" for sock in sockets)
        until(lambda: not served.metric("num_requests_waiting"), seconds=600)
    finally:
        for sock in sockets:
            sock.close()
    return 12 * len(sockets)


def long_lists(served: Served, most: float) -> int:
    """2,048 prompts with 1,024 stop strings and a logit_bias for 256 tokens."""
    options = {"stop": names(1024), "logit_bias": dict.fromkeys(range(256), 1), "max_tokens": 8}
    return _download(served, COMPLETIONS, most, prompt=["Hi"] * 2048, **options)


def many_prompt_tokens(served: Served, most: float) -> int:
    """2,048 prompts of 1,900 token ids. The client hangs up once they are queued."""
    with served.send(COMPLETIONS, prompt=[[67] * 1900] * 2048, max_tokens=100, ignore_eos=True):
        until(lambda: served.metric("num_requests_waiting"))
    return 0


def tokenize(served: Served, most: float) -> int:
    """/tokenize with 4,000,000 characters and their strings, and /detokenize with as many ids."""
    size = _download(served, "/tokenize", most, prompt="word " * 800_000, return_token_strs=True)
    return size + _download(served, "/detokenize", most, tokens=[120] * 3_999_000)


def long_instructions(served: Served, most: float) -> int:
    """A Responses stream, whose events repeat its 16 MB of instructions three times."""
    options = {"truncate_prompt_tokens": 16, "max_output_tokens": 1, "stream": True}
    return _download(
        served, "/v1/responses", most, input="Hi", instructions="x" * 16_000_000, **options
    )


def slow_grammar(served: Served, most: float) -> int:
    """A schema that takes over 10 s to compile, with n: 4. The client hangs up meanwhile."""
    with served.send(COMPLETIONS, prompt="Hi", n=4, guided_json=SLOW_SCHEMA):
        until(lambda: served.metric("num_requests_waiting") >= 4)
        time.sleep(min(3, most / 10**7))
        assert served.complete(guided_regex="ab").json()["choices"][0]["text"] == "ab"
        assert served.metric("num_requests_waiting") >= 4, "it has already ended"
    until(lambda: not served.metric("num_requests_waiting"))
    return 0


def json_mode(served: Served, most: float) -> int:
    """Eight JSON-mode chats at once."""
    options = {"response_format": {"type": "json_object"}, "max_tokens": 32}
    return _at_once(8, lambda _: _download(served, CHAT, most, messages=HI, **options))


def deep_grammar(served: Served, most: float) -> int:
    """A chain of 50,000 references, and a grammar that overflows any stack."""
    links = {f"d{i}": {"items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(50_000)}
    schema = {"$ref": "#/$defs/d0", "$defs": links | {"d50000": {}}}
    nested = f'start: {"(" * 10**6}"a"{")" * 10**6}'
    answers = [served.complete(guided_json=schema), served.complete(guided_grammar=nested)]
    assert {answer.status_code for answer in answers} <= {200, 400}, answers[0].text
    return sum(len(answer.content) for answer in answers)


def many_choices(served: Served, most: float) -> int:
    """10,000 choices, with n: 8."""
    choices = names(10_000)
    answer = served.complete(guided_choice=choices, n=8, max_tokens=32)
    assert {choice["text"] for choice in answer.json()["choices"]} <= set(choices), answer.text
    return len(answer.content)


def many_properties(served: Served, most: float) -> int:
    """Schemas with 2,000 optional and with 2,000 required properties."""
    schemas = [wide_object(2000, required) for required in (False, True)]
    options = {"prompt": "Hi", "max_tokens": 64, "stream": True}
    return sum(_download(served, COMPLETIONS, most, guided_json=one, **options) for one in schemas)


CLIENTS: list[HeavyClient] = [
    *(prompt_logprobs, echo, top_logprobs, stalled_readers, long_lists, many_prompt_tokens),
    *(tokenize, long_instructions),
    *(slow_grammar, json_mode, deep_grammar, many_choices, many_properties),
]
