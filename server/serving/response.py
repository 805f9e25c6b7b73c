"""The one path from a generation route to the engine and back to the client."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from nibble.engine.errors import RequestError
from nibble.engine.frontend.input_processor import Prepared
from nibble.engine.outputs import Delta
from nibble.server.config import MAX_PROMPT_TOKENS
from nibble.server.serving.errors import ApiError, as_api_error
from nibble.server.serving.job import Job
from nibble.server.serving.service import Service
from nibble.server.serving.sse import json_response

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the chunks back
]


class Answer(Response, ABC):
    """Runs prepared prompts when it is sent. A subclass words the output as its API does."""

    job: Job  # while it is being sent

    def __init__(self, service: Service, prompts: Sequence[Prepared], streamed: bool) -> None:
        super().__init__()
        self.service, self.prompts, self.streamed = service, prompts, streamed
        self.arrived_at = 0.0

    @abstractmethod
    def whole(self, deltas: list[Delta]) -> dict[str, Any]:
        """The body, from one delta for each choice, in order."""

    @abstractmethod
    def frames(self, delta: Delta) -> str:
        """The events for one delta of a stream; there may be none."""

    @abstractmethod
    def last_frames(self) -> str: ...

    @abstractmethod
    def error_frames(self, error: ApiError) -> str: ...

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.job = Job(self.prompts, self.streamed, self.service.metrics, self.service.waker)
        with self.service.serving(self.job, self.arrived_at):
            sending = asyncio.create_task(
                self._stream(send) if self.streamed else self._send_whole(scope, receive, send)
            )
            hung_up = asyncio.create_task(_hang_up(receive))
            try:
                await asyncio.wait([sending, hung_up], return_when=asyncio.FIRST_COMPLETED)
            finally:
                hung_up.cancel()
                sending.cancel()
            if sending.done():
                sending.result()

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        deltas = sorted(await self.job.take(), key=lambda delta: delta.index)
        response = await asyncio.to_thread(lambda: json_response(self.whole(deltas)))
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        # The status waits for the first token, so that a request the engine refuses gets its own.
        deltas = await self.job.take()
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        scored = self.prompts[0].params.logprobs is not None  # such frames can be very large
        try:
            while not self.job.done:
                text = await asyncio.to_thread(self._word, deltas) if scored else self._word(deltas)
                if text:
                    await send({"type": "http.response.body", "body": text, "more_body": True})
                deltas = await self.job.take()
            text = await asyncio.to_thread(lambda: self._word(deltas) + self.last_frames().encode())
        except Exception as error:
            text = self.error_frames(as_api_error(error)).encode()
        await send({"type": "http.response.body", "body": text})

    def _word(self, deltas: list[Delta]) -> bytes:
        return "".join(map(self.frames, deltas)).encode()


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def check_size(prompt: Prepared, size_so_far: int = 0) -> int:
    """Each choice takes a copy of its prompt and options to the engine, and may bring scores back.
    Returns the request's size with this prompt."""
    sampling = prompt.choices[0]
    size = len(prompt.prompt_token_ids) * (1 + (sampling.prompt_logprobs or 0))
    size += len(sampling.logit_bias) + len(sampling.stop_token_ids)
    size += len(sampling.grammar.source) // 16 if sampling.grammar else 0
    size = size_so_far + size * len(prompt.choices)
    if size > MAX_PROMPT_TOKENS:
        message = (
            f"the prompts, with their logprobs and times n, are over {MAX_PROMPT_TOKENS} tokens: "
            "split the request"
        )
        raise RequestError(message, "n")
    return size
