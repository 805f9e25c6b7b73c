"""Builds each step's token bitmasks from the sequences' matchers, on the first rank.

A grammar's mask usually takes a fraction of a millisecond, but some take seconds, so other
processes compute them while the model runs. A step waits a moment for them. A sequence whose mask
is late has its sample cancelled, and is not scheduled again until the mask is there.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from nibble.engine.errors import NibbleError, RequestError
from nibble.engine.grammar.matcher import Matcher
from nibble.engine.grammar.pool import GrammarPool
from nibble.engine.grammar.token_filters import with_filters
from nibble.engine.ipc.protocol import Request, RequestFailure
from nibble.engine.scheduler.scheduler import Plan, Scheduler
from nibble.engine.scheduler.sequence import Sequence
from nibble.engine.scheduler.step import ANY_TOKEN, Masks, Result

logger = logging.getLogger(__name__)

MatcherFactory = Callable[[Request], Matcher]

_WAIT_SECONDS = 0.004  # how long a step waits for its masks,
_SECONDS_PER_MASK = 0.0002  # and this much more for each


class MaskManager:
    """Holds a request back from the scheduler until its matcher is ready, and then keeps the two in
    step. `make_grammar_matcher` takes the place of the pool's."""

    def __init__(
        self,
        scheduler: Scheduler,
        grammars: GrammarPool,
        vocab_size: int,
        make_grammar_matcher: MatcherFactory | None = None,
    ) -> None:
        self._scheduler, self._grammars = scheduler, grammars
        self._make_grammar_matcher = make_grammar_matcher or grammars.matcher
        self._mask_words = -(-vocab_size // 32)
        self.compiling: dict[int, tuple[Request, Matcher]] = {}  # by request id
        self._scheduled: dict[int, Matcher] = {}  # of the requests that the scheduler has
        self._paused: set[Sequence] = set()

    def add(self, request: Request) -> None:
        """Take a new request, with or without a matcher."""
        try:
            matcher = self._matcher_for(request)
        except Exception as error:
            self._fail(request.id, error)
            return
        if matcher is None:
            self._scheduler.add(request)
        else:
            self.compiling[request.id] = request, matcher

    def abort(self, request_id: int) -> None:
        if entry := self.compiling.pop(request_id, None):
            entry[1].close()

    def poll(self) -> None:
        """Pass on the requests whose grammars are compiled, and resume those whose masks came."""
        sequences = self._scheduler.sequences
        for request_id in [id_ for id_ in self._scheduled if id_ not in sequences]:
            self._scheduled.pop(request_id).close()
        self._grammars.poll()
        for request, matcher in [entry for entry in self.compiling.values() if entry[1].ready]:
            del self.compiling[request.id]
            self._schedule(request, matcher)
        for seq in [seq for seq in self._paused if seq.ended or _matcher(seq).ready]:
            self._paused.remove(seq)
            seq.paused = False
            if not seq.ended:
                self._finish_or_mask(seq)

    def wait(self) -> None:
        """Wait a moment for a late mask. The loop calls this when it has nothing to run."""
        if self._paused:
            self._grammars.poll(_WAIT_SECONDS)

    def masks(self, plan: Plan) -> Masks:
        """Return a step's masks. The step before it has been through `advance`."""
        masked = {
            i: seq for i, seq in enumerate(plan.sampling_seqs) if seq.matcher and not seq.ended
        }
        self._wait_for([_matcher(seq) for seq in masked.values()])
        bits = np.zeros((len(masked), self._mask_words), np.int32)  # an empty mask samples nothing
        for mask, (index, seq) in zip(bits, masked.items(), strict=True):
            if _matcher(seq).ready:
                self._finish_or_mask(seq, mask)
            else:
                self._scheduler.cancel_sample(plan, index)
                self._paused.add(seq)
                seq.paused = True
        last_tokens = _limit_drafts(plan, masked) if plan.step.num_drafts else {}
        return Masks(list(masked), bits.tobytes(), last_tokens)

    def advance(self, plan: Plan, result: Result) -> None:
        """Give a step's tokens to the matchers. The scheduler has taken the result."""
        if not self._scheduled:
            return
        for index, (seq, tokens) in enumerate(zip(plan.sampling_seqs, result.tokens, strict=True)):
            if seq.matcher and not seq.ended and index not in plan.cancelled_samples:
                try:
                    for token in tokens:
                        seq.matcher.accept(token)
                except Exception as error:
                    self._fail(seq.id, error)
        self._grammars.poll()

    def _matcher_for(self, request: Request) -> Matcher | None:
        matcher = self._make_grammar_matcher(request) if request.sampling.grammar else None
        return with_filters(matcher, request.sampling, self._grammars.token_bytes)

    def _schedule(self, request: Request, matcher: Matcher) -> None:
        try:
            matcher.check()
        except Exception as error:
            matcher.close()
            sampling = request.sampling
            fallback = sampling.grammar.fallback if sampling.grammar else None
            if fallback and isinstance(error, RequestError):
                self.add(replace(request, sampling=replace(sampling, grammar=fallback)))
            else:
                self._fail(request.id, error)
        else:
            self._scheduled[request.id] = matcher
            # A step takes each new sequence's Sampling to every rank, and a grammar can be large.
            sampling = replace(request.sampling, grammar=None)
            self._scheduler.add(replace(request, sampling=sampling), matcher)

    def _finish_or_mask(self, seq: Sequence, mask: np.ndarray | None = None) -> None:
        """End the sequence if its matcher has finished or failed, and otherwise fill `mask`."""
        matcher = _matcher(seq)
        try:
            matcher.check()
            if matcher.finished:
                self._scheduler.finish(seq, "stop")
            elif mask is not None:
                matcher.fill_mask(mask)
        except Exception as error:
            self._fail(seq.id, error)

    def _wait_for(self, matchers: list[Matcher]) -> None:
        awaited = [matcher for matcher in matchers if not matcher.slow]
        deadline = time.monotonic() + _WAIT_SECONDS + _SECONDS_PER_MASK * len(awaited)
        self._grammars.poll()
        for matcher in awaited:
            while not matcher.ready and (left := deadline - time.monotonic()) > 0:
                self._grammars.poll(left)

    def _fail(self, request_id: int, error: Exception) -> None:
        if isinstance(error, RequestError):
            failure = RequestFailure(str(error), "invalid_grammar")
        elif isinstance(error, NibbleError):
            logger.error("A request failed: %s", error)
            failure = RequestFailure(str(error))
        else:
            logger.error("A request's matcher failed", exc_info=error)
            failure = RequestFailure(f"the grammar failed: {error!r}")
        self._scheduler.fail(request_id, failure)


def _limit_drafts(plan: Plan, masked: dict[int, Sequence]) -> dict[int, int]:
    """Return a verify step's `Masks.last_tokens`, and note the samples that can accept no draft."""
    last_tokens = {}
    for index, seq in masked.items():
        matcher = _matcher(seq)
        if index in plan.cancelled_samples or seq.is_constrained:
            last_tokens[index] = ANY_TOKEN
            plan.undrafted_samples.add(index)
        elif matcher.free_until is not None:
            last_tokens[index] = matcher.free_until
    return last_tokens


def _matcher(seq: Sequence) -> Matcher:
    assert seq.matcher
    return seq.matcher
