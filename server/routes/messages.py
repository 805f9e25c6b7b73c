"""Anthropic's /v1/messages"""

import json
from typing import Annotated, Any, Literal

from pydantic import Field, SkipValidation
from pydantic_core import from_json
from starlette.responses import Response

from nibble.engine.errors import RequestError
from nibble.server.config import MAX_MESSAGES, MAX_TOOLS
from nibble.server.routes.blocks import Block, BlocksResponse
from nibble.server.routes.conversation import ChatRequest, Conversation, Effort, render
from nibble.server.routes.request_body import validate
from nibble.server.routes.schemas import GenerationFields, Json, Schema
from nibble.server.routes.tokens import encode
from nibble.server.serving.errors import ApiError
from nibble.server.serving.service import Service
from nibble.server.serving.sse import json_response, sse_event

# Claude Code's first system block. It holds a new hash each time, which defeats the prefix cache.
_BILLING_NOTE = "x-anthropic-billing-header"


class Part(Schema):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = Field(default_factory=dict)
    tool_use_id: str = ""
    content: SkipValidation[str | list[Json]] = ""


Parts = Annotated[list[Part], Field(max_length=MAX_MESSAGES, fail_fast=True)]


class Message(Schema):
    role: Literal["user", "assistant", "system"]
    content: str | Parts


class Tool(Schema):
    name: str
    description: str = ""
    input_schema: Json | None = None  # None for a tool that Anthropic would run itself
    strict: bool = False


class ToolChoice(Schema):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Schema):
    type: str


class OutputConfig(Schema):
    effort: Effort | None = None
    format: Json | None = None


class CountTokensRequest(GenerationFields):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: str | Parts = ""
    tools: list[Tool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: ToolChoice = Field(default_factory=ToolChoice)
    thinking: Thinking | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    chat_template_kwargs: Json = Field(default_factory=dict)


class MessagesRequest(CountTokensRequest):
    max_tokens: int
    stop_sequences: SkipValidation[list[str] | None] = None

    def may_need_grammar(self) -> bool:
        forced = self.tool_choice.type in ("any", "tool")
        return bool(forced or self.output_config.format or any(t.strict for t in self.tools))


def message(service: Service, request: MessagesRequest) -> "MessagesResponse":
    chat = request.generation_fields() | _conversation(request)
    chat["max_tokens"] = request.max_tokens
    chat["stop"] = request.stop_sequences or request.stop
    chat["parallel_tool_calls"] = not request.tool_choice.disable_parallel_tool_use
    if form := request.output_config.format:
        chat["response_format"] = {"type": "json_schema", "json_schema": form}
    return MessagesResponse(service, validate(ChatRequest, chat))


def count_tokens(service: Service, request: CountTokensRequest) -> Response:
    service.check_model(request.model)
    prompt = render(service, validate(Conversation, _conversation(request)))
    return json_response({"input_tokens": len(encode(service, prompt, False))})


def _conversation(request: CountTokensRequest) -> Json:
    turns = [Message(role="system", content=request.system)] if request.system else []
    messages = [entry for turn in turns + request.messages for entry in _as_chat(turn)]
    last = messages[-1]
    prefilled = last["role"] == "assistant" and "tool_calls" not in last
    if prefilled and not last["content"]:
        messages, prefilled = messages[:-1], False
    switches = {}
    if request.thinking:
        switches = dict.fromkeys(
            ("enable_thinking", "thinking"), request.thinking.type != "disabled"
        )
    tools = [_as_function(tool) for tool in request.tools if tool.input_schema is not None]
    choice = request.tool_choice
    named = {"type": "function", "function": {"name": choice.name}}
    return {
        "messages": messages,
        "continue_final_message": prefilled,
        "tools": tools or None,
        "tool_choice": {"auto": None, "any": "required", "none": "none", "tool": named}[
            choice.type
        ],
        "reasoning_effort": request.output_config.effort,
        "chat_template_kwargs": switches | request.chat_template_kwargs,
    }


def _as_function(tool: Tool) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    return {"type": "function", "function": function | ({"strict": True} if tool.strict else {})}


def _as_chat(turn: Message) -> list[Json]:
    """One turn as chat messages: a message for each tool result, then one for the rest."""
    if isinstance(turn.content, str):
        return [{"role": turn.role, "content": turn.content}]
    results: list[Json] = []
    texts: list[str] = []
    rest: Json = {}
    for part in turn.content:
        if part.type == "text":
            if turn.role != "system" or not part.text.startswith(_BILLING_NOTE):
                texts.append(part.text)
        elif part.type == "thinking":
            rest["reasoning"] = rest.get("reasoning", "") + part.thinking
        elif part.type == "tool_use":
            function = {"name": part.name, "arguments": json.dumps(part.input, ensure_ascii=False)}
            call = {"id": part.id, "type": "function", "function": function}
            rest.setdefault("tool_calls", []).append(call)
        elif part.type == "tool_result":
            results.append(
                {"role": "tool", "tool_call_id": part.tool_use_id, "content": part.content}
            )
        elif part.type != "redacted_thinking":
            problem = f"{part.type[:50]!r} blocks are not supported: Nibble serves text only"
            raise RequestError(problem, "messages")
    if results and not texts and not rest:
        return results
    return [*results, {"role": turn.role, "content": "\n".join(texts), **rest}]


class MessagesResponse(BlocksResponse):
    def body_so_far(self) -> Json:
        return {
            "id": f"msg_{self.key}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [_content(block) for block in self.blocks],
            **self._ending(),
            "usage": self._usage(),
        }

    def stream_start(self) -> str:
        return sse_event("message_start", message=self.body_so_far())

    def opened(self, block: Block) -> str:
        empty = _content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        return sse_event("content_block_start", index=block.index, content_block=empty)

    def grown(self, block: Block, text: str) -> str:
        kind, name = _DELTAS[block.kind]
        return sse_event("content_block_delta", index=block.index, delta={"type": kind, name: text})

    def closed(self, block: Block) -> str:
        frames = ""
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": block.key}
            frames = sse_event("content_block_delta", index=block.index, delta=delta)
        return frames + sse_event("content_block_stop", index=block.index)

    def stream_end(self) -> str:
        ending = sse_event("message_delta", delta=self._ending(), usage=self._usage())
        return ending + sse_event("message_stop")

    def stream_error(self, error: ApiError) -> str:
        return sse_event("error", error=error.for_anthropic()["error"])

    def _ending(self) -> Json:
        matched = self.latest.stop_reason if self.latest else None
        if self.finish_reason != "stop":
            return {"stop_reason": self.finish_reason and "max_tokens", "stop_sequence": None}
        if isinstance(matched, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": matched}
        called = any(block.kind == "call" for block in self.blocks)
        return {"stop_reason": "tool_use" if called else "end_turn", "stop_sequence": None}

    def _usage(self) -> Json:
        prompt, cached, generated = self.counts()
        return {
            "input_tokens": prompt - cached,  # Anthropic's three input counts add up to the prompt
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": generated,
        }


_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def _content(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":  # clients want a signature to send back; it is never checked
        return {"type": "thinking", "thinking": block.text, "signature": block.key}
    return {
        "type": "tool_use",
        "id": block.call_id,
        "name": block.name,
        "input": _input(block.text),
    }


def _input(arguments: str) -> Any:
    """As much of a call's arguments as is JSON. A call may have been cut short."""
    try:
        value = from_json(arguments, allow_inf_nan=False, allow_partial=True)
        json.dumps(value, allow_nan=False)  # 1e999 is JSON going in, but not coming out
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
