"""Rewrites the chat API's custom tools, legacy functions and media results as plain tool use."""

from typing import Annotated, Any, Literal

from pydantic import Field

from nibble.engine.params import refuse
from nibble.server.config import MAX_TOOLS
from nibble.server.routes.client_tools import ClientTool, ClientTools, text_only_result
from nibble.server.routes.conversation import Conversation
from nibble.server.routes.openapi import ChatFunction
from nibble.server.routes.schemas import Json


class ChatInput(Conversation):
    """A conversation with the fields that `tools` and `tool_choice` have replaced at OpenAI."""

    functions: Annotated[list[ChatFunction], Field(max_length=MAX_TOOLS)] | None = None
    function_call: Literal["auto", "none"] | Json | None = None

    def convert_to_functions(self) -> ClientTools:
        """Leave only function tools in `tools`, `tool_choice` and `messages`."""
        table = ClientTools()
        tools = [*(self.tools or ()), *map(_wrapped, self.functions or ())]
        for tool in tools:  # first, so that they keep their names
            if isinstance(function := tool.get("function"), dict):
                table.add(ClientTool(str(function.get("name"))), function)
        self.tools = [_as_function(tool, table) for tool in tools] or self.tools
        if self.tool_choice is None and self.functions:
            call = self.function_call
            self.tool_choice = _wrapped(call) if isinstance(call, dict) else call
        self.tool_choice = _choice(self.tool_choice, table)
        self.messages = _messages(self.messages, table)
        return table


def _wrapped(function: Json) -> Json:
    return {"type": "function", "function": function}


def _custom(item: Any, param: str) -> ClientTool | None:
    """Return the custom tool that a definition, a choice or a call names, if it names one."""
    if not isinstance(item, dict) or item.get("type") != "custom":
        return None
    custom = item.get("custom")
    if not isinstance(custom, dict) or not isinstance(custom.get("name"), str):
        raise refuse(param, 'of the form {"type": "custom", "custom": {"name": ...}}', item)
    return ClientTool(custom["name"], "custom")


def _as_function(tool: Json, table: ClientTools) -> Json:
    if custom := _custom(tool, "tools"):
        return table.add(custom, tool["custom"])
    return tool


def _choice(choice: Any, table: ClientTools) -> Any:
    if custom := _custom(choice, "tool_choice"):
        return _wrapped({"name": table.function_name(custom)})
    allowed = choice.get("allowed_tools") if isinstance(choice, dict) else None
    if isinstance(allowed, dict) and isinstance(allowed.get("tools"), list):
        tools = [_choice(tool, table) for tool in allowed["tools"]]
        return choice | {"allowed_tools": allowed | {"tools": tools}}
    return choice


def _messages(messages: list[Json], table: ClientTools) -> list[Json]:
    converted = []
    legacy_id = "call_0"  # a legacy call has no id, and the next function message answers it
    for index, message in enumerate(messages):
        message = dict(message)
        if isinstance(calls := message.get("tool_calls"), list):
            message["tool_calls"] = [_call(call, table) for call in calls]
        if not calls and isinstance(message.get("function_call"), dict):
            legacy_id = f"call_{index}"
            message["tool_calls"] = [{"id": legacy_id, **_wrapped(message.pop("function_call"))}]
        if message.get("role") == "function":
            message |= {"role": "tool", "tool_call_id": legacy_id}
        if message.get("role") == "tool":
            message["content"] = text_only_result(message.get("content"))
        converted.append(message)
    return converted


def _call(call: Any, table: ClientTools) -> Any:
    if custom := _custom(call, "messages"):
        return table.history_call(call.get("id"), custom, call["custom"].get("input", ""))
    return call
