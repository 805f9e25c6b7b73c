"""Mamba-2's scan in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nibble.kernels.reference.conv import read_slots, write_slots
from nibble.kernels.specs import Mamba, RecurrentMetadata

CHUNK = 64


def output_dtype(dtype: torch.dtype) -> torch.dtype:
    """Until the norm that follows, outputs may be past the range of float16."""
    return torch.float32 if dtype == torch.float16 else dtype


def scan(
    x: Tensor,
    b: Tensor,
    c: Tensor,
    dt: Tensor,
    state: Tensor,
    recurrence: RecurrentMetadata,
    spec: Mamba,
) -> Tensor:
    out = x.new_zeros(x.shape, dtype=output_dtype(x.dtype))
    if not out.numel():
        return out.flatten(1)
    groups = (torch.arange(x.shape[1], device=x.device) + spec.head_offset) // spec.group_size
    steps = F.softplus(dt.float() + spec.dt_bias).clamp(*spec.dt_limits)

    def advance(current: Tensor, tokens: Tensor) -> None:
        """Takes the states [n, heads, P, N] over the tokens [n, length]."""
        values, keys, queries, sizes = (
            each[tokens].transpose(1, 2).float() for each in (x, b, c, steps)
        )
        y = _chunk(
            current, values * sizes[..., None], keys, queries, sizes * spec.a[:, None], groups
        )
        out[tokens] = y.addcmul_(values, spec.d[:, None, None]).transpose(1, 2).to(out.dtype)

    starts, counts = recurrence.query_start_loc[:-1].long(), recurrence.query_start_loc.diff()
    for count in set(counts.tolist()) - {0}:  # sequences of one length go together
        alike = counts == count
        current = read_slots(state, recurrence.read_slots[alike])
        tokens = starts[alike, None] + torch.arange(count, device=x.device)
        for chunk in tokens.split(CHUNK, dim=1):
            advance(current, chunk)
        write_slots(state, recurrence.write_slots[alike], current)
    return out.flatten(1)


def _chunk(state: Tensor, x: Tensor, b: Tensor, c: Tensor, logs: Tensor, groups: Tensor) -> Tensor:
    """The outputs [n, heads, L, P] of L tokens; `state` [n, heads, P, N] is updated in place.

    x [n, heads, L, P], times dt; b and c [n, groups, L, N]; logs [n, heads, L], of each decay.
    """
    # Summed for each pair, since the difference of two long sums would lose the small terms.
    spans = logs[..., None].expand(*logs.shape, logs.shape[-1]).tril(-1).cumsum(-2)
    decays, since_start = _decay(spans).tril_(), _decay(logs.cumsum(-1))[..., None]
    y = ((c @ b.mT)[:, groups] * decays) @ x
    y.addcmul_(c[:, groups] @ state.mT, since_start)
    state.mul_(since_start[..., -1:, :])
    written = (x * decays[..., -1, :, None]).mT
    state.flatten(0, 1).baddbmm_(written.flatten(0, 1), b[:, groups].flatten(0, 1))
    return y


def _decay(logs: Tensor) -> Tensor:
    """exp, but zero where it no longer counts: subnormal numbers are very slow on a CPU."""
    return F.threshold(logs.clamp(min=-51.0).exp_(), 2e-22, 0.0, inplace=True)
