"""What a model is told about one step."""

from collections.abc import Mapping
from dataclasses import dataclass

from nibble.kernels.specs import AttentionMetadata, CacheSpec, RecurrentMetadata


@dataclass(frozen=True)
class Batch:
    """Layers with the same window form a group, and each group has its own pages."""

    groups: Mapping[int | None, AttentionMetadata]
    recurrence: RecurrentMetadata | None = None  # for all recurrent layers, if the model has any

    def paging(self, spec: CacheSpec) -> AttentionMetadata:
        return self.groups[spec.window]
