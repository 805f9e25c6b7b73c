"""The n-gram proposer, which needs no model: it expects a text to go on as it did before."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nibble.engine.scheduler.step import Admission, Limits
from nibble.engine.worker.speculation.lookahead import Lookahead
from nibble.engine.worker.speculation.proposer import Observation, Proposer
from nibble.kernels.dispatch.backend import Backend
from nibble.kernels.specs import NgramLookup

MAX_HISTORY = 1 << 16  # tokens of each sequence


class NgramProposer(Proposer):
    """Keeps each sequence's latest tokens on the device, in a ring, and looks its end up there."""

    def __init__(self, backend: Backend, shortest: int, longest: int) -> None:
        self._backend, self._lookup = backend, NgramLookup(shortest, longest)

    def allocate(self, limits: Limits) -> None:
        needed = limits.max_model_len + NgramLookup.MAX_DRAFTS
        shape = limits.max_num_seqs + 1, min(MAX_HISTORY, 1 << needed.bit_length())
        self._history = torch.zeros(shape, dtype=torch.int32, device=self._backend.device)

    def admit(self, admissions: Sequence[Admission]) -> None:
        width = self._history.shape[1]
        for new in admissions:
            tokens = new.prompt_ids + new.output_ids
            ring = torch.from_numpy(np.roll(np.array(tokens[-width:], np.int32), len(tokens)))
            ring = ring.pin_memory() if self._history.is_cuda else ring
            self._history[new.row, : len(ring)].copy_(ring, non_blocking=True)

    def observe(self, step: Observation) -> None:
        """Append each sequence's newest token. `propose` has written the drafts before it."""
        newest = step.next_tokens.index_select(0, step.last)
        self._history[step.rows, step.lengths % self._history.shape[1]] = newest

    def propose(self, ahead: Lookahead, count: int) -> Tensor:
        history, lookup = self._history, self._lookup
        return self._backend.draft_ngrams(history, ahead.rows, ahead.positions, count, lookup)
