"""Picks a model's formats once, and plans each reply with them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from nibble.engine.errors import ConfigError, RequestError
from nibble.engine.frontend.text.tokenizer import Tokenizer
from nibble.engine.ipc.protocol import Grammar
from nibble.engine.params import StructuredOutputsParams
from nibble.server.parsers import formats
from nibble.server.parsers.formats import (
    HARMONY,
    HARMONY_REASONING,
    PLAIN,
    THINK,
    ReasoningFormat,
    ToolCallFormat,
)
from nibble.server.parsers.grammar import reply_grammar
from nibble.server.parsers.parser import HARMONY_MARKERS, Parser
from nibble.server.parsers.spec import ReplySpec
from nibble.server.parsers.tools import Json, offered_tools

logger = logging.getLogger(__name__)

Format = TypeVar("Format", ToolCallFormat, ReasoningFormat)


@dataclass(frozen=True)
class ReplyPlan:
    """One request's reply: what to prepare it with, and how to read it."""

    spec: ReplySpec
    grammar: Grammar | None
    keep_token_ids: frozenset[int]  # the parser must see these special tokens

    def parser(self) -> Parser:
        return Parser(self.spec)


class ChatFormat:
    def __init__(
        self, calling: ToolCallFormat, thinking: ReasoningFormat | None, added_ids: dict[str, int]
    ) -> None:
        if calling is HARMONY or thinking is HARMONY_REASONING:  # two halves of one format
            calling, thinking = HARMONY, HARMONY_REASONING
        self.calling, self.thinking = calling, thinking
        self._added_ids = {token: id_ for token, id_ in added_ids.items() if _is_marker(token)}
        reasoning = [thinking.open, thinking.close, thinking.answer] if thinking else []
        reasoning += [thinking.end_answer] if thinking else []
        reasoning += HARMONY_MARKERS if calling is HARMONY else []
        self._reasoning_ids = self._tokens_in(reasoning)
        self._marker_ids = self._tokens_in([*reasoning, *calling.delimiters, "[CALL_ID]"])

    @classmethod
    def detect(
        cls,
        tokenizer: Tokenizer | None,
        template: str | None,
        model_type: str,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> "ChatFormat":
        """By vLLM's name if one is given; else by the template; else by type and vocabulary."""
        added = tokenizer.added_ids if tokenizer else {}
        template = template or ""
        typical = (
            form
            for form in formats.TOOL_CALL_FORMATS
            if model_type in form.model_types and (form.marker or form.template_hints[0]) in added
        )
        calling = _pick(formats.TOOL_CALL_FORMATS, tool_call_parser, template, "--tool-call-parser")
        thinking = _pick(
            formats.REASONING_FORMATS, reasoning_parser, template, "--reasoning-parser"
        )
        thinking = thinking or (THINK if THINK.close in added else None)
        found = cls(calling or next(typical, PLAIN), thinking, added)
        if tokenizer:  # else the names are only being checked
            logger.info(
                "Tool calls: %s. Reasoning: %s",
                found.calling.names[0] if found.calling.names else "only when forced",
                found.thinking.open.strip() if found.thinking else "none",
            )
        return found

    def plan_reply(
        self,
        prompt: str,
        tools: Sequence[Json] | None = None,
        tool_choice: Any = None,
        parallel_tool_calls: bool | None = True,
        structured: StructuredOutputsParams | None = None,
    ) -> ReplyPlan:
        """`prompt` is the rendered chat; the tool arguments are as in OpenAI's chat API."""
        offered, must_call = offered_tools(tools, tool_choice)
        if self.calling is PLAIN and not must_call:
            offered = {}  # nothing would tell a call from an answer
        named = isinstance(tool_choice, dict) and "function" in tool_choice
        spec = ReplySpec(
            thinking=self.thinking,
            starts=self._starts(prompt),
            calling=self.calling,
            tools=offered,
            must_call=must_call,
            one_call=named or parallel_tool_calls is False,
            structured=None if must_call else structured,
            earlier_calls=prompt.count(self.calling.call) if self.calling.ids == "counted" else 0,
        )
        try:
            grammar = reply_grammar(spec, self._marker_ids) if spec.constrained else None
        except RecursionError:
            raise RequestError("tools has a schema that is nested too deep", "tools") from None
        kept = self._marker_ids if offered else self._reasoning_ids
        return ReplyPlan(spec, grammar, frozenset(kept.values()))

    def _starts(self, prompt: str) -> str:
        if self.thinking is None or self.thinking is HARMONY_REASONING:
            return "before"
        opening, close = self.thinking.open.strip(), self.thinking.close
        opened, closed = prompt.rfind(opening), prompt.rfind(close)
        tail = prompt[opened + len(opening) if opened > closed else closed + len(close) :]
        # An added token after the marker begins a later turn, so the marker is not this reply's.
        if opened == closed or any(token in tail for token in self._added_ids):
            return "before"
        return "inside" if opened > closed else "after"

    def _tokens_in(self, delimiters: Sequence[str]) -> dict[str, int]:
        text = "\0".join(delimiters)
        return {token: id_ for token, id_ in self._added_ids.items() if token in text}


def _is_marker(token: str) -> bool:
    """Some vocabularies also add runs of spaces, or words."""
    return len(token) > 2 and token[0] in "<[]"


def _pick(known: Sequence[Format], name: str | None, template: str, flag: str) -> Format | None:
    named = [form for form in known if name in form.names] if name else known
    if not named:
        names = sorted({name for form in known for name in form.names})
        raise ConfigError(f"{flag} must be one of {', '.join(names)}, or left out; not {name!r}")
    signed = (form for form in named if all(sign in template for sign in form.template_hints))
    return next(signed, named[-1] if name else None)
