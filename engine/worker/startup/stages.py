"""Cuts a model's layers into pipeline stages whose weights are as equal in bytes as they can be."""

import bisect
import logging
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from nibble.engine.checkpoint import hub
from nibble.engine.checkpoint.meta_weights import META, MetaWeights
from nibble.engine.config import EngineConfig
from nibble.engine.distributed.control import Control
from nibble.engine.distributed.group import Ranks
from nibble.engine.errors import ConfigError
from nibble.engine.layers.architecture import Architecture
from nibble.engine.layers.builder import Builder
from nibble.engine.layers.decoder import load_block
from nibble.engine.layers.stage import Stage
from nibble.engine.layers.vocabulary import VocabParallelEmbedding
from nibble.engine.models.registry import describe
from nibble.engine.worker.startup.load_draft import UNUSABLE_DRAFT, find_draft
from nibble.kernels.dispatch.backend import Backend
from nibble.kernels.dispatch.problem import weights_of
from nibble.kernels.specs import FeedForward
from nibble.kernels.weight import QuantWeight

logger = logging.getLogger(__name__)

_DTYPE = torch.bfloat16  # of the weights that are not quantized


def agree_on_stage(config: EngineConfig, ranks: Ranks, control: Control) -> Stage | None:
    """Return this rank's stage, as rank 0 has planned it. Every rank must call this."""
    if config.pipeline_parallel_size == 1:
        return None
    bounds = control.all_gather(None if control.rank else plan_bounds(config))[0]
    spans = (f"{start} to {stop - 1}" for start, stop in pairwise(bounds))
    logger.info("The pipeline's stages hold layers %s", ", ".join(spans))
    return stage_at(config, bounds, ranks.stage)


def stage_at(config: EngineConfig, bounds: Sequence[int], index: int) -> Stage:
    """Describe one of the stages that `plan_bounds` has planned."""
    is_last = index == len(bounds) - 2
    has_embedding = index == 0 or (is_last and _has_draft_model(config))
    return Stage(range(bounds[index], bounds[index + 1]), is_last, has_embedding)


def plan_bounds(config: EngineConfig) -> list[int]:
    """Return each stage's first layer, and then the number of layers. No weight is read."""
    folder, hf_config = hub.locate_config(config)
    architecture, count = describe(hf_config, config.max_model_len), config.pipeline_parallel_size
    if count == 1:
        return [0, len(architecture.layers)]
    starts = _possible_starts(architecture)
    if count > len(starts):
        raise ConfigError(
            f"--pipeline-parallel-size {count} is too large: this model's layers make at most "
            f"{len(starts)} stages. Lower it, and raise --tensor-parallel-size instead."
        )
    weights = MetaWeights(config, folder, hf_config, _DTYPE)
    sizes = _layer_bytes(architecture, weights)
    for end, is_last in ((0, False), (-1, True)):
        build = _builder(architecture, weights)
        has_embedding = not is_last or _has_draft_model(config)
        VocabParallelEmbedding(build, architecture, has_embedding, has_head=is_last)
        sizes[end] += build.nbytes
    if _has_draft_model(config):
        with suppress(*UNUSABLE_DRAFT):  # Loading the draft meets it again, and reports it.
            draft = find_draft(config, architecture, weights=False)
            is_mtp = draft.architecture.method == "mtp"
            weights = MetaWeights(config, draft.folder, draft.hf_config, _DTYPE, is_mtp)
            sizes[-1] += sum(_layer_bytes(draft.architecture.decoder, weights))
    edges = [*starts, len(sizes)]
    return [edges[i] for i in balance([sum(sizes[a:b]) for a, b in pairwise(edges)], count)]


def balance(sizes: Sequence[int], count: int) -> list[int]:
    """Cut `sizes` into `count` runs, none empty, whose largest sum is the least possible.

    Return the index at which each begins, and then the number of sizes.
    """
    sums = list(accumulate(sizes, initial=0))

    def cut(limit: int) -> list[int]:
        bounds = [0]
        for runs_after in reversed(range(count)):
            fitting = bisect.bisect_right(sums, sums[bounds[-1]] + limit) - 1
            bounds.append(min(fitting, len(sizes) - runs_after))
        return bounds

    limits = range(max(sizes), sums[-1] + 1)
    least = limits[bisect.bisect_left(limits, True, key=lambda n: cut(n)[-1] == len(sizes))]
    first = cut(least)[1]
    if count == 1:
        return [0, first]
    # The runs after the first are balanced among themselves, or the last would get what is left.
    return [0, *(first + bound for bound in balance(sizes[first:], count - 1))]


def _possible_starts(architecture: Architecture) -> list[int]:
    """Return the layers that may begin a stage: all but those that use an earlier one's picks."""
    indexers = (
        [getattr(block, "indexer", None) for block in blocks] for blocks in architecture.layers
    )
    return [i for i, own in enumerate(indexers) if not any(each and each.shared for each in own)]


def _has_draft_model(config: EngineConfig) -> bool:
    return config.speculation is not None and config.speculation.method != "ngram"


def _layer_bytes(architecture: Architecture, weights: MetaWeights) -> list[int]:
    build, totals = _builder(architecture, weights), [0]
    for index, layer in enumerate(architecture.layers):
        for block in layer:
            load_block(build, index, block)
        totals.append(build.nbytes)
    return [after - before for before, after in pairwise(totals)]


def _builder(architecture: Architecture, weights: MetaWeights) -> Builder:
    backend = _CountingBackend(META, _DTYPE, triton=False)
    return Builder(architecture, weights, backend, Ranks(), expert_parallel=False)


class _CountingBackend(Backend):
    """A backend whose GEMM layers have only a size: that of their weights as they are stored."""

    def linear(
        self, weights: Sequence[QuantWeight], biases: Sequence[Tensor | None] | None = None
    ) -> Any:
        return SimpleNamespace(nbytes=sum(weight.nbytes for weight in weights))

    def mlp(self, spec: FeedForward) -> Any:
        return self.linear(weights_of(spec))

    def experts(
        self, spec: FeedForward, local_experts: Sequence[int], num_experts: int, top_k: int = 1
    ) -> Any:
        return self.linear(weights_of(spec))
