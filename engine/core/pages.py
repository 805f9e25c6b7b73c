"""Which sequence holds which page of the KV cache, and which pages may be found again.

The device runs steps in order and every scheduled step is run. So a page may be handed on, or be
offered to other sequences, as soon as the step that last reads or writes it is scheduled.
"""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Mapping

from nibble.engine.core.sequence import Sequence
from nibble.engine.core.step import Limits, Step


class PagePool:
    """One layer group's pages. A page with a key outlives its users, until the room is needed."""

    def __init__(self, size: int, window: int | None) -> None:
        self.size, self.window = size, window
        self.by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._users: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # with a key; the longest unused first
        self._blank: list[int] = []
        self._num_touched = 0  # the pages from here on have never been used

    @property
    def num_free(self) -> int:
        return self.size - len(self._users)

    def take(self) -> int:
        if self._blank:
            page = self._blank.pop()
        elif self._num_touched < self.size:
            page = self._num_touched
            self._num_touched += 1
        else:
            page, _ = self._idle.popitem(last=False)
            self.forget(page)
        self._users[page] = 1
        return page

    def share(self, page: int) -> None:
        self._idle.pop(page, None)
        self._users[page] = self._users.get(page, 0) + 1

    def release(self, page: int) -> None:
        if others := self._users.pop(page) - 1:
            self._users[page] = others
        elif page in self._keys:
            self._idle[page] = None
        else:
            self._blank.append(page)

    def publish(self, page: int, key: bytes) -> None:
        if key not in self.by_key:
            self.by_key[key], self._keys[page] = page, key

    def forget(self, page: int) -> None:
        if page in self._keys:
            del self.by_key[self._keys.pop(page)]

    def forget_all(self) -> None:
        self._blank += self._idle
        self._idle.clear()
        self._keys.clear()
        self.by_key.clear()


class PagedCache:
    """Gives sequences their pages in every group, and notes the changes in a step."""

    def __init__(
        self, limits: Limits, num_pages: Mapping[int | None, int], prefix_caching: bool
    ) -> None:
        self.pools = [PagePool(size, window) for window, size in num_pages.items()]
        self._limits, self._prefix_caching = limits, prefix_caching

    @property
    def usage(self) -> float:
        return max(1 - pool.num_free / pool.size for pool in self.pools)

    def could_hold(self, length: int) -> bool:
        return all(self._limits.peak_pages(length, pool.window) <= pool.size for pool in self.pools)

    def admit(self, seq: Sequence, row: int, max_cached: int, step: Step) -> bool:
        """Start `seq` on its longest cached prefix, if there is room for all its known tokens."""
        num_hits = self._count_hits(seq, max_cached // self._limits.page_size)
        num_cached = num_hits * self._limits.page_size
        fits = True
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
        for pool, held in zip(self.pools, seq.pages, strict=True):
            for page in reversed(held.values()):  # so that a prefix is evicted from its end
                if spoiled:
                    pool.forget(page)
                pool.release(page)
        seq.pages = []
        seq.num_computed = seq.num_pages = seq.num_published = seq.settled_len = 0

    def forget_prefixes(self) -> None:
        for pool in self.pools:
            pool.forget_all()

    def _note(self, step: Step, group: int, row: int, pages: dict[int, int]) -> None:
        start = (group * self._limits.max_num_seqs + row) * self._limits.table_width
        step.table_cells += [start + index for index in pages]
        step.table_pages += pages.values()

    def _first_page(self, pool: PagePool, position: int) -> int:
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
        self._extend_keys(seq, end)
        for pool, held in zip(self.pools, seq.pages, strict=True):
            for index in range(seq.num_published, end):
                if index in held:
                    pool.publish(held[index], seq.keys[index])
        seq.num_published = end

    def _count_hits(self, seq: Sequence, most: int) -> int:
        """The longest prefix, in pages, after which every group has all that a token reads."""
        if not self._prefix_caching:
            return 0
        self._extend_keys(seq, most)
        runs = [0] * len(self.pools)  # for each group, where its run of cached pages begins
        best = 0
        for end, key in enumerate(seq.keys[:most], 1):
            usable = True
            for group, pool in enumerate(self.pools):
                if key not in pool.by_key:
                    if pool.window is None:
                        return best
                    runs[group] = end
                usable &= runs[group] <= self._first_page(pool, end * self._limits.page_size)
            if usable:
                best = end
        return best

    def _extend_keys(self, seq: Sequence, count: int) -> None:
        """A key is a SHA-256 chain over the salt and every token so far: none can be forged."""
        size = self._limits.page_size
        for index in range(len(seq.keys), count):
            parent = seq.keys[-1] if index else hashlib.sha256(ascii(seq.salt).encode()).digest()
            tokens = array("i", seq.tokens[index * size : (index + 1) * size])
            seq.keys.append(hashlib.sha256(parent + tokens.tobytes()).digest())
