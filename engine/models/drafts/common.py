"""Readers for the keys that EAGLE-3 and the block drafters share."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from nibble.engine.errors import ConfigError
from nibble.engine.layers.architecture import Architecture
from nibble.engine.models.hf_config import HFConfig
from nibble.engine.models.registry import describe


def read_decoder(
    config: HFConfig, target: Architecture, overrides: Mapping[str, Any] | None = None
) -> Architecture:
    """Describe the draft's layers as their family would, and check that they suit the target."""
    decoder = describe({**config.values, **(overrides or {})})
    hidden_size = config.get_int("target_hidden_size", decoder.hidden_size)
    for what, own, wanted in [
        ("a vocabulary of", decoder.vocab_size, target.vocab_size),
        ("a hidden size of", hidden_size, target.hidden_size),
        ("a depth of", config.get_int("num_target_layers", len(target.layers)), len(target.layers)),
    ]:
        if own != wanted:
            raise ConfigError(f"the draft is for a model with {what} {own}, not {wanted}")
    # A draft serves the whole context, however short the texts were that it was trained on.
    return replace(decoder, rope=replace(decoder.rope, max_positions=target.rope.max_positions))


def read_taps(
    config: HFConfig, target: Architecture, default: Sequence[int] = ()
) -> tuple[int, ...]:
    """Read the ids of the tapped states. Tap k enters layer k, and so leaves layer k - 1."""
    key = config.resolve_alias(
        "eagle_aux_hidden_state_layer_ids", "aux_hidden_state_layer_ids", "layer_ids"
    )
    entering, leaving = config.get_list(key, int), config.get_list("target_layer_ids", int)
    taps = tuple(entering or [layer + 1 for layer in leaving] or default)
    if not taps:
        config.reject("target_layer_ids", "the layers of the model that the draft reads")
    if not all(0 <= tap <= len(target.layers) for tap in taps):
        raise ConfigError(
            f"the draft reads the inputs of layers {', '.join(map(str, taps))}, "
            f"but the model has {len(target.layers)} layers"
        )
    return taps


def read_head_size(config: HFConfig, target: Architecture) -> int:
    size = config.get_int("draft_vocab_size", target.vocab_size)
    if size > target.vocab_size:
        config.reject("draft_vocab_size", f"at most the model's vocabulary ({target.vocab_size})")
    return size


def require_defaults(config: HFConfig, defaults: Mapping[str, Any]) -> None:
    """Refuse a variant that Nibble does not build, which would draft badly in silence."""
    for key, value in defaults.items():
        config.require(key, value)
