"""The MTP layer of a model with several residual streams, whose state is all of those."""

from torch import Tensor

from nibble.engine.layers.batch import Batch
from nibble.engine.layers.builder import Builder
from nibble.engine.layers.drafts.architecture import DraftArchitecture, MTPConfig
from nibble.engine.layers.drafts.autoregressive import AutoregressiveDraft
from nibble.engine.layers.drafts.decoder import replicated_linear
from nibble.engine.layers.drafts.vocabulary import DraftVocabulary


class StreamsMTP(AutoregressiveDraft):
    """Projects each of the streams, adds the projected embedding to it, and runs one layer."""

    def __init__(
        self,
        build: Builder,
        architecture: DraftArchitecture,
        vocabulary: DraftVocabulary,
        config: MTPConfig,
    ) -> None:
        super().__init__(build, architecture, vocabulary)
        assert self.streams and config.state_projection
        size = self.hidden_size
        self.state_size = self.streams.count * size
        self.embedding_norm = build.norm(config.embedding_norm, size)
        self.state_norm = build.norm(
            config.state_norm, self.state_size if config.norm_spans_streams else size
        )
        self.embedding_projection = replicated_linear(build, config.projection, size, size)
        self.state_projection = replicated_linear(build, config.state_projection, size, size)
        for copy in ("emb", "head"):  # DeepSeek-V4 may store the target's once more.
            build.weights.skip(f"{architecture.decoder.names.layer.format(0)}.{copy}")

    def join(self, tokens: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """Return the projected embeddings [T, 1, hidden] and streams [T, N, hidden]."""
        embeddings = self.norm(self.vocabulary.embed(tokens), self.embedding_norm)
        normed = self.norm(states.reshape(-1, len(self.state_norm)), self.state_norm)
        streams = self.state_projection(normed.view(-1, self.hidden_size))
        return self.embedding_projection(embeddings)[:, None], streams.unflatten(
            0, (len(tokens), -1)
        )

    def cache_context(self, tokens: Tensor, states: Tensor, batch: Batch) -> None:
        self._run_streams(tokens, states, batch, self._num_caching)

    def draft(self, tokens: Tensor, states: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        hidden, streams = self._run_streams(tokens, states, batch, len(self.blocks))
        drafts = self.vocabulary.target_ids(self.vocabulary.logits(hidden).argmax(1))
        return drafts, streams.flatten(1)

    def _run_streams(
        self, tokens: Tensor, states: Tensor, batch: Batch, num_blocks: int
    ) -> tuple[Tensor, Tensor]:
        assert self.streams
        embeddings, streams = self.join(tokens, states)
        mixing, blocks = self.streams.shortened(num_blocks), self.blocks[:num_blocks]
        return mixing.run(blocks, tokens, streams + embeddings, self.with_own_caches(batch))
