"""Sets up the proposer that --speculative-config asks for."""

from nibble.engine.config import EngineConfig
from nibble.engine.distributed.control import Control
from nibble.engine.distributed.group import Ranks
from nibble.engine.layers.decoder import Model
from nibble.engine.speculative_config import DEFAULT_SPECULATIVE_TOKENS
from nibble.engine.worker.speculation.ngram import NgramProposer
from nibble.engine.worker.speculation.proposer import Speculation


def load_speculation(
    config: EngineConfig, model: Model, ranks: Ranks, control: Control
) -> Speculation | None:
    options = config.speculation
    if options is None:
        return None
    proposer = NgramProposer(model.backend, options.prompt_lookup_min, options.prompt_lookup_max)
    count = options.num_speculative_tokens or DEFAULT_SPECULATIVE_TOKENS
    return Speculation(proposer, count, options.adaptive, options.synthetic_acceptance_rates)
