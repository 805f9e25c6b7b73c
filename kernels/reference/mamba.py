"""Mamba-2's scan in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nibble.kernels.reference.states import gather_states, scatter_states
from nibble.kernels.specs import Mamba, RecurrentMetadata

CHUNK = 64


def scan(
    x: Tensor,
    b: Tensor,
    c: Tensor,
    dt: Tensor,
    ssm_state: Tensor,
    metadata: RecurrentMetadata,
    spec: Mamba,
) -> Tensor:
    out = x.new_zeros(x.shape, dtype=spec.output_dtype(x.dtype))
    if not out.numel():
        return out.flatten(1)
    groups = (torch.arange(x.shape[1], device=x.device) + spec.head_offset) // spec.group_size
    time_steps = F.softplus(dt.float() + spec.dt_bias).clamp(*spec.dt_limits)

    def advance(state: Tensor, tokens: Tensor) -> None:
        """Advance the states [n, heads, P, N] over the tokens [n, length]."""
        values, keys, queries, time_step = (
            each[tokens].transpose(1, 2).float() for each in (x, b, c, time_steps)
        )
        y = _chunk(
            state, values * time_step[..., None], keys, queries, time_step * spec.a[:, None], groups
        )
        out[tokens] = y.addcmul_(values, spec.d[:, None, None]).transpose(1, 2).to(out.dtype)

    starts, query_lens = metadata.query_start_loc[:-1].long(), metadata.query_start_loc.diff()
    for query_len in set(query_lens.tolist()) - {0}:  # Sequences of one length form a batch.
        same_len = query_lens == query_len
        state = gather_states(ssm_state, metadata.read_slots[same_len])
        tokens = starts[same_len, None] + torch.arange(query_len, device=x.device)
        # In a verify step's chunk, a draft's NaN would reach the tokens before it.
        for chunk in tokens.split(CHUNK if metadata.run_len == 1 else 1, dim=1):
            advance(state, chunk)
        scatter_states(ssm_state, metadata.write_slots[same_len], state)
    return out.flatten(1)


def _chunk(
    state: Tensor, x: Tensor, b: Tensor, c: Tensor, log_decays: Tensor, groups: Tensor
) -> Tensor:
    """Compute the outputs [n, heads, L, P] of L tokens, and update state [n, heads, P, N] in place.

    x is [n, heads, L, P], already times dt; b and c [n, groups, L, N]; log_decays [n, heads, L].
    """
    # Summed for each pair, since the difference of two long sums would lose the small terms.
    pairs = log_decays[..., None].expand(*log_decays.shape, log_decays.shape[-1])
    decays = _decay(pairs.tril(-1).cumsum(-2)).tril_()
    decay_from_start = _decay(log_decays.cumsum(-1))[..., None]
    y = ((c @ b.mT)[:, groups] * decays) @ x
    y.addcmul_(c[:, groups] @ state.mT, decay_from_start)
    state.mul_(decay_from_start[..., -1:, :])
    decayed_x = (x * decays[..., -1, :, None]).mT
    state.flatten(0, 1).baddbmm_(decayed_x.flatten(0, 1), b[:, groups].flatten(0, 1))
    return y


def _decay(log_decays: Tensor) -> Tensor:
    """Compute exp, flushing tiny results to zero: subnormal numbers are very slow on a CPU."""
    return F.threshold(log_decays.clamp(min=-51.0).exp_(), 2e-22, 0.0, inplace=True)
