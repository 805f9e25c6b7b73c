"""/v1/completions"""

from collections.abc import Sequence
from typing import Any

from pydantic import SkipValidation

from nibble.engine.errors import RequestError
from nibble.engine.frontend.input_processor import Prepared
from nibble.engine.grammar.compile import structured_grammar
from nibble.engine.outputs import Delta, Logprobs
from nibble.engine.params import refuse
from nibble.server.config import MAX_SEQUENCES
from nibble.server.routes.choices import ChoicesResponse, finite, likeliest_first
from nibble.server.routes.schemas import CompletionFields, Json
from nibble.server.serving.response import check_size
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
    # One grammar serves all the prompts. Without a tokenizer, prepare says why there can be none.
    grammar = structured_grammar(structure) if structure and client.tokenizer else None
    prompts, size = [], 0
    for text in texts:
        prepared = client.prepare(
            text,
            params,
            add_special_tokens=request.add_special_tokens,
            grammar=grammar,
            cache_salt=request.cache_salt,
            priority=request.priority,
        )
        prompts.append(prepared)
        size = check_size(prepared, size)
    return Completion(service, prompts, request)


def _split(prompt: Any) -> list[Any]:
    if isinstance(prompt, str):
        return [prompt]
    if not isinstance(prompt, list) or not prompt:
        raise refuse("prompt", "text, token ids, or a list of either", prompt)
    return prompt if isinstance(prompt[0], str | list) else [prompt]


class Completion(ChoicesResponse):
    id_prefix = "cmpl"
    full_object = chunk_object = "text_completion"

    def __init__(
        self, service: Service, prompts: Sequence[Prepared], request: CompletionRequest
    ) -> None:
        super().__init__(service, prompts, request)
        self._echoes = [self._echo(prompt) for prompt in prompts] if request.echo else None
        self._offsets: dict[int, int] = {}

    def choice(self, delta: Delta) -> Json:
        choice = self._choice(delta, first=True)
        if self.with_prompt_logprobs:
            choice["prompt_logprobs"] = self.prompt_logprobs(delta.index // self.n)
        return choice

    def stream_choice(self, delta: Delta, first: bool) -> str:
        # Load testers time each chunk as a token, so there is none without one.
        return self.sse_chunk(self._choice(delta, first), delta.num_tokens)

    def _choice(self, delta: Delta, first: bool) -> Json:
        prompt_index = delta.index // self.n
        choice: Json = {
            "index": delta.index,
            "text": self._echoes[prompt_index] + delta.text
            if first and self._echoes
            else delta.text,
            "logprobs": None if delta.logprobs is None else self._logprobs(delta, first),
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
        }
        if self.with_ids:
            choice["token_ids"] = delta.token_ids
            if first:
                choice["prompt_token_ids"] = self.prompts[prompt_index].prompt_token_ids
        return choice

    def _echo(self, prompt: Prepared) -> str:
        if prompt.prompt is not None and prompt.params.truncate_prompt_tokens is None:
            return prompt.prompt
        tokenizer = self.service.client.tokenizer
        return tokenizer.decode(prompt.prompt_token_ids) if tokenizer else ""

    def _logprobs(self, delta: Delta, first: bool) -> Json:
        tokens = delta.token_ids
        positions: list[Logprobs | None] = list(delta.logprobs or ())
        if first and self._echoes:
            handle = self.collector.handles[delta.index // self.n]
            tokens = handle.prepared.prompt_token_ids + tokens
            positions = (handle.prompt_logprobs or []) + positions
        names = [self.token_name(token) for token in tokens]
        offsets = [self._offsets.get(delta.index, 0)]
        for name in names:
            offsets.append(offsets[-1] + len(name))
        self._offsets[delta.index] = offsets.pop()
        return {
            "tokens": names,
            "token_logprobs": [
                finite(position[token].logprob) if position else None
                for token, position in zip(tokens, positions, strict=True)
            ],
            "top_logprobs": [self._top(position) if position else None for position in positions],
            "text_offset": offsets,
        }

    def _top(self, position: Logprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in likeliest_first(position):
            top.setdefault(self.token_name(token), logprob)  # parts of characters share a name
        return top
