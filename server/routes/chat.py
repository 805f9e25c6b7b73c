"""/v1/chat/completions"""

from nibble.engine.outputs import Delta, Position
from nibble.server.parsers import Content, Event, Reasoning, ToolCall
from nibble.server.routes.chat_input import ChatInput
from nibble.server.routes.choices import ChoicesResponse, finite, likeliest_first
from nibble.server.routes.client_tools import ClientParser
from nibble.server.routes.conversation import ChatRequest, prepare
from nibble.server.routes.schemas import Json
from nibble.server.serving.service import Service
from nibble.server.serving.sse import to_json


class ChatCompletionRequest(ChatInput, ChatRequest):
    """The body of /v1/chat/completions."""


def chat(service: Service, request: ChatCompletionRequest) -> "ChatCompletion":
    return ChatCompletion(service, request)


class ChatCompletion(ChoicesResponse):
    id_prefix = "chatcmpl"
    full_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: Service, request: ChatCompletionRequest) -> None:
        # A request with only `functions` is answered with `function_call`, which holds one call.
        self._legacy = bool(request.functions and not request.tools)
        request.parallel_tool_calls &= not self._legacy
        self._tools = request.convert_to_functions()
        prompt, plan = prepare(service, request)
        super().__init__(service, [prompt], request)
        self._parsers = [ClientParser(plan.parser(), self._tools) for _ in range(request.n)]
        self._in_custom_call = [False] * request.n
        self._with_reasoning = request.include_reasoning
        self._echo = _echoed_text(request.messages[-1]) if request.echo else ""

    def full_body(self, deltas: list[Delta]) -> Json:
        body = super().full_body(deltas)
        if self.with_ids:
            body["prompt_token_ids"] = self.deferred.ids(self.prompts[0].prompt_token_ids)
        if self.with_prompt_logprobs:
            body["prompt_logprobs"] = self.prompt_logprobs(0)
        return body

    def choice(self, delta: Delta) -> Json:
        events = self._parse(delta)
        generated = "".join(e.text for e in events if isinstance(e, Content))
        content = self.deferred.text(self._echo, generated)
        reasoning = "".join(e.text for e in events if isinstance(e, Reasoning)) or None
        parts = self._deltas(delta.index, events)
        calls = [call for part in parts for call in part.get("tool_calls", ())]
        message: Json = {
            "role": "assistant",
            "content": None if not content and (calls or reasoning) else content,
            **_reasoning(reasoning),
        }
        if calls:
            message["tool_calls"] = [{k: v for k, v in c.items() if k != "index"} for c in calls]
        fields = self._choice_fields(delta)
        return {"index": delta.index, "message": self._as_asked(message), **fields}

    def stream_choice(self, delta: Delta, first: bool) -> str:
        chunks = self._role_chunk(delta.index) if first else ""
        parts = list(map(self._as_asked, self._deltas(delta.index, self._parse(delta))))
        if not parts and not (delta.finish_reason or delta.logprobs or self.with_ids):
            return chunks
        *earlier, last = parts or [{"content": ""}]
        for part in earlier:
            chunks += self.sse_chunk(_unfinished(delta.index, part), delta.num_tokens)
        choice = {"index": delta.index, "delta": last, **self._choice_fields(delta)}
        return chunks + self.sse_chunk(choice, delta.num_tokens)

    def _role_chunk(self, index: int) -> str:
        role, ids = {"role": "assistant", "content": self.deferred.text(self._echo)}, ""
        if self.with_ids:
            prompt = self.deferred.ids(self.prompts[0].prompt_token_ids)
            ids = f',"prompt_token_ids":{to_json(prompt)}'
        return self.sse_chunk(_unfinished(index, role), 0, ids)

    def _parse(self, delta: Delta) -> list[Event]:
        events = self._parsers[delta.index].feed(delta.text, bool(delta.finish_reason))
        if self._with_reasoning:
            return events
        return [event for event in events if not isinstance(event, Reasoning)]

    def _deltas(self, index: int, events: list[Event]) -> list[Json]:
        """Convert a choice's events to deltas. Clients expect a chunk to hold one kind of thing."""
        deltas: list[Json] = []
        call: Json = {}
        for event in events:
            if isinstance(event, Content):
                deltas.append({"content": event.text})
                continue
            if isinstance(event, Reasoning):
                deltas.append(_reasoning(event.text))
                continue
            if isinstance(event, ToolCall):
                self._in_custom_call[index] = self._tools.resolve(event.name).type == "custom"
            custom = self._in_custom_call[index]
            kind, field = ("custom", "input") if custom else ("function", "arguments")
            if call.get("index") != event.index:
                call = {"index": event.index, kind: {field: ""}}
                deltas.append({"tool_calls": [call]})
            if isinstance(event, ToolCall):
                name = self._tools.resolve(event.name).name
                call |= {"id": event.id, "type": kind, kind: {"name": name, field: ""}}
            else:
                call[kind][field] += event.text
        return deltas

    def _as_asked(self, message: Json) -> Json:
        """Give a message or a delta the legacy form, if the request had that."""
        if self._legacy and "tool_calls" in message:
            message["function_call"] = message.pop("tool_calls")[0]["function"]
        return message

    def _choice_fields(self, delta: Delta) -> Json:
        called = delta.finish_reason == "stop" and self._parsers[delta.index].num_calls
        called_reason = "function_call" if self._legacy else "tool_calls"
        fields: Json = {
            "logprobs": self._logprobs(delta),
            "finish_reason": called_reason if called else delta.finish_reason,
        }
        if delta.finish_reason:
            fields["stop_reason"] = delta.stop_reason
        if self.with_ids:
            fields["token_ids"] = self.deferred.ids(delta.token_ids)
        return fields

    def _logprobs(self, delta: Delta) -> Json | None:
        if delta.logprobs is None:
            return None
        tokens, top = delta.token_ids, delta.logprobs.top
        entries = map(self._position, tokens, delta.logprobs.positions(tokens))
        return {"content": self.deferred.array(entries, len(tokens), 8 * (1 + top))}

    def _position(self, token: int, position: Position) -> Json:
        likeliest = likeliest_first(position)[: self.prompts[0].params.logprobs]
        top = {"top_logprobs": [self._token_logprob(*entry) for entry in likeliest]}
        return self._token_logprob(token, finite(position[token][0])) | top

    def _token_logprob(self, token: int, logprob: float) -> Json:
        tokenizer = self.service.client.tokenizer
        token_bytes = list(tokenizer.token_bytes(token)) if tokenizer else None
        return {"token": self.token_name(token), "logprob": logprob, "bytes": token_bytes}


def _reasoning(text: str | None) -> Json:
    return {"reasoning": text, "reasoning_content": text}  # vLLM's name, and DeepSeek's


def _unfinished(index: int, part: Json) -> Json:
    return {"index": index, "delta": part, "logprobs": None, "finish_reason": None}


def _echoed_text(message: Json) -> str:
    """Return what `echo` repeats: the last message, if it is the assistant's own."""
    content = message.get("content") if message.get("role") == "assistant" else None
    if isinstance(content, list):
        texts = (part.get("text") if isinstance(part, dict) else part for part in content)
        return "\n".join(text for text in texts if isinstance(text, str))
    return content or ""
