"""Rotary frequencies under each kind of scaling, and the context that each allows."""

import math

from nibble.engine.errors import ConfigError
from nibble.engine.layers.architecture import Rope
from nibble.engine.models.hf_config import Keys

KINDS = ("default", "linear", "dynamic", "yarn", "llama3")


def read_rope(keys: Keys, head_dim: int, context: int | None) -> Rope:
    """`context` is the one that the user asked for, if any."""
    rope, trained = _parameters(keys), keys.count("max_position_embeddings")
    kind, theta = rope.choice("rope_type", KINDS), rope.positive("rope_theta")
    if theta <= 1:
        rope.refuse("rope_theta", "a number above 1")
    dim = _rotary_dim(keys, rope, head_dim)
    limit = _longest_context(rope, trained)
    if context and context > limit:
        raise ConfigError(
            f"--max-model-len {context} is more than the {limit} positions that this model has. "
            "Lower it, or give the model a rope scaling with --hf-overrides."
        )
    if kind == "dynamic":
        # Cached keys cannot be turned again, so the base is fixed by the context that is served.
        context, factor = context or trained, rope.positive("factor")
        stretch = factor * max(context, trained) / trained - factor + 1
        theta *= stretch ** (dim / max(dim - 2, 1))
    plain = [theta ** (-channel / dim) for channel in range(0, dim, 2)]
    factor = 1.0 if kind in ("default", "dynamic") else rope.positive("factor")
    # Each pair is slowed by `factor`, left as it is, or given a blend of the two.
    slowed, magnitude = [1.0] * len(plain), 1.0
    if kind == "yarn":
        slowed, magnitude = _yarn_blend(rope, dim), _yarn_magnitude(rope)
    elif kind == "llama3":
        slowed = _llama3_blend(rope, plain)
    blended = (f * (1 - part + part / factor) for f, part in zip(plain, slowed, strict=True))
    return Rope(tuple(blended), context or limit, magnitude)


def without_rope(keys: Keys, context: int | None) -> Rope:
    """For attention that turns nothing."""
    limit = keys.count("max_position_embeddings")
    if context and context > limit:
        raise ConfigError(
            f"--max-model-len {context} is more than the {limit} positions that this model has. "
            "Lower it, or raise max_position_embeddings with --hf-overrides."
        )
    return Rope((), context or limit)


def softmax_gain(keys: Keys) -> float:
    """What latent attention's scale gains under YaRN, so that it reaches unturned channels too."""
    rope = _parameters(keys)
    if rope.choice("rope_type", KINDS) == "default":
        return 1.0
    return _yarn_gain(rope.positive("factor"), rope.number("mscale_all_dim", 0)) ** 2


def _parameters(keys: Keys) -> Keys:
    """`rope_parameters`, filled in from the keys beside it."""
    rope, trained = keys.section("rope_parameters"), keys.count("max_position_embeddings")
    name = "original_max_position_embeddings"
    original = rope.count(name, keys.count(name, trained))
    defaults = {"rope_type": "default", "rope_theta": keys.values["rope_theta"], name: original}
    if rope.values.get("rope_type") == "yarn":
        defaults["factor"] = trained / original
    given = {key: value for key, value in rope.values.items() if value is not None}
    return Keys(defaults | given, rope.prefix)


def _rotary_dim(keys: Keys, rope: Keys, head_dim: int) -> int:
    name = "partial_rotary_factor"
    source = rope if rope.has(name) else keys
    if source.has(name):
        dim = int(head_dim * source.positive(name))
    else:
        name = "rotary_dim" if keys.has("rotary_dim") else "head_dim"
        dim = keys.count("rotary_dim", head_dim)
    if dim % 2 or not 0 < dim <= head_dim:
        source.refuse(name, f"such that an even number of a head's {head_dim} channels is turned")
    return dim


def _longest_context(rope: Keys, trained: int) -> int:
    kind = rope.choice("rope_type", KINDS)
    if kind in ("default", "llama3"):
        return trained
    base = rope.count("original_max_position_embeddings") if kind == "yarn" else trained
    return max(trained, int(base * rope.positive("factor")))


def _yarn_blend(rope: Keys, dim: int) -> list[float]:
    original, theta = rope.count("original_max_position_embeddings"), rope.positive("rope_theta")

    def pair_that_turns(times: float) -> float:
        return dim / 2 * math.log(original / (2 * math.pi * times), theta)

    first = pair_that_turns(rope.number("beta_fast", 0) or 32)
    last = pair_that_turns(rope.number("beta_slow", 0) or 1)
    if rope.flag("truncate") or not rope.has("truncate"):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dim - 1)
    return [_ramp(pair, first, last) for pair in range(dim // 2)]


def _yarn_magnitude(rope: Keys) -> float:
    factor = rope.positive("factor")
    turned, whole = rope.number("mscale", 0), rope.number("mscale_all_dim", 0)
    if turned and whole:
        magnitude = _yarn_gain(factor, turned) / _yarn_gain(factor, whole)
    else:
        magnitude = _yarn_gain(factor, 1.0)
    return rope.positive("attention_factor", magnitude)


def _yarn_gain(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _llama3_blend(rope: Keys, frequencies: list[float]) -> list[float]:
    original = rope.count("original_max_position_embeddings")
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    return [1 - _ramp(original * f / (2 * math.pi), low, high) for f in frequencies]


def _ramp(x: float, start: float, stop: float) -> float:
    return min(max((x - start) / (stop - start or 0.001), 0), 1)
