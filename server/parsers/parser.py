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
    """For one choice. It raises on no text, and every split of a text gives the same parts."""

    def __init__(self, spec: ReplySpec) -> None:
        self._spec = spec
        self._text = Scanner()
        self._reply = EventBuffer(self._call_id, calls=bool(spec.tools), one_call=spec.one_call)
        self._calls = CallReader(spec, self._text, self._reply)
        self._reading = self._messages() if spec.calling is HARMONY else self._reply_parts()

    @property
    def num_calls(self) -> int:
        return self._reply.num_calls

    def feed(self, text: str) -> list[Event]:
        self._text.add(text)
        next(self._reading, None)
        return self._reply.take()

    def finish(self) -> list[Event]:
        if not self._text.ended:
            self._text.ended = True
            next(self._reading, None)
            self._reply.finish()
        return self._reply.take()

    def _reply_parts(self) -> Reading[None]:
        thinking, end_answer = self._spec.thinking, ""
        if thinking and (yield from self._reasoning(thinking)):
            self._reply.end_reasoning()
            if thinking.answer and (yield from self._opens(thinking.answer)):
                end_answer = thinking.end_answer
        markers = yield from self._leading_calls()
        while marker := (yield from self._text.until((*markers, end_answer), self._reply.content)):
            if marker == end_answer:
                continue
            if marker in (self._spec.calling.marker, *self._spec.calling.aliases):
                self._text.note(marker)
            else:
                self._text.unread(marker)
            yield from self._calls.section()

    def _reasoning(self, thinking: ReasoningFormat) -> Reading[bool]:
        """Whether the answer comes after reasoning, be that in the prompt."""
        text, spec = self._text, self._spec
        if spec.starts == "after":
            return True
        if not (yield from self._opens(thinking.open.strip())) and spec.starts == "before":
            return False
        call = spec.calling.marker if spec.tools and not spec.constrained else ""
        found = yield from text.until((thinking.close, call), self._reply.reasoning)
        if found and found == call:
            # A draft if the reasoning goes on to its end; else the model forgot to close that.
            held = [call]
            if (yield from text.until((thinking.close,), held.append)):
                self._reply.reasoning("".join(held))
            else:
                text.unread("".join(held))
        return True

    def _leading_calls(self) -> Reading[tuple[str, ...]]:
        """Read calls that can only open an answer. Returns the markers of those that follow."""
        spec, form = self._spec, self._spec.calling
        if not spec.tools:
            return ()
        if spec.structured:  # a marker inside the document is a part of it
            return (form.marker,) if (yield from self._text.peek(form.marker)) else ()
        if not form.marker or (form.bare and not spec.constrained):
            yield from self._calls.section(announced=False)
        # Models forget the outer marker, so a call's own will do.
        inner = form.call.split()[0] if form.call.startswith("<") and not spec.constrained else ""
        return (form.marker, *form.aliases, inner)

    def _opens(self, marker: str) -> Reading[bool]:
        yield from self._text.space()
        found = yield from self._text.take(marker)
        read = self._text.recall()
        if not found:
            self._text.unread(read)
        return bool(found)

    def _messages(self) -> Reading[None]:
        """Harmony, in which the header of each message says what it is."""
        text, reply = self._text, self._reply
        marker = yield from text.take(" to=", "to=")
        while True:
            sink: Sink = reply.content
            if marker and marker not in _ENDS:
                parts = [marker]
                if marker != "<|message|>":
                    marker = yield from text.until(("<|message|>", *_ENDS), parts.append)
                header = "".join(parts)
                stray = _HEADER_WORDS.sub("", header).strip()
                if marker == "<|message|>":
                    reply.reasoning(stray)
                    sink = self._open_message(header)
                else:  # no header after all
                    reply.content(stray)
            if not (marker := (yield from text.until(HARMONY_MARKERS, sink))):
                return

    def _open_message(self, header: str) -> Sink:
        if not (to := re.search(r"to=(functions\.)?([^\s<]+)", header)):
            return self._reply.reasoning if "analysis" in header else self._reply.content
        if self._spec.tools and (to[1] or to[2] in self._spec.tools):
            self._reply.call(to[2])
            return self._reply.arguments
        return self._reply.reasoning  # meant for a built-in tool, and there is none here

    def _call_id(self, name: str, index: int) -> str:
        """In the form that the model expects to find again in the history."""
        if self._spec.calling.ids == "counted":
            return f"functions.{name}:{self._spec.earlier_calls + index}"
        token = secrets.token_hex(12)
        return token[:9] if self._spec.calling.ids == "short" else f"call_{token}"
