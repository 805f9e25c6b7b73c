"""Keeps each request that has a grammar in step with its matcher, on the first rank."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from nibble.engine.core.scheduler import Plan, Scheduler
from nibble.engine.core.sequence import Matcher
from nibble.engine.core.step import Masks, Result
from nibble.engine.errors import RequestError
from nibble.engine.protocol import Request

MakeMatcher = Callable[[Request], Matcher]  # runs in a thread, and may raise RequestError


class Constraints:
    """A request reaches the scheduler once its grammar is compiled; others do not wait for that."""

    def __init__(
        self, scheduler: Scheduler, make_matcher: MakeMatcher | None, vocab_size: int
    ) -> None:
        self._scheduler, self._make_matcher = scheduler, make_matcher
        self._mask_words = -(-vocab_size // 32)
        self._threads = ThreadPoolExecutor(4, "grammar")
        self.compiling: dict[int, tuple[Request, Future[Matcher]]] = {}

    def add(self, request: Request) -> None:
        if self._make_matcher is None:
            self._scheduler.fail(request.id, "this engine cannot constrain output to a grammar")
        else:
            self.compiling[request.id] = request, self._threads.submit(self._make_matcher, request)

    def abort(self, request_id: int) -> None:
        if entry := self.compiling.pop(request_id, None):
            entry[1].cancel()

    def hand_over(self) -> None:
        """Pass on the requests whose grammars are ready."""
        for request, future in [entry for entry in self.compiling.values() if entry[1].done()]:
            del self.compiling[request.id]
            try:
                self._scheduler.add(request, future.result())
            except RequestError as error:
                self._scheduler.fail(request.id, str(error))

    def masks(self, plan: Plan) -> Masks:
        """For a step whose predecessor has been through `advance`."""
        bound = [
            (draw, seq.id, seq.matcher)
            for draw, seq in enumerate(plan.drawing)
            if seq.matcher is not None and not seq.ended
        ]
        bits = np.full((len(bound), self._mask_words), -1, np.int32)
        for mask, (_, request_id, matcher) in zip(bits, bound, strict=True):
            try:
                matcher.fill_mask(mask)
            except RequestError as error:
                self._scheduler.fail(request_id, str(error))
        return Masks([draw for draw, _, _ in bound], bits.tobytes())

    def advance(self, plan: Plan, result: Result) -> None:
        """For a step whose result the scheduler has taken."""
        for seq, tokens in zip(plan.drawing, result.tokens, strict=True):
            if seq.matcher is None or seq.ended:
                continue
            try:
                if any(seq.matcher.accept(token) for token in tokens):
                    self._scheduler.finish(seq, "stop")
            except RequestError as error:
                self._scheduler.fail(seq.id, str(error))
