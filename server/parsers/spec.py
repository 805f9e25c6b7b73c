"""Describes what one reply may contain. Its grammar and its parser are both built from this."""

from dataclasses import dataclass

from nibble.engine.params import StructuredOutputsParams
from nibble.server.parsers.formats import ReasoningFormat, ToolCallFormat
from nibble.server.parsers.tools import Tool


@dataclass(frozen=True)
class ReplySpec:
    reasoning_format: ReasoningFormat | None
    reasoning_state: str  # "before", "inside" or "after" the reasoning, as the prompt leaves it
    tool_format: ToolCallFormat
    tools: dict[str, Tool]  # empty if there can be no call
    must_call: bool
    one_call: bool
    structured: StructuredOutputsParams | None  # of the content
    earlier_calls: int  # in the prompt, where ids are counted

    @property
    def constrained(self) -> bool:
        strict = any(tool.strict for tool in self.tools.values())
        return self.must_call or strict or self.structured is not None
