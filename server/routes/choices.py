"""What completions and chat completions share: the envelope around choices, usage and logprobs."""

import itertools
import time
import uuid
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from nibble.engine.frontend.input_processor import Prepared
from nibble.engine.outputs import Delta, Position
from nibble.server.routes.schemas import CompletionFields, Json, StreamOptions
from nibble.server.serving.errors import ApiError
from nibble.server.serving.response import GenerationResponse
from nibble.server.serving.service import Service
from nibble.server.serving.sse import DONE, sse_data, to_json

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class ChoicesResponse(GenerationResponse):
    id_prefix: str
    full_object: str
    chunk_object: str

    def __init__(
        self, service: Service, prompts: Sequence[Prepared], request: CompletionFields
    ) -> None:
        super().__init__(service, prompts, request.stream)
        config, options = service.config, request.stream_options or StreamOptions()
        self.n = request.n
        # Without a tokenizer the ids are the only output.
        self.with_ids = request.return_token_ids or service.client.tokenizer is None
        self.with_prompt_logprobs = request.prompt_logprobs is not None
        as_ids = request.return_tokens_as_token_ids
        self._tokens_as_ids = config.return_tokens_as_token_ids if as_ids is None else as_ids
        self._with_usage = options.include_usage or config.enable_force_include_usage
        self._running_usage = self._with_usage and options.continuous_usage_stats
        self._generated: dict[int, int] = {}
        self.response_id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._head = {
            "id": self.response_id,
            "object": self.chunk_object if request.stream else self.full_object,
            "created": int(time.time()),
            "model": service.names[0],
        }
        self._chunk_prefix = f'data: {to_json(self._head)[:-1]},"choices":['

    @abstractmethod
    def choice(self, delta: Delta) -> Json:
        """Build one choice of a non-streaming response."""

    @abstractmethod
    def stream_choice(self, delta: Delta, first: bool) -> str:
        """Return a delta's SSE events, each made by `sse_chunk`."""

    def full_body(self, deltas: list[Delta]) -> Json:
        usage = self._usage(range(len(self.prompts)), sum(delta.num_tokens for delta in deltas))
        return self._head | {"choices": self.deferred.objects(self.choice, deltas), "usage": usage}

    def stream_delta(self, delta: Delta) -> str:
        first = delta.index not in self._generated
        self._generated[delta.index] = delta.num_tokens
        return self.stream_choice(delta, first)

    def sse_chunk(self, choice: Json, num_tokens: int, extra: str = "") -> str:
        if self._running_usage:
            extra += f',"usage":{to_json(self._usage([choice["index"] // self.n], num_tokens))}'
        return f"{self._chunk_prefix}{to_json(choice)}]{extra}}}\n\n"

    def stream_end(self) -> str:
        if not self._with_usage:
            return DONE
        usage = self._usage(range(len(self.prompts)), sum(self._generated.values()))
        return sse_data(self._head | {"choices": [], "usage": usage}) + DONE

    def stream_error(self, error: ApiError) -> str:
        return sse_data(error.for_openai()) + DONE

    def token_name(self, token: int) -> str:
        tokenizer = self.service.client.tokenizer
        if self._tokens_as_ids or tokenizer is None:
            return f"token_id:{token}"
        return tokenizer.token_text(token)

    def prompt_logprobs(self, prompt_index: int) -> Any:
        """Return a prompt's logprobs in the form of vLLM's `prompt_logprobs` field."""
        tokens = self.prompts[prompt_index].prompt_token_ids
        packed = self.collector.handles[prompt_index].prompt_logprobs
        assert packed
        entries = itertools.chain([None], map(self._by_id, packed.positions(tokens[1:])))
        key, weight = self.repeat_key("prompt_logprobs", prompt_index), 4 * (1 + packed.top)
        return self.deferred.repeating_array(key, entries, (), len(tokens), weight)

    def repeat_key(self, field: str, prompt_index: int) -> object:
        """Name what each of a prompt's choices repeats, for `repeating_array`."""
        return (field, prompt_index) if self.n > 1 else None

    def _by_id(self, position: Position) -> Json:
        tokenizer = self.service.client.tokenizer
        return {
            str(token): {
                "logprob": finite(logprob),
                "rank": rank,
                "decoded_token": tokenizer.token_text(token) if tokenizer else None,
            }
            for token, (logprob, rank) in position.items()
        }

    def _usage(self, prompt_indices: Sequence[int], generated: int) -> Json:
        prompt = sum(
            len(self.prompts[prompt_index].prompt_token_ids) for prompt_index in prompt_indices
        )
        cached = sum(
            self.collector.handles[prompt_index].num_cached_tokens
            for prompt_index in prompt_indices
        )
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


def finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB


def likeliest_first(position: Position) -> list[tuple[int, float]]:
    ranked = sorted(position.items(), key=lambda item: -item[1][0])
    return [(token, finite(logprob)) for token, (logprob, _) in ranked]
