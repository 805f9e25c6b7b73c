"""Runs the all-reduce of `kernels/collectives/all_reduce.py` on torch's symmetric memory."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric_memory
from torch import Tensor

from nibble.engine.errors import EngineError
from nibble.kernels.collectives import all_reduce as kernel
from nibble.kernels.specs import PendingNorm

# A poll reads the L2 cache and then joins the block's warps, which takes longer than this.
_POLL_SECONDS = 2e-7


@dataclass
class CustomAllReduce:
    """One rank's end of it. It serves hidden states of one width and dtype, up to `max_tokens`."""

    boxes: kernel.Mailboxes
    dtype: torch.dtype
    max_tokens: int
    timeout_seconds: float  # The kernel waits at least this long, or else for 2 ** 31 polls.

    @classmethod
    def connect(
        cls, group: dist.ProcessGroup, like: Tensor, timeout_seconds: float
    ) -> "CustomAllReduce":
        """Map the ranks' inboxes for tensors up to `like`. All ranks of `group` call this together.

        They must meet once more before its first use, so that every inbox has been emptied.
        """
        max_tokens, width = like.shape
        shape = 2, group.size(), max_tokens, width // 2
        own = symmetric_memory.empty(shape, dtype=torch.int32, device=like.device)
        handle = symmetric_memory.rendezvous(own, group)
        own.fill_(kernel.EMPTY)
        inboxes = tuple(
            own if peer == group.rank() else handle.get_buffer(peer, shape, torch.int32)
            for peer in range(group.size())
        )
        halves = own.new_zeros(max_tokens)
        timed_out = torch.zeros(1, dtype=torch.int32, pin_memory=True)
        torch.cuda.synchronize(like.device)
        boxes = kernel.Mailboxes(group.rank(), inboxes, halves, timed_out)
        return cls(boxes, like.dtype, max_tokens, timeout_seconds)

    def suits(self, x: Tensor) -> bool:
        """Whether it can sum `x`. The answer is the same on every rank."""
        width = 2 * self.boxes.inboxes[0].shape[3]
        return x.dtype == self.dtype and x.shape[1:] == (width,) and 0 < len(x) <= self.max_tokens

    def sum(self, x: Tensor) -> Tensor:
        return kernel.all_reduce(x, self.boxes, self._max_polls)

    def sum_and_norm(self, pending: PendingNorm) -> Tensor:
        return kernel.all_reduce_and_norm(pending, self.boxes, self._max_polls)

    def check(self) -> None:
        """Raise EngineError if a launch has given up waiting. This does not wait for the device."""
        if self.boxes.timed_out.item():
            raise EngineError(
                "its all-reduce gave up waiting for another rank. If none has failed, the link "
                "between the GPUs may have; --disable-custom-all-reduce leaves it to NCCL"
            )

    @property
    def _max_polls(self) -> int:
        return int(min(self.timeout_seconds / _POLL_SECONDS, 2**31 - 1))
