"""Rewrites JSON schemas without references and unions, for templates that walk a schema's tree."""

import json
from typing import Any
from urllib.parse import unquote

from nibble.engine.frontend.text.messages import Json

DEFINITIONS = ("$defs", "definitions")
UNIONS = ("anyOf", "oneOf")

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}


class Inliner:
    """Rewrites one schema as an equivalent one, with as few references and unions as it can.

    A reference stays if it is recursive, points outside the schema or would exceed `budget`, the
    number of characters that may still be inlined. The definitions then stay too.
    """

    def __init__(self, root: Json, budget: int) -> None:
        self._root = root
        self.budget = budget
        self._has_references = False

    def inlined(self) -> Json:
        schema = self._inline(self._root, ("#",))
        kept = DEFINITIONS if self._has_references else ()
        return schema | {key: self._root[key] for key in kept if key in self._root}

    def _inline(self, schema: Any, parents: tuple[str, ...]) -> Json:
        if not isinstance(schema, dict):  # `true` is a schema too
            return {}
        schema = {key: value for key, value in schema.items() if key not in DEFINITIONS}
        if isinstance(properties := schema.get("properties"), dict):
            schema["properties"] = {k: self._inline(v, parents) for k, v in properties.items()}
        if isinstance(schema.get("items"), list):  # the old spelling of a tuple
            schema["prefixItems"] = schema.pop("items")
        for key in ("items", "additionalProperties"):
            if isinstance(schema.get(key), dict):
                schema[key] = self._inline(schema[key], parents)
        for key in (*UNIONS, "allOf", "prefixItems"):
            if isinstance(schema.get(key), list):
                schema[key] = [self._inline(each, parents) for each in schema[key]]

        if target := self._follow(schema.get("$ref"), parents):
            reference = schema.pop("$ref")
            schema = _intersection([self._inline(target, (*parents, reference)), schema])
        if isinstance(schema.get("allOf"), list):
            schema = _intersection([*schema.pop("allOf"), schema])
        for key in UNIONS:
            if isinstance(schema.get(key), list) and (single := _as_one_schema(schema[key])):
                del schema[key]
                schema = _intersection([single, schema])
        if "const" in schema:
            schema["enum"] = [schema.pop("const")]
        self._has_references |= "$ref" in schema
        return schema

    def _follow(self, reference: Any, parents: tuple[str, ...]) -> Json | None:
        if not isinstance(reference, str) or not reference.startswith("#/") or reference in parents:
            return None
        target = follow(self._root, reference)
        if self.budget < 0 or not isinstance(target, dict):
            return None
        self.budget -= len(json.dumps(target, default=str))
        return target if self.budget >= 0 else None


def follow(root: Json, reference: Any) -> Any:
    """Return the subschema that a local $ref points to, or None."""
    target: Any = root if isinstance(reference, str) and reference.startswith("#") else None
    for step in unquote(str(reference)).split("/")[1:]:
        step = step.replace("~1", "/").replace("~0", "~")
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(step) if isinstance(target, dict) else None
    return target


def without_union(schema: Json) -> Json:
    """Approximate a union by one schema with all its variants' types, properties and values."""
    unions = [schema[key] for key in UNIONS if isinstance(schema.get(key), list)]
    variants = [without_union(variant) for union in unions for variant in union]
    merged: Json = {}
    if types := list(dict.fromkeys(name for each in variants for name in types_of(each))):
        merged["type"] = types[0] if len(types) == 1 else types
    choices: dict[str, list[Json]] = {}
    for variant in variants:
        for name, value in properties_of(variant).items():
            choices.setdefault(name, []).append(value)
    if choices:
        merged["properties"] = {name: {"anyOf": each} for name, each in choices.items()}
    if items := [each["items"] for each in variants if isinstance(each.get("items"), dict)]:
        merged["items"] = {"anyOf": items}
    values = [each.get("enum") for each in variants if types_of(each) != ["null"]]
    if values and all(isinstance(each, list) for each in values):
        merged["enum"] = [value for each in values for value in each or ()]
    own = {key: value for key, value in schema.items() if key not in UNIONS}
    return _intersection([variants[0] if len(variants) == 1 else merged, own])


def types_of(schema: Json) -> list[str]:
    """Return the types that a schema states, or else those that its keywords imply."""
    if stated := schema.get("type"):
        return list(map(str, stated if isinstance(stated, list) else [stated]))
    if isinstance(values := schema.get("enum"), list):
        return list(dict.fromkeys(_TYPES.get(type(value), "object") for value in values))
    return ["object"] if "properties" in schema else ["array"] if "items" in schema else []


def properties_of(schema: Json) -> Json:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def _as_one_schema(variants: list[Json]) -> Json | None:
    """Return a union as one schema with a list of types, if that says the same."""
    others = [each for each in variants if each.keys() != {"type"}]
    if not others:
        types = [name for each in variants for name in types_of(each)]
        return {"type": types[0] if len(types) == 1 else types} if types else None
    if len(variants) == 1:
        return others[0]
    is_optional = len(variants) == 2 and {"type": "null"} in variants
    if is_optional and (types := types_of(others[0])):
        return others[0] | {"type": [*types, "null"]}
    return None


def _intersection(schemas: list[Json]) -> Json:
    """Merge schemas that all hold. Properties, descriptions and required names add up.

    Where two disagree on another keyword, the later one's value is used and the other is kept
    under `allOf`.
    """
    merged: Json = {}
    displaced = []
    for key, value in (item for schema in schemas for item in schema.items()):
        earlier: Any = merged.get(key, value)
        kinds = type(earlier), type(value)
        if earlier == value or key in ("title", "default"):
            merged[key] = value
        elif key == "properties" and kinds == (dict, dict):
            shared = earlier.keys() & value.keys()
            merged[key] = (
                earlier | value | {n: _intersection([earlier[n], value[n]]) for n in shared}
            )
        elif key == "description" and kinds == (str, str):
            merged[key] = f"{value} {earlier}"
        elif key == "required" and kinds == (list, list):
            merged[key] = list(dict.fromkeys(map(str, earlier + value)))
        else:
            merged[key] = value
            displaced.append({key: earlier})
    if displaced and "allOf" in merged:
        displaced.append({"allOf": merged["allOf"]})
    return merged | {"allOf": displaced} if displaced else merged
