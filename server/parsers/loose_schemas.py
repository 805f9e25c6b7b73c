"""Simpler forms of a tool's schema, for when a grammar cannot enforce the original.

A tool without `strict` promises no exact arguments, so its schema must never fail a request.
"""

from collections.abc import Callable
from typing import Any

from nibble.engine.frontend.text.fitting.json_schema import follow
from nibble.server.parsers.value_types import Json, as_list, mapping, stated_types

_MAX_SUBSCHEMAS = 500  # references are inlined, and may form a cycle
_MAX_DEPTH = 8


def _as_object(schema: Json) -> Json:
    return schema | {"type": "object"} if schema else schema


def _outline(root: Json) -> Json:
    """Keep only types, properties, required keys, items and enums."""
    budget = _MAX_SUBSCHEMAS

    def outline(schema: Any, depth: int) -> Json:
        nonlocal budget
        budget -= 1
        if budget < 0 or depth > _MAX_DEPTH:
            return {}
        schema = mapping(schema)
        schema = mapping(follow(root, schema.get("$ref"))) | schema
        kept: Json = {"type": sorted(types)} if (types := stated_types(schema)) else {}
        values = as_list(schema.get("enum", []))
        if values and all(isinstance(value, str) for value in values):
            return {"enum": values}
        if properties := mapping(schema.get("properties")):
            kept["properties"] = {key: outline(one, depth + 1) for key, one in properties.items()}
            required = set(map(str, as_list(schema.get("required", []))))
            kept["required"] = [key for key in properties if key in required]
        if isinstance(schema.get("items"), dict):
            kept["items"] = outline(schema["items"], depth + 1)
        return kept

    kept = outline(root, 0)
    whole = kept.get("properties") and not root.keys() & {"allOf", "anyOf", "oneOf"}
    closed = whole and not (root.get("additionalProperties") or root.get("patternProperties"))
    kept.pop("enum", None)
    return kept | {"type": "object", "additionalProperties": not closed} if root else root


def _any_object(schema: Json) -> Json:
    return {"type": "object"}


# From the one that always compiles to the most faithful.
LOOSENINGS: tuple[Callable[[Json], Json], ...] = (_any_object, _outline, _as_object)
