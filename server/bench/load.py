"""Sends requests to the server, on a schedule and within a limit on concurrency."""

import asyncio
import contextlib
import json
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import aiohttp
import numpy as np

from nibble.engine.errors import ConfigError
from nibble.server.bench.prompts import Conversation, Sample
from nibble.server.bench.stream import Stream, error_message

_PROBE_TIMEOUT = aiohttp.ClientTimeout(total=30)


@dataclass(frozen=True)
class Client:
    """Calls one server."""

    base_url: str
    endpoint: str
    session: aiohttp.ClientSession

    async def first_model(self, wait_seconds: float) -> str | None:
        """Wait until the server answers, and return the first model that it lists, if any."""
        deadline = time.monotonic() + wait_seconds
        while True:
            try:
                status, body = await self._probe("GET", "/v1/models")
                problem = f"HTTP {status}: {error_message(body)}"
            except (aiohttp.ClientError, OSError) as error:
                status, problem = None, _describe(error)
            if status is not None and status < 500:
                break
            if time.monotonic() >= deadline:
                raise ConfigError(
                    f"no server is ready at {self.base_url} ({problem}); start one, name it with "
                    "--base-url, or wait for it with --ready-check-timeout-sec"
                )
            await asyncio.sleep(0.5)
        if status == 401:
            raise ConfigError(f"{self.base_url} wants a key ({problem}); pass it as --api-key")
        with contextlib.suppress(TypeError, LookupError):
            return str(body["data"][0]["id"])
        return None

    async def count_tokens(self, model: str, text: str) -> int | None:
        """Count a text's tokens by /tokenize. Return None if the server lacks that route."""
        request = {"model": model, "prompt": text, "add_special_tokens": False}
        with contextlib.suppress(aiohttp.ClientError, OSError, TypeError, LookupError):
            return len((await self._probe("POST", "/tokenize", request))[1]["tokens"])
        return None

    async def generate(self, body: bytes) -> Stream:
        """Send one request and time its answer. A failure is recorded in the stream, not raised."""
        clock = time.perf_counter
        stream = Stream(clock())
        try:
            async with self.session.post(
                self.base_url + self.endpoint, data=body, allow_redirects=False
            ) as response:
                if response.status != 200:
                    stream.error = f"HTTP {response.status}: {error_message(await _body(response))}"
                    return stream
                read = response.content.readany
                while data := await read():
                    stream.feed(data, clock())
                stream.finish(clock())
                if stream.ended is None and response.content_type == "application/json":
                    stream.error = "the server answered whole, not as a stream"
        except (aiohttp.ClientError, OSError) as error:
            stream.error = stream.error or _describe(error)
        return stream

    async def _probe(self, method: str, path: str, body: Any = None) -> tuple[int, Any]:
        async with self.session.request(
            method, self.base_url + path, json=body, timeout=_PROBE_TIMEOUT, allow_redirects=False
        ) as response:
            return response.status, await _body(response)


def open_session(headers: dict[str, str], silence_seconds: float) -> aiohttp.ClientSession:
    silence = None if silence_seconds == math.inf else silence_seconds
    return aiohttp.ClientSession(
        # Servers drop idle connections, uvicorn after 5 s; reusing one just then fails a request.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        headers={"Content-Type": "application/json", "Accept-Encoding": "identity"} | headers,
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=silence, sock_read=silence),
    )


@dataclass(frozen=True)
class RequestFormat:
    """Builds request bodies for the chat or the completions route."""

    chat: bool
    fields: dict[str, Any]  # these go with every request

    def body(self, sample: Sample) -> bytes:
        body: dict[str, Any] = {"prompt": sample.prompt, "max_tokens": sample.max_tokens}
        if self.chat:
            body = {"messages": _messages(sample), "max_completion_tokens": sample.max_tokens}
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        return json.dumps(body | streaming | self.fields).encode()

    def with_history(self, previous: Sample, answer: str, sample: Sample) -> Sample:
        """The next request of a conversation: the previous one, its answer, and the new prompt."""
        if not self.chat:
            return Sample(f"{previous.prompt}{answer}\n\n{sample.prompt}", sample.max_tokens)
        history = [*_messages(previous), {"role": "assistant", "content": answer}]
        return Sample(history + _messages(sample), sample.max_tokens)


def _messages(sample: Sample) -> list[Any]:
    prompt = sample.prompt
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def arrival_times(
    count: int, rate: float, burstiness: float, rng: np.random.Generator
) -> list[float]:
    """Seconds from the start, with gamma-distributed gaps. Burstiness 1 is a Poisson process."""
    if rate == math.inf:
        return [0.0] * count
    gaps = np.ones(count) if burstiness == math.inf else rng.gamma(burstiness, size=count)
    # The gaps are rescaled, so that a short run has the rate asked for whatever the seed.
    times = np.cumsum(gaps) - gaps
    return (times * (count / rate / (gaps.sum() or 1))).tolist()


class Load:
    """The conversations of one run. Their first requests are encoded before the clock starts."""

    def __init__(self, format: RequestFormat, conversations: Sequence[Conversation]) -> None:
        self._format, self.conversations = format, conversations
        self._first_bodies = [format.body(conversation[0]) for conversation in conversations]

    async def send(
        self,
        client: Client,
        arrivals: Sequence[float],
        concurrency: int | None,
        on_end: Callable[[Stream], object],
    ) -> list[Stream]:
        """Start each conversation at its arrival time, and return a stream for each request sent.

        An arrival waits only for the limit on concurrency. A conversation counts against that
        limit until its last answer, and ends early if a request fails.
        """
        semaphore = asyncio.Semaphore(concurrency or len(arrivals))
        tasks, start = [], time.perf_counter()
        async with asyncio.TaskGroup() as group:
            for index, arrival in enumerate(arrivals):
                await asyncio.sleep(max(0.0, start + arrival - time.perf_counter()))
                await semaphore.acquire()
                tasks.append(group.create_task(self._converse(client, index, on_end)))
                tasks[-1].add_done_callback(lambda _: semaphore.release())
        return [stream for task in tasks for stream in task.result()]

    async def _converse(
        self, client: Client, index: int, on_end: Callable[[Stream], object]
    ) -> list[Stream]:
        streams: list[Stream] = []
        request, body = self.conversations[index][0], self._first_bodies[index]
        for turn, sample in enumerate(self.conversations[index]):
            if turn:
                request = self._format.with_history(request, streams[-1].text, sample)
                body = self._format.body(request)
            streams.append(stream := await client.generate(body))
            stream.conversation, stream.turn = index, turn
            on_end(stream)
            if stream.error:
                break
        return streams


async def _body(response: aiohttp.ClientResponse) -> Any:
    text = (await response.read()).decode(errors="replace")
    try:
        return json.loads(text)
    except ValueError:
        return text


def _describe(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "timed out"
    return f"{type(error).__name__}: {error_message(error)}"
