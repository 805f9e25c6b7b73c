"""Screening: an LM head that reads half of its bytes, and still gives the full head's token.

1. An int8 copy of the head gives a lower and an upper bound on every logit (`bounds.py`).
2. The bounds show which tokens could still affect the sample (`survivors.py`).
3. Only those are recomputed from the 16-bit weights, by the full head's own kernel (`gemv.py`).

The other tokens keep their upper bounds as logits. The sampler then runs as it always does.
The result is right for any settings and any number of survivors; only the time depends on them.
"""

from collections.abc import Callable

from torch import Tensor

from nibble.kernels.lm_head import gemv
from nibble.kernels.lm_head.bounds import Int8Copy, bound_logits
from nibble.kernels.lm_head.survivors import list_survivors
from nibble.kernels.runtime.workspace import Workspace
from nibble.kernels.sampling.state import SamplerInputs, Settings

MIN_WEIGHTS = 1 << 26  # A smaller head gains less than the four extra launches cost.
_MAX_TOP_K = 128
_MAX_MIN_P_GAP = 5.0  # in logits: min_p = 0.007 at a temperature of 1


def screened_logits(
    x: Tensor,
    weight: Tensor,
    copy: Int8Copy,
    first: int,
    sampler: SamplerInputs,
    workspace: Workspace,
    cap: Callable[[Tensor], Tensor] = lambda logits: logits,
) -> Tensor:
    """Return logits [S, N] from which `sampler` picks what it would from `gemv.multiply`'s.

    `weight` [N, K] has the rows of the tokens from `first` on, and `copy` was made from it. The
    grids depend on shapes alone, so a CUDA graph can replay the call.

    The caller applies `cap` to the result before sampling. It must keep the logits' order.
    """
    lower, upper = bound_logits(x, copy)
    listed = list_survivors(cap(lower), cap(upper), first, sampler, workspace)
    gemv.multiply_listed(x, weight, listed, upper)
    return upper


def leaves_few_survivors(settings: Settings) -> bool:
    """Whether screening pays for a sequence with these settings."""
    if not settings.inv_temperature or settings.min_p_gap <= _MAX_MIN_P_GAP:
        return True
    if settings.top_k:
        return settings.top_k <= _MAX_TOP_K
    return settings.top_p >= 1 and settings.min_p_gap == float("inf")


def extra_bytes(n: int, k: int) -> int:
    """The memory that screening a head [n, k] takes: the copy, and the largest call's scratch."""
    return n * (k + 8) + n * (4 * gemv.MAX_SEQS + 8)
