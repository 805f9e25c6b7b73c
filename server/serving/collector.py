"""Collects an HTTP request's outputs in the client's reader thread, for the event loop to send."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from nibble.engine.errors import NibbleError
from nibble.engine.frontend.client import Client
from nibble.engine.frontend.input_processor import Prepared
from nibble.engine.frontend.output_processor import RequestHandle
from nibble.engine.outputs import Delta, DeltaBuffer
from nibble.server.serving.metrics import Metrics, RequestMetrics
from nibble.server.serving.request_log import GenerationStats

_PAUSE_SHARE = 0.5  # of the time that a round of sends took
_MIN_PAUSE_SECONDS = 0.001  # the event loop's timers count milliseconds
_MAX_PAUSES = 8  # in a row


class LoopWaker:
    """Wakes the event loop once a step, however many streams have output.

    Sending then pauses, so that it does not keep the GIL from the thread that reads the engine.
    The pause is longer while new requests keep arriving, so that a burst joins the batch soon.
    Tokens that arrive during a pause are sent together in the next chunk.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.due: deque[asyncio.Event] = deque()
        self.admitting = False  # set by each new request
        self._loop = loop
        self._busy = False

    def end_step(self) -> None:
        """Wake the streams that have output. The reader thread calls this after each step."""
        if self.due and not self._busy:
            self._busy = True
            self._loop.call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        started = time.monotonic()
        for _ in range(len(self.due)):
            self.due.popleft().set()
        # This runs after the tasks that were just woken.
        self._loop.call_soon(lambda: self._pause((time.monotonic() - started) * _PAUSE_SHARE, 0))

    def _pause(self, seconds: float, taken: int) -> None:
        wanted = taken == 0 or (self.admitting and taken < _MAX_PAUSES)
        self.admitting = False
        if wanted and seconds >= _MIN_PAUSE_SECONDS:
            self._loop.call_later(seconds, self._pause, seconds, taken + 1)
        else:
            self._busy = False
            self.end_step()


@dataclass(slots=True)
class _Progress:
    num_tokens: int = 0
    first_at: float = 0.0
    last_at: float = 0.0
    finish_reason: str | None = None


class OutputCollector:
    """Holds the deltas of one HTTP request until they are sent, and records its metrics.

    Choice c of prompt p has the index p * n + c. A choice has at most one delta waiting: later ones
    are merged into it. So a client that reads slowly costs no more memory than its output, and a
    choice that is not streamed is one delta. `on_held` is told the bytes of output that are held.
    """

    def __init__(
        self,
        prompts: Sequence[Prepared],
        streamed: bool,
        metrics: Metrics,
        waker: LoopWaker,
        on_held: Callable[[int], None],
    ) -> None:
        self.prompts = prompts
        self.n = prompts[0].params.n
        self.size = len(prompts) * self.n
        self.handles: list[RequestHandle] = []
        self.done = False  # every choice's last delta has been taken
        self._streamed, self._metrics, self._waker = streamed, metrics, waker
        self._on_held = on_held
        self._arrived_at = 0.0
        self._ready = asyncio.Event()
        self._lock = threading.Lock()  # for the rest, which the reader thread writes
        self._progress = [_Progress() for _ in range(self.size)]
        self._waiting: dict[int, Delta | DeltaBuffer] = {}
        self._waiting_bytes = 0
        self.taken_bytes = 0  # of the deltas that are being sent
        self._num_unfinished = self.size
        self.error: NibbleError | None = None
        # Prompt logprobs come with a prompt's first choice, so the others wait for that one.
        scored = prompts[0].params.prompt_logprobs is not None
        self._unscored = set(range(len(prompts))) if scored else set()

    def submit(self, client: Client, arrived_at: float) -> None:
        self._arrived_at = arrived_at
        batch = [
            (prompt, partial(self._add, prompt_index))
            for prompt_index, prompt in enumerate(self.prompts)
        ]
        with self._lock:  # a first delta can come before submit_all has returned
            self.handles = client.submit_all(batch)

    def close(self, client: Client) -> None:
        client.abort(*self.handles)
        for handle in self.handles:
            handle.on_delta = _discard  # breaks a cycle that would hold the prompts in memory
        self._waiting = {}
        replicas = (replica for handle in self.handles for replica in handle.replicas)
        for replica, progress in zip(replicas, self._progress, strict=False):
            if not progress.finish_reason:
                self._metrics.replicas[replica].finished["error" if self.error else "abort"] += 1

    def stats(self) -> GenerationStats:
        """Summarize a submitted request. Unfinished choices count as aborted, or as failed."""
        unfinished = "error" if self.error else "abort"
        reasons = {choice.finish_reason or unfinished for choice in self._progress}
        begun = [choice for choice in self._progress if choice.first_at]
        return GenerationStats(
            params=self.prompts[0].params,
            num_sequences=self.size,
            prompt_tokens=sum(len(prompt.prompt_token_ids) for prompt in self.prompts),
            cached_tokens=sum(handle.num_cached_tokens for handle in self.handles),
            completion_tokens=sum(choice.num_tokens for choice in begun),
            finish_reasons=sorted(reasons),
            submitted_at=self.handles[0].submitted_at,
            scheduled_at=min((h.started_at for h in self.handles if h.started_at), default=None),
            first_token_at=min((choice.first_at for choice in begun), default=None),
            last_token_at=max((choice.last_at for choice in begun), default=None),
        )

    async def take(self) -> list[Delta]:
        """Wait for output, and return the deltas that have arrived since the last call."""
        with self._lock:  # those of the last call have been sent
            self.taken_bytes = 0
            self._on_held(self._waiting_bytes)
        while True:
            await self._ready.wait()
            self._ready.clear()
            with self._lock:
                if self.error:
                    raise self.error
                if deltas := self._take_waiting():
                    self.done = not self._num_unfinished
                    return deltas

    def _take_waiting(self) -> list[Delta]:
        waiting, self._waiting = self._waiting, {}
        if self._unscored:
            held = [index for index in waiting if index // self.n in self._unscored]
            self._waiting = {index: waiting.pop(index) for index in held}
        if not waiting:
            return []
        self.taken_bytes, self._waiting_bytes = self._waiting_bytes, 0
        # Each buffer is freed before the next one's text is copied.
        taken = map(waiting.pop, list(waiting))
        return [one if isinstance(one, Delta) else one.merged() for one in taken]

    def _add(self, prompt_index: int, delta: Delta) -> None:
        """Store a delta. This runs in the reader thread, for every token."""
        with self._lock:
            if delta.error:
                self.error = delta.error
                self._waker.due.append(self._ready)
                return
            delta.index += prompt_index * self.n
            self._record(prompt_index, delta)
            if delta.finish_reason:
                self._num_unfinished -= 1
            earlier = self._waiting.setdefault(delta.index, delta)
            if earlier is not delta:
                if isinstance(earlier, Delta):
                    earlier = self._waiting[delta.index] = DeltaBuffer(earlier)
                earlier.add(delta)
            self._waiting_bytes += delta.num_bytes()
            self._on_held(self._waiting_bytes + self.taken_bytes)
            if not self._num_unfinished or (self._streamed and earlier is delta):
                self._waker.due.append(self._ready)

    def _record(self, prompt_index: int, delta: Delta) -> None:
        handle, progress = self.handles[prompt_index], self._progress[delta.index]
        metrics = self._metrics.replicas[handle.replicas[delta.index % self.n]]
        now = time.monotonic()
        metrics.generation_tokens += len(delta.token_ids)
        if progress.first_at:
            metrics.between_tokens.observe(now - progress.last_at)
        else:
            progress.first_at = now
            metrics.first_token.observe(now - self._arrived_at)
            if delta.index % self.n == 0:
                metrics.prompt_tokens += len(self.prompts[prompt_index].prompt_token_ids)
                metrics.prompt_tokens_cached += handle.num_cached_tokens
                self._unscored.discard(prompt_index)
        progress.last_at, progress.num_tokens = now, delta.num_tokens
        if delta.finish_reason:
            metrics.finished[delta.finish_reason] += 1
            self._record_finished(metrics, handle, progress)
            progress.finish_reason = delta.finish_reason
            choices = self._progress[prompt_index * self.n : (prompt_index + 1) * self.n]
            if all(choice.finish_reason for choice in choices):
                metrics.longest.observe(max(choice.num_tokens for choice in choices))

    def _record_finished(
        self, metrics: RequestMetrics, handle: RequestHandle, progress: _Progress
    ) -> None:
        started_at = handle.started_at or progress.first_at
        decoding = progress.last_at - progress.first_at
        metrics.latency.observe(progress.last_at - self._arrived_at)
        metrics.queued.observe(started_at - handle.submitted_at)
        metrics.prefill.observe(progress.first_at - started_at)
        metrics.decode.observe(decoding)
        metrics.inference.observe(progress.last_at - started_at)
        metrics.per_token.observe(decoding / max(progress.num_tokens - 1, 1))
        metrics.prompt_length.observe(len(handle.prepared.prompt_token_ids))
        metrics.output_length.observe(progress.num_tokens)


def _discard(delta: Delta) -> None:
    pass
