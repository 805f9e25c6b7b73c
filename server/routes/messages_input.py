"""Converts the content blocks of Anthropic's Messages API to OpenAI's chat messages."""

import json
import re
from typing import Annotated, Any, Literal

from pydantic import Field, SkipValidation

from nibble.engine.errors import RequestError
from nibble.engine.params import refuse, unicode
from nibble.server.config import MAX_MESSAGES
from nibble.server.routes.client_tools import omitted
from nibble.server.routes.schemas import Json, Schema

# Claude Code's first system block. It holds a new hash each time, which defeats the prefix cache.
_BILLING_HEADER = re.compile(r"x-anthropic-billing-header.*\n*")


class ContentBlock(Schema):
    """A block of any type. Each type uses a few of the fields."""

    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = Field(default_factory=dict)
    tool_use_id: str = ""
    is_error: bool = False
    content: SkipValidation[str | list[Json]] = ""
    source: SkipValidation[str | Json] = ""
    title: str = ""
    context: str = ""
    tool_name: str = ""


ContentBlocks = Annotated[list[ContentBlock], Field(max_length=MAX_MESSAGES, fail_fast=True)]


class Message(Schema):
    role: Literal["user", "assistant", "system"]
    content: str | ContentBlocks


def chat_messages(turn: Message) -> list[Json]:
    """Convert one turn: a message for each tool result, and then one for the other blocks."""
    if isinstance(turn.content, str):
        return [{"role": turn.role, "content": turn.content}]
    results: list[Json] = []
    texts: list[str] = []
    thoughts: list[str] = []
    calls: list[Json] = []
    for block in turn.content:
        if block.type == "thinking":
            thoughts.append(block.thinking)
        elif block.type == "tool_use":
            arguments = json.dumps(block.input, ensure_ascii=False)
            function = {"name": block.name, "arguments": arguments}
            calls.append({"id": block.id, "type": "function", "function": function})
        elif block.type == "tool_result":
            results.append(_tool_message(block))
        elif block.type == "redacted_thinking":  # encrypted for Anthropic's own models
            continue
        elif turn.role == "system" and (header := _BILLING_HEADER.match(block.text)):
            texts += filter(None, [block.text[header.end() :]])
        else:
            texts.append(_block_text(dict(block), in_result=False))
    if results and not (texts or thoughts or calls):
        return results
    message: Json = {"role": turn.role, "content": "\n".join(texts)}
    message |= {"reasoning": "\n".join(thoughts)} if thoughts else {}
    message |= {"tool_calls": calls} if calls else {}
    return [*results, message]


def _tool_message(block: ContentBlock) -> Json:
    text = _text(block.content, in_result=True)
    if block.is_error and "error" not in text[:20].lower():  # no template has such a flag
        text = f"Error: {text}"
    return {"role": "tool", "tool_call_id": block.tool_use_id, "content": text}


def _text(content: Any, in_result: bool) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list) or not all(isinstance(b, dict | str) for b in content):
        raise refuse("messages", "given text or a list of blocks as content", content)
    return "\n".join(b if isinstance(b, str) else _block_text(b, in_result) for b in content)


def _block_text(block: Json, in_result: bool) -> str:
    """Return a block as text. Media becomes a note in a tool's result, and is refused elsewhere."""
    kind, source = block.get("type", "text"), block.get("source")
    if kind == "text":
        return unicode("messages", block.get("text"))
    if kind == "tool_reference":  # deferred tools are always in the prompt, so its name is enough
        return f"The tool {unicode('messages', block.get('tool_name'))} is available."
    if kind == "search_result":
        body = _text(block.get("content"), in_result)
        return _titled(kind, body, title=block.get("title"), source=source)
    document = source if kind == "document" and isinstance(source, dict) else {}
    if document.get("type") in ("text", "content"):
        body = _text(document.get("data" if document["type"] == "text" else "content"), in_result)
        return _titled(kind, body, title=block.get("title"), context=block.get("context"))
    if in_result and kind in ("image", "document"):
        return omitted(kind)
    what = "PDF and file documents" if kind == "document" else f"{str(kind)[:50]!r} blocks"
    raise RequestError(f"{what} are not supported: Nibble serves text only", "messages")


def _titled(tag: str, body: str, **labels: Any) -> str:
    head = "".join(f"{label.title()}: {value}\n" for label, value in labels.items() if value)
    return f"<{tag}>\n{head}{body}\n</{tag}>"
