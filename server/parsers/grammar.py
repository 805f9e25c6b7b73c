"""Writes the Lark grammar of a constrained reply. Tool calls keep the model's own format."""

import contextlib
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace

from nibble.engine.errors import RequestError
from nibble.engine.frontend.text.fitting.json_schema import DEFINITIONS
from nibble.engine.grammar.compile import check_length, checked, json_rule, literal, structured_rule
from nibble.engine.ipc.protocol import Grammar
from nibble.server.parsers.formats import HARMONY_REASONING, ArgumentTags
from nibble.server.parsers.loose_schemas import LOOSENINGS
from nibble.server.parsers.spec import ReplySpec
from nibble.server.parsers.tools import Tool
from nibble.server.parsers.value_types import Json, argument_types

_TERMINALS = "TEXT: /(?s:.*)/\nGAP: /\\n{1,2}/\nNUMBER: /[0-9]{1,6}/\n"
_TERMINALS += "SPACE: /[\\s\\x1c-\\x1f]*/\n"  # as Python's \s
_ANNOTATIONS = {"description", "title", "default", "examples", "$schema", "$comment"}
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", *DEFINITIONS}
_PLAIN_OBJECT |= _ANNOTATIONS
_MAX_TAGGED_ARGUMENTS = 512  # their rules form a chain, along which llguidance recurses

Followers = dict[str, str]  # each delimiter that may come next, and the rule for what is after it


def reply_grammar(spec: ReplySpec, marker_ids: Mapping[str, int]) -> Grammar:
    """Build the grammar. `marker_ids` holds the delimiters that are added tokens, since a
    grammar can name those only by id."""
    loose = [tool for tool in spec.tools.values() if not tool.strict]

    def build(loosen: Callable[[Json], Json]) -> Grammar:
        tools = {tool.name: replace(tool, schema=loosen(tool.schema)) for tool in loose}
        return _Writer(replace(spec, tools=spec.tools | tools), marker_ids).grammar()

    # Each grammar is the fallback of the next, which the engine takes if that does not compile.
    grammar = build(LOOSENINGS[0])
    for loosen in LOOSENINGS[1:] if loose else ():
        with contextlib.suppress(RequestError, RecursionError):
            if (closer := build(loosen)).source != grammar.source:
                grammar = replace(closer, fallback=grammar)
    return grammar


class _Writer:
    def __init__(self, spec: ReplySpec, marker_ids: Mapping[str, int]) -> None:
        self._spec = spec
        self._ids = marker_ids
        tokens = sorted(marker_ids, key=len, reverse=True)
        self._token = re.compile(f"({'|'.join(map(re.escape, tokens)) or '(?!)'})")
        self._rules: list[str] = []
        self._length = 0  # of the rules, each of which may repeat a schema's definitions
        blamed = ["tools"] * bool(spec.tools) + ["structured_outputs"] * bool(spec.structured)
        self._param = " or ".join(blamed)
        self._terminals: dict[str, str] = {}  # their names, by their definitions

    def grammar(self) -> Grammar:
        form, state = self._spec.reasoning_format, self._spec.reasoning_state
        start, after = self._rule(self._answer()), []
        gap = "" if form is HARMONY_REASONING else "GAP?"
        if form and state == "inside" and form.close in self._ids:
            start, after = f"{gap} {start}", [self._ids[form.close]]  # no masks until then
        elif form and state == "inside":
            start = f"{self._until(form.close)} {gap} {start}"
        elif form and state == "before":
            reasoning = f"{self._exact(form.open)} {self._until(form.close)}"
            if form.declines_by_closing:
                reasoning = f"({reasoning} | {self._exact(form.close)})"
            start = f"({reasoning} {gap})? {start}"
        elif form:
            start = f"{gap} {start}"
        terminals = (f"{name}: {body}" for body, name in self._terminals.items())
        lark = "\n".join([f"start: {start}", *self._rules, *terminals, _TERMINALS])
        return replace(checked(lark, self._param), after_token_ids=after)

    def _answer(self) -> str:
        spec, form = self._spec, self._spec.tool_format
        is_harmony = spec.reasoning_format is HARMONY_REASONING
        opening = self._exact(HARMONY_REASONING.answer) if is_harmony else ""
        content = self._rule(structured_rule(spec.structured)) if spec.structured else "TEXT"
        if not spec.tools:
            return f"{opening} {content}"
        call = self._rule(" | ".join(map(self._call, spec.tools.values())))
        calls = call
        if form.between is not None and not spec.one_call:
            calls += f" ({self._exact(form.between)} {call})*"
        calls += f" {self._exact(form.close)}"
        if spec.must_call:
            return f"{self._exact(form.open)} {calls}"
        if spec.structured or not form.marker:
            return f"{opening} {content} | {self._exact(form.open)} {calls}"
        rest = self._exact(form.open.removeprefix(form.marker))
        announced = self._rule(" | ".join(map(self._until, (form.marker, *form.aliases))))
        # A marker is only mentioned if no call could start with what follows. That may be a name.
        in_brackets = form.call.startswith(("<", "{", "]"))
        mention = r"/ ?[^\s\x1c-\x1f<\[{]/" if in_brackets else r"/ ?[`'\".,;)]/"
        return f"({announced} {mention})* (TEXT | {announced} {rest} {calls})"

    def _call(self, tool: Tool) -> str:
        form = self._spec.tool_format
        head = self._exact(form.call + tool.name + form.after_name)
        if form.id_style == "counted":
            head = self._exact(f"{form.call}functions.{tool.name}:")
            head += f" NUMBER {self._exact(form.after_name)}"
        schema = {"type": "object", **tool.schema}
        if schema.keys() <= _PLAIN_OBJECT and ("properties" in schema or not tool.schema):
            schema.setdefault("additionalProperties", False)  # or models make arguments up
        if form.tags and (arguments := self._tagged(form.tags, tool, schema)):
            return f"{head} {arguments}"
        return f"{head} {self._json(schema, tool)} {self._exact(form.end_call)}"

    def _tagged(self, tags: ArgumentTags, tool: Tool, schema: Json) -> str | None:
        """Return a rule for tagged arguments and the call's end, or None if only JSON can enforce
        this schema."""
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if (
            not schema.keys() <= _PLAIN_OBJECT
            or schema.get("additionalProperties") is not False
            or not isinstance(properties, dict)
            or len(properties) > _MAX_TAGGED_ARGUMENTS
            or not isinstance(required, list)
            or not all(isinstance(key, str) and key in properties for key in required)
            or not all(re.fullmatch(r"[\w.-]+", key) for key in properties)
            or re.search(r'"\$ref": "(?!#/(\$defs|definitions)/)', json.dumps(schema))
        ):
            return None
        # What follows a value decides where it ends, so the rules are built from the last one back.
        end = self._spec.tool_format.end_call
        followers = {end.rstrip(): self._exact(end.removeprefix(end.rstrip()))}
        for key in reversed(properties):
            if (value := self._tag_value(tags, tool, key, followers)) is None:
                return None
            rule = self._argument(tags, tool, key, value, followers)
            if key in required:
                followers = {}
            elif tags.key in followers:
                rule += f" | {followers[tags.key]}"
            followers[tags.key] = self._rule(rule)
        return self._any_of(followers)

    def _argument(
        self, tags: ArgumentTags, tool: Tool, key: str, value: str, followers: Followers
    ) -> str:
        """Return a rule for a key, the delimiters that suit its types, and the rule `value`."""
        as_text, types = (
            f"{self._exact(key + tags.value)} {value}",
            argument_types(tool.schema, key, {}).names,
        )
        if not tags.json_value or types == {"string"}:
            return as_text
        as_json = self._exact(key + tags.json_value)
        if not types:
            return f"{as_text} | {as_json} {value}"
        if "string" not in types:
            return f"{as_json} {value}"
        return f"{as_text} | {as_json} {self._exact('null' + tags.end)} {self._any_of(followers)}"

    def _tag_value(
        self, tags: ArgumentTags, tool: Tool, key: str, followers: Followers
    ) -> str | None:
        """Return a rule for a value and the rest of the call, or None if it needs JSON."""
        schema, types = tool.schema["properties"][key], argument_types(tool.schema, key, {}).names
        is_text = types and types <= {"string", "null"} and _is_any_text(schema)
        if types and "string" not in types:
            needed = DEFINITIONS if '"$ref"' in json.dumps(schema) else ()
            shared = {name: tool.schema[name] for name in needed if name in tool.schema}
            value = self._json(shared | schema, tool)
            return f"{value} {self._exact(tags.end)} {self._any_of(followers)}"
        if types == {"string"} and isinstance(choices := schema.get("enum"), list):
            if choices and all(isinstance(choice, str) for choice in choices):
                value = self._rule(" | ".join(self._exact(one + tags.end) for one in choices))
                return f"{value} {self._any_of(followers)}"
        elif is_text or not (types or tool.strict):
            return self._text_value(tags, followers)
        return None

    def _text_value(self, tags: ArgumentTags, followers: Followers) -> str:
        """Return a rule for bare text and the rest of the call.

        GLM's tags are added tokens, and the first one ends the value. Other formats' are text.
        """
        closing, form = tags.end.strip(), self._spec.tool_format
        if not form.end_call or self._token.search(tags.key + tags.end + form.end_call):
            gap = self._exact(tags.end.partition(closing)[2])
            return f"{self._until(closing)} {gap} {self._any_of(followers)}"
        ends = (f"{self._text_before(tags, start)} {rest}" for start, rest in followers.items())
        return self._rule(" | ".join(ends))

    def _text_before(self, tags: ArgumentTags, follower: str) -> str:
        """Return a terminal for a value, its closing tag and the delimiter after that.

        As in the parser, a closing tag is text unless an argument or the call's end follows. But a
        model that leaves out a required argument must be steered, and not left inside the value.
        So if a closing tag is written as the format's own and closes no tag of the value, any tag
        after it has to be `follower`.
        """
        closing = tags.end.strip()
        opening = literal(closing.replace("/", "").removesuffix(">"))
        closed = f"TEXT {literal(closing)} SPACE"
        any_follower = " | ".join(map(literal, (tags.key, *self._spec.tool_format.call_ends)))
        overrun = f"{closed} ({any_follower}) /(?s:.+)/"
        astray = f'~(TEXT {opening} TEXT) {literal(tags.end)} ("<" TEXT & ~{literal(follower)})'
        body = f"({closed} {literal(follower)}) & ~({overrun}) & ~({astray})"
        return self._terminals.setdefault(body, f"VALUE{len(self._terminals)}")

    def _any_of(self, followers: Followers) -> str:
        options = (f"{self._exact(start)} {rest}".strip() for start, rest in followers.items())
        return self._rule(" | ".join(option or '""' for option in options))

    def _json(self, schema: Json, tool: Tool) -> str:
        return self._rule(json_rule(schema, "tools", lenient=not tool.strict))

    def _exact(self, text: str) -> str:
        parts = filter(None, self._token.split(text))
        return " ".join(f"<[{self._ids[p]}]>" if p in self._ids else literal(p) for p in parts)

    def _until(self, delimiter: str) -> str:
        """Return a rule for any text up to and including the delimiter."""
        if self._token.match(delimiter):
            return f"TEXT {self._exact(delimiter)}"
        head = self._token.split(delimiter)[0]
        rest = self._exact(delimiter.removeprefix(head))
        if rest:  # Only the token after it ends the text, which may hold the same characters.
            body = f"TEXT {literal(head)}"
            return f"{self._terminals.setdefault(body, f'VALUE{len(self._terminals)}')} {rest}"
        return self._rule(f"TEXT {literal(head)}", "[lazy]")

    def _rule(self, body: str, option: str = "") -> str:
        self._length += len(body)
        check_length(self._length, self._param)
        name = f"r{len(self._rules)}"
        self._rules.append(f"{name}{option}: {body}")
        return name


def _is_any_text(schema: Json) -> bool:
    options = schema.get("anyOf", [])
    simple = (isinstance(one, dict) and one.keys() <= {"type", *_ANNOTATIONS} for one in options)
    return (
        schema.keys() <= {"type", "anyOf", *_ANNOTATIONS}
        and isinstance(options, list)
        and all(simple)
    )
