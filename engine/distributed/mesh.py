"""How the ranks are arranged: pipeline stages x data-parallel replicas x tensor-parallel shards.

This is a pure description, without torch. `init.py` turns it into process groups.
"""

from dataclasses import dataclass

from nibble.engine.config import EngineConfig


@dataclass(frozen=True)
class Mesh:
    """The sizes of the three axes. Each property lists groups that together hold every rank once.

    The tensor axis varies fastest, so the ranks that communicate most are neighbours on one host:
    rank = (stage * data + replica) * tensor + shard.
    """

    pipeline: int = 1
    data: int = 1
    tensor: int = 1

    @classmethod
    def of(cls, config: EngineConfig) -> "Mesh":
        return cls(
            config.pipeline_parallel_size, config.data_parallel_size, config.tensor_parallel_size
        )

    @property
    def world_size(self) -> int:
        return self.pipeline * self.data * self.tensor

    @property
    def attention_groups(self) -> list[range]:
        """The tensor-parallel ranks of each replica of each stage."""
        return self._consecutive(self.tensor)

    @property
    def expert_groups(self) -> list[range]:
        """All ranks of each stage: its replicas hold one copy of the experts between them."""
        return self._consecutive(self.data * self.tensor)

    @property
    def data_groups(self) -> list[range]:
        """The ranks of a stage that hold the same shard of attention, one from each replica."""
        shards = range(self.tensor)
        return [stage[shard :: self.tensor] for stage in self.expert_groups for shard in shards]

    @property
    def replicas(self) -> list[list[int]]:
        """The ranks that follow each scheduler, in all stages. The first of them runs it."""
        groups = self.attention_groups
        return [
            [rank for group in groups[replica :: self.data] for rank in group]
            for replica in range(self.data)
        ]

    @property
    def stage_links(self) -> list[range]:
        """Each rank with its like in the next stage. A middle stage's ranks are in two of these."""
        stride = self.data * self.tensor
        return [range(rank, rank + stride + 1, stride) for rank in range(self.world_size - stride)]

    def stage_of(self, rank: int) -> int:
        return rank // (self.data * self.tensor)

    def _consecutive(self, size: int) -> list[range]:
        return [range(first, first + size) for first in range(0, self.world_size, size)]
