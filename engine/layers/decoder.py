"""What every family shares: a list of blocks, each of which adds to the residual after a norm."""

import copy
from collections.abc import Iterable, Sequence

from torch import Tensor

from nibble.engine.layers import architecture as shapes
from nibble.engine.layers.attention import GroupedAttention
from nibble.engine.layers.batch import Batch
from nibble.engine.layers.builder import Builder
from nibble.engine.layers.feed_forward import MLP, MoE
from nibble.engine.layers.latent_attention import LatentAttention
from nibble.engine.layers.recurrent import DeltaNet, MambaLayer
from nibble.engine.layers.vocabulary import Vocabulary

Mixer = GroupedAttention | LatentAttention | MambaLayer | DeltaNet  # each has a cache
Block = Mixer | MLP | MoE


def load_block(build: Builder, index: int, shape: shapes.BlockShape) -> Block:
    """One of the blocks of layer `index`."""
    layer = f"model.layers.{index}"
    match shape:
        case shapes.AttentionShape():
            return GroupedAttention(build, f"{layer}.{shape.module}", shape)
        case shapes.LatentAttentionShape():
            return LatentAttention(build, f"{layer}.self_attn", shape)
        case shapes.MambaShape():
            return MambaLayer(build, f"{layer}.mixer", shape)
        case shapes.DeltaNetShape():
            return DeltaNet(build, f"{layer}.linear_attn", shape)
        case shapes.MLPShape():
            return MLP(build, layer, shape)
        case shapes.MoEShape():
            return MoE(build, layer, shape, index)


class Model:
    """One rank's share of a model. All ranks make the same calls and get the same results."""

    def __init__(
        self, build: Builder, architecture: shapes.Architecture, blocks: Iterable[Block]
    ) -> None:
        self.backend, self.architecture = build.backend, architecture
        self.vocab_size, self.hidden_size = architecture.vocab_size, architecture.hidden_size
        self.max_positions = architecture.rope.max_positions
        self.vocabulary = Vocabulary(build, architecture)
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
        residual, cache = self.vocabulary.embed(tokens), iter(caches)
        if architecture.embedding_scale != 1:
            residual *= architecture.embedding_scale
        # Each block's output joins the residual inside the norm that follows it.
        x = norm(residual, self.norms[0], eps)
        for block, next_norm in zip(self.blocks, self.norms[1:], strict=True):
            x = block(x, batch, next(cache)) if isinstance(block, Mixer) else block(x)
            x = norm(x, next_norm, eps, residual, scale)
        return x

    def one_of_each(self) -> "Model":
        """With only the first block of each shape: the same kernels, in far fewer launches."""
        kinds = [shape for layer in self.architecture.layers for shape in layer]
        short = copy.copy(self)
        short.blocks = [self.blocks[i] for i, kind in enumerate(kinds) if kinds.index(kind) == i]
        short.norms = self.norms[: len(short.blocks) + 1]
        short.cache_specs = [block.cache_spec for block in short.blocks if isinstance(block, Mixer)]
        return short

    def logits(self, hidden: Tensor) -> Tensor:
        """[S, hidden_size] to [S, vocab_size], whole on every rank."""
        scale = self.architecture.logit_scale
        return self.vocabulary.logits(hidden if scale == 1 else hidden * scale)
