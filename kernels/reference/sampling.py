"""Sampling in plain torch, a row at a time, with the same random bits as the kernels."""

from typing import TypeVar

import torch
from torch import Tensor

from nibble.kernels.sampling import state as state
from nibble.kernels.sampling.state import Settings

Bits = TypeVar("Bits", int, Tensor)
_WORD = 0xFFFFFFFF


def sample(
    logits: Tensor,
    rows: Tensor,
    lengths: Tensor,
    masks: Tensor | None,
    settings: Tensor,
    marks: Tensor,
) -> Tensor:
    """See `nibble.kernels.sampling.sample.sample`."""
    tokens = [0] * len(rows)
    for i, (row, length) in enumerate(zip(rows.tolist(), lengths.tolist(), strict=True)):
        if row >= 0:
            mask = None if masks is None else masks[i]
            own = Settings(*settings[row].tolist())
            tokens[i] = _sample_row(logits[i].float(), length, mask, own, marks[row])
    return torch.tensor(tokens, dtype=torch.int32, device=logits.device)


def _sample_row(x: Tensor, length: int, mask: Tensor | None, own: Settings, marks: Tensor) -> int:
    if not x.abs().max().isfinite():
        return -1
    if own.marked:
        x = _adjust(x, marks, own, length)
    if mask is not None:
        bits = mask[:, None] >> torch.arange(32, dtype=torch.int32, device=x.device)
        x = x.masked_fill(bits.flatten()[: len(x)] & 1 == 0, -torch.inf)
    token = int(x.argmax())
    if x[token] == -torch.inf:
        return 0
    if own.sharpness:
        ids, weights = _survivors(x, own)
        token = int(ids[(weights / _waiting_times(ids, own, length)).argmax()])
    if own.marked and marks[token] & state.MAX_COUNT < state.MAX_COUNT:
        marks[token] += 1
    return token


def _adjust(x: Tensor, marks: Tensor, own: Settings, length: int) -> Tensor:
    count = marks & state.MAX_COUNT
    seen = marks & (state.MAX_COUNT | state.IN_PROMPT) != 0
    x = x + (marks >> state.BIAS_SHIFT) * state.BIAS_UNIT
    x = torch.where(seen, x * torch.where(x > 0, 1 / own.repetition, own.repetition), x)
    x = x - own.frequency * count - own.presence * (count > 0)
    x = x.clamp(-state.MAX_LOGIT, state.MAX_LOGIT)
    if length < own.min_length:
        x = x.masked_fill(marks & state.IS_STOP != 0, state.LAST_RESORT)
    return x


def _survivors(x: Tensor, own: Settings) -> tuple[Tensor, Tensor]:
    """The tokens that min-p, top-k and top-p leave, and their unnormalized probabilities."""
    best = x.max()
    floor = best - own.min_p_gap
    if own.top_k:
        floor = floor.maximum(x.topk(int(own.top_k)).values[-1])
    ids = (x >= floor).nonzero()[:, 0]
    weights = ((x[ids] - best) * own.sharpness).exp()
    if own.top_p < 1:
        total = weights.double().sum()
        # Lighter tokens cannot add up to 1 - top_p, so they need no sorting.
        order = (weights >= 0.5 * (1 - own.top_p) * total / len(ids)).nonzero()[:, 0]
        order = order[x[ids[order]].argsort(descending=True, stable=True)]
        kept = 1 + int((weights[order].double().cumsum(0) < own.top_p * total).sum())
        ids, weights = ids[order[:kept]], weights[order[:kept]]
    return ids, weights


def _waiting_times(ids: Tensor, own: Settings, length: int) -> Tensor:
    """An exponential variate for each token, from the seed, the position and the token alone."""
    first = _mix(int(own.key_low) ^ _mix(length))
    second = _mix(int(own.key_high) ^ first)
    bits = _mix(_mix(ids ^ first) ^ second)
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -torch.log1p(-uniform)


def _mix(x: Bits) -> Bits:
    """MurmurHash3's 32-bit finalizer."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B & _WORD
    x = (x ^ (x >> 13)) * 0xC2B2AE35 & _WORD
    return x ^ (x >> 16)
