"""What every family shares: a list of blocks, each of which adds to the residual after a norm."""

import copy
from collections.abc import Iterable, Sequence

from torch import Tensor

from nibble.engine.layers.architecture import (
    Architecture,
    AttentionConfig,
    BlockConfig,
    DeltaNetConfig,
    LatentAttentionConfig,
    MambaConfig,
    MLPConfig,
    MoEConfig,
)
from nibble.engine.layers.attention import GroupedQueryAttention
from nibble.engine.layers.batch import Batch
from nibble.engine.layers.builder import Builder
from nibble.engine.layers.feed_forward import MLP, MoE
from nibble.engine.layers.latent_attention import LatentAttention
from nibble.engine.layers.recurrent import GatedDeltaNet, Mamba2Mixer
from nibble.engine.layers.vocabulary import VocabParallelEmbedding

Mixer = GroupedQueryAttention | LatentAttention | Mamba2Mixer | GatedDeltaNet  # each has a cache
Block = Mixer | MLP | MoE


def load_block(build: Builder, index: int, config: BlockConfig) -> Block:
    """One of the blocks of layer `index`."""
    layer = f"model.layers.{index}"
    match config:
        case AttentionConfig():
            return GroupedQueryAttention(build, f"{layer}.{config.module}", config)
        case LatentAttentionConfig():
            return LatentAttention(build, f"{layer}.self_attn", config)
        case MambaConfig():
            return Mamba2Mixer(build, f"{layer}.mixer", config)
        case DeltaNetConfig():
            return GatedDeltaNet(build, f"{layer}.linear_attn", config)
        case MLPConfig():
            return MLP(build, layer, config)
        case MoEConfig():
            return MoE(build, layer, config, index)


class Model:
    """One rank's share of a model. All ranks make the same calls and get the same results."""

    def __init__(self, build: Builder, architecture: Architecture, blocks: Iterable[Block]) -> None:
        self.backend, self.architecture = build.backend, architecture
        self.vocab_size, self.hidden_size = architecture.vocab_size, architecture.hidden_size
        self.max_positions = architecture.rope.max_positions
        self.embedding = VocabParallelEmbedding(build, architecture)
        self.blocks = list(blocks)
        layers, names = range(len(architecture.layers)), architecture.names
        norms = [f"model.layers.{index}.{norm}" for index in layers for norm in names.norms]
        self.norms = [build.norm(name, self.hidden_size) for name in [*norms, names.final_norm]]
        self.cache_specs = [block.cache_spec for block in self.blocks if isinstance(block, Mixer)]
        self.weight_bytes = build.nbytes

    def forward(self, tokens: Tensor, batch: Batch, caches: Sequence[Tensor]) -> Tensor:
        """int32 [T] to hidden states [T, hidden_size], after the final norm."""
        norm, architecture = self.backend.rms_norm, self.architecture
        eps, scale = architecture.norm_eps, architecture.residual_scale
        residual, cache = self.embedding.embed(tokens), iter(caches)
        if architecture.embedding_scale != 1:
            residual *= architecture.embedding_scale
        # Each block's output joins the residual inside the norm that follows it.
        x = norm(residual, self.norms[0], eps)
        for block, next_norm in zip(self.blocks, self.norms[1:], strict=True):
            x = block(x, batch, next(cache)) if isinstance(block, Mixer) else block(x)
            x = norm(x, next_norm, eps, residual, scale)
        return x

    def with_distinct_blocks(self) -> "Model":
        """With only the first block of each config: the same kernels, in far fewer launches."""
        kinds = [config for layer in self.architecture.layers for config in layer]
        short = copy.copy(self)
        short.blocks = [self.blocks[i] for i, kind in enumerate(kinds) if kinds.index(kind) == i]
        short.norms = self.norms[: len(short.blocks) + 1]
        short.cache_specs = [block.cache_spec for block in short.blocks if isinstance(block, Mixer)]
        return short

    def logits(self, hidden: Tensor) -> Tensor:
        """[S, hidden_size] to [S, vocab_size], whole on every rank."""
        scale = self.architecture.logit_scale
        return self.embedding.logits(hidden if scale == 1 else hidden * scale)
