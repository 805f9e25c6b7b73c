"""The response of every generation route: it runs the request, and sends JSON or an SSE stream."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from starlette.types import Receive, Scope, Send

from nibble.engine.frontend.input_processor import Prepared
from nibble.engine.outputs import Delta
from nibble.server.serving.collector import OutputCollector
from nibble.server.serving.errors import ApiError, as_api_error
from nibble.server.serving.request_log import RequestLogger, RequestRecord
from nibble.server.serving.request_size import input_bytes, least_output_bytes
from nibble.server.serving.service import Service
from nibble.server.serving.sliced_response import SlicedResponse
from nibble.server.serving.slices import next_slice
from nibble.server.serving.sse_stream import SseStream

_INLINE_BYTES = 2**14  # of output that the event loop itself may encode at once
_DROPPED_WRITE_SECONDS = 1.0  # for the error event of a stream that the budget has dropped


class GenerationResponse(SlicedResponse, ABC):
    """Runs prepared prompts when it is sent. A subclass formats the output for its API."""

    response_id: str  # the `id` in the body, which a subclass sets
    collector: OutputCollector  # while it is being sent
    keeps_request = True  # it holds parts of the parsed request, such as tools

    def __init__(self, service: Service, prompts: Sequence[Prepared], streamed: bool) -> None:
        super().__init__(service)
        # A list takes ten times the memory, for as long as the request is queued.
        self.prompts = [
            replace(p, prompt_token_ids=array("i", p.prompt_token_ids)) for p in prompts
        ]
        self.streamed = streamed
        self.slow_to_encode = prompts[0].params.logprobs is not None
        self.arrived_at = 0.0
        self.request_bytes = 0  # about what the parsed request takes
        self._inside_event = False
        self._input_bytes = input_bytes(prompts)
        if not streamed:
            service.budget.check_request(self._input_bytes + least_output_bytes(prompts))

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
        service = self.service
        self._record = record = RequestRecord.of(scope)
        record.response_id = self.response_id
        self._logger = RequestLogger(service.config, record.id, self.streamed)
        self._logger.log_inputs(self.prompts)
        stream = SseStream(send, service.config.sse_keep_alive_interval)
        held = self._input_bytes + self.keeps_request * self.request_bytes
        with self._charged(held) as account:
            self.collector = OutputCollector(
                self.prompts,
                self.streamed,
                service.metrics,
                service.waker,
                lambda output_bytes: account.hold(held + output_bytes),
            )
            with service.serving(self.collector, self.arrived_at):
                try:
                    sending = self._stream(stream) if self.streamed else self._send_full(send)
                    await self._run(sending, receive)
                finally:
                    self.collector.error = self.collector.error or self.dropped
                    record.generation = self.collector.stats()
        if not stream.started:
            self._raise_if_dropped()
        elif self.dropped and not self._inside_event:  # else the connection is just closed
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_DROPPED_WRITE_SECONDS):
                    await self._send_error(stream, self.dropped)

    async def _take(self) -> list[Delta]:
        deltas = await self.collector.take()
        self._logger.log_outputs(deltas)
        return deltas

    async def _send_full(self, send: Send) -> None:
        deltas = sorted(await self._take(), key=lambda delta: delta.index)
        await self._send_json(lambda: self.full_body(deltas), send)

    async def _stream(self, stream: SseStream) -> None:
        try:
            while not self.collector.done:
                # The status waits for the first token or keep-alive comment, so that a request
                # that the engine refuses gets its own.
                await self._send_events(stream, await stream.wait_for(self._take))
        except Exception as error:
            if not stream.started or self._inside_event:
                raise
            await self._send_error(stream, as_api_error(error))

    async def _send_events(self, stream: SseStream, deltas: list[Delta]) -> None:
        await stream.start()
        pieces, done = self._encode_sse(deltas), self.collector.done
        if done or self.slow_to_encode or self.collector.taken_bytes > _INLINE_BYTES:
            data, more = await asyncio.to_thread(next_slice, pieces)
        else:
            data, more = next_slice(pieces)
        while more:
            await stream.write(data)
            self._inside_event = not data.endswith(b"\n\n")
            data, more = await self._later_slice(pieces)
        if data or done:
            await stream.write(data, more_body=not done)
        self._inside_event = False

    async def _send_error(self, stream: SseStream, error: ApiError) -> None:
        self._record.failed = True
        events = "".join(self.deferred.expand(self.stream_error(error)))
        await stream.write(events.encode(), more_body=False)

    def _encode_sse(self, deltas: list[Delta]) -> Iterator[str]:
        for delta in deltas:
            yield from self.deferred.expand(self.stream_delta(delta))
        if self.collector.done:
            yield from self.deferred.expand(self.stream_end())
