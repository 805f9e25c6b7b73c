"""Picks a model's formats once, and plans each reply with them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from nibble.engine.errors import ConfigError, RequestError
from nibble.engine.frontend.input_processor import Prepared
from nibble.engine.frontend.text.tokenizer import Tokenizer
from nibble.engine.ipc.protocol import Grammar, ThinkingBudget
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
from nibble.server.parsers.harmony import HARMONY_MARKERS
from nibble.server.parsers.parser import Parser
from nibble.server.parsers.spec import ReplySpec
from nibble.server.parsers.stop_strings import AnswerStopStrings
from nibble.server.parsers.tools import offered_tools
from nibble.server.parsers.value_types import Json

logger = logging.getLogger(__name__)

Format = TypeVar("Format", ToolCallFormat, ReasoningFormat)


@dataclass(frozen=True)
class ReplyPlan:
    """How one request's reply is constrained and parsed."""

    spec: ReplySpec
    grammar: Grammar | None
    keep_token_ids: frozenset[int]  # the parser must see these special tokens

    def parser(self) -> Parser:
        return Parser(self.spec)

    def thinking_budget(self, num_tokens: int, tokenizer: Tokenizer) -> ThinkingBudget | None:
        """Return the engine's form of a limit on the reasoning, or None if there can be none."""
        form, state = self.spec.reasoning_format, self.spec.reasoning_state
        if form is None or state == "after":
            return None
        encode = partial(tokenizer.encode, add_special_tokens=False)
        if form is not HARMONY_REASONING:
            start = "" if state == "inside" else form.open.strip()
            return ThinkingBudget(num_tokens, start, form.close, encode(form.close))
        # The model picks the next channel, since it may call a tool, but not analysis again.
        closing, analysis = encode(f"{form.close}<|channel|>"), encode("analysis")
        return ThinkingBudget(num_tokens, form.open, "<|end|>", closing, analysis[:1])

    def apply(self, prepared: Prepared) -> Prepared:
        """Make a prepared request's stop strings spare the reasoning."""
        params = prepared.params
        if self.spec.reasoning_format is None or not params.stop:
            return prepared
        stops = AnswerStopStrings(self.spec, params.stop, params.include_stop_str_in_output)
        return replace(prepared, stop_strings=stops)


class ChatFormat:
    """The formats in which one model writes tool calls and reasoning."""

    def __init__(
        self,
        tool_format: ToolCallFormat,
        reasoning_format: ReasoningFormat | None,
        added_ids: dict[str, int],
    ) -> None:
        # Harmony is one format for both.
        if tool_format is HARMONY or reasoning_format is HARMONY_REASONING:
            tool_format, reasoning_format = HARMONY, HARMONY_REASONING
        self.tool_format, self.reasoning_format = tool_format, reasoning_format
        self._added_ids = {token: id_ for token, id_ in added_ids.items() if _is_marker(token)}
        reasoning = reasoning_format.delimiters if reasoning_format else []
        reasoning += HARMONY_MARKERS if tool_format is HARMONY else []
        self._reasoning_ids = self._tokens_in(reasoning)
        self._marker_ids = self._tokens_in([*reasoning, *tool_format.delimiters, "[CALL_ID]"])

    @classmethod
    def detect(
        cls,
        tokenizer: Tokenizer | None,
        template: str | None,
        model_type: str,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> "ChatFormat":
        """Pick formats by parser name, else by the template, else by model type and vocabulary."""
        added = tokenizer.added_ids if tokenizer else {}
        template = template or ""
        typical = (
            form
            for form in formats.TOOL_CALL_FORMATS
            if model_type in form.model_types and (form.marker or form.template_hints[0]) in added
        )
        tool_format = _pick(
            formats.TOOL_CALL_FORMATS, tool_call_parser, template, "--tool-call-parser"
        )
        reasoning_format = _pick(
            formats.REASONING_FORMATS, reasoning_parser, template, "--reasoning-parser"
        )
        reasoning_format = reasoning_format or (THINK if THINK.close in added else None)
        found = cls(tool_format or next(typical, PLAIN), reasoning_format, added)
        if tokenizer:  # else the names are only being checked
            logger.info(
                "Tool calls: %s. Reasoning: %s",
                found.tool_format.names[0] if found.tool_format.names else "only when forced",
                found.reasoning_format.open.strip() if found.reasoning_format else "none",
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
        """Plan the reply to the rendered chat `prompt`. Tools are as in OpenAI's chat API."""
        offered, must_call = offered_tools(tools, tool_choice)
        if self.tool_format is PLAIN and not must_call:
            offered = {}  # nothing would tell a call from an answer
        named = isinstance(tool_choice, dict) and "function" in tool_choice
        counted = self.tool_format.id_style == "counted"
        spec = ReplySpec(
            reasoning_format=self.reasoning_format,
            reasoning_state=self._reasoning_state(prompt),
            tool_format=self.tool_format,
            tools=offered,
            must_call=must_call,
            one_call=named or parallel_tool_calls is False,
            structured=None if must_call else structured,
            earlier_calls=prompt.count(self.tool_format.call) if counted else 0,
        )
        try:
            grammar = reply_grammar(spec, self._marker_ids) if spec.constrained else None
        except RecursionError:
            raise RequestError("tools has a schema that is nested too deep", "tools") from None
        kept = self._marker_ids if offered else self._reasoning_ids
        return ReplyPlan(spec, grammar, frozenset(kept.values()))

    def _reasoning_state(self, prompt: str) -> str:
        if self.reasoning_format is None or self.reasoning_format is HARMONY_REASONING:
            return "before"
        opening, close = self.reasoning_format.open.strip(), self.reasoning_format.close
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
    """Tell markers from other added tokens, such as runs of spaces or words."""
    return len(token) > 2 and token[0] in "<[]\uff5c"


def _pick(known: Sequence[Format], name: str | None, template: str, flag: str) -> Format | None:
    named = [form for form in known if name in form.names] if name else known
    if not named:
        names = sorted({name for form in known for name in form.names})
        raise ConfigError(f"{flag} must be one of {', '.join(names)}, or left out; not {name!r}")
    hinted = (form for form in named if all(hint in template for hint in form.template_hints))
    return next(hinted, named[-1] if name else None)
