"""Keeps each request that has a grammar in step with its matcher, on the first rank.

A mask usually takes a fraction of a millisecond, but some take seconds, so matchers run only in
threads. A step waits a moment for them. A sequence whose mask is late has its draw withdrawn, and
sits out until the mask is there.
"""

import logging
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait

import numpy as np

from nibble.engine.errors import RequestError
from nibble.engine.grammar.matcher import GrammarThreads
from nibble.engine.ipc.protocol import Request, RequestFailure
from nibble.engine.scheduler.scheduler import Plan, Scheduler
from nibble.engine.scheduler.sequence import Matcher, NextMask, Sequence
from nibble.engine.scheduler.step import Masks, Result

logger = logging.getLogger(__name__)

MatcherFactory = Callable[[Request], Matcher]  # runs in a thread, and may raise RequestError

_WAIT_SECONDS = 0.004  # how long a step waits for its masks,
_SECONDS_PER_MASK = 0.0002  # and this much more for each
_SLOW_SECONDS = 0.05  # after a mask this slow, a matcher queues only with its like


class MaskManager:
    """A request reaches the scheduler once its grammar is compiled; others do not wait for that."""

    def __init__(self, scheduler: Scheduler, make_matcher: MatcherFactory, vocab_size: int) -> None:
        self._scheduler, self._make_matcher = scheduler, make_matcher
        self._mask_words = -(-vocab_size // 32)
        self._compilers = GrammarThreads(4, "grammar-compile")
        self._quick = GrammarThreads(4, "grammar-quick")
        self._slow = GrammarThreads(2, "grammar-slow")
        self.compiling: dict[int, tuple[Request, Future[tuple[Matcher, NextMask]]]] = {}
        self._paused: set[Sequence] = set()

    def add(self, request: Request) -> None:
        self.compiling[request.id] = request, self._compilers.submit(self._compile, request)

    def abort(self, request_id: int) -> None:
        if entry := self.compiling.pop(request_id, None):
            entry[1].cancel()

    def poll(self) -> None:
        """Pass on the requests whose grammars are ready, and resume those whose masks are."""
        for request, future in [entry for entry in self.compiling.values() if entry[1].done()]:
            del self.compiling[request.id]
            if error := future.exception():
                self._fail(request.id, error)
                continue
            matcher, first = future.result()
            self._scheduler.add(request, matcher)
            if seq := self._scheduler.sequences.get(request.id):
                seq.mask = Future()
                seq.mask.set_result(first)
        for seq in [seq for seq in self._paused if seq.ended or _pending(seq).done()]:
            self._paused.remove(seq)
            seq.paused = False
            self._settle(seq)

    def wait(self) -> None:
        """For a loop with nothing to run: rest a moment, unless a late mask arrives first."""
        if self._paused:
            wait(map(_pending, self._paused), _WAIT_SECONDS, FIRST_COMPLETED)

    def masks(self, plan: Plan) -> Masks:
        """For a step whose predecessor has been through `advance`."""
        bound = {draw: seq for draw, seq in enumerate(plan.drawing) if seq.mask and not seq.ended}
        wait(map(_pending, bound.values()), _WAIT_SECONDS + _SECONDS_PER_MASK * len(bound))
        bits = np.zeros((len(bound), self._mask_words), np.int32)  # an empty mask draws nothing
        for mask, (draw, seq) in zip(bits, bound.items(), strict=True):
            if not _pending(seq).done():
                self._scheduler.withdraw(plan, draw)
                self._paused.add(seq)
                seq.paused = True
            elif (allowed := self._settle(seq)) is not None:
                mask[:] = allowed
        return Masks(list(bound), bits.tobytes())

    def advance(self, plan: Plan, result: Result) -> None:
        """For a step whose result the scheduler has taken."""
        for draw, (seq, tokens) in enumerate(zip(plan.drawing, result.tokens, strict=True)):
            if seq.matcher and not seq.ended and draw not in plan.withdrawn:
                slow = _pending(seq).result().seconds > _SLOW_SECONDS
                threads = self._slow if slow else self._quick
                seq.mask = threads.submit(self._next_mask, seq.matcher, tokens)

    def _compile(self, request: Request) -> tuple[Matcher, NextMask]:
        matcher = self._make_matcher(request)
        return matcher, self._next_mask(matcher, [])

    def _next_mask(self, matcher: Matcher, tokens: list[int]) -> NextMask:
        if any(map(matcher.accept, tokens)):
            return NextMask(None, 0.0)
        allowed, started = np.empty(self._mask_words, np.int32), time.thread_time()
        matcher.fill_mask(allowed)
        return NextMask(allowed, time.thread_time() - started)

    def _settle(self, seq: Sequence) -> np.ndarray | None:
        """The mask that has arrived, or None once the sequence has ended, as it may do here."""
        if seq.ended:
            return None
        if error := _pending(seq).exception():
            self._fail(seq.id, error)
            return None
        allowed = _pending(seq).result().allowed
        if allowed is None:
            self._scheduler.finish(seq, "stop")
        return allowed

    def _fail(self, request_id: int, error: BaseException) -> None:
        failure = RequestFailure(str(error), "invalid_grammar")
        if not isinstance(error, RequestError):  # a panic in the library, say
            logger.error("A grammar failed", exc_info=error)
            failure = RequestFailure(f"the grammar failed: {error!r}")
        self._scheduler.fail(request_id, failure)


def _pending(seq: Sequence) -> Future[NextMask]:
    assert seq.mask is not None
    return seq.mask
