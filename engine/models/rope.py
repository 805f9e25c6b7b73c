"""Computes RoPE's frequencies for each `rope_type`, and the longest context that it allows."""

import functools
import logging
import math
import os
from collections.abc import Mapping
from typing import Any

from nibble.engine.errors import CheckpointError, ConfigError
from nibble.engine.layers.architecture import Rope
from nibble.engine.models.hf_config import HFConfig

logger = logging.getLogger(__name__)

ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3", "proportional")
# More can only be a mistake, and listing the frequencies would take minutes.
_MAX_HEAD_DIM = 65_536
_ALLOW_LONG = ("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN")


def read_rope(config: HFConfig, head_dim: int, max_model_len: int | None) -> Rope:
    """Read RoPE's settings. `max_model_len` is the context that the user asked for, if any."""
    if head_dim > _MAX_HEAD_DIM:
        raise CheckpointError(
            f"config.json gives attention's heads {head_dim} channels, but the limit is "
            f"{_MAX_HEAD_DIM}: check head_dim, qk_rope_head_dim and hidden_size"
        )
    rope, trained = _parameters(config), config.get_int("max_position_embeddings")
    rope_type, theta = rope.get_choice("rope_type", ROPE_TYPES), rope.get_positive("rope_theta")
    if theta <= 1:
        rope.reject("rope_theta", "a number above 1")
    dim = _rotary_dim(config, rope, head_dim)
    limit = _longest_context(rope, trained)
    _check_length(max_model_len, limit, "give the model a rope scaling")
    if rope_type == "proportional":
        # The pairs span the whole head, and all but the fastest stand still.
        factor, channels = rope.get_positive("factor", 1.0), range(0, head_dim, 2)
        spans = (theta ** (-at / head_dim) / factor if at < dim else 0.0 for at in channels)
        return Rope(tuple(spans), max_model_len or limit)
    if rope_type == "dynamic":
        # Cached keys cannot be rotated again, so the base is fixed by the context that is served.
        max_model_len, factor = max_model_len or trained, rope.get_positive("factor")
        stretch = factor * max(max_model_len, trained) / trained - factor + 1
        theta *= stretch ** (dim / max(dim - 2, 1))
    inv_freqs = [theta ** (-channel / dim) for channel in range(0, dim, 2)]
    factor = 1.0 if rope_type in ("default", "dynamic") else rope.get_positive("factor")
    # A frequency is divided by `factor` where its interpolation is 1, and kept where it is 0.
    interpolation, attention_factor = [1.0] * len(inv_freqs), 1.0
    if rope_type == "yarn":
        interpolation, attention_factor = _yarn_ramp(rope, dim), _yarn_attention_factor(rope)
    elif rope_type == "llama3":
        interpolation = _llama3_ramp(rope, inv_freqs)
    scaled = (
        f * (1 - ramp + ramp / factor) for f, ramp in zip(inv_freqs, interpolation, strict=True)
    )
    return Rope(tuple(scaled), max_model_len or limit, attention_factor)


def for_layer_type(config: HFConfig, layer_type: str, default: Mapping[str, Any]) -> HFConfig:
    """Return the config with one layer type's RoPE settings as its only ones, for `read_rope`.

    They are that type's section of `rope_parameters`. Without one, they are the settings given for
    all layers, and otherwise `default`.
    """
    rope = config.section("rope_parameters")
    own = rope.section(layer_type).values
    if own and rope.values.get("rope_type", "default") not in ("default", own.get("rope_type")):
        _warn_once(
            f"The rope scaling given for all layers does not apply to {layer_type} layers, "
            f"which follow rope_parameters.{layer_type}."
        )
    chosen = dict(own or (rope.values if rope.has("rope_theta") else {**default, **rope.values}))
    if rope.has(share := "partial_rotary_factor"):
        chosen.setdefault(share, rope.values[share])
    if "type" in chosen:
        chosen.setdefault("rope_type", chosen["type"])
    return with_rope(config, chosen)


def with_rope(config: HFConfig, parameters: Mapping[str, Any]) -> HFConfig:
    """Return the config with other `rope_parameters`, which alone say how much is rotated."""
    return config.with_values(rope_parameters=parameters, partial_rotary_factor=None)


def without_rope(config: HFConfig, max_model_len: int | None) -> Rope:
    """A `Rope` with no frequencies, which only carries the context length."""
    limit = config.get_int("max_position_embeddings")
    _check_length(max_model_len, limit, "raise max_position_embeddings")
    return Rope((), max_model_len or limit)


def _check_length(max_model_len: int | None, limit: int, fix: str) -> None:
    """Refuse a context beyond the model's own, unless the environment allows it."""
    if not max_model_len or max_model_len <= limit:
        return
    problem = f"--max-model-len {max_model_len} is more than the {limit} positions of this model."
    if not any(os.environ.get(name, "").strip().lower() in ("1", "true") for name in _ALLOW_LONG):
        raise ConfigError(
            f"{problem} Lower it, {fix} with --hf-overrides, or set {_ALLOW_LONG[0]}=1."
        )
    _warn_once(f"{problem} Its output beyond them may be poor.")


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)


def softmax_scale_factor(config: HFConfig) -> float:
    """YaRN's factor on latent attention's softmax scale, which also covers unrotated channels."""
    rope = _parameters(config)
    if rope.get_choice("rope_type", ROPE_TYPES) == "default":
        return 1.0
    return _yarn_mscale(rope.get_positive("factor"), rope.get_float("mscale_all_dim", 0)) ** 2


def _parameters(config: HFConfig) -> HFConfig:
    """The `rope_parameters` section, with defaults from the top-level keys."""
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
        source.reject(name, f"such that an even number of a head's {head_dim} channels is rotated")
    return dim


def _longest_context(rope: HFConfig, trained: int) -> int:
    rope_type = rope.get_choice("rope_type", ROPE_TYPES)
    if rope_type in ("default", "llama3", "proportional"):
        return trained
    base = rope.get_int("original_max_position_embeddings") if rope_type == "yarn" else trained
    return max(trained, int(base * rope.get_positive("factor")))


def _yarn_ramp(rope: HFConfig, dim: int) -> list[float]:
    """YaRN's interpolation for each pair of channels, from 0 (fastest pairs) to 1 (slowest)."""
    original = rope.get_int("original_max_position_embeddings")
    theta = rope.get_positive("rope_theta")

    def correction_dim(num_rotations: float) -> float:
        return dim / 2 * math.log(original / (2 * math.pi * num_rotations), theta)

    first = correction_dim(rope.get_float("beta_fast", 0) or 32)
    last = correction_dim(rope.get_float("beta_slow", 0) or 1)
    if rope.get_bool("truncate") or not rope.has("truncate"):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dim - 1)
    return [_ramp(pair, first, last) for pair in range(dim // 2)]


def _yarn_attention_factor(rope: HFConfig) -> float:
    factor = rope.get_positive("factor")
    mscale, mscale_all_dim = rope.get_float("mscale", 0), rope.get_float("mscale_all_dim", 0)
    if mscale and mscale_all_dim:
        attention_factor = _yarn_mscale(factor, mscale) / _yarn_mscale(factor, mscale_all_dim)
    else:
        attention_factor = _yarn_mscale(factor, 1.0)
    return rope.get_positive("attention_factor", attention_factor)


def _yarn_mscale(factor: float, mscale: float) -> float:
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def _llama3_ramp(rope: HFConfig, frequencies: list[float]) -> list[float]:
    original = rope.get_int("original_max_position_embeddings")
    low, high = rope.get_positive("low_freq_factor"), rope.get_positive("high_freq_factor")
    return [1 - _ramp(original * f / (2 * math.pi), low, high) for f in frequencies]


def _ramp(x: float, start: float, stop: float) -> float:
    return min(max((x - start) / (stop - start or 0.001), 0), 1)
