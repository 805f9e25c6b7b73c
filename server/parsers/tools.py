"""Validates a request's function tools and its tool_choice."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nibble.engine.errors import RequestError
from nibble.engine.params import refuse
from nibble.server.parsers.value_types import Json, as_list

_NAME = re.compile(r"[\w.:/@-]{1,256}")


@dataclass(frozen=True)
class Tool:
    name: str
    schema: Json
    strict: bool


def offered_tools(tools: Sequence[Json] | None, choice: Any) -> tuple[dict[str, Tool], bool]:
    """Return the tools that the model may call, by name, and whether a call is required."""
    known = {tool.name: tool for tool in map(_tool, tools or ())}
    wanted: Any = None
    if isinstance(choice, dict) and isinstance(allowed := choice.get("allowed_tools"), dict):
        choice, wanted = allowed.get("mode"), as_list(allowed.get("tools"))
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


def _tool(item: Any) -> Tool:
    function = _function(item, "tools")
    schema = function.get("parameters") or {}
    if not isinstance(schema := {} if schema is True else schema, dict):
        raise refuse("tools", "given parameters as a JSON schema", schema)
    return Tool(function["name"], schema, bool(function.get("strict")))


def _function(item: Any, param: str) -> Json:
    function = item.get("function") if isinstance(item, dict) else None
    if not isinstance(function, dict):
        raise refuse(param, 'of the form {"type": "function", "function": {"name": ...}}', item)
    if not isinstance(name := function.get("name"), str) or not _NAME.fullmatch(name):
        raise refuse(param, "named with letters, digits and _.:/@-", name)
    return function
