"""Encodes a response a slice at a time, so that its size costs neither memory nor the GIL.

A response can be a thousand times larger than the data behind it: each of `n` choices repeats the
prompt, and a logprob takes 8 bytes in memory but 80 in JSON. So a route builds only the outline of
its JSON, with a placeholder for each large value. Those are encoded as the client reads.
"""

import itertools
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from nibble.server.serving.sse import to_json

SLICE_BYTES = 2**17
REPEATED_BYTES = 2**23

_BATCH_VALUES = 1024  # that one call of the encoder takes; it holds the GIL throughout
_BATCH_CHARACTERS = 2**15
_MARK = secrets.token_hex(16)  # no client's text can hold it
_PLACEHOLDER = re.compile(f'"{_MARK}:([0-9]+)"')


class DeferredJson:
    """One response's deferred values. Each method returns a small value itself, and a placeholder
    for a large one. A placeholder goes where the value would, and is expanded once."""

    def __init__(self) -> None:
        self._values: dict[str, Iterator[str]] = {}
        self._keys = itertools.count()
        self._repeated: tuple[object, list[str]] = None, []

    def array(self, items: Iterable[Any], length: int, weight: int = 1) -> Any:
        """A JSON array of `length` items, each of about `weight` numbers and strings."""
        batch = max(_BATCH_VALUES // weight, 1)
        return list(items) if length <= batch else self._defer(_array(_batches(items, batch)))

    def repeating_array(
        self, key: object, head: Iterable[Any], tail: Iterable[Any], length: int, weight: int
    ) -> Any:
        """An array of `head` and then `tail`, where the same `key` means the same head.

        The latest head is encoded only once, unless it is over REPEATED_BYTES or `key` is None.
        """
        batch = max(_BATCH_VALUES // weight, 1)
        if length <= batch:
            return [*head, *tail]
        start = _batches(head, batch)
        start = start if key is None else self._remembered(key, start)
        return self._defer(_array(itertools.chain(start, _batches(tail, batch))))

    def objects(self, build: Callable[[Any], Any], sources: Sequence[Any]) -> Any:
        """A JSON array whose items are built one at a time. They may hold placeholders."""
        if len(sources) == 1:
            return [build(sources[0])]
        return self._defer(self._expanded(_array(_batches(map(build, sources), 1))))

    def ids(self, token_ids: Sequence[int]) -> Any:
        return self.array(token_ids, len(token_ids))

    def text(self, *parts: str) -> str:
        """A JSON string of the parts, joined."""
        if sum(map(len, parts)) <= _BATCH_CHARACTERS:
            return "".join(parts)
        return self._defer(_string(parts))

    def value(self, value: Any) -> str:
        """Any JSON value without placeholders. This is slow, and for what is known to be huge."""
        return self._defer(_value(value))

    def expand(self, encoded: str) -> Iterator[str]:
        """Yield encoded JSON or SSE events in pieces, with the values in place of placeholders."""
        for index, part in enumerate(_PLACEHOLDER.split(encoded) if self._values else [encoded]):
            if index % 2:
                yield from self._values.pop(part)
            else:
                yield part

    def clear(self) -> None:
        self._values.clear()
        self._repeated = None, []

    def _defer(self, pieces: Iterator[str]) -> str:
        key = str(next(self._keys))
        self._values[key] = pieces
        return f"{_MARK}:{key}"

    def _expanded(self, pieces: Iterator[str]) -> Iterator[str]:
        for piece in pieces:
            yield from self.expand(piece)

    def _remembered(self, key: object, batches: Iterator[str]) -> Iterator[str]:
        if self._repeated[0] != key:
            self._repeated = key, []
        kept = self._repeated[1]
        if kept:
            yield from kept
            return
        seen, size = [], 0
        for piece in batches:
            if (size := size + len(piece)) <= REPEATED_BYTES:
                seen.append(piece)
            yield piece
        if size <= REPEATED_BYTES:
            kept += seen


def _batches(items: Iterable[Any], batch: int) -> Iterator[str]:
    """Encode the items `batch` at a time, without brackets."""
    remaining = iter(items)
    while some := list(itertools.islice(remaining, batch)):
        yield to_json(some)[1:-1]


def _array(batches: Iterator[str]) -> Iterator[str]:
    yield "["
    for index, batch in enumerate(batches):
        yield f",{batch}" if index else batch
    yield "]"


def _value(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield from _string([value])
    elif isinstance(value, dict) and value:
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else '{'}{to_json(key)}:"
            yield from _value(item)
        yield "}"
    elif isinstance(value, list) and value:
        for index, item in enumerate(value):
            yield "," if index else "["
            yield from _value(item)
        yield "]"
    else:
        yield to_json(value)


def _string(parts: Sequence[str]) -> Iterator[str]:
    yield '"'
    for part in parts:
        for start in range(0, len(part), _BATCH_CHARACTERS):
            yield to_json(part[start : start + _BATCH_CHARACTERS])[1:-1]
    yield '"'


def next_slice(pieces: Iterator[str]) -> tuple[bytes, bool]:
    """Return about SLICE_BYTES of the pieces, and whether there may be more."""
    taken, size = [], 0
    for piece in pieces:
        taken.append(piece)
        if (size := size + len(piece)) >= SLICE_BYTES:
            break
    return "".join(taken).encode(), size >= SLICE_BYTES
