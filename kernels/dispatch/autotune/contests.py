"""Times the tiles of each choice that a model's launches make, until a deadline."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from nibble.kernels.dispatch.autotune.workloads import Workload, microseconds
from nibble.kernels.runtime import timed_tiles
from nibble.kernels.runtime.launch import dry_run
from nibble.kernels.runtime.precompile import compile_threads, compiling_only
from nibble.kernels.runtime.workspace import Workspace

logger = logging.getLogger(__name__)

MIN_GAIN = 1.02  # A rival must be this much faster than the rule's tile, or it may be noise.


@dataclass(frozen=True)
class Contest:
    """One choice of tile, and the workload that decides it."""

    name: str
    tiles: tuple[Any, ...]  # The rule's is the first.
    workload: Workload

    def use(self, tile: Any) -> None:
        timed_tiles.winners[self.name] = tile

    def find(self, text: object) -> Any | None:
        """The tile whose `repr` this is, if it is still among the candidates."""
        return next((tile for tile in self.tiles if repr(tile) == text), None)


@dataclass(frozen=True)
class Outcome:
    contest: Contest
    winner: Any
    gain: float = 1.0  # over the rule's tile


def find_contests(workloads: Sequence[Workload]) -> list[Contest]:
    """The choices that have a rival tile. Each belongs to the first workload that makes it."""
    contests: dict[str, Contest] = {}
    for workload in workloads:
        with (
            timed_tiles.recording() as asked,
            dry_run(lambda *launch: None),
            contextlib.suppress(Exception),  # The self-check will blame the kernel that raised it.
        ):
            workload.launch()
        for name, tiles in asked.items():
            contests.setdefault(name, Contest(name, tiles, workload))
    return [contest for contest in contests.values() if len(contest.tiles) > 1]


def hold(contests: Sequence[Contest], workspace: Workspace, seconds: float) -> Iterator[Outcome]:
    """Decide contests in order, and put each winner to use. None begins once time is up.

    Compiling takes most of the time, so it is done in parallel, for a few contests at once.
    """
    deadline, waiting = time.monotonic() + seconds, list(contests)
    while waiting and time.monotonic() < deadline:
        wave = [waiting.pop(0)]
        while waiting and sum(len(contest.tiles) for contest in wave) < 2 * compile_threads():
            wave.append(waiting.pop(0))
        if workspace.device.type == "cuda":
            _compile(wave)
        for contest in wave:
            outcome = _decide(contest, workspace)
            contest.use(outcome.winner)
            yield outcome


def _compile(wave: Sequence[Contest]) -> None:
    with compiling_only():
        for contest in wave:
            for tile in reversed(contest.tiles):  # This leaves the rule's tile in use.
                contest.use(tile)
                with contextlib.suppress(Exception):  # It is raised again when the tile is checked.
                    contest.workload.launch()


def _decide(contest: Contest, workspace: Workspace) -> Outcome:
    by_rule = contest.tiles[0]
    right = [tile for tile in contest.tiles[1:] if _passes(contest, tile, workspace)]
    if not right:
        return Outcome(contest, by_rule)
    try:
        batches = contest.workload.make_batches()

        def measure(tile: Any) -> float:
            contest.use(tile)
            return microseconds(batches)

        # The best rival is timed again, between two timings of the rule's tile: clocks drift.
        rival = min(right, key=measure)
        before, between, after = map(measure, (by_rule, rival, by_rule))
    except torch.OutOfMemoryError:
        logger.debug("%s: there is no memory to time it", contest.name)
        return Outcome(contest, by_rule)
    gain = math.sqrt(before * after) / between
    logger.debug("%s: %r is %.2f times as fast as %r", contest.name, rival, gain, by_rule)
    return Outcome(contest, rival, gain) if gain >= MIN_GAIN else Outcome(contest, by_rule)


def _passes(contest: Contest, tile: Any, workspace: Workspace) -> bool:
    contest.use(tile)
    return passes(contest.workload.is_right, workspace, f"{contest.name}: {tile!r}")


def passes(is_right: Callable[[], bool], workspace: Workspace, what: str) -> bool:
    """Whether a candidate compiles, fits the card and agrees with the reference.

    If it has ruined the device's context, that error is raised.
    """
    try:
        if is_right():
            return True
        logger.warning("Not timing %s, as it disagrees with the reference", what)
    except Exception as error:
        logger.debug("Not timing %s, as it raised %r", what, error)
    workspace.counters.zero_().sum().item()  # A wrong kernel may have left its arrivals counted.
    return False
