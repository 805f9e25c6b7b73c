"""The engine's side of the grammar processes: it starts them, routes masks, and stops them.

Each distinct grammar has one process, which compiles it once for all the sequences that use it and
is kept for later requests. Nothing here blocks, but for `poll` with a timeout.
"""

import contextlib
import selectors
import signal
import time
from collections import Counter, deque
from dataclasses import dataclass, field
from math import inf

from nibble.engine.errors import NibbleError
from nibble.engine.grammar.fork_client import ForkClient, hang_up
from nibble.engine.grammar.matcher import GrammarMatcher
from nibble.engine.grammar.messages import Advance, Compile, Exited, Mask
from nibble.engine.ipc.channel import Channel
from nibble.engine.ipc.protocol import GrammarVocabulary, Request, RequestFailure

# docs/server.md states these limits.
DEADLINE_SECONDS = 10.0  # of CPU time, to compile a grammar or to compute one mask
MAX_MEMORY_BYTES = 2 * 2**30  # by which all the compiled grammars' processes may have grown
MAX_CACHED = 32  # compiled grammars that no request is using

# A multilevel queue, so that slow compilations cannot hold up quick ones. For each level: how
# long a compilation stays there, and how many run there at once. One that finds the next level full
# is stopped, and starts again when there is room.
_LEVELS = ((0.5, 4), (3.0, 2), (inf, 2))
_SLOW_MASK_SECONDS = 0.02
_MAX_REFUSED = 1024  # grammars that are remembered not to compile


@dataclass(eq=False)
class _Entry:
    """One grammar: the sequences that use it, and its process."""

    source: str
    priority: int  # the best of its requests'
    matchers: dict[int, GrammarMatcher] = field(default_factory=dict)  # by request id
    num_matchers: int = 0  # that it has ever had
    first_mask: bytes | None = None
    channel: Channel | None = None  # None while it waits to be started
    compiled: bool = False  # by the present process
    level: int = 0
    level_ends_at: float = inf
    memory_bytes: int = 0
    unsent: dict[int, GrammarMatcher] = field(default_factory=dict)  # these have new tokens
    released: list[int] = field(default_factory=list)
    awaited: deque[int] = field(default_factory=deque)  # whose masks are on the way, in order


class GrammarPool:
    """Makes each request's GrammarMatcher, and brings it its masks."""

    def __init__(self, max_running: int) -> None:
        self._max_processes = max_running + MAX_CACHED
        self._vocabulary: GrammarVocabulary | None = None
        self._special_ids: frozenset[int] = frozenset()
        self._server: ForkClient | None = None
        self._selector = selectors.DefaultSelector()
        self._entries: dict[str, _Entry] = {}  # by source
        self._refused: dict[int, str] = {}  # why it did not compile, by the hash of its source
        # Ordered sets of entries
        self._queued: dict[_Entry, None] = {}  # these have no process
        self._compiling: dict[_Entry, None] = {}
        self._cached: dict[_Entry, None] = {}  # the least recently used first
        self._to_send: dict[_Entry, None] = {}
        self._may_start = False  # something has happened that may let a queued one start
        self._memory_bytes = 0

    @property
    def token_bytes(self) -> list[bytes]:
        return self._vocabulary.tokens if self._vocabulary else []

    def set_vocabulary(self, vocabulary: GrammarVocabulary) -> None:
        self._vocabulary, self._special_ids = vocabulary, frozenset(vocabulary.special_ids)

    def matcher(self, request: Request) -> GrammarMatcher:
        """Return the request's matcher, which is not ready until the grammar has been compiled."""
        if self._vocabulary is None:
            raise NibbleError("the engine was sent a grammar but no vocabulary")
        size = len(self._vocabulary.tokens)
        matcher = GrammarMatcher(request, size, self._special_ids, self._on_token, self._on_close)
        source = matcher.grammar.source
        if problem := self._refused.get(hash(source)):
            matcher.set_error(problem, internal=False)
            return matcher
        if (entry := self._entries.get(source)) is None:
            entry = self._entries[source] = _Entry(source, request.priority)
            self._queued[entry], self._may_start = None, True
        self._cached.pop(entry, None)
        entry.priority = min(entry.priority, request.priority)
        entry.matchers[request.id] = matcher
        entry.num_matchers += 1
        if entry.first_mask:
            matcher.set_mask(entry.first_mask)
        return matcher

    def poll(self, timeout: float = 0.0) -> None:
        """Send what is due, and take the replies that are there or the first within `timeout`."""
        if not self._entries:
            return
        self._send()
        for key, _ in self._selector.select(timeout):
            self._receive(key.data)
        self._promote()
        if self._may_start:
            self._start_queued()
        while self._memory_bytes > MAX_MEMORY_BYTES:
            largest = max(self._entries.values(), key=lambda entry: entry.memory_bytes)
            problem = "it takes the most memory, and the server's grammars take too much in all"
            self._remove(next(iter(self._cached), largest), _invalid(problem))

    def _entry_of(self, matcher: GrammarMatcher) -> _Entry | None:
        entry = self._entries.get(matcher.grammar.source)
        return entry if entry and entry.matchers.get(matcher.request.id) is matcher else None

    def _on_token(self, matcher: GrammarMatcher) -> None:
        if entry := self._entry_of(matcher):
            entry.unsent[matcher.request.id] = matcher
            self._to_send[entry] = None
        else:
            matcher.ready = True  # with the error that removed its grammar

    def _on_close(self, matcher: GrammarMatcher) -> None:
        if not (entry := self._entry_of(matcher)):
            return
        request_id = matcher.request.id
        del entry.matchers[request_id]
        entry.unsent.pop(request_id, None)
        if matcher.num_sent:
            entry.released.append(request_id)
            self._to_send[entry] = None
        if entry.matchers:
            return
        if entry.awaited or not entry.compiled:  # it is working for no one
            self._remove(entry)
            return
        self._cached[entry], self._may_start = None, True
        if len(self._cached) > MAX_CACHED:
            self._remove(next(iter(self._cached)))

    def _promote(self) -> None:
        now = time.monotonic()
        for entry in [entry for entry in self._compiling if entry.level_ends_at < now]:
            level = entry.level + 1
            seconds, room = _LEVELS[level]
            if sum(other.level == level for other in self._compiling) >= room:
                self._stop(entry)
                self._queued[entry] = None
            entry.level, entry.level_ends_at, self._may_start = level, now + seconds, True

    def _start_queued(self) -> None:
        self._may_start = False
        running = Counter(entry.level for entry in self._compiling)
        for entry in sorted(self._queued, key=lambda entry: entry.priority):
            if running[entry.level] >= _LEVELS[entry.level][1]:
                continue
            if len(self._entries) - len(self._queued) >= self._max_processes:
                if not self._cached:
                    return
                self._remove(next(iter(self._cached)))
            self._start(entry)
            running[entry.level] += 1

    def _start(self, entry: _Entry) -> None:
        assert self._vocabulary
        try:
            if self._server is None or self._server.process.poll() is not None:
                self._server = ForkClient(self._vocabulary)
            entry.channel = self._server.fork()
            self._selector.register(entry.channel.socket, selectors.EVENT_READ, entry)
            entry.channel.send(Compile(entry.source, DEADLINE_SECONDS))
        except BlockingIOError:  # the fork server is behind
            self._may_start = True
        except (OSError, RuntimeError) as error:  # out of descriptors, processes or threads
            self._remove(entry, RequestFailure(f"no process could be started for it: {error}"))
        else:
            del self._queued[entry]
            self._compiling[entry] = None
            entry.level_ends_at = time.monotonic() + _LEVELS[entry.level][0]

    def _send(self) -> None:
        for entry in [entry for entry in self._to_send if entry.compiled]:
            assert entry.channel
            tokens = {id_: one.tokens[one.num_sent :] for id_, one in entry.unsent.items()}
            entry.channel.send(Advance(tokens, entry.released))
            for matcher in entry.unsent.values():
                matcher.num_sent = len(matcher.tokens)
            entry.awaited += tokens
            entry.unsent, entry.released = {}, []
            del self._to_send[entry]

    def _receive(self, entry: _Entry) -> None:
        while entry.channel and entry.channel.poll():
            try:
                reply = entry.channel.receive()
            except Exception:  # the end of the stream, or a message that a kill has cut short
                reply = RequestFailure("its process has ended")
            if isinstance(reply, Mask):
                self._take_mask(entry, reply)
            else:
                self._recover(entry, _explain(reply) if isinstance(reply, Exited) else reply)

    def _take_mask(self, entry: _Entry, mask: Mask) -> None:
        self._memory_bytes += mask.memory_bytes - entry.memory_bytes
        entry.memory_bytes = mask.memory_bytes
        if not entry.compiled:
            del self._compiling[entry]
            entry.compiled, entry.first_mask, self._may_start = True, mask.bits, True
            for waiting in entry.matchers.values():
                if not waiting.tokens:
                    waiting.set_mask(mask.bits)
        elif matcher := entry.matchers.get(entry.awaited.popleft()):
            matcher.slow = mask.seconds > _SLOW_MASK_SECONDS
            matcher.set_mask(mask.bits)

    def _recover(self, entry: _Entry, failure: RequestFailure) -> None:
        """Fail the sequence that a process failed on, and replay the others in a new process.

        That sequence gets a second try if it shared the process, since what others left in the
        lexer cache may be the cause.
        """
        if not entry.compiled:
            if failure.kind == "invalid_grammar":
                self._refused[hash(entry.source)] = failure.message
                if len(self._refused) > _MAX_REFUSED:
                    del self._refused[next(iter(self._refused))]
            self._remove(entry, failure)
            return
        suspect = entry.matchers.get(entry.awaited[0]) if entry.awaited else None
        self._stop(entry)
        self._queued[entry], entry.level = None, 0
        for request_id, matcher in entry.matchers.items():
            matcher.num_sent = 0
            if not matcher.ready:
                entry.unsent[request_id] = matcher
                self._to_send[entry] = None
        if suspect:
            del entry.unsent[suspect.request.id]
            if suspect.retried or entry.num_matchers == 1:
                del entry.matchers[suspect.request.id]
                suspect.set_error(failure.message, failure.kind == "internal")
            else:
                suspect.retried, entry.unsent[suspect.request.id] = True, suspect  # now the last
        if not entry.matchers:
            self._remove(entry)

    def _stop(self, entry: _Entry) -> None:
        """End the entry's process: the fork server kills it once its socket is closed."""
        if entry.channel:
            with contextlib.suppress(KeyError):
                self._selector.unregister(entry.channel.socket)
            hang_up(entry.channel.socket)
        self._compiling.pop(entry, None)
        self._memory_bytes -= entry.memory_bytes
        entry.channel, entry.compiled, entry.memory_bytes = None, False, 0
        entry.awaited, entry.released = deque(), []
        self._may_start = True

    def _remove(self, entry: _Entry, failure: RequestFailure | None = None) -> None:
        """Forget a grammar, and fail the sequences that use it."""
        self._stop(entry)
        del self._entries[entry.source]
        for entries in (self._queued, self._cached, self._to_send):
            entries.pop(entry, None)
        for matcher in entry.matchers.values():
            assert failure
            matcher.set_error(failure.message, failure.kind == "internal")


def _explain(exited: Exited) -> RequestFailure:
    if exited.code == -signal.SIGPROF:
        return _invalid(f"it is too complex, and took over {DEADLINE_SECONDS:g} s. Simplify it")
    if exited.code in (-signal.SIGSEGV, -signal.SIGABRT):  # out of stack, or of memory
        return _invalid("it is nested too deep, or takes too much memory. Simplify it")
    return RequestFailure(f"its process ended with status {exited.code}")


def _invalid(problem: str) -> RequestFailure:
    return RequestFailure(problem, "invalid_grammar")
