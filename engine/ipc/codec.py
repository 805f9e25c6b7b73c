"""Serializes dataclasses as msgpack. Only registered classes are decoded; nothing is pickled."""

import dataclasses
from typing import Any, TypeVar

import msgpack

T = TypeVar("T", bound=type)

_TAG = "@"
_CLASSES: dict[str, type] = {}


def message(cls: T) -> T:
    """Register a dataclass so that it can be sent. Its tuples arrive as lists."""
    if _CLASSES.setdefault(cls.__name__, cls) is not cls:
        raise TypeError(f"two messages are named {cls.__name__}")
    return cls


def encode(value: Any) -> bytes:
    return msgpack.packb(value, default=_flatten)


def decode(data: bytes) -> Any:
    return msgpack.unpackb(data, object_hook=_rebuild, strict_map_key=False)


def _flatten(value: Any) -> dict[str, Any]:
    kind = type(value)
    name = kind.__name__
    if _CLASSES.get(name) is not kind:
        raise TypeError(f"{name} is not a message")
    return {_TAG: [name, *(getattr(value, field.name) for field in dataclasses.fields(value))]}


def _rebuild(mapping: dict[Any, Any]) -> Any:
    if _TAG not in mapping:
        return mapping
    name, *values = mapping[_TAG]
    return _CLASSES[name](*values)
