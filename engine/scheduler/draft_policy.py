"""Chooses how many draft tokens each step verifies, from measured acceptance and step times."""

import bisect
import statistics
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

PROBE_STEPS = 2  # how many steps a probe measures; one more may be in flight by then
PROBE_SHARE = 0.01  # of the time, that probes may lose
SWITCH_COST = 0.3  # in steps: the device idles while the host reads the last verify step
DECAY = 0.93  # the weight that earlier evidence of acceptance keeps after each draft
MAX_WEIGHT = 8  # A step counts as at most so many drafts, so that a small batch can outweigh it.
HOPELESS_BELOW = 0.05  # the share of first drafts that are accepted
NUM_TIMES = 5  # a step's time is the median of this many


@dataclass
class _Option:
    """One number of drafts at one batch size."""

    count: int
    seconds: deque[float] = field(default_factory=lambda: deque(maxlen=NUM_TIMES))
    last_run: int = 0


class DraftPolicy:
    """Picks the count that gives the most tokens a second, which may be 0.

    `counts` has the numbers of drafts that the runner can verify at each padded batch size. Each is
    timed when its size is first met. After that, the ones that are not the best are *probed* in
    turn, as often as `PROBE_SHARE` allows. Unless `adaptive`, the largest count is always taken.
    """

    def __init__(
        self, counts: Mapping[int, Sequence[int]], max_drafts: int, adaptive: bool
    ) -> None:
        self.max_drafts, self._adaptive, self._sizes = max_drafts, adaptive, sorted(counts)
        self._options = [
            [_Option(count) for count in sorted({0, *counts[size]}, reverse=True)]
            for size in self._sizes
        ]
        self._chosen = [options[0] for options in self._options]
        # For each draft position: how often all drafts before it were accepted, and it as well.
        self._reached, self._accepted = [1.0] * max_drafts, [0.5] * max_drafts
        self._drafting_share = 1.0  # of the last step's sequences
        self._num_steps = self._probe_ends_at = 0
        self._credit = 0.0  # the steps' worth of time that probes may still lose

    @property
    def is_hopeless(self) -> bool:
        """Whether so few drafts are right that a draft model need not follow decode steps."""
        return self._accepted[0] < HOPELESS_BELOW * self._reached[0]

    def choose(self, num_seqs: int) -> int:
        return self._chosen[bisect.bisect_left(self._sizes, num_seqs)].count

    def record(
        self, count: int, accepted: Sequence[int], seconds: float, num_constrained: int = 0
    ) -> None:
        """Learn from a step without prefill, whose sequences each `accepted` some of `count`.

        `num_constrained` more were in it that can accept no draft, and say nothing of its quality.
        """
        num_seqs = len(accepted) + num_constrained
        if not self._adaptive or not num_seqs:
            return
        self._drafting_share = len(accepted) / num_seqs
        self._num_steps += 1
        self._credit += PROBE_SHARE
        self._record_acceptance(count, accepted)
        index = bisect.bisect_left(self._sizes, num_seqs)
        options = self._options[index]
        option = next(option for option in options if option.count == count)
        option.seconds.append(seconds)
        option.last_run = self._num_steps
        if self._num_steps >= self._probe_ends_at:
            self._chosen[index] = self._next_option(options)

    def _record_acceptance(self, count: int, accepted: Sequence[int]) -> None:
        reached = len(accepted)
        for position in range(count):
            passed = reached - accepted.count(position)
            if weight := min(reached, MAX_WEIGHT):
                self._reached[position] *= DECAY**weight
                self._accepted[position] *= DECAY**weight
                self._reached[position] += weight
                self._accepted[position] += weight * passed / reached
            reached = passed

    def _next_option(self, options: list[_Option]) -> _Option:
        for option in options:
            if len(option.seconds) <= PROBE_STEPS:
                return option
        best, stalest = max(options, key=self._rate), min(options, key=lambda o: o.last_run)
        lost_tokens = statistics.median(stalest.seconds) * (self._rate(best) - self._rate(stalest))
        cost = SWITCH_COST + (PROBE_STEPS + 1) * lost_tokens / self._tokens(best.count)
        if stalest is best or self._credit < cost:
            return best
        self._credit = 0
        self._probe_ends_at = self._num_steps + PROBE_STEPS
        return stalest

    def _rate(self, option: _Option) -> float:
        return self._tokens(option.count) / max(statistics.median(option.seconds), 1e-9)

    def _tokens(self, count: int) -> float:
        """The number of tokens that a sequence can expect from a step with `count` drafts."""
        total, chance = 1.0, self._drafting_share
        for position in range(count):
            chance *= self._accepted[position] / self._reached[position]
            total += chance
        return total
