"""The proposers that run a draft model."""

import torch
from torch import Tensor

from nibble.engine.layers.drafts.autoregressive import AutoregressiveDraft
from nibble.engine.layers.drafts.block import BlockDraft
from nibble.engine.scheduler.step import Limits
from nibble.engine.worker.speculation.lookahead import Lookahead
from nibble.engine.worker.speculation.proposer import Observation, Proposer


class AutoregressiveProposer(Proposer):
    """Drafts with EAGLE-3 or MTP."""

    def __init__(self, draft: AutoregressiveDraft) -> None:
        self.draft, self.taps, self.cache_specs = draft, draft.architecture.taps, draft.cache_specs

    def allocate(self, limits: Limits) -> None:
        backend, shape = self.draft.backend, (limits.max_num_seqs + 1, self.draft.state_size)
        # Each row's state before its newest token.
        self._states = torch.zeros(shape, dtype=backend.dtype, device=backend.device)

    def observe(self, step: Observation) -> None:
        states = self.draft.state_of(step.states)
        self._states[step.rows] = states.index_select(0, step.last)
        self.draft.cache_context(step.next_tokens, states, step.batch)

    def propose(self, ahead: Lookahead, count: int) -> Tensor:
        tokens, states, drafts = ahead.tokens, self._states.index_select(0, ahead.rows), []
        for offset in range(-1, count - 1):  # A pass has the position of its state.
            tokens, states = self.draft.draft(tokens, states, ahead.batch(offset))
            drafts.append(tokens)
        return torch.stack(drafts, dim=1)


class BlockProposer(Proposer):
    """Drafts with DFlash or DSpark. It keeps nothing between steps but its KV cache."""

    def __init__(self, draft: BlockDraft, synthetic: bool = False) -> None:
        self._synthetic = synthetic
        self.draft, self.taps, self.cache_specs = draft, draft.architecture.taps, draft.cache_specs

    def allocate(self, limits: Limits) -> None:
        pass

    def observe(self, step: Observation) -> None:
        self.draft.cache_context(step.states, step.batch)

    def propose(self, ahead: Lookahead, count: int) -> Tensor:
        kinds = sorted(set(self.draft.config.causal))
        batches = {causal: ahead.batch(0, self.draft.length, causal) for causal in kinds}
        drafts = self.draft.draft(ahead.tokens, batches, count)
        if not self._synthetic:
            return drafts
        # Random weights draft one token for every mask. Verifying that would touch few experts and
        # flatter a benchmark, so the drafts are spread over the vocabulary.
        spread = drafts + ahead.tokens[:, None] * ahead.lengths[:count].T
        return spread % self.draft.architecture.decoder.vocab_size
