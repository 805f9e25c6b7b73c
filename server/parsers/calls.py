"""Parses tool calls. A marker starts a call only if what follows it fits, and is else content."""

import contextlib
import json

from nibble.server.parsers.bare_object import read_bare_object
from nibble.server.parsers.elements import ElementArguments
from nibble.server.parsers.events import EventBuffer
from nibble.server.parsers.scanner import Reading, Scanner, discard
from nibble.server.parsers.spec import ReplySpec
from nibble.server.parsers.tagged import TaggedArguments

_ARGUMENTS = ("arguments", "parameters")


class CallReader:
    def __init__(self, spec: ReplySpec, scanner: Scanner, events: EventBuffer) -> None:
        self._spec, self._format = spec, spec.tool_format
        self._text, self._events = scanner, events
        self._stops = tuple(filter(None, (*self._format.call_ends, self._format.marker)))

    def section(self, announced: bool) -> Reading[bool]:
        """Read a run of calls, and return whether there was one. They must name offered tools,
        unless the format's marker has announced them, outside a sentence."""
        text, found = self._text, False
        announced = announced and not self._events.prose.mid_sentence
        yield from text.space()
        in_objects = self._format.in_objects or bool((yield from text.peek("[{", "{")))
        if in_objects:
            yield from text.take("[")
        while (yield from self._object(announced) if in_objects else self._named(announced)):
            found = True
            text.take_recorded()
            if in_objects:
                yield from text.expect(",")
            elif not self._format.call:  # nothing sets a second name apart from other text
                break
        rest = text.take_recorded()
        if not found or rest.strip(", \t\r\n"):
            self._events.content(rest)
            return found
        yield from text.expect("]" if in_objects else "")
        yield from text.expect(self._format.closing_marker)
        text.take_recorded()
        return True

    def _arguments(self) -> Reading[None]:
        """Read JSON arguments: an object, a string that holds one, or nothing."""
        yield from self._text.space()
        if self._format.quote and (yield from self._text.peek("{")):
            quote, write = self._format.quote, self._events.arguments
            yield from read_bare_object(self._text, quote, self._stops, write)
        elif (yield from self._text.peek("{", "[")):
            yield from self._text.json(self._events.arguments, self._stops)
        elif (value := (yield from self._value())) or (yield from self._text.peek(*self._stops)):
            self._events.arguments(_as_arguments(value))

    def _arguments_follow(self, name: str) -> Reading[bool]:
        """Whether JSON arguments come next. For an offered tool, they may be broken."""
        text, offered = self._text, name in self._spec.tools
        yield from text.space()
        opened = yield from text.take("{")
        yield from text.space()
        starts = ('"', "}") if opened else ('"', "[", "null", "}", *self._stops)
        if (yield from text.cut_off(*starts)):
            return offered
        if (yield from text.peek(*starts)):
            return True
        if opened and self._format.quote and (yield from text.ahead(self._bare_key_follows())):
            return True
        return bool(opened) and offered and not (yield from text.peek("...", "\u2026"))

    def _bare_key_follows(self) -> Reading[bool]:
        return ":" in (yield from self._text.word())

    def _object_follows(self, announced: bool) -> Reading[bool]:
        """Whether a JSON object with a tool's name, and arguments if any, comes next."""
        text, name = self._text, None
        if not (yield from text.expect("{")):
            return False
        while (key := _string((yield from self._value()))) and (yield from text.expect(":")):
            if key in _ARGUMENTS and name:
                return (yield from self._arguments_follow(name))
            value = yield from self._value()
            if key == "name" and not name:
                name = _string(value)
                if not name or not (announced or name in self._spec.tools):
                    return False
            if not (yield from text.expect(",")):
                break
        if name and (yield from text.peek("}", *self._stops)):
            return True
        return name in self._spec.tools and (yield from text.cut_off())

    def _object(self, announced: bool) -> Reading[bool]:
        """Read a call written as {"name": ..., "arguments": ...}, with its keys in any order."""
        text, named, early, sent, strays = self._text, False, "", False, ""
        yield from text.space()
        if not (yield from text.ahead(self._object_follows(announced))):
            return False
        yield from text.take("{")
        while (key := _string((yield from self._value()))) and (yield from text.expect(":")):
            if key in _ARGUMENTS and named and not sent:
                sent = True
                yield from self._arguments()
            else:
                value = yield from self._value()
                if key == "name" and not named:
                    named = True
                    self._events.call(_string(value) or "")
                elif key in _ARGUMENTS and not (early or sent):
                    early = value
                elif key not in ("id", "type"):
                    strays += f'"{key}": {value}'
            more = yield from text.expect(",")
            text.take_recorded()
            if not more:
                break
        strays += text.take_recorded()
        if ((yield from text.expect("}")) or early) and not sent:
            self._events.arguments(_as_arguments(early))
        self._events.content(strays)
        return True

    def _named(self, announced: bool) -> Reading[bool]:
        """Read a call written as a name between delimiters, followed by its arguments."""
        text, form = self._text, self._format
        if not (yield from text.expect(form.call)):
            return False
        yield from text.space()
        name = yield from text.word()
        if form.id_style == "counted":
            name = name.removeprefix("functions.")
            name = name.rpartition(":")[0] or name
        if not name or not (announced or name in self._spec.tools):
            return False
        if (yield from text.take("[CALL_ID]")):  # some of Mistral's make up an id
            yield from text.word()
        delimited = yield from text.expect(form.after_name)
        yield from text.space()
        in_json = bool((yield from text.peek("{")))
        if not (delimited or in_json):
            return False
        tagged = form.tags and not in_json
        nested = form.namespace and (yield from text.peek(form.namespace))
        fits = self._tags_follow(name, announced) if tagged else self._arguments_follow(name)
        if not nested and not (yield from text.ahead(fits)):
            return False
        self._events.call(name)
        text.take_recorded()
        if form.tags and tagged:
            arguments = TaggedArguments(self._spec, form.tags, text, name)
            yield from arguments.read(self._events.arguments)
        elif nested:
            yield from ElementArguments(self._spec, text, name, self._events.arguments).read()
        else:
            yield from self._arguments()
        yield from text.expect(form.end_call)
        return True

    def _tags_follow(self, name: str, announced: bool) -> Reading[bool]:
        """Whether an argument or the call's end comes next. In a sentence, it must be closed."""
        text, form = self._text, self._format
        assert form.tags
        if (yield from text.cut_off(form.tags.key, *form.call_ends)):
            return announced and name in self._spec.tools
        if not (yield from text.peek(form.tags.key, *form.call_ends)):
            return False
        if self._spec.constrained or not self._events.prose.mid_sentence:
            return True
        return bool((yield from text.until(form.call_ends, discard)))

    def _value(self) -> Reading[str]:
        yield from self._text.space()
        if not (yield from self._text.peek('"', "{", "[")):
            return (yield from self._text.word())
        parts: list[str] = []
        yield from self._text.json(parts.append, self._stops)
        return self._text.record("".join(parts))


def _string(value: str) -> str | None:
    with contextlib.suppress(ValueError):
        if value.startswith('"'):
            return json.loads(value).encode(errors="replace").decode()
    return None


def _as_arguments(value: str) -> str:
    return "{}" if value in ("", '""', "null") else _string(value) or value
