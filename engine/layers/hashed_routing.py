"""Routing by token id, as in the first layers of DeepSeek-V4."""

import torch
from torch import Tensor

from nibble.engine.errors import CheckpointError
from nibble.engine.layers.architecture import RouterConfig
from nibble.engine.layers.builder import Builder
from nibble.kernels.reference.routing import weigh
from nibble.kernels.specs import Router


class HashedRouting:
    """A table names each token's experts, and the router only weighs them."""

    def __init__(self, build: Builder, name: str, config: RouterConfig) -> None:
        ids = build.weights.integers(name, config.hashed_tokens, config.top_k)
        if ids.min() < 0 or ids.max() >= config.num_experts:
            raise CheckpointError(
                f"{name} names experts that are not among the {config.num_experts}"
            )
        self.ids, self.counts = (
            build.track(part.to(build.backend.device, torch.int32))
            for part in _distinct(ids, config.num_experts)
        )

    def __call__(self, x: Tensor, tokens: Tensor, router: Router) -> tuple[Tensor, Tensor]:
        """Return what `Backend.route` does, for the tokens' ids [T]."""
        ids = self.ids.index_select(0, tokens)
        return ids, weigh(x, router, ids, self.counts.index_select(0, tokens))


def _distinct(ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    """Return distinct ids for each row, as the experts' kernels need, and how often each counts.

    A repeated id gives its place to one that is not in the row, and that counts 0 times.
    """
    count, top_k = ids.shape
    same = ids[:, :, None] == ids[:, None]
    repeated = same.tril(-1).any(2)
    spares = torch.arange(count)[:, None] * top_k + torch.arange(min(2 * top_k, num_experts))
    spares %= num_experts
    taken = (spares[:, :, None] == ids[:, None]).any(2)
    spares = spares.gather(1, taken.int().argsort(dim=1, stable=True))
    replacements = spares.gather(1, (repeated.cumsum(1) - 1).clamp(min=0))
    return replacements.where(repeated, ids), same.sum(2) * ~repeated
