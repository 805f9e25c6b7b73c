"""Writes the body and the stream events of the Responses API."""

import itertools
import time
from typing import Any

from nibble.engine.outputs import Delta
from nibble.server.routes.blocks import Block, BlocksResponse, as_object
from nibble.server.routes.client_tools import ClientTools
from nibble.server.routes.conversation import ChatRequest
from nibble.server.routes.schemas import Json
from nibble.server.serving.errors import ApiError
from nibble.server.serving.service import Service
from nibble.server.serving.sse import sse_event

# A block's kind: the prefix of its item's id, and the name of the events that stream its text.
_KINDS = {
    "reasoning": ("rs", "reasoning_text"),
    "text": ("msg", "output_text"),
    "function": ("fc", "function_call_arguments"),
    "custom": ("ctc", "custom_tool_call_input"),
    "tool_search": ("tsc", ""),  # its arguments come whole
}
_LARGE_REQUEST_BYTES = 2**22


class ResponsesResponse(BlocksResponse):
    """A response of the Responses API.

    `settings` are the request's fields that the body repeats. `items_to_store` is the whole input,
    which is stored with the finished response; None stores nothing.
    """

    id_prefix = "resp"

    def __init__(
        self,
        service: Service,
        chat: ChatRequest,
        tools: ClientTools,
        settings: Json,
        items_to_store: list[Json] | None,
    ) -> None:
        super().__init__(service, chat, tools)
        self._items_to_store = items_to_store
        self._numbers = itertools.count()
        self._head = {
            "id": self.response_id,
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            **settings,
            "store": items_to_store is not None,
            "temperature": self.prompts[0].params.temperature,
            "top_p": self.prompts[0].params.top_p,
        }

    def full_body(self, deltas: list[Delta]) -> Json:
        return self._sliced(super().full_body(deltas))

    def final_body(self) -> Json:
        body = self.body_so_far()
        if self._items_to_store is not None:  # before the client can learn that it has finished
            self.service.responses.add(body, self._items_to_store)
        return body

    def body_so_far(self) -> Json:
        cut = self.finish_reason == "length"
        return self._head | {
            "status": self._status(),
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._finished_item(block) for block in self.blocks],
            "usage": self._usage() if self.finish_reason else None,
        }

    def stream_start(self) -> str:
        body = self.body_so_far()
        return self._event("created", response=body) + self._event("in_progress", response=body)

    def block_start(self, block: Block) -> str:
        item = _item(block, "in_progress", with_part=False)
        events = self._event("output_item.added", output_index=block.index, item=item)
        if not block.tool:
            events += self._item_event(block, "content_part.added", part=_part(block))
        return events

    def block_delta(self, block: Block, text: str) -> str:
        return self._text_event(block, "delta", delta=text)

    def block_stop(self, block: Block) -> str:
        if not block.tool:
            events = self._text_event(block, "done", text=block.text)
            events += self._item_event(block, "content_part.done", part=_part(block))
        elif block.kind == "custom":
            events = self._text_event(block, "done", input=block.text)
        else:
            events = self._text_event(block, "done", name=block.tool.name, arguments=block.text)
        item = self._finished_item(block)
        return events + self._event("output_item.done", output_index=block.index, item=item)

    def stream_end(self) -> str:
        # Even for a response that was cut short: the SDK's stream() raises without this event.
        return self._event("completed", response=self.final_body())

    def stream_error(self, error: ApiError) -> str:
        cause = {"code": "server_error", "message": str(error)}
        failed = self.body_so_far() | {"status": "failed", "error": cause}
        events = self._event("failed", response=failed)
        number = next(self._numbers)
        return events + sse_event("error", sequence_number=number, **cause, **error.for_openai())

    def _status(self) -> str:
        return {None: "in_progress", "stop": "completed"}.get(self.finish_reason, "incomplete")

    def _finished_item(self, block: Block) -> Json:
        cut = self.finish_reason == "length" and block is self.blocks[-1]
        return _item(block, "incomplete" if cut else "completed", with_part=True)

    def _usage(self) -> Json:
        prompt, cached, generated = self.counts()
        # Parsers see text, not tokens, so the reasoning is counted by tokenizing it again.
        thoughts = "".join(block.text for block in self.blocks if block.kind == "reasoning")
        reasoning = min(len(self.service.client.encode(thoughts, False)), generated)
        return {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": generated,
            "output_tokens_details": {"reasoning_tokens": reasoning},
            "total_tokens": prompt + generated,
        }

    def _sliced(self, body: Json) -> Any:
        """Defer encoding the body for a large request, as it repeats its instructions and tools."""
        return self.deferred.value(body) if self.request_bytes > _LARGE_REQUEST_BYTES else body

    def _event(self, kind: str, **fields: Any) -> str:
        if "response" in fields:
            fields["response"] = self._sliced(fields["response"])
        return sse_event(f"response.{kind}", sequence_number=next(self._numbers), **fields)

    def _item_event(self, block: Block, kind: str, **fields: Any) -> str:
        if not block.tool:
            fields["content_index"] = 0
        return self._event(kind, item_id=_item_id(block), output_index=block.index, **fields)

    def _text_event(self, block: Block, step: str, **fields: Any) -> str:
        if block.kind == "text":
            fields["logprobs"] = []
        stream = _KINDS[block.kind][1]
        return self._item_event(block, f"{stream}.{step}", **fields) if stream else ""


def _item_id(block: Block) -> str:
    return f"{_KINDS[block.kind][0]}_{block.key}"


def _part(block: Block) -> Json:
    part: Json = {"type": _KINDS[block.kind][1], "text": block.text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "text" else part


def _item(block: Block, status: str, with_part: bool) -> Json:
    item: Json = {"id": _item_id(block), "status": status}
    if block.tool is None:
        item["content"] = [_part(block)] if with_part else []
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant"}
        return item | {"type": "reasoning", "summary": []}
    item["call_id"] = block.call_id
    if block.kind == "tool_search":
        arguments = as_object(block.text)
        return item | {"type": "tool_search_call", "execution": "client", "arguments": arguments}
    item["name"] = block.tool.name
    if block.tool.namespace:
        item["namespace"] = block.tool.namespace
    if block.kind == "custom":
        return item | {"type": "custom_tool_call", "input": block.text}
    return item | {"type": "function_call", "arguments": block.text}
