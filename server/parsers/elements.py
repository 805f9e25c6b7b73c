"""Converts arguments that are nested XML-like elements to JSON, as MiniMax-M3 writes them.

An element is named after its key, or `item` in a list. Every tag follows a token of its own, the
namespace, so text never looks like one. The tool's schema tells a list from an object.
"""

import json
import re

from nibble.engine.frontend.text.fitting.json_schema import DEFINITIONS, follow
from nibble.server.parsers.scanner import Reading, Scanner, Sink
from nibble.server.parsers.spec import ReplySpec
from nibble.server.parsers.value_types import Json, argument_types, as_list, mapping

_NAME = re.compile(r"[^<>]*")
_MAX_DEPTH = 32  # of elements. A call with deeper ones counts as cut off.
_MAX_BRANCHES = 64  # of one schema, whose references may form a cycle


class ElementArguments:
    """Reads the arguments of one call."""

    def __init__(self, spec: ReplySpec, text: Scanner, name: str, write: Sink) -> None:
        self._format, self._text, self._write = spec.tool_format, text, write
        self._schema = spec.tools[name].schema if name in spec.tools else {}
        self._definitions = {key: self._schema[key] for key in DEFINITIONS if key in self._schema}
        self._opening, self._closing = (self._format.namespace + start for start in ("<", "</"))

    def read(self) -> Reading[None]:
        """Pass on JSON. It is left unclosed if the call was cut off."""
        self._write("{")
        if (yield from self._children(self._schema, False, 0)):
            yield from self._text.space()
            if (yield from self._text.peek(*self._format.call_ends)):
                self._write("}")

    def _children(self, schema: Json, is_list: bool, depth: int) -> Reading[bool]:
        """Read the elements that follow. `schema` is their object's, or that of a list's items."""
        text, separator = self._text, ""
        while (yield from text.ahead(self._next_name())):
            name = yield from self._next_name()
            key = "" if is_list else f"{json.dumps(name, ensure_ascii=False)}: "
            self._write(separator + key)
            parent = {"properties": {name: schema}} if is_list else schema
            if depth == _MAX_DEPTH or not (yield from self._value(name, parent, depth)):
                return False
            separator = ", "
        return True

    def _value(self, name: str, parent: Json, depth: int) -> Reading[bool]:
        """Read the rest of an element that is a property of `parent`. False if it was cut off."""
        text, write = self._text, self._write
        types = argument_types(self._definitions | parent, name, {})
        names = types.names or frozenset()
        if first := (yield from text.ahead(self._next_name())):
            is_clear = ("array" in names) != ("object" in names)
            is_list = "array" in names if is_clear else first == "item"
            write("[" if is_list else "{")
            inner = self._inner_schema(name, parent, is_list)
            if not (yield from self._children(inner, is_list, depth + 1)):
                return False
            ending = "]" if is_list else "}"
        elif names == {"string"}:  # These can be whole files.
            write('"')
            yield from self._until_tag(
                lambda part: write(json.dumps(part, ensure_ascii=False)[1:-1])
            )
            ending = '"'
        else:
            parts: list[str] = []
            yield from self._until_tag(parts.append)
            value, ending = "".join(parts), ""
            if not value.strip() and "string" not in names and names & {"array", "object"}:
                value = "[]" if "array" in names else "{}"
            write(types.to_json(value))
        if not (yield from text.ahead(self._closes(name))):
            return False
        yield from self._closes(name)
        write(ending)
        return True

    def _until_tag(self, sink: Sink) -> Reading[None]:
        self._text.unread((yield from self._text.until((self._opening,), sink)))

    def _next_name(self) -> Reading[str]:
        """Read an opening tag and return its name, or "" if something else follows."""
        text = self._text
        yield from text.space()
        if (yield from text.take(self._opening, self._closing)) != self._opening:
            return ""
        name = yield from text.run(_NAME)
        return name if (yield from text.take(">")) else ""

    def _closes(self, name: str) -> Reading[bool]:
        text = self._text
        if not (yield from text.expect(self._closing)) or (yield from text.run(_NAME)) != name:
            return False
        return bool((yield from text.take(">")))

    def _inner_schema(self, name: str, parent: Json, is_list: bool) -> Json:
        """Return the schema of a property of `parent` or, if that is a list, of its items."""
        own = [
            mapping(branch.get("properties")).get(name, branch.get("additionalProperties"))
            for branch in self._branches(parent)
        ]
        options = self._branches({"anyOf": own})[1:]
        return {
            "anyOf": [each["items"] for each in options if "items" in each] if is_list else options
        }

    def _branches(self, schema: Json) -> list[Json]:
        """Return a schema, and the first of those that it refers to or combines."""
        found = [schema]
        for branch in found:
            parts = [
                part for key in ("anyOf", "oneOf", "allOf") for part in as_list(branch.get(key))
            ]
            parts.append(follow(self._definitions, branch.get("$ref")))
            found += [part for part in parts if isinstance(part, dict)][
                : _MAX_BRANCHES - len(found)
            ]
        return found
