"""Matchers for bad_words and the thinking budget. Each narrows the masks of another matcher."""

import codecs
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from nibble.engine.errors import RequestError
from nibble.engine.grammar.matcher import Matcher
from nibble.engine.ipc.protocol import Sampling, ThinkingBudget
from nibble.engine.speculative_config import MAX_SPECULATIVE_TOKENS

_MARGIN = 2 * (MAX_SPECULATIVE_TOKENS + 2)  # more tokens than a sequence can have in flight


def with_filters(
    matcher: Matcher | None, sampling: Sampling, token_bytes: Sequence[bytes]
) -> Matcher | None:
    """Wrap a grammar's matcher, if there is one, in the filters that `sampling` asks for."""
    if sampling.bad_words_token_ids:
        matcher = BadWords(matcher, sampling.bad_words_token_ids)
    if sampling.thinking_budget:
        matcher = BudgetedThinking(matcher, sampling.thinking_budget, token_bytes)
    return matcher


class _AnyToken(Matcher):
    idle = True

    def accept(self, token: int) -> None:
        pass

    def fill_mask(self, mask: np.ndarray) -> None:
        mask[:] = -1


class _Filter(Matcher):
    def __init__(self, inner: Matcher | None) -> None:
        self._inner = inner or _AnyToken()

    @abstractmethod
    def _advance(self, token: int) -> None: ...

    @abstractmethod
    def _narrow(self, mask: np.ndarray) -> None: ...

    def accept(self, token: int) -> None:
        self._inner.accept(token)
        self._advance(token)

    def fill_mask(self, mask: np.ndarray) -> None:
        self._inner.fill_mask(mask)
        self._narrow(mask)

    def check(self) -> None:
        self._inner.check()

    def close(self) -> None:
        self._inner.close()

    @property
    def ready(self) -> bool:  # type: ignore[override]
        return self._inner.ready

    @property
    def slow(self) -> bool:  # type: ignore[override]
        return self._inner.slow

    @property
    def finished(self) -> bool:  # type: ignore[override]
        return self._inner.finished


class BadWords(_Filter):
    """Bans the last token of each sequence of tokens, wherever the output ends with the others."""

    def __init__(self, inner: Matcher | None, sequences: list[list[int]]) -> None:
        super().__init__(inner)
        self._output: list[int] = []
        self._always = [sequence[0] for sequence in sequences if len(sequence) == 1]
        self._after: dict[int, list[list[int]]] = {}  # by the token before the last
        for sequence in sequences:
            if len(sequence) > 1:
                self._after.setdefault(sequence[-2], []).append(sequence)

    def _advance(self, token: int) -> None:
        self._output.append(token)

    def _narrow(self, mask: np.ndarray) -> None:
        output = self._output
        candidates = self._after.get(output[-1], []) if output else []
        begun = [one[-1] for one in candidates if output[1 - len(one) :] == one[:-1]]
        _ban(mask, self._always + begun)
        if not mask.any():
            raise RequestError("bad_words bans every token that the grammar allows next")


class BudgetedThinking(_Filter):
    """Counts the tokens of the reasoning, and forces its closing tokens once the budget is spent.

    It follows the output as text, since a delimiter that is not one token has many tokenizations.
    """

    def __init__(
        self, inner: Matcher | None, budget: ThinkingBudget, token_bytes: Sequence[bytes]
    ) -> None:
        super().__init__(inner)
        self._budget, self._token_bytes = budget, token_bytes
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._state = "before" if budget.start else "inside"  # then "closing", "closed", "done"
        self._text = ""  # before: all of the output; inside: enough of its end to find `end`
        self._left = budget.num_tokens
        self._num_forced = 0

    @property
    def idle(self) -> bool:  # type: ignore[override]
        return self._inner.idle and self._is_far_from_closing()

    @property
    def free_until(self) -> int | None:
        return self._inner.free_until if self._is_far_from_closing() else None

    def _is_far_from_closing(self) -> bool:
        far = self._state in ("before", "inside") and self._left > _MARGIN
        return far or self._state == "done"

    def _advance(self, token: int) -> None:
        budget = self._budget
        if self._state == "closing":
            self._num_forced += 1
            if self._num_forced == len(budget.closing_ids):
                self._state = "closed"
        elif self._state == "closed":
            self._state = "done"
        elif self._state != "done":
            self._follow(self._decoder.decode(self._token_bytes[token]))

    def _follow(self, text: str) -> None:
        start, end = self._budget.start, self._budget.end
        self._text += text
        if self._state == "before":
            self._text = self._text.lstrip()
            if not self._text.startswith(start):
                self._state = "before" if start.startswith(self._text) else "done"
                return
            self._state = "inside"
        else:
            self._left -= 1
        if end in self._text:
            self._state = "done"
        self._text = self._text[-len(end) :]

    def _narrow(self, mask: np.ndarray) -> None:
        budget = self._budget
        # A character that has begun may be finished, which takes at most three more tokens.
        may_close = not self._decoder.getstate()[0] or self._left <= -3
        if self._state == "inside" and self._left <= 0 and may_close:
            self._state = "closing"
        if self._state == "closing":
            token = budget.closing_ids[self._num_forced]
            if mask[token // 32] >> token % 32 & 1:
                mask[:] = 0
                mask.view(np.uint32)[token // 32] = 1 << token % 32
            else:  # a grammar or bad_words rules it out, so the reasoning goes on for now
                self._state, self._num_forced = "inside", 0
        elif self._state == "closed":
            _ban(mask, budget.reopening_ids)


def _ban(mask: np.ndarray, tokens: list[int]) -> None:
    ids = np.array(tokens, np.uint32)
    np.bitwise_and.at(mask.view(np.uint32), ids // 32, ~(np.uint32(1) << ids % 32))
