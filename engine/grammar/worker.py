"""A grammar's process: it compiles one grammar with llguidance, and computes its sequences' masks.

llguidance cannot be interrupted, and it aborts its process when it runs out of stack or memory.
So it runs only here, where the kernel enforces the limits and a kill harms no other grammar.
"""

import contextlib
import json
import math
import os
import re
import resource
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

from nibble.engine.grammar.compile import USER_GRAMMAR
from nibble.engine.grammar.messages import Advance, Compile, Mask
from nibble.engine.ipc.channel import Channel
from nibble.engine.ipc.protocol import GrammarVocabulary, RequestFailure

# llguidance recurses along a chain of rules or $refs, and the usual 8 MiB hold only some thousands
# of links. The stack counts towards the address space, but takes memory only as far as it is used.
_STACK_BYTES = 256 * 2**20
_ADDRESS_SPACE_BYTES = 1536 * 2**20
_USUAL_MASK_SECONDS = 0.002

# Otherwise llguidance spells out all the text that must follow, which can take seconds, and
# needs the tokenizer itself to cut that into tokens.
_OPTIONS = '\n%llguidance {"no_forcing": true}\n'
# llguidance's own limits stand for time and memory, and its defaults end an object with 500
# optional properties in the middle of the output. The process's limits take their place.
_LIMITS = llguidance.LLParserLimits(
    max_items_in_row=2**30,
    step_max_items=2**30,
    initial_lexer_fuel=2**40,
    step_lexer_fuel=2**40,
    max_lexer_states=2**30,
    max_grammar_size=2**30,
    verbose_errors=False,  # those would quote the output
)


class ParserError(Exception):
    """llguidance has refused a grammar or a token. The argument is its message."""


class _TokenizerAdapter:
    """A vocabulary as llguidance reads one. Requests differ in their stop tokens, so its EOS is
    one more token, past the model's, which stands for all of them."""

    def __init__(self, vocabulary: GrammarVocabulary) -> None:
        self.tokens = [*vocabulary.tokens, b"<end of the grammar>"]
        self.bos_token_id, self.eos_token_id = None, len(vocabulary.tokens)
        self.special_token_ids = [*vocabulary.special_ids, self.eos_token_id]

    def __call__(self, text: bytes) -> list[int]:
        return []  # only forced text would be tokenized


def build_tokenizer(vocabulary: GrammarVocabulary) -> llguidance.LLTokenizer:
    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_TokenizerAdapter(vocabulary)))


def compile_grammar(source: str, tokenizer: llguidance.LLTokenizer) -> llguidance.LLMatcher:
    """Return a parser at the grammar's start, or raise a ParserError."""
    try:
        lark = re.sub(f"(?m)^{USER_GRAMMAR}(.*)$", lambda m: any_to_lark(json.loads(m[1])), source)
    except Exception as error:  # the converter raises plain Exceptions
        raise ParserError(f"it is neither Lark nor valid GBNF: {error}") from None
    return _checked(llguidance.LLMatcher(tokenizer, lark + _OPTIONS, log_level=0, limits=_LIMITS))


def run(channel: Channel, tokenizer: llguidance.LLTokenizer) -> None:
    """Set this process's limits, and serve the engine until it hangs up or the grammar fails."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    inherited, _ = resource.getrlimit(resource.RLIMIT_AS)
    if not 0 <= inherited <= _ADDRESS_SPACE_BYTES:  # "unlimited" is -1
        resource.setrlimit(resource.RLIMIT_AS, (_ADDRESS_SPACE_BYTES, _ADDRESS_SPACE_BYTES))
    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(target=_serve, args=(channel, tokenizer))
    thread.start()
    thread.join()


def _serve(channel: Channel, tokenizer: llguidance.LLTokenizer) -> None:
    try:
        worker = _Worker(channel, tokenizer)
        while True:
            worker.advance(channel.receive())
    except EOFError:
        pass
    except ParserError as error:
        problem = str(error).partition("\n")[0][:300]
        # llguidance catches its own panics, and reports them as it does a bad grammar.
        panicked = problem.startswith("panic:")
        channel.send(RequestFailure(problem, "internal" if panicked else "invalid_grammar"))
    except BaseException as error:  # a panic that it did not catch is no Exception
        channel.send(RequestFailure(repr(error)[:300]))
    finally:
        with contextlib.suppress(EOFError):  # messages may still be on their way out
            while True:
                channel.receive()


class _Worker:
    """The parsers of one grammar's sequences. They are copies of one, and share its lexer cache."""

    def __init__(self, channel: Channel, tokenizer: llguidance.LLTokenizer) -> None:
        self._channel = channel
        self._memory_at_start = _peak_memory()
        self._parsers: dict[int, Any] = {}
        self._num_masks, self._mask_seconds, self._niceness = 0, 0.0, 0
        order: Compile = channel.receive()
        self._deadline_seconds = order.deadline_seconds
        with self._deadline():
            self._start = compile_grammar(order.source, tokenizer)
            first = self._start.compute_bitmask()
        _checked(self._start)
        self._send(first, 0.0)

    def advance(self, order: Advance) -> None:
        for request_id in order.released:
            self._parsers.pop(request_id, None)
        for request_id, tokens in order.tokens.items():
            started = time.thread_time()
            with self._deadline():
                if (parser := self._parsers.get(request_id)) is None:
                    parser = self._parsers[request_id] = self._start.deep_copy()
                parser.consume_tokens(tokens)
                bits = None if _checked(parser).is_stopped() else parser.compute_bitmask()
            _checked(parser)
            self._send(bits, seconds := time.thread_time() - started)
            self._lower_priority(seconds)

    @contextlib.contextmanager
    def _deadline(self) -> Iterator[None]:
        """Have SIGPROF end the process if the block takes too much CPU time."""
        signal.setitimer(signal.ITIMER_PROF, self._deadline_seconds)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)

    def _send(self, bits: bytes | None, seconds: float) -> None:
        self._channel.send(Mask(bits, seconds, _peak_memory() - self._memory_at_start))

    def _lower_priority(self, seconds: float) -> None:
        """Leave the cores to the engine and to other grammars, the more so the slower the masks."""
        self._num_masks += 1
        self._mask_seconds += seconds
        mean = self._mask_seconds / (self._num_masks + 100)  # the first masks fill the lexer cache
        niceness = int(2 * math.log2(max(mean / _USUAL_MASK_SECONDS, 1)))
        if niceness > self._niceness:
            os.nice(niceness - self._niceness)
            self._niceness = niceness


def _checked(parser: Any) -> Any:
    if parser.is_error():
        raise ParserError(parser.get_error())
    return parser


def _peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
