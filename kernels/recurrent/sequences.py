"""How the convolution's and Mamba's kernels find their way in a `RecurrentMetadata`."""

import triton
import triton.language as tl
from torch import Tensor

from nibble.kernels.specs import RecurrentMetadata

# These change from step to step, in value or in alignment, and must bring no new variant.
STEP_ARGUMENTS = ["query_start_loc", "sources", "targets", "num_seqs", "num_tokens"]


def step_arguments(recurrence: RecurrentMetadata) -> tuple[Tensor, Tensor, Tensor, int]:
    return (
        recurrence.query_start_loc,
        recurrence.read_slots,
        recurrence.write_slots,
        len(recurrence.read_slots),
    )


def rows(x: Tensor) -> tuple[Tensor, int]:
    """x [T, ...] with each token's values contiguous, and the stride between tokens."""
    if not x[:1].is_contiguous():
        x = x.contiguous()
    return x, x.stride(0)


@triton.jit
def locate(
    query_start_loc: tl.tensor, sources: tl.tensor, targets: tl.tensor, seq: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A sequence's first token, its count of tokens, source and target: int64, but the count."""
    start = tl.load(query_start_loc + seq)
    count = tl.load(query_start_loc + seq + 1) - start
    source, target = tl.load(sources + seq), tl.load(targets + seq)
    return start.to(tl.int64), count, source.to(tl.int64), target.to(tl.int64)


@triton.jit
def zero_padding(
    places: tl.tensor,
    mask: tl.tensor,
    first: tl.tensor,
    num_seqs: int,
    num_tokens: int,
    WIDTH: tl.constexpr,
) -> None:
    """Sequence i's programs take every num_seqs-th padding token, from the i-th on."""
    for token in range(first, num_tokens, num_seqs):
        tl.store(places + tl.cast(token, tl.int64) * WIDTH, 0.0, mask)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """Usual results are small, and log(1 + e) would round them off."""
    e = tl.exp(-tl.abs(x))
    rest = tl.where(e < 0.01, e * (1.0 - e * (0.5 - e * (1.0 / 3.0))), tl.log(1.0 + e))
    return tl.maximum(x, 0.0) + rest
