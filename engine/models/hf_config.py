"""Validated access to the keys of a Hugging Face config.json."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from nibble.engine.errors import CheckpointError


class HFConfig:
    """A config.json, or a section of one. A getter raises an error that names the bad key.

    A key that is absent takes the family's default (`with_defaults`). A key that is null takes the
    getter's default instead, which is how a config turns a feature off.
    """

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self.values, self.prefix = values, prefix

    def with_defaults(self, defaults: Mapping[str, Any]) -> "HFConfig":
        return HFConfig({**defaults, **self.values}, self.prefix)

    def with_values(self, **values: Any) -> "HFConfig":
        return HFConfig({**self.values, **values}, self.prefix)

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def resolve_alias(self, *keys: str) -> str:
        """The first of these keys that is set, or else the last. List one with a default last."""
        return next((key for key in keys if self.has(key)), keys[-1])

    def get_int(self, key: str, default: int | None = None, minimum: int = 1) -> int:
        value = self._get(key, default)
        if not (_is_number(value) and value == int(value) and value >= minimum):
            self.reject(key, f"a whole number of at least {minimum}")
        return int(value)

    def get_float(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if not (_is_number(value) and value >= 0):
            self.reject(key, "a number that is not negative")
        return float(value)

    def get_positive(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if not (_is_number(value) and value > 0):
            self.reject(key, "a number above 0")
        return float(value)

    def get_bool(self, key: str) -> bool:
        value = self._get(key, False)
        if value not in (True, False):
            self.reject(key, "true or false")
        return bool(value)

    def get_choice(self, key: str, allowed: Sequence[str], default: str | None = None) -> str:
        value = self._get(key, default)
        if value not in allowed:
            self.reject(key, f"one that Nibble supports: {', '.join(allowed)}")
        return value

    def get_list(self, key: str, kind: type) -> list[Any]:
        value = self._get(key, [])
        if not (isinstance(value, list) and all(type(item) is kind for item in value)):
            self.reject(key, f"a list of {kind.__name__}")
        return value

    def for_layer(self, key: str, index: int) -> "HFConfig":
        """Return the config with one layer's item in place of `key`, if that is a list."""
        value = self.values.get(key)
        if not isinstance(value, list):
            return self
        if index >= len(value):
            self.reject(key, f"a list with an item for each of at least {index + 1} layers")
        return self.with_values(**{key: value[index]})

    def require(self, key: str, supported: Any) -> None:
        """Refuse a variant that Nibble does not build, which would be wrong in silence."""
        if self.has(key) and self.values[key] != supported:
            self.reject(key, f"{str(supported).lower()}, the only kind that Nibble supports")

    def section(self, key: str) -> "HFConfig":
        value = self._get(key, {})
        if not isinstance(value, Mapping):
            self.reject(key, "an object")
        return HFConfig(value, f"{self.prefix}{key}.")

    def reject(self, key: str, wanted: str) -> NoReturn:
        """Raise an error that gives the key's value and what it must be."""
        found = json.dumps(self.values[key], default=str)[:200] if key in self.values else "missing"
        raise CheckpointError(f"config.json: {self.prefix}{key} is {found}, but must be {wanted}")

    def _get(self, key: str, default: Any) -> Any:
        return self.values[key] if self.has(key) else default


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)
