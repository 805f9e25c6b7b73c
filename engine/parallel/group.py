"""The collectives that models call."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Group:
    """The ranks that share a layer. The default is one rank, for which every call is free."""

    rank: int = 0
    size: int = 1
    handle: dist.ProcessGroup | None = None

    def sum(self, x: Tensor) -> Tensor:
        """The sum of `x` over the ranks, the same bits on each. It may overwrite `x`."""
        if self.size > 1:
            dist.all_reduce(x, group=self.handle)
        return x

    def gather(self, x: Tensor, widths: list[int]) -> Tensor:
        """Every rank's `x` [T, widths[rank]], side by side."""
        if self.size == 1:
            return x
        padded = torch.nn.functional.pad(x, (0, max(widths) - x.shape[1]))
        parts = padded.new_empty(self.size * len(x), padded.shape[1])
        dist.all_gather_into_tensor(parts, padded, group=self.handle)
        pieces = parts.view(self.size, *padded.shape)
        return torch.cat([piece[:, :width] for piece, width in zip(pieces, widths, strict=True)], 1)


@dataclass(frozen=True)
class Ranks:
    """Attention and experts take their groups apart, so that the two may come to differ."""

    attention: Group = Group()
    experts: Group = Group()
