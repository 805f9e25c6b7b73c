"""Exact verification: sample each position, and accept the draft while it equals the sample.

The sampler's noise depends only on the seed, the position and the token. So these are the very
tokens that decoding one at a time would give, at any temperature.
"""

import numpy as np
import torch
from torch import Tensor

from nibble.engine.worker.runner.sampler import Sampler
from nibble.engine.worker.speculation.proposer import Speculation

_NUM_DRAWS = 4099  # a prime, so that rows and positions spread over all of them


class Acceptor:
    def __init__(self, sampler: Sampler, speculation: Speculation) -> None:
        self._sampler, self._draws = sampler, None
        if rates := speculation.synthetic_rates:
            # Which drafts a step accepts, in the given proportions and alike on every rank.
            quantiles = (np.random.default_rng(0).permutation(_NUM_DRAWS) + 0.5) / _NUM_DRAWS
            draws = quantiles[:, None] < np.array(rates)
            self._draws = torch.from_numpy(draws).to(sampler.device)

    def sample(
        self, logits: Tensor, drafts: Tensor, rows: Tensor, lengths: Tensor, masks: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each position's token, int32 [S, K + 1], and how many are kept, int32 [S].

        logits   [S, K + 1, V], after the newest token and after each draft
        drafts   int32 [S, K]; one below -1 is never accepted
        rows     int32 [S], the sampler's rows; -1 for padding
        lengths  int32 [K + 1 or more, S], the position of each token that is sampled
        masks    the grammar masks of the first position

        The positions are sampled in turn, and a sequence drops out at its first mismatch. So its
        penalties count exactly the tokens that it keeps.
        """
        forced = None
        if self._draws is not None:
            draws = self._draws.index_select(0, lengths[0].add(rows, alpha=1009) % _NUM_DRAWS)
            forced = draws[:, : drafts.shape[1]] & (drafts >= 0)
        tokens, reached = [self._sampler.sample(logits[:, 0], rows, lengths[0], masks)], []
        dropped = torch.full_like(rows, -1)
        for offset, draft in enumerate(drafts.unbind(1), 1):
            if forced is None:
                is_accepted = tokens[-1] == draft
            else:
                is_accepted = forced[:, offset - 1]
                tokens[-1] = torch.where(is_accepted, draft, tokens[-1])
            reached.append(rows := torch.where(is_accepted, rows, dropped))
            tokens.append(self._sampler.sample(logits[:, offset], rows, lengths[offset]))
        accepted = (torch.stack(reached) >= 0).sum(0, dtype=torch.int32)
        return torch.stack(tokens, dim=1), accepted + 1
