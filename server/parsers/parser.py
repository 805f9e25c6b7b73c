"""Splits a reply into reasoning, content and tool calls as it streams."""

import secrets

from nibble.server.parsers.calls import CallReader
from nibble.server.parsers.events import Event, EventBuffer
from nibble.server.parsers.formats import HARMONY, ReasoningFormat
from nibble.server.parsers.harmony import HarmonyReader
from nibble.server.parsers.scanner import Reading, Scanner
from nibble.server.parsers.spec import ReplySpec


class Parser:
    """Parses one choice. It never raises, and its result does not depend on the chunking.

    in_reasoning  whether the latest text is known to be reasoning
    answer_start  the offset in the text of what follows the reasoning, once that is known
    """

    def __init__(self, spec: ReplySpec) -> None:
        self.in_reasoning = False
        self.answer_start: int | None = None
        self._spec = spec
        self._text = Scanner()
        self._events = EventBuffer(self._call_id, calls=bool(spec.tools), one_call=spec.one_call)
        self._calls = CallReader(spec, self._text, self._events)
        if spec.tool_format is HARMONY:
            self._reading = HarmonyReader(spec, self._text, self._events, self._enter).read()
        else:
            self._reading = self._read()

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

    def _enter(self, part: str | None) -> None:
        """Note that the next text is "reasoning" or the "answer". None means not yet known."""
        self.in_reasoning = part == "reasoning"
        if part == "answer" and self.answer_start is None:
            self.answer_start = self._text.position

    def _read(self) -> Reading[None]:
        text, form, end_answer = self._text, self._spec.reasoning_format, ""
        if form and (yield from self._reasoning(form)):
            self._enter(None)
            self._events.end_reasoning()
            if form.answer and (yield from self._opens(form.answer)):
                end_answer = form.end_answer
            while (yield from text.take("\n")):
                text.take_recorded()
        if not self._events.reasoning_is_open:
            self._enter("answer")
        markers = yield from self._leading_calls()
        while marker := (yield from text.until((*markers, end_answer), self._events.content)):
            if marker != end_answer:
                yield from self._at_call_marker(marker)
            elif not (yield from text.ahead(self._ends_answer(markers))):
                self._events.content(marker)

    def _at_call_marker(self, marker: str) -> Reading[None]:
        text, form, events = self._text, self._spec.tool_format, self._events
        if not self._spec.constrained and (closer := (yield from events.prose.quotation(text))):
            events.content(marker)
            events.content((yield from text.until((closer,), events.content)))
            return
        announced = marker in (form.marker, *form.aliases)
        if announced:
            text.record(marker)
        else:
            text.unread(marker)
        yield from self._calls.section(announced)

    def _ends_answer(self, call_markers: tuple[str, ...]) -> Reading[bool]:
        yield from self._text.space()
        if (yield from self._text.cut_off()):
            return True
        return bool((yield from self._text.peek(*call_markers)))

    def _reasoning(self, form: ReasoningFormat) -> Reading[bool]:
        """Read the reasoning. Returns whether there was any, in the output or in the prompt."""
        text, spec, events = self._text, self._spec, self._events
        if spec.reasoning_state == "after":
            return True
        if not (yield from self._opens(form.open.strip())) and spec.reasoning_state == "before":
            return form.declines_by_closing and (yield from self._opens(form.close))
        self._enter("reasoning")
        call = spec.tool_format.marker if spec.tools and not spec.constrained else ""
        while found := (yield from text.until((form.close, call), events.reasoning)):
            if found == call:
                # The call is only a draft if the reasoning is closed later. Otherwise it is real.
                held = [call]
                if not (yield from text.until((form.close,), held.append)):
                    text.unread("".join(held))
                    events.reasoning_is_open = True
                    break
                events.reasoning("".join(held))
            if spec.constrained or not events.prose.in_code_span or not (yield from text.peek("`")):
                break
            events.reasoning(form.close)  # it was only quoted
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

    def _call_id(self, name: str, index: int) -> str:
        """Make a call's id, in the form that the model expects to see in later prompts."""
        if self._spec.tool_format.id_style == "counted":
            return f"functions.{name}:{self._spec.earlier_calls + index}"
        token = secrets.token_hex(12)
        return token[:9] if self._spec.tool_format.id_style == "short" else f"call_{token}"
