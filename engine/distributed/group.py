"""The collectives that models call."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

# torch 2.13 renamed it, and warns about the old name.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


@dataclass(frozen=True)
class Group:
    """The ranks that share a layer. The default is one rank, for which every call is free."""

    rank: int = 0
    size: int = 1
    handle: dist.ProcessGroup | None = None
    capturable: bool = True  # by a CUDA graph. gloo is not: it works on the host

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum of `x` over the ranks, the same bits on each. It may overwrite `x`."""
        if self.size == 1:
            return x
        # gloo would round a 16-bit sum at every hop.
        total = x.contiguous() if self.capturable else x.to("cpu", _wide(x.dtype)).contiguous()
        dist.all_reduce(total, group=self.handle)
        return total.to(x)

    def all_gather(self, x: Tensor, widths: list[int]) -> Tensor:
        """Every rank's `x` [T, widths[rank]], side by side."""
        if self.size == 1:
            return x
        padded = torch.nn.functional.pad(x, (0, max(widths) - x.shape[1])).contiguous()
        if not self.capturable:
            padded = padded.cpu()  # gloo has only some collectives for a GPU's tensors
        parts = padded.new_empty(self.size * len(x), padded.shape[1])
        _all_gather(parts, padded, group=self.handle)
        pieces = parts.to(x.device).view(self.size, *padded.shape)
        return torch.cat([piece[:, :width] for piece, width in zip(pieces, widths, strict=True)], 1)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.bfloat16, torch.float16) else dtype


@dataclass(frozen=True)
class Ranks:
    """Attention and experts take their groups apart, so that the two may come to differ."""

    attention: Group = Group()
    experts: Group = Group()
