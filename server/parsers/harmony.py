"""Parses gpt-oss's harmony format, in which the header of each message says what it holds.

<|start|>assistant<|channel|>CHANNEL to=RECIPIENT <|constrain|>TYPE<|message|>BODY<|end|>
"""

import re
from collections.abc import Callable

from nibble.server.parsers.events import EventBuffer
from nibble.server.parsers.scanner import Reading, Scanner, Sink
from nibble.server.parsers.spec import ReplySpec

_HEADER = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
HARMONY_MARKERS = _HEADER + _ENDS
_OPENINGS = (
    "<|start|>assistant",
    *(f"<|channel|>{channel}" for channel in ("analysis", "commentary", "final")),
)
_HEADER_WORDS = re.compile(
    r"<\|\w+\|>|to=[^\s<]*|\b(assistant|analysis|commentary|final|json|code)\b"
)
_CONTENT_TYPE = re.compile(r"(?<=[\s>])[\w/+.-]+\s*\Z")
_HEADER_TEXT = re.compile(r"[^<`\n]*")


class HarmonyReader:
    """Reads a whole reply. It calls `enter` with "reasoning", "answer", or None for a header."""

    def __init__(
        self,
        spec: ReplySpec,
        text: Scanner,
        events: EventBuffer,
        enter: Callable[[str | None], None],
    ) -> None:
        self._spec, self._text, self._events, self._enter = spec, text, events, enter

    def read(self) -> Reading[None]:
        text, events = self._text, self._events
        marker = yield from text.take(" to=", "to=", *HARMONY_MARKERS)
        while True:
            sink: Sink = events.content
            self._enter(None)
            while marker in _ENDS:
                yield from text.space()
                marker = yield from text.take(*HARMONY_MARKERS)
            if marker:
                sink = yield from self._header(marker)
            self._enter("reasoning" if sink == events.reasoning else "answer")
            is_json = sink == events.arguments or (sink == events.content and self._spec.structured)
            if is_json and (yield from text.peek("{", "[")):  # its strings may hold any marker
                yield from text.json(sink, _ENDS)
            if not (marker := (yield from self._body(sink))):
                return

    def _header(self, marker: str) -> Reading[Sink]:
        """Read a header from its first marker on, and return where the message's body goes."""
        events, parts = self._events, [marker]
        if marker != "<|message|>":
            marker = yield from self._text.until(("<|message|>", *_ENDS), parts.append)
        header = "".join(parts)
        if marker != "<|message|>":  # it was no header after all
            events.content(_HEADER_WORDS.sub("", header).strip())
            self._text.unread(marker)
            return events.content
        to = re.search(r"to=(functions\.)?([^\s<]+)", header)
        typed = to or "<|constrain|>" in header
        stray = _CONTENT_TYPE.sub("", header) if typed else header
        events.reasoning(_HEADER_WORDS.sub("", stray).strip())
        if not to:
            return events.reasoning if "analysis" in header else events.content
        if self._spec.tools and (to[1] or to[2] in self._spec.tools):
            events.call(to[2])
            return events.arguments
        return events.reasoning  # meant for a built-in tool, and there is none here

    def _body(self, sink: Sink) -> Reading[str]:
        """Pass a body to `sink`, and return the marker that ends it. Other markers are text."""
        text, prose = self._text, self._events.prose
        prose.reset()
        while marker := (yield from text.until(HARMONY_MARKERS, sink)):
            text.unread(marker)
            if (yield from text.ahead(self._next_message())):
                # A message may itself end inside a fence, so only a code span quotes.
                may_be_quoted = prose.in_code_span and marker in _HEADER
                if not (may_be_quoted and (yield from prose.quotation(text))):
                    return (yield from text.take(marker))
            sink((yield from text.take(marker)))
        return ""

    def _next_message(self) -> Reading[bool]:
        """Whether the markers that come next end the reply, or start another message."""
        text = self._text
        ended = False
        while (yield from text.take(*_ENDS)):
            ended = True
            yield from text.space()
        if not (ended or (yield from text.peek(*_OPENINGS))):
            return False
        while (marker := (yield from text.take(*_HEADER))) not in ("", "<|message|>"):
            yield from text.run(_HEADER_TEXT)
            yield from text.space()
        return bool(marker) or (ended and (yield from text.cut_off(*_HEADER)))
