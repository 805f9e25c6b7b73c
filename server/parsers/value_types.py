"""Finds an argument's JSON types in a tool's schema, and converts a value written as bare text."""

import ast
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from nibble.engine.frontend.text.fitting.json_schema import follow

Json = dict[str, Any]
Types = frozenset[str] | None  # None if the schema does not say

_TYPE_OF = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
# Hand-written schemas also use Python's names, and Gemini's use capitals.
_TYPE_NAMES = {kind.__name__: name for kind, name in _TYPE_OF.items()}
_TYPE_NAMES |= {name: name for name in _TYPE_OF.values()}
# Keywords that show the type of a schema that does not state one.
_IMPLIED = dict.fromkeys(("pattern", "minLength", "maxLength"), "string")
_IMPLIED |= {"properties": "object", "items": "array", "minimum": "number", "maximum": "number"}
_MAX_STEPS = 1000  # subschemas that are visited for one argument; references may form a cycle
_MAX_DEPTH = 32


@dataclass(frozen=True)
class ValueTypes:
    names: Types
    strings: frozenset[str]  # those that an enum or a const lists
    declared: bool  # the schema names the argument

    def to_json(self, text: str) -> str:
        """Convert a bare value. Where a string is allowed, no character is lost to another type."""
        names, bare = self.names, text.strip()
        may_be_text = names is None or "string" in names
        if text not in self.strings and (parsed := _parse(bare, may_be_text)):
            value, written = parsed
            kind = _TYPE_OF.get(type(value))
            allowed = names is None or (kind in names and kind != "string")
            altered = kind in ("integer", "number") and written != bare  # 3.10, 1e3, -0
            if not may_be_text or (allowed and not altered):
                return written
        return json.dumps(text, ensure_ascii=False)


def argument_types(schema: Json, key: str, earlier: Mapping[str, str]) -> ValueTypes:
    """Return what `schema` allows for one argument. `earlier` holds the call's previous arguments,
    as text: a branch of a union that one of them rules out is ignored."""
    walk = _Walk(schema, key, earlier)
    names = walk.argument(schema, 0)
    return ValueTypes(names or None, frozenset(walk.strings), walk.declared)


def stated_types(schema: Json) -> Types:
    """Return the types in a schema's `type` keyword. Every integer is a number too."""
    names = {_TYPE_NAMES.get(str(name).lower(), "") for name in as_list(schema.get("type", []))}
    if not names or "" in names:
        return None
    return frozenset(names | {"integer"} if "number" in names else names)


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def mapping(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


class _Walk:
    def __init__(self, root: Json, key: str, earlier: Mapping[str, str]) -> None:
        self._root, self._key, self._earlier = root, key, earlier
        self._steps = 0
        self.strings: set[str] = set()
        self.declared = False

    def argument(self, schema: Any, depth: int) -> Types:
        """Return the key's types in the schema of an object, looking into all of its branches."""
        if not self._may_visit(schema, depth):
            return None
        depth += 1
        parts = [self.argument(part, depth) for part in self._conjuncts(schema)]
        if self._key in (properties := mapping(schema.get("properties"))):
            self.declared = True
            parts.append(self.value(properties[self._key], depth))
        branches = [*_alternatives(schema), schema.get("then"), schema.get("else")]
        branches += mapping(schema.get("dependentSchemas")).values()
        branches = [branch for branch in branches[:_MAX_STEPS] if branch]
        possible = [branch for branch in branches if not self._ruled_out(branch)] or branches
        found = (self.argument(branch, depth) for branch in possible)
        parts.append(_union([types for types in found if types is not None]))
        if not self.declared:
            # A client's regex could take exponential time, so every pattern counts as a match.
            others = [*mapping(schema.get("patternProperties")).values()][:_MAX_STEPS]
            others += filter(None, [mapping(schema.get("additionalProperties"))])
            parts.append(_union([self.value(other, depth) for other in others]))
        return _intersection(parts)

    def value(self, schema: Any, depth: int) -> Types:
        if not self._may_visit(schema, depth):
            return None
        parts = [stated_types(schema)]
        if (values := _listed_values(schema)) is not None:
            self.strings.update(value for value in values if isinstance(value, str))
            parts.append(frozenset(_TYPE_OF[type(value)] for value in values))
        parts += [self.value(part, depth + 1) for part in self._conjuncts(schema)]
        parts.append(_union([self.value(one, depth + 1) for one in _alternatives(schema)]))
        implied = [name for keyword, name in _IMPLIED.items() if keyword in schema]
        types = _intersection(parts) or parts[0] or stated_types({"type": implied})
        return types | {"null"} if types and schema.get("nullable") else types

    def _may_visit(self, schema: Any, depth: int) -> bool:
        self._steps += 1
        return isinstance(schema, dict) and self._steps < _MAX_STEPS and depth < _MAX_DEPTH

    def _conjuncts(self, schema: Json) -> list[Any]:
        parts = as_list(schema.get("allOf", []))[:_MAX_STEPS]
        return [*parts, follow(self._root, schema["$ref"])] if "$ref" in schema else parts

    def _ruled_out(self, branch: Any) -> bool:
        branch = mapping(branch)
        properties = mapping(mapping(follow(self._root, branch.get("$ref"))).get("properties"))
        properties = properties | mapping(branch.get("properties"))
        for key in properties.keys() & self._earlier.keys():
            values, text = _listed_values(mapping(properties[key])), self._earlier[key].strip()
            if values and not any(text in (str(value), json.dumps(value)) for value in values):
                return True
        return False


def _alternatives(schema: Json) -> list[Any]:
    return [*as_list(schema.get("anyOf", [])), *as_list(schema.get("oneOf", []))][:_MAX_STEPS]


def _listed_values(schema: Json) -> list[Any] | None:
    if "const" in schema:
        return [schema["const"]]
    return as_list(schema["enum"]) if "enum" in schema else None


def _union(options: list[Types]) -> Types:
    known = [types for types in options if types is not None]
    return frozenset().union(*known) if options and len(known) == len(options) else None


def _intersection(parts: Iterable[Types]) -> Types:
    known = [types for types in parts if types is not None]
    return frozenset.intersection(*known) if known else None


def _parse(text: str, may_be_text: bool) -> tuple[Any, str] | None:
    """Return a value and its JSON. Chat templates also teach models Python's True and None."""
    readers: list[Callable[[str], Any]] = [json.loads, _python_literal]
    for read in readers if may_be_text else [*readers, _any_case]:
        try:
            value = read(text)
            written = json.dumps(value, allow_nan=False, ensure_ascii=False)
            written.encode()
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
        return value, written
    return None


def _python_literal(text: str) -> Any:
    if "\\" in text or not text.startswith(("True", "False", "None", "[", "{")):
        raise ValueError(text)  # Python's compiler would warn of odd escapes, quoting them
    return ast.literal_eval(text)


def _any_case(text: str) -> Any:
    return json.loads(text.lower() if text.isalpha() else text)
