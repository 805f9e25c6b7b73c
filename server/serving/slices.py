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

    def array(self, items: Iterable[Any], length: int, weight: int = 1) -> Any:
        """A JSON array of `length` items, each of about `weight` numbers and strings."""
        batch = max(_BATCH_VALUES // weight, 1)
        return list(items) if length <= batch else self._defer(self._array(iter(items), batch))

    def objects(self, build: Callable[[Any], Any], sources: Sequence[Any]) -> Any:
        """A JSON array whose items are built one at a time. They may hold placeholders."""
        return self.array(map(build, sources), len(sources), _BATCH_VALUES)

    def ids(self, token_ids: Sequence[int]) -> Any:
        return self.array(token_ids, len(token_ids))

    def text(self, *parts: str) -> str:
        """A JSON string of the parts, joined."""
        if sum(map(len, parts)) <= _BATCH_CHARACTERS:
            return "".join(parts)
        return self._defer(_string(parts))

    def expand(self, encoded: str) -> Iterator[str]:
        """Yield encoded JSON or SSE events in pieces, with the values in place of placeholders."""
        for index, part in enumerate(_PLACEHOLDER.split(encoded) if self._values else [encoded]):
            if index % 2:
                yield from self._values.pop(part)
            else:
                yield part

    def clear(self) -> None:
        self._values.clear()

    def _defer(self, pieces: Iterator[str]) -> str:
        key = str(next(self._keys))
        self._values[key] = pieces
        return f"{_MARK}:{key}"

    def _array(self, items: Iterator[Any], batch: int) -> Iterator[str]:
        separator = "["
        while some := list(itertools.islice(items, batch)):
            yield from self.expand(separator + to_json(some)[1:-1])
            separator = ","
        yield "]"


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
