"""The memory that open requests hold: their prompts, and output that has yet to be sent."""

import threading
from collections.abc import Callable

from nibble.server.serving.errors import ApiError

_STEP_BYTES = 2**16  # an account grows by this much more than it needs, to spare the lock


class MemoryBudget:
    """Bounds the bytes of each request to half of `limit`, and those of all together to `limit`.

    A request is charged what it holds, not what it might come to. Once three quarters are taken,
    only small requests are admitted, which leaves the others room to grow. If they outgrow the
    limit nonetheless, the largest is dropped.
    """

    def __init__(self, limit: int, max_requests: int) -> None:
        self.limit, self.request_limit = limit, limit // 2
        self.used = 0
        self._small_bytes = max(limit // max_requests, 2 * _STEP_BYTES)
        self._accounts: set[Account] = set()
        self._lock = threading.Lock()

    def check_request(self, num_bytes: int) -> None:
        """Refuse a request that is known to need more than one may hold."""
        if num_bytes > self.request_limit:
            raise self._too_large()

    def open(self, num_bytes: int, on_drop: Callable[[ApiError], object]) -> "Account":
        """Admit a request or raise. `on_drop` may be called from any thread, and must not block."""
        self.check_request(num_bytes)
        if num_bytes > self._small_bytes and self.used + num_bytes > self.limit * 3 // 4:
            raise self._full()
        account = Account(self, on_drop)
        with self._lock:
            self._accounts.add(account)
        account.hold(num_bytes)
        return account

    def _charge(self, account: "Account", num_bytes: int) -> None:
        dropped = []
        with self._lock:
            if account not in self._accounts:
                return
            self.used += num_bytes - account.charged
            account.charged = num_bytes
            if num_bytes > self.request_limit + _STEP_BYTES:
                dropped.append((self._remove(account), self._too_large()))
            while self.used > self.limit:
                largest = max(self._accounts, key=lambda one: one.charged)
                dropped.append((self._remove(largest), self._full()))
        for one, error in dropped:
            one.on_drop(error)

    def _close(self, account: "Account") -> None:
        with self._lock:
            if account in self._accounts:
                self._remove(account)

    def _remove(self, account: "Account") -> "Account":
        self._accounts.remove(account)
        self.used -= account.charged
        return account

    def _too_large(self) -> ApiError:
        return ApiError(
            400,
            f"The request's prompts and unsent output are over the limit of {self.request_limit} "
            "bytes. Lower n, max_tokens or the number of logprobs, or read it as a stream.",
        )

    def _full(self) -> ApiError:
        return ApiError(
            429,
            f"Open requests have used up the server's {self.limit} bytes for prompts and unsent "
            "output. Try again shortly, or send a smaller request.",
        )


class Account:
    """One request's share of the budget."""

    def __init__(self, budget: MemoryBudget, on_drop: Callable[[ApiError], object]) -> None:
        self.on_drop, self.charged = on_drop, 0
        self._budget = budget

    def hold(self, num_bytes: int) -> None:
        """Say how much the request holds now. This runs for every token, and is mostly free."""
        if not self.charged - 2 * _STEP_BYTES <= num_bytes <= self.charged:
            self._budget._charge(self, num_bytes + _STEP_BYTES // (1 if self.charged else 16))

    def close(self) -> None:
        self._budget._close(self)
