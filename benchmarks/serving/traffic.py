"""The soak's kinds of request. Each raises unless the server responds as it should."""

import asyncio
import contextlib
import json
import random
import socket
import string
import struct
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import aiohttp

from benchmarks.lib.live_server import WEATHER, Served
from benchmarks.serving.heavy_clients import SLOW_SCHEMA, long_echo, names, wide_object

Json = dict[str, Any]

LONGEST = 32  # tokens of a good answer


@dataclass
class Connection:
    session: aiohttp.ClientSession  # keeps one connection alive
    port: int
    rng: random.Random
    answers: dict[str, list[int]]  # greedy ones by prompt, from before the load began

    def text(self) -> str:
        """Return a new prompt. Half of them share a prefix."""
        return self.rng.choice(["", "A shared prefix that fills two pages. "]) + _words(self.rng)

    def chat(self) -> list[Json]:
        return [{"role": "user", "content": self.text()}]

    def length(self) -> int:
        return self.rng.randint(1, LONGEST)

    async def post(self, path: str, **body: Any) -> list[Json]:
        """Post a request, and return its response or each chunk of its stream."""
        async with self.session.post(path, json=body) as response:
            text = await response.text()
        assert response.status == 200, text
        if not body.get("stream"):
            return [json.loads(text)]
        lines = [line[6:] for line in text.splitlines() if line.startswith("data: ")]
        assert "completions" not in path or lines.pop() == "[DONE]", "the stream has no end"
        return [json.loads(line) for line in lines]

    @contextlib.asynccontextmanager
    async def raw(self, content: bytes) -> AsyncIterator[asyncio.StreamReader]:
        """Sends bytes on a socket of their own, and afterwards closes or resets it."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        try:
            if self.rng.random() < 0.5:
                sock = writer.get_extra_info("socket")
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            writer.write(content)
            yield reader
        finally:
            writer.close()


def learn_answers(served: Served, rng: random.Random) -> dict[str, list[int]]:
    options = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return {
        prompt: served.complete(prompt, max_tokens=LONGEST, **options).json()["choices"][0][
            "token_ids"
        ]
        for prompt in [_words(rng) for _ in range(16)]
    }


def _words(rng: random.Random) -> str:
    return "".join(rng.choices(string.ascii_lowercase + "  é☃", k=rng.randint(1, 60)))


async def greedy(to: Connection) -> None:
    """Check that neither preemption nor other requests change a greedy answer."""
    prompt, length = to.rng.choice(list(to.answers)), to.length()
    chunks = await to.post(
        "/v1/completions",
        prompt=prompt,
        max_tokens=length,
        temperature=0,
        ignore_eos=True,
        return_token_ids=True,
        stream=to.rng.random() < 0.5,
        cache_salt=to.rng.choice([None, str(to.rng.random())]),
    )
    tokens = [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]
    assert tokens == to.answers[prompt][:length], "the tokens differ from an idle server's"


async def prompt_logprobs(to: Connection) -> None:
    prompts = [list(to.text().encode()) for _ in range(2)]
    (answer,) = await to.post(
        "/v1/completions", prompt=prompts, echo=True, logprobs=2, max_tokens=1
    )
    counts = [len(choice["logprobs"]["token_logprobs"]) for choice in answer["choices"]]
    assert counts == [len(prompt) + 1 for prompt in prompts], "logprobs are missing"


async def chat(to: Connection) -> None:
    n, length, stream = to.rng.choice([1, 1, 2]), to.length(), to.rng.random() < 0.5
    *_, last = await to.post(
        "/v1/chat/completions",
        messages=to.chat(),
        n=n,
        max_tokens=length,
        ignore_eos=True,
        top_p=0.9,
        frequency_penalty=0.5,
        stream=stream,
        stream_options={"include_usage": True} if stream else None,
    )
    assert last["usage"]["completion_tokens"] == n * length, "tokens are missing"


async def structured(to: Connection) -> None:
    choices = ["yes", "no", str(to.rng.getrandbits(32))]
    (answer,) = await to.post(
        "/v1/chat/completions", messages=to.chat(), structured_outputs={"choice": choices}
    )
    assert answer["choices"][0]["message"]["content"] in choices, "the grammar was broken"


async def tool_call(to: Connection) -> None:
    (answer,) = await to.post(
        "/v1/messages",
        messages=to.chat(),
        max_tokens=300,
        tools=[{"name": "weather", "input_schema": WEATHER["parameters"]}],
        tool_choice={"type": "tool", "name": "weather"},
    )
    assert answer["content"][0]["input"]["city"] in ("Oslo", "Rome"), "the schema was broken"


async def response(to: Connection) -> None:
    length = to.length()
    *_, last = await to.post(
        "/v1/responses", input=to.text(), max_output_tokens=length, ignore_eos=True, stream=True
    )
    assert last["response"]["usage"]["output_tokens"] == length, "tokens are missing"


def _endless(to: Connection, stream: bool) -> bytes:
    body = {"prompt": to.text(), "max_tokens": 300, "ignore_eos": True, "stream": stream}
    if to.rng.random() < 0.2:
        body["structured_outputs"] = {"regex": "[a-z]{300}"}
    return _http("/v1/completions", body)


def _http(path: str, body: Json) -> bytes:
    content = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nhost: x\r\ncontent-length: {len(content)}\r\n\r\n"
    return head.encode() + content


async def hang_up_sending(to: Connection) -> None:
    request = _endless(to, stream=True)
    async with to.raw(request[: to.rng.randrange(len(request))]):
        await asyncio.sleep(to.rng.random() / 10)


async def hang_up_waiting(to: Connection) -> None:
    async with to.raw(_endless(to, stream=to.rng.random() < 0.5)):
        await asyncio.sleep(to.rng.random() ** 3 * 3)


async def hang_up_reading(to: Connection) -> None:
    async with to.raw(_endless(to, stream=True)) as reader:
        assert b" 200 " in await reader.readline(), "the stream did not start"
        await reader.readuntil(b"data: ")


_BAD_FIELDS = [
    {"prompt": [1, 10**6]},
    {"prompt": "x" * 600},
    {"prompt": "\ud800"},
    {"stop_token_ids": [10**6]},
    {"logit_bias": {"1000000": 1}},
    {"temperature": float("nan")},
    {"seed": 2**64},
    {"n": 10**6},
    {"min_tokens": 9, "max_tokens": 8},
    {"stream_options": {"include_usage": True}},
    {"structured_outputs": {"json": {"type": "nothing"}}},
    {"structured_outputs": {"regex": "("}},
]
_BAD_BODIES = [b"", b'{"prompt": "cut sh', b"\xff\xfe", b"[" * 10_000, b"[]"]
_BAD_BODIES += [json.dumps({"prompt": "Hi"} | fields).encode() for fields in _BAD_FIELDS]


async def malformed_body(to: Connection) -> None:
    async with to.session.post("/v1/completions", data=to.rng.choice(_BAD_BODIES)) as refusal:
        assert refusal.status == 400, f"status {refusal.status}"
        assert (await refusal.json())["error"]["message"]


async def malformed_http(to: Connection) -> None:
    head = b"POST /v1/completions HTTP/1.1\r\nhost: x\r\n"
    broken = [
        b"\0not HTTP\r\n\r\n",
        head + b"content-length: -1\r\n\r\n",
        head + b"transfer-encoding: chunked\r\n\r\nno size\r\n",
    ]
    async with to.raw(to.rng.choice(broken)) as reader:
        assert b" 400 " in await reader.readline(), "it was not refused"


async def _read_some(to: Connection, path: str, **body: Any) -> None:
    """Read the start of a huge response, stall, and hang up."""
    async with to.raw(_http(path, body | {"stream": to.rng.random() < 0.5})) as reader:
        assert b" 200 " in await reader.readline(), "the response did not start"
        await reader.readexactly(200_000)
        await asyncio.sleep(to.rng.random() * 3)


async def huge_logprobs(to: Connection) -> None:
    options = {"n": 128, "echo": True, "logprobs": 20, "max_tokens": 1}
    await _read_some(to, "/v1/completions", prompt=[to.rng.randrange(256)] * 200, **options)


async def huge_echo(to: Connection) -> None:
    await _read_some(to, "/v1/chat/completions", **long_echo(1_000_000))


async def slow_grammar(to: Connection) -> None:
    """Hang up while a grammar compiles. Its title makes it a new one."""
    body = {"prompt": "Hi", "n": 4, "guided_json": SLOW_SCHEMA | {"title": to.text()}}
    async with to.raw(_http("/v1/completions", body)):
        await asyncio.sleep(to.rng.random() * 3)


async def many_choices(to: Connection) -> None:
    choices = names(10_000, to.rng.randrange(4))
    (answer,) = await to.post("/v1/completions", prompt="Hi", guided_choice=choices, max_tokens=32)
    assert answer["choices"][0]["text"] in choices, "the grammar was broken"


async def many_properties(to: Connection) -> None:
    schema = wide_object(2000, required=to.rng.random() < 0.5)
    (answer,) = await to.post("/v1/completions", prompt="Hi", guided_json=schema, max_tokens=8)
    assert answer["choices"][0]["text"].startswith("{"), "the schema was broken"


HEAVY = [huge_logprobs, huge_echo, slow_grammar, many_choices, many_properties]
GOOD = [*[greedy, chat] * 6, *[prompt_logprobs, structured, response] * 2, tool_call]
BAD = [hang_up_sending, hang_up_waiting, hang_up_reading, malformed_body, malformed_body]
BAD += [malformed_http]
