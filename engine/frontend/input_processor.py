"""Tokenizes and validates a request. The engine does not check what it is sent again."""

import copy
import dataclasses
import itertools
import operator
import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from nibble.engine.config import EngineConfig
from nibble.engine.errors import RequestError
from nibble.engine.frontend.text.stop_strings import StopStrings
from nibble.engine.frontend.text.tokenizer import Tokenizer
from nibble.engine.grammar.compile import structured_grammar
from nibble.engine.ipc.protocol import Grammar, Ready, Sampling
from nibble.engine.params import SamplingParams, integer, refuse, unicode

_SEED_STRIDE = 0x9E3779B97F4A7C15  # far apart, so that choice 1 of a seed is not the next seed's 0


@dataclass(frozen=True)
class Prepared:
    """A tokenized prompt with the sampling settings of each choice, ready to be submitted."""

    prompt: str | None  # None if it came as token ids
    prompt_token_ids: Sequence[int]
    params: SamplingParams
    choices: list[Sampling]
    eos_token_ids: frozenset[int]  # empty with ignore_eos
    skipped_ids: frozenset[int]  # special tokens that are left out of the text
    cache_salt: str | None
    priority: int
    stop_strings: StopStrings | None  # each choice takes a copy


class InputProcessor:
    def __init__(
        self,
        config: EngineConfig,
        ready: Ready,
        tokenizer: Tokenizer | None,
        eos_token_ids: frozenset[int],
    ) -> None:
        self._max_logprobs = config.max_logprobs if config.max_logprobs >= 0 else ready.vocab_size
        self._context = ready.max_model_len
        self._vocab_size = ready.vocab_size
        self._tokenizer = tokenizer
        self._eos_token_ids = frozenset(id_ for id_ in eos_token_ids if 0 <= id_ < ready.vocab_size)
        self._seeds = random.Random(config.seed)

    def prepare(
        self,
        prompt: str | Sequence[int],
        params: SamplingParams,
        add_special_tokens: bool,
        grammar: Grammar | None,
        keep_token_ids: Collection[int],
        cache_salt: str | None,
        priority: int,
    ) -> Prepared:
        params = copy.copy(params)
        params.__post_init__()  # a script may have changed it since
        if params.stop:
            self.need_tokenizer("stop")
        if params.structured_outputs and not grammar:
            grammar = structured_grammar(params.structured_outputs)
        token_ids = self._tokenize(prompt, params.truncate_prompt_tokens, add_special_tokens)
        # A finished grammar allows nothing but the end, so ignore_eos cannot hold there.
        eos = frozenset() if params.ignore_eos and not grammar else self._eos_token_ids
        first = self._sampling(params, self._context - len(token_ids), eos, grammar)
        skipped: frozenset[int] = frozenset()
        if self._tokenizer and params.skip_special_tokens:
            special = self._tokenizer.special_ids
            skipped = special.difference(keep_token_ids) if keep_token_ids else special
        include_stop = params.include_stop_str_in_output
        return Prepared(
            prompt=prompt if isinstance(prompt, str) else None,
            prompt_token_ids=token_ids,
            params=params,
            choices=[first, *(_later_choice(first, index) for index in range(1, params.n))],
            eos_token_ids=eos,
            skipped_ids=skipped,
            cache_salt=None if cache_salt is None else unicode("cache_salt", cache_salt),
            priority=integer("priority", priority, -(2**63)),
            stop_strings=StopStrings(params.stop, include_stop) if params.stop else None,
        )

    def with_prompt(
        self, like: Prepared, prompt: str | Sequence[int], add_special_tokens: bool
    ) -> Prepared:
        params = like.params
        token_ids = self._tokenize(prompt, params.truncate_prompt_tokens, add_special_tokens)
        own = self._per_prompt(params, self._context - len(token_ids))
        first = dataclasses.replace(like.choices[0], **own)
        return dataclasses.replace(
            like,
            prompt=prompt if isinstance(prompt, str) else None,
            prompt_token_ids=token_ids,
            choices=[first, *(_later_choice(first, index) for index in range(1, params.n))],
        )

    def need_tokenizer(self, name: str = "prompt") -> Tokenizer:
        if self._tokenizer is None:
            message = f"with skip_tokenizer_init there is no tokenizer for {name}: use token ids"
            raise RequestError(message, name)
        return self._tokenizer

    def check_ids(self, name: str, token_ids: Collection[int]) -> list[int]:
        ids: list[int] = []
        try:
            remaining = map(operator.index, token_ids)
            while some := list(itertools.islice(remaining, 2**16)):  # each call holds the GIL
                for token in (min(some), max(some)):
                    if not 0 <= token < self._vocab_size:
                        wanted = f"token ids within the vocabulary (0 to {self._vocab_size - 1})"
                        raise refuse(name, wanted, token)
                ids += some
        except TypeError:
            raise refuse(name, "a list of token ids", token_ids) from None
        return ids

    def _tokenize(
        self, prompt: str | Sequence[int], keep: int | None, add_special_tokens: bool
    ) -> list[int]:
        longest = self._context - 1  # one position is for the output
        if keep is not None:
            if keep > self._context:
                wanted = f"at most the maximum context length ({self._context})"
                raise refuse("truncate_prompt_tokens", wanted, keep)
            keep = longest if keep == -1 else min(keep, longest)
        if isinstance(prompt, str):
            tokenizer = self.need_tokenizer()
            tail = tokenizer.overflowing_tail(prompt, self._context)
            if tail and not keep:
                count = len(tokenizer.encode(tail, False)) * len(prompt) // len(tail)
                raise self._too_long(count, "The count is an estimate. ")
            prompt = tokenizer.encode(tail or prompt, add_special_tokens)
        if not hasattr(prompt, "__len__") or isinstance(prompt, dict | set | bytes):
            raise refuse("prompt", "text or a list of token ids", prompt)
        if keep:
            prompt = prompt[-keep:]
        if len(prompt) > longest:
            raise self._too_long(len(prompt))
        if len(prompt) == 0:
            raise RequestError("the prompt is empty: it needs at least one token", "prompt")
        return self.check_ids("prompt", prompt)

    def _too_long(self, count: int, note: str = "") -> RequestError:
        # Clients recognize an overflow by these words, and then compact the conversation:
        # LiteLLM by "this model's maximum context length is", LangChain by OpenAI's code, and
        # Claude Code by "prompt is too long: N tokens > M maximum".
        return RequestError(
            f"This model's maximum context length is {self._context} tokens, one of them for the "
            f"output, so the prompt is too long: {count} tokens > {self._context - 1} maximum "
            f"(context_length_exceeded). {note}Shorten the prompt, or set truncate_prompt_tokens.",
            "prompt",
        )

    def _per_prompt(self, params: SamplingParams, room: int) -> dict[str, Any]:
        """Return the fields of Sampling that differ between prompts with the same params."""
        max_tokens = room if params.max_tokens is None else min(max(params.max_tokens, 1), room)
        return {
            "max_tokens": max_tokens,
            "min_tokens": min(params.min_tokens, max_tokens),
            "seed": self._seeds.getrandbits(63) if params.seed is None else params.seed % 2**63,
        }

    def _sampling(
        self, params: SamplingParams, room: int, eos: frozenset[int], grammar: Grammar | None
    ) -> Sampling:
        stop_ids = eos.union(self.check_ids("stop_token_ids", params.stop_token_ids or ()))
        if params.min_tokens and len(stop_ids) == self._vocab_size:
            raise RequestError("with min_tokens, some token must not stop", "stop_token_ids")
        self.check_ids("logit_bias", params.logit_bias or ())
        return Sampling(
            **self._per_prompt(params, room),
            temperature=params.temperature if params.temperature >= 1e-5 else 0.0,
            top_k=params.top_k if 0 < params.top_k < self._vocab_size else 0,
            top_p=params.top_p,
            min_p=params.min_p,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repetition_penalty=params.repetition_penalty,
            logit_bias=params.logit_bias or {},
            stop_token_ids=sorted(stop_ids),
            logprobs=self._num_logprobs("logprobs", params.logprobs),
            prompt_logprobs=self._num_logprobs("prompt_logprobs", params.prompt_logprobs),
            grammar=grammar,
            allowed_token_ids=self._allowed(params, stop_ids, grammar),
            bad_words_token_ids=self._bad_words(params),
        )

    def _bad_words(self, params: SamplingParams) -> list[list[int]]:
        """Tokenize each bad word as it starts a text, and as it follows a space."""
        if not params.bad_words:
            return []
        tokenizer = self.need_tokenizer("bad_words")
        words = [word.lstrip() or word for word in params.bad_words]
        texts = [*words, *(f" {word}" for word in words)]
        found = {tuple(tokenizer.encode(text, False)) for text in texts}
        sequences = [self.check_ids("bad_words", ids) for ids in sorted(found) if ids]
        allowed = params.allowed_token_ids
        if allowed and {ids[-1] for ids in sequences}.issuperset(allowed):
            raise RequestError("bad_words could ban all of allowed_token_ids", "bad_words")
        return sequences

    def _allowed(
        self, params: SamplingParams, stop_ids: frozenset[int], grammar: Grammar | None
    ) -> list[int]:
        name = "allowed_token_ids"
        allowed = self.check_ids(name, params.allowed_token_ids or ())
        if allowed and grammar:
            raise RequestError(f"{name} cannot go with structured_outputs: drop one of them", name)
        if params.min_tokens and not stop_ids.isdisjoint(allowed):
            message = f"with min_tokens, {name} cannot hold a stop token: drop it, or min_tokens"
            raise RequestError(message, name)
        return allowed

    def _num_logprobs(self, name: str, count: int | None) -> int | None:
        if count is not None and count > self._max_logprobs:
            raise refuse(name, f"at most max_logprobs ({self._max_logprobs})", count)
        return count and min(count, self._vocab_size)


def _later_choice(first: Sampling, index: int) -> Sampling:
    """Derive another choice's settings. Only the first choice computes the prompt's logprobs."""
    seed = (first.seed + index * _SEED_STRIDE) % 2**63
    return dataclasses.replace(first, seed=seed, prompt_logprobs=None)
