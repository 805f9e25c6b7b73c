"""The forms that flags' values take in launch scripts, and options files as a list of flags."""

import argparse
import json
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import yaml

from nibble.configs.presets import presets
from nibble.engine.errors import ConfigError

_SCALES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


def size(text: str) -> int:
    """A count of at least 1. As in vLLM, 32k is 32,000 and 32K is 32,768."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG]?)", text.strip().replace("_", ""))
    value = round(float(match[1]) * _SCALES[match[2]]) if match else 0
    if not match or value < 1 or ("." in text and not match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive count such as 4096 or 32K")
    return value


def size_or_auto(text: str) -> int | None:
    return None if text.lower() in ("-1", "auto", "none") else size(text)


def between(low: float, high: float = math.inf, kind: type = int) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        value = kind(text)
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


def strings(text: str) -> list[str]:
    """A JSON list of strings, or one string."""
    return [str(item) for item in json.loads(text)] if text.startswith("[") else [text]


def respell(arguments: Sequence[str]) -> list[str]:
    """vLLM's other spellings in argparse's: --max_model_len, -O3 and --hf-overrides.a.b=1."""
    plain: list[str] = []
    dotted: dict[str, dict[str, Any]] = {}
    remaining = iter(arguments)
    for argument in remaining:
        if match := re.fullmatch(r"(--?[A-Za-z][\w-]*)\.([\w.+-]+)(?:=(.*))?", argument, re.S):
            *path, key = match[2].split(".")
            target = dotted.setdefault(match[1].replace("_", "-"), {})
            for step in path:
                if not isinstance(target.get(step), dict):
                    target[step] = {}
                target = target[step]
            target[key] = _json_or_text(next(remaining, "") if match[3] is None else match[3])
        elif match := re.fullmatch(r"(--[\w-]+)(=.*)?", argument, re.S):
            plain.append(match[1].replace("_", "-") + (match[2] or ""))
        elif match := re.fullmatch(r"-O(\d)", argument):
            plain.append(f"--optimization-level={match[1]}")
        else:
            plain.append(argument)
    return plain + [f"{flag}={json.dumps(value)}" for flag, value in dotted.items()]


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def read_options(name: str) -> dict[str, Any]:
    """A YAML file, or a preset of that name, as flags and their values."""
    path = Path(name).expanduser()
    if not path.exists():
        if name.removesuffix(".yaml") not in presets():
            raise ConfigError(
                f"--config {name}: there is no such file or preset. "
                f"The presets are {', '.join(presets())}."
            )
        path = presets()[name.removesuffix(".yaml")]
    try:
        content = path.read_bytes()  # from bytes, YAML honours any BOM
        options = yaml.safe_load(content) or {}
        as_written = yaml.load(content, yaml.BaseLoader)
    except (OSError, yaml.YAMLError) as error:
        raise ConfigError(f"--config {name} cannot be read: {error}") from None
    if not isinstance(options, dict):
        raise ConfigError(f"--config {name} must hold lines such as `max-model-len: 8192`.")
    for key, value in options.items():  # or the revision 0123 would be 83, and the name 3.10 be 3.1
        if not isinstance(value, bool | dict | None):
            options[key] = as_written.get(key, value)
    return {"--" + str(key).lstrip("-").replace("_", "-"): value for key, value in options.items()}


def as_arguments(parser: argparse.ArgumentParser, options: dict[str, Any]) -> list[str]:
    """What one would type to give these options."""
    arguments = []
    for flag, value in options.items():
        action = parser._option_string_actions.get(flag)
        if value is None:
            continue
        if action is not None and action.nargs in (0, "?", "*") and isinstance(value, bool):
            negated = (
                flag.replace("--no-", "--") if flag.startswith("--no-") else f"--no-{flag[2:]}"
            )
            if value or negated in parser._option_string_actions:
                arguments.append(flag if value else negated)
        elif action is not None and action.nargs in ("+", "*") and isinstance(value, list):
            arguments += [flag, *map(str, value)] if value else []
        elif isinstance(value, dict | list):
            arguments.append(f"{flag}={json.dumps(value, default=str)}")
        else:
            arguments.append(f"{flag}={value}")
    return arguments
