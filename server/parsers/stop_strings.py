"""Applies a chat's stop strings to the answer, and not to the reasoning before it."""

import copy
from collections.abc import Sequence

from nibble.engine.frontend.text.stop_strings import StopStrings
from nibble.server.parsers.parser import Parser
from nibble.server.parsers.spec import ReplySpec


class AnswerStopStrings(StopStrings):
    """Runs a parser of its own until the answer starts, so that the two cannot disagree on where.

    A stop string that holds a delimiter of the reasoning, such as </think>, applies from the start.
    """

    def __init__(self, spec: ReplySpec, stops: Sequence[str], include: bool) -> None:
        super().__init__(stops, include)
        assert spec.reasoning_format
        markers = spec.reasoning_format.markers
        early = [stop for stop in stops if any(marker in stop for marker in markers)]
        self._early = StopStrings(early, include)
        self._spec = spec
        self._parser: Parser | None = Parser(spec)
        self._undecided = ""  # it may be the start of the answer
        self._num_decided = 0

    def __copy__(self) -> "AnswerStopStrings":
        other = object.__new__(AnswerStopStrings)
        vars(other).update(vars(self), _early=copy.copy(self._early), _parser=Parser(self._spec))
        return other

    def feed(self, text: str, may_stop: bool = True) -> str:
        if (parser := self._parser) is None:
            return super().feed(text, may_stop)
        parser.feed(text)
        self._undecided += text
        return self._release(parser, may_stop)

    def flush(self) -> str:
        text = ""
        if (parser := self._parser) is not None:
            parser.finish()
            text = self._release(parser, True)
        if self.matched:
            return text
        return text + self._early.flush() + self._undecided + super().flush()

    def _release(self, parser: Parser, may_stop: bool) -> str:
        text, start = self._undecided, parser.answer_start
        if start is not None:
            length = max(start - self._num_decided, 0)
        else:
            length = len(text) if parser.in_reasoning else 0
        before = self._early.feed(text[:length], may_stop)
        self._num_decided += length
        self._undecided, self.matched = text[length:], self._early.matched
        if self.matched or start is None:
            return before
        self._parser, self._undecided = None, ""
        return before + self._early.flush() + super().feed(text[length:], may_stop)
