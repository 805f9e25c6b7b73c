"""Turns the engine's tokens into a request's text, logprobs and finish reason."""

import copy
import time
from collections.abc import Callable, Sequence

from nibble.engine.errors import NibbleError
from nibble.engine.frontend.input_processor import Prepared
from nibble.engine.frontend.text.tokenizer import Tokenizer
from nibble.engine.ipc.protocol import TokenLogprobs
from nibble.engine.outputs import Delta, PackedLogprobs

OnDelta = Callable[[Delta], object]


class RequestHandle:
    """The handle of one submitted prompt, with all its choices.

    submitted_at, started_at    time.monotonic() at submission, and when first scheduled
    num_cached_tokens           of the prompt; set before the first delta
    prompt_logprobs             if asked for: of every prompt token but the first; set before the
                                first delta of choice 0
    """

    def __init__(self, prepared: Prepared, on_delta: OnDelta, request_ids: list[int]) -> None:
        self.prepared = prepared
        self.on_delta = on_delta
        self.request_ids = request_ids  # one for each choice
        self.replicas = [0] * len(request_ids)  # that run them; known once they are scheduled
        self.submitted_at = time.monotonic()
        self.started_at: float | None = None
        self.num_cached_tokens = 0
        top = prepared.choices[0].prompt_logprobs
        self.prompt_logprobs = None if top is None else PackedLogprobs(top, bytearray())
        self.error: NibbleError | None = None

    def start(self, num_cached_tokens: int, now: float) -> None:
        # Later choices find the first one's prompt in the cache, which saved the user nothing.
        if self.started_at is None:
            self.started_at, self.num_cached_tokens = now, num_cached_tokens

    def set_prompt_logprobs(self, packed: bytes) -> None:
        assert self.prompt_logprobs
        self.prompt_logprobs.data = bytearray(packed)


class ChoiceState:
    """The output state of one choice. Only the client's reader thread advances it."""

    def __init__(self, handle: RequestHandle, index: int, tokenizer: Tokenizer | None) -> None:
        self.handle = handle
        self.index = index
        self.num_tokens = 0
        prepared = handle.prepared
        self._sampling = prepared.choices[index]
        self._params = params = prepared.params
        self._tokenizer = tokenizer if params.detokenize else None
        self._detokenizer = None
        if self._tokenizer:
            self._detokenizer = self._tokenizer.detokenizer(
                prepared.prompt_token_ids, prepared.skipped_ids
            )
        self._stops = copy.copy(prepared.stop_strings)

    def advance(
        self, tokens: Sequence[int], entries: Sequence[TokenLogprobs] | None, reason: str | None
    ) -> Delta:
        """Turn one step's tokens into a delta. This runs for every token of every stream."""
        params = self._params
        if params.max_tokens == 0:  # only prompt logprobs were wanted, so drop the sampled token
            tokens, reason = (), "length"
        delta = Delta(self.index, "", list(tokens), self.num_tokens + len(tokens), None, reason)
        if reason == "stop" and tokens and tokens[-1] in self._sampling.stop_token_ids:
            if tokens[-1] not in self.handle.prepared.eos_token_ids:
                delta.stop_reason = tokens[-1]
            if not params.include_stop_str_in_output:
                tokens = tokens[:-1]
        if self._detokenizer:
            if self._stops:
                self._write_until_stop(delta, tokens)
            else:
                for token in tokens:
                    delta.text += self._detokenizer.step(token)
                if reason:
                    delta.text += self._detokenizer.flush()
        if params.logprobs is not None:
            delta.logprobs = packed = PackedLogprobs(self._sampling.logprobs or 0, bytearray())
            for one in (entries or ())[: len(delta.token_ids)]:
                packed.append(one.logprob, one.rank, one.top_ids, one.top_logprobs)
        self.num_tokens = delta.num_tokens
        return delta

    def _write_until_stop(self, delta: Delta, tokens: Sequence[int]) -> None:
        detokenizer, stops = self._detokenizer, self._stops
        assert detokenizer and stops
        for count, token in enumerate(tokens, self.num_tokens + 1):
            delta.text += stops.feed(detokenizer.step(token), count > self._params.min_tokens)
            if stops.matched:
                del delta.token_ids[count - self.num_tokens :]
                delta.num_tokens = count
                break
        if delta.finish_reason and not stops.matched:
            delta.text += stops.feed(
                detokenizer.flush(), delta.num_tokens > self._params.min_tokens
            )
            delta.text += stops.flush()
        if stops.matched:
            delta.finish_reason, delta.stop_reason = "stop", stops.matched
