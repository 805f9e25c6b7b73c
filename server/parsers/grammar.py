"""Writes the Lark grammar of a constrained reply. Tool calls keep the model's own format."""

import contextlib
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace

from nibble.engine.errors import RequestError
from nibble.engine.grammar.compile import checked, json_rule, literal, structured_rule
from nibble.engine.ipc.protocol import Grammar
from nibble.server.parsers.formats import HARMONY_REASONING, ArgumentTags
from nibble.server.parsers.loose_schemas import LOOSENINGS
from nibble.server.parsers.spec import ReplySpec
from nibble.server.parsers.tools import Tool
from nibble.server.parsers.value_types import Json, argument_types

_TERMINALS = "TEXT: /(?s:.*)/\nGAP: /\\n{1,2}/\nNUMBER: /[0-9]{1,6}/\n"
_ANNOTATIONS = {"description", "title", "default", "examples", "$schema", "$comment"}
_DEFINITIONS = ("$defs", "definitions")
_PLAIN_OBJECT = {
    "type",
    "properties",
    "required",
    "additionalProperties",
    *_DEFINITIONS,
    *_ANNOTATIONS,
}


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

    def grammar(self) -> Grammar:
        spec, form, state = self._spec, self._spec.reasoning_format, self._spec.reasoning_state
        start, after = self._rule(self._answer()), []
        gap = "" if form is HARMONY_REASONING else "GAP?"
        if form and state == "inside" and form.close in self._ids:
            start, after = f"{gap} {start}", [self._ids[form.close]]  # no masks until then
        elif form and state == "inside":
            start = f"{self._until(form.close)} {gap} {start}"
        elif form and state == "before":
            start = f"({self._exact(form.open)} {self._until(form.close)} {gap})? {start}"
        elif form:
            start = f"{gap} {start}"
        lark = "\n".join([f"start: {start}", *self._rules, _TERMINALS])
        blamed = ["tools"] * bool(spec.tools) + ["structured_outputs"] * bool(spec.structured)
        return replace(checked(lark, " or ".join(blamed)), after_token_ids=after)

    def _answer(self) -> str:
        spec, form = self._spec, self._spec.tool_format
        opening = (
            self._exact(HARMONY_REASONING.answer)
            if spec.reasoning_format is HARMONY_REASONING
            else ""
        )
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
        announced = " | ".join(map(self._until, (form.marker, *form.aliases)))
        return f"TEXT | ({announced}) {rest} {calls}"

    def _call(self, tool: Tool) -> str:
        form = self._spec.tool_format
        head = self._exact(form.call + tool.name + form.after_name)
        if form.id_style == "counted":
            head = self._exact(f"{form.call}functions.{tool.name}:")
            head += f" NUMBER {self._exact(form.after_name)}"
        schema = {"type": "object", **tool.schema}
        if schema.keys() <= _PLAIN_OBJECT and ("properties" in schema or not tool.schema):
            schema.setdefault("additionalProperties", False)  # or models make arguments up
        arguments = self._tagged(form.tags, tool, schema) if form.tags else None
        if arguments is None:
            arguments = self._json(schema, tool)
        return f"{head} {arguments} {self._exact(form.end_call)}"

    def _tagged(self, tags: ArgumentTags, tool: Tool, schema: Json) -> str | None:
        """Return a rule for tagged arguments, or None if only JSON can enforce this schema."""
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if (
            not schema.keys() <= _PLAIN_OBJECT
            or schema.get("additionalProperties") is not False
            or not isinstance(properties, dict)
            or not isinstance(required, list)
            or not all(isinstance(key, str) and key in properties for key in required)
            or not all(re.fullmatch(r"[\w.-]+", key) for key in properties)
            or re.search(r'"\$ref": "(?!#/(\$defs|definitions)/)', json.dumps(schema))
        ):
            return None
        rules = []
        for key in properties:
            if (value := self._tag_value(tags, tool, key)) is None:
                return None
            rule = self._rule(f"{self._exact(tags.key + key + tags.value)} {value}")
            rules.append(rule if key in required else f"{rule}?")
        return " ".join(rules)

    def _tag_value(self, tags: ArgumentTags, tool: Tool, key: str) -> str | None:
        schema, types = tool.schema["properties"][key], argument_types(tool.schema, key, {}).names
        is_text = types and types <= {"string", "null"} and _is_any_text(schema)
        if types and "string" not in types:
            shared = {name: tool.schema[name] for name in _DEFINITIONS if name in tool.schema}
            return f"{self._json(shared | schema, tool)} {self._exact(tags.end)}"
        if types == {"string"} and isinstance(choices := schema.get("enum"), list):
            if choices and all(isinstance(choice, str) for choice in choices):
                return self._rule(" | ".join(self._exact(choice + tags.end) for choice in choices))
        elif is_text or not (types or tool.strict):
            closing = tags.end.strip()
            return f"{self._until(closing)} {self._exact(tags.end.partition(closing)[2])}"
        return None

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
        return f"{self._rule(f'TEXT {literal(head)}', '[lazy]')} {rest}"

    def _rule(self, body: str, option: str = "") -> str:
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
