"""Raw logprobs: the model's own, before temperature, penalties and bias.

They are computed a few rows at a time, and each piece is copied to the host at once. So the device
memory that they take has a fixed bound, however many rows and top logprobs are asked for.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from nibble.engine.ipc.protocol import TokenLogprobs

_PIECE_LOGITS = 1 << 24  # the most logits that are widened to float32 at a time
_LOGITS_PER_TOP = 16  # a top logprob takes less memory than this many, top-k's sort included
USUAL_TOP = 32  # up to this count, the cost of a top-k is mostly that of reading the row


class Piece(NamedTuple):
    """The logprobs of S rows, in host memory. They are valid once their step has finished."""

    logprobs: Tensor  # [S]
    ranks: Tensor  # [S]
    top_ids: Tensor  # [S, top]
    top_logprobs: Tensor  # [S, top]


def group_by_count(counts: Mapping[int, int]) -> list[list[int]]:
    """Group the rows that ask for logprobs, so that a group can be computed at its largest count.

    The usual counts share one group, which saves launches. A larger one is at most doubled.
    """
    groups: dict[int, list[int]] = {}
    for row, count in counts.items():
        groups.setdefault((max(count, USUAL_TOP) - 1).bit_length(), []).append(row)
    return list(groups.values())


def rows_per_piece(vocab_size: int, top: int) -> int:
    return max(1, _PIECE_LOGITS // (vocab_size + _LOGITS_PER_TOP * min(top, vocab_size)))


def compute(logits: Tensor, rows: Tensor, token_ids: Tensor, top: int) -> Iterator[Piece]:
    """For some `rows` of logits, yield the token's logprob and rank, and the `top` likeliest.

    `token_ids` has an entry for every row of `logits`; a negative id is read as 0. Tied tokens
    share a rank and exactly one logprob, and the given token is listed first among them. Nothing
    here waits for the device.
    """
    top = min(top, logits.shape[1])
    ids = token_ids.long().clamp(min=0)[:, None]
    for some in rows.split(rows_per_piece(logits.shape[1], top)):
        parts = _compute(logits.index_select(0, some), ids.index_select(0, some), top)
        yield Piece(*(part.to("cpu", non_blocking=True) for part in parts))


def unpack(pieces: Iterable[Piece]) -> Iterator[TokenLogprobs]:
    for piece in pieces:
        yield from map(TokenLogprobs, *(part.tolist() for part in piece))


def pack(pieces: Iterable[Piece]) -> bytes:
    """Return the rows as the data of outputs.PackedLogprobs, with no Python object for each."""
    tables = (torch.column_stack([part.view(torch.int32) for part in piece]) for piece in pieces)
    return b"".join(table.numpy().tobytes() for table in tables)


def _compute(logits: Tensor, ids: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rank = (logits > logits.gather(1, ids)).sum(1, dtype=torch.int32) + 1
    logprobs = logits.log_softmax(1, dtype=torch.float32)
    own = logprobs.gather(1, ids)
    # Lift the token over its ties, which are common among 16-bit logits, while choosing the top.
    logprobs.scatter_(1, ids, torch.where(own < 0, own.nextafter(torch.zeros_like(own)), 1.0))
    top_logprobs, top_ids = logprobs.topk(top)
    return own[:, 0], rank, top_ids.int(), torch.where(top_ids == ids, own, top_logprobs)
