"""Finds stop strings in a stream of text."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter


class StopStrings:
    """Passes text on, holding back only a suffix that may grow into a stop string.

    copy.copy() of a new instance gives one for another choice, and shares the tables.
    """

    def __init__(self, stops: Sequence[str], include: bool) -> None:
        self.matched: str | None = None
        self._stops = sorted(stops)
        ordered = sorted(stops, key=lambda stop: (stop[-1], -len(stop)))
        self._by_last_character = {k: tuple(group) for k, group in groupby(ordered, itemgetter(-1))}
        self._initials = {stop[0] for stop in stops}
        self._include = include  # the stop string itself in the text
        self._held = ""

    def feed(self, text: str, may_stop: bool = True) -> str:
        """Add text, and return what is now safe to send. A stop string that ends in text fed
        with may_stop=False is ordinary text."""
        if not self._held and self._initials.isdisjoint(text):
            return text
        seen, text = len(self._held), self._held + text
        if may_stop and (match := self._first_match(text, seen)):
            end, start = match
            self.matched, self._held = text[start:end], ""
            return text[: end if self._include else start]
        safe = self._safe_length(text)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _first_match(self, text: str, seen: int) -> tuple[int, int] | None:
        """Return (end, start) of the stop string that ends first, whatever the token boundaries."""
        for end in range(seen + 1, len(text) + 1):
            stops = self._by_last_character.get(text[end - 1], ())
            if text.endswith(stops, 0, end):
                return end, end - next(len(stop) for stop in stops if text.endswith(stop, 0, end))
        return None

    def _safe_length(self, text: str) -> int:
        for at, character in enumerate(text):
            if character in self._initials:
                tail = text[at:]
                following = bisect_left(self._stops, tail)
                if following < len(self._stops) and self._stops[following].startswith(tail):
                    return at
        return len(text)
