"""OpenAI's /v1/responses, without stored state: each request brings its whole conversation."""

import itertools
import json
import time
from typing import Annotated, Any, Literal

from pydantic import Field, SkipValidation

from nibble.engine.errors import RequestError
from nibble.server.config import MAX_MESSAGES, MAX_TOOLS
from nibble.server.routes.blocks import Block, BlocksResponse
from nibble.server.routes.conversation import ChatRequest, Effort, binds_calls
from nibble.server.routes.openapi import ResponsesTool
from nibble.server.routes.request_body import validate
from nibble.server.routes.schemas import GenerationFields, Json, Schema
from nibble.server.serving.errors import ApiError
from nibble.server.serving.service import Service
from nibble.server.serving.sse import sse_event


class Item(Schema):
    type: str = "message"
    role: str = "user"
    content: SkipValidation[str | list[Json] | None] = None
    summary: SkipValidation[list[Json] | None] = None
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: SkipValidation[str | list[Json]] = ""


class Reasoning(Schema):
    effort: Effort | None = None


class Text(Schema):
    format: Json = Field(default_factory=lambda: {"type": "text"})


class ResponsesRequest(GenerationFields):
    input: str | Annotated[list[Item], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[ResponsesTool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Field(default_factory=Reasoning)
    text: Text = Field(default_factory=Text)
    metadata: Annotated[dict[str, str], Field(max_length=1024)] = Field(default_factory=dict)
    chat_template_kwargs: Json = Field(default_factory=dict)
    previous_response_id: str | None = None
    conversation: Any = None
    prompt: Any = None
    background: bool = False

    def may_need_grammar(self) -> bool:
        return self.text.format.get("type") != "text" or binds_calls(self.tool_choice, self.tools)


def respond(service: Service, request: ResponsesRequest) -> "ResponsesResponse":
    for name in ("previous_response_id", "conversation", "prompt", "background"):
        if getattr(request, name):
            problem = f"{name} is not supported: Nibble stores nothing, so send it all in input"
            raise RequestError(problem, name)
    # Tools that OpenAI would run itself are left out, here and in the answer's list of them.
    request.tools = [tool for tool in request.tools if tool.get("type") == "function"]
    try:  # the answer repeats these
        json.dumps([request.tools, request.tool_choice, request.text.format], allow_nan=False)
    except ValueError:
        raise RequestError("tools and text cannot hold NaN or infinity", "tools") from None
    form = request.text.format
    chat = request.generation_fields() | {
        "messages": _messages(request),
        "max_tokens": request.max_output_tokens,
        "tools": [_as_function(tool) for tool in request.tools] or None,
        "tool_choice": _as_tool_choice(request.tool_choice),
        "parallel_tool_calls": request.parallel_tool_calls,
        "reasoning_effort": request.reasoning.effort,
        "response_format": {"type": form.get("type"), "json_schema": form},
        "chat_template_kwargs": request.chat_template_kwargs,
    }
    return ResponsesResponse(service, validate(ChatRequest, chat), request)


def _as_function(tool: Json) -> Json:
    keys = ("name", "description", "parameters", "strict")
    return {"type": "function", "function": {k: tool[k] for k in keys if tool.get(k) is not None}}


def _as_tool_choice(choice: str | Json) -> str | Json:
    if isinstance(choice, str):
        return choice
    if not isinstance(allowed := choice.get("tools"), list):
        return _as_function(choice)
    tools = [_as_function(tool) for tool in allowed if isinstance(tool, dict)]
    return {"allowed_tools": {"mode": choice.get("mode"), "tools": tools}}


def _messages(request: ResponsesRequest) -> list[Json]:
    items = [Item(content=request.input)] if isinstance(request.input, str) else request.input
    messages: list[Json] = []
    if request.instructions:
        messages.append({"role": "system", "content": request.instructions})
    for item in items:
        if item.type == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
        elif item.type == "function_call":
            function = {"name": item.name, "arguments": item.arguments}
            call = {"id": item.call_id, "type": "function", "function": function}
            _own_turn(messages).setdefault("tool_calls", []).append(call)
        elif item.type == "reasoning":
            _own_turn(messages, "reasoning", "content", "tool_calls")["reasoning"] = _thoughts(item)
        elif item.type != "message":
            raise RequestError(f"input items of type {item.type[:50]!r} are not supported", "input")
        elif item.role == "assistant":
            _own_turn(messages, "content")["content"] = item.content
        else:
            messages.append({"role": item.role, "content": item.content})
    return messages


def _own_turn(messages: list[Json], *without: str) -> Json:
    """The assistant's reasoning, text and calls come as several items, and make one message."""
    if not messages or messages[-1]["role"] != "assistant" or messages[-1].keys() & without:
        messages.append({"role": "assistant"})
    return messages[-1]


def _thoughts(item: Item) -> str:
    parts = item.content or item.summary
    if not isinstance(parts, list):
        return ""
    return "".join(str(part.get("text", "")) for part in parts if isinstance(part, dict))


class ResponsesResponse(BlocksResponse):
    def __init__(self, service: Service, chat: ChatRequest, request: ResponsesRequest) -> None:
        super().__init__(service, chat)
        self._numbers = itertools.count()
        self._head = {
            "id": f"resp_{self.key}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "instructions": request.instructions,
            "max_output_tokens": request.max_output_tokens,
            "metadata": request.metadata,
            "parallel_tool_calls": request.parallel_tool_calls,
            "reasoning": dict(request.reasoning),
            "store": False,
            "temperature": self.prompts[0].params.temperature,
            "text": dict(request.text),
            "tool_choice": request.tool_choice,
            "tools": request.tools,
            "top_p": self.prompts[0].params.top_p,
        }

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

    def opened(self, block: Block) -> str:
        item = _item(block, "in_progress", with_part=False)
        frames = self._event("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            frames += self._about(block, "content_part.added", part=_part(block))
        return frames

    def grown(self, block: Block, text: str) -> str:
        extra: Json = {"logprobs": []} if block.kind == "text" else {}
        return self._about(block, f"{_STREAMS[block.kind]}.delta", delta=text, **extra)

    def closed(self, block: Block) -> str:
        done = f"{_STREAMS[block.kind]}.done"
        if block.kind == "call":
            frames = self._about(block, done, name=block.name, arguments=block.text)
        else:
            extra: Json = {"logprobs": []} if block.kind == "text" else {}
            frames = self._about(block, done, text=block.text, **extra)
            frames += self._about(block, "content_part.done", part=_part(block))
        item = self._finished_item(block)
        return frames + self._event("output_item.done", output_index=block.index, item=item)

    def stream_end(self) -> str:
        # Even for a response that was cut short: the SDK's stream() raises without this event.
        return self._event("completed", response=self.body_so_far())

    def stream_error(self, error: ApiError) -> str:
        cause = {"code": "server_error", "message": str(error)}
        failed = self.body_so_far() | {"status": "failed", "error": cause}
        frames = self._event("failed", response=failed)
        number = next(self._numbers)
        return frames + sse_event("error", sequence_number=number, **cause, **error.for_openai())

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

    def _event(self, kind: str, **fields: Any) -> str:
        return sse_event(f"response.{kind}", sequence_number=next(self._numbers), **fields)

    def _about(self, block: Block, kind: str, **fields: Any) -> str:
        if block.kind != "call":
            fields["content_index"] = 0
        return self._event(kind, item_id=_item_id(block), output_index=block.index, **fields)


_STREAMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


def _item_id(block: Block) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.key}"


def _part(block: Block) -> Json:
    part: Json = {"type": _STREAMS[block.kind], "text": block.text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "text" else part


def _item(block: Block, status: str, with_part: bool) -> Json:
    item: Json = {"id": _item_id(block), "status": status}
    if block.kind == "call":
        call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
        return item | {"type": "function_call", **call}
    item["content"] = [_part(block)] if with_part else []
    if block.kind == "text":
        return item | {"type": "message", "role": "assistant"}
    return item | {"type": "reasoning", "summary": []}
