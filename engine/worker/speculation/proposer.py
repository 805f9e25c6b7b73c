"""What a source of draft tokens must provide, and what the runner gives it.

A proposer *observes* every step after its tokens are sampled, and *proposes* at the start of each
verify step. Both calls are captured in CUDA graphs, so neither may wait for the device, and every
rank must get the same drafts. Drafts cannot change the output, even if they are no token ids.

Here S sequences and T tokens include padding, and all tensors but the hidden states are int32.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

from torch import Tensor

from nibble.engine.layers.batch import Batch
from nibble.engine.scheduler.step import Admission, Limits
from nibble.engine.worker.speculation.lookahead import Lookahead
from nibble.kernels.specs import CacheSpec


@dataclass(frozen=True)
class Observation:
    """A step of the target: a prefill, a decode, a mix of both or a verify step.

    A verify step includes its rejected tokens. They lie after `last`, and whatever is cached for
    them is overwritten before it is read.
    """

    batch: Batch  # the target's own, which has the proposer's caches too
    states: Tensor  # [T, len(taps) * hidden], the target's tapped hidden states
    next_tokens: Tensor  # [T], the token after each: the prompt's, or the one that was sampled
    rows: Tensor  # [S], each sequence's row; padding has the spare row, `Limits.max_num_seqs`
    last: Tensor  # [S], the index among the T of each sequence's last token that was kept
    lengths: Tensor  # [S], the position of `next_tokens[last]`


class Proposer(ABC):
    """A source of draft tokens: a draft model or an n-gram lookup."""

    taps: tuple[int, ...] = ()  # the hidden states that it reads; see `decoder.Taps`
    cache_specs: Mapping[str, CacheSpec] = MappingProxyType({})  # named unlike the target's

    @abstractmethod
    def allocate(self, limits: Limits) -> None:
        """Allocate what it keeps between calls, in `limits.max_num_seqs + 1` rows."""

    def admit(self, admissions: Sequence[Admission]) -> None:  # noqa: B027
        """Note the sequences that start in a step, before it is observed. No graph holds this."""

    @abstractmethod
    def observe(self, step: Observation) -> None:
        """Bring its caches and its rows up to date.

        This also runs while the engine drafts nothing, so work that can wait belongs in `propose`.
        A proposer with taps misses the decode steps while its drafts are hardly ever right.
        """

    @abstractmethod
    def propose(self, ahead: Lookahead, count: int) -> Tensor:
        """Return the `count` tokens [S, count] that it expects after `ahead.tokens`."""


@dataclass(frozen=True)
class Speculation:
    """A proposer, and how the engine uses it."""

    proposer: Proposer
    max_drafts: int  # for each sequence and step
    adaptive: bool = True  # draft fewer tokens, or none, when that is faster
    # For benchmarks with random weights: the chance that a step accepts more than 0, 1, ... drafts.
    synthetic_rates: tuple[float, ...] | None = None
