"""The start-up self-check: each kernel is compared with the reference before it serves.

While the model loads, each distinct layer leaves a probe here. Once all kernels have been compiled
in parallel, every probe's cases are run.
"""

import logging
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager

import torch

from nibble.kernels.dispatch.machine import Machine, describe_error
from nibble.kernels.dispatch.probes.case import Case, Probe, StepLimits
from nibble.kernels.dispatch.problem import Layer, failure_key
from nibble.kernels.dispatch.registry import Kernel

logger = logging.getLogger(__name__)


class KernelFailure(RuntimeError):
    """Kernels did not compile, launch or agree. One may have ruined the device's context."""

    def __init__(self, failures: Mapping[str, str]) -> None:
        super().__init__("; ".join(f"{key}: {problem}" for key, problem in failures.items()))
        self.failures = dict(failures)  # What went wrong, by `failure_key`.


class SelfCheck:
    def __init__(self, machine: Machine, device: torch.device) -> None:
        self.machine, self.device = machine, device
        self.probes: dict[Hashable, Probe] = {}  # One for each distinct shape of layer.

    def compile(self, limits: StepLimits) -> None:
        """Launch every case and look at no result. Call this in a dry run."""
        for probe in self.probes.values():
            for case in probe.cases(limits):
                with self.blaming(case.kernels[0], case.layer, case.description):
                    case.launch()

    def verify(
        self, limits: StepLimits, announce: Callable[[str, str], None] = lambda *_: None
    ) -> dict[Kernel, float]:
        """Return each kernel's largest error, or raise KernelFailure with all that failed.

        `announce` is told the failure key and the advice for each suspect before it runs, in case
        the process does not survive it.
        """
        errors: dict[Kernel, float] = {}
        failures: dict[str, str] = {}
        cases = [case for probe in self.probes.values() for case in probe.cases(limits)]
        # A case that launches several kernels blames the first, so each is tried alone before that.
        for case in sorted(cases, key=lambda case: len(case.kernels)):
            keys = [failure_key(kernel.name, case.layer) for kernel in case.kernels]
            if not failures.keys().isdisjoint(keys):
                continue
            announce(keys[0], self.advice(case.kernels[0]))
            try:
                error = self._verify(case)
            except KernelFailure as failure:
                failures |= failure.failures
                if not self._device_works():
                    break
            else:
                errors |= {kernel: max(error, errors.get(kernel, 0.0)) for kernel in case.kernels}
        if failures:
            raise KernelFailure(failures)
        return errors

    def advice(self, kernel: Kernel) -> str:
        """The library's version, and the flag that saves the user a wasted start."""
        switch = kernel.off_switch or f"--disable-kernels {kernel.name}"
        return f"({self.machine.library(kernel.library)}; {switch} avoids it)"

    @contextmanager
    def blaming(self, kernel: Kernel, layer: Layer | None, description: str) -> Iterator[None]:
        """Turn any error within into the kernel's failure, except for running out of memory."""
        try:
            yield
        except Exception as error:
            # Outside torch's allocator, as in loading a module, only the message tells.
            is_typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
            if is_typed or "out of memory" in str(error).lower().replace("_", " "):
                raise
            logger.debug("%s raised", kernel.name, exc_info=True)
            problem = f"it raised {describe_error(error)}"
            raise self._failure(kernel, layer, description, problem) from error

    def _verify(self, case: Case) -> float:
        suspect = case.kernels[0]
        with self.blaming(suspect, case.layer, case.description):
            error = case.error()
        if not error <= suspect.tolerance:  # NaN fails too.
            problem = f"its error against the reference is {error:.2g}, over {suspect.tolerance}"
            raise self._failure(suspect, case.layer, case.description, problem)
        return error

    def _failure(
        self, kernel: Kernel, layer: Layer | None, description: str, problem: str
    ) -> KernelFailure:
        message = f"on {description}, {problem} {self.advice(kernel)}"
        return KernelFailure({failure_key(kernel.name, layer): message})

    def _device_works(self) -> bool:
        """Whether the device still runs. After an illegal access, every later launch fails too."""
        try:
            return torch.ones(1, device=self.device).item() == 1
        except RuntimeError:
            return False
