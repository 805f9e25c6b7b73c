"""Reads flags with argparse, in all the spellings that vLLM accepts."""

import argparse
import difflib
import json
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from nibble.server.cli.flag_values import json_or_text

_DOTTED = re.compile(r"(--?[A-Za-z][\w-]*)\.([\w.+-]+)(?:=(.*))?", re.DOTALL)


class FlagTable:
    """An argument parser, with a table of its flags by every name that they have.

    The flags in `last_choices` never make the abbreviation of another flag ambiguous.
    """

    def __init__(self, parser: argparse.ArgumentParser, last_choices: Collection[str] = ()) -> None:
        self._parser, self._last_choices = parser, last_choices
        self.actions: dict[str, argparse.Action] = {}
        self._first_choices: list[str] = []  # the flags that an abbreviation is matched with first

    def group(self, title: str, last_choice: bool = False) -> Callable[..., None]:
        """Start a section of the help, and return its `add_argument`.

        With `last_choice`, all its flags count as `last_choices`.
        """
        section = self._parser.add_argument_group(title)

        def add_argument(*names: str, **how: Any) -> None:
            action = section.add_argument(*names, **how)
            self.actions |= dict.fromkeys(action.option_strings, action)
            if not (last_choice or names[0] in self._last_choices):
                self._first_choices += action.option_strings

        return add_argument

    def read(self, arguments: Sequence[str], under: dict[str, Any]) -> dict[str, Any]:
        """Return the values of the given flags by destination, laid over those of `under`.

        A dotted flag, such as --hf-overrides.a.b=1, sets one key and keeps the flag's other keys.
        """
        plain, dotted = [], []
        remaining = iter(arguments)
        for argument in remaining:
            if match := _DOTTED.fullmatch(argument):
                value = json_or_text(next(remaining, "") if match[3] is None else match[3])
                for key in reversed(match[2].split(".")):
                    value = {key: value}
                dotted.append(f"{match[1]}={json.dumps(value)}")
            else:
                plain.append(argument)
        given = under | self._parse(plain)
        for argument in dotted:
            given = _merge(given, self._parse([argument]))
        return given

    def as_arguments(self, options: dict[str, Any]) -> list[str]:
        """Convert a config file's options to the command line that means the same."""
        arguments = []
        for flag, value in options.items():
            nargs = self.actions[flag].nargs if flag in self.actions else None
            if value is None:
                continue
            if nargs in (0, "?", "*") and isinstance(value, bool):
                negated = f"--{flag[5:]}" if flag.startswith("--no-") else f"--no-{flag[2:]}"
                if value or negated in self.actions:
                    arguments.append(flag if value else negated)
            elif nargs in ("+", "*") and isinstance(value, list):
                arguments += [flag, *map(str, value)] if value else []
            elif isinstance(value, dict | list):
                arguments.append(f"{flag}={json.dumps(value, default=str)}")
            else:
                arguments.append(f"{flag}={value}")
        return arguments

    def _parse(self, arguments: Sequence[str]) -> dict[str, Any]:
        namespace, unknown = self._parser.parse_known_args(list(map(self.normalize, arguments)))
        if unknown:
            flag = unknown[0].partition("=")[0]
            close = difflib.get_close_matches(flag, self.actions, n=1, cutoff=0.8)
            hint = f"; did you mean {close[0]}?" if close else ""
            self._parser.error(f"unknown argument {flag}{hint}")
        given = vars(namespace)
        if model := given.pop("model_tag", None):
            given["model"] = model
        return given

    def normalize(self, argument: str) -> str:
        """Convert --max_model_len, -O3, --disable-X and abbreviations to names in the table."""
        if match := re.fullmatch(r"-O(\d)", argument):
            return f"--optimization-level={match[1]}"
        if not (match := re.fullmatch(r"(--[\w-]+)(=.*)?", argument, re.DOTALL)):
            return argument
        name, value = match[1].replace("_", "-"), match[2] or ""
        if name in self.actions:
            return name + value
        for verb, opposite in (("--disable-", "--no-enable-"), ("--enable-", "--no-disable-")):
            negation = opposite + name.removeprefix(verb)
            if name.startswith(verb) and negation in self.actions:
                return negation + value
        longer = [flag for flag in self._first_choices if flag.startswith(name)]
        return (longer[0] if len(longer) == 1 else name) + value


def _merge(under: Any, over: Any) -> Any:
    if isinstance(under, dict) and isinstance(over, dict):
        return under | {key: _merge(under.get(key), value) for key, value in over.items()}
    return over
