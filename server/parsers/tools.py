"""A request's tools, and what their schemas say about a value that was written as bare text."""

import ast
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nibble.engine.errors import RequestError
from nibble.engine.params import refuse

Json = dict[str, Any]

_NAME = re.compile(r"[\w.:/@-]{1,256}")
_JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


@dataclass(frozen=True)
class Tool:
    name: str
    schema: Json
    strict: bool

    def types(self, key: str) -> set[str]:
        """Return the JSON types that an argument may have, or none if the schema is silent."""
        properties = self.schema.get("properties")
        pending = [properties.get(key) if isinstance(properties, dict) else None]
        types: set[str] = set()
        for _ in range(64):  # references may go round in a circle
            if not pending:
                return types
            if not isinstance(schema := pending.pop(), dict):
                break
            if "type" in schema:
                types.update(map(str, _as_list(schema["type"])))
            elif "enum" in schema or "const" in schema:
                values = _as_list(schema.get("enum", [schema.get("const")]))
                types.update(_JSON_TYPES[type(value)] for value in values)
            elif "$ref" in schema:
                pending.append(self._follow(str(schema["$ref"])))
            else:
                pending += _as_list(
                    schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
                )
        return set()

    def _follow(self, reference: str) -> Any:
        target: Any = self.schema
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        return target


def offered_tools(tools: Sequence[Json] | None, choice: Any) -> tuple[dict[str, Tool], bool]:
    """Return the tools that the model may call, by name, and whether a call is required."""
    known = {tool.name: tool for tool in map(_tool, tools or ())}
    wanted: Any = None
    if isinstance(choice, dict) and isinstance(allowed := choice.get("allowed_tools"), dict):
        choice, wanted = allowed.get("mode"), _as_list(allowed.get("tools"))
    elif isinstance(choice, dict):
        choice, wanted = "required", [choice]
    if choice not in (None, "none", "auto", "required"):
        raise refuse("tool_choice", "none, auto, required or a function", choice)
    if wanted is not None:
        names = [_function(item, "tool_choice")["name"] for item in wanted]
        if unknown := [name for name in names if name not in known]:
            raise refuse("tool_choice", "the name of one of the tools", unknown[0])
        known = {name: known[name] for name in names}
    if choice == "required" and not known:
        raise RequestError("tool_choice requires a call, but there are no tools", "tool_choice")
    return ({} if choice == "none" else known), choice == "required"


def to_json(text: str, types: set[str]) -> str:
    """Convert an unquoted value to JSON. Models also write Python's True and None."""
    for read in (json.loads, _python_literal):
        try:
            value = read(text.strip())
            written = json.dumps(value, allow_nan=False, ensure_ascii=False)
            written.encode()
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
        kind = _JSON_TYPES.get(type(value))
        fits = kind in types or (kind == "integer" and "number" in types)
        if "string" not in types or (fits and kind != "string"):
            return written
    return json.dumps(text, ensure_ascii=False)


def _python_literal(text: str) -> Any:
    if "\\" in text or not text.startswith(("True", "False", "None", "[", "{")):
        raise ValueError(text)  # Python's compiler would warn of odd escapes, quoting them
    return ast.literal_eval(text)


def _tool(item: Any) -> Tool:
    function = _function(item, "tools")
    if not isinstance(schema := function.get("parameters") or {}, dict):
        raise refuse("tools", "given parameters as a JSON schema", schema)
    return Tool(function["name"], schema, bool(function.get("strict")))


def _function(item: Any, param: str) -> Json:
    function = item.get("function") if isinstance(item, dict) else None
    if not isinstance(function, dict):
        raise refuse(param, 'of the form {"type": "function", "function": {"name": ...}}', item)
    if not isinstance(name := function.get("name"), str) or not _NAME.fullmatch(name):
        raise refuse(param, "named with letters, digits and _.:/@-", name)
    return function


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
