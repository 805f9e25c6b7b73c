"""A pool of reference-counted pages, with lookup by hash and LRU eviction."""

from collections import OrderedDict
from collections.abc import Callable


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
        # The pages that are free but cached, least recently used first: those that `retire` has
        # returned, and then the others.
        self._retired: OrderedDict[int, None] = OrderedDict()
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._uncached: list[int] = []  # free and not cached
        self._num_touched = 0  # the pages from here on have never been used

        # For the host tier.
        self.before_overwrite: Callable[[int], None] | None = None  # called with the page
        self.transient: set[int] = set()  # cached pages that are not worth a copy
        self.num_promised = 0  # free pages that are kept for sequences whose prefix is loading
        # For KV events: the hashes that were cached (True) or evicted since this was emptied.
        self.changes: dict[bytes, bool] | None = None

    @property
    def num_free(self) -> int:
        return self.size - len(self._ref_counts)

    @property
    def num_expendable(self) -> int:
        """The number of free pages that are uncached or retired."""
        return self.num_free - len(self._evictable)

    def hash_of(self, page: int) -> bytes | None:
        return self._hashes.get(page)

    def allocate(self) -> int:
        """Return a free page, with one reference. The caller has checked `num_free`."""
        if self._uncached:
            page = self._uncached.pop()
        elif self._num_touched < self.size:
            page = self._num_touched
            self._num_touched += 1
        else:
            page, _ = (self._retired or self._evictable).popitem(last=False)
        self._ref_counts[page] = 1
        self.overwrite(page)
        return page

    def overwrite(self, page: int) -> None:
        """Prepare a page, to which the caller has the only reference, for other contents."""
        if self.before_overwrite:
            self.before_overwrite(page)
        self._uncache(page)

    def retain(self, page: int) -> None:
        self._evictable.pop(page, None)
        self._retired.pop(page, None)
        self._ref_counts[page] = self._ref_counts.get(page, 0) + 1

    def release(self, page: int, evict_first: bool = False) -> None:
        if remaining := self._ref_counts.pop(page) - 1:
            self._ref_counts[page] = remaining
        elif page in self._hashes:
            self._evictable[page] = None
            if evict_first:
                self._evictable.move_to_end(page, last=False)
        else:
            self._uncached.append(page)

    def retire(self) -> int | None:
        """Return the next page in the order of eviction, once. It stays cached until then."""
        if not self._evictable:
            return None
        page, _ = self._evictable.popitem(last=False)
        self._retired[page] = None
        return page

    def cache(self, page: int, page_hash: bytes, transient: bool = False) -> None:
        """Enter a page in the prefix cache, unless another page has this hash already."""
        if page_hash not in self.by_hash:
            self.by_hash[page_hash], self._hashes[page] = page, page_hash
            self._record(page_hash, True)
            if transient:
                self.transient.add(page)

    def evict(self, page: int) -> None:
        """Remove a page from the prefix cache. Its references stay valid."""
        if page in self._hashes and page not in self._ref_counts:
            self._evictable.pop(page, None)
            self._retired.pop(page, None)
            self._uncached.append(page)
        self._uncache(page)

    def evict_all(self) -> None:
        self._uncached += [*self._retired, *self._evictable]
        for table in (self._retired, self._evictable, self._hashes, self.by_hash, self.transient):
            table.clear()

    def _uncache(self, page: int) -> None:
        if page_hash := self._hashes.pop(page, None):
            del self.by_hash[page_hash]
            self.transient.discard(page)
            self._record(page_hash, False)

    def _record(self, page_hash: bytes, cached: bool) -> None:
        if self.changes is not None and self.changes.pop(page_hash, None) is None:
            self.changes[page_hash] = cached
