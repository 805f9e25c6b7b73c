"""Dispatch and combine: how data-parallel replicas share one copy of the experts.

Each replica routes its own tokens. *Dispatch* all-gathers them with their routes, every rank runs
the experts that it holds on all of them, and *combine* reduce-scatters the results. The sizes
follow from the step's bucket alone, so a CUDA graph can replay both.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from nibble.engine.distributed.group import Group
from nibble.kernels.dispatch.backend import Experts

# The experts' scratch memory grows with the tokens of all replicas, so more are taken in parts.
MAX_GATHERED_TOKENS = 16384

RunExperts = Callable[[Tensor, Tensor, Tensor], Tensor]


def most_gathered_tokens(num_tokens: int, num_replicas: int) -> int:
    """Return the most tokens that the experts take at once, if each replica has `num_tokens`."""
    return max(num_tokens, min(num_tokens * num_replicas, MAX_GATHERED_TOKENS))


def across_replicas(
    run: RunExperts, group: Group, x: Tensor, ids: Tensor, weights: Tensor, is_padding: Tensor
) -> Tensor:
    """Apply `run` to the tokens of all of the group's ranks. Return the sum for this rank's.

    x [T, width]; ids int32 [T, top_k]; weights float32 [T, top_k]; is_padding bool [T, 1].
    Padding gets the expert id -1, so that a replica with few tokens costs the experts little.
    """
    count = -(-len(x) * group.size // MAX_GATHERED_TOKENS)
    parts = (tensor.chunk(count) for tensor in (x, ids.masked_fill(is_padding, -1), weights))
    sums = [
        group.reduce_scatter_rows(run(*_dispatch(group, part))) for part in zip(*parts, strict=True)
    ]
    return sums[0] if len(sums) == 1 else torch.cat(sums)


def taking_padding(experts: Experts) -> Experts:
    """Return experts that accept the id -1, as all do that do not set `takes_padding` to False."""
    return experts if getattr(experts, "takes_padding", True) else _PaddingRerouted(experts)


class _PaddingRerouted:
    """Sends padding to the first experts, for a kernel that must have valid ids."""

    def __init__(self, experts: Experts) -> None:
        self.experts, self.nbytes = experts, experts.nbytes

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        firsts = torch.arange(ids.shape[1], dtype=ids.dtype, device=ids.device)
        return self.experts(x, ids.where(ids >= 0, firsts), weights)


def _dispatch(group: Group, tensors: tuple[Tensor, ...]) -> list[Tensor]:
    """All-gather several tensors in one collective, since its latency outweighs the copies."""
    words = [tensor.contiguous().view(torch.int32) for tensor in tensors]
    gathered = group.all_gather_rows(torch.cat(words, dim=1))
    columns = gathered.split([part.shape[1] for part in words], dim=1)
    pairs = zip(columns, tensors, strict=True)
    return [part.contiguous().view(like.dtype) for part, like in pairs]
