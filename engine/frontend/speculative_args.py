"""Gathers the arguments that ask for speculation into one `speculative_config`.

Speculation never changes an answer, so a value that cannot work costs a warning, not the launch.
"""

import json
import os
from typing import Any

from nibble.engine.errors import ConfigError
from nibble.engine.speculative_config import DRAFT_FORMATS, KEYS, read_speculative_config

# vLLM's flags that each set one key.
SHORTHANDS = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
}
_SYNTHETIC = (
    "rejection_sample_method",
    "synthetic_acceptance_length",
    "synthetic_acceptance_rates",
)


def resolve_speculative_args(given: dict[str, Any]) -> list[str]:
    """Leave a `speculative_config` that works in `given`, or none. Return the warnings."""
    options = given.pop("speculative_config", {})
    shorthands = {key: given.pop(name) for name, key in SHORTHANDS.items() if name in given}
    if options == {} and not shorthands:
        return []
    try:
        options = _as_json_object(options) | _as_json_object(shorthands)
        ignored = _drop_ignored_keys(options, given.get("load_format") == "dummy")
        read_speculative_config(options)
    except ConfigError as error:
        return [f"--speculative-config is ignored, and the model served without it: {error}."]
    given["speculative_config"] = options
    return [f"--speculative-config: {key} is ignored: {why}." for key, why in ignored.items()]


def _as_json_object(value: Any) -> dict[str, Any]:
    """Convert a dict, which may hold paths, or JSON text. Keys may be spelt with dashes."""
    try:
        parsed = json.loads(
            value if isinstance(value, str) else json.dumps(value, default=os.fspath)
        )
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"{value!r:.200} is not JSON ({error})") from None
    if not isinstance(parsed, dict):
        raise ConfigError(f"{value!r:.200} is not a JSON object")
    return {key.replace("-", "_"): item for key, item in parsed.items() if item is not None}


def _drop_ignored_keys(options: dict[str, Any], random_weights: bool) -> dict[str, str]:
    """Remove the keys that will have no effect, and return the reason for each."""
    ignored = {key: "Nibble has no such setting" for key in options if key not in KEYS}
    if options.get("quantization", DRAFT_FORMATS[0]) not in DRAFT_FORMATS:
        ignored["quantization"] = (
            f"a draft is loaded as it is stored, or rounded to one of {', '.join(DRAFT_FORMATS)}"
        )
    sampling = options.get("rejection_sample_method", "standard")
    if not (sampling == "synthetic" and random_weights):
        why = "a draft is accepted only if it equals the model's own token"
        if sampling == "synthetic":
            why = "synthetic acceptance gives wrong text, so it needs --load-format dummy"
        ignored |= {key: why for key in _SYNTHETIC if options.get(key, "standard") != "standard"}
    for key in ignored:
        del options[key]
    return ignored
