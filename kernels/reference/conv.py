"""The causal convolution of recurrent layers in plain torch, and their way to saved states."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nibble.kernels.specs import Convolution, RecurrentMetadata


def read_slots(saved: Tensor, sources: Tensor) -> Tensor:
    """A copy of saved[sources], with zeros for -1."""
    rows = saved[sources.clamp(min=0).long()]
    rows[sources < 0] = 0.0
    return rows


def write_slots(saved: Tensor, targets: Tensor, rows: Tensor) -> None:
    """saved[targets] = rows, but for -1."""
    kept = targets >= 0
    saved[targets[kept].long()] = rows if kept.all() else rows[kept]


def convolve(x: Tensor, tail: Tensor, recurrence: RecurrentMetadata, spec: Convolution) -> Tensor:
    out, kept = torch.zeros_like(x, memory_format=torch.contiguous_format), tail.shape[1]
    counts = recurrence.query_start_loc.diff().long()
    real = counts > 0
    if not (out.numel() and real.any()):
        return out
    counts, sources, targets = (
        counts[real],
        recurrence.read_slots[real],
        recurrence.write_slots[real],
    )
    # All sequences in one line, each after its own tail.
    owners, back = torch.repeat_interleave(counts), torch.arange(kept, device=x.device)
    firsts = torch.arange(len(owners), device=x.device) + owners * kept  # of each token's window
    ends = (counts + kept).cumsum(0)[:, None]
    line = x.new_empty((len(owners) + len(counts) * kept, x.shape[1]), dtype=torch.float32)
    line[firsts + kept] = x[: len(owners)].float()
    line[ends - counts[:, None] - kept + back] = read_slots(tail, sources)
    write_slots(tail, targets, line[ends - kept + back])

    length = len(line) - kept
    total = line[:length] * spec.weight[0].float()
    for tap in range(1, kept + 1):
        total.addcmul_(line[tap : tap + length], spec.weight[tap].float())
    total = total[firsts]
    out[: len(owners)] = F.silu(total if spec.bias is None else total + spec.bias, inplace=True)
    return out
