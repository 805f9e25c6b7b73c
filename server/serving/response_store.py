"""Keeps the Responses API's finished responses in memory, for later requests to refer to."""

import json
import threading
from typing import Any, Literal

from cachetools import LRUCache

Json = dict[str, Any]
Kind = Literal["response", "conversation", "item"]

_ENTRY_OVERHEAD_BYTES = 512  # the key and the cache's own bookkeeping


class Entries:
    """An LRU cache of bytes, bounded in bytes. Any thread may use it."""

    def __init__(self, max_bytes: int) -> None:
        self._cache = LRUCache[bytes, bytes](max_bytes, getsizeof=_size)
        self._lock = threading.Lock()

    def put(self, entries: dict[bytes, bytes]) -> None:
        with self._lock:
            for key, value in entries.items():
                if _size(value) <= self._cache.maxsize:
                    self._cache[key] = value

    def get(self, key: bytes) -> bytes | None:
        with self._lock:
            return self._cache.get(key)

    def pop(self, keys: list[bytes]) -> list[bytes | None]:
        with self._lock:
            return [self._cache.pop(key, None) for key in keys]


class ResponseStore:
    """Keeps JSON in `entries`, which are its own unless several API servers share them.

    A response is stored as independent entries: its body, each output item, and the whole
    conversation that ends with it. So a chain of responses needs only its latest link to go on,
    and a client that refers to old items does not keep their conversations alive.
    """

    def __init__(self, max_bytes: int, entries: Entries | None = None) -> None:
        self._max_bytes, self._entries = max_bytes, entries or Entries(max_bytes)

    def can_hold(self, items: list[Json]) -> bool:
        return _size(_encode(items)) <= self._max_bytes

    def add(self, response: Json, input_items: list[Json]) -> None:
        output = response["output"]
        entries: dict[bytes, Any] = {_key("item", item["id"]): item for item in output}
        entries[_key("response", response["id"])] = response
        entries[_key("conversation", response["id"])] = input_items + output
        self._entries.put({key: _encode(value) for key, value in entries.items()})

    def get(self, kind: Kind, id_: str) -> bytes | None:
        return self._entries.get(_key(kind, id_))

    def delete(self, response_id: str) -> bool:
        """Drop a response, with its items and its conversation. Returns whether it was there."""
        keys = [_key("conversation", response_id), _key("response", response_id)]
        conversation, response = self._entries.pop(keys)
        items = json.loads(response)["output"] if response else []
        self._entries.pop([_key("item", item["id"]) for item in items])
        return bool(response or conversation)


def _key(kind: Kind, id_: str) -> bytes:
    return f"{kind} {id_}".encode(errors="surrogatepass")


def _encode(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def _size(value: bytes) -> int:
    return len(value) + _ENTRY_OVERHEAD_BYTES
