"""Keeps the Responses API's finished responses in memory, for later requests to refer to."""

import json
import threading
from typing import Any, Literal

from cachetools import LRUCache

Json = dict[str, Any]
Kind = Literal["response", "conversation", "item"]

_ENTRY_OVERHEAD_BYTES = 512  # the key and the cache's own bookkeeping


class ResponseStore:
    """An LRU cache of JSON, bounded in bytes. Any thread may use it.

    A response is stored as independent entries: its body, each output item, and the whole
    conversation that ends with it. So a chain of responses needs only its latest link to go on,
    and a client that refers to old items does not keep their conversations alive.
    """

    def __init__(self, max_bytes: int) -> None:
        self._entries = LRUCache[tuple[Kind, str], bytes](max_bytes, getsizeof=_size)
        self._lock = threading.Lock()

    def can_hold(self, items: list[Json]) -> bool:
        return _size(_encode(items)) <= self._entries.maxsize

    def add(self, response: Json, input_items: list[Json]) -> None:
        output = response["output"]
        entries: dict[tuple[Kind, str], Any] = {("item", item["id"]): item for item in output}
        entries["response", response["id"]] = response
        entries["conversation", response["id"]] = input_items + output
        encoded = {key: _encode(value) for key, value in entries.items()}
        with self._lock:
            for key, value in encoded.items():
                if _size(value) <= self._entries.maxsize:
                    self._entries[key] = value

    def get(self, kind: Kind, id_: str) -> bytes | None:
        with self._lock:
            return self._entries.get((kind, id_))

    def delete(self, response_id: str) -> bool:
        """Drop a response, with its items and its conversation. Returns whether it was there."""
        with self._lock:
            conversation = self._entries.pop(("conversation", response_id), None)
            response = self._entries.pop(("response", response_id), None)
        items = json.loads(response)["output"] if response else []
        with self._lock:
            for item in items:
                self._entries.pop(("item", item["id"]), None)
        return bool(response or conversation)


def _encode(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def _size(value: bytes) -> int:
    return len(value) + _ENTRY_OVERHEAD_BYTES
