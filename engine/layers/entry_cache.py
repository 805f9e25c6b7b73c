"""The caches of an indexer's keys and of compressed KV, with their unfinished groups."""

import torch
from torch import Tensor

from nibble.engine.layers.batch import Batch
from nibble.engine.layers.builder import Builder
from nibble.kernels.dispatch.probes.sparse import EntriesProbe
from nibble.kernels.sparse_specs import EntryWriter, PagedCache
from nibble.kernels.specs import CacheSpec


class EntryCache:
    """A paged cache of one vector for each token or group, and of a group's tokens until it ends.

    Those wait under their positions, as keys do. So a chunk's end, a prefix hit, a preemption and a
    rejected draft need nothing of their own: an entry is written whenever its last token is.
    """

    def __init__(
        self,
        build: Builder,
        name: str,
        width: int,
        writer: EntryWriter,
        num_heads: int = 0,
        *,
        held: bool = True,
        window: int | None = None,
        dtype: torch.dtype | None = None,
        tokens_per_entry: int | None = None,
    ) -> None:
        """`num_heads` is that of the queries. Unless `held`, this rank only lists the caches.

        With fewer `tokens_per_entry` than a group has, only the place of its last tokens is used.
        """
        self.backend, self.name, self.writer = build.backend, name, writer
        pooling = writer.pooling
        ratio = tokens_per_entry or (pooling.ratio if pooling else 1)
        self.spec = CacheSpec(int(held), width, True, window, dtype, ratio)
        self.token_width = pooling.token_width(width) if pooling else width
        self.waiting = None
        if pooling:
            self.waiting = CacheSpec(
                int(held), self.token_width, latent=True, window=pooling.window
            )
        self.specs = {name: self.spec} | ({f"{name}.waiting": self.waiting} if self.waiting else {})
        self.scales = None
        if dtype and dtype.itemsize == 1:  # Entries come out of a norm, so they fit FP8's range.
            self.scales = torch.ones(2, 1, device=self.backend.device)
        if held:
            self.backend.declare(EntriesProbe(writer, num_heads, self.spec, self.waiting))

    def paged(self, batch: Batch) -> PagedCache:
        return batch.paged(self.name, self.spec, self.scales)

    def write(self, x: Tensor, batch: Batch) -> None:
        """Cache the keys of x [T, token_width]."""
        self._write(x, None, batch)

    def write_and_transform(self, x: Tensor, q: Tensor, batch: Batch) -> Tensor:
        """Do what `write` does, and return q [T, heads * width] transformed: [T, heads, width]."""
        queries = self._write(x, q.unflatten(1, (-1, self.spec.head_dim)), batch)
        assert queries is not None
        return queries

    def _write(self, x: Tensor, q: Tensor | None, batch: Batch) -> Tensor | None:
        waiting = batch.paged(f"{self.name}.waiting", self.waiting) if self.waiting else None
        caches = self.paged(batch), waiting
        return self.backend.write_entries(x, q, *caches, batch.token_rows, self.writer)
