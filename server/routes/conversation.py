"""Turns an OpenAI chat request into an engine request. The other chat APIs convert to it first."""

from typing import Annotated, Literal

from pydantic import Field

from nibble.engine.errors import RequestError
from nibble.engine.frontend.input_processor import Prepared
from nibble.engine.frontend.text.control_tokens import ChatPrompt
from nibble.engine.frontend.text.thinking import THINKING_SWITCHES
from nibble.server.config import MAX_MESSAGES, MAX_TOOLS
from nibble.server.parsers import ReplyPlan
from nibble.server.routes.openapi import ChatMessage, ChatTool
from nibble.server.routes.schemas import CompletionFields, Json, Schema
from nibble.server.serving.request_pool import interruptible
from nibble.server.serving.request_size import check_size
from nibble.server.serving.service import Service

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_EXAMPLE = [{"role": "user", "content": "Hello"}]


class Conversation(Schema):
    """The fields of a chat request that determine its prompt."""

    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, examples=[_EXAMPLE])
    tools: Annotated[list[ChatTool], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["auto", "none", "required"] | Json | None = None
    documents: Annotated[list[Json], Field(max_length=MAX_MESSAGES)] | None = None
    reasoning_effort: Effort | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template: str | None = None
    chat_template_kwargs: Json = Field(default_factory=dict)


class ChatRequest(Conversation, CompletionFields):
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    logprobs: bool = False
    top_logprobs: int = 0


@interruptible()
def render(service: Service, chat: Conversation) -> ChatPrompt:
    if chat.chat_template:  # a template is a program, and could loop for ever
        message = "a request cannot bring a chat_template: start the server with --chat-template"
        raise RequestError(message, "chat_template")
    config = service.config
    fields = {"reasoning_effort": chat.reasoning_effort, "documents": chat.documents}
    variables = dict(config.default_chat_template_kwargs)
    if chat.reasoning_effort:  # it overrides the server's default for the thinking switch
        variables = {k: v for k, v in variables.items() if k not in THINKING_SWITCHES}
    variables |= {name: value for name, value in fields.items() if value}
    hide_tools = chat.tool_choice == "none" and config.exclude_tools_when_tool_choice_none
    requested = chat.add_generation_prompt
    return service.client.render_chat(
        chat.messages,
        tools=None if hide_tools else chat.tools,
        add_generation_prompt=not chat.continue_final_message if requested is None else requested,
        continue_final_message=chat.continue_final_message,
        chat_template_kwargs=variables | chat.chat_template_kwargs,
    )


def prepare(service: Service, request: ChatRequest) -> tuple[Prepared, ReplyPlan]:
    service.check_model(request.model)
    request.check()
    if request.top_logprobs and not request.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    service.check_queue(request.n)
    params = service.client.params(
        **request.sampling_fields(),
        n=request.n,
        max_tokens=request.output_limit(),
        logprobs=request.top_logprobs if request.logprobs else None,
        prompt_logprobs=request.prompt_logprobs,
    )
    prompt = render(service, request)
    assert service.chat_format  # a server without one has no template, so render() has raised
    with interruptible():
        plan = service.chat_format.plan_reply(
            prompt.masked(),
            tools=request.tools,
            tool_choice=request.tool_choice,
            parallel_tool_calls=request.parallel_tool_calls,
            structured=request.constraint(),
        )
    prepared = service.client.prepare(
        prompt,
        params,
        add_special_tokens=request.add_special_tokens,
        grammar=plan.grammar,
        keep_token_ids=plan.keep_token_ids,
        cache_salt=request.cache_salt,
        priority=request.priority,
    )
    check_size(prepared)
    prepared = limit_reasoning(service, prepared, plan, request.thinking_token_budget)
    return plan.apply(prepared), plan


def limit_reasoning(
    service: Service, prepared: Prepared, plan: ReplyPlan, num_tokens: int
) -> Prepared:
    """Give a request its thinking budget, if it has one and its reply can hold reasoning."""
    tokenizer = service.client.tokenizer
    if num_tokens >= 0 and tokenizer and (budget := plan.thinking_budget(num_tokens, tokenizer)):
        return service.client.with_thinking_budget(prepared, budget)
    return prepared
