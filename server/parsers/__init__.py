"""Reasoning and tool calls: reading them from a model's text, and grammars that force them."""

from nibble.server.parsers.chat_format import ChatFormat, ReplyPlan
from nibble.server.parsers.events import Arguments, Content, Event, Reasoning, ToolCall
from nibble.server.parsers.parser import Parser

__all__ = [
    "Arguments",
    "ChatFormat",
    "Content",
    "Event",
    "Parser",
    "Reasoning",
    "ReplyPlan",
    "ToolCall",
]
