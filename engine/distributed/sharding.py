"""Which rank holds what: pure functions from sizes to ranges, one range for each rank.

Shares may differ in size and may be empty. A step takes as long as its largest share.
"""

import math
from dataclasses import dataclass
from itertools import accumulate, pairwise

# The GPU layout pads a matrix's inputs to the last of these, and runs fastest on the first.
ALIGNMENTS = (128, 64, 32)
# How much the largest share may grow for the sake of a rounder cut.
SLACK = 1.04


@dataclass(frozen=True)
class HeadShare:
    queries: range
    kv: range  # ranks whose queries read the same KV head each hold a copy


@dataclass(frozen=True)
class ExpertShare:
    experts: range
    channels: range  # of each of those experts

    def __bool__(self) -> bool:
        return bool(self.experts and self.channels)


def split(total: int, size: int, unit: int = 1) -> list[range]:
    """range(total) in `size` nearly equal parts, cut at multiples of `unit`, the larger first."""
    each, extra = divmod(-(-total // unit), size)
    cuts = accumulate((unit * (each + (rank < extra)) for rank in range(size)), initial=0)
    return [range(min(start, total), min(stop, total)) for start, stop in pairwise(cuts)]


def split_channels(width: int, size: int, unit: int = 1, group: int = 1) -> list[range]:
    """Cuts at multiples of `unit`, and as round as a nearly even split allows.

    A cut at a multiple of `group` repeats no scale, which counts for more than a fast alignment.
    """
    group = group if 0 < group < width else 1
    steps = [math.lcm(unit, whole, alignment) for whole in (group, 1) for alignment in ALIGNMENTS]
    plans = [split(width, size, step) for step in steps]
    return next(plan for plan in plans if len(plan[0]) <= SLACK * len(plans[-1][0]))


def split_heads(
    num_heads: int, num_kv_heads: int, head_dim: int, size: int, unit: int = 1
) -> list[HeadShare]:
    """Whole heads, cutting the output projection's inputs only at multiples of `unit`.

    The rank with the most KV heads bounds the cache of all, so that number is kept low first.
    """
    group = num_heads // num_kv_heads
    step = unit // math.gcd(unit, head_dim)
    options = [split(num_heads, size, step), split(num_heads, size, math.lcm(group, step))]
    if size > num_kv_heads and group % step == 0:
        options.append(
            [
                range(kv * group + part.start, kv * group + part.stop)
                for kv, ranks in enumerate(split(size, num_kv_heads))
                for part in split(group, len(ranks), step)
            ]
        )
    plans = [[HeadShare(queries, _kv_heads(queries, group)) for queries in o] for o in options]
    return min(plans, key=_head_cost)


def split_experts(
    num_experts: int, width: int, size: int, by_expert: bool, unit: int = 1, group: int = 1
) -> list[ExpertShare]:
    """Some whole experts for each rank, or else some channels of every expert."""
    if by_expert:
        return [ExpertShare(experts, range(width)) for experts in split(num_experts, size)]
    parts = split_channels(width, size, unit, group)
    return [ExpertShare(range(num_experts), channels) for channels in parts]


def span(items: range, each: int = 1) -> slice:
    """The rows or columns of some items that take `each` apiece."""
    return slice(items.start * each, items.stop * each)


def _kv_heads(queries: range, group: int) -> range:
    return range(queries.start // group, -(-queries.stop // group)) if queries else range(0)


def _head_cost(plan: list[HeadShare]) -> tuple[int, int]:
    return max(len(share.kv) for share in plan), max(len(share.queries) for share in plan)
