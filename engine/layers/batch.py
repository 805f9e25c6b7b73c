"""The inputs of one forward pass besides the token ids: the caches, and how to index them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from nibble.kernels.sparse_specs import PagedCache, Picks, TokenRows
from nibble.kernels.specs import AttentionMetadata, CacheSpec, RecurrentMetadata

Recurrence = Callable[[RecurrentMetadata], Tensor]


@dataclass(frozen=True)
class Batch:
    caches: Mapping[str, Tensor]  # under the names that the blocks give in `cache_specs`
    attention: Mapping[str, AttentionMetadata]  # for each cache group, by `CacheSpec.group`
    recurrent: RecurrentMetadata  # shared by all recurrent blocks
    # In a verify step, each recurrent block appends its recurrence, to run again on fewer tokens.
    replays: list[Recurrence] | None = None
    # The latest indexer's picks, for the layers after it that share them.
    picks: list[Picks] = field(default_factory=list)
    token_ids: Tensor | None = None  # int32 [T], in a model whose blocks read them

    @cached_property
    def num_real_tokens(self) -> Tensor:
        """The number of tokens before the padding: int32 [1], on the device."""
        metadata: AttentionMetadata | RecurrentMetadata
        metadata = next(iter(self.attention.values()), self.recurrent)
        return metadata.query_start_loc[-1:]

    @cached_property
    def is_padding(self) -> Tensor:
        """Whether each token is padding: bool [T, 1]."""
        positions = next(iter(self.attention.values())).positions
        indices = torch.arange(len(positions), dtype=torch.int32, device=positions.device)
        return (indices >= self.num_real_tokens)[:, None]

    @cached_property
    def token_rows(self) -> TokenRows:
        """Each token's row and length, which are the same in every cache group."""
        return TokenRows.of(next(iter(self.attention.values())))

    def paged(self, name: str, spec: CacheSpec, scales: Tensor | None = None) -> PagedCache:
        """Return a cache with its group's page table."""
        table = self.attention[spec.group].page_table
        return PagedCache(self.caches[name], table, spec.tokens_per_entry, scales)
