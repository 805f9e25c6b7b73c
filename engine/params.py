"""SamplingParams and StructuredOutputsParams, with vLLM's names and defaults."""

import copy
import math
import numbers
import reprlib
from dataclasses import dataclass
from typing import Any

from nibble.engine.errors import RequestError

MAX_CHOICES = 16384
MAX_STOP_STRINGS = 1024
MAX_STOP_CHARACTERS = 65536  # of all the stop strings together
MAX_BAD_WORDS = 256
MAX_BAD_WORDS_CHARACTERS = 8192  # of all of them together
_LARGEST_FLOAT = 3e38  # the sampler computes in float32


@dataclass
class StructuredOutputsParams:
    """What the output must match. Give exactly one constraint."""

    json: dict[str, Any] | str | None = None  # a JSON schema
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # Lark or GBNF
    json_object: bool | None = None
    disable_any_whitespace: bool = False  # JSON on one line

    def __post_init__(self) -> None:
        constraints = [self.json, self.regex, self.choice, self.grammar, self.json_object or None]
        if sum(constraint is not None for constraint in constraints) != 1:
            raise RequestError(
                "structured_outputs takes exactly one of json, regex, choice, grammar and "
                "json_object",
                "structured_outputs",
            )


@dataclass
class SamplingParams:
    """How to generate. A value that cannot work raises a RequestError, which is a ValueError."""

    n: int = 1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 or -1 is off
    min_p: float = 0.0
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16  # None fills the context; 0 only scores the prompt
    min_tokens: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # no effect: tokens are joined as they are
    include_stop_str_in_output: bool = False
    truncate_prompt_tokens: int | None = None  # keep the last so many; -1 keeps what fits
    structured_outputs: StructuredOutputsParams | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None  # no other token is sampled
    bad_words: list[str] | None = None  # the token that would complete one is never sampled

    def __post_init__(self) -> None:
        self._check_sampling()
        self._check_lengths()
        self._check_stops()
        self._check_token_filters()
        self.logit_bias = _logit_bias(self.logit_bias)
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            raise refuse("structured_outputs", "a StructuredOutputsParams", self.structured_outputs)

    def clone(self) -> "SamplingParams":
        return copy.deepcopy(self)

    def _check_sampling(self) -> None:
        self.n = integer("n", self.n, 1, MAX_CHOICES)
        self.presence_penalty = _number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = _number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = _positive("repetition_penalty", self.repetition_penalty)
        self.temperature = _number("temperature", self.temperature, 0)
        self.top_p = _positive("top_p", self.top_p, 1)
        self.top_k = integer("top_k", self.top_k, -1)
        self.min_p = _number("min_p", self.min_p, 0, 1)
        if self.seed is not None:
            self.seed = integer("seed", self.seed, -(2**63))

    def _check_token_filters(self) -> None:
        if self.bad_words is not None:
            words = [unicode("bad_words", word) for word in _listed("bad_words", self.bad_words)]
            if len(words) > MAX_BAD_WORDS or sum(map(len, words)) > MAX_BAD_WORDS_CHARACTERS:
                limit = f"{MAX_BAD_WORDS} words, of {MAX_BAD_WORDS_CHARACTERS} characters in all"
                raise RequestError(f"bad_words takes at most {limit}", "bad_words")
            if "" in words:
                raise RequestError("bad_words cannot hold an empty string", "bad_words")
            self.bad_words = words
        if self.allowed_token_ids is not None:
            name = "allowed_token_ids"
            ids = [integer(name, token, 0) for token in _listed(name, self.allowed_token_ids)]
            if not ids:
                raise refuse(name, "None or a list of at least one token id", ids)
            self.allowed_token_ids = ids

    def _check_lengths(self) -> None:
        for name in ("logprobs", "prompt_logprobs"):
            if getattr(self, name) == -1:
                raise RequestError(
                    f"{name}=-1 is not supported: give a count of at least 0. For every token, "
                    "give the vocabulary's size, and load the model with max_logprobs=-1",
                    name,
                )
        for name in ("max_tokens", "logprobs", "prompt_logprobs"):
            if getattr(self, name) is not None:
                setattr(self, name, integer(name, getattr(self, name), 0))
        self.min_tokens = integer("min_tokens", self.min_tokens, 0)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise refuse("min_tokens", f"at most max_tokens ({self.max_tokens})", self.min_tokens)
        if self.truncate_prompt_tokens not in (None, -1):
            keep = self.truncate_prompt_tokens
            self.truncate_prompt_tokens = integer("truncate_prompt_tokens", keep, 1)

    def _check_stops(self) -> None:
        stops = [self.stop] if isinstance(self.stop, str) else _listed("stop", self.stop)
        for stop in stops:
            if not unicode("stop", stop):
                raise RequestError("stop cannot hold an empty string", "stop")
        if len(stops) > MAX_STOP_STRINGS or sum(map(len, stops)) > MAX_STOP_CHARACTERS:
            raise RequestError(
                f"stop takes at most {MAX_STOP_STRINGS} strings, of {MAX_STOP_CHARACTERS} "
                "characters in all",
                "stop",
            )
        if stops and not self.detokenize:
            raise RequestError("stop strings need detokenize=True; use stop_token_ids", "stop")
        self.stop = stops
        ids = _listed("stop_token_ids", self.stop_token_ids)
        self.stop_token_ids = [integer("stop_token_ids", token, 0) for token in ids]


def refuse(name: str, wanted: str, value: Any) -> RequestError:
    """Return the error for a field `name` whose `value` is not what is `wanted`."""
    # Python declines to print an integer of thousands of digits.
    huge = isinstance(value, int) and value.bit_length() > 128
    shown = "a far larger number" if huge else reprlib.repr(value)
    return RequestError(f"{name} must be {wanted}, not {shown}", name)


def integer(name: str, value: Any, low: int, high: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise refuse(name, "an integer", value)
    if not low <= int(value) <= high:
        raise refuse(name, f"at least {low}" if int(value) < low else f"at most {high}", value)
    return int(value)


def unicode(name: str, value: Any) -> str:
    """Check that a value is valid text. JSON can hold a lone surrogate, which UTF-8 cannot."""
    if not isinstance(value, str):
        raise refuse(name, "text", value)
    try:
        value.isascii() or value.encode()
    except UnicodeEncodeError as error:
        half = f"U+{ord(value[error.start]):04X}"
        message = f"{name} holds a lone surrogate, {half}; send valid Unicode"
        raise RequestError(message, name) from None
    return value


def _number(name: str, value: Any, low: float, high: float = _LARGEST_FLOAT) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise refuse(name, "a number", value)
    number: Any = value
    if not low <= number <= high:  # NaN fails too
        bounded = high < _LARGEST_FLOAT
        wanted = f"between {low} and {high}" if bounded else f"finite and at least {low}"
        raise refuse(name, wanted, value)
    return float(number)


def _positive(name: str, value: Any, high: float = _LARGEST_FLOAT) -> float:
    if isinstance(value, int | float) and value <= 0:
        raise refuse(name, "above 0", value)
    return _number(name, value, 0, high)


def _listed(name: str, values: Any) -> list[Any]:
    if not isinstance(values, list | tuple | set | frozenset | range | None):
        raise refuse(name, "a list", values)
    return list(values or ())


def _logit_bias(biases: Any) -> dict[int, float] | None:
    """Check logit_bias. Keys may be strings of digits. Values are clamped to ±100, as in vLLM."""
    if biases is None:
        return None
    if not isinstance(biases, dict):
        raise refuse("logit_bias", "a map from token ids to numbers", biases)
    checked = {}
    for key, bias in biases.items():
        token = int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 19 else key
        if isinstance(token, str):
            raise refuse("logit_bias", "keyed by token ids", key)
        if not isinstance(bias, numbers.Real) or (isinstance(bias, float) and math.isnan(bias)):
            raise refuse("logit_bias", "a number for each token", bias)
        number: Any = bias
        checked[integer("logit_bias", token, 0)] = float(max(-100, min(100, number)))
    return checked
