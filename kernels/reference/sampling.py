"""Sampling in plain torch, a row at a time, with the same random bits as the kernels."""

from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import Tensor

from nibble.kernels.sampling import state
from nibble.kernels.sampling.state import SamplerInputs, Settings

Bits = TypeVar("Bits", int, Tensor)
_WORD = 0xFFFFFFFF


def sample(
    logits: Tensor,
    rows: Tensor,
    lengths: Tensor,
    masks: Tensor | None,
    settings: Tensor,
    token_state: Tensor,
) -> Tensor:
    """The twin of `nibble.kernels.sampling.sample.sample`, which describes the arguments."""
    tokens = [0] * len(rows)
    for i, (row, length) in enumerate(zip(rows.tolist(), lengths.tolist(), strict=True)):
        if row >= 0:
            mask = None if masks is None else masks[i]
            row_settings = Settings(*settings[row].tolist())
            tokens[i] = _sample_row(logits[i].float(), length, mask, row_settings, token_state[row])
    return torch.tensor(tokens, dtype=torch.int32, device=logits.device)


def find_candidates(shard: Tensor, first: int, widest: int, sampler: SamplerInputs) -> Tensor:
    """The twin of `nibble.kernels.sampling.sharded.find_candidates`, with one for each shard."""
    out = torch.zeros(len(shard), 1, 2, device=shard.device)
    ids = torch.arange(first, first + shard.shape[1], device=shard.device)
    for i, length, settings, token_state in _sequences(sampler):
        x = shard[i].float()
        if not x.abs().max().isfinite():
            out[i, 0, 0] = torch.inf
            continue
        if settings.has_token_state:
            x = _apply_penalties(x, token_state[ids], settings, length)
        best = _highest_score(x, ids, settings, length)
        out[i, 0, 0], out[i, 0, 1] = x[best], ids[best]
    return out


def sample_candidates(candidates: Tensor, sampler: SamplerInputs) -> Tensor:
    """The twin of `nibble.kernels.sampling.sharded.sample_candidates`."""
    tokens = torch.zeros_like(sampler.rows)
    for i, length, settings, token_state in _sequences(sampler):
        own = candidates[:, i].flatten(0, 1)
        x, ids = own[own[:, 1].argsort()].unbind(1)  # Of equals, the lowest id wins.
        if x.max() == torch.inf:
            tokens[i] = -1
            continue
        tokens[i] = token = int(ids[_highest_score(x, ids.long(), settings, length)])
        _count_token(token, settings, token_state)
    return tokens


def _sequences(sampler: SamplerInputs) -> Iterator[tuple[int, int, Settings, Tensor]]:
    """Yield each sequence that is no padding: its index, length, settings and token state."""
    for i, (row, length) in enumerate(
        zip(sampler.rows.tolist(), sampler.lengths.tolist(), strict=True)
    ):
        if row >= 0:
            yield i, length, Settings(*sampler.settings[row].tolist()), sampler.token_state[row]


def _highest_score(x: Tensor, ids: Tensor, settings: Settings, length: int) -> Tensor:
    if not settings.inv_temperature:
        return x.argmax()
    probs = ((x - x.max()) * settings.inv_temperature).exp()
    return (probs / _exponential_noise(ids, settings, length)).argmax()


def _sample_row(
    x: Tensor, length: int, mask: Tensor | None, settings: Settings, token_state: Tensor
) -> int:
    if not x.abs().max().isfinite():
        return -1
    if settings.has_token_state:
        x = _apply_penalties(x, token_state, settings, length)
    if mask is not None:
        bits = mask[:, None] >> torch.arange(32, dtype=torch.int32, device=x.device)
        x = x.masked_fill(bits.flatten()[: len(x)] & 1 == 0, -torch.inf)
    token = int(x.argmax())
    if x[token] == -torch.inf:
        return 0
    if settings.inv_temperature:
        ids, probs = _filter_tokens(x, settings)
        token = int(ids[(probs / _exponential_noise(ids, settings, length)).argmax()])
    _count_token(token, settings, token_state)
    return token


def _count_token(token: int, settings: Settings, token_state: Tensor) -> None:
    if settings.has_token_state and token_state[token] & state.MAX_COUNT < state.MAX_COUNT:
        token_state[token] += 1


def _apply_penalties(x: Tensor, token_state: Tensor, settings: Settings, length: int) -> Tensor:
    """Apply the logit bias, the penalties and `min_tokens` to one sequence's logits."""
    count = token_state & state.MAX_COUNT
    seen = token_state & (state.MAX_COUNT | state.IN_PROMPT) != 0
    x = x + (token_state >> state.BIAS_SHIFT) * state.BIAS_UNIT
    x = torch.where(
        seen,
        x * torch.where(x > 0, 1 / settings.repetition_penalty, settings.repetition_penalty),
        x,
    )
    x = x - settings.frequency_penalty * count - settings.presence_penalty * (count > 0)
    x = x.clamp(-state.MAX_LOGIT, state.MAX_LOGIT)
    if length < settings.min_length:
        x = x.masked_fill(token_state & state.SUPPRESSED != 0, state.SUPPRESSED_LOGIT)
    return x


def _filter_tokens(x: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
    """The tokens that min-p, top-k and top-p leave, and their unnormalized probabilities."""
    max_logit = x.max()
    min_logit = max_logit - settings.min_p_gap
    if settings.top_k:
        min_logit = min_logit.maximum(x.topk(int(settings.top_k)).values[-1])
    ids = (x >= min_logit).nonzero()[:, 0]
    probs = ((x[ids] - max_logit) * settings.inv_temperature).exp()
    if settings.top_p < 1:
        total = probs.double().sum()
        # Tokens below this probability cannot add up to 1 - top_p, so they need no sorting.
        order = (probs >= 0.5 * (1 - settings.top_p) * total / len(ids)).nonzero()[:, 0]
        order = order[x[ids[order]].argsort(descending=True, stable=True)]
        kept = 1 + int((probs[order].double().cumsum(0) < settings.top_p * total).sum())
        ids, probs = ids[order[:kept]], probs[order[:kept]]
    return ids, probs


def _exponential_noise(ids: Tensor, settings: Settings, length: int) -> Tensor:
    """An Exp(1) variate for each token, which depends on the seed, position and token alone."""
    first = _hash(int(settings.seed_low) ^ _hash(length))
    second = _hash(int(settings.seed_high) ^ first)
    bits = _hash(_hash(ids ^ first) ^ second)
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -torch.log1p(-uniform)


def _hash(x: Bits) -> Bits:
    """MurmurHash3's 32-bit finalizer."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B & _WORD
    x = (x ^ (x >> 13)) * 0xC2B2AE35 & _WORD
    return x ^ (x >> 16)
