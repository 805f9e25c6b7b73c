"""The sizes to which steps are padded, so that few CUDA graphs and compiled kernels serve all."""

import bisect
from typing import NamedTuple

from nibble.engine.scheduler.step import Limits, Step

# Each bucket costs start-up a warm-up pass and a capture; each padding token costs a step little.
_DECODE_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448)
# Launched from Python, a step of 48 layers takes the host longer than 2048 tokens take an H100.
_MIXED_BUCKETS = (16, 32, 64, 128, 192, 256, 320, 384, 512, 640, 768, 896, *range(1024, 2049, 256))


class Shape(NamedTuple):
    num_tokens: int
    num_seqs: int
    decode_only: bool


def round_up(n: int, unit: int) -> int:
    return -(-n // unit) * unit


class Shapes:
    """Without `padded`, every step keeps its own size."""

    def __init__(self, limits: Limits, padded: bool) -> None:
        self.padded = padded
        self._max_seqs = limits.max_num_seqs
        self._max_tokens = round_up(limits.max_num_batched_tokens, 16)
        buckets = [*_DECODE_BUCKETS, *range(512, self._max_seqs, 128)]
        self.draw_buckets = [n for n in buckets if n < self._max_seqs] + [self._max_seqs]
        # While prompts wait beside streams, every step is as large as its budget, and fits exactly.
        buckets = [*_MIXED_BUCKETS, round_up(limits.max_tokens_beside_streams or 1, 16)]
        self._mixed_buckets = sorted({min(n, self._max_tokens) for n in buckets})

    def of(self, step: Step) -> Shape:
        num_tokens, num_seqs = len(step.tokens), len(step.rows)
        # A new sequence may read a page that another writes in the same step. A decode kernel
        # is free to write and attend at once, so it does not get such a step.
        decode_only = num_tokens == num_seqs and not step.admissions
        if not self.padded:
            return Shape(num_tokens, num_seqs, decode_only)
        if decode_only:
            return self._decode(self.num_draws(num_seqs))
        if num_tokens > self._mixed_buckets[-1]:
            return self._mixed(round_up(num_tokens, 16))
        return self._mixed(self._mixed_buckets[bisect.bisect_left(self._mixed_buckets, num_tokens)])

    def num_draws(self, n: int) -> int:
        return self.draw_buckets[bisect.bisect_left(self.draw_buckets, n)] if self.padded else n

    def small(self) -> list[Shape]:
        """The shapes that get a graph."""
        return [*map(self._mixed, self._mixed_buckets), *map(self._decode, self.draw_buckets)]

    def large(self) -> list[Shape]:
        """A sample of the others, dense enough to meet each kernel variant; the largest is last."""
        sizes, size = [], self._mixed_buckets[-1] + 16
        while size < self._max_tokens:
            sizes.append(size)
            stride = 1 << (size.bit_length() - 4)  # eight sizes to each doubling
            size = round_up(size + 1, stride)
        return [self._mixed(size) for size in [*sizes, self._max_tokens]]

    def _decode(self, num_seqs: int) -> Shape:
        return Shape(num_seqs, num_seqs, True)

    def _mixed(self, num_tokens: int) -> Shape:
        return Shape(num_tokens, min(num_tokens, self._max_seqs), False)
