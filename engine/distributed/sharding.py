"""Shard plans: pure functions from a layer's sizes to one range for each rank.

Shards may differ in size and may be empty. The rank with the largest shard sets a step's time.
"""

import math
from dataclasses import dataclass
from itertools import accumulate, pairwise

# The GEMMs are fastest when K is a multiple of the first of these, and pad K to the last.
ALIGNMENTS = (128, 64, 32)
# How much the largest shard may grow for the sake of a better alignment.
MAX_IMBALANCE = 1.04


@dataclass(frozen=True)
class HeadShard:
    queries: range
    kv: range  # a KV head is replicated on every rank whose query heads read it


@dataclass(frozen=True)
class ExpertShard:
    experts: range
    channels: range  # the part of each of those experts' intermediate size

    def __bool__(self) -> bool:
        return bool(self.experts and self.channels)


def split(total: int, size: int, alignment: int = 1) -> list[range]:
    """Split range(total) into `size` nearly equal, aligned parts. The larger ones come first."""
    each, extra = divmod(-(-total // alignment), size)
    cuts = accumulate((alignment * (each + (rank < extra)) for rank in range(size)), initial=0)
    return [range(min(start, total), min(stop, total)) for start, stop in pairwise(cuts)]


def split_channels(width: int, size: int, alignment: int = 1, group: int = 1) -> list[range]:
    """Split a width at multiples of `alignment`, and of the best of ALIGNMENTS that stays balanced.

    `group` is the quantization group size. A boundary at a multiple of it duplicates no scale,
    which is preferred to a faster alignment.
    """
    group = group if 0 < group < width else 1
    steps = [math.lcm(alignment, whole, fast) for whole in (group, 1) for fast in ALIGNMENTS]
    plans = [split(width, size, step) for step in steps]
    return next(plan for plan in plans if len(plan[0]) <= MAX_IMBALANCE * len(plans[-1][0]))


def split_heads(
    num_heads: int, num_kv_heads: int, head_dim: int, size: int, alignment: int = 1
) -> list[HeadShard]:
    """Give each rank whole heads, so that o_proj's inputs are split at multiples of `alignment`.

    The rank with the most KV heads limits every rank's number of cache pages, so the plan
    minimizes that number first, and the most query heads second.
    """
    group = num_heads // num_kv_heads
    step = alignment // math.gcd(alignment, head_dim)
    options = [split(num_heads, size, step), split(num_heads, size, math.lcm(group, step))]
    if size > num_kv_heads and group % step == 0:
        options.append(
            [
                range(kv * group + part.start, kv * group + part.stop)
                for kv, ranks in enumerate(split(size, num_kv_heads))
                for part in split(group, len(ranks), step)
            ]
        )
    plans = [[HeadShard(queries, _kv_heads(queries, group)) for queries in o] for o in options]
    return min(plans, key=_head_cost)


def split_experts(
    num_experts: int,
    width: int,
    size: int,
    expert_parallel: bool,
    alignment: int = 1,
    group: int = 1,
) -> list[ExpertShard]:
    """Give each rank whole experts (expert parallelism), or else some channels of every expert."""
    if expert_parallel:
        return [ExpertShard(experts, range(width)) for experts in split(num_experts, size)]
    parts = split_channels(width, size, alignment, group)
    return [ExpertShard(range(num_experts), channels) for channels in parts]


def to_slice(items: range, each: int = 1) -> slice:
    """Return the rows or columns of a range of items, where an item takes `each` of them."""
    return slice(items.start * each, items.stop * each)


def _kv_heads(queries: range, group: int) -> range:
    return range(queries.start // group, -(-queries.stop // group)) if queries else range(0)


def _head_cost(plan: list[HeadShard]) -> tuple[int, int]:
    return max(len(shard.kv) for shard in plan), max(len(shard.queries) for shard in plan)
