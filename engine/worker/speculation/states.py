"""Recurrent states in a verify step, which must end as if the rejected tokens had never been.

A state cannot be truncated. So the forward pass only reads the states, and each recurrent block
leaves its recurrence in `Batch.replays`. Once the drafts are judged, those run again over the
tokens that were kept, and write. This takes no state slots besides a sequence's own.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from nibble.engine.layers.batch import Batch
from nibble.kernels.specs import RecurrentMetadata


def without_writes(batch: Batch, width: int) -> Batch:
    """Widen a decode step's recurrent metadata to `width` tokens a sequence, and write nothing."""
    starts, slots = batch.recurrent.query_start_loc, batch.recurrent.read_slots
    metadata = RecurrentMetadata(starts * width, slots, torch.full_like(slots, -1), False, width)
    return replace(batch, recurrent=metadata, replays=[])


def commits(batch: Batch, write_slots: Tensor, kept: Tensor) -> list[Callable[[], Tensor]]:
    """Return calls that advance each sequence's states over the first `kept` [S] of its tokens.

    The caller launches another kernel first, as theirs read the metadata before their PDL wait.
    """
    if not batch.replays:
        return []
    read = batch.recurrent
    starts, no_slots = read.query_start_loc, read.write_slots
    # The rejected tokens of each sequence become a sequence of their own, which has no state.
    cuts = torch.minimum(starts[:-1] + kept, starts[1:])
    metadata = replace(
        read,
        query_start_loc=torch.cat([starts[:1], _interleave(cuts, starts[1:])]),
        read_slots=_interleave(read.read_slots, no_slots),
        write_slots=_interleave(write_slots, no_slots),
        states_only=True,
    )
    return [partial(replay, metadata) for replay in batch.replays]


def _interleave(first: Tensor, second: Tensor) -> Tensor:
    return torch.stack([first, second], dim=1).flatten()
