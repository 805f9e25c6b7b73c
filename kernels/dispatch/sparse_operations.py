"""The operations of sparse attention, each on its Triton kernel or on that kernel's torch twin."""

from torch import Tensor

from nibble.kernels.attention.sparse import entries, launcher, top_k
from nibble.kernels.dispatch import registry
from nibble.kernels.reference import sparse as reference
from nibble.kernels.runtime.workspace import Workspace
from nibble.kernels.sparse_specs import (
    CompressedAttention,
    EntryWriter,
    PagedCache,
    Picks,
    Selection,
    TokenRows,
)
from nibble.kernels.specs import MLA, Attention, AttentionMetadata


class SparseOperations:
    """A part of `Operations`. Padding tokens write no cache, and give finite rows."""

    enabled: frozenset[registry.Kernel]
    workspace: Workspace

    def write_entries(
        self,
        x: Tensor,
        q: Tensor | None,
        cache: PagedCache,
        waiting: PagedCache | None,
        tokens: TokenRows,
        spec: EntryWriter,
    ) -> Tensor | None:
        """Cache the keys of x [T, token width], and return q [T, heads, width] transformed.

        Both may have strided tokens. With pooling, `waiting` holds the unfinished groups.
        """
        kernel = entries if registry.CACHE_ENTRIES in self.enabled else reference
        return kernel.write_entries(x, q, cache, waiting, tokens, spec)

    def pick(
        self,
        q: Tensor,
        weights: Tensor | None,
        keys: PagedCache,
        target: PagedCache,
        tokens: TokenRows,
        selection: Selection,
    ) -> Picks:
        """Score the candidates in `keys`, and list the best ones' entries in `target`.

        q [T, heads, width] is a result of `write_entries`; weights [T, heads] may be a view.
        """
        if registry.INDEXER in self.enabled:
            return top_k.pick(q, weights, keys, target, tokens, selection, self.workspace)
        return reference.pick(q, weights, keys, target, tokens, selection)

    def attend_picked(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: Tensor,
        paging: AttentionMetadata,
        spec: Attention,
        tokens: TokenRows,
        picks: Picks,
    ) -> Tensor:
        """Do what `attend` does, but attend to the picks alone."""
        kernel = launcher if registry.SPARSE_ATTENTION in self.enabled else reference
        return kernel.attend(q, k, v, cache, paging, spec, tokens, picks)

    def attend_latent_picked(
        self,
        q: Tensor,
        kv: Tensor,
        cache: Tensor,
        paging: AttentionMetadata,
        spec: MLA,
        tokens: TokenRows,
        picks: Picks,
    ) -> Tensor:
        """Do what `attend_latent` does, but attend to the picks alone."""
        kernel = launcher if registry.SPARSE_ATTENTION in self.enabled else reference
        return kernel.attend_latent(q, kv, cache, paging, spec, tokens, picks)

    def attend_compressed(
        self,
        q: Tensor,
        window: PagedCache,
        compressed: PagedCache | None,
        spec: CompressedAttention,
        tokens: TokenRows,
        picks: Picks | None,
    ) -> Tensor:
        """Attend to the window and to the picked or, without picks, all compressed entries.

        q [T, heads, width] is a result of `write_entries`. The result is [T, heads * width].
        """
        kernel = launcher if registry.SPARSE_ATTENTION in self.enabled else reference
        return kernel.attend_compressed(q, window, compressed, spec, tokens, picks)
