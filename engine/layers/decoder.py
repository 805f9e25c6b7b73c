"""The pre-norm decoder that every family shares: an embedding, a list of blocks and an LM head."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Protocol

import torch
from torch import Tensor

from nibble.engine.distributed.group import Group
from nibble.engine.layers.architecture import (
    Architecture,
    AttentionConfig,
    BlockConfig,
    CompressedAttentionConfig,
    DeltaNetConfig,
    KDAConfig,
    LatentAttentionConfig,
    MambaConfig,
    MLPConfig,
    MoEConfig,
    SandwichConfig,
)
from nibble.engine.layers.attention import GroupedQueryAttention
from nibble.engine.layers.batch import Batch
from nibble.engine.layers.builder import Builder
from nibble.engine.layers.compressed_attention import CompressedKVAttention
from nibble.engine.layers.feed_forward import MLP, MoE
from nibble.engine.layers.kda import KimiDeltaAttention
from nibble.engine.layers.latent_attention import LatentAttention
from nibble.engine.layers.recurrent import GatedDeltaNet, Mamba2Mixer
from nibble.engine.layers.sandwich import SandwichFeedForward
from nibble.engine.layers.stage import Stage
from nibble.engine.layers.streams import ResidualStreams
from nibble.engine.layers.vocabulary import VocabParallelEmbedding
from nibble.kernels.dispatch.probes.elementwise import RmsNormProbe
from nibble.kernels.dispatch.probes.sampling import SamplingProbe
from nibble.kernels.moe import norm_router
from nibble.kernels.sampling.state import SamplerInputs
from nibble.kernels.specs import CacheSpec, PendingNorm, StateSpec


class Block(Protocol):
    """One rank's shard of an attention, recurrent, MLP or MoE block."""

    @property
    def group(self) -> Group:
        """The ranks whose partial sums add up to the block's output."""

    @property
    def cache_specs(self) -> Mapping[str, CacheSpec | StateSpec]:
        """The caches that the block needs in `Batch.caches`, by names unique in the model.

        A rank with an empty shard lists them too, so that all ranks have the same cache groups.
        """

    @property
    def fuses_norm(self) -> bool:
        """Whether its input may be a `PendingNorm`, which its first operation evaluates."""

    def __call__(self, x: Any, batch: Batch) -> Tensor:
        """Map the normed hidden states [T, hidden] to this rank's partial sum [T, hidden].

        The caller does the all-reduce. A block communicates only if a norm inside it spans ranks.
        """


def load_block(build: Builder, index: int, config: BlockConfig) -> Block:
    """Load this rank's shard of one block of decoder layer `index`."""
    layer = build.names.layer.format(index)
    match config:
        case AttentionConfig():
            return GroupedQueryAttention(build, f"{layer}.{config.module}", config)
        case LatentAttentionConfig():
            return LatentAttention(build, f"{layer}.self_attn", config)
        case CompressedAttentionConfig():
            return CompressedKVAttention(build, f"{layer}.attn", config)
        case MambaConfig():
            return Mamba2Mixer(build, f"{layer}.mixer", config)
        case DeltaNetConfig():
            return GatedDeltaNet(build, f"{layer}.linear_attn", config)
        case KDAConfig():
            return KimiDeltaAttention(build, f"{layer}.self_attn", config)
        case MLPConfig():
            return MLP(build, layer, config)
        case MoEConfig():
            return MoE(build, layer, config, index)
        case SandwichConfig():
            return SandwichFeedForward(build, layer, config, index)


def load_norms(
    build: Builder, architecture: Architecture, stage: Stage | None = None
) -> tuple[list[Tensor], ResidualStreams | None]:
    """Load the norm before each block and the final one, or else the streams that apply those."""
    stage = stage or Stage.whole(architecture)
    if architecture.streams:
        return [], ResidualStreams(build, architecture, stage)
    layers, names = stage.layers, architecture.names
    modules = [f"{names.layer.format(i)}.{norm}" for i in layers for norm in names.norms]
    norms = [build.norm(name, build.hidden_size) for name in [*modules, names.final_norm]]
    build.backend.declare(RmsNormProbe(norms[0]))
    return norms, None


FINAL_TAP = -1
FIRST_STREAM_TAP = -2


@dataclass(frozen=True)
class Taps:
    """Asks a forward pass for the hidden states that a draft model reads.

    Id k is the residual stream that enters layer k, and the number of layers is the one that leaves
    the last. `FINAL_TAP` is the hidden state after the final norm. Of several streams, those
    ids give the mean, and `FIRST_STREAM_TAP - i` is stream i as it leaves the last layer.
    """

    ids: tuple[int, ...]
    out: Tensor  # [T, len(ids), hidden]


class Model:
    """One rank's shard of a model's `stage`. Its ranks make the same calls, with equal results."""

    def __init__(
        self, build: Builder, architecture: Architecture, stage: Stage, blocks: Iterable[Block]
    ) -> None:
        self.backend, self.architecture = build.backend, architecture
        self.ranks, self.stage = build.ranks, stage
        self.vocab_size, self.hidden_size = architecture.vocab_size, architecture.hidden_size
        self.max_positions = architecture.rope.max_positions
        # The replicas that share the experts, and so must run every step together.
        self.num_replicas = build.ranks.data.size if architecture.has_experts else 1
        self.embedding = VocabParallelEmbedding(
            build, architecture, stage.has_embedding, stage.is_last
        )
        self.embedding_scale = architecture.embedding_scale
        if architecture.rounds_embedding_scale:
            self.embedding_scale = float(
                torch.tensor(self.embedding_scale, dtype=self.backend.dtype, device="cpu")
            )
        self.blocks = list(blocks)
        self.norms, self.streams = load_norms(build, architecture, stage)
        if stage.is_last:
            self.backend.declare(SamplingProbe(self.vocab_size))
        self.weight_bytes, self.host_table_bytes = build.nbytes, build.host_table_bytes
        self.draft_cache_specs: Mapping[str, CacheSpec] = {}  # They share the model's page tables.
        self.other_stages_caches: Mapping[str, CacheSpec | StateSpec] = {}  # They have no size.
        self._layers = architecture.layers[stage.layers.start : stage.layers.stop]
        starts = accumulate(map(len, self._layers), initial=0)
        self._layer_at_block = {block: i for i, block in enumerate(starts, stage.layers.start)}

    @property
    def cache_specs(self) -> dict[str, CacheSpec | StateSpec]:
        own = {name: spec for block in self.blocks for name, spec in block.cache_specs.items()}
        return {
            **own,
            **(self.streams.cache_specs if self.streams else {}),
            **self.draft_cache_specs,
            **self.other_stages_caches,
        }

    def forward(self, tokens: Tensor, batch: Batch, taps: Taps | None = None) -> Tensor:
        """Map token ids, int32 [T], to the hidden states [T, hidden] after the final norm.

        In a pipeline, each stage but the last sends its residual stream on. Its result is unused.
        """
        residual = self._embed(tokens) if self.stage.is_first else self._receive(tokens, taps)
        if self.streams:
            return self._forward_streams(self.streams, tokens, residual, batch, taps)
        eps, scale = self.architecture.norm_eps, self.architecture.residual_scale
        pending = PendingNorm(residual, None, self.norms[0], eps)
        for index, (block, next_norm) in enumerate(zip(self.blocks, self.norms[1:], strict=True)):
            x = pending if block.fuses_norm else self.backend.apply_norm(pending)
            output = block(x, batch)
            _tap(taps, self._layer_at_block.get(index), pending.stream)
            pending = PendingNorm(output, pending.stream, next_norm, eps, scale)
            pending = self._all_reduce(pending, index)
        if not self.stage.is_last:
            assert pending.residual is not None
            return self._send(pending.residual.add_(pending.x, alpha=scale), taps)
        hidden = self.backend.apply_norm(pending)
        _tap(taps, len(self.architecture.layers), pending.stream)
        _tap(taps, FINAL_TAP, hidden)
        return hidden

    def _forward_streams(
        self,
        mixing: ResidualStreams,
        tokens: Tensor,
        first: Tensor,
        batch: Batch,
        taps: Taps | None,
    ) -> Tensor:
        def tap_mean(index: int, streams: Tensor) -> None:
            if taps and (layer := self._layer_at_block.get(index)) in taps.ids:
                _tap(taps, layer, streams.mean(1))

        if self.stage.is_first:
            first = first[:, None].repeat(1, mixing.count, 1)
        hidden, streams = mixing.run(self.blocks, tokens, first, batch, tap_mean)
        if not self.stage.is_last:
            self._send(streams.contiguous(), taps)
            return hidden
        for index in range(mixing.count):
            _tap(taps, FIRST_STREAM_TAP - index, streams[:, index])
        _tap(taps, FINAL_TAP, hidden)
        return hidden

    def logits(self, hidden: Tensor, screen_for: SamplerInputs | None = None) -> Tensor:
        """Map hidden states [S, hidden] to logits [S, vocab_size], which every rank gets whole.

        With `screen_for`, they are good only for sampling with those inputs; see `LMHead`.
        """
        embedding = self.embedding
        return embedding.group.all_gather(self.logits_shard(hidden, screen_for), embedding.widths)

    def logits_shard(self, hidden: Tensor, screen_for: SamplerInputs | None = None) -> Tensor:
        """Return this rank's columns of `logits`."""
        scale = self.architecture.logit_scale
        return self.embedding.logits_shard(hidden if scale == 1 else hidden * scale, screen_for)

    def with_distinct_blocks(self) -> "Model":
        """Return a copy that keeps only the first block of each config, for compiling and warm-up.

        It launches the same kernels as the whole model, in far fewer launches.
        """
        configs = [config for layer in self._layers for config in layer]
        short = copy.copy(self)
        short.blocks = [self.blocks[configs.index(config)] for config in dict.fromkeys(configs)]
        short.norms = self.norms[: len(short.blocks) + 1]
        short.streams = self.streams and self.streams.shortened(len(short.blocks))
        return short

    def _all_reduce(self, pending: PendingNorm, index: int) -> PendingNorm:
        """Sum the output of block `index`. The custom all-reduce may evaluate the norm too."""
        group = self.blocks[index].group
        if not (
            group.custom
            and group.custom.suits(pending.x)
            and self._takes_result(index + 1, len(pending.x))
        ):
            pending.x = group.all_reduce(pending.x)
            return pending
        evaluate = self.backend.apply_norm if group.skipping else group.custom.sum_and_norm
        result = evaluate(pending)
        return PendingNorm(pending.stream, None, pending.weight, pending.eps, result=result)

    def _takes_result(self, index: int, num_tokens: int) -> bool:
        """Whether block `index`, or the end of the model, is best given its norm's result."""
        if index == len(self.blocks):
            return self.stage.is_last
        block = self.blocks[index]
        if isinstance(block, SandwichFeedForward):  # Its norm comes before the residual add.
            return False
        # In the smallest batches, the block's first kernel evaluates the norm at no cost.
        return not block.fuses_norm or num_tokens > norm_router.MAX_TOKENS

    def _embed(self, tokens: Tensor) -> Tensor:
        embeddings = self.embedding.group.all_reduce(self.embedding.embed(tokens))
        return embeddings if self.embedding_scale == 1 else embeddings.mul_(self.embedding_scale)

    def _send(self, stream: Tensor, taps: Taps | None) -> Tensor:
        """Send the next stage the residual stream, and the taps that it cannot take itself."""
        self.ranks.next_stage.broadcast(stream, source=0)
        for tap in _taps_before(taps, self.stage.layers.stop):
            self.ranks.next_stage.broadcast(tap.contiguous(), source=0)
        return stream

    def _receive(self, tokens: Tensor, taps: Taps | None) -> Tensor:
        def receive(*inner: int) -> Tensor:
            shape = len(tokens), *inner, self.hidden_size
            zeros = tokens.new_zeros(shape, dtype=self.backend.dtype)
            return self.ranks.previous_stage.broadcast(zeros, source=0)

        stream = receive(self.streams.count) if self.streams else receive()
        for tap in _taps_before(taps, self.stage.layers.start):
            tap.copy_(receive())
        return stream


def _taps_before(taps: Taps | None, layer: int) -> list[Tensor]:
    if taps is None:
        return []
    return [taps.out[:, index] for index, tap_id in enumerate(taps.ids) if 0 <= tap_id < layer]


def _tap(taps: Taps | None, tap_id: int | None, state: Tensor) -> None:
    if taps:
        for index, wanted in enumerate(taps.ids):
            if wanted == tap_id:
                taps.out[:, index].copy_(state)
