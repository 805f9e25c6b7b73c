"""The response of every generation route: it runs the request, and sends JSON or an SSE stream."""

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
from nibble.server.serving.collector import OutputCollector
from nibble.server.serving.errors import ApiError, as_api_error
from nibble.server.serving.request_log import RequestLogger, RequestRecord
from nibble.server.serving.service import Service
from nibble.server.serving.sse import json_response
from nibble.server.serving.sse_stream import SseStream


class GenerationResponse(Response, ABC):
    """Runs prepared prompts when it is sent. A subclass formats the output for its API."""

    response_id: str  # the `id` in the body, which a subclass sets
    collector: OutputCollector  # while it is being sent

    def __init__(self, service: Service, prompts: Sequence[Prepared], streamed: bool) -> None:
        super().__init__()
        self.service, self.prompts, self.streamed = service, prompts, streamed
        self.arrived_at = 0.0

    @abstractmethod
    def full_body(self, deltas: list[Delta]) -> dict[str, Any]:
        """Build the body of a non-streaming response from one delta for each choice, in order."""

    @abstractmethod
    def stream_delta(self, delta: Delta) -> str:
        """Return the SSE events for one delta of a stream; there may be none."""

    @abstractmethod
    def stream_end(self) -> str:
        """Return the SSE events that end a stream."""

    @abstractmethod
    def stream_error(self, error: ApiError) -> str:
        """Return the SSE events that end a stream with an error."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.collector = OutputCollector(
            self.prompts, self.streamed, self.service.metrics, self.service.waker
        )
        self._record = record = RequestRecord.of(scope)
        record.response_id = self.response_id
        self._logger = RequestLogger(self.service.config, record.id, self.streamed)
        self._logger.log_inputs(self.prompts)
        with self.service.serving(self.collector, self.arrived_at):
            sending = asyncio.create_task(
                self._stream(send) if self.streamed else self._send_full(scope, receive, send)
            )
            disconnected = asyncio.create_task(_wait_for_disconnect(receive))
            try:
                await asyncio.wait([sending, disconnected], return_when=asyncio.FIRST_COMPLETED)
            finally:
                disconnected.cancel()
                sending.cancel()
                record.generation = self.collector.stats()
            if sending.done():
                sending.result()

    async def _take(self) -> list[Delta]:
        deltas = await self.collector.take()
        self._logger.log_outputs(deltas)
        return deltas

    async def _send_full(self, scope: Scope, receive: Receive, send: Send) -> None:
        deltas = sorted(await self._take(), key=lambda delta: delta.index)
        response = await asyncio.to_thread(lambda: json_response(self.full_body(deltas)))
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        stream = SseStream(send, self.service.config.sse_keep_alive_interval)
        scored = self.prompts[0].params.logprobs is not None  # such events can be very large
        try:
            # The status waits for the first token or keep-alive comment, so that a request that
            # the engine refuses gets its own.
            deltas = await stream.wait_for(self._take)
            await stream.start()
            while not self.collector.done:
                text = (
                    await asyncio.to_thread(self._encode_sse, deltas)
                    if scored
                    else self._encode_sse(deltas)
                )
                if text:
                    await stream.write(text)
                deltas = await stream.wait_for(self._take)
            text = await asyncio.to_thread(
                lambda: self._encode_sse(deltas) + self.stream_end().encode()
            )
        except Exception as error:
            if not stream.started:
                raise
            self._record.failed = True
            text = self.stream_error(as_api_error(error)).encode()
        await stream.write(text, more_body=False)

    def _encode_sse(self, deltas: list[Delta]) -> bytes:
        return "".join(map(self.stream_delta, deltas)).encode()


async def _wait_for_disconnect(receive: Receive) -> None:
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
