"""The self-check's place in start-up. A failure restarts every rank without that kernel."""

import logging
import time

import torch

from nibble.engine.distributed.control import Control
from nibble.kernels.dispatch.backend import Backend

logger = logging.getLogger(__name__)


def check_kernels(backend: Backend, max_tokens: int, control: Control) -> None:
    """There is no collective in here, so a rank that fails leaves no other stuck on the device."""
    if backend.device.type == "cuda":
        torch.cuda.synchronize(backend.device)  # an earlier fault is not a kernel's to answer for
    check = backend.self_check
    for kernel in check.kernels:
        started = time.perf_counter()
        control.suspect(kernel, check.advice(kernel))
        error = check.verify(kernel, max_tokens)
        control.suspect(None)
        logger.info(
            "Checked %s (%s) against the reference in %.1f s: the largest error is %.1e",
            kernel,
            backend.machine.library(kernel),
            time.perf_counter() - started,
            error,
        )
