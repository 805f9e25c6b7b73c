"""The self-check's place in start-up. A failure restarts every rank without the failed kernels."""

import logging
import time

import torch

from nibble.engine.distributed.control import Control
from nibble.kernels.dispatch.backend import Backend
from nibble.kernels.dispatch.probes.case import StepLimits

logger = logging.getLogger(__name__)


def check_kernels(backend: Backend, limits: StepLimits, control: Control) -> None:
    """Compare every kernel that will serve with its reference, or raise KernelFailure.

    No collective runs here, so a rank that fails leaves no other rank waiting on the device.
    """
    if backend.device.type == "cuda":
        torch.cuda.synchronize(backend.device)  # An earlier fault must not be blamed on a kernel.
    started = time.perf_counter()
    errors = backend.self_check.verify(limits, announce=control.suspect)
    control.suspect(None)
    if errors:
        libraries = sorted({backend.machine.library(kernel.library) for kernel in errors})
        logger.info(
            "Checked %s against the reference in %.1f s, with %s: the largest error is %.1e",
            ", ".join(sorted(kernel.name for kernel in errors)),
            time.perf_counter() - started,
            " and ".join(libraries),
            max(errors.values()),
        )
