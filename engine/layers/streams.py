"""Several residual streams, with a mixer before each block and one after the last.

A mixer takes the place of the residual add and the norm. All ranks hold all streams.
"""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from nibble.engine.layers.architecture import (
    Architecture,
    GatedResidualConfig,
    HyperConnectionsConfig,
)
from nibble.engine.layers.batch import Batch
from nibble.engine.layers.builder import Builder, Projection
from nibble.engine.layers.ngram_embedding import NgramEmbedding
from nibble.engine.layers.stage import Stage
from nibble.kernels.dispatch.probes.streams import GatedResidualProbe, HyperConnectionProbe
from nibble.kernels.stream_specs import GatedResidual, HyperConnection

if TYPE_CHECKING:
    from nibble.engine.layers.decoder import Block

# The next block's input, the streams [T, N, hidden], and what mixes that block's output into them.
Mixed = tuple[Tensor, Tensor, Tensor]
Mixer = Callable[[Tensor, Tensor | None, Tensor | None], Mixed]


class ResidualStreams:
    def __init__(self, build: Builder, architecture: Architecture, stage: Stage) -> None:
        config, names = architecture.streams, architecture.names
        assert config
        self.count, self.backend = config.count, build.backend
        layers = [names.layer.format(index) for index in stage.layers]
        self.ngrams: dict[int, NgramEmbedding] = {}  # by the index of the block after it
        self.mixers: list[Mixer]
        if isinstance(config, HyperConnectionsConfig):
            self.mixers = [
                _HyperMixer(build, config, f"{layer}.hc_{kind}_", f"{layer}.{norm}")
                for layer in layers
                for kind, norm in zip(("attn", "ffn"), names.norms, strict=True)
            ]
            head = build.resolve([f"{stem}fn" for stem in config.head]) if config.head else ""
            stem = head.removesuffix("fn")
            self.mixers.append(_HyperMixer(build, config, stem, names.final_norm, is_last=True))
        else:
            modules = (f"{layer}.{name}" for layer in layers for name in names.norms)
            self.mixers = [_GatedMixer(build, config, module) for module in modules]
            self.mixers.append(_GatedMixer(build, config, config.head, is_last=True))
            for each in (each for each in config.ngrams if each.layer in stage.layers):
                index = stage.layers.index(each.layer)
                table = NgramEmbedding(build, f"{layers[index]}.ple", each, self.count)
                self.ngrams[index * len(names.norms)] = table
        if not stage.is_last:  # Any block's mixer adds the last output to the streams.
            self.mixers[-1] = self.mixers[-2]
        self.cache_specs = {
            name: spec for each in self.ngrams.values() for name, spec in each.cache_specs.items()
        }

    def run(
        self,
        blocks: Sequence["Block"],
        tokens: Tensor,
        streams: Tensor,
        batch: Batch,
        observe: Callable[[int, Tensor], None] = lambda *_: None,
    ) -> tuple[Tensor, Tensor]:
        """Run the blocks. Return the final hidden states, and the streams that they come from.

        `observe` is given each mixer's index, and the streams as it leaves them.
        """
        batch = replace(batch, token_ids=tokens)
        output = mix = None
        for index, mixer in enumerate(self.mixers):
            if ngrams := self.ngrams.get(index):
                if output is not None:  # The table's gate reads the streams with that output.
                    _, streams, _ = mixer(streams, output, mix)
                streams, output, mix = ngrams(tokens, streams, batch), None, None
            x, streams, mix = mixer(streams, output, mix)
            observe(index, streams)
            if index < len(blocks):
                output = blocks[index].group.all_reduce(blocks[index](x, batch))
        return x, streams

    def shortened(self, num_blocks: int) -> "ResidualStreams":
        """Return a copy for fewer blocks that launches the same kernels."""
        short = copy.copy(self)
        short.mixers = [*self.mixers[:num_blocks], self.mixers[-1]]
        short.ngrams = {min(index, num_blocks - 1): each for index, each in self.ngrams.items()}
        return short


class _HyperMixer:
    def __init__(
        self,
        build: Builder,
        config: HyperConnectionsConfig,
        stem: str,
        norm: str,
        is_last: bool = False,
    ) -> None:
        """`stem` begins its tensors' names. Without one, it takes the mean of the streams."""
        self.backend, count, hidden = build.backend, config.count, build.hidden_size
        sizes = [count] if is_last else [count, count, count**2]
        shape, eps = (sum(sizes), count * hidden), config.eps
        if stem:
            weight = build.track(build.weights.tensor(f"{stem}fn", shape, dtype=torch.float32))
            scales = build.vector(f"{stem}scale", len(sizes), dtype=torch.float32)
            scale = torch.cat([each.expand(size) for each, size in zip(scales, sizes, strict=True)])
            base = build.vector(f"{stem}base", shape[0], dtype=torch.float32)
        else:
            weight, eps = torch.zeros(shape, device=self.backend.device), 0.0
            scale = base = weight.new_full((count,), -math.log(count - 1))  # a sigmoid of 1 / count
        rest = build.norm(norm, hidden), build.norm_eps, eps, config.sinkhorn_iterations
        self.spec = HyperConnection(weight, scale, base, *rest)
        self.backend.declare(HyperConnectionProbe(self.spec))

    def __call__(self, streams: Tensor, output: Tensor | None, mix: Tensor | None) -> Mixed:
        return self.backend.hyper_connect(streams, output, mix, self.spec)


class _GatedMixer:
    def __init__(
        self, build: Builder, config: GatedResidualConfig, name: str, is_last: bool = False
    ) -> None:
        self.backend, self.config, width = build.backend, config, config.count * build.hidden_size
        parts = [Projection.whole(f"{name}.input_mix_weight_down", config.rank)]
        if not is_last:  # Its rows are repeated, so that the rows of the output stay aligned.
            rows = [slice(0, config.count)] * max(16 // config.count, 1)
            parts.append(Projection(f"{name}.block_inject_weight", config.count, rows))
        self.down = build.merged_linear(parts, width)
        norm = build.norm(f"{name}.hc_norm", width).view(config.count, -1)
        up = build.matrix(f"{name}.input_mix_weight_up", width, config.rank).contiguous()
        self.spec = GatedResidual(norm, up, build.norm_eps)
        self.backend.declare(GatedResidualProbe(self.spec))

    def __call__(self, streams: Tensor, output: Tensor | None, logits: Tensor | None) -> Mixed:
        normed, streams = self.backend.inject_and_norm(streams, output, logits, self.spec)
        low_rank, logits = self.down(normed.flatten(1)).tensor_split([self.config.rank], dim=1)
        x = self.backend.gate_streams(normed, low_rank, self.spec)
        return x, streams, logits[:, : self.config.count]
