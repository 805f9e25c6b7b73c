"""The sizes to which steps are padded, so that a few CUDA graphs and kernel variants suffice."""

import bisect
from typing import NamedTuple

from nibble.engine.scheduler.step import Limits, Step

# A trade-off: each bucket adds a warm-up pass and a capture to start-up, and padding adds work.
_DECODE_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448)
# Mixed batches get graphs up to 2048 tokens. Launching 48 layers from Python takes the host longer
# than an H100 needs for that many tokens.
_MIXED_BUCKETS = (16, 32, 64, 128, 192, 256, 320, 384, 512, 640, 768, 896, *range(1024, 2049, 256))


class Bucket(NamedTuple):
    """The padded size of a step, which decides its kernels and its CUDA graph."""

    num_tokens: int
    num_seqs: int
    decode_only: bool


def round_up(n: int, unit: int) -> int:
    return -(-n // unit) * unit


class Buckets:
    """Maps steps to buckets. Without `padded`, as on a CPU, every step keeps its own size."""

    def __init__(self, limits: Limits, padded: bool) -> None:
        self.padded = padded
        self._max_seqs = limits.max_num_seqs
        self._max_tokens = round_up(limits.max_num_batched_tokens, 16)
        buckets = [*_DECODE_BUCKETS, *range(512, self._max_seqs, 128)]
        self.sample_sizes = [n for n in buckets if n < self._max_seqs] + [self._max_seqs]
        # While prefills run beside decodes, every step fills its budget, so that size is a bucket.
        buckets = [*_MIXED_BUCKETS, round_up(limits.max_tokens_while_decoding or 1, 16)]
        self._mixed_buckets = sorted({min(n, self._max_tokens) for n in buckets})

    def of(self, step: Step) -> Bucket:
        shape = step.shape
        num_tokens, num_seqs, decode_only = shape.num_tokens, shape.num_seqs, shape.decode_only
        if not self.padded:
            return Bucket(num_tokens, num_seqs, decode_only)
        if decode_only:
            return self._decode(self.sample_size(num_seqs))
        if num_tokens > self._mixed_buckets[-1]:
            return self._mixed(round_up(num_tokens, 16))
        return self._mixed(self._mixed_buckets[bisect.bisect_left(self._mixed_buckets, num_tokens)])

    def sample_size(self, n: int) -> int:
        return self.sample_sizes[bisect.bisect_left(self.sample_sizes, n)] if self.padded else n

    def small(self) -> list[Bucket]:
        """Return the buckets that get a CUDA graph."""
        return [*map(self._mixed, self._mixed_buckets), *map(self._decode, self.sample_sizes)]

    def large(self) -> list[Bucket]:
        """Return enough of the larger buckets to meet each kernel variant. The largest is last."""
        sizes, size = [], self._mixed_buckets[-1] + 16
        while size < self._max_tokens:
            sizes.append(size)
            stride = 1 << (size.bit_length() - 4)  # eight sizes to each doubling
            size = round_up(size + 1, stride)
        return [self._mixed(size) for size in [*sizes, self._max_tokens]]

    def _decode(self, num_seqs: int) -> Bucket:
        return Bucket(num_seqs, num_seqs, True)

    def _mixed(self, num_tokens: int) -> Bucket:
        return Bucket(num_tokens, min(num_tokens, self._max_seqs), False)
