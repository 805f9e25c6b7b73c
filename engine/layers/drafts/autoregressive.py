"""EAGLE-3 and MTP, which draft one token in each pass.

A pass pairs the state at position i with the token at i + 1, and predicts the token at i + 2. The
first state is the target's, and each later one comes from the draft's previous pass.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from nibble.engine.layers.attention import GroupedQueryAttention
from nibble.engine.layers.batch import Batch
from nibble.engine.layers.builder import Builder
from nibble.engine.layers.drafts.architecture import DraftArchitecture, Eagle3Config, MTPConfig
from nibble.engine.layers.drafts.decoder import DraftDecoder, replicated_linear
from nibble.engine.layers.drafts.vocabulary import DraftVocabulary
from nibble.kernels.specs import PendingNorm


class AutoregressiveDraft(DraftDecoder, ABC):
    feeds_back_normed = True

    def __init__(
        self, build: Builder, architecture: DraftArchitecture, vocabulary: DraftVocabulary
    ) -> None:
        super().__init__(build, architecture, vocabulary)
        first, caching = self.blocks[0], [bool(block.cache_specs) for block in self.blocks]
        self._num_caching = len(caching) - caching[::-1].index(True)
        # The usual draft has one layer, whose keys and values can be had without attending.
        self._first = (
            first
            if isinstance(first, GroupedQueryAttention) and len(self.cache_specs) == 1
            else None
        )
        self.state_size, self._kv = self.hidden_size, None
        if self._first and self._first.kv_projections:
            self._kv = build.merged_linear(self._first.kv_projections, self._first.input_size)

    def state_of(self, taps: Tensor) -> Tensor:
        """Map the target's tapped states [T, taps * hidden] to the draft's states [T, hidden]."""
        return taps

    @abstractmethod
    def join(self, tokens: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """Return the first block's normed input, and the residual stream that its output joins."""

    def cache_context(self, tokens: Tensor, states: Tensor, batch: Batch) -> None:
        """Fill the KV cache for tokens [T] and the states before them, and do no more than that."""
        x, stream = self.join(tokens, states)
        if self._first is None:
            self._run(x, stream, batch, self._num_caching)
        elif self._kv:
            self._first.cache_only(self._kv(x), self.with_own_caches(batch))

    def draft(self, tokens: Tensor, states: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Run a pass. Return the drafted tokens [T], and the next pass's states."""
        pending = self._run(*self.join(tokens, states), batch, len(self.blocks))
        hidden = self.backend.apply_norm(pending)
        tokens = self.vocabulary.target_ids(self.vocabulary.logits(hidden).argmax(1))
        return tokens, hidden if self.feeds_back_normed else pending.stream

    def _run(self, x: Tensor, stream: Tensor, batch: Batch, num_blocks: int) -> PendingNorm:
        batch, first = self.with_own_caches(batch), self.blocks[0]
        output = first.group.all_reduce(first(x, batch))
        # The sum is made in `output`, since `stream` may be the caller's states.
        pending = PendingNorm(stream, output, self.norms[1], self.eps)
        return self.run_blocks(range(1, num_blocks), pending, batch)


class Eagle3(AutoregressiveDraft):
    """An EAGLE-3 draft, whose first attention reads the normed embedding and state side by side."""

    def __init__(
        self,
        build: Builder,
        architecture: DraftArchitecture,
        vocabulary: DraftVocabulary,
        config: Eagle3Config,
        tap_size: int,
    ) -> None:
        super().__init__(build, architecture, vocabulary)
        self.norm_before_residual = config.norm_before_residual
        self.feeds_back_normed = config.norm_output
        count = len(architecture.taps)
        self.fc = replicated_linear(build, "fc", self.hidden_size, count * tap_size)
        self.taps_norm = None
        if config.norm_taps_together:
            self.taps_norm = build.norm("input_norm", count * tap_size)
        each = range(count if config.norm_each_tap else 0)
        self.tap_norms = [build.norm(f"fc_norm.{index}", tap_size) for index in each]
        self.state_norm = build.norm("model.layers.0.hidden_norm", self.hidden_size)

    def state_of(self, taps: Tensor) -> Tensor:
        if self.taps_norm is not None:
            taps = self.norm(taps, self.taps_norm)
        if self.tap_norms:
            parts = taps.chunk(len(self.tap_norms), dim=1)
            taps = torch.cat(list(map(self.norm, parts, self.tap_norms)), dim=1)
        return self.fc(taps)

    def join(self, tokens: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        embeddings = self.norm(self.vocabulary.embed(tokens), self.norms[0])
        normed = self.norm(states, self.state_norm)
        return torch.cat([embeddings, normed], 1), normed if self.norm_before_residual else states


class MTP(AutoregressiveDraft):
    """A multi-token prediction layer: a projection of the embedding and the state, and a layer."""

    def __init__(
        self,
        build: Builder,
        architecture: DraftArchitecture,
        vocabulary: DraftVocabulary,
        config: MTPConfig,
    ) -> None:
        super().__init__(build, architecture, vocabulary)
        size, self.feeds_back_normed = self.hidden_size, config.feeds_back_normed
        self.embedding_norm = build.norm(config.embedding_norm, size)
        self.state_norm = build.norm(config.state_norm, size)
        self.projection = replicated_linear(build, config.projection, size, 2 * size)
        # Some checkpoints store copies of the target's embedding and head here.
        for copy in ("embed_tokens", "shared_head.head"):
            build.weights.skip(f"{architecture.decoder.names.layer.format(0)}.{copy}")

    def join(self, tokens: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        embeddings = self.norm(self.vocabulary.embed(tokens), self.embedding_norm)
        stream = self.projection(torch.cat([embeddings, self.norm(states, self.state_norm)], 1))
        return self.norm(stream, self.norms[0]), stream
