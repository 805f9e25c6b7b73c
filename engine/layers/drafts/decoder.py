"""What all draft models share: a vocabulary, and decoder layers with a KV cache of their own."""

from dataclasses import replace

from torch import Tensor

from nibble.engine.layers.batch import Batch
from nibble.engine.layers.builder import Builder, Projection
from nibble.engine.layers.decoder import load_block, load_norms
from nibble.engine.layers.drafts.architecture import DraftArchitecture
from nibble.engine.layers.drafts.vocabulary import DraftVocabulary
from nibble.kernels.dispatch.backend import Dense
from nibble.kernels.specs import CacheSpec, PendingNorm

_CACHE_PREFIX = "draft."  # A draft's layers may be named as its target's are.


class DraftDecoder:
    """One rank's shard of a draft. All ranks make the same calls and get the same results."""

    def __init__(
        self, build: Builder, architecture: DraftArchitecture, vocabulary: DraftVocabulary
    ) -> None:
        self.backend, self.architecture, self.vocabulary = build.backend, architecture, vocabulary
        self.hidden_size, self.eps = build.hidden_size, build.norm_eps
        layers = architecture.decoder.layers
        self.blocks = [
            load_block(build, index, block) for index, layer in enumerate(layers) for block in layer
        ]
        self.norms, self.streams = load_norms(build, architecture.decoder)
        self.cache_specs = {
            _CACHE_PREFIX + name: spec
            for block in self.blocks
            for name, spec in block.cache_specs.items()
            if isinstance(spec, CacheSpec)
        }

    def with_own_caches(self, batch: Batch) -> Batch:
        """Return the batch with the draft's caches, under the names that its blocks know."""
        caches = {name.removeprefix(_CACHE_PREFIX): batch.caches[name] for name in self.cache_specs}
        return replace(batch, caches=caches)

    def run_blocks(self, indices: range, pending: PendingNorm, batch: Batch) -> PendingNorm:
        for index in indices:
            block = self.blocks[index]
            x = pending if block.fuses_norm else self.backend.apply_norm(pending)
            output = block.group.all_reduce(block(x, batch))
            pending = PendingNorm(output, pending.stream, self.norms[index + 1], self.eps)
        return pending

    def norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.backend.rms_norm(x, weight, self.eps)


def replicated_linear(build: Builder, module: str, n: int, k: int) -> Dense:
    """Build a small projection whole on every rank, which spares a collective."""
    return build.merged_linear([Projection.whole(module, n)], k)
