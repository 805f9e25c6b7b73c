"""The tiles that won a timing at the first start. They take the place of the rules' tiles.

A launcher passes its rule's tile through `timed_tile`. That same call, in a dry run, tells the
autotuner which choices a model has. See kernels/dispatch/autotune/.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")

winners: dict[str, Any] = {}  # by the name of the choice
_asked: dict[str, tuple[Any, ...]] | None = None


def timed_tile(by_rule: T, name: str, rivals: Callable[[], Iterable[T]]) -> T:
    """The tile to launch: the winner of the choice that has this name, or else the rule's.

    The name tells the kernel, the shapes and the batch. `rivals` are the other tiles worth timing.
    """
    if _asked is not None:
        _asked.setdefault(name, tuple(dict.fromkeys([by_rule, *rivals()])))
    return winners.get(name, by_rule)


@contextmanager
def recording() -> Iterator[dict[str, tuple[Any, ...]]]:
    """Collect the choices that launches within make: each name's tiles, with the rule's first."""
    global _asked
    _asked = {}
    try:
        yield _asked
    finally:
        _asked = None
