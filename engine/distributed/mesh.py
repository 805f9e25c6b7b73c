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
        """No option sets the pipeline size or the data size, so both are 1."""
        return cls(tensor=config.tensor_parallel_size)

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

    def _consecutive(self, size: int) -> list[range]:
        return [range(first, first + size) for first in range(0, self.world_size, size)]
