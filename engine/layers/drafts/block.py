"""DFlash and DSpark, which draft a whole block of tokens in one pass.

The context never passes through their layers: each layer's keys and values for it are projected
from the target's tapped states. A pass runs over the newest token, the anchor, and mask tokens.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from nibble.engine.layers.attention import GroupedQueryAttention
from nibble.engine.layers.batch import Batch
from nibble.engine.layers.builder import Builder
from nibble.engine.layers.drafts.architecture import BlockDraftConfig, DraftArchitecture
from nibble.engine.layers.drafts.decoder import DraftDecoder, replicated_linear
from nibble.engine.layers.drafts.dflash2 import CandidateSelector, ConvolvedBlock
from nibble.engine.layers.drafts.vocabulary import DraftVocabulary
from nibble.kernels.specs import PendingNorm


class BlockDraft(DraftDecoder):
    def __init__(
        self,
        build: Builder,
        architecture: DraftArchitecture,
        vocabulary: DraftVocabulary,
        config: BlockDraftConfig,
        tap_size: int,
    ) -> None:
        super().__init__(build, architecture, vocabulary)
        self.config = config
        self.length = architecture.num_tokens + (not config.sample_from_anchor)  # of a pass
        self.fc = replicated_linear(
            build, "fc", self.hidden_size, len(architecture.taps) * tap_size
        )
        self.context_norm = build.norm("hidden_norm", self.hidden_size)
        self.attentions = [
            block
            for block in self.blocks
            if isinstance(block, GroupedQueryAttention) and block.kv_projections
        ]
        parts = [part for attention in self.attentions for part in attention.kv_projections]
        self.context_kv = build.merged_linear(parts, self.hidden_size) if parts else None
        self.markov = (
            MarkovHead(build, architecture, config.markov_rank) if config.markov_rank else None
        )
        self.selector = config.dflash2 and CandidateSelector(build, architecture, config.dflash2)
        if config.dflash2:
            for index, block in enumerate(self.blocks):
                name = f"model.layers.{index // 2}.{('attention', 'mlp')[index % 2]}_conv"
                self.blocks[index] = ConvolvedBlock(build, name, block, config.dflash2, self.length)
        build.weights.skip("confidence_head")  # The engine measures acceptance instead.

    def cache_context(self, taps: Tensor, batch: Batch) -> None:
        """Cache every layer's keys and values for the target's states [T, taps * hidden]."""
        if not self.context_kv:  # This rank has no heads.
            return
        kv = self.context_kv(self.norm(self.fc(taps), self.context_norm))
        widths = [
            2 * each.cache_spec.num_heads * each.cache_spec.head_dim for each in self.attentions
        ]
        batch = self.with_own_caches(batch)
        for attention, own in zip(self.attentions, kv.split(widths, dim=1), strict=True):
            attention.cache_only(own, batch)

    def draft(self, anchors: Tensor, batches: Mapping[bool, Batch], count: int) -> Tensor:
        """Draft `count` tokens [S, count] after the `anchors` [S].

        `batches` describe the pass of `length` tokens, for each value in `config.causal`.
        """
        tokens = anchors.new_full((len(anchors), self.length), self.config.mask_token)
        tokens[:, 0] = anchors
        batches = {causal: self.with_own_caches(batch) for causal, batch in batches.items()}
        pending = PendingNorm(
            self.vocabulary.embed(tokens.flatten()), None, self.norms[0], self.eps
        )
        for layer, causal in enumerate(self.config.causal):
            pending = self.run_blocks(range(2 * layer, 2 * layer + 2), pending, batches[causal])
        hidden = self.backend.apply_norm(pending).unflatten(0, tokens.shape)
        hidden = hidden.narrow(1, 0 if self.config.sample_from_anchor else 1, count).flatten(0, 1)
        logits = self.vocabulary.logits(hidden).unflatten(0, (-1, count))
        if self.selector:
            return self.selector.choose(anchors, logits, hidden, self.vocabulary)
        if self.markov:
            return self.markov.choose(anchors, logits, self.vocabulary)
        return self.vocabulary.target_ids(logits.argmax(2))


class MarkovHead:
    """DSpark's low-rank bias on each position's logits, from the token drafted before it."""

    def __init__(self, build: Builder, architecture: DraftArchitecture, rank: int) -> None:
        self.table = build.matrix("markov_head.markov_w1", architecture.decoder.vocab_size, rank)
        self.bias = replicated_linear(build, "markov_head.markov_w2", architecture.head_size, rank)

    def choose(self, anchors: Tensor, logits: Tensor, vocabulary: DraftVocabulary) -> Tensor:
        tokens = [anchors]
        for scores in logits.unbind(1):
            biased = self.bias(self.table.index_select(0, tokens[-1])).add_(scores)
            tokens.append(vocabulary.target_ids(biased.argmax(1)))
        return torch.stack(tokens[1:], dim=1)
