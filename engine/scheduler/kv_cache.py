"""The KV cache manager: it allocates pages to sequences, and finds cached prefixes.

The device runs steps in order, and every scheduled step is run. So a page may be freed, or entered
in the prefix cache, as soon as the step that last reads or writes it has been scheduled.
"""

from collections.abc import Mapping

from nibble.engine.scheduler.page_pool import PagePool
from nibble.engine.scheduler.sequence import Sequence
from nibble.engine.scheduler.state_cache import StateCache
from nibble.engine.scheduler.step import CacheGroup, Limits, Step


class KVCacheManager:
    """Allocates each sequence's pages in every cache group, and puts the table writes in the step.

    If the model has recurrent layers, it also admits and releases sequences in `states`.
    """

    def __init__(
        self, limits: Limits, num_pages: Mapping[CacheGroup, int], prefix_caching: bool
    ) -> None:
        self.pools = [PagePool(size, group.window) for group, size in num_pages.items()]
        self.states = StateCache(limits, prefix_caching) if limits.num_state_slots else None
        self.all_pools = [*self.pools, self.states.pool] if self.states else self.pools
        self._limits, self._prefix_caching = limits, prefix_caching

    @property
    def usage(self) -> float:
        return max(1 - pool.num_free / pool.size for pool in self.all_pools)

    def could_hold(self, length: int) -> bool:
        """Whether a sequence of this length would fit if it had the cache to itself."""
        return all(self._limits.peak_pages(length, pool.window) <= pool.size for pool in self.pools)

    def admit(self, seq: Sequence, row: int, step: Step) -> bool:
        """Start `seq` on its longest cached prefix, if there is room for all its known tokens."""
        num_hits, num_kv_hits = self._find_longest_hit(
            seq, seq.max_cached // self._limits.page_size
        )
        num_cached = num_hits * self._limits.page_size
        fits = not self.states or self.states.pool.num_free > 0
        for pool in self.pools:
            first = self._first_page(pool, num_cached)
            held = {index: pool.by_hash[seq.page_hashes[index]] for index in range(first, num_hits)}
            seq.pages.append(held)
            for page in held.values():
                pool.retain(page)
            peak = self._limits.peak_pages(seq.num_known, pool.window)
            fits &= (
                min(peak, self._limits.pages(seq.num_known) - first) - len(held) <= pool.num_free
            )
        if not fits:
            self.release(seq)
            return False
        seq.row, seq.num_computed = row, num_cached
        seq.num_pages = seq.num_cached_pages = num_hits
        for group, held in enumerate(seq.pages):
            self._add_table_writes(step, group, row, held)
        if self.states:
            self.states.admit(seq, num_kv_hits * self._limits.page_size)
        return True

    def has_room(self, lengths: Mapping[Sequence, int]) -> bool:
        """Whether all these sequences can be extended to these lengths."""
        need = sum(max(0, self._limits.pages(n) - seq.num_pages) for seq, n in lengths.items())
        return all(need <= pool.num_free for pool in self.pools)

    def extend(self, seq: Sequence, length: int, step: Step) -> bool:
        """Allocate pages for the tokens up to `length`. Return False if too few are free."""
        assert seq.row is not None
        have, need = seq.num_pages, max(seq.num_pages, self._limits.pages(length))
        self._cache_full_pages(seq, seq.num_computed)
        self._free_behind_window(seq)
        if any(pool.num_free < need - have for pool in self.pools):
            return False
        for group, (pool, held) in enumerate(zip(self.pools, seq.pages, strict=True)):
            added = {index: pool.allocate() for index in range(have, need)}
            held.update(added)
            self._add_table_writes(step, group, seq.row, added)
        seq.num_pages = need
        self._cache_full_pages(seq, length)
        # A longer chunk leaves pages behind the window, which the next step should free.
        is_decoding = seq.num_known == seq.num_computed + 1
        seq.allocated_len = need * self._limits.page_size if is_decoding else 0
        return True

    def release(self, seq: Sequence, corrupt: bool = False) -> None:
        """Free a sequence's pages. Those of a `corrupt` one may hold NaN, and are not cached."""
        self._cache_full_pages(seq, seq.num_computed)
        if self.states:
            self.states.release(seq, corrupt)
        for pool, held in zip(self.pools, seq.pages, strict=True):
            for page in reversed(held.values()):  # so that a prefix is evicted from its end
                if corrupt:
                    pool.evict(page)
                pool.release(page)
        seq.pages = []
        seq.num_computed = seq.num_pages = seq.num_cached_pages = seq.allocated_len = 0

    def reset_prefix_cache(self) -> None:
        for pool in self.all_pools:
            pool.evict_all()

    def _add_table_writes(self, step: Step, group: int, row: int, pages: dict[int, int]) -> None:
        start = (group * self._limits.max_num_seqs + row) * self._limits.table_width
        step.table_indices += [start + index for index in pages]
        step.table_pages += pages.values()

    def _first_page(self, pool: PagePool, position: int) -> int:
        """Return the index of the first page that the token at `position` attends to."""
        if pool.window is None:
            return 0
        return max(0, position + 1 - pool.window) // self._limits.page_size

    def _free_behind_window(self, seq: Sequence) -> None:
        for pool, held in zip(self.pools, seq.pages, strict=True):
            first = seq.num_pages - len(held)
            for index in range(first, self._first_page(pool, seq.num_computed)):
                pool.release(held.pop(index))

    def _cache_full_pages(self, seq: Sequence, length: int) -> None:
        """Cache the pages that are full at `length`, as far as the host knows their tokens."""
        end = min(length, len(seq.tokens)) // self._limits.page_size
        if not self._prefix_caching or end <= seq.num_cached_pages:
            return
        seq.extend_hashes(end, self._limits.page_size)
        for pool, held in zip(self.pools, seq.pages, strict=True):
            for index in range(seq.num_cached_pages, end):
                if index in held:
                    pool.cache(held[index], seq.page_hashes[index])
        seq.num_cached_pages = end

    def _find_longest_hit(self, seq: Sequence, max_pages: int) -> tuple[int, int]:
        """Return the length in pages of the longest prefix hit, and of the longest KV-only hit.

        A hit needs every page that the next token attends to, in every group, and with recurrent
        layers a state checkpoint. A KV-only hit may lack the checkpoint.
        """
        if not self._prefix_caching:
            return 0, 0
        seq.extend_hashes(max_pages, self._limits.page_size)
        runs = [0] * len(self.pools)  # for each group, where its run of cached pages begins
        best = kv_only = 0
        for end, page_hash in enumerate(seq.page_hashes[:max_pages], 1):
            usable = True
            for group, pool in enumerate(self.pools):
                if page_hash not in pool.by_hash:
                    if pool.window is None:
                        return best, kv_only
                    runs[group] = end
                usable &= runs[group] <= self._first_page(pool, end * self._limits.page_size)
            if usable:
                kv_only = end
                if not self.states or page_hash in self.states.pool.by_hash:
                    best = end
        return best, kv_only
