"""Anthropic's /v1/messages, with its token count and its model cards."""

import json
from datetime import UTC, datetime
from typing import Literal

from pydantic import Field, SkipValidation
from starlette.responses import Response

from nibble.engine.frontend.text.messages import paragraphs
from nibble.engine.frontend.text.thinking import THINKING_SWITCHES
from nibble.server.config import MAX_MESSAGES, MAX_TOOLS
from nibble.server.routes.blocks import Block, BlocksResponse, as_object
from nibble.server.routes.client_tools import ClientTools, report_built_in
from nibble.server.routes.conversation import ChatRequest, Conversation, Effort, render
from nibble.server.routes.messages_input import ContentBlocks, Message, chat_messages
from nibble.server.routes.request_body import validate
from nibble.server.routes.schemas import GenerationFields, Json, Schema
from nibble.server.routes.tokens import encode
from nibble.server.serving.errors import ApiError
from nibble.server.serving.service import Service
from nibble.server.serving.sse import json_response, sse_event


class Tool(Schema):
    type: str = "custom"
    name: str
    description: str = ""
    input_schema: Json | None = None
    input_examples: SkipValidation[list[Json] | None] = None
    strict: bool = False

    @property
    def is_built_in(self) -> bool:
        return self.type != "custom" and self.input_schema is None


class ToolChoice(Schema):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Schema):
    type: str
    budget_tokens: int = -1


class OutputConfig(Schema):
    effort: Effort | None = None
    format: Json | None = None


class CountTokensRequest(GenerationFields):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: str | ContentBlocks = ""
    tools: list[Tool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: ToolChoice = Field(default_factory=ToolChoice)
    thinking: Thinking | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    chat_template_kwargs: Json = Field(default_factory=dict)


class MessagesRequest(CountTokensRequest):
    max_tokens: int
    stop_sequences: SkipValidation[list[str] | None] = None


def message(service: Service, request: MessagesRequest) -> "MessagesResponse":
    chat = request.generation_fields() | _conversation(request)
    chat["max_tokens"] = request.max_tokens
    chat["stop"] = request.stop_sequences or request.stop
    chat["parallel_tool_calls"] = not request.tool_choice.disable_parallel_tool_use
    thinking = request.thinking
    if thinking and thinking.type == "enabled" and 0 <= thinking.budget_tokens < 2**31:
        chat["thinking_token_budget"] = thinking.budget_tokens
    if form := request.output_config.format:
        chat["response_format"] = {"type": "json_schema", "json_schema": form}
    return MessagesResponse(service, validate(ChatRequest, chat), ClientTools())


def count_tokens(service: Service, request: CountTokensRequest) -> Response:
    service.check_model(request.model)
    prompt = render(service, validate(Conversation, _conversation(request)))
    return json_response({"input_tokens": len(encode(service, prompt, False))})


def model_card(service: Service, name: str) -> Json:
    """Return the fields that Anthropic's API gives for a model."""
    created = datetime.fromtimestamp(service.started_at, UTC)
    context = service.client.ready.max_model_len
    return {
        "type": "model",
        "display_name": name,
        "created_at": created.strftime("%Y-%m-%dT%H:%M:%SZ"),
        "lifecycle": "active",
        "max_input_tokens": context,
        "max_tokens": context,
    }


def _conversation(request: CountTokensRequest) -> Json:
    turns = [Message(role="system", content=request.system)] if request.system else []
    messages = [entry for turn in turns + request.messages for entry in chat_messages(turn)]
    last = messages[-1]
    prefilled = last["role"] == "assistant" and "tool_calls" not in last
    if prefilled and not last["content"]:
        messages, prefilled = messages[:-1], False
    switches = {}
    if request.thinking:
        switches = dict.fromkeys(THINKING_SWITCHES, request.thinking.type != "disabled")
    report_built_in(tool.type for tool in request.tools if tool.is_built_in)
    tools = [_as_function(tool) for tool in request.tools if not tool.is_built_in]
    named = {"type": "function", "function": {"name": request.tool_choice.name}}
    choices = {"auto": None, "any": "required", "none": "none", "tool": named}
    return {
        "messages": messages,
        "continue_final_message": prefilled,
        "tools": tools or None,
        "tool_choice": choices[request.tool_choice.type],
        "reasoning_effort": request.output_config.effort,
        "chat_template_kwargs": switches | request.chat_template_kwargs,
    }


def _as_function(tool: Tool) -> Json:
    description = tool.description
    if tool.input_examples:
        examples = json.dumps(tool.input_examples, ensure_ascii=False)
        description = paragraphs(description, f"Examples of its input: {examples}")
    schema = {"type": "object"} if tool.input_schema is None else tool.input_schema
    function = {"name": tool.name, "description": description, "parameters": schema}
    return {"type": "function", "function": function | ({"strict": True} if tool.strict else {})}


class MessagesResponse(BlocksResponse):
    id_prefix = "msg"

    def body_so_far(self) -> Json:
        return {
            "id": self.response_id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [_content(block) for block in self.blocks],
            **self._ending(),
            "usage": self._usage(),
        }

    def stream_start(self) -> str:
        return sse_event("message_start", message=self.body_so_far())

    def block_start(self, block: Block) -> str:
        empty = _content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        return sse_event("content_block_start", index=block.index, content_block=empty)

    def block_delta(self, block: Block, text: str) -> str:
        kind, name = _DELTAS[block.kind]
        return sse_event("content_block_delta", index=block.index, delta={"type": kind, name: text})

    def block_stop(self, block: Block) -> str:
        events = ""
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": block.key}
            events = sse_event("content_block_delta", index=block.index, delta=delta)
        return events + sse_event("content_block_stop", index=block.index)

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
        called = any(block.tool for block in self.blocks)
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
    "function": ("input_json_delta", "partial_json"),
}


def _content(block: Block) -> Json:
    if block.tool:
        arguments = as_object(block.text)
        return {
            "type": "tool_use",
            "id": block.call_id,
            "name": block.tool.name,
            "input": arguments,
        }
    if block.kind == "reasoning":  # clients want a signature to send back; it is never checked
        return {"type": "thinking", "thinking": block.text, "signature": block.key}
    return {"type": "text", "text": block.text}
