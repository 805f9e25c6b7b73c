"""A pool of reference-counted pages, with lookup by hash and LRU eviction."""

from collections import OrderedDict


class PagePool:
    """The pages of one cache group. The state slots of recurrent layers use this class too.

    A page that has a hash stays cached after its last reference is gone, and counts as free.
    It is evicted only when no uncached page is left.
    """

    def __init__(self, size: int, window: int | None = None) -> None:
        self.size, self.window = size, window
        self.by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}
        self._ref_counts: dict[int, int] = {}
        self._evictable: OrderedDict[int, None] = (
            OrderedDict()
        )  # free but cached; least recently used first
        self._uncached: list[int] = []  # free and not cached
        self._num_touched = 0  # the pages from here on have never been used

    @property
    def num_free(self) -> int:
        return self.size - len(self._ref_counts)

    def allocate(self) -> int:
        """Return a free page, with one reference. The caller has checked `num_free`."""
        if self._uncached:
            page = self._uncached.pop()
        elif self._num_touched < self.size:
            page = self._num_touched
            self._num_touched += 1
        else:
            page, _ = self._evictable.popitem(last=False)
            del self.by_hash[self._hashes.pop(page)]
        self._ref_counts[page] = 1
        return page

    def retain(self, page: int) -> None:
        self._evictable.pop(page, None)
        self._ref_counts[page] = self._ref_counts.get(page, 0) + 1

    def release(self, page: int) -> None:
        if remaining := self._ref_counts.pop(page) - 1:
            self._ref_counts[page] = remaining
        elif page in self._hashes:
            self._evictable[page] = None
        else:
            self._uncached.append(page)

    def cache(self, page: int, page_hash: bytes) -> None:
        """Enter a page in the prefix cache, unless another page has this hash already."""
        if page_hash not in self.by_hash:
            self.by_hash[page_hash], self._hashes[page] = page, page_hash

    def evict(self, page: int) -> None:
        """Remove a page from the prefix cache. Its references stay valid."""
        if page in self._hashes:
            del self.by_hash[self._hashes.pop(page)]
        if page in self._evictable:
            del self._evictable[page]
            self._uncached.append(page)

    def evict_all(self) -> None:
        self._uncached += self._evictable
        self._evictable.clear()
        self._hashes.clear()
        self.by_hash.clear()
