"""The gated delta rule: one-token sequences all at once, and longer ones a chunk at a time."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from nibble.kernels.reference.conv import read_slots, write_slots
from nibble.kernels.specs import DeltaRule, RecurrentMetadata

CHUNK = 64
BATCH_BYTES = 2 << 20  # of states updated together, so that they stay in the CPU's cache
FORGOTTEN = -40.0  # a log decay that leaves nothing; much lower, and products turn denormal


class Tokens(NamedTuple):
    """float32, for each token and value head."""

    q: Tensor  # [T, heads, key_dim]
    k: Tensor
    v: Tensor  # [T, heads, value_dim]
    log_decay: Tensor  # [T, heads]
    beta: Tensor


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    state: Tensor,
    recurrence: RecurrentMetadata,
    spec: DeltaRule,
) -> Tensor:
    out = torch.zeros(v.shape, dtype=v.dtype, device=v.device)
    if not out.numel():
        return out.flatten(1)
    spans = list(pairwise(recurrence.query_start_loc.tolist()))
    singles = [i for i, (start, end) in enumerate(spans) if end - start == 1]
    together = max(BATCH_BYTES // state[0].nbytes, 1)
    batches = [singles[i : i + together] for i in range(0, len(singles), together)]
    batches += [[i] for i, (start, end) in enumerate(spans) if end - start > 1]
    for batch in batches:
        rows = torch.tensor([row for i in batch for row in range(*spans[i])], device=v.device)
        tokens = _prepare(q[rows], k[rows], v[rows], a[rows], b[rows], spec)
        sources, targets = recurrence.read_slots[batch], recurrence.write_slots[batch]
        # Copying a large state out and back would take longer than a token's update.
        in_place = len(batch) == 1 and int(sources) == int(targets) >= 0
        memory = state[int(sources)][None] if in_place else read_slots(state, sources)
        result = _step(tokens, memory) if len(rows) == len(batch) else _scan(tokens, memory[0])
        out[rows] = result.to(out.dtype)
        if not in_place:
            write_slots(state, targets, memory)
    return out.flatten(1)


def _prepare(q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, spec: DeltaRule) -> Tokens:
    key_heads = (torch.arange(v.shape[1], device=v.device) + spec.head_offset) // spec.group_size
    q, k = (
        (x * (x.square().sum(-1, keepdim=True) + spec.norm_eps).rsqrt())[:, key_heads]
        for x in (q.float(), k.float())
    )
    log_decay = -spec.a_log.float().exp() * functional.softplus(a.float() + spec.dt_bias.float())
    scaled = q * q.shape[-1] ** -0.5
    return Tokens(scaled, k, v.float(), log_decay.clamp(min=FORGOTTEN), b.float().sigmoid())


def _step(tokens: Tokens, memory: Tensor) -> Tensor:
    """Token i updates memory[i], [heads, value_dim, key_dim], in place."""
    q, k, v, log_decay, beta = tokens
    memory *= log_decay.exp()[..., None, None]
    change = (v[..., None] - memory @ k[..., None]) * beta[..., None, None]
    memory.addcmul_(change, k[..., None, :])
    return (memory @ q[..., None]).squeeze(-1)


def _scan(tokens: Tokens, memory: Tensor) -> Tensor:
    """All tokens, in order, update memory [heads, value_dim, key_dim] in place."""
    chunks = zip(*(x.transpose(0, 1).split(CHUNK, 1) for x in tokens), strict=True)
    return torch.cat([_chunk(Tokens(*chunk), memory) for chunk in chunks], 1).transpose(0, 1)


def _chunk(tokens: Tokens, memory: Tensor) -> Tensor:
    """Heads come first. A token's change depends on those before it: a triangular system."""
    q, k, v, log_decay, beta = tokens
    # Summed for each pair, since the difference of two long sums would lose a slow decay.
    logs = log_decay[..., None].expand(-1, -1, q.shape[1]).tril(-1).cumsum(1)
    between = logs.clamp(min=FORGOTTEN).exp().tril()  # [heads, to, from]
    since_start = log_decay.cumsum(1).clamp(min=FORGOTTEN).exp()[..., None]
    overlap = (k @ k.mT) * between * beta[..., None]
    wanted = (v - since_start * (k @ memory.mT)) * beta[..., None]
    changes = torch.linalg.solve_triangular(overlap, wanted, upper=False, unitriangular=True)
    out = since_start * (q @ memory.mT) + ((q @ k.mT) * between) @ changes
    memory *= since_start[:, -1:]
    memory += changes.mT @ (k * between[:, -1, :, None])
    return out
