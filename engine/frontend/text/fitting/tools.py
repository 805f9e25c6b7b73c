"""Fits tool definitions to what a template shows of them.

Most templates print each definition as JSON, and get it unchanged. Others, such as gpt-oss's, walk
the schema and print only the keywords that they know. Those get a simplified schema, and whatever
they would still leave out is added to the tool's description.
"""

import json
from collections.abc import Callable
from typing import Any

from nibble.engine.frontend.text.fitting.json_schema import (
    Inliner,
    properties_of,
    types_of,
    without_union,
)
from nibble.engine.frontend.text.fitting.probes import (
    FUNCTIONS,
    QUESTION,
    Prober,
    has_all,
    tool,
    word,
)
from nibble.engine.frontend.text.messages import Json

# Nested references can grow exponentially. These bound one tool's, and one request's.
_MAX_INLINED_CHARS, _MAX_INLINED_CHARS_IN_ALL = 2**16, 2**19
# These say nothing about how to call a tool.
_ANNOTATIONS = {"$schema", "$id", "$comment", "title"}
# Gemma's template takes a property with one of these names for a keyword, and skips it.
_KEYWORD_NAMES = ("type", "description", "properties", "required", "nullable", "items", "name")
_STRING: Json = {"type": "string", "description": "A value."}


def _object(name: str, schema: Any) -> Json:
    return {"type": "object", "description": "An object.", "properties": {name: schema}}


def _array(items: Json) -> Json:
    return {"type": "array", "description": "A list.", "items": items}


# The places that a schema can have in a tool's parameters, and how to put a probe there.
_PLACES: dict[str, Callable[[Json], Json]] = {
    "root": lambda schema: _object("p", _STRING) | schema | {"type": "object"},
    "parameter": lambda schema: _object("p", schema),
    "nested": lambda schema: _object("p", _object("q", schema)),
    "item": lambda schema: _object("p", _array(schema)),
    "in item": lambda schema: _object("p", _array(_object("q" * 60, schema))),
}
_TYPE_WITH = {"properties": "object", "items": "array"}
_PLACE_OF_PROPERTY = {"root": "parameter", "item": "in item", "in item": "in item"}
_PAIR = _object("a", _STRING) | {"properties": {"a": _STRING, "b": _STRING}}
# For each feature, two schemas that differ only in it. A template shows it if their prompts differ.
# The names are long, since gpt-oss's template prints an array of a long type as `any[]`.
_FEATURES: dict[str, list[Json]] = {
    "description": [_STRING | {"description": text} for text in "ab"],
    "default": [_STRING | {"default": text} for text in "ab"],
    "nullable": [_STRING | {"nullable": flag} for flag in (False, True)],
    "string enum": [_STRING | {"enum": [text]} for text in "ab"],
    "enum": [_STRING | {"type": "integer", "enum": [number]} for number in (1, 2)],
    "type list": [_STRING | {"type": ["string", name]} for name in ("null", "boolean")],
    "properties": [_object(letter * 60, _STRING) for letter in "ab"],
    "required": [_PAIR | {"required": [name]} for name in "ab"],
    "items": [_array({"type": name}) for name in ("string", "boolean")],
    "any other keyword": [_STRING | {"pattern": text} for text in "ab"],
}
_COMPLEX_SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"$ref": "#/$defs/A"},
        "b": {"anyOf": [_object(word("variant"), True), {"type": "null"}]},
        "c": {"type": "integer", "enum": [1, 2], "default": 1},
        "d": {"type": ["array", "null"]},
        "e": _array(_object("f", {"pattern": word("pattern")})),
    },
    "$defs": {"A": _object(word("defined"), {})},
}


class Tools:
    """Learns what a template shows of tool definitions, and fits them to that.

    are_shown  whether it shows a tool's name, description and parameters at all
    """

    def __init__(self, prober: Prober) -> None:
        def render(parameters: Json) -> str:
            return prober.render([QUESTION], tools=[tool(FUNCTIONS[0], parameters)])

        prompt = render(_object(word("key"), _STRING))
        self.are_shown = has_all(prompt, [FUNCTIONS[0], word("purpose"), word("key")])
        bare = {"type": "function", "function": {"name": FUNCTIONS[0]}}
        self._needs_all_fields = not prober.render([QUESTION], tools=[bare])
        words = [word("variant"), word("pattern"), word("defined")]
        self._walks_schemas = FUNCTIONS[0] in prompt and not has_all(render(_COMPLEX_SCHEMA), words)
        if not self._walks_schemas:
            return
        self._shown = set()
        for place, wrap in _PLACES.items():
            for feature, schemas in _FEATURES.items():
                first, second = (render(wrap(schema)) for schema in schemas)
                if first and second and first != second:
                    self._shown.add((place, feature))
        self._skipped_names = {
            name
            for name in _KEYWORD_NAMES
            if render(_object(name, _STRING)) == render(_object(name, _STRING | {"type": "number"}))
        }
        number_default = _STRING | {"type": "integer", "enum": [1, 2], "default": 1}
        self._needs_text_defaults = not render(_object("p", number_default))
        self._needs_descriptions = not render(_object("p", {"type": "string"}))

    def fit(self, definitions: list[Any]) -> list[Any]:
        if not (self._needs_all_fields or self._walks_schemas):
            return definitions
        fitted, budget = [], _MAX_INLINED_CHARS_IN_ALL
        for definition in definitions:
            function = definition.get("function") if isinstance(definition, dict) else None
            if isinstance(function, dict):
                function, num_inlined = self._fit(function, min(budget, _MAX_INLINED_CHARS))
                definition, budget = definition | {"function": function}, budget - num_inlined
            fitted.append(definition)
        return fitted

    def _fit(self, function: Json, budget: int) -> tuple[Json, int]:
        """Return a function for the template, and how much of `budget` its references took."""
        function = {key: value for key, value in function.items() if value is not None}
        if self._needs_all_fields:
            function.setdefault("description", "")
            function["parameters"] = function.get("parameters") or _object_without_properties()
        if not (self._walks_schemas and isinstance(function.get("parameters"), dict)):
            return function, 0
        inliner = Inliner(function["parameters"], budget)
        schema = inliner.inlined()
        function["parameters"] = self._simplified(schema, "root")
        if rest := self._left_out(schema, "root"):
            note = f"More of the parameters' JSON Schema: {_dumps(rest)}"
            function["description"] = f"{function.get('description', '')} {note}".lstrip()
        return function, budget - inliner.budget

    def _simplified(self, schema: Json, place: str) -> Json:
        """Return a schema with one type, no union, and no value that makes the template raise."""
        schema = without_union(schema)
        if types := types_of(schema):
            schema["type"] = self._shown_type(schema, types, place)
        for key, kind in {"description": str, "enum": list, "required": list}.items():
            if not isinstance(schema.get(key), kind):
                schema.pop(key, None)
        if "properties" in schema or place == "root":
            inner = _PLACE_OF_PROPERTY.get(place, "nested")
            properties = properties_of(schema).items()
            schema["properties"] = {name: self._simplified(p, inner) for name, p in properties}
        if isinstance(items := schema.pop("items", None), dict):
            schema["items"] = self._simplified(items, "item")
        has_odd_default = "enum" in schema and not isinstance(schema.get("default", ""), str)
        if has_odd_default and self._needs_text_defaults:
            schema["default"] = _dumps(schema["default"])
        if self._needs_descriptions:
            schema.setdefault("description", "")
        return schema

    def _shown_type(self, schema: Json, types: list[str], place: str) -> str | list[str]:
        """Return the `type` for the template, which looks inside a schema only if it has one."""
        if properties_of(schema) and "object" in types:
            return "object"
        if schema.get("items") and "array" in types:
            return "array"
        if len(types) > 1 and "enum" not in schema and (place, "type list") in self._shown:
            return types
        return next((name for name in types if name != "null"), "null")

    def _left_out(self, schema: Json, place: str) -> Json:
        """Return the part of a schema that the template does not show of its simplified form."""
        rest: Json = {}
        single = without_union(schema)
        types, shown_type = types_of(single), self._shown_type(single, types_of(single), place)
        for key, value in schema.items():
            if _says_nothing(key, value):
                continue
            feature = "string enum" if key == "enum" and types[:1] == ["string"] else key
            feature = feature if feature in _FEATURES else "any other keyword"
            is_shown = (place, feature) in self._shown
            if key == "type":
                if len(types) > 1 and shown_type != types:
                    rest[key] = value
            elif key in _TYPE_WITH and shown_type != _TYPE_WITH[key]:
                rest[key] = value
            elif key == "properties" and is_shown:
                inner = _PLACE_OF_PROPERTY.get(place, "nested")
                parts = {
                    name: each if name in self._skipped_names else self._left_out(each, inner)
                    for name, each in properties_of(schema).items()
                }
                if parts := {name: part for name, part in parts.items() if part}:
                    rest[key] = parts
            elif key == "items" and is_shown and isinstance(value, dict):
                if part := self._left_out(value, "item"):
                    rest[key] = part
            elif not is_shown or key in ("anyOf", "oneOf"):
                rest[key] = value
        return rest


def as_text(heading: str, items: list[Any]) -> str:
    """Return tools or documents as lines of JSON, for a template that would not show them."""
    return "\n".join([heading, *map(_dumps, items)])


def _object_without_properties() -> Json:
    return {"type": "object", "properties": {}}


def _says_nothing(key: str, value: Any) -> bool:
    is_flag = key == "additionalProperties" and isinstance(value, bool)
    is_empty = key in ("properties", "required", "description", "items") and not value
    return key in _ANNOTATIONS or value is None or is_flag or is_empty


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
