"""Counts the users of cache memory, and finds again what they have left in it."""

from collections import OrderedDict


class Pool:
    """One layer group's pages, or the slots for recurrent states, which are pages here too.

    A page with a key outlives its users, until the room is needed.
    """

    def __init__(self, size: int, window: int | None = None) -> None:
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
            del self.by_key[self._keys.pop(page)]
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
        if page in self._idle:
            del self._idle[page]
            self._blank.append(page)

    def forget_all(self) -> None:
        self._blank += self._idle
        self._idle.clear()
        self._keys.clear()
        self.by_key.clear()
