"""The host tier: a second level of the prefix cache, in the host's memory.

Each pool of the device's cache, of pages or of state slots, has a pool on the host. A *store*
copies a page to the host shortly before the device would evict it. A *load* copies a waiting
sequence's prefix back into the device's prefix cache, where admission then finds it.

Copies run on a stream of their own, in numbered `Transfer`s. A transfer starts after the steps
before it, and after the transfer before it. A step waits for a transfer only if it is told to:
when it uses a loaded page, or overwrites a page that is being stored. So correctness never depends
on timing, and no rank acknowledges anything.
"""

from collections import deque
from dataclasses import dataclass, field, replace
from functools import partial

from nibble.engine.ipc.protocol import SchedulerStats
from nibble.engine.scheduler.kv_cache import KVCacheManager
from nibble.engine.scheduler.page_pool import PagePool
from nibble.engine.scheduler.sequence import Sequence
from nibble.engine.scheduler.step import HostPool, Transfer

# Launching copies takes the loop's time, and a load queues behind all that were launched before it.
# This much for each rank is 20 ms of PCIe 5, and more than 8192 tokens of Qwen3-30B's cache.
MAX_TRANSFER_BYTES = 1 << 30
MAX_BYTES_IN_FLIGHT = 2 * MAX_TRANSFER_BYTES
# A loaded prefix may be evicted again before its sequence is admitted. It is computed in the end.
MAX_LOADS = 3


@dataclass(eq=False)
class _Load:
    """One sequence's prefix on its way to the device. It goes on if the sequence is aborted."""

    seq: Sequence
    waiters: list[Sequence]  # the sequence, and others that need some of the same pages
    held: list[dict[int, int]]  # for each pool: page index to device page, loaded or there already
    promised: list[int] = field(default_factory=list)  # for each pool: for the rest of the prompt
    sources: list[dict[int, int]] = field(default_factory=list)  # page index to host page
    unsent: deque[tuple[int, int]] = field(default_factory=deque)  # pool number and page index
    last_transfer: int = 0


class _Pair:
    """A pool on the device and its pool on the host."""

    def __init__(self, device: PagePool, spec: HostPool) -> None:
        self.device, self.host, self.page_bytes = device, PagePool(spec.size), spec.page_bytes
        # How many of the next pages to be evicted are stored ahead. Both tiers hold these.
        self.margin = min(device.size // 2, spec.size // 4)
        self.is_storing_ahead = False
        self.stores: dict[int, int] = {}  # for the next transfer: host page to device page
        self.last_store: dict[int, int] = {}  # device page to the transfer that last reads it
        self.loading: dict[bytes, _Load] = {}

    def __contains__(self, page_hash: object) -> bool:
        return page_hash in self.device.by_hash or page_hash in self.host.by_hash


class HostTier:
    """Decides the stores and loads. Its `pools` match the cache's `all_pools`."""

    def __init__(self, cache: KVCacheManager, pools: list[HostPool]) -> None:
        self._cache = cache
        self._pairs = [_Pair(*pair) for pair in zip(cache.all_pools, pools, strict=True)]
        self.pools = [pair.host for pair in self._pairs]
        for pair in self._pairs:
            pair.device.before_overwrite = partial(self._before_overwrite, pair)
        self._num_ranks = pools[0].num_ranks
        self._loads: deque[_Load] = deque()
        self._waiters: set[Sequence] = set()
        self._in_flight: deque[int] = deque()  # the bytes of each transfer that is not complete
        self._num_sent = 0
        self._wait_for = self._sent_wait_for = 0  # the transfers that the next step must follow
        self._num_queries = self._num_hits = self._stored_bytes = self._loaded_bytes = 0

    @property
    def is_busy(self) -> bool:
        return bool(self._loads or self._in_flight)

    def add_stats(self, stats: SchedulerStats) -> SchedulerStats:
        return replace(
            stats,
            host_usage=max(1 - pool.num_free / pool.size for pool in self.pools),
            host_fill=max(len(pool.by_hash) / pool.size for pool in self.pools),
            host_queries=self._num_queries,
            host_hits=self._num_hits,
            host_stored_bytes=self._stored_bytes,
            host_loaded_bytes=self._loaded_bytes,
        )

    def is_loading(self, seq: Sequence) -> bool:
        return seq in self._waiters

    def load_prefix(self, seq: Sequence) -> bool:
        """Load a waiting sequence's prefix, if the host has more of it and the device has room.

        Return whether the sequence should wait for that.
        """
        if seq.num_loads >= MAX_LOADS:
            return False
        num_hits, _ = self._cache.find_longest_hit(seq, self._pairs)
        spans, hashes = self._cache.pages_of_hit(num_hits), seq.page_hashes
        missing = [
            (pair, hashes[index])
            for pair, span in zip(self._pairs, spans, strict=True)
            for index in span
            if hashes[index] not in pair.device.by_hash
        ]
        if not missing:
            return False
        shared = next((pair.loading[key] for pair, key in missing if key in pair.loading), None)
        if shared:
            shared.waiters.append(seq)
        elif not self._start_load(seq, spans):
            return False
        self._waiters.add(seq)
        if seq.num_device_hits is None:
            seq.num_device_hits = self._cache.find_longest_hit(seq)[0] * self._cache.page_size
        return True

    def count_hits(self, seq: Sequence) -> int:
        """Record a sequence's first admission. Return the cached tokens that came from the host."""
        hits = 0 if seq.num_device_hits is None else max(0, seq.num_computed - seq.num_device_hits)
        self._num_queries += seq.prompt_len - seq.num_computed + hits
        self._num_hits += hits
        return hits

    def complete(self, count: int) -> bool:
        """Note that the first `count` transfers are complete. Return whether any load has ended.

        Another rank's may lag a little, so the next step is still told to wait for them.
        """
        self._wait_for = max(self._wait_for, count)
        while len(self._in_flight) > self._num_sent - count:
            self._in_flight.popleft()
        before = len(self._loads)
        while self._loads and not self._loads[0].unsent and self._loads[0].last_transfer <= count:
            self._end_load(self._loads.popleft())
        return len(self._loads) < before

    def take_transfer(self) -> Transfer | None:
        """Return the transfer that must come before the step that was just planned, if any."""
        ranks = self._num_ranks
        room = min(MAX_TRANSFER_BYTES * ranks, MAX_BYTES_IN_FLIGHT * ranks - sum(self._in_flight))
        # Loads go first, unless steps would soon have to wait for stores.
        has_loads = bool(self._loads and self._loads[-1].unsent)
        for pair in self._pairs:
            if not has_loads or pair.device.num_expendable < pair.margin // 8:
                room -= self._store_ahead(pair, room // 2 if has_loads else room)
        loads = self._take_loads(room)
        stores = [pair.stores for pair in self._pairs]
        transfer = Transfer(stores, loads, self._wait_for)
        if not transfer.has_copies and self._wait_for == self._sent_wait_for:
            return None
        self._sent_wait_for = self._wait_for
        if transfer.has_copies:
            stored, loaded = self._bytes_of(stores), self._bytes_of(loads)
            self._stored_bytes += stored
            self._loaded_bytes += loaded
            self._in_flight.append(stored + loaded)
            self._num_sent += 1
        for pair in self._pairs:
            pair.stores = {}
        return transfer

    def evict(self, hashes: list[bytes]) -> None:
        for pool in self.pools:
            for page_hash in hashes:
                if page_hash in pool.by_hash:
                    pool.evict(pool.by_hash[page_hash])

    def evict_all(self) -> None:
        for pool in self.pools:
            pool.evict_all()

    def _start_load(self, seq: Sequence, spans: list[range]) -> bool:
        """Hold a hit's pages in both tiers, if the device has room for all the known tokens."""
        hashes = seq.page_hashes
        load = _Load(seq, [seq], self._cache.retain_cached(seq, spans))
        needs = self._cache.pages_needed(seq, spans)
        if not self._cache.has_room_besides(needs, load.held):
            self._release_held(load)
            return False
        for pair, span, held in zip(self._pairs, spans, load.held, strict=True):
            sources = {i: pair.host.by_hash[hashes[i]] for i in span if i not in held}
            for page in sources.values():
                pair.host.retain(page)
            load.sources.append(sources)
        wait_for = self._wait_for
        for number, (pair, span, need) in enumerate(zip(self._pairs, spans, needs, strict=True)):
            for index in load.sources[number]:
                load.held[number][index] = pair.device.allocate()
                pair.loading[hashes[index]] = load
                load.unsent.append((number, index))
            load.promised.append(max(0, need - len(span)))
            pair.device.num_promised += load.promised[number]
        self._wait_for = wait_for  # No step writes these pages, and loads follow stores anyway.
        self._loads.append(load)
        seq.num_loads += 1
        return True

    def _take_loads(self, room: int) -> list[dict[int, int]]:
        copies: list[dict[int, int]] = [{} for _ in self._pairs]
        for load in self._loads:
            while load.unsent and room > 0:
                number, index = load.unsent.popleft()
                copies[number][load.sources[number][index]] = load.held[number][index]
                room -= self._pairs[number].page_bytes
                load.last_transfer = self._num_sent + 1
        return copies

    def _end_load(self, load: _Load) -> None:
        for number, pair in enumerate(self._pairs):
            pair.device.num_promised -= load.promised[number]
            for index, source in load.sources[number].items():
                page_hash = load.seq.page_hashes[index]
                del pair.loading[page_hash]
                if pair.host.hash_of(source):  # or the prefix cache was reset meanwhile
                    pair.device.cache(load.held[number][index], page_hash)
                pair.host.release(source, evict_first=True)  # Both tiers have it now.
        self._release_held(load)
        self._waiters.difference_update(load.waiters)

    def _release_held(self, load: _Load) -> None:
        for pair, held in zip(self._pairs, load.held, strict=True):
            for index in sorted(held, reverse=True):  # so that a prefix is evicted from its end
                pair.device.release(held[index])

    def _store_ahead(self, pair: _Pair, room: int) -> int:
        """Store the pages that are next to be evicted, in batches. Return about how many bytes."""
        device, before = pair.device, len(pair.stores)
        if device.num_expendable < pair.margin - pair.margin // 8:
            pair.is_storing_ahead = True
        while pair.is_storing_ahead and (len(pair.stores) - before) * pair.page_bytes < room:
            if device.num_expendable < pair.margin and (page := device.retire()) is not None:
                self._store(pair, page)
            else:
                pair.is_storing_ahead = False
        return (len(pair.stores) - before) * pair.page_bytes

    def _before_overwrite(self, pair: _Pair, page: int) -> None:
        if pair.device.hash_of(page) not in pair.host.by_hash:
            self._store(pair, page)
        self._wait_for = max(self._wait_for, pair.last_store.pop(page, 0))

    def _store(self, pair: _Pair, page: int) -> None:
        """Copy a device page to the host, or mark the host's copy as recently used."""
        page_hash, host = pair.device.hash_of(page), pair.host
        if page_hash is None or page in pair.device.transient:
            return
        if (target := host.by_hash.get(page_hash)) is not None:
            host.retain(target)
        elif host.num_free:
            target = host.allocate()
            host.cache(target, page_hash)
            pair.stores[target], pair.last_store[page] = page, self._num_sent + 1
        else:
            return
        host.release(target)

    def _bytes_of(self, copies: list[dict[int, int]]) -> int:
        pairs = zip(self._pairs, copies, strict=True)
        return sum(pair.page_bytes * len(pages) for pair, pages in pairs)
