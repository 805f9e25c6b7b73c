"""The options of speculative decoding: the keys of vLLM's --speculative-config."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from nibble.engine.errors import ConfigError

METHODS = ("ngram", "eagle3", "mtp", "dflash", "dspark")
DRAFT_FORMATS = ("int4", "int8", "nvfp4", "mxfp4")
MAX_SPECULATIVE_TOKENS = 31
DEFAULT_SPECULATIVE_TOKENS = 3  # where neither the user nor the draft's config.json gives a count
_MAX_LOOKUP = 64


@dataclass(frozen=True)
class SpeculativeConfig:
    method: str | None = None  # None if the draft's config.json is to say
    model: str | None = None  # the draft: a hub name or a folder
    revision: str | None = None
    num_speculative_tokens: int | None = None  # the most drafts in a step; None leaves it open
    adaptive: bool = True  # draft fewer tokens, or none, when that is faster
    quantization: str | None = None  # the format to which the draft is rounded on load
    prompt_lookup_min: int = 2  # the shortest and longest n-gram to look up
    prompt_lookup_max: int = 4
    # For benchmarks with random weights: the chance that a step accepts more than 0, 1, ... drafts.
    synthetic_acceptance_rates: tuple[float, ...] | None = None


KEYS = (
    *(option.name for option in fields(SpeculativeConfig)),
    "rejection_sample_method",
    "synthetic_acceptance_length",
)


def read_speculative_config(given: Mapping[str, Any]) -> SpeculativeConfig:
    """Check the values of `KEYS`, and raise ConfigError for the first that cannot work."""
    given = {key: value for key, value in given.items() if value is not None}
    if type(given.get("revision")) is int:  # a commit's hash that has only digits
        given["revision"] = str(given["revision"])
    model = _text(given, "model")
    method = _method(_text(given, "method"), model)
    count = _count(given, "num_speculative_tokens", MAX_SPECULATIVE_TOKENS)
    shortest, longest = (
        _count(given, f"prompt_lookup_{end}", _MAX_LOOKUP) for end in ("min", "max")
    )
    longest = longest or max(shortest or 0, SpeculativeConfig.prompt_lookup_max)
    shortest = shortest or min(longest, SpeculativeConfig.prompt_lookup_min)
    if shortest > longest:
        raise ConfigError(f"prompt_lookup_min is {shortest}, above prompt_lookup_max, {longest}")
    adaptive = given.get("adaptive", True)
    if isinstance(adaptive, str):  # A dotted flag gives True as text, since it is not JSON.
        adaptive = {"true": True, "false": False}.get(adaptive.lower(), adaptive)
    if not isinstance(adaptive, bool):
        raise ConfigError(f"adaptive must be true or false, not {adaptive!r}")
    if given.get("quantization", DRAFT_FORMATS[0]) not in DRAFT_FORMATS:
        raise ConfigError(f"quantization must be one of {', '.join(DRAFT_FORMATS)}")
    is_synthetic = given.get("rejection_sample_method") == "synthetic"
    return SpeculativeConfig(
        method=method,
        model=None if method == "ngram" else model,
        revision=_text(given, "revision"),
        num_speculative_tokens=count,
        adaptive=adaptive,
        quantization=given.get("quantization"),
        prompt_lookup_min=shortest,
        prompt_lookup_max=longest,
        synthetic_acceptance_rates=_synthetic_rates(given, count) if is_synthetic else None,
    )


def _method(name: str | None, model: str | None) -> str | None:
    if name is None and model is None:
        raise ConfigError("it names neither a method nor a model")
    if name is None and model not in ("ngram", "[ngram]"):
        return None
    method = (name or "ngram").lower().removesuffix("_gpu")
    method = "mtp" if method.endswith("_mtp") else method  # such as qwen3_next_mtp
    if method not in METHODS:
        raise ConfigError(f"Nibble lacks the method {method}. It has {', '.join(METHODS)}")
    if model is None and method not in ("ngram", "mtp"):
        raise ConfigError(f"the method {method} needs a draft: give its name or folder as model")
    return method


def _synthetic_rates(given: Mapping[str, Any], count: int | None) -> tuple[float, ...]:
    """Read the rates, or derive them from a mean length as vLLM does: with the least variance."""
    rates, length = (given.get(f"synthetic_acceptance_{key}") for key in ("rates", "length"))
    if count is None or (rates is None) == (length is None):
        raise ConfigError(
            "synthetic acceptance needs num_speculative_tokens, and either "
            "synthetic_acceptance_length or synthetic_acceptance_rates"
        )
    if length is not None:
        if not _is_between(length, 1, count + 1):
            raise ConfigError(
                f"synthetic_acceptance_length must be 1 to {count + 1}, not {length!r}"
            )
        return tuple(min(1.0, max(0.0, length - 1 - position)) for position in range(count))
    are_chances = isinstance(rates, list) and all(_is_between(rate, 0, 1) for rate in rates)
    if not (rates and are_chances and len(rates) == count and rates == sorted(rates, reverse=True)):
        raise ConfigError(
            f"synthetic_acceptance_rates must be {count} falling numbers from 1 to 0, not {rates!r}"
        )
    return tuple(map(float, rates))


def _text(given: Mapping[str, Any], key: str) -> str | None:
    if key in given and not (isinstance(given[key], str) and given[key].strip()):
        raise ConfigError(f"{key} must be text, not {given[key]!r}")
    return given.get(key)


def _count(given: Mapping[str, Any], key: str, most: int) -> int | None:
    if key not in given:
        return None
    value = given[key]
    if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 10:
        value = int(value)
    if not (_is_between(value, 1, most) and value == int(value)):
        raise ConfigError(f"{key} must be a whole number from 1 to {most}, not {value!r}")
    return int(value)


def _is_between(value: Any, low: float, high: float) -> bool:
    return type(value) in (int, float) and low <= value <= high
