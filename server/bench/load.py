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
from nibble.server.bench.prompts import Sample
from nibble.server.bench.stream import Stream, error_message

_PROBE_TIMEOUT = aiohttp.ClientTimeout(total=30)


@dataclass(frozen=True)
class Target:
    base_url: str
    endpoint: str
    session: aiohttp.ClientSession

    async def first_model(self, wait_seconds: float) -> str | None:
        """Waits until the server answers. None if it lists no model."""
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
        """By the server's /tokenize, which not every server has."""
        request = {"model": model, "prompt": text, "add_special_tokens": False}
        with contextlib.suppress(aiohttp.ClientError, OSError, TypeError, LookupError):
            return len((await self._probe("POST", "/tokenize", request))[1]["tokens"])
        return None

    async def generate(self, body: bytes) -> Stream:
        """Never raises: whatever goes wrong is the stream's error."""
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


def request_body(sample: Sample, chat: bool, fields: dict[str, Any]) -> bytes:
    prompt = sample.prompt
    body: dict[str, Any] = {"prompt": prompt, "max_tokens": sample.max_tokens}
    if chat:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        body = {"messages": messages, "max_completion_tokens": sample.max_tokens}
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    return json.dumps(body | streaming | fields).encode()


def arrival_times(
    count: int, rate: float, burstiness: float, rng: np.random.Generator
) -> list[float]:
    """Seconds from the start. Gaps follow a gamma law, which at burstiness 1 is Poisson's."""
    if rate == math.inf:
        return [0.0] * count
    gaps = np.ones(count) if burstiness == math.inf else rng.gamma(burstiness, size=count)
    # Scaled to their mean, so that a short run has the rate asked for whatever the seed.
    times = np.cumsum(gaps) - gaps
    return (times * (count / rate / (gaps.sum() or 1))).tolist()


async def drive(
    target: Target,
    bodies: Sequence[bytes],
    arrivals: Sequence[float],
    concurrency: int | None,
    on_end: Callable[[Stream], object],
) -> list[Stream]:
    """One stream for each body. An arrival never waits for an answer, only for a free slot."""
    slots = asyncio.Semaphore(concurrency or len(bodies))

    async def send(body: bytes) -> Stream:
        try:
            stream = await target.generate(body)
        finally:
            slots.release()
        on_end(stream)
        return stream

    tasks, start = [], time.perf_counter()
    async with asyncio.TaskGroup() as group:
        for body, arrival in zip(bodies, arrivals, strict=True):
            await asyncio.sleep(max(0.0, start + arrival - time.perf_counter()))
            await slots.acquire()
            tasks.append(group.create_task(send(body)))
    return [task.result() for task in tasks]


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
