"""Which sequence holds which page of the KV cache, and which pages may be found again.

The device runs steps in order and every scheduled step is run. So a page may be handed on, or be
offered to other sequences, as soon as the step that last reads or writes it is scheduled.
"""

from collections.abc import Mapping

from nibble.engine.scheduler.page_pool import Pool
from nibble.engine.scheduler.sequence import Sequence
from nibble.engine.scheduler.state_cache import States
from nibble.engine.scheduler.step import CacheGroup, Limits, Step


class PagedCache:
    """Gives sequences their pages in every group, and notes the changes in a step.

    If the model has recurrent layers, a sequence comes and goes in `states` too.
    """

    def __init__(
        self, limits: Limits, num_pages: Mapping[CacheGroup, int], prefix_caching: bool
    ) -> None:
        self.pools = [Pool(size, group.window) for group, size in num_pages.items()]
        self.states = States(limits, prefix_caching) if limits.num_slots else None
        self.all_pools = [*self.pools, self.states.pool] if self.states else self.pools
        self._limits, self._prefix_caching = limits, prefix_caching

    @property
    def usage(self) -> float:
        return max(1 - pool.num_free / pool.size for pool in self.all_pools)

    def could_hold(self, length: int) -> bool:
        return all(self._limits.peak_pages(length, pool.window) <= pool.size for pool in self.pools)

    def admit(self, seq: Sequence, row: int, step: Step) -> bool:
        """Start `seq` on its longest cached prefix, if there is room for all its known tokens."""
        num_hits, num_seen = self._count_hits(seq, seq.max_cached // self._limits.page_size)
        num_cached = num_hits * self._limits.page_size
        fits = not self.states or self.states.pool.num_free > 0
        for pool in self.pools:
            first = self._first_page(pool, num_cached)
            held = {index: pool.by_key[seq.keys[index]] for index in range(first, num_hits)}
            seq.pages.append(held)
            for page in held.values():
                pool.share(page)
            most = self._limits.peak_pages(seq.num_known, pool.window)
            fits &= (
                min(most, self._limits.pages(seq.num_known) - first) - len(held) <= pool.num_free
            )
        if not fits:
            self.release(seq)
            return False
        seq.row, seq.num_computed = row, num_cached
        seq.num_pages = seq.num_published = num_hits
        for group, held in enumerate(seq.pages):
            self._note(step, group, row, held)
        if self.states:
            self.states.admit(seq, num_seen * self._limits.page_size)
        return True

    def extend(self, seq: Sequence, length: int, step: Step) -> bool:
        """Make room for the tokens up to `length` in this step; False if the pages have run out."""
        assert seq.row is not None
        have, need = seq.num_pages, self._limits.pages(length)
        self._publish(seq, seq.num_computed)
        self._slide(seq)
        if any(pool.num_free < need - have for pool in self.pools):
            return False
        for group, (pool, held) in enumerate(zip(self.pools, seq.pages, strict=True)):
            added = {index: pool.take() for index in range(have, need)}
            held.update(added)
            self._note(step, group, seq.row, added)
        seq.num_pages = need
        self._publish(seq, length)
        # A longer chunk leaves pages behind the window, which the next step should free.
        seq.settled_len = need * self._limits.page_size if length == seq.num_computed + 1 else 0
        return True

    def release(self, seq: Sequence, spoiled: bool = False) -> None:
        """Give up all pages. Those of a `spoiled` sequence may hold NaN, and are not kept."""
        self._publish(seq, seq.num_computed)
        if self.states:
            self.states.release(seq, spoiled)
        for pool, held in zip(self.pools, seq.pages, strict=True):
            for page in reversed(held.values()):  # so that a prefix is evicted from its end
                if spoiled:
                    pool.forget(page)
                pool.release(page)
        seq.pages = []
        seq.num_computed = seq.num_pages = seq.num_published = seq.settled_len = 0

    def forget_prefixes(self) -> None:
        for pool in self.all_pools:
            pool.forget_all()

    def _note(self, step: Step, group: int, row: int, pages: dict[int, int]) -> None:
        start = (group * self._limits.max_num_seqs + row) * self._limits.table_width
        step.table_cells += [start + index for index in pages]
        step.table_pages += pages.values()

    def _first_page(self, pool: Pool, position: int) -> int:
        """The first page that the token at `position` reads."""
        if pool.window is None:
            return 0
        return max(0, position + 1 - pool.window) // self._limits.page_size

    def _slide(self, seq: Sequence) -> None:
        for pool, held in zip(self.pools, seq.pages, strict=True):
            first = seq.num_pages - len(held)
            for index in range(first, self._first_page(pool, seq.num_computed)):
                pool.release(held.pop(index))

    def _publish(self, seq: Sequence, length: int) -> None:
        """Offer the pages that are whole at `length`, as far as the host knows their tokens."""
        end = min(length, len(seq.tokens)) // self._limits.page_size
        if not self._prefix_caching or end <= seq.num_published:
            return
        seq.extend_keys(end, self._limits.page_size)
        for pool, held in zip(self.pools, seq.pages, strict=True):
            for index in range(seq.num_published, end):
                if index in held:
                    pool.publish(held[index], seq.keys[index])
        seq.num_published = end

    def _count_hits(self, seq: Sequence, most: int) -> tuple[int, int]:
        """The longest prefix, in pages, after which every layer has all that a token reads.

        Also the longest that lacks nothing but a recurrent state.
        """
        if not self._prefix_caching:
            return 0, 0
        seq.extend_keys(most, self._limits.page_size)
        runs = [0] * len(self.pools)  # for each group, where its run of cached pages begins
        best = seen = 0
        for end, key in enumerate(seq.keys[:most], 1):
            usable = True
            for group, pool in enumerate(self.pools):
                if key not in pool.by_key:
                    if pool.window is None:
                        return best, seen
                    runs[group] = end
                usable &= runs[group] <= self._first_page(pool, end * self._limits.page_size)
            if usable:
                seen = end
                if not self.states or key in self.states.pool.by_key:
                    best = end
        return best, seen
