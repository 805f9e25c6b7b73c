"""Converts a call's XML-like argument tags to JSON, as in Qwen3-Coder's, GLM's and DeepSeek's.

Values are not escaped, so a file's text may hold the same tags. A tag therefore ends a value only
if what follows it fits: the next argument, or the end of the call.
"""

import json
import re
from dataclasses import replace

from nibble.server.parsers.formats import ArgumentTags
from nibble.server.parsers.scanner import Reading, Scanner, Sink, discard
from nibble.server.parsers.spec import ReplySpec
from nibble.server.parsers.value_types import ValueTypes, argument_types

_MISSPELLING = re.compile(r"[^\s<>]*")  # as in </parameter/> and </parameter1>
# A search for a later closing tag passes this many calls, and may fail this often in one call.
# Otherwise a model that repeats itself would make parsing take quadratic time.
_MAX_SEARCH = 8


class TaggedArguments:
    """Reads the arguments of one call."""

    def __init__(self, spec: ReplySpec, tags: ArgumentTags, text: Scanner, name: str) -> None:
        self._spec, self._format, self._tags, self._text = spec, spec.tool_format, tags, text
        self._schema = spec.tools[name].schema if name in spec.tools else {}
        self._closing = tags.end.strip().removesuffix(">")  # </parameter
        self._opening = self._closing.replace("/", "")  # <parameter
        self._given: dict[str, str] = {}  # the arguments so far, as they were written
        self._spare_tag_at = 0  # the tags before this position are known to be text
        self._failed_searches = 0

    def read(self, write: Sink) -> Reading[None]:
        """Pass JSON to `write`. It is left unclosed if the call was cut off."""
        text, tags = self._text, self._tags
        write("{")
        while (yield from text.expect(tags.key)):
            parts: list[str] = []
            found = yield from text.until((tags.value.split()[0],), parts.append)
            key = "".join(parts)
            write(f"{', ' if self._given else ''}{json.dumps(key, ensure_ascii=False)}: ")
            types = yield from self._start_value(key)
            if tags.value.endswith("\n"):
                yield from text.take("\n")
            if not found or not (yield from self._value(key, types, write)):
                return
        if (yield from text.peek(*self._format.call_ends, self._format.marker)):
            write("}")

    def _start_value(self, key: str) -> Reading[ValueTypes]:
        """Read the rest of the delimiter after a key, and return the types that its value may have.

        A delimiter that says whether a string follows decides, unless the schema rules that out.
        """
        text, tags, types = self._text, self._tags, self._types(key)
        if tags.json_value and (yield from text.ahead(text.expect(_after_key(tags.json_value)))):
            yield from text.expect(_after_key(tags.json_value))
            others = (types.names or frozenset()) - {"string"}
            return types if types.names == {"string"} else ValueTypes(others, frozenset(), True)
        is_string = (yield from text.expect(_after_key(tags.value))) and tags.json_value
        if tags.json_value and not is_string:  # The model has left the attribute out.
            yield from text.expect(">")
        if is_string and (types.names is None or "string" in types.names):
            return replace(types, names=frozenset({"string"}))
        return types

    def _types(self, key: str) -> ValueTypes:
        return argument_types(self._schema, key, self._given)

    def _value(self, key: str, types: ValueTypes, write: Sink) -> Reading[bool]:
        parts: list[str] = []
        streams = types.names == {"string"}  # these can be whole files

        def add(text: str) -> None:
            parts.append(text)
            if streams:
                write(json.dumps(text, ensure_ascii=False)[1:-1])

        write('"' if streams else "")
        ended = yield from self._until_end(key, add)
        self._given[key] = "".join(parts)
        write('"' * ended if streams else types.to_json(self._given[key]))
        return ended

    def _until_end(self, key: str, sink: Sink) -> Reading[bool]:
        """Pass a value to `sink`, and read past its closing tag. False if it was cut off."""
        text, form, tags = self._text, self._format, self._tags
        closings = (self._closing, tags.end.rstrip().removesuffix(">"))
        next_key, call_end = "\n" + tags.key, "\n" + form.call_ends[0]
        markers: tuple[str, ...] = closings
        if not self._spec.constrained:  # under a grammar, no tag is forgotten or nested
            markers += (self._opening, form.call or form.marker, next_key, call_end)
        depth, has_tags = 0, False  # of the elements in the value itself
        while marker := (yield from text.until(markers, sink)):
            is_text = text.position < self._spare_tag_at
            if marker in closings:
                if not is_text and (yield from text.ahead(self._closes(depth))):
                    yield from self._rest_of_tag()
                    return True
                depth = max(depth - 1, 0)
            elif marker in (next_key, call_end):  # models do forget the closing tag
                text.unread(marker)
                fits = self._ends_unclosed() if marker == call_end else self._new_argument(key)
                may_end = not is_text and (marker == call_end or not has_tags)
                if may_end and (yield from text.ahead(fits)):
                    return True
                marker = yield from text.take("\n")
            else:
                depth, has_tags = depth + (marker == self._opening), True
            sink(marker)
        return False

    def _rest_of_tag(self) -> Reading[str]:
        rest = yield from self._text.run(_MISSPELLING)
        return rest + (yield from self._text.take(">", " >"))

    def _closes(self, depth: int) -> Reading[bool]:
        """Whether the closing tag that has just begun ends the value."""
        text, form = self._text, self._format
        if (yield from self._rest_of_tag()) != ">" and (depth or self._spec.constrained):
            return False
        yield from text.space()
        if (yield from text.cut_off(self._tags.key, *form.call_ends)):
            return True
        if not (follows := (yield from text.peek(self._tags.key, *form.call_ends))):
            return False
        if self._spec.constrained or (follows == self._tags.key and not depth):
            return True
        for end in form.call_ends:
            yield from text.expect(end)
        yield from text.space()
        if not depth and (yield from text.peek(form.marker, form.call)):
            return True
        return not (yield from self._closed_later())

    def _ends_unclosed(self) -> Reading[bool]:
        """Whether the whole end of a call follows, and is not part of the value."""
        for end in self._format.call_ends:
            if not (yield from self._text.expect(end)):
                return False
        return not (yield from self._closed_later())

    def _new_argument(self, current: str) -> Reading[bool]:
        """Whether an argument follows that the tool has, and that has not been given yet."""
        yield from self._text.expect(self._tags.key)
        key = yield from self._text.word()
        if key == current or key in self._given:
            return False
        declared = self._types(key).declared or not self._types(current).declared
        return declared and bool((yield from self._text.peek(self._tags.value.split()[0])))

    def _closed_later(self) -> Reading[bool]:
        """Whether the rest of the reply has a closing tag to spare, which then ends this value."""
        text, depth, num_calls = self._text, 0, 0
        markers = (self._opening, self._closing, self._format.marker)
        while self._failed_searches < _MAX_SEARCH and num_calls < _MAX_SEARCH:
            if not (marker := (yield from text.until(markers, discard))):
                break
            if marker == self._format.marker:
                num_calls += 1
            elif marker == self._opening or depth:
                depth += 1 if marker == self._opening else -1
            else:
                position = text.position
                yield from self._rest_of_tag()
                yield from text.space()
                if (yield from text.peek(self._tags.key, *self._format.call_ends)):
                    self._spare_tag_at = position
                    return True
        self._failed_searches += 1
        return False


def _after_key(delimiter: str) -> str:
    """Return the delimiter before a value without its first part, which ends the key."""
    return " ".join(delimiter.split()[1:])
