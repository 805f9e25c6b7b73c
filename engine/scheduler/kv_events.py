"""vLLM's KV events, which tell a router such as llm-d or Dynamo what the prefix cache holds.

They describe one cache group: the first with full attention, or else the first. Routers match
prefixes by that alone, and some would take another group's evictions for its own.
"""

from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple

from nibble.engine.scheduler.page_pool import PagePool
from nibble.engine.scheduler.sequence import Sequence

Event = dict[str, Any]
DYNAMO_SALT_TAG = "dynamo-cache-salt:"  # Dynamo puts it before the salt that it gives an engine.


class _Page(NamedTuple):
    position: int  # its index in its sequence
    parent: bytes | None
    tokens: "array[int]"
    salt: str | None


class KVEventLog:
    """Turns the changes of a group's pools, on the device and on the host, into events."""

    def __init__(self, device: PagePool, host: PagePool | None, page_size: int) -> None:
        self._pools = {"GPU": device} | ({"CPU": host} if host else {})
        self._page_size = page_size
        self._pages: dict[bytes, _Page] = {}  # those of either pool
        self._described: list[bytes] = []  # since the last `take`
        self._was_cleared = True  # A router may remember a server that ran here before.
        self._group: Event = {"group_idx": 0, "kv_cache_spec_kind": "full_attention"}
        if device.window:
            self._group |= {
                "kv_cache_spec_kind": "sliding_window",
                "kv_cache_spec_sliding_window": device.window,
            }
        for pool in self._pools.values():
            pool.changes = {}

    def describe(self, seq: Sequence, indices: range) -> None:
        """Keep what events say of some of a sequence's pages, which are about to be cached."""
        size, hashes = self._page_size, seq.page_hashes
        for index in indices:
            tokens = array("i", seq.tokens[index * size : (index + 1) * size])
            parent = hashes[index - 1] if index else None
            self._pages[hashes[index]] = _Page(index, parent, tokens, seq.salt)
            self._described.append(hashes[index])

    def clear(self) -> None:
        """Note that the pools have been emptied."""
        self._was_cleared = True
        self._pages.clear()
        for pool in self._pools.values():
            pool.changes = {}

    def take(self) -> list[Event]:
        """Return the net changes since the last call.

        Stores come first, so a page that moves to the host is never absent from a router's index.
        """
        events: list[Event] = [{"type": "AllBlocksCleared"}] if self._was_cleared else []
        removals: list[Event] = []
        maybe_gone, self._described, self._was_cleared = self._described, [], False
        for medium, pool in self._pools.items():
            if not (changes := pool.changes):
                continue
            pool.changes = {}
            events += self._stores(medium, [key for key, cached in changes.items() if cached])
            if removed := [key for key, cached in changes.items() if not cached]:
                event = {"block_hashes": list(map(_short, removed)), "medium": medium}
                removals.append({"type": "BlockRemoved", **event, "group_idx": 0})
                maybe_gone += removed
        for page_hash in maybe_gone:
            if not any(page_hash in pool.by_hash for pool in self._pools.values()):
                self._pages.pop(page_hash, None)
        return events + removals

    def _stores(self, medium: str, hashes: list[bytes]) -> Iterator[Event]:
        """Yield an event for each run of consecutive pages, after the run with its parent."""
        runs: list[list[bytes]] = []
        run_ending_in: dict[bytes | None, list[bytes]] = {}
        for page_hash in sorted(hashes, key=lambda key: self._pages[key].position):
            if not (run := run_ending_in.pop(self._pages[page_hash].parent, [])):
                runs.append(run)
            run.append(page_hash)
            run_ending_in[page_hash] = run
        for run in runs:
            pages = [self._pages[page_hash] for page_hash in run]
            yield {
                "type": "BlockStored",
                "block_hashes": list(map(_short, run)),
                "parent_block_hash": pages[0].parent and _short(pages[0].parent),
                "token_ids": [token for page in pages for token in page.tokens],
                "block_size": self._page_size,
                "lora_id": None,
                "medium": medium,
                "lora_name": None,
                "extra_keys": [[p.salt] if p.salt and not p.position else None for p in pages],
                **self._group,
                **_dynamo_namespace(pages[0].salt),
            }


def _dynamo_namespace(salt: str | None) -> Event:
    """Repeat a salt that came from Dynamo, in a field that vLLM lacks.

    Otherwise Dynamo infers it from the parent page, which fails once that has left either tier.
    """
    if salt and salt.startswith(DYNAMO_SALT_TAG):
        return {"cache_salt": salt.removeprefix(DYNAMO_SALT_TAG)}
    return {}


def _short(page_hash: bytes) -> int:
    """Return a hash's last 64 bits, as vLLM publishes it."""
    return int.from_bytes(page_hash[-8:], "big")
