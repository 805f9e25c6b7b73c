"""Each distinct kernel and shape is compared with the reference before it serves.

The reference answers while a layer loads, when its weights are still as they were read. The
kernels run later, once all have been compiled side by side.
"""

import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from nibble.kernels.dispatch.machine import Machine, describe_error
from nibble.kernels.dispatch.probe import Probe
from nibble.kernels.dispatch.selection import Choice

logger = logging.getLogger(__name__)

LIMIT = 0.03  # a relative L2 distance; correct bfloat16 stays below 0.01
# Small differences tip a few 4-bit activations to the next value: about 0.03 at real sizes.
# AITER rounds by a rule of its own, or for few tokens not at all: about 0.21.
ROUNDING_LIMITS = {"native": 0.12, "aiter": 0.3}
MAX_OUTPUTS = 1 << 26  # in one batch. An output head never gets all of a step's tokens
_WAYS_ROUND = {
    "aiter": "VLLM_ROCM_USE_AITER=0",
    "native": "--moe-backend dequant",
    "dequant": "--moe-backend reference",
}


class KernelFailure(RuntimeError):
    """A kernel did not compile, launch or agree. It may have ruined the device's context."""

    def __init__(self, kernel: str, message: str) -> None:
        super().__init__(message)
        self.kernel = kernel


@dataclass(frozen=True)
class Case:
    choice: Choice
    layer: Callable[..., Tensor]
    probe: Probe

    @property
    def limit(self) -> float:
        return ROUNDING_LIMITS.get(self.choice.kernel, LIMIT)

    def sizes(self, max_tokens: int) -> list[int]:
        """Tiles change with each power of two, so these meet every variant that serves."""
        sizes = sorted({*(1 << i for i in range(max_tokens.bit_length())), max_tokens})
        return [n for n in sizes if n == 1 or n * self.probe.expected.shape[1] <= MAX_OUTPUTS]


class SelfCheck:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.cases: dict[Hashable, Case] = {}

    @property
    def kernels(self) -> list[str]:
        return sorted({case.choice.kernel for case in self.cases.values()})

    def launch(self, max_tokens: int) -> None:
        """Call every layer and look at no result, for a pass that only compiles."""
        for case in self.cases.values():
            with self.blaming(case.choice):
                for size in case.sizes(max_tokens):
                    case.layer(*case.probe.batch(size))

    def verify(self, kernel: str, max_tokens: int) -> float:
        """The largest error of the kernel's layers, or else KernelFailure."""
        cases = [case for case in self.cases.values() if case.choice.kernel == kernel]
        return max(self._verify(case, size) for case in cases for size in case.sizes(max_tokens))

    def advice(self, kernel: str) -> str:
        return f"({self.machine.library(kernel)}; {_WAYS_ROUND[kernel]} avoids it)"

    @contextmanager
    def blaming(self, choice: Choice) -> Iterator[None]:
        """Whatever goes wrong within is the kernel's failure, except a want of memory."""
        try:
            yield
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:
            logger.debug("%s raised", choice.kernel, exc_info=True)
            raise self._failure(choice, f"it raised {describe_error(error)}") from error

    def _verify(self, case: Case, size: int) -> float:
        with self.blaming(case.choice):
            error = case.probe.error(case.layer, size)
        if not error <= case.limit:
            batch = f"in a batch of {size}"
            found = f"its error against the reference is {error:.2g} {batch}, over {case.limit}"
            raise self._failure(case.choice, found)
        return error

    def _failure(self, choice: Choice, problem: str) -> KernelFailure:
        layer = choice.layer
        part = "experts" if layer.routed else "a linear layer"
        where = f"on {part} of {layer.scheme}, {layer.width} x {layer.hidden}"
        return KernelFailure(choice.kernel, f"{where}, {problem} {self.advice(choice.kernel)}")
