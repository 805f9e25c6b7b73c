"""OpenAI's messages through a model's chat template, which runs in Jinja's sandbox."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2

from nibble.engine.errors import ConfigError, RequestError
from nibble.engine.frontend.text.tokenizer import Tokenizer
from nibble.engine.params import refuse, unicode

Json = dict[str, Any]

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING = ("reasoning", "reasoning_content", "thinking")
# These would reach transformers' own options instead of the template.
_RESERVED = {"self", "conversation", "conversations", "messages", "chat_template", "tokenize"}
_RESERVED |= {"return_assistant_tokens_mask", "return_tensors", "return_dict", "tokenizer_kwargs"}


class ChatTemplate:
    """`source` is the template for chats with tools, or None if the model has no template."""

    def __init__(self, tokenizer: Tokenizer, override: str | None = None) -> None:
        self._tokenizer = tokenizer
        found: Any = override or tokenizer.info.chat_template
        self._named: dict[str, str] = found if isinstance(found, dict) else {"default": found}
        self.source = self._pick(with_tools=True)
        try:  # this also imports the renderer, while the engine loads
            tokenizer.apply_chat_template(override or "", [{"role": "user", "content": "Hi"}], {})
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(f"chat_template, line {error.lineno}: {error.message}") from None
        except Exception:  # a template may refuse this chat and still serve others
            pass

    def render(
        self,
        messages: Sequence[Json],
        *,
        tools: Sequence[Json] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        source: str | None = None,
        variables: Json | None = None,
    ) -> str:
        source = source or self._pick(with_tools=bool(tools))
        if not source:
            message = "this model has no chat template: give one with --chat-template"
            raise RequestError(message, "messages")
        if not isinstance(messages, list | tuple) or not messages:
            raise refuse("messages", "a list of at least one message", messages)
        options = {
            "tools": list(tools) if tools else None,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            **_variables(variables or {}),
        }
        if options["add_generation_prompt"] and options["continue_final_message"]:
            message = "continue_final_message needs add_generation_prompt to be false"
            raise RequestError(message, "continue_final_message")

        plain = [_plain_message(message, source) for message in messages]
        errors = []
        for conversation, given in _dialects(plain, options):
            try:
                text = self._tokenizer.apply_chat_template(source, conversation, given)
            except Exception as error:  # a template is a program, and may raise anything
                errors.append(str(error).encode(errors="replace").decode()[:500] or repr(error))
            else:
                return unicode("messages", text)
        raise RequestError(f"the chat template refused these messages: {errors[0]}", "messages")

    def _pick(self, with_tools: bool) -> str | None:
        source = (with_tools and self._named.get("tool_use")) or self._named.get("default")
        return source and source.removeprefix("\ufeff")


def read_template(value: str) -> str:
    """A template given by whoever runs Nibble: its text, or the path of its file."""
    if "{{" in value or "{%" in value:
        return value
    try:
        return Path(os.path.expanduser(value)).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        message = f"chat_template is neither a Jinja template nor a readable file: {error}"
        raise ConfigError(message) from None


def _variables(variables: Json) -> Json:
    if reserved := _RESERVED.intersection(variables):
        message = f"chat_template_kwargs cannot set {min(reserved)}"
        raise RequestError(message, "chat_template_kwargs")
    if (effort := variables.get("reasoning_effort")) is None:
        return {name: value for name, value in variables.items() if name != "reasoning_effort"}
    # Most templates have a switch instead of levels, under one of these two names.
    switches = ("enable_thinking", "thinking")
    thinks = next((variables[name] for name in switches if name in variables), effort != "none")
    return dict.fromkeys(switches, thinks) | variables


def _plain_message(message: Any, source: str) -> Json:
    """Templates test whether a key is there, so nulls go; and they expect content to be text."""
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise refuse("messages", "a list of objects with a role", message)
    plain = {key: value for key, value in message.items() if value is not None and value != []}
    plain["content"] = _text(message.get("content"))
    if plain["role"] == "developer" and "developer" not in source:
        plain["role"] = "system"
    if reasoning := next(filter(None, map(plain.get, _REASONING)), None):
        plain["reasoning"] = plain["reasoning_content"] = reasoning
        if not (plain["content"] and "tool_calls" in plain):  # gpt-oss refuses all three at once
            plain.setdefault("thinking", reasoning)
    calls = plain.get("tool_calls", [])
    if not isinstance(calls, list) or not all(map(_has_function, calls)):
        raise refuse("messages", "given tool_calls that each have a function", calls)
    if calls and "tool_calls" not in source:  # the model would see an empty turn of its own
        opening = "<|tool_call|>" if "<|tool_call|>" in source else ""  # Granite's
        functions = [call["function"] for call in _parse_arguments(plain)["tool_calls"]]
        written = [{"name": f.get("name"), "arguments": f["arguments"]} for f in functions]
        plain["content"] += opening + json.dumps(written, ensure_ascii=False, default=str)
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


def _has_function(item: Any) -> bool:
    return isinstance(item, dict) and isinstance(item.get("function"), dict)


def _dialects(messages: list[Json], options: Json) -> Iterator[tuple[list[Json], Json]]:
    """The chat as most templates want it, then as a few others do."""
    parsed = [_parse_arguments(message) for message in messages]
    yield parsed, options
    tools = options["tools"]
    if isinstance(tools, list) and all(map(_has_function, tools)):  # gpt-oss needs both keys
        blank = {"description": "", "parameters": {}}
        filled = [tool | {"function": blank | _without_nulls(tool["function"])} for tool in tools]
        yield parsed, options | {"tools": filled}
    if parsed != messages:
        yield messages, options  # DeepSeek's join the arguments as text
        yield [_shorten_ids(message) for message in parsed], options


def _shorten_ids(message: Json) -> Json:
    """Mistral's take call ids of nine characters and no others."""

    def short(id_: Any) -> str:
        return hashlib.sha256(ascii(id_).encode()).hexdigest()[:9]

    if "tool_call_id" in message:
        return message | {"tool_call_id": short(message["tool_call_id"])}
    calls = [call | {"id": short(call.get("id"))} for call in message.get("tool_calls", [])]
    return message | {"tool_calls": calls} if calls else message


def _without_nulls(mapping: Json) -> Json:
    return {key: value for key, value in mapping.items() if value is not None}


def _parse_arguments(message: Json) -> Json:
    calls = []
    for call in message.get("tool_calls", []):
        arguments: Any = call["function"].get("arguments") or {}
        with contextlib.suppress(TypeError, ValueError, RecursionError):  # models do write bad JSON
            arguments = json.loads(arguments)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls} if calls else message
