"""Finds or downloads a draft model, and builds one rank's shard of it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch

from nibble.engine.checkpoint import hub
from nibble.engine.checkpoint.config_json import read_config
from nibble.engine.checkpoint.files import INDEX_FILE
from nibble.engine.checkpoint.rounded_weights import RoundedWeights
from nibble.engine.checkpoint.safetensors import holds_mtp
from nibble.engine.checkpoint.weights import Weights
from nibble.engine.config import EngineConfig
from nibble.engine.distributed.group import Ranks
from nibble.engine.errors import CheckpointError, ConfigError
from nibble.engine.layers.architecture import Architecture
from nibble.engine.layers.builder import Builder
from nibble.engine.layers.decoder import Model
from nibble.engine.layers.drafts.architecture import (
    BlockDraftConfig,
    DraftArchitecture,
    Eagle3Config,
    MTPConfig,
)
from nibble.engine.layers.drafts.autoregressive import MTP, AutoregressiveDraft, Eagle3
from nibble.engine.layers.drafts.block import BlockDraft
from nibble.engine.layers.drafts.streams_mtp import StreamsMTP
from nibble.engine.layers.drafts.vocabulary import DraftVocabulary
from nibble.engine.layers.vocabulary import LM_HEAD
from nibble.engine.models.drafts import mtp
from nibble.engine.models.drafts.registry import describe_draft, draft_method, read_draft_config
from nibble.engine.speculative_config import MAX_SPECULATIVE_TOKENS
from nibble.kernels.dispatch.selection import KernelError
from nibble.kernels.weight import Format

# The errors that cost a warning and the draft, but not the launch.
UNUSABLE_DRAFT = (
    CheckpointError,
    ConfigError,
    KernelError,
    OSError,
    MemoryError,
    torch.OutOfMemoryError,
)
Draft = AutoregressiveDraft | BlockDraft
# `open_weights` for a dtype and a device, or its like: (config, folder, hf_config, mtp=, target=).
OpenWeights = Callable[..., Weights]


@dataclass(frozen=True)
class DraftFiles:
    folder: Path
    hf_config: dict[str, Any]
    architecture: DraftArchitecture


def find_draft(config: EngineConfig, target: Architecture, weights: bool) -> DraftFiles:
    """Describe the draft that `config` asks for. Only one that suits has its `weights` fetched."""
    options = config.speculation
    assert options
    name, revision = options.model, options.revision
    if name is None:
        name, revision = config.model, config.revision
    locate = partial(hub.locate, name, revision=revision, download_dir=config.download_dir)
    folder = locate(weights=False)
    hf_config = (
        read_draft_config(folder) if options.model else read_config(folder, config.hf_overrides)
    )
    is_mtp = options.model is None or draft_method(hf_config) == "mtp"
    if options.method and is_mtp != (options.method == "mtp"):
        raise ConfigError(f"{name} is not a draft for the method {options.method}")
    if is_mtp:
        architecture = mtp.describe(
            hub.locate_config(config)[1] if options.model else hf_config, target
        )
    else:
        architecture = describe_draft(hf_config, target)
    count = options.num_speculative_tokens or min(architecture.num_tokens, MAX_SPECULATIVE_TOKENS)
    if weights:
        folder = locate(weights=True, mtp=is_mtp)
    is_known = (folder / INDEX_FILE).exists() or any(folder.glob("*.safetensors"))
    if is_mtp and is_known and config.load_format != "dummy" and not holds_mtp(folder):
        raise CheckpointError(f"{name} has no MTP layers")
    return DraftFiles(folder, hf_config, replace(architecture, num_tokens=count))


def build_draft(
    config: EngineConfig, files: DraftFiles, target: Model, ranks: Ranks, open_weights: OpenWeights
) -> tuple[Draft, Builder]:
    """Build a rank's shard. The builder has its size, and the weights that were read."""
    assert config.speculation
    architecture, quantization = files.architecture, config.speculation.quantization
    rounding, is_mtp = Format(quantization) if quantization else None, architecture.method == "mtp"
    # The model's --quantization covers the experts of its own MTP layer, and no other draft.
    own_config = replace(config, quantization=None) if config.speculation.model else config
    experts = rounding if is_mtp else None  # Only MTP layers have any.
    weights = open_weights(own_config, files.folder, files.hf_config, mtp=is_mtp, target=experts)
    target_weights = None
    if rounding:
        weights = cast(Weights, RoundedWeights(weights, rounding))
        # A shared LM head is often most of what a draft reads, so it gets a rounded copy.
        target_weights = open_weights(config, *hub.locate_config(config))
        target_weights = cast(Weights, RoundedWeights(target_weights, rounding))
    backend, parallel = target.backend, config.enable_expert_parallel
    build = Builder(architecture.decoder, weights, backend, ranks, parallel)
    head = architecture.wiring.head if isinstance(architecture.wiring, MTPConfig) else LM_HEAD
    parts = (
        build,
        architecture,
        DraftVocabulary(build, target, architecture.head_size, target_weights, head),
    )
    match architecture.wiring:
        case Eagle3Config():
            return Eagle3(*parts, architecture.wiring, target.hidden_size), build
        case MTPConfig() if architecture.decoder.streams:
            return StreamsMTP(*parts, architecture.wiring), build
        case MTPConfig():
            return MTP(*parts, architecture.wiring), build
        case BlockDraftConfig():
            return BlockDraft(*parts, architecture.wiring, target.hidden_size), build
