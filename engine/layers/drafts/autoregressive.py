"""EAGLE-3 and MTP, which draft one token in each pass.

A pass pairs the state at position i with the token at i + 1, and predicts the token at i + 2. The
first state is the target's, and each later one comes from the draft's previous pass.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from nibble.engine.layers.batch import Batch
from nibble.engine.layers.builder import Builder
from nibble.engine.layers.drafts.architecture import DraftArchitecture, Eagle3Config, MTPConfig
from nibble.engine.layers.drafts.decoder import DraftDecoder, replicated_linear
from nibble.engine.layers.drafts.vocabulary import DraftVocabulary
from nibble.kernels.specs import PendingNorm


class AutoregressiveDraft(DraftDecoder, ABC):
    """A pass is `attend`, which fills the KV cache, and `predict`, which only drafting needs."""

    feeds_back_normed = True

    @property
    def num_attending(self) -> int:
        """The number of blocks up to the last one that has a cache."""
        return max(index + 1 for index, block in enumerate(self.blocks) if block.cache_specs)

    def state_of(self, taps: Tensor) -> Tensor:
        """Map the target's tapped states [T, taps * hidden] to the draft's states [T, hidden]."""
        return taps

    @abstractmethod
    def attend(self, tokens: Tensor, states: Tensor, batch: Batch) -> PendingNorm:
        """Run the first `num_attending` blocks on tokens [T] and the states before them."""

    def predict(self, pending: PendingNorm, batch: Batch) -> tuple[Tensor, Tensor]:
        """Run the other blocks. Return the drafted tokens [T], and the next pass's states."""
        pending = self.run_blocks(range(self.num_attending, len(self.blocks)), pending, batch)
        hidden = self.backend.apply_norm(pending)
        tokens = self.vocabulary.target_ids(self.vocabulary.logits(hidden).argmax(1))
        return tokens, hidden if self.feeds_back_normed else pending.stream


class Eagle3(AutoregressiveDraft):
    """Its first attention reads the normed embedding and the normed state side by side."""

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

    def attend(self, tokens: Tensor, states: Tensor, batch: Batch) -> PendingNorm:
        batch, attention = self.with_own_caches(batch), self.blocks[0]
        embeddings = self.norm(self.vocabulary.embed(tokens), self.norms[0])
        normed = self.norm(states, self.state_norm)
        output = attention.group.all_reduce(attention(torch.cat([embeddings, normed], 1), batch))
        # The sum is made in `output`, so the caller's states are left as they are.
        residual = normed if self.norm_before_residual else states
        pending = PendingNorm(residual, output, self.norms[1], self.eps)
        return self.run_blocks(range(1, self.num_attending), pending, batch)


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
        size = self.hidden_size
        self.embedding_norm = build.norm(config.embedding_norm, size)
        self.state_norm = build.norm(config.state_norm, size)
        self.projection = replicated_linear(build, config.projection, size, 2 * size)
        # Some checkpoints store copies of the target's embedding and head here.
        for copy in ("embed_tokens", "shared_head.head"):
            build.weights.skip(f"{architecture.decoder.names.layer.format(0)}.{copy}")

    def attend(self, tokens: Tensor, states: Tensor, batch: Batch) -> PendingNorm:
        embeddings = self.norm(self.vocabulary.embed(tokens), self.embedding_norm)
        stream = self.projection(torch.cat([embeddings, self.norm(states, self.state_norm)], 1))
        pending = self.before_block(0, stream)
        return self.run_blocks(range(self.num_attending), pending, self.with_own_caches(batch))
