"""Drives a proposer without the engine, along tokens that are known in advance."""

import torch

from nibble.engine.config import EngineConfig
from nibble.engine.distributed.control import Control
from nibble.engine.distributed.group import Ranks
from nibble.engine.layers.batch import Batch
from nibble.engine.layers.decoder import Taps
from nibble.engine.scheduler.step import Limits
from nibble.engine.worker.speculation.lookahead import Lookahead
from nibble.engine.worker.speculation.proposer import Observation
from nibble.engine.worker.startup.load_model import load_model
from nibble.engine.worker.startup.load_speculation import load_speculation
from nibble.kernels.specs import CacheSpec
from tests.engine.forward import CPU, PAGE, _cache, _paging, _recurrence


def load(target, speculative_config, ranks=None, device=CPU, triton=None, **options):
    """The target, and its `Speculation` or None."""
    options = {"dtype": "float32", "speculative_config": speculative_config} | options
    config, ranks = EngineConfig(str(target), **options), ranks or Ranks()
    model = load_model(config, ranks, device, triton)
    return model, load_speculation(config, model, ranks, Control())


def drafts_along(model, speculation, prompt, output, max_steps=None):
    """Each step's drafts, if the target gives `output`, and how many of each are accepted."""
    proposer, count, device = speculation.proposer, speculation.max_drafts, model.backend.device
    ids = torch.tensor(prompt + output, dtype=torch.int32, device=device)
    table = torch.arange((len(ids) + count) // PAGE + 1).flip(0)[None]
    specs = {**model.cache_specs, **proposer.cache_specs}
    caches = {name: _cache(spec, table, model.backend) for name, spec in specs.items()}
    groups = {spec.group for spec in specs.values() if isinstance(spec, CacheSpec)}

    def batch(start, stop):
        paging = _paging(table, torch.arange(start, stop), device)
        return Batch(caches, dict.fromkeys(groups, paging), _recurrence(paging, 0))

    shape = len(ids), len(proposer.taps), model.hidden_size
    taps = Taps(proposer.taps, torch.empty(shape, dtype=model.backend.dtype, device=device))
    model.forward(ids, batch(0, len(ids)), taps)
    proposer.allocate(Limits(len(ids), 1, len(ids), PAGE))
    zero, seen, newest, drafts, accepted = ids.new_zeros(1), 0, len(prompt), [], []
    while newest < len(ids) - 1 and len(drafts) != max_steps:
        states, following = taps.out[seen:newest].flatten(1), ids[seen + 1 : newest + 1]
        last, lengths = zero + newest - seen - 1, zero + newest
        proposer.observe(Observation(batch(seen, newest), states, following, zero, last, lengths))
        ahead = Lookahead(ids[newest, None], batch(newest, newest + 1), zero, zero, count + 1, PAGE)
        (drafted,) = proposer.propose(ahead, count).tolist()
        hits = [a == b for a, b in zip(drafted, ids[newest + 1 :].tolist(), strict=False)]
        drafts.append(drafted)
        accepted.append([*hits, False].index(False))
        seen, newest = newest, newest + accepted[-1] + 1
    return drafts, accepted
