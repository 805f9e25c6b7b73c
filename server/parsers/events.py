"""The events that a parser emits: content, reasoning, tool calls and their arguments."""

from collections.abc import Callable
from dataclasses import dataclass

from nibble.server.parsers.markdown import Prose


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class ToolCall:
    index: int
    id: str
    name: str


@dataclass(frozen=True)
class Arguments:
    """A piece of the latest call's JSON."""

    index: int
    text: str


Event = Content | Reasoning | ToolCall | Arguments


class EventBuffer:
    """Collects events, and drops the whitespace that separates reasoning, content and calls."""

    def __init__(self, call_id: Callable[[str, int], str], calls: bool, one_call: bool) -> None:
        self.num_calls = 0
        self.prose = Prose()
        self.reasoning_is_open = False  # it was never closed, so only a call can end it
        self._call_id = call_id
        self._one_call = one_call
        self._dropping = False  # a call beyond the one allowed
        self._events: list[Event] = []
        self._content = _Trimmer(end=" \t\r\n" if calls else "")
        self._reasoning = _Trimmer(start="\n", end="\n")

    def take(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def content(self, text: str) -> None:
        if self.reasoning_is_open:
            self.reasoning(text)
            return
        self.prose.add(text)
        if text := self._content.feed(text):
            self._events.append(Content(text))

    def reasoning(self, text: str) -> None:
        self.prose.add(text)
        if text := self._reasoning.feed(text):
            self._events.append(Reasoning(text))

    def end_reasoning(self) -> None:
        self._content.start = "\n"
        if not self.reasoning_is_open:
            self.prose.reset()

    def call(self, name: str) -> None:
        self._content.start = " \t\r\n"
        self.reasoning_is_open = False
        self.prose.reset()
        self._dropping = self._one_call and self.num_calls > 0
        if not self._dropping:
            self._events.append(ToolCall(self.num_calls, self._call_id(name, self.num_calls), name))
            self.num_calls += 1

    def arguments(self, text: str) -> None:
        if not text or self._dropping:
            return
        if self._events and isinstance(last := self._events[-1], Arguments):
            self._events.pop()
            text = last.text + text
        self._events.append(Arguments(self.num_calls - 1, text))

    def finish(self) -> None:
        if self._content.held and not self.num_calls:
            self._events.append(Content(self._content.held))


class _Trimmer:
    """Strips a stream: leading `start` characters are dropped, and trailing `end` ones held."""

    def __init__(self, start: str = "", end: str = "") -> None:
        self.start, self._end = start, end
        self.held = ""
        self._begun = False

    def feed(self, text: str) -> str:
        text = self.held + text
        if not self._begun:
            text = text.lstrip(self.start)
        ready = text.rstrip(self._end)
        self.held = text[len(ready) :]
        self._begun = self._begun or bool(ready)
        return ready
