"""A response that is a sequence of blocks, each of reasoning, of text or of a tool call.

The Responses API calls them output items, and the Messages API content blocks. Both stream a
start event, deltas and a stop event for each.
"""

import json
import uuid
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Literal

from pydantic_core import from_json

from nibble.engine.outputs import Delta
from nibble.server.parsers import Content, Event, Reasoning, ToolCall
from nibble.server.routes.client_tools import ClientParser, ClientTool, ClientTools, ToolType
from nibble.server.routes.conversation import ChatRequest, prepare
from nibble.server.routes.schemas import Json
from nibble.server.serving.response import GenerationResponse
from nibble.server.serving.service import Service

BlockKind = Literal["reasoning", "text"] | ToolType


@dataclass
class Block:
    index: int
    kind: BlockKind
    call_id: str = ""
    tool: ClientTool | None = None  # for a call
    key: str = field(default_factory=lambda: uuid.uuid4().hex)
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlocksResponse(GenerationResponse):
    id_prefix: str

    def __init__(self, service: Service, chat: ChatRequest, tools: ClientTools) -> None:
        prompt, plan = prepare(service, chat)
        super().__init__(service, [prompt], chat.stream)
        self.response_id = f"{self.id_prefix}_{uuid.uuid4().hex}"
        self.model = service.names[0]
        self.blocks: list[Block] = []
        self.latest: Delta | None = None
        self._tools = tools
        self._parser = ClientParser(plan.parser(), tools)

    @abstractmethod
    def body_so_far(self) -> Json: ...

    @abstractmethod
    def stream_start(self) -> str: ...

    @abstractmethod
    def block_start(self, block: Block) -> str: ...

    @abstractmethod
    def block_delta(self, block: Block, text: str) -> str: ...

    @abstractmethod
    def block_stop(self, block: Block) -> str: ...

    @property
    def finish_reason(self) -> str | None:
        return self.latest.finish_reason if self.latest else None

    def counts(self) -> tuple[int, int, int]:
        """Return the numbers of prompt tokens, of cached ones among them, and of output tokens."""
        return (
            len(self.prompts[0].prompt_token_ids),
            self.collector.handles[0].num_cached_tokens,
            self.latest.num_tokens if self.latest else 0,
        )

    def full_body(self, deltas: list[Delta]) -> Json:
        self.stream_delta(deltas[0])
        return self.final_body()

    def final_body(self) -> Json:
        """Return the body of the finished response."""
        return self.body_so_far()

    def stream_delta(self, delta: Delta) -> str:
        events = "" if self.latest else self.stream_start()
        events += "".join(map(self._add, self._parser.feed(delta.text, bool(delta.finish_reason))))
        self.latest = delta  # only now, so that the finish reason marks the last block alone
        if delta.finish_reason and self.blocks:
            events += self.block_stop(self.blocks[-1])
        return events

    def _add(self, event: Event) -> str:
        blocks = self.blocks
        if isinstance(event, ToolCall):
            tool = self._tools.resolve(event.name)
            return self._open(Block(len(blocks), tool.type, event.id, tool))
        events = ""
        if isinstance(event, Content | Reasoning):
            kind: BlockKind = "text" if isinstance(event, Content) else "reasoning"
            if not blocks or blocks[-1].kind != kind:
                events = self._open(Block(len(blocks), kind))
        blocks[-1].pieces.append(event.text)
        return events + self.block_delta(blocks[-1], event.text)

    def _open(self, block: Block) -> str:
        events = self.block_stop(self.blocks[-1]) if self.blocks else ""
        self.blocks.append(block)
        return events + self.block_start(block)


def as_object(arguments: str) -> Json:
    """Parse as much of a call's arguments as is a JSON object. A call may have been cut short."""
    try:
        try:
            value = json.loads(arguments, strict=False)  # models leave newlines unescaped
        except ValueError:
            value = from_json(arguments, allow_partial=True)
        # 1e999 and a lone surrogate are JSON going in, but not coming out.
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}
