"""An answer that is a run of blocks, each of reasoning, of text or a tool call.

The Responses API calls them items and the Messages API content blocks. Both stream the start, the
growth and the end of each.
"""

import uuid
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Literal

from nibble.engine.outputs import Delta
from nibble.server.parsers import Content, Event, Reasoning, ToolCall
from nibble.server.routes.conversation import ChatRequest, prepare
from nibble.server.routes.schemas import Json
from nibble.server.serving.response import GenerationResponse
from nibble.server.serving.service import Service


@dataclass
class Block:
    index: int
    kind: Literal["reasoning", "text", "call"]
    call_id: str = ""
    name: str = ""
    key: str = field(default_factory=lambda: uuid.uuid4().hex)
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlocksResponse(GenerationResponse):
    def __init__(self, service: Service, chat: ChatRequest) -> None:
        prompt, plan = prepare(service, chat)
        super().__init__(service, [prompt], chat.stream)
        self.key = uuid.uuid4().hex
        self.model = service.names[0]
        self.blocks: list[Block] = []
        self.latest: Delta | None = None
        self._parser = plan.parser()

    @abstractmethod
    def body_so_far(self) -> Json: ...

    @abstractmethod
    def stream_start(self) -> str: ...

    @abstractmethod
    def opened(self, block: Block) -> str: ...

    @abstractmethod
    def grown(self, block: Block, text: str) -> str: ...

    @abstractmethod
    def closed(self, block: Block) -> str: ...

    @property
    def finish_reason(self) -> str | None:
        return self.latest.finish_reason if self.latest else None

    def counts(self) -> tuple[int, int, int]:
        """Tokens of the prompt, those of them that were cached, and tokens generated."""
        return (
            len(self.prompts[0].prompt_token_ids),
            self.collector.handles[0].num_cached_tokens,
            self.latest.num_tokens if self.latest else 0,
        )

    def full_body(self, deltas: list[Delta]) -> Json:
        self.stream_delta(deltas[0])
        return self.body_so_far()

    def stream_delta(self, delta: Delta) -> str:
        frames = "" if self.latest else self.stream_start()
        frames += "".join(map(self._add, self._parser.feed(delta.text)))
        if delta.finish_reason:
            frames += "".join(map(self._add, self._parser.finish()))
        self.latest = delta  # only now, so that the finish reason marks the last block alone
        if delta.finish_reason and self.blocks:
            frames += self.closed(self.blocks[-1])
        return frames

    def _add(self, event: Event) -> str:
        blocks = self.blocks
        if isinstance(event, ToolCall):
            return self._open(Block(len(blocks), "call", event.id, event.name))
        frames = ""
        if isinstance(event, Content | Reasoning):
            kind: Literal["reasoning", "text"] = (
                "text" if isinstance(event, Content) else "reasoning"
            )
            if not blocks or blocks[-1].kind != kind:
                frames = self._open(Block(len(blocks), kind))
        blocks[-1].pieces.append(event.text)
        return frames + self.grown(blocks[-1], event.text)

    def _open(self, block: Block) -> str:
        frames = self.closed(self.blocks[-1]) if self.blocks else ""
        self.blocks.append(block)
        return frames + self.opened(block)
