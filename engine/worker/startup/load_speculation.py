"""Sets up the proposer that --speculative-config asks for, or says why the model goes without."""

import gc
import logging
from dataclasses import replace
from functools import partial

import torch

from nibble.engine.checkpoint.weights import open_weights
from nibble.engine.config import EngineConfig
from nibble.engine.distributed.control import Control
from nibble.engine.distributed.group import Ranks
from nibble.engine.errors import ConfigError
from nibble.engine.layers.decoder import Model
from nibble.engine.layers.drafts.block import BlockDraft
from nibble.engine.speculative_config import DEFAULT_SPECULATIVE_TOKENS, SpeculativeConfig
from nibble.engine.worker.runner.model_runner import ModelRunner
from nibble.engine.worker.speculation.draft_proposers import AutoregressiveProposer, BlockProposer
from nibble.engine.worker.speculation.ngram import NgramProposer
from nibble.engine.worker.speculation.pipeline import RemoteProposer
from nibble.engine.worker.speculation.proposer import Proposer, Speculation
from nibble.engine.worker.startup.load_draft import (
    UNUSABLE_DRAFT,
    build_draft,
    find_draft,
)
from nibble.engine.worker.startup.start import start_runner

logger = logging.getLogger(__name__)

_OUT_OF_MEMORY = (MemoryError, torch.OutOfMemoryError)


def start_with_speculation(
    config: EngineConfig, model: Model, ranks: Ranks, control: Control
) -> ModelRunner:
    """Start a runner that speculates, or a plain one if the draft leaves too little memory."""
    self_check = model.backend.self_check
    probes = dict(self_check.probes)
    if speculation := load_speculation(config, model, ranks, control):
        try:
            return start_runner(config, model, ranks, control, speculation)
        except (ConfigError, *_OUT_OF_MEMORY) as error:
            # All ranks refuse a cache together. One that runs out of memory is on its own.
            if control.size > 1 and isinstance(error.__cause__ or error, _OUT_OF_MEMORY):
                raise
            _warn(f"it leaves too little memory. {error}", control)
    if config.speculation:  # Free what was loaded of the draft, which its probes hold on to.
        self_check.probes, speculation = probes, None
        gc.collect()
        torch.cuda.empty_cache()
    return start_runner(config, model, ranks, control)


def load_speculation(
    config: EngineConfig, model: Model, ranks: Ranks, control: Control
) -> Speculation | None:
    """Load the draft on every rank, or on none: one that is unusable costs only a warning."""
    options = config.speculation
    # A draft's folder may differ from host to host.
    if len({*control.all_gather(repr(options and replace(options, model=None)))}) > 1:
        _warn("the hosts differ in --speculative-config", control)
        return None
    if options is None:
        return None
    found = problem = None
    try:
        found = _load_proposer(config, options, model, ranks, logs=control.rank == 0)
    except UNUSABLE_DRAFT as error:
        problem = str(error).encode(errors="backslashreplace").decode() or type(error).__name__
    problem = control.first_reason(problem)
    caches = found and model.stage.is_whole and list(found[0].cache_specs)
    shape = found and repr((found[0].taps, caches, found[1]))
    if len({*control.all_gather(shape)}) > 1:
        problem = problem or "the hosts have different drafts"
    if problem or not found:
        _warn(problem, control)
        return None
    return Speculation(*found, options.adaptive, options.synthetic_acceptance_rates)


def _load_proposer(
    config: EngineConfig, options: SpeculativeConfig, model: Model, ranks: Ranks, logs: bool
) -> tuple[Proposer, int]:
    if options.method == "ngram":
        lookup = NgramProposer(model.backend, options.prompt_lookup_min, options.prompt_lookup_max)
        count = options.num_speculative_tokens or DEFAULT_SPECULATIVE_TOKENS
        return lookup if model.stage.is_last else RemoteProposer(), count
    backend, has_files = model.backend, config.load_format != "dummy"
    files = find_draft(config, model.architecture, weights=has_files)
    method, count = files.architecture.method, files.architecture.num_tokens
    if not model.stage.is_last:
        return RemoteProposer(files.architecture.taps), count
    known_choices = backend.choices()
    opener = partial(open_weights, dtype=backend.dtype, device=backend.device)
    draft, build = build_draft(config, files, model, ranks, opener)
    if logs:
        size = build.nbytes / 2**30
        logger.info("Loaded the %s draft: %.2f GiB, up to %d tokens a step", method, size, count)
        for line in backend.choices():
            if line not in known_choices:
                logger.info("%s", line)
        build.weights.finish()
    if isinstance(draft, BlockDraft):
        return BlockProposer(draft, bool(options.synthetic_acceptance_rates)), count
    return AutoregressiveProposer(draft), count


def _warn(problem: str | None, control: Control) -> None:
    if control.rank == 0:
        logger.warning("The model is served without speculation: %s", problem)
