"""Converts the input items and tools of the Responses API to OpenAI's chat messages and tools."""

from typing import Any, cast

from pydantic import Field, SkipValidation

from nibble.engine.errors import RequestError
from nibble.engine.params import refuse
from nibble.server.config import MAX_TOOLS
from nibble.server.routes.client_tools import (
    ClientTool,
    ClientTools,
    ToolType,
    report_built_in,
    text_only_result,
)
from nibble.server.routes.schemas import Json, Schema

_TOOL_SEARCH = ClientTool("tool_search", "tool_search")


class Item(Schema):
    """An input item of any type. Each type uses a few of the fields."""

    type: str = "message"
    id: str = ""
    role: str = "user"
    content: SkipValidation[str | list[Json] | None] = None
    summary: SkipValidation[list[Json] | None] = None
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: str | Json = ""
    input: str = ""
    output: SkipValidation[str | list[Json]] = ""
    tools: list[Json] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)

    @property
    def is_reference(self) -> bool:
        """Whether it refers to a stored item. Such a reference may leave its type out."""
        return self.type == "item_reference" or self.model_fields_set == {"id"}

    def as_json(self) -> Json:
        return {name: getattr(self, name) for name in self.model_fields_set}


def can_show(tool: Json) -> bool:
    """Whether the request defines a tool. The others are built into OpenAI's own models."""
    if tool.get("type") == "tool_search":
        return tool.get("execution") == "client"
    return tool.get("type") in ("function", "custom", "namespace")


def client_tools(tools: list[Json], items: list[Item]) -> ClientTools:
    """Collect the request's tools, and those that items such as a tool search's output add."""
    table = ClientTools()
    for definitions in (tools, *(item.tools for item in items)):
        for tool, definition in _flatten(definitions):
            table.add(tool, definition)
    return table


def chat_tool_choice(choice: str | Json, table: ClientTools) -> str | Json:
    if isinstance(choice, str):
        return choice
    if not isinstance(allowed := choice.get("tools"), list):
        return _chosen(choice, table)[0]
    tools = [named for one in allowed if isinstance(one, dict) for named in _chosen(one, table)]
    return {"allowed_tools": {"mode": choice.get("mode"), "tools": tools}}


def chat_messages(instructions: str | None, items: list[Item], table: ClientTools) -> list[Json]:
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    for item in items:
        if item.type == "message" and item.role == "assistant":
            message = _assistant_message(messages, "content")
            message["content"] = _joined(message.get("content"), item.content)
        elif item.type == "message":
            messages.append({"role": item.role, "content": item.content})
        elif item.type == "reasoning":
            if text := _reasoning_text(item):
                message = _assistant_message(messages, "content")
                message["reasoning"] = "\n\n".join(filter(None, (message.get("reasoning"), text)))
        elif item.type in ("function_call", "custom_tool_call", "tool_search_call"):
            _assistant_message(messages).setdefault("tool_calls", []).append(_call(item, table))
        elif item.type in ("function_call_output", "custom_tool_call_output"):
            messages.append(_result(item, text_only_result(item.output)))
        elif item.type == "tool_search_output":
            names = ", ".join(table.function_name(tool) for tool, _ in _flatten(item.tools))
            found = f"These tools are now available: {names}" if names else "No tool was found."
            messages.append(_result(item, found))
        elif item.type != "additional_tools":  # client_tools has taken those
            raise RequestError(f"input items of type {item.type[:50]!r} are not supported", "input")
    return messages


def _flatten(tools: list[Json]) -> list[tuple[ClientTool, Json]]:
    report_built_in(tool.get("type") for tool in tools if not can_show(tool))
    found = []
    for tool in filter(can_show, tools):
        if tool["type"] != "namespace":
            found.append((_named(tool), tool))
            continue
        members = tool.get("tools")
        if not isinstance(members, list) or not all(map(_is_member, members)):
            raise refuse("tools", "given function and custom tools in a namespace", members)
        namespace = _name(tool, "tools")
        for index, member in enumerate(members):
            if index == 0 and tool.get("description"):  # once is enough: it can be pages long
                about = f"About all {namespace} tools: {tool['description']}"
                own = member.get("description")
                member = member | {"description": f"{own}\n\n{about}" if own else about}
            found.append((_named(member, namespace), member))
    return found


def _is_member(tool: Any) -> bool:
    return isinstance(tool, dict) and tool.get("type") in ("function", "custom")


def _named(tool: Json, namespace: str | None = None) -> ClientTool:
    if tool["type"] == "tool_search":
        return _TOOL_SEARCH
    return ClientTool(_name(tool, "tools"), cast(ToolType, tool["type"]), namespace)


def _name(tool: Json, param: str) -> str:
    if not isinstance(name := tool.get("name"), str):
        raise refuse(param, "given the name of a tool", name)
    return name


def _chosen(choice: Json, table: ClientTools) -> list[Json]:
    """Return the functions that one entry of tool_choice names."""
    name = "tool_search" if choice.get("type") == "tool_search" else _name(choice, "tool_choice")
    if choice.get("type") == "namespace":
        tools = [tool for tool in table.offered if tool.namespace == name] or [ClientTool(name)]
    else:
        namespace = choice.get("namespace")
        tools = [table.resolve(f"{namespace}.{name}" if namespace else name)]
    return [{"type": "function", "function": {"name": table.function_name(t)}} for t in tools]


def _call(item: Item, table: ClientTools) -> Json:
    if item.type == "custom_tool_call":
        tool = ClientTool(item.name, "custom", item.namespace)
        return table.history_call(item.call_id, tool, item.input)
    tool = ClientTool(item.name, "function", item.namespace)
    searched = item.type == "tool_search_call"
    return table.history_call(item.call_id, _TOOL_SEARCH if searched else tool, item.arguments)


def _result(item: Item, content: Any) -> Json:
    return {"role": "tool", "tool_call_id": item.call_id, "content": content}


def _assistant_message(messages: list[Json], unless_it_has: str = "") -> Json:
    """Return the message that the assistant's next item joins, starting one if need be.

    Reasoning, text and calls come as separate items and make one message. A message with calls
    takes every item up to their results, which must follow it directly.
    """
    last = messages[-1] if messages else {}
    if last.get("role") != "assistant" or (unless_it_has in last and "tool_calls" not in last):
        messages.append({"role": "assistant"})
    return messages[-1]


def _joined(first: Any, second: Any) -> Any:
    if not first or not second:
        return first or second
    return [part for one in (first, second) for part in (one if isinstance(one, list) else [one])]


def _reasoning_text(item: Item) -> str:
    parts = item.content or item.summary
    if not isinstance(parts, list):
        return parts if isinstance(parts, str) else ""
    return "\n\n".join(str(part.get("text", "")) for part in parts if isinstance(part, dict))
