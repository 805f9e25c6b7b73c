"""Matchers, which say for one sequence which tokens may come next. No torch."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Container
from functools import cached_property

import numpy as np

from nibble.engine.errors import NibbleError, RequestError
from nibble.engine.ipc.protocol import Request


class Matcher(ABC):
    """Restricts the tokens of one sequence.

    Its methods run in the engine's loop, so they must be quick. An exception fails this request
    alone; a RequestError is reported as the caller's fault.
    """

    ready = True  # False while the next mask is being computed in another process
    slow = False  # the next mask is expected to be late, so a step should not wait for it
    idle = False  # it will allow every token for the next several steps, which need no mask
    finished = False  # once ready: the output must end with the last token

    @property
    def free_until(self) -> int | None:
        """A token until which, for the next several steps, it allows every token; or None."""
        return None

    @abstractmethod
    def accept(self, token: int) -> None:
        """Move past a sampled token that is not a stop token."""

    @abstractmethod
    def fill_mask(self, mask: np.ndarray) -> None:
        """Overwrite int32 [ceil(vocab_size / 32)]: bit t % 32 of word t // 32 allows token t."""

    def check(self) -> None:  # noqa: B027
        """Raise the error that another process has reported, if there is one."""

    def close(self) -> None:  # noqa: B027
        """Free what the matcher holds. The sequence has ended."""


class GrammarMatcher(Matcher):
    """One sequence's place in its grammar. The parser itself is in the grammar's process.

    The output is free until it has held the grammar's `after_token_ids`.
    """

    def __init__(
        self,
        request: Request,
        vocab_size: int,
        special_ids: Container[int],
        on_token: Callable[["GrammarMatcher"], None],
        on_close: Callable[["GrammarMatcher"], None],
    ) -> None:
        assert request.sampling.grammar
        self.request, self.grammar = request, request.sampling.grammar
        self.ready = False
        self.tokens: list[int] = []  # all that the grammar has seen, for a replay
        self.num_sent = 0  # of those, to the grammar's present process
        self.retried = False
        self._vocab_size, self._special_ids = vocab_size, special_ids
        self._on_token, self._on_close = on_token, on_close
        self._after = deque(self.grammar.after_token_ids)
        self._recent = deque[int](maxlen=len(self._after))
        self._bits = b""
        self._error: NibbleError | None = None

    @property
    def free_until(self) -> int | None:
        return self._after[-1] if self._recent != self._after else None

    def accept(self, token: int) -> None:
        if self._recent != self._after:
            self._recent.append(token)
            return
        self.tokens.append(token)
        self.ready = False
        self._on_token(self)

    def fill_mask(self, mask: np.ndarray) -> None:
        if self._recent != self._after:
            mask[:] = -1
            return
        allowed = np.frombuffer(self._bits, np.int32)
        mask[:] = allowed[: len(mask)]
        end = self._vocab_size
        if self._bits[end // 8] >> end % 8 & 1:
            if end % 32:
                mask[-1] &= (1 << end % 32) - 1
            words, bits = self._stops
            mask[words] |= bits
        elif len(self._text_stops[0]):
            words, bits = self._text_stops
            mask[words] &= ~bits
        if not mask.any():
            raise self._refusal("it needs a stop token next, or a token that the model lacks")

    def check(self) -> None:
        if self._error:
            raise self._error

    def close(self) -> None:
        self._on_close(self)

    def set_mask(self, bits: bytes | None) -> None:
        self._bits, self.finished, self.ready = bits or b"", bits is None, True

    def set_error(self, problem: str, internal: bool) -> None:
        failed = NibbleError(f"the grammar failed: {problem}")
        self._error, self.ready = failed if internal else self._refusal(problem), True

    def _refusal(self, problem: str) -> RequestError:
        return RequestError(f"{self.grammar.param} cannot be enforced: {problem}")

    @cached_property
    def _stops(self) -> tuple[np.ndarray, np.ndarray]:
        return _sparse_mask(self.request.sampling.stop_token_ids)

    @cached_property
    def _text_stops(self) -> tuple[np.ndarray, np.ndarray]:
        """The sparse mask of the stop tokens that are ordinary text.

        A grammar may name a special token that also stops. It may not run into one as text.
        """
        stop_ids = self.request.sampling.stop_token_ids
        return _sparse_mask([token for token in stop_ids if token not in self._special_ids])


def _sparse_mask(tokens: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and the values of the mask's words that hold these tokens."""
    bits = np.zeros((max(tokens, default=0) // 32 + 1) * 32, bool)
    bits[tokens] = True
    words = np.packbits(bits, bitorder="little").view(np.int32)
    return words.nonzero()[0], words[words != 0]
