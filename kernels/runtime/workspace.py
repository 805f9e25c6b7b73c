"""Scratch memory that lets the last of several thread blocks reduce their partial results.

Split-K GEMMs, split-KV attention and the router each finish in the block that arrives last, which
saves them a second launch. The blocks count their arrivals in a workspace that the caller owns.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.kernels.runtime.launch import num_sms

NUM_COUNTERS = 4096
MAILBOX_WORDS = 6144  # for each SM


class Workspace:
    """The arrival counters and mailboxes for the kernels of one CUDA stream.

    Every kernel leaves both at zero, so kernels that run in order can share a workspace.
    Work that may run at the same time on another stream needs a workspace of its own.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._scratch: dict[tuple[tuple[int, ...], torch.dtype], Tensor] = {}

    def scratch(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """An uninitialized buffer that is kept for later calls, so all CUDA graphs share one.

        It suits a large buffer whose shape does not depend on the step.
        """
        if (shape, dtype) not in self._scratch:
            self._scratch[shape, dtype] = torch.empty(shape, dtype=dtype, device=self.device)
        return self._scratch[shape, dtype]

    @functools.cached_property
    def counters(self) -> Tensor:
        """int32 [NUM_COUNTERS], allocated on first use. CUDA graphs keep the address."""
        return torch.zeros(NUM_COUNTERS, dtype=torch.int32, device=self.device)

    @functools.cached_property
    def mailboxes(self) -> Tensor:
        """Zeroed int32 words, through which blocks that run at the same time exchange results."""
        size = MAILBOX_WORDS * num_sms(self.device)
        return torch.zeros(size, dtype=torch.int32, device=self.device)


@triton.jit
def is_last_block(counter: tl.tensor, expected: tl.tensor) -> tl.tensor:
    """Count this block's arrival, and say whether it is the last of `expected` blocks.

    The last block resets the counter, and its `.cg` loads see what the others have stored.
    """
    tl.debug_barrier()  # One thread signals for the whole block.
    last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == expected - 1
    tl.store(counter, 0, last)
    return last
