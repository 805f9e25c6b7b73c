"""Rotary frequencies under each kind of scaling, and the context that each allows."""

import math

from nibble.engine.errors import ConfigError
from nibble.engine.layers.architecture import Rope
from nibble.engine.models.hf_config import HFConfig

KINDS = ("default", "linear", "dynamic", "yarn", "llama3")


def read_rope(config: HFConfig, head_dim: int, max_model_len: int | None) -> Rope:
    """`context` is the one that the user asked for, if any."""
    rope, trained = _parameters(config), config.get_int("max_position_embeddings")
    kind, theta = rope.get_choice("rope_type", KINDS), rope.get_positive("rope_theta")
    if theta <= 1:
        rope.reject("rope_theta", "a number above 1")
    dim = _rotary_dim(config, rope, head_dim)
    limit = _longest_context(rope, trained)
    if max_model_len and max_model_len > limit:
        raise ConfigError(
            f"--max-model-len {max_model_len} is more than the {limit} positions that this model "
            "has. Lower it, or give the model a rope scaling with --hf-overrides."
        )
    if kind == "dynamic":
        # Cached keys cannot be turned again, so the base is fixed by the context that is served.
        max_model_len, factor = max_model_len or trained, rope.get_positive("factor")
        stretch = factor * max(max_model_len, trained) / trained - factor + 1
        theta *= stretch ** (dim / max(dim - 2, 1))
    plain = [theta ** (-channel / dim) for channel in range(0, dim, 2)]
    factor = 1.0 if kind in ("default", "dynamic") else rope.get_positive("factor")
    # Each pair is slowed by `factor`, left as it is, or given a blend of the two.
    slowed, magnitude = [1.0] * len(plain), 1.0
    if kind == "yarn":
        slowed, magnitude = _yarn_blend(rope, dim), _yarn_magnitude(rope)
    elif kind == "llama3":
        slowed = _llama3_blend(rope, plain)
    blended = (f * (1 - part + part / factor) for f, part in zip(plain, slowed, strict=True))
    return Rope(tuple(blended), max_model_len or limit, magnitude)


def without_rope(config: HFConfig, max_model_len: int | None) -> Rope:
    """For attention that turns nothing."""
    limit = config.get_int("max_position_embeddings")
    if max_model_len and max_model_len > limit:
        raise ConfigError(
            f"--max-model-len {max_model_len} is more than the {limit} positions that this model "
            "has. Lower it, or raise max_position_embeddings with --hf-overrides."
        )
    return Rope((), max_model_len or limit)


def softmax_gain(config: HFConfig) -> float:
    """What latent attention's scale gains under YaRN, so that it reaches unturned channels too."""
    rope = _parameters(config)
    if rope.get_choice("rope_type", KINDS) == "default":
        return 1.0
    return _yarn_gain(rope.get_positive("factor"), rope.get_float("mscale_all_dim", 0)) ** 2


def _parameters(config: HFConfig) -> HFConfig:
    """`rope_parameters`, filled in from the keys beside it."""
    rope, trained = config.section("rope_parameters"), config.get_int("max_position_embeddings")
    name = "original_max_position_embeddings"
    original = rope.get_int(name, config.get_int(name, trained))
    defaults = {"rope_type": "default", "rope_theta": config.values["rope_theta"], name: original}
    if rope.values.get("rope_type") == "yarn":
        defaults["factor"] = trained / original
    given = {key: value for key, value in rope.values.items() if value is not None}
    return HFConfig(defaults | given, rope.prefix)


def _rotary_dim(config: HFConfig, rope: HFConfig, head_dim: int) -> int:
    name = "partial_rotary_factor"
    source = rope if rope.has(name) else config
    if source.has(name):
        dim = int(head_dim * source.get_positive(name))
    else:
        name = "rotary_dim" if config.has("rotary_dim") else "head_dim"
        dim = config.get_int("rotary_dim", head_dim)
    if dim % 2 or not 0 < dim <= head_dim:
        source.reject(name, f"such that an even number of a head's {head_dim} channels is turned")
    return dim


def _longest_context(rope: HFConfig, trained: int) -> int:
    kind = rope.get_choice("rope_type", KINDS)
    if kind in ("default", "llama3"):
        return trained
    base = rope.get_int("original_max_position_embeddings") if kind == "yarn" else trained
    return max(trained, int(base * rope.get_positive("factor")))


def _yarn_blend(rope: HFConfig, dim: int) -> list[float]:
    original, theta = (
        rope.get_int("original_max_position_embeddings"),
        rope.get_positive("rope_theta"),
    )

    def pair_that_turns(times: float) -> float:
        return dim / 2 * math.log(original / (2 * math.pi * times), theta)

    first = pair_that_turns(rope.get_float("beta_fast", 0) or 32)
    last = pair_that_turns(rope.get_float("beta_slow", 0) or 1)
    if rope.get_bool("truncate") or not rope.has("truncate"):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dim - 1)
    return [_ramp(pair, first, last) for pair in range(dim // 2)]


def _yarn_magnitude(rope: HFConfig) -> float:
    factor = rope.get_positive("factor")
    turned, whole = rope.get_float("mscale", 0), rope.get_float("mscale_all_dim", 0)
    if turned and whole:
        magnitude = _yarn_gain(factor, turned) / _yarn_gain(factor, whole)
    else:
        magnitude = _yarn_gain(factor, 1.0)
    return rope.get_positive("attention_factor", magnitude)


def _yarn_gain(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _llama3_blend(rope: HFConfig, frequencies: list[float]) -> list[float]:
    original = rope.get_int("original_max_position_embeddings")
    low, high = rope.get_positive("low_freq_factor"), rope.get_positive("high_freq_factor")
    return [1 - _ramp(original * f / (2 * math.pi), low, high) for f in frequencies]


def _ramp(x: float, start: float, stop: float) -> float:
    return min(max((x - start) / (stop - start or 0.001), 0), 1)
