"""/v1/completions"""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from pydantic import SkipValidation

from nibble.engine.errors import RequestError
from nibble.engine.frontend.input_processor import Prepared
from nibble.engine.outputs import Delta, Position
from nibble.engine.params import refuse
from nibble.server.config import MAX_SEQUENCES
from nibble.server.routes.choices import ChoicesResponse, finite, likeliest_first
from nibble.server.routes.conversation import limit_reasoning
from nibble.server.routes.schemas import CompletionFields, Json
from nibble.server.serving.request_size import check_size
from nibble.server.serving.service import Service

_DEFAULT_MAX_TOKENS = 16


class CompletionRequest(CompletionFields):
    prompt: SkipValidation[str | list[str] | list[int] | list[list[int]]]
    logprobs: int | None = None
    add_special_tokens: bool = True
    suffix: str | None = None


def complete(service: Service, request: CompletionRequest) -> "Completion":
    service.check_model(request.model)
    request.check()
    if request.suffix:
        raise RequestError(
            "suffix is not supported: put the model's own markers in prompt", "suffix"
        )
    texts = _split(request.prompt)
    if len(texts) * request.n > MAX_SEQUENCES:
        message = f"prompts times n is {len(texts) * request.n}, over the limit of {MAX_SEQUENCES}"
        raise RequestError(message, "prompt")
    service.check_queue(len(texts) * request.n)

    client, limit, structure = service.client, request.output_limit(), request.constraint()
    scores = request.prompt_logprobs
    if request.echo and request.logprobs is not None:
        scores = request.logprobs if scores is None else max(scores, request.logprobs)
    params = client.params(
        **request.sampling_fields(),
        n=request.n,
        max_tokens=min(_DEFAULT_MAX_TOKENS, client.ready.max_model_len) if limit is None else limit,
        logprobs=request.logprobs,
        prompt_logprobs=scores,
        structured_outputs=structure,
    )
    first = client.prepare(
        texts[0],
        params,
        add_special_tokens=request.add_special_tokens,
        cache_salt=request.cache_salt,
        priority=request.priority,
    )
    prompts, size = [first], check_size(first)
    for text in texts[1:]:
        prompts.append(client.with_prompt(first, text, request.add_special_tokens))
        size = check_size(prompts[-1], size)
    if request.thinking_token_budget >= 0:
        prompts = [_limited(service, prompt, request.thinking_token_budget) for prompt in prompts]
    return Completion(service, prompts, request)


def _limited(service: Service, prompt: Prepared, num_tokens: int) -> Prepared:
    """Apply a thinking budget. As in a chat, the prompt may have opened the reasoning."""
    if not (service.chat_format and service.client.tokenizer):
        return prompt
    text = prompt.prompt or service.client.tokenizer.decode(prompt.prompt_token_ids)
    return limit_reasoning(service, prompt, service.chat_format.plan_reply(text), num_tokens)


def _split(prompt: Any) -> list[Any]:
    if isinstance(prompt, str):
        return [prompt]
    if not isinstance(prompt, list) or not prompt:
        raise refuse("prompt", "text, token ids, or a list of either", prompt)
    return prompt if isinstance(prompt[0], str | list) else [prompt]


class Completion(ChoicesResponse):
    id_prefix = "cmpl"
    full_object = chunk_object = "text_completion"
    keeps_request = False

    def __init__(
        self, service: Service, prompts: Sequence[Prepared], request: CompletionRequest
    ) -> None:
        super().__init__(service, prompts, request)
        self._echo = request.echo
        self.slow_to_encode |= request.echo
        self._offsets = Counter[int]()  # of each choice's next token

    def choice(self, delta: Delta) -> Json:
        choice = self._choice(delta, first=True)
        if self.with_prompt_logprobs:
            choice["prompt_logprobs"] = self.prompt_logprobs(delta.index // self.n)
        return choice

    def stream_choice(self, delta: Delta, first: bool) -> str:
        # Load testers time each chunk as a token, so there is none without one.
        return self.sse_chunk(self._choice(delta, first), delta.num_tokens)

    def _choice(self, delta: Delta, first: bool) -> Json:
        prompt, deferred = self.prompts[delta.index // self.n], self.deferred
        echoed = first and self._echo
        choice: Json = {
            "index": delta.index,
            "text": deferred.text(self._text_of(prompt), delta.text) if echoed else delta.text,
            "logprobs": self._logprobs(delta, echoed),
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
        }
        if self.with_ids:
            choice["token_ids"] = deferred.ids(delta.token_ids)
            if first:
                choice["prompt_token_ids"] = deferred.ids(prompt.prompt_token_ids)
        return choice

    def _text_of(self, prompt: Prepared) -> str:
        if prompt.prompt is not None and prompt.params.truncate_prompt_tokens is None:
            return prompt.prompt
        tokenizer = self.service.client.tokenizer
        return tokenizer.decode(prompt.prompt_token_ids) if tokenizer else ""

    def _logprobs(self, delta: Delta, echoed: bool) -> Json | None:
        if delta.logprobs is None:
            return None
        tokens, top = delta.token_ids, delta.logprobs.top
        own: Iterator[float | None] = map(finite, delta.logprobs.own())
        echoed_tops: Iterable[Json | None] = ()
        tops = map(self._top, delta.logprobs.positions(tokens))
        if echoed:  # the prompt's first token has no logprobs
            handle = self.collector.handles[delta.index // self.n]
            prompt, packed = handle.prepared.prompt_token_ids, handle.prompt_logprobs
            assert packed
            tokens, top = array("i", prompt) + array("i", tokens), packed.top
            own = chain([None], map(finite, packed.own()), own)
            echoed_tops = chain([None], map(self._top, packed.positions(prompt[1:])))
        key = self.repeat_key("top_logprobs", delta.index // self.n) if echoed else None
        as_array, length = self.deferred.array, len(tokens)
        return {
            "tokens": as_array(map(self.token_name, tokens), length),
            "token_logprobs": as_array(own, length),
            "top_logprobs": self.deferred.repeating_array(
                key, echoed_tops, tops, length, 2 + 2 * top
            ),
            "text_offset": as_array(self._text_offsets(delta.index, tokens), length),
        }

    def _text_offsets(self, index: int, tokens: Sequence[int]) -> Iterator[int]:
        for token in tokens:
            yield self._offsets[index]
            self._offsets[index] += len(self.token_name(token))

    def _top(self, position: Position) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in likeliest_first(position):
            top.setdefault(self.token_name(token), logprob)  # parts of characters share a name
        return top
