"""Checks OpenAI's chat messages, and brings them into the one form that the fitting works on.

In that form a message has a `role`, its `content` is a string, and no field is null or an empty
list, since templates test whether a key is there. Reasoning stands under each of its usual names.
"""

from typing import Any

from nibble.engine.params import refuse, unicode

Json = dict[str, Any]

_REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("thinking", "reasoning")


def normalize(messages: Any) -> list[Json]:
    if not isinstance(messages, list | tuple) or not messages:
        raise refuse("messages", "a list of at least one message", messages)
    return [_normalize(message) for message in messages]


def with_reasoning(message: Json, reasoning: str) -> Json:
    """Return a copy of `message` with this reasoning, or with none if it is empty."""
    rest = {key: value for key, value in message.items() if key not in _REASONING_FIELDS}
    return rest | dict.fromkeys(_REASONING_FIELDS if reasoning else (), reasoning)


def merge(messages: list[Json]) -> Json:
    """Return one message with the text, reasoning and tool calls of several, in their order."""
    if len(messages) == 1:
        return messages[0]
    merged = messages[0] | {"content": paragraphs(*(m["content"] for m in messages))}
    if calls := [call for message in messages for call in message.get("tool_calls", ())]:
        merged["tool_calls"] = calls
    return with_reasoning(merged, paragraphs(*(m.get("reasoning", "") for m in messages)))


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _normalize(message: Any) -> Json:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise refuse("messages", "a list of objects with a role", message)
    plain = {key: value for key, value in message.items() if value is not None and value != []}
    content, thoughts = message.get("content") or None, []
    if plain["role"] == "assistant" and isinstance(content, list | tuple):
        thoughts = [_thought(part) for part in content if _is_thought(part)]
        content = [part for part in content if not _is_thought(part)]
    plain["content"] = paragraphs(_text(content), _text(message.get("refusal") or None))
    if reasoning := next(filter(None, map(plain.get, _REASONING_FIELDS)), thoughts):
        plain = with_reasoning(plain, _text(reasoning))
    calls = plain.get("tool_calls", [])
    if not isinstance(calls, list) or not all(map(_is_call, calls)):
        raise refuse("messages", "given tool_calls that each have a function with a name", calls)
    if calls and plain["role"] != "assistant":
        raise refuse("messages", "given tool_calls only with the role assistant", plain["role"])
    return plain


def _text(content: Any) -> str:
    if isinstance(content, str | None):
        return content or ""
    if not isinstance(content, list | tuple):
        raise refuse("messages", "given text or a list of parts as content", content)
    return "\n".join(map(_part_text, content))


def _part_text(part: Any) -> str:
    if not isinstance(part, dict):
        return unicode("messages", part)
    kind = part.get("type", "text")
    if kind not in _TEXT_PARTS:
        raise refuse("messages", "made of text parts (Nibble serves text only)", kind)
    return unicode("messages", part.get("refusal" if kind == "refusal" else "text"))


def _is_thought(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _REASONING_PARTS


def _thought(part: Json) -> str:
    return _text(part.get(part["type"]) or part.get("text"))


def _is_call(call: Any) -> bool:
    function = call.get("function") if isinstance(call, dict) else None
    return isinstance(function, dict) and isinstance(function.get("name"), str)
