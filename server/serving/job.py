"""One HTTP request's work in the engine, and the hand-over of its output to the event loop."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from nibble.engine.errors import NibbleError
from nibble.engine.frontend.client import Client
from nibble.engine.frontend.input_processor import Prepared
from nibble.engine.frontend.output_processor import Generation
from nibble.engine.outputs import Delta
from nibble.server.serving.metrics import Metrics

_REST_SHARE = 0.5  # of the time that a round of sends took
_SHORTEST_REST = 0.001  # the event loop's timers count milliseconds
_MOST_RESTS = 8  # in a row


class Waker:
    """Wakes the event loop once a step, however many streams have news.

    The loop then rests, so that sending never takes the whole interpreter from the thread that
    reads the engine, and it rests longer while new requests keep coming, so that a burst gets into
    the batch soon. Tokens that come meanwhile leave together in the next chunk.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.due: deque[asyncio.Event] = deque()
        self.admitting = False  # set by each new request
        self._loop = loop
        self._busy = False

    def end_step(self) -> None:
        """Called in the reader's thread."""
        if self.due and not self._busy:
            self._busy = True
            self._loop.call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        started = time.monotonic()
        for _ in range(len(self.due)):
            self.due.popleft().set()
        # This runs after the tasks that were just woken.
        self._loop.call_soon(lambda: self._rest((time.monotonic() - started) * _REST_SHARE, 0))

    def _rest(self, seconds: float, taken: int) -> None:
        wanted = taken == 0 or (self.admitting and taken < _MOST_RESTS)
        self.admitting = False
        if wanted and seconds >= _SHORTEST_REST:
            self._loop.call_later(seconds, self._rest, seconds, taken + 1)
        else:
            self._busy = False
            self.end_step()


@dataclass(slots=True)
class _Progress:
    num_tokens: int = 0
    first_at: float = 0.0
    last_at: float = 0.0
    ended: bool = False


class Job:
    """The choices of all the prompts, numbered in one run: choice c of prompt p is p * n + c.

    A choice has at most one delta waiting: later ones are merged into it. So a reader that falls
    behind costs no more memory than its answer, and an answer that is not streamed is one delta.
    """

    def __init__(
        self, prompts: Sequence[Prepared], streamed: bool, metrics: Metrics, waker: Waker
    ) -> None:
        self.prompts = prompts
        self.n = prompts[0].params.n
        self.size = len(prompts) * self.n
        self.generations: list[Generation] = []
        self.done = False  # every choice's last delta has been taken
        self._streamed, self._metrics, self._waker = streamed, metrics, waker
        self._arrived_at = 0.0
        self._news = asyncio.Event()
        self._lock = threading.Lock()  # for the rest, which the reader's thread writes
        self._progress = [_Progress() for _ in range(self.size)]
        self._waiting: dict[int, Delta] = {}
        self._texts: dict[int, list[str]] = {}  # of merged deltas; += would be quadratic
        self._num_open = self.size
        self._error: NibbleError | None = None
        # A prompt's scores come with its first choice, and the others must not overtake them.
        scored = prompts[0].params.prompt_logprobs is not None
        self._unscored = set(range(len(prompts))) if scored else set()

    def submit(self, client: Client, arrived_at: float) -> None:
        self._arrived_at = arrived_at
        batch = [(prompt, partial(self._add, place)) for place, prompt in enumerate(self.prompts)]
        with self._lock:  # a first delta can come before submit_all has returned
            self.generations = client.submit_all(batch)

    def close(self, client: Client) -> None:
        client.abort(*self.generations)
        for generation in self.generations:
            generation.on_delta = _discard  # breaks a cycle that would hold the prompts in memory
        if self.generations:
            self._metrics.finished["error" if self._error else "abort"] += self._num_open

    async def take(self) -> list[Delta]:
        """What has come since the last call, once there is something."""
        while True:
            await self._news.wait()
            self._news.clear()
            with self._lock:
                if self._error:
                    raise self._error
                if deltas := self._take_waiting():
                    self.done = not self._num_open
                    return deltas

    def _take_waiting(self) -> list[Delta]:
        waiting, self._waiting = self._waiting, {}
        if self._unscored:
            held = [index for index in waiting if index // self.n in self._unscored]
            self._waiting = {index: waiting.pop(index) for index in held}
        if self._texts:
            for index in self._texts.keys() & waiting.keys():
                waiting[index].text = "".join(self._texts.pop(index))
        return list(waiting.values())

    def _add(self, place: int, delta: Delta) -> None:
        """Runs in the reader's thread, for every token."""
        with self._lock:
            if delta.error:
                self._error = delta.error
                self._waker.due.append(self._news)
                return
            delta.index += place * self.n
            self._measure(place, delta)
            if delta.finish_reason:
                self._num_open -= 1
            earlier = self._waiting.setdefault(delta.index, delta)
            if earlier is not delta:
                self._merge(earlier, delta)
            if not self._num_open or (self._streamed and earlier is delta):
                self._waker.due.append(self._news)

    def _merge(self, earlier: Delta, delta: Delta) -> None:
        self._texts.setdefault(delta.index, [earlier.text]).append(delta.text)
        earlier.token_ids += delta.token_ids
        if earlier.logprobs is not None:
            earlier.logprobs += delta.logprobs or ()
        earlier.num_tokens = delta.num_tokens
        earlier.finish_reason, earlier.stop_reason = delta.finish_reason, delta.stop_reason

    def _measure(self, place: int, delta: Delta) -> None:
        metrics, progress, now = self._metrics, self._progress[delta.index], time.monotonic()
        metrics.generation_tokens += len(delta.token_ids)
        if progress.first_at:
            metrics.between_tokens.observe(now - progress.last_at)
        else:
            progress.first_at = now
            metrics.first_token.observe(now - self._arrived_at)
            if delta.index % self.n == 0:
                metrics.prompt_tokens += len(self.prompts[place].prompt_token_ids)
                self._unscored.discard(place)
        progress.last_at, progress.num_tokens = now, delta.num_tokens
        if delta.finish_reason:
            metrics.finished[delta.finish_reason] += 1
            self._measure_whole(self.generations[place], progress)
            progress.ended = True
            choices = self._progress[place * self.n : (place + 1) * self.n]
            if all(choice.ended for choice in choices):
                metrics.longest.observe(max(choice.num_tokens for choice in choices))

    def _measure_whole(self, generation: Generation, progress: _Progress) -> None:
        metrics = self._metrics
        started_at = generation.started_at or progress.first_at
        decoding = progress.last_at - progress.first_at
        metrics.latency.observe(progress.last_at - self._arrived_at)
        metrics.queued.observe(started_at - generation.submitted_at)
        metrics.prefill.observe(progress.first_at - started_at)
        metrics.decode.observe(decoding)
        metrics.inference.observe(progress.last_at - started_at)
        metrics.per_token.observe(decoding / max(progress.num_tokens - 1, 1))
        metrics.prompt_length.observe(len(generation.prepared.prompt_token_ids))
        metrics.output_length.observe(progress.num_tokens)


def _discard(delta: Delta) -> None:
    pass
