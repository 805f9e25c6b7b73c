"""What every probe gives the self-check."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

from nibble.kernels.dispatch.problem import Layer
from nibble.kernels.dispatch.registry import Kernel


@dataclass(frozen=True)
class StepLimits:
    """What decides which compiled variants of the kernels will serve."""

    max_tokens: int
    page_size: int = 16
    max_context: int = 1 << 30
    run_lens: tuple[int, ...] = ()  # Those of the verify steps, with speculative decoding.


@dataclass(frozen=True)
class Case:
    """One batch for one layer."""

    kernels: tuple[Kernel, ...]  # Those that it launches, with the fast paths first.
    layer: Layer | None  # Only for a GEMM.
    description: str
    launch: Callable[[], object]  # It reads no result, so it is safe in a dry run.
    error: Callable[[], float]  # It launches, and gives the distance from the reference.


class Probe(Protocol):
    def cases(self, limits: StepLimits) -> Iterable[Case]:
        """Enough batches to meet the variants of the layer's kernels that will serve."""
