"""An incremental scanner, for text that is still arriving.

Each reading method is a generator that pauses until it has seen enough to answer as it would on the
whole text. So a parser written with `yield from` is straight-line code, and cannot depend on
where the stream was cut.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")
_WORD = re.compile(r"""[^\s<>\[\]{}"',]*""")


class Scanner:
    def __init__(self) -> None:
        self.ended = False
        self._text = ""
        self._at = 0
        self._num_added = 0
        self._recorded: list[str] = []
        self._num_lookaheads = 0

    @property
    def position(self) -> int:
        """How many characters have been read."""
        return self._num_added - (len(self._text) - self._at)

    def add(self, text: str) -> None:
        if not self._num_lookaheads:
            self._text, self._at = self._text[self._at :], 0
        self._text += text
        self._num_added += len(text)

    def unread(self, text: str) -> None:
        """Put back the text that was read last."""
        if len(text) <= self._at:
            self._at -= len(text)
        else:
            self._text, self._at = text + self._text[self._at :], 0

    def ahead(self, reading: Reading[T]) -> Reading[T]:
        """Run a reading as a lookahead: return its result, and consume nothing."""
        at, recorded, self._recorded = self._at, self._recorded, []
        self._num_lookaheads += 1
        result = yield from reading
        self._num_lookaheads -= 1
        self._at, self._recorded = at, recorded
        return result

    def take_recorded(self) -> str:
        """Return the text that was read, but passed to no sink, since the last call."""
        recorded, self._recorded = self._recorded, []
        return "".join(recorded)

    def record(self, text: str) -> str:
        self._recorded.append(text)
        return text

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Pass text to `sink` up to the first marker, and return that; "" at the end."""
        whole, begun, longest = _patterns(markers)
        while True:
            safe = len(self._text)
            if not self.ended and (
                start := begun.search(self._text, max(self._at, safe - longest))
            ):
                safe = start.start()
            if (match := whole.search(self._text, self._at)) and match.start() < safe:
                sink(self._text[self._at : match.start()])
                self._at = match.end()
                return match[0]
            sink(self._text[self._at : safe])
            self._at = safe
            if self.ended:
                return ""
            yield

    def peek(self, *markers: str) -> Reading[str]:
        """Return the marker that comes next, or "", without consuming it."""
        whole, begun, _ = _patterns(markers)
        while not self.ended and (self._at == len(self._text) or begun.match(self._text, self._at)):
            yield
        return match[0] if (match := whole.match(self._text, self._at)) else ""

    def cut_off(self, *markers: str) -> Reading[bool]:
        """Whether the text ends here, or in the middle of one of the markers."""
        yield from self.peek(*markers)
        at_end = self._at == len(self._text) or _patterns(markers)[1].match(self._text, self._at)
        return self.ended and bool(at_end)

    def take(self, *markers: str) -> Reading[str]:
        """Read past the marker that comes next, and return it; or ""."""
        marker = yield from self.peek(*markers)
        self._at += len(marker)
        return self.record(marker)

    def expect(self, delimiter: str) -> Reading[bool]:
        """Read past a delimiter, with any whitespace before and within it."""
        for part in delimiter.split():
            yield from self.space()
            if not (yield from self.take(part)):
                return False
        return True

    def space(self) -> Reading[str]:
        return self.run(_SPACE)

    def word(self) -> Reading[str]:
        """Read a name or a number, stopping at any character that can start a marker."""
        return self.run(_WORD)

    def json(self, sink: Sink, stops: tuple[str, ...] = ()) -> Reading[None]:
        """Pass one JSON string, object or array to `sink`. A broken one ends before a stop."""
        depth, quoted = 0, False
        while True:
            markers = ('"', '\\"', "\\\\") if quoted else ('"', "{", "}", "[", "]", *stops)
            marker = yield from self.until(markers, sink)
            if not marker or marker in stops:
                self.unread(marker)
                return
            sink(marker)
            quoted ^= marker == '"'
            depth += (marker in "{[") - (marker in "}]")
            if depth <= 0 and not quoted:
                return

    def run(self, pattern: re.Pattern[str]) -> Reading[str]:
        """Read the longest run of characters. `pattern` is a character class and a star."""
        run = ""
        while True:
            match = pattern.match(self._text, self._at)
            assert match  # it may be empty
            run, self._at = run + match[0], match.end()
            if self.ended or self._at < len(self._text):
                return self.record(run)
            yield


def discard(text: str) -> None:
    """A sink that keeps nothing."""


@functools.cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], int]:
    """Return patterns for a whole marker and for one cut off by the end, and the longest length."""
    ordered = sorted(filter(None, markers), key=len, reverse=True)
    starts = {marker[:length] for marker in ordered for length in range(1, len(marker))}
    whole, begun = ("|".join(map(re.escape, texts)) or "(?!)" for texts in (ordered, starts))
    return re.compile(whole), re.compile(rf"(?:{begun})\Z"), max(map(len, ordered), default=0)
