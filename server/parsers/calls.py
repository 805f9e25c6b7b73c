"""Parses tool calls. Text is held until a call's name is complete, since it may be content."""

import contextlib
import json

from nibble.server.parsers.events import EventBuffer
from nibble.server.parsers.formats import ArgumentTags
from nibble.server.parsers.scanner import Reading, Scanner, Sink
from nibble.server.parsers.spec import ReplySpec
from nibble.server.parsers.tools import Tool, to_json

_ARGUMENTS = ("arguments", "parameters")


class CallReader:
    def __init__(self, spec: ReplySpec, scanner: Scanner, events: EventBuffer) -> None:
        self._spec, self._format = spec, spec.tool_format
        self._text, self._events = scanner, events
        ends = (self._format.end_call, self._format.close.removeprefix("]"), self._format.marker)
        self._stops = tuple(end.split()[0] for end in ends if end.strip() not in ("", "}"))

    def section(self, announced: bool = True) -> Reading[None]:
        """Read a run of calls. Without a marker (`announced`), they must name offered tools."""
        text, found = self._text, False
        yield from text.space()
        in_objects = self._format.in_objects or bool((yield from text.peek("[{", "{")))
        if in_objects:
            yield from text.take("[")
        while (yield from self._object(announced) if in_objects else self._named()):
            found = True
            text.take_recorded()
            if in_objects:
                yield from text.expect(",")
            elif not self._format.call:  # nothing sets a second name apart from other text
                break
        rest = text.take_recorded()
        if not found or rest.strip(", \t\r\n"):
            self._events.content(rest)
            return
        yield from text.expect("]" if in_objects else "")
        yield from text.expect(self._format.close.removeprefix("]"))
        text.take_recorded()

    def _arguments(self) -> Reading[None]:
        """Read JSON arguments: an object, a string that holds one, or nothing."""
        yield from self._text.space()
        if (yield from self._text.peek("{", "[")):
            yield from self._text.json(self._events.arguments, self._stops)
        elif (value := (yield from self._value())) or (yield from self._text.peek(*self._stops)):
            self._events.arguments(_as_arguments(value))

    def _object(self, announced: bool) -> Reading[bool]:
        """Read a call written as {"name": ..., "arguments": ...}, with its keys in any order."""
        text, name, early, sent, strays = self._text, None, "", False, ""
        if not (yield from text.expect("{")):
            return False
        while (key := _string((yield from self._value()))) and (yield from text.expect(":")):
            if key in _ARGUMENTS and name and not sent:
                sent = True
                yield from self._arguments()
            else:
                value = yield from self._value()
                if key == "name" and not name:
                    name = _string(value)
                    if not name or not (announced or name in self._spec.tools):
                        return False
                    self._events.call(name)
                elif key in _ARGUMENTS and not (early or sent):
                    early = value
                elif key not in ("id", "type"):
                    strays += f'"{key}": {value}'
            more = yield from text.expect(",")
            if name:
                text.take_recorded()
            if not more:
                break
        if not name:
            return False
        self._events.content(strays + text.take_recorded())
        if ((yield from text.expect("}")) or early) and not sent:
            self._events.arguments(_as_arguments(early))
        return True

    def _named(self) -> Reading[bool]:
        """Read a call written as a name between delimiters, followed by its arguments."""
        text, form = self._text, self._format
        if not (yield from text.expect(form.call)):
            return False
        yield from text.space()
        name = yield from text.word()
        if form.id_style == "counted":
            name = name.removeprefix("functions.")
            name = name.rpartition(":")[0] or name
        if (yield from text.take("[CALL_ID]")):  # some of Mistral's make up an id
            yield from text.word()
        named = yield from text.expect(form.after_name)
        yield from text.space()
        if form.tags and not form.after_name.strip():
            named = bool((yield from text.peek(form.tags.key, form.close, "{")))
        in_json = yield from text.peek("{")
        if not name or not (named or in_json):
            return False
        self._events.call(name)
        text.take_recorded()
        if form.tags and not in_json:
            yield from self._tagged(form.tags, self._spec.tools.get(name) or Tool(name, {}, False))
        else:
            yield from self._arguments()
        yield from text.expect(form.end_call)
        return True

    def _tagged(self, tags: ArgumentTags, tool: Tool) -> Reading[None]:
        """Convert tagged arguments to JSON, which is left unclosed if the call was cut off."""
        text, write, separator = self._text, self._events.arguments, ""
        write("{")
        while (yield from text.expect(tags.key)):
            key: list[str] = []
            first, *rest = tags.value.split()
            found = yield from text.until((first,), key.append)
            write(f"{separator}{json.dumps(''.join(key), ensure_ascii=False)}: ")
            separator = ", "
            yield from text.expect(" ".join(rest))
            if tags.value.endswith("\n"):
                yield from text.take("\n")
            if not found or not (yield from self._tag_value(tags, tool.types("".join(key)))):
                return
        if (yield from text.peek(*self._stops)):
            write("}")

    def _tag_value(self, tags: ArgumentTags, types: set[str]) -> Reading[bool]:
        write = self._events.arguments
        if types == {"string"}:  # these can be whole files, so they stream
            write('"')
            ended = yield from self._until_end(tags, lambda text: write(_escaped(text)))
            write('"' if ended else "")
        else:
            parts: list[str] = []
            ended = yield from self._until_end(tags, parts.append)
            write(to_json("".join(parts), types))
        return ended

    def _until_end(self, tags: ArgumentTags, sink: Sink) -> Reading[bool]:
        ends = (tags.end.rstrip(), tags.end.strip())
        forgotten: tuple[str, ...] = ()
        if not self._spec.constrained:  # models do forget the closing tag
            forgotten = ("\n" + tags.key, "\n" + self._format.end_call + self._format.close)
        marker = yield from self._text.until((*ends, *forgotten), sink)
        if marker in forgotten:
            self._text.unread(marker)
        return bool(marker)

    def _value(self) -> Reading[str]:
        yield from self._text.space()
        if not (yield from self._text.peek('"', "{", "[")):
            return (yield from self._text.word())
        parts: list[str] = []
        yield from self._text.json(parts.append, self._stops)
        return self._text.record("".join(parts))


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _string(value: str) -> str | None:
    with contextlib.suppress(ValueError):
        if value.startswith('"'):
            return json.loads(value).encode(errors="replace").decode()
    return None


def _as_arguments(value: str) -> str:
    return "{}" if value in ("", '""', "null") else _string(value) or value
