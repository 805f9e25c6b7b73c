"""The probe of the sampler. The kernels and the twin share their noise, so tokens must agree."""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from nibble.kernels.dispatch.operations import Operations
from nibble.kernels.dispatch.probes.case import StepLimits
from nibble.kernels.dispatch.probes.operation import Call, OperationProbe, Random, Step
from nibble.kernels.dispatch.registry import SAMPLING, SHARDED_SAMPLING
from nibble.kernels.runtime.launch import cdiv
from nibble.kernels.sampling.state import SamplerInputs, Settings

_GREEDY = Settings(
    inv_temperature=0.0,
    has_token_state=0,
    repetition_penalty=1.0,
    frequency_penalty=0.0,
    presence_penalty=0.0,
    min_length=0,
    min_p_gap=math.inf,
    top_k=0,
    top_p=1.0,
    seed_low=1,
    seed_high=2,
)
_RANDOM = _GREEDY._replace(inv_temperature=1.25)
# Each of the kernels' ways to pick a token, one for each row.
SETTINGS = (
    _RANDOM._replace(top_k=20, top_p=0.9),
    _GREEDY,
    _RANDOM,
    _RANDOM._replace(top_k=2),
    _RANDOM._replace(top_p=0.3),
    _RANDOM._replace(min_p_gap=1.0),
    _GREEDY._replace(has_token_state=1, repetition_penalty=1.3, frequency_penalty=0.7),
    _RANDOM._replace(has_token_state=1, presence_penalty=1.5),
)


@dataclass(frozen=True)
class SamplingProbe(OperationProbe):
    kernel = SAMPLING

    vocab_size: int

    def __str__(self) -> str:
        return f"a vocabulary of {self.vocab_size}"

    def steps(self, limits: StepLimits) -> list[Step]:
        return [Step((1,) * len(SETTINGS), tuple(range(5, 5 + len(SETTINGS))))]

    def distance(self, got: Tensor, expected: Tensor) -> Tensor:
        """The share of the rows that differ."""
        return (got != expected).reshape(len(got), -1).any(1).float().mean()

    def prepare(self, ops: Operations, step: Step, page_size: int) -> Call:
        random, count, vocab_size = Random(ops), len(step.seq_lens), self.vocab_size
        logits = random.normal(count, vocab_size, std=3)
        rows, lengths = random.ints(range(count)), random.ints(step.seq_lens)
        own = list(itertools.islice(itertools.cycle(SETTINGS), count))
        settings = torch.tensor(own, dtype=torch.float64, device=ops.device)
        token_state = (logits > 3).int()  # Each likely token has been sampled once.
        masks = random.ints([[0x55555555]]).expand(count, cdiv(vocab_size, 32))

        def results(on: Operations) -> list[Tensor]:
            counted = token_state.clone()
            free = on.sample(logits, rows, lengths, None, settings, counted)
            return [free, on.sample(logits, rows, lengths, masks, settings, counted), counted]

        return Call(
            lambda on: on.sample(logits, rows, lengths, None, settings, token_state), results
        )


@dataclass(frozen=True)
class ShardedSamplingProbe(SamplingProbe):
    """One rank's kernels, on its own shard. Further random logits stand in for its peers'."""

    kernel = SHARDED_SAMPLING

    first: int
    width: int
    widest: int
    num_ranks: int

    def prepare(self, ops: Operations, step: Step, page_size: int) -> Call:
        random, count = Random(ops), len(step.seq_lens)
        shards = [random.normal(count, self.width, std=3) for _ in range(self.num_ranks)]
        unfiltered = itertools.cycle(each for each in SETTINGS if not each.has_filters)
        own = list(itertools.islice(unfiltered, count))
        settings = torch.tensor(own, dtype=torch.float64, device=ops.device)
        token_state = (random.normal(count, self.vocab_size) > 0).int()
        sequences = random.ints(range(count)), random.ints(step.seq_lens), None, settings

        def results(on: Operations) -> list[Tensor]:
            sampler = SamplerInputs(*sequences, token_state.clone())
            found = [on.find_candidates(x, self.first, self.widest, sampler) for x in shards]
            return [on.sample_candidates(torch.stack(found), sampler), sampler.token_state]

        return Call(results, results)
