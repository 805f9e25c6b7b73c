"""N-gram lookup in plain torch, a sequence at a time."""

import torch
from torch import Tensor

from nibble.kernels.specs import NgramLookup


def draft_ngrams(
    history: Tensor, rows: Tensor, positions: Tensor, count: int, lookup: NgramLookup
) -> Tensor:
    """The twin of `nibble.kernels.sampling.ngram.draft_ngrams`, which describes the arguments."""
    width, offsets, out = history.shape[1], torch.arange(count, device=history.device), []
    for row, newest in zip(rows.tolist(), positions.tolist(), strict=True):
        oldest = max(newest + lookup.MAX_DRAFTS + 1 - width, 0)
        text = history[row, torch.arange(oldest, newest + 1, device=history.device) % width]
        period = _distance_to_match(text, lookup)
        out.append(text[offsets % period - period])
        history[row, (newest + 1 + offsets) % width] = out[-1]
    return torch.stack(out)


def _distance_to_match(text: Tensor, lookup: NgramLookup) -> int:
    for n in range(min(lookup.longest, len(text) - 1), lookup.shortest - 1, -1):
        starts = (text[:-1].unfold(0, n, 1) == text[-n:]).all(1).nonzero()
        if len(starts):
            return len(text) - n - int(starts[-1])
    return 1
