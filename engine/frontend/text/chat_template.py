"""Turns OpenAI's messages and tools into a prompt, through the model's chat template.

A conversation is fitted to what the template can show, its users' text is escaped, and transformers
renders it, once. docs/templates.md describes each step.
"""

import functools
import inspect
import logging
import os
import reprlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from nibble import configs
from nibble.engine.errors import ConfigError, RequestError
from nibble.engine.frontend.text.control_tokens import (
    ChatPrompt,
    Escaper,
    find_control_tokens,
    without_sentinels,
)
from nibble.engine.frontend.text.fitting.fitter import Fitter, check_shown
from nibble.engine.frontend.text.fitting.probes import QUESTION
from nibble.engine.frontend.text.messages import Json, normalize
from nibble.engine.frontend.text.thinking import ThinkingVariables
from nibble.engine.frontend.text.tokenizer import Tokenizer
from nibble.engine.params import refuse, unicode

logger = logging.getLogger(__name__)

# These would reach transformers' own options instead of the template.
_RESERVED = {"self", "conversation", "conversations", "messages", "chat_template", "tokenize"}
_RESERVED |= {"return_assistant_tokens_mask", "return_tensors", "return_dict", "tokenizer_kwargs"}
_RESERVED |= {"sanitize_control_tokens"}
_USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")
_OWN_TEMPLATES = Path(configs.__file__).with_name("templates")
_FIX = "restore the file, or give another template with --chat-template"


class ChatTemplate:
    """A model's chat templates. They are probed when this is made; any other on its first use.

    override              a template, or the path of one, in place of the model's
    folder                where the tokenizer came from, for naming a damaged template's file
    model_type            picks Nibble's own template, for a family that publishes none
    trust_control_tokens  encode control tokens in users' text as such, and not as text
    source                the template for chats with tools, or None if the model has no template
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        override: str | None = None,
        *,
        folder: Path = Path(),
        model_type: object = None,
        trust_control_tokens: bool = False,
    ) -> None:
        self._tokenizer, self._trust_control_tokens = tokenizer, trust_control_tokens
        self._probed = functools.lru_cache(maxsize=64)(self._probe)
        self._thinking = functools.lru_cache(maxsize=8)(self._probe_thinking)
        self._escaper = functools.lru_cache(maxsize=8)(Escaper)
        found = read_template(override) if override else tokenizer.info.chat_template
        found = found or _own_template(model_type) or found  # An empty one is reported below.
        named = found if isinstance(found, dict) else {"default": found}
        self._sources = {
            name: str(source).removeprefix("\ufeff")
            for name, source in named.items()
            if name in ("default", "tool_use") and source is not None
        }
        self.source = self._pick(with_tools=True)
        self._damage: dict[str, str] = {}  # what is wrong with a template, by its source
        for name, source in self._sources.items():
            file = _file_of_override(override) if override else _file_in(folder, name)
            self._check(source, file, is_override=bool(override))
        for with_tools in (False, True):
            if source := self._pick(with_tools) or "":
                self._probed(source, with_tools, ())

    def render(
        self,
        messages: Sequence[Json],
        *,
        tools: Sequence[Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool | str = False,
        source: str | None = None,
        variables: Json | None = None,
    ) -> ChatPrompt:
        """Return the prompt, or raise a RequestError that says what the template cannot show."""
        if reserved := _RESERVED.intersection(variables or {}):
            message = f"chat_template_kwargs cannot set {min(reserved)}"
            raise RequestError(message, "chat_template_kwargs")
        options = {
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            **(variables or {}),
        }
        if options["add_generation_prompt"] and options["continue_final_message"]:
            message = "continue_final_message needs add_generation_prompt to be false"
            raise RequestError(message, "continue_final_message")
        source = source or self._pick(with_tools=bool(options["tools"]))
        if not source:
            message = "this model has no chat template: give one with --chat-template"
            raise RequestError(message, "messages")
        options = self._thinking(source).translate(options)
        try:
            return self._render(source, normalize(messages), options)
        except RecursionError:
            raise RequestError("messages or tools are nested too deep", "messages") from None

    def _render(self, source: str, messages: list[Json], options: Json) -> ChatPrompt:
        tools, documents = _tool_definitions(options["tools"]), options.get("documents")
        fitter, escaper = self._probed(source, bool(tools), _switches(options))
        messages, tools = fitter.fit(messages, tools, documents)
        escaped = fitter.with_content_format([*map(escaper.escape_message, messages)])
        options = options | {"tools": escaper.escape(tools), "documents": escaper.escape(documents)}
        try:
            rendered = self._tokenizer.apply_chat_template(source, escaped, options)
        except Exception as error:  # a template is a program, and may raise anything
            refusal = f"the chat template refused these messages: {_describe(error)}"
            if others := [m["role"] for m in messages if m["role"] not in _USUAL_ROLES]:
                refusal += f" (one has the role {reprlib.repr(others[0])})"
            raise RequestError(self._damage.get(source, refusal), "messages") from None
        prompt = escaper.finish(unicode("messages", rendered))
        # transformers has checked a message that is continued, and cut the prompt inside it.
        check_shown(messages[:-1] if options["continue_final_message"] else messages, prompt)
        return prompt

    def _pick(self, with_tools: bool) -> str | None:
        return (with_tools and self._sources.get("tool_use")) or self._sources.get("default")

    def _probe(
        self, source: str, with_tools: bool, switches: tuple[tuple[str, bool], ...]
    ) -> tuple[Fitter, Escaper]:
        def render(messages: list[Json], options: Json) -> str:
            return self._tokenizer.apply_chat_template(source, messages, dict(switches) | options)

        fitter = Fitter(render, with_tools)
        tokens = find_control_tokens(*self._tokenizer.matched_tokens, fitter.probe_output)
        return fitter, self._escaper(() if self._trust_control_tokens else tuple(tokens))

    def _probe_thinking(self, source: str) -> ThinkingVariables:
        render = functools.partial(self._tokenizer.apply_chat_template, source)
        return ThinkingVariables(source, render)

    def _check(self, source: str, file: Path, is_override: bool) -> None:
        """Report a damaged template. Only a syntax error in the user's own stops the launch: the
        model can still serve completions, and a template may refuse a probe yet serve others."""
        if any(self._probed(source, with_tools, ())[0].works for with_tools in (False, True)):
            return
        try:
            self._tokenizer.apply_chat_template(source, [QUESTION], {"add_generation_prompt": True})
        except jinja2.TemplateSyntaxError as error:
            problem = f"has a syntax error in line {error.lineno} ({_describe(error)})"
            if is_override:
                message = f"chat_template, line {error.lineno} of {file}: {_describe(error)}"
                raise ConfigError(message) from None
            self._damage[source] = f"the chat template in {file.name} {problem}: {_FIX}"
        except Exception as error:
            problem = f"fails on a single user message ({_describe(error)})"
        else:
            problem = "does not show a user's message"
        logger.warning("The chat template in %s %s: %s", file, problem, _FIX)


def read_template(value: str) -> str:
    """Return a template that was given as its text or as the path of its file."""
    if _is_source(value):
        return value
    try:
        return Path(os.path.expanduser(value)).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        message = f"chat_template {value[:500]!r} is neither a Jinja template nor a readable file"
        raise ConfigError(f"{message}: {cause}") from None


def _own_template(model_type: object) -> str | None:
    files = (path for path in _OWN_TEMPLATES.glob("*.jinja") if path.stem == model_type)
    return next((path.read_text(encoding="utf-8") for path in files), None)


def _is_source(value: str) -> bool:
    return "{{" in value or "{%" in value


def _file_of_override(value: str) -> Path:
    return Path("--chat-template" if _is_source(value) else value)


def _file_in(folder: Path, name: str) -> Path:
    """Return the file from which transformers reads the template of this name."""
    own = "chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja"
    return folder / (own if (folder / own).exists() else "tokenizer_config.json")


def _switches(options: Json) -> tuple[tuple[str, bool], ...]:
    """Return the variables, such as enable_thinking, that can change what a template shows.

    Every probe copies them and the cache keeps them, so their number and length are bounded.
    """
    names = (name for name, value in options.items() if isinstance(value, bool))
    own = ("tools", "add_generation_prompt", "continue_final_message")
    kept = [name for name in names if name not in own and len(str(name)) <= 64][:16]
    return tuple((name, options[name]) for name in sorted(kept, key=str))


def _tool_definitions(tools: Any) -> list[Any] | None:
    """Return the tools as JSON. As in transformers, a script may give Python functions."""
    if not tools:
        return None
    if not isinstance(tools, list | tuple):
        raise refuse("tools", "a list", tools)
    from transformers.utils import get_json_schema

    try:
        return [get_json_schema(tool) if inspect.isroutine(tool) else tool for tool in tools]
    except Exception as error:  # its errors have no common base class
        raise RequestError(f"a function cannot be a tool: {_describe(error)}", "tools") from None


def _describe(error: Exception) -> str:
    return without_sentinels(str(error)).encode(errors="replace").decode()[:500] or repr(error)
