"""Splits a reply into reasoning, content and tool calls as it streams."""

import re
import secrets

from nibble.server.parsers.calls import CallReader
from nibble.server.parsers.events import Event, EventBuffer
from nibble.server.parsers.formats import HARMONY, ReasoningFormat
from nibble.server.parsers.scanner import Reading, Scanner, Sink
from nibble.server.parsers.spec import ReplySpec

# gpt-oss writes messages as: <|start|>assistant<|channel|>CHANNEL to=TOOL<|message|>BODY<|end|>
_HEADER = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
HARMONY_MARKERS = _HEADER + _ENDS
_HEADER_WORDS = re.compile(r"<\|\w+\|>|to=[^\s<]*|\b(assistant|analysis|commentary|final|json)\b")


class Parser:
    """Parses one choice. It never raises, and its result does not depend on the chunking."""

    def __init__(self, spec: ReplySpec) -> None:
        self._spec = spec
        self._text = Scanner()
        self._events = EventBuffer(self._call_id, calls=bool(spec.tools), one_call=spec.one_call)
        self._calls = CallReader(spec, self._text, self._events)
        self._reading = self._messages() if spec.tool_format is HARMONY else self._reply_parts()

    @property
    def num_calls(self) -> int:
        return self._events.num_calls

    def feed(self, text: str) -> list[Event]:
        self._text.add(text)
        next(self._reading, None)
        return self._events.take()

    def finish(self) -> list[Event]:
        if not self._text.ended:
            self._text.ended = True
            next(self._reading, None)
            self._events.finish()
        return self._events.take()

    def _reply_parts(self) -> Reading[None]:
        reasoning_format, end_answer = self._spec.reasoning_format, ""
        if reasoning_format and (yield from self._reasoning(reasoning_format)):
            self._events.end_reasoning()
            if reasoning_format.answer and (yield from self._opens(reasoning_format.answer)):
                end_answer = reasoning_format.end_answer
        markers = yield from self._leading_calls()
        while marker := (yield from self._text.until((*markers, end_answer), self._events.content)):
            if marker == end_answer:
                continue
            if marker in (self._spec.tool_format.marker, *self._spec.tool_format.aliases):
                self._text.record(marker)
            else:
                self._text.unread(marker)
            yield from self._calls.section()

    def _reasoning(self, reasoning_format: ReasoningFormat) -> Reading[bool]:
        """Read the reasoning. Returns whether there was any, in the output or in the prompt."""
        text, spec = self._text, self._spec
        if spec.reasoning_state == "after":
            return True
        if (
            not (yield from self._opens(reasoning_format.open.strip()))
            and spec.reasoning_state == "before"
        ):
            return False
        call = spec.tool_format.marker if spec.tools and not spec.constrained else ""
        found = yield from text.until((reasoning_format.close, call), self._events.reasoning)
        if found and found == call:
            # The call is only a draft if the reasoning is closed later. Otherwise it is real.
            held = [call]
            if (yield from text.until((reasoning_format.close,), held.append)):
                self._events.reasoning("".join(held))
            else:
                text.unread("".join(held))
        return True

    def _leading_calls(self) -> Reading[tuple[str, ...]]:
        """Read calls that can only open an answer. Returns the markers of those that follow."""
        spec, form = self._spec, self._spec.tool_format
        if not spec.tools:
            return ()
        if spec.structured:  # a marker inside the document is a part of it
            return (form.marker,) if (yield from self._text.peek(form.marker)) else ()
        if not form.marker or (form.marker_optional and not spec.constrained):
            yield from self._calls.section(announced=False)
        # Models forget the outer marker, so a call's own will do.
        inner = form.call.split()[0] if form.call.startswith("<") and not spec.constrained else ""
        return (form.marker, *form.aliases, inner)

    def _opens(self, marker: str) -> Reading[bool]:
        yield from self._text.space()
        found = yield from self._text.take(marker)
        read = self._text.take_recorded()
        if not found:
            self._text.unread(read)
        return bool(found)

    def _messages(self) -> Reading[None]:
        """Read gpt-oss's harmony format, in which each message's header gives its channel."""
        text, events = self._text, self._events
        marker = yield from text.take(" to=", "to=")
        while True:
            sink: Sink = events.content
            if marker and marker not in _ENDS:
                parts = [marker]
                if marker != "<|message|>":
                    marker = yield from text.until(("<|message|>", *_ENDS), parts.append)
                header = "".join(parts)
                stray = _HEADER_WORDS.sub("", header).strip()
                if marker == "<|message|>":
                    events.reasoning(stray)
                    sink = self._open_message(header)
                else:  # no header after all
                    events.content(stray)
            if not (marker := (yield from text.until(HARMONY_MARKERS, sink))):
                return

    def _open_message(self, header: str) -> Sink:
        if not (to := re.search(r"to=(functions\.)?([^\s<]+)", header)):
            return self._events.reasoning if "analysis" in header else self._events.content
        if self._spec.tools and (to[1] or to[2] in self._spec.tools):
            self._events.call(to[2])
            return self._events.arguments
        return self._events.reasoning  # meant for a built-in tool, and there is none here

    def _call_id(self, name: str, index: int) -> str:
        """Make a call's id, in the form that the model expects to see in later prompts."""
        if self._spec.tool_format.id_style == "counted":
            return f"functions.{name}:{self._spec.earlier_calls + index}"
        token = secrets.token_hex(12)
        return token[:9] if self._spec.tool_format.id_style == "short" else f"call_{token}"
