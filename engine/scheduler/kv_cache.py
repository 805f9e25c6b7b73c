"""The KV cache manager: it allocates pages to sequences, and finds cached prefixes.

The device runs steps in order, and every scheduled step is run. So a page may be freed, or entered
in the prefix cache, as soon as the step that last reads or writes it has been scheduled. Copies to
and from the host run beside the steps, and `host_tier.py` orders those.
"""

from collections.abc import Container, Iterable, Mapping

from nibble.engine.scheduler.kv_events import KVEventLog
from nibble.engine.scheduler.page_pool import PagePool
from nibble.engine.scheduler.sequence import Sequence
from nibble.engine.scheduler.state_cache import TEMPLATE_TAIL_TOKENS, StateCache
from nibble.engine.scheduler.step import CacheGroup, Limits, Step

# The host tier keeps one sliding window in this many, and at most one in this many tokens.
RESUME_EVERY_WINDOWS, RESUME_EVERY_TOKENS = 8, 2048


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
        self.page_size = limits.page_size
        self.events: KVEventLog | None = None
        self._limits, self._prefix_caching = limits, prefix_caching

    @property
    def usage(self) -> float:
        return max(1 - pool.num_free / pool.size for pool in self.all_pools)

    def could_hold(self, length: int) -> bool:
        """Whether a sequence of this length would fit if it had the cache to itself."""
        return all(self._limits.peak_pages(length, pool.window) <= pool.size for pool in self.pools)

    def admit(self, seq: Sequence, row: int, step: Step) -> bool:
        """Start `seq` on its longest cached prefix, if there is room for all its known tokens."""
        num_hits, num_kv_hits = self.find_longest_hit(seq)
        spans = self.pages_of_hit(num_hits)[: len(self.pools)]
        seq.pages = self.retain_cached(seq, spans)
        has_slot = not self.states or self.states.pool.num_free > self.states.pool.num_promised
        if not (has_slot and self.has_room_besides(self.pages_needed(seq, spans), seq.pages)):
            self.release(seq)
            return False
        seq.row, seq.num_computed = row, num_hits * self._limits.page_size
        seq.num_pages = seq.num_cached_pages = num_hits
        for group, held in enumerate(seq.pages):
            self._add_table_writes(step, group, row, held)
        if self.states:
            self.states.admit(seq, num_kv_hits * self._limits.page_size)
        return True

    def find_longest_hit(
        self, seq: Sequence, cached: Iterable[Container[bytes]] | None = None
    ) -> tuple[int, int]:
        """Return the length in pages of the longest prefix hit, and of the longest KV-only hit.

        A hit needs every page that the next token attends to, in every group, and with recurrent
        layers a state checkpoint. A KV-only hit may lack the checkpoint. `cached` stands in for
        the hashes that each of `all_pools` has.
        """
        if not self._prefix_caching:
            return 0, 0
        hashes = list(cached or (pool.by_hash for pool in self.all_pools))
        max_pages = seq.max_cached // self.page_size
        seq.extend_hashes(max_pages, self.page_size)
        runs = [0] * len(self.pools)  # for each group, where its run of cached pages begins
        best = kv_only = 0
        for end, page_hash in enumerate(seq.page_hashes[:max_pages], 1):
            usable = True
            for group, pool in enumerate(self.pools):
                if page_hash not in hashes[group]:
                    if pool.window is None:
                        return best, kv_only
                    runs[group] = end
                usable &= runs[group] <= self._first_page(pool, end * self.page_size)
            if usable:
                kv_only = end
                if not self.states or page_hash in hashes[-1]:
                    best = end
        return best, kv_only

    def pages_of_hit(self, num_hits: int) -> list[range]:
        """Return the indices of the hashes that a hit needs in each of `all_pools`."""
        length = num_hits * self.page_size
        spans = [range(self._first_page(pool, length), num_hits) for pool in self.pools]
        return [*spans, range(max(0, num_hits - 1), num_hits)] if self.states else spans

    def retain_cached(self, seq: Sequence, spans: list[range]) -> list[dict[int, int]]:
        """Take a reference to each cached page of these spans. Return the pages by index."""
        hashes, retained = seq.page_hashes, []
        for pool, span in zip(self.all_pools, spans, strict=False):
            held = {i: pool.by_hash[hashes[i]] for i in span if hashes[i] in pool.by_hash}
            for page in held.values():
                pool.retain(page)
            pool.transient.difference_update(held.values())
            retained.append(held)
        return retained

    def pages_needed(self, seq: Sequence, spans: list[range]) -> list[int]:
        """Return the most pages of each pool that `seq` holds while it computes what it knows."""
        limits, length = self._limits, seq.num_known
        needs = [
            min(limits.peak_pages(length, pool.window), limits.pages(length) - span.start)
            for pool, span in zip(self.pools, spans, strict=False)
        ]
        return needs + [1] * (len(spans) - len(needs))  # a state slot

    def has_room_besides(self, needs: list[int], held: list[dict[int, int]]) -> bool:
        """Whether the pools can supply what a sequence needs beyond the pages that it holds."""
        return all(
            need - len(pages) <= max(0, pool.num_free - pool.num_promised)
            for pool, need, pages in zip(self.all_pools, needs, held, strict=False)
        )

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
                pool.transient.discard(page)  # A next turn resumes from here.
                pool.release(page)
        seq.pages = []
        seq.num_computed = seq.num_pages = seq.num_cached_pages = seq.allocated_len = 0

    def reset_prefix_cache(self) -> None:
        for pool in self.all_pools:
            pool.evict_all()
        if self.events:
            self.events.clear()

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
        if self.events:
            self.events.describe(seq, range(seq.num_cached_pages, end))
        for pool, held in zip(self.pools, seq.pages, strict=True):
            for index in range(seq.num_cached_pages, end):
                if index in held:
                    transient = not self._is_resume_page(seq, pool, index)
                    pool.cache(held[index], seq.page_hashes[index], transient)
        seq.num_cached_pages = end

    def _is_resume_page(self, seq: Sequence, pool: PagePool, index: int) -> bool:
        """Whether a later hit is likely to need this page, and so the host tier should keep it.

        In a sliding-window group, a hit needs only the window before its end. The likely ends are
        the prompt's, where a chat template may rewrite what follows, and some regular ones.
        """
        if pool.window is None:
            return True
        pages, tail = self._limits.pages, TEMPLATE_TAIL_TOKENS + self.page_size
        if self._first_page(pool, seq.prompt_len - tail) <= index < pages(seq.prompt_len):
            return True
        period = pages(max(RESUME_EVERY_WINDOWS * pool.window, RESUME_EVERY_TOKENS))
        return index % period >= period - pages(pool.window)
