"""Parses the values of flags, and the YAML files that --config names."""

import argparse
import json
import logging
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from nibble.configs.presets import presets
from nibble.engine.errors import ConfigError

_SCALES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


def size(text: str) -> int:
    """Parse a count of at least 1. As in vLLM, 32k is 32,000 and 32K is 32,768."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG]?)", text.strip().replace("_", ""))
    value = round(float(match[1]) * _SCALES[match[2]]) if match else 0
    if not match or value < 1 or ("." in text and not match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive count such as 4096 or 32K")
    return value


def size_or_auto(text: str) -> int | None:
    return None if text.lower() in ("-1", "auto", "none") else size(text)


def between(low: float, high: float = math.inf, kind: type = int) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            wanted = "a whole number" if kind is int else "a number"
            raise argparse.ArgumentTypeError(f"must be {wanted}, not {text!r}") from None
        if not low <= value <= high:
            bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
            raise argparse.ArgumentTypeError(f"must be {bounds}, not {text}")
        return value

    return number


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object")
    return value


def json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def strings(text: str) -> list[str]:
    """Parse a JSON list of strings, or one string."""
    return [str(item) for item in json.loads(text)] if text.startswith("[") else [text]


def comma_separated(text: str) -> list[str]:
    """Parse `a,b`, or the JSON list that a config file's list becomes."""
    return [item.strip() for part in strings(text) for item in part.split(",") if item.strip()]


def log_level(text: str) -> str:
    if not logging.getLevelNamesMapping().get(text.upper()):
        raise argparse.ArgumentTypeError("use DEBUG, INFO, WARNING or ERROR")
    return text.upper()


def read_config_file(name: str) -> dict[str, Any]:
    """Read a YAML file, or the preset of that name, into a mapping from flags to values."""
    path = Path(os.path.expanduser(name))
    if not path.exists():
        if name.removesuffix(".yaml") not in presets():
            raise ConfigError(
                f"--config {name}: there is no such file or preset. "
                f"The presets are {', '.join(presets())}."
            )
        path = presets()[name.removesuffix(".yaml")]
    try:
        content = path.read_bytes()  # Given bytes, YAML honours a byte order mark.
        options = yaml.safe_load(content) or {}
        as_written = yaml.load(content, yaml.BaseLoader)
    except (OSError, yaml.YAMLError) as error:
        raise ConfigError(f"--config {name} cannot be read: {error}") from None
    if not isinstance(options, dict):
        raise ConfigError(f"--config {name} must hold lines such as `max-model-len: 8192`.")
    # Scalars stay as they were written. YAML would read the revision 0123 as 83, and 3.10 as 3.1.
    for key, value in options.items():
        if not isinstance(value, bool | dict | None):
            options[key] = as_written.get(key, value)
    return {"--" + str(key).lstrip("-").replace("_", "-"): value for key, value in options.items()}
