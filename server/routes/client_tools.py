"""Shows a client's tools to the model as plain functions, and maps the model's calls back.

Chat templates know only functions. A tool in a namespace gets the namespace as a prefix of its
name, and a custom tool, which takes free text, becomes a function of one string.
"""

import functools
import json
import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

from nibble.engine.errors import RequestError
from nibble.server.config import MAX_TOOLS
from nibble.server.parsers import Arguments, Event, Parser, ToolCall
from nibble.server.parsers.custom_input import INPUT_KEY, CustomInput
from nibble.server.routes.schemas import Json

ToolType = Literal["function", "custom", "tool_search"]

logger = logging.getLogger(__name__)

# The types of the providers' own tools that the client runs. Each has dated or preview versions.
_CLIENT_RUN = ("local_shell", "shell", "apply_patch", "computer", "bash", "text_editor", "memory")


@dataclass(frozen=True)
class ClientTool:
    """A tool as the client names it."""

    name: str
    type: ToolType = "function"
    namespace: str | None = None


class ClientTools:
    """The tools of one request. `offered` gives each as a function tool of OpenAI's chat API."""

    def __init__(self) -> None:
        self.offered: dict[ClientTool, Json] = {}
        self._by_function: dict[str, ClientTool] = {}

    def add(self, tool: ClientTool, definition: Json) -> Json:
        """Offer a tool, and return its function. `definition` has its description, and its
        parameters or its format. A tool that is defined again keeps its place and its name."""
        name = self.function_name(tool)
        while self._by_function.setdefault(name, tool) != tool:
            name += f"_{len(self.offered)}"
        if len(self._by_function) > MAX_TOOLS:
            raise RequestError(f"tools is over the limit of {MAX_TOOLS} tools in all", "tools")
        if tool.type == "custom":
            definition = _custom_definition(definition)
        keys = ("description", "parameters", "strict")
        given = {key: definition[key] for key in keys if definition.get(key) is not None}
        self.offered[tool] = {"type": "function", "function": {"name": name, **given}}
        return self.offered[tool]

    def function_name(self, tool: ClientTool) -> str:
        """Return the name that the model sees, also for a tool that is no longer offered."""
        if tool in self.offered:
            return self.offered[tool]["function"]["name"]
        return f"{tool.namespace.removesuffix('__')}__{tool.name}" if tool.namespace else tool.name

    def resolve(self, name: str) -> ClientTool:
        """Return the tool that a name means. A namespace may be left out if that is unambiguous."""
        if name in self._by_function:
            return self._by_function[name]
        found = [t for t in self.offered if name in (t.name, f"{t.namespace}.{t.name}")]
        return found[0] if len(found) == 1 else ClientTool(name)

    def history_call(self, call_id: Any, tool: ClientTool, arguments: Any) -> Json:
        """Return an earlier call as a function call. A custom tool's `arguments` are its text."""
        if tool.type == "custom":
            arguments = {INPUT_KEY: arguments}
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        function = {"name": self.function_name(tool), "arguments": arguments}
        return {"id": call_id, "type": "function", "function": function}


class ClientParser:
    """Wraps a Parser, so that the Arguments of a custom tool's call are its text."""

    def __init__(self, parser: Parser, tools: ClientTools) -> None:
        self._parser, self._tools = parser, tools
        self._custom: CustomInput | None = None  # while a custom tool's call is open
        self.num_calls = 0

    def feed(self, text: str, last: bool) -> list[Event]:
        events: list[Event] = []
        for event in self._parser.feed(text) + (self._parser.finish() if last else []):
            if not isinstance(event, Arguments):
                events += self._end_custom()
            elif self._custom:
                event = replace(event, text=self._custom.feed(event.text))
                if not event.text:
                    continue
            if isinstance(event, ToolCall):
                self.num_calls += 1
                if self._tools.resolve(event.name).type == "custom":
                    self._custom = CustomInput()
            events.append(event)
        return events + self._end_custom() if last else events

    def _end_custom(self) -> list[Event]:
        rest = self._custom.feed("", last=True) if self._custom else ""
        self._custom = None
        return [Arguments(self.num_calls - 1, rest)] if rest else []


def report_built_in(types: Iterable[Any]) -> None:
    """Deal with tools that have a type but no definition, which only their provider's models know.

    One that the provider would run, such as web search, is left out with a warning, since agents
    offer those by default. One that the client runs is an error: the agent depends on it.
    """
    names = sorted({str(kind)[:50] for kind in types})
    if needed := [name for name in names if name.startswith(_CLIENT_RUN)]:
        message = f"the built-in tool {needed[0]!r} has no definition that the model could be shown"
        raise RequestError(f"{message}: define it as a function with a schema", "tools")
    if names:
        _warn_once(tuple(names[:8]))


@functools.lru_cache(maxsize=64)
def _warn_once(types: tuple[str, ...]) -> None:
    names = ", ".join(map(repr, types))
    logger.warning("Tools that only their provider can run are left out of the prompt: %s", names)


def omitted(kind: Any) -> str:
    """Return the note that stands in a tool's result for a part that is not text."""
    what = next((word for word in ("image", "audio", "video") if word in str(kind)), "file")
    return f"[The tool's result had {what} content here. It was left out: you can read only text.]"


def text_only_result(content: Any) -> Any:
    """Replace the media in the content of an OpenAI tool result by notes."""
    if not isinstance(content, list):
        return content
    return [
        {"type": "text", "text": omitted(part["type"])} if _is_media(part) else part
        for part in content
    ]


def _is_media(part: Any) -> bool:
    kind = str(part.get("type")) if isinstance(part, dict) else ""
    return any(word in kind for word in ("image", "audio", "video", "file"))


def _custom_definition(tool: Json) -> Json:
    """Describe a custom tool as a function. Its grammar is shown to the model, not enforced."""
    description = str(tool.get("description") or "")
    form = tool.get("format")
    grammar = form.get("grammar", form) if isinstance(form, dict) else None  # chat nests it
    if isinstance(grammar, dict) and grammar.get("definition"):
        kind = "regular expression" if grammar.get("syntax") == "regex" else "Lark grammar"
        description += f"\n\nThe input must match this {kind}:\n{grammar['definition']}"
    text = {"type": "string", "description": "The tool's whole input, as plain text."}
    parameters = {"type": "object", "properties": {INPUT_KEY: text}, "required": [INPUT_KEY]}
    return {"description": description.strip(), "parameters": parameters}
