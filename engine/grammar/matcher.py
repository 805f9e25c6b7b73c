"""Which tokens a grammar allows next, from llguidance, which is imported on first use. No torch."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from types import ModuleType
from typing import Any, TypeVar

import numpy as np

from nibble.engine.errors import RequestError
from nibble.engine.ipc.protocol import Grammar, GrammarVocabulary, Request

T = TypeVar("T")

# Otherwise llguidance spells out all the text that must follow, which can take seconds, and
# needs the tokenizer itself to cut that into tokens.
_OPTIONS = '\n%llguidance {"no_forcing": true}\n'


class GrammarThreads(ThreadPoolExecutor):
    """llguidance recurses along a chain of rules or $refs. Some thousands of links overflow an
    ordinary stack, which ends the process. These stacks take memory only as far as they are used.
    """

    _STACK_BYTES = 1 << 30
    _stack_size_lock = threading.Lock()  # the size is a setting of the whole process

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        with self._stack_size_lock:
            usual = threading.stack_size(self._STACK_BYTES)
            try:
                return super().submit(function, *args, **kwargs)
            finally:
                threading.stack_size(usual)


def library() -> ModuleType:
    try:
        import llguidance
    except ImportError:
        raise RequestError("a grammar needs llguidance: pip install llguidance") from None
    return llguidance


def check(grammar: Grammar, name: str = "structured_outputs") -> None:
    """Raise a RequestError that blames the field `name` if the grammar does not compile."""
    with GrammarThreads(1) as thread:
        problem = thread.submit(library().LLMatcher.validate_grammar, _source(grammar)).result()
    if problem:
        raise RequestError(f"{name} cannot be enforced: {_first_line(problem)}", name)


class GrammarCompiler:
    """Makes each request's matcher, in any of the `GrammarThreads`."""

    def __init__(self) -> None:
        self.vocabulary: GrammarVocabulary | None = None
        self._tokenizer: Any = None
        self._lock = threading.Lock()

    def __call__(self, request: Request) -> "GrammarMatcher":
        if self.vocabulary is None:
            raise RequestError("the engine was sent a grammar but no vocabulary")
        llguidance, grammar = library(), request.sampling.grammar
        assert grammar is not None
        with self._lock:
            if self._tokenizer is None:
                wrapped = llguidance.TokenizerWrapper(_TokenizerAdapter(self.vocabulary))
                self._tokenizer = llguidance.LLTokenizer(wrapped)
        limits = llguidance.LLParserLimits(verbose_errors=False)  # those would quote the output
        parser = llguidance.LLMatcher(self._tokenizer, _source(grammar), log_level=0, limits=limits)
        stops = request.sampling.stop_token_ids
        return GrammarMatcher(parser, self._tokenizer, grammar.after_token_ids, stops)


class GrammarMatcher:
    """One request's place in its grammar. Output is free until it has held the tokens `after`."""

    def __init__(self, parser: Any, tokenizer: Any, after: list[int], stop_ids: list[int]) -> None:
        self._parser, self._end = parser, tokenizer.eos_token
        self._after, self._recent = deque(after), deque[int](maxlen=len(after))
        self._stops = _bitmask(stop_ids, self._end)
        # A grammar may name a special token that also stops. It may not run into one as text.
        text_stops = [token for token in stop_ids if not tokenizer.is_special_token(token)]
        self._text_stops = _bitmask(text_stops, self._end)
        self._raise_errors()

    def fill_mask(self, mask: np.ndarray) -> None:
        """Overwrite int32 [ceil(vocab_size / 32)]: bit t % 32 of word t // 32 allows token t."""
        if self._recent != self._after:
            mask[:] = -1
            return
        allowed = np.frombuffer(self._parser.compute_bitmask(), np.uint32).copy()
        self._raise_errors()
        word, bit = self._end // 32, np.uint32(1 << self._end % 32)
        may_end = allowed[word] & bit
        allowed[word] &= ~bit
        allowed = allowed[: len(mask)].view(np.int32)
        mask[:] = allowed | self._stops if may_end else allowed & ~self._text_stops
        if not mask.any():
            raise RequestError("the grammar cannot go on: it needs a stop token, or an unknown one")

    def accept(self, token: int) -> bool:
        """Move past a token that is not a stop token. True if nothing can follow it."""
        if self._recent != self._after:
            self._recent.append(token)
            return False
        self._parser.consume_token(token)
        self._raise_errors()
        return self._parser.is_stopped()

    def _raise_errors(self) -> None:
        if self._parser.is_error():
            problem = _first_line(self._parser.get_error())
            raise RequestError(f"the grammar cannot be enforced: {problem}")


class _TokenizerAdapter:
    """A vocabulary as llguidance reads one. Requests differ in their stop tokens, so its end of
    text is one more token, past the model's, which stands for all of them."""

    def __init__(self, vocabulary: GrammarVocabulary) -> None:
        self.tokens = [*vocabulary.tokens, b"<end of the grammar>"]
        self.bos_token_id, self.eos_token_id = None, len(vocabulary.tokens)
        self.special_token_ids = [*vocabulary.special_ids, self.eos_token_id]

    def __call__(self, text: bytes) -> list[int]:
        return []  # only forced text would be tokenized


def _source(grammar: Grammar) -> str:
    return library().LLMatcher.grammar_from_lark(grammar.source + _OPTIONS)


def _first_line(problem: str) -> str:
    return problem.partition("\n")[0][:300]


def _bitmask(tokens: list[int], size: int) -> np.ndarray:
    bits = np.zeros(-(-size // 32) * 32, bool)
    bits[tokens] = True
    return np.packbits(bits, bitorder="little").view(np.int32)
