"""The stack of layers that every family shares."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from nibble.engine.batch import Batch
from nibble.engine.layers.attention import GroupedAttention
from nibble.engine.layers.builder import Builder
from nibble.engine.layers.feed_forward import MLP, MoE
from nibble.engine.layers.latent_attention import LatentAttention
from nibble.engine.layers.shapes import Architecture, AttentionShape, LayerShape, MLPShape
from nibble.engine.layers.vocabulary import Vocabulary


class Layer:
    def __init__(self, build: Builder, index: int, shape: LayerShape) -> None:
        name, hidden = f"model.layers.{index}", build.hidden_size
        self.attention_norm = build.vector(f"{name}.input_layernorm.weight", hidden)
        self.attention = (
            GroupedAttention(build, f"{name}.self_attn", shape.attention)
            if isinstance(shape.attention, AttentionShape)
            else LatentAttention(build, f"{name}.self_attn", shape.attention)
        )
        self.feed_forward_norm = build.vector(f"{name}.post_attention_layernorm.weight", hidden)
        self.feed_forward = (
            MLP(build, name, shape.feed_forward)
            if isinstance(shape.feed_forward, MLPShape)
            else MoE(build, name, shape.feed_forward, index)
        )


class Model:
    """One rank's share of a model. All ranks make the same calls and get the same results."""

    def __init__(self, build: Builder, architecture: Architecture, layers: Iterable[Layer]) -> None:
        self.backend, self.architecture = build.backend, architecture
        self.vocab_size, self.hidden_size = architecture.vocab_size, architecture.hidden_size
        self.max_positions = architecture.rope.max_positions
        self.vocabulary = Vocabulary(build, self.vocab_size, architecture.tied)
        self.layers = list(layers)
        self.final_norm = build.vector("model.norm.weight", self.hidden_size)
        self.cache_specs = [layer.attention.cache_spec for layer in self.layers]
        self.weight_bytes = build.nbytes

    def forward(self, tokens: Tensor, batch: Batch, caches: Sequence[Tensor]) -> Tensor:
        """int32 [T] to hidden states [T, hidden_size], after the final norm."""
        norm, architecture = self.backend.rms_norm, self.architecture
        eps, scale = architecture.norm_eps, architecture.residual_scale
        residual = self.vocabulary.embed(tokens)
        if architecture.embedding_scale != 1:
            residual *= architecture.embedding_scale
        # Each block's output joins the residual inside the norm that follows it.
        next_norms = [layer.attention_norm for layer in self.layers[1:]] + [self.final_norm]
        x = norm(residual, self.layers[0].attention_norm, eps)
        for layer, cache, next_norm in zip(self.layers, caches, next_norms, strict=True):
            x = layer.attention(x, batch, cache)
            x = norm(x, layer.feed_forward_norm, eps, residual, scale)
            x = norm(layer.feed_forward(x), next_norm, eps, residual, scale)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        """[S, hidden_size] to [S, vocab_size], whole on every rank."""
        scale = self.architecture.logit_scale
        return self.vocabulary.logits(hidden if scale == 1 else hidden * scale)
