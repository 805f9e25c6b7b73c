"""Process groups, and the collectives that the layers call."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor

from nibble.engine.distributed.custom_all_reduce import CustomAllReduce
from nibble.engine.distributed.mesh import Mesh

CommBackend = Literal["nccl", "gloo"]  # torch calls RCCL "nccl" too

# torch 2.13 renamed these, and warns about the old names.
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


@dataclass
class Group:
    """The ranks over which a layer is sharded. In a group of one, collectives do nothing.

    A larger group without a `handle` is enough to load a shard, but not to run it.
    """

    rank: int = 0  # within the group
    size: int = 1
    handle: dist.ProcessGroup | None = None
    backend: CommBackend | None = None
    skipping: bool = False  # see `Ranks.without_collectives`
    custom: CustomAllReduce | None = None  # for small hidden states, where it beats NCCL

    @classmethod
    def containing(cls, rank: int, groups: list[range]) -> "Group":
        """Return the unconnected group, out of a mesh's `groups`, that holds a global rank."""
        (members,) = (members for members in groups if rank in members)
        return cls(members.index(rank), len(members))

    @property
    def capturable(self) -> bool:
        """Whether a CUDA graph can capture the collectives. gloo's run on the host."""
        return self.backend != "gloo"

    def all_reduce(self, x: Tensor) -> Tensor:
        """Return the sum of `x` over the ranks, bit-identical on each. It may overwrite `x`."""
        if self.size == 1 or self.skipping:
            return x
        if self.custom and self.custom.suits(x):
            return self.custom.sum(x)
        total = x
        if self.backend == "gloo":  # it would round a 16-bit sum at every hop
            total = x.to("cpu", torch.float32 if x.dtype.itemsize == 2 else x.dtype)
        total = total.contiguous()
        dist.all_reduce(total, group=self.handle)
        return total.to(x)

    def all_gather(self, x: Tensor, widths: list[int]) -> Tensor:
        """Concatenate every rank's `x` [T, widths[rank]] along the last dimension."""
        if self.size == 1:
            return x
        if self.skipping:
            return x.new_zeros(len(x), sum(widths))
        padded = torch.nn.functional.pad(x, (0, max(widths) - x.shape[1])).contiguous()
        pieces = self.all_gather_rows(padded).view(self.size, *padded.shape)
        return torch.cat([piece[:, :width] for piece, width in zip(pieces, widths, strict=True)], 1)

    def all_gather_rows(self, x: Tensor) -> Tensor:
        """Concatenate every rank's contiguous `x` [T, width], in rank order: [size * T, width]."""
        if self.size == 1:
            return x
        if self.skipping:
            return x.repeat(self.size, 1)
        # gloo supports only some collectives on GPU tensors.
        own = x.cpu() if self.backend == "gloo" else x
        parts = own.new_empty(self.size * len(x), x.shape[1])
        _all_gather(parts, own, group=self.handle)
        return parts.to(x.device)

    def reduce_scatter_rows(self, x: Tensor) -> Tensor:
        """Sum `x` [size * T, width] over the ranks, and return this rank's T rows of the sum."""
        if self.size == 1 or self.skipping:
            return x.chunk(self.size)[self.rank]
        terms = x.to("cpu", torch.float32) if self.backend == "gloo" else x
        total = terms.new_empty(len(x) // self.size, x.shape[1])
        _reduce_scatter(total, terms.contiguous(), group=self.handle)
        return total.to(x)

    def broadcast(self, x: Tensor, source: int) -> Tensor:
        """Overwrite the contiguous `x` with that of the group's rank `source`, and return it."""
        if self.size == 1 or self.skipping:
            return x
        staged = x.cpu() if self.backend == "gloo" else x
        dist.broadcast(staged, group=self.handle, group_src=source)
        return x if staged is x else x.copy_(staged)

    def wait_for_pending(self) -> None:
        """Wait until torch's NCCL watchdog thread has retired every collective issued so far.

        That thread polls their events. On older ROCm, a poll during a graph capture invalidates
        the capture, even in the thread-local mode (pytorch/pytorch#177309).
        """
        if self.backend == "nccl" and self.handle is not None:
            self.handle._wait_for_pending_works()


@dataclass(frozen=True)
class Ranks:
    """The groups that one rank belongs to. The default is a single rank."""

    attention: Group = field(default_factory=Group)  # also shards everything else but MoE blocks
    experts: Group = field(default_factory=Group)
    data: Group = field(default_factory=Group)  # its ranks exchange tokens around the experts
    # In a pipeline: the index of its stage, and its pair with a rank of each neighbouring stage.
    stage: int = 0
    previous_stage: Group = field(default_factory=Group)
    next_stage: Group = field(default_factory=Group)

    @classmethod
    def unconnected(cls, mesh: Mesh, rank: int) -> "Ranks":
        """Return a rank's groups without handles, for tools that only load or size its shard."""
        return cls(
            Group.containing(rank, mesh.attention_groups),
            Group.containing(rank, mesh.expert_groups),
            Group.containing(rank, mesh.data_groups),
            mesh.stage_of(rank),
        )

    @property
    def groups(self) -> tuple[Group, ...]:
        return self.attention, self.experts, self.data, self.previous_stage, self.next_stage

    @property
    def capturable(self) -> bool:
        return all(group.capturable for group in self.groups)

    @contextmanager
    def without_collectives(self) -> Iterator[None]:
        """Let this rank run the model alone. It launches its usual kernels, with wrong results."""
        for group in self.groups:
            group.skipping = True
        try:
            yield
        finally:
            for group in self.groups:
                group.skipping = False
