"""The gated delta rule in plain torch: batched for decoding, and chunked for prefill."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from nibble.kernels.reference.states import gather_states, scatter_states
from nibble.kernels.specs import DeltaRule, RecurrentMetadata

CHUNK, KDA_CHUNK = 64, 16  # KDA has a decay for each pair of tokens and each channel.
BATCH_BYTES = 2 << 20  # States of this size are updated together, within the CPU's cache.
MIN_LOG_DECAY = -40.0  # This erases the state. Much lower, and products become subnormal.


class Tokens(NamedTuple):
    """The recurrence's inputs in float32, for each token and value head."""

    q: Tensor  # [T, heads, key_dim]
    k: Tensor
    v: Tensor  # [T, heads, value_dim]
    log_decay: Tensor  # [T, heads, 1], or [T, heads, key_dim] in KDA
    beta: Tensor  # [T, heads]


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    ssm_state: Tensor,
    metadata: RecurrentMetadata,
    spec: DeltaRule,
) -> Tensor:
    out = torch.zeros(v.shape, dtype=v.dtype, device=v.device)
    if not out.numel():
        return out.flatten(1)
    spans = list(pairwise(metadata.query_start_loc.tolist()))
    decodes = [i for i, (start, end) in enumerate(spans) if end - start == 1]
    batch_size = max(BATCH_BYTES // ssm_state[0].nbytes, 1)
    batches = [decodes[i : i + batch_size] for i in range(0, len(decodes), batch_size)]
    batches += [[i] for i, (start, end) in enumerate(spans) if end - start > 1]
    for batch in batches:
        rows = torch.tensor([row for i in batch for row in range(*spans[i])], device=v.device)
        tokens = _prepare(q[rows], k[rows], v[rows], a[rows], b[rows], spec)
        read_slots, write_slots = metadata.read_slots[batch], metadata.write_slots[batch]
        # Copying a large state out and back would take longer than a token's update.
        in_place = len(batch) == 1 and int(read_slots) == int(write_slots) >= 0
        state = (
            ssm_state[int(read_slots)][None] if in_place else gather_states(ssm_state, read_slots)
        )
        if len(rows) == len(batch):
            result = _step(tokens, state)
        elif metadata.run_len > 1:  # In a chunk, a draft's NaN would reach the tokens before it.
            each = zip(*(x.split(1) for x in tokens), strict=True)
            result = torch.cat([_step(Tokens(*token), state) for token in each])
        else:
            result = _scan(tokens, state[0])
        out[rows] = result.to(out.dtype)
        if not in_place:
            scatter_states(ssm_state, write_slots, state)
    return out.flatten(1)


def _prepare(q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, spec: DeltaRule) -> Tokens:
    key_heads = (torch.arange(v.shape[1], device=v.device) + spec.head_offset) // spec.group_size
    q, k = (
        (x * (x.square().sum(-1, keepdim=True) + spec.norm_eps).rsqrt())[:, key_heads]
        for x in (q.float(), k.float())
    )
    rate, gates = spec.a_log.float().exp()[:, None], a.float() + spec.dt_bias.float()
    gates = gates if spec.per_channel else gates[..., None]
    if spec.lower_bound is None:
        log_decay = -rate * functional.softplus(gates)
    else:
        log_decay = spec.lower_bound * (rate * gates).sigmoid()
    scaled = q * q.shape[-1] ** -0.5
    return Tokens(scaled, k, v.float(), log_decay.clamp(min=MIN_LOG_DECAY), b.float().sigmoid())


def _step(tokens: Tokens, state: Tensor) -> Tensor:
    """Apply token i to state[i], which is [heads, value_dim, key_dim], in place."""
    q, k, v, log_decay, beta = tokens
    state *= log_decay.exp()[..., None, :]
    delta = (v[..., None] - state @ k[..., None]) * beta[..., None, None]
    state.addcmul_(delta, k[..., None, :])
    return (state @ q[..., None]).squeeze(-1)


def _scan(tokens: Tokens, state: Tensor) -> Tensor:
    """Apply all tokens in order to the state [heads, value_dim, key_dim], in place."""
    size = CHUNK if tokens.log_decay.shape[2] == 1 else KDA_CHUNK
    chunks = zip(*(x.transpose(0, 1).split(size, 1) for x in tokens), strict=True)
    return torch.cat([_chunk(Tokens(*chunk), state) for chunk in chunks], 1).transpose(0, 1)


def _chunk(tokens: Tokens, state: Tensor) -> Tensor:
    """Apply a chunk of tokens [heads, chunk, ...] by solving for their deltas at once."""
    q, k, v, log_decay, beta = tokens
    # Summed for each pair, since the difference of two long sums would lose a slow decay.
    segment_sums = log_decay.mT[..., None].expand(-1, -1, -1, q.shape[1]).tril(-1).cumsum(2)
    decay_mask = segment_sums.clamp(min=MIN_LOG_DECAY).exp().tril()  # [heads, channel, to, from]
    decay_from_start = log_decay.cumsum(1).clamp(min=MIN_LOG_DECAY).exp()
    kk = _decayed_dots(k, k, decay_mask) * beta[..., None]
    errors = (v - (decay_from_start * k) @ state.mT) * beta[..., None]
    deltas = torch.linalg.solve_triangular(kk, errors, upper=False, unitriangular=True)
    out = (decay_from_start * q) @ state.mT + _decayed_dots(q, k, decay_mask) @ deltas
    state *= decay_from_start[:, -1:]
    state += deltas.mT @ (k * decay_mask[:, :, -1].mT)
    return out


def _decayed_dots(later: Tensor, keys: Tensor, decay_mask: Tensor) -> Tensor:
    """Each token's dot product with each earlier key, decayed since then: [heads, to, from]."""
    if decay_mask.shape[1] == 1:
        return (later @ keys.mT) * decay_mask[:, 0]
    return (later.mT[..., None] * keys.mT[:, :, None] * decay_mask).sum(1)
