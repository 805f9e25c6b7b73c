"""/v1/chat/completions"""

from nibble.engine.frontend.input_processor import Prepared
from nibble.engine.outputs import Delta
from nibble.server.parsers import Arguments, Content, Event, Reasoning, ReplyPlan, ToolCall
from nibble.server.routes.choices import ChoicesResponse, finite, likeliest_first
from nibble.server.routes.conversation import ChatRequest, prepare
from nibble.server.routes.schemas import Json
from nibble.server.serving.service import Service
from nibble.server.serving.sse import to_json


def chat(service: Service, request: ChatRequest) -> "ChatCompletion":
    return ChatCompletion(service, *prepare(service, request), request)


class ChatCompletion(ChoicesResponse):
    id_prefix = "chatcmpl"
    full_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self, service: Service, prompt: Prepared, plan: ReplyPlan, request: ChatRequest
    ) -> None:
        super().__init__(service, [prompt], request)
        self._parsers = [plan.parser() for _ in range(request.n)]
        self._with_reasoning = request.include_reasoning
        self._echo = _last_words(request.messages[-1]) if request.echo else ""

    def full_body(self, deltas: list[Delta]) -> Json:
        body = super().full_body(deltas)
        if self.with_ids:
            body["prompt_token_ids"] = self.prompts[0].prompt_token_ids
        if self.with_prompt_logprobs:
            body["prompt_logprobs"] = self.prompt_logprobs(0)
        return body

    def choice(self, delta: Delta) -> Json:
        events = self._parse(delta)
        content = self._echo + "".join(e.text for e in events if isinstance(e, Content))
        reasoning = "".join(e.text for e in events if isinstance(e, Reasoning)) or None
        calls = [call for part in _parts(events) for call in part.get("tool_calls", ())]
        message: Json = {
            "role": "assistant",
            "content": None if not content and (calls or reasoning) else content,
            **_reasoning(reasoning),
        }
        if calls:
            message["tool_calls"] = [_without_index(call) for call in calls]
        return {"index": delta.index, "message": message} | self._outcome(delta)

    def stream_choice(self, delta: Delta, first: bool) -> str:
        frames = self._opening(delta.index) if first else ""
        parts = _parts(self._parse(delta))
        if not parts and not (delta.finish_reason or delta.logprobs or self.with_ids):
            return frames
        *earlier, last = parts or [{"content": ""}]
        for part in earlier:
            frames += self.sse_chunk(_unfinished(delta.index, part), delta.num_tokens)
        choice = {"index": delta.index, "delta": last, **self._outcome(delta)}
        return frames + self.sse_chunk(choice, delta.num_tokens)

    def _opening(self, index: int) -> str:
        ids = (
            f',"prompt_token_ids":{to_json(self.prompts[0].prompt_token_ids)}'
            if self.with_ids
            else ""
        )
        return self.sse_chunk(
            _unfinished(index, {"role": "assistant", "content": self._echo}), 0, ids
        )

    def _parse(self, delta: Delta) -> list[Event]:
        parser = self._parsers[delta.index]
        events = parser.feed(delta.text)
        if delta.finish_reason:
            events = events + parser.finish()
        if self._with_reasoning:
            return events
        return [event for event in events if not isinstance(event, Reasoning)]

    def _outcome(self, delta: Delta) -> Json:
        called = delta.finish_reason == "stop" and self._parsers[delta.index].num_calls
        outcome: Json = {
            "logprobs": None if delta.logprobs is None else {"content": self._logprobs(delta)},
            "finish_reason": "tool_calls" if called else delta.finish_reason,
        }
        if delta.finish_reason:
            outcome["stop_reason"] = delta.stop_reason
        if self.with_ids:
            outcome["token_ids"] = delta.token_ids
        return outcome

    def _logprobs(self, delta: Delta) -> list[Json]:
        count = self.prompts[0].params.logprobs
        return [
            self._scored(token, finite(position[token].logprob))
            | {"top_logprobs": [self._scored(*top) for top in likeliest_first(position)[:count]]}
            for token, position in zip(delta.token_ids, delta.logprobs or (), strict=True)
        ]

    def _scored(self, token: int, logprob: float) -> Json:
        tokenizer = self.service.client.tokenizer
        spelling = list(tokenizer.token_bytes(token)) if tokenizer else None
        return {"token": self.token_name(token), "logprob": logprob, "bytes": spelling}


def _parts(events: list[Event]) -> list[Json]:
    """Events as the deltas of chunks. Clients expect a chunk to hold one kind of thing."""
    parts: list[Json] = []
    latest_call: Json = {}
    for event in events:
        if isinstance(event, Content):
            parts.append({"content": event.text})
        elif isinstance(event, Reasoning):
            parts.append(_reasoning(event.text))
        elif isinstance(event, Arguments) and latest_call.get("index") == event.index:
            latest_call["function"]["arguments"] += event.text
        else:
            latest_call = _call(event)
            parts.append({"tool_calls": [latest_call]})
    return parts


def _call(event: ToolCall | Arguments) -> Json:
    if isinstance(event, Arguments):
        return {"index": event.index, "function": {"arguments": event.text}}
    function = {"name": event.name, "arguments": ""}
    return {"index": event.index, "id": event.id, "type": "function", "function": function}


def _without_index(call: Json) -> Json:
    return {key: value for key, value in call.items() if key != "index"}


def _reasoning(text: str | None) -> Json:
    return {"reasoning": text, "reasoning_content": text}  # vLLM's name, and DeepSeek's


def _unfinished(index: int, part: Json) -> Json:
    return {"index": index, "delta": part, "logprobs": None, "finish_reason": None}


def _last_words(message: Json) -> str:
    """What `echo` repeats: the last message, if it is the assistant's own."""
    content = message.get("content") if message.get("role") == "assistant" else None
    if isinstance(content, list):
        texts = (part.get("text") if isinstance(part, dict) else part for part in content)
        return "\n".join(text for text in texts if isinstance(text, str))
    return content or ""
