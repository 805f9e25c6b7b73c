"""Helpers with which the recurrent kernels read a `RecurrentMetadata` and their inputs."""

import triton
import triton.language as tl
from torch import Tensor

from nibble.kernels.specs import RecurrentMetadata

# These change from step to step, in value or in alignment, so Triton must not specialize on them.
METADATA_ARGUMENTS = ["query_start_loc", "read_slots", "write_slots", "num_seqs", "num_tokens"]
MAX_STEPPED_LEN = 8  # Longer runs of a verify step go to the prefill kernels.


def metadata_arguments(metadata: RecurrentMetadata) -> tuple[Tensor, Tensor, Tensor, int]:
    return (
        metadata.query_start_loc,
        metadata.read_slots,
        metadata.write_slots,
        len(metadata.read_slots),
    )


def stepped_len(metadata: RecurrentMetadata) -> int:
    """The most tokens of a sequence that the decode kernels take, in an unrolled loop."""
    return metadata.run_len if metadata.run_len <= MAX_STEPPED_LEN else 1


def has_prefill(metadata: RecurrentMetadata) -> bool:
    """Whether a sequence may have more tokens than `stepped_len`."""
    return not metadata.decode_only and stepped_len(metadata) == 1


def with_token_stride(x: Tensor) -> tuple[Tensor, int]:
    """Return x [T, ...] with each token's values contiguous, and the stride between tokens."""
    if not x[:1].is_contiguous():
        x = x.contiguous()
    return x, x.stride(0)


@triton.jit
def load_sequence(
    query_start_loc: tl.tensor, read_slots: tl.tensor, write_slots: tl.tensor, seq: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Load a sequence's first token, query length and two slots. All but the length are int64."""
    start = tl.load(query_start_loc + seq)
    query_len = tl.load(query_start_loc + seq + 1) - start
    read_slot, write_slot = tl.load(read_slots + seq), tl.load(write_slots + seq)
    return start.to(tl.int64), query_len, read_slot.to(tl.int64), write_slot.to(tl.int64)


@triton.jit
def is_stepped(
    query_len: tl.tensor, write_slot: tl.tensor, TOKENS: tl.constexpr, STATES_ONLY: tl.constexpr
) -> tl.tensor:
    """Whether a decode kernel that takes up to TOKENS tokens serves a sequence."""
    fits = (query_len >= 1) & (query_len <= TOKENS)
    return fits & (write_slot >= 0) if STATES_ONLY else fits


@triton.jit
def zero_padding(
    pointers: tl.tensor,
    mask: tl.tensor,
    first: tl.tensor,
    step: int,
    num_tokens: int,
    WIDTH: tl.constexpr,
) -> None:
    """Zero the output rows of every `step`-th padding token, from `first` on."""
    for token in range(first, num_tokens, step):
        tl.store(pointers + tl.cast(token, tl.int64) * WIDTH, 0.0, mask)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """log(1 + exp(x)), with a series for the small results that are usual and would round off."""
    e = tl.exp(-tl.abs(x))
    rest = tl.where(e < 0.01, e * (1.0 - e * (0.5 - e * (1.0 / 3.0))), tl.log(1.0 + e))
    return tl.maximum(x, 0.0) + rest
