"""Sparse attention in plain torch and float32: cache entries, picks, and attention to them."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from nibble.kernels.reference import mla
from nibble.kernels.reference.attention import MAX_SCORES, apply_rope, fp8_range, norm_rope, write
from nibble.kernels.sparse_specs import (
    CompressedAttention,
    EntryWriter,
    HeadTransform,
    PagedCache,
    Picks,
    Pooling,
    Selection,
    TokenRows,
)
from nibble.kernels.specs import MLA, Attention, AttentionMetadata

# Entries of one cache for each token: their slots [T, lists, n], and which of them exist [T, n].
_Listed = tuple[PagedCache, Tensor, Tensor]


def write_entries(
    x: Tensor,
    q: Tensor | None,
    cache: PagedCache,
    waiting: PagedCache | None,
    tokens: TokenRows,
    spec: EntryWriter,
) -> Tensor | None:
    real, width, pooling = tokens.lengths > 0, cache.width, spec.pooling
    rows, positions, keys = tokens.rows[real], tokens.lengths[real] - 1, x[real]
    if not pooling or pooling.transforms_first:
        keys[:, :width] = _transform(keys[:, None, :width], positions, spec.key)[:, 0]
    if pooling and waiting:
        _store(waiting, rows, positions, keys)
        last = (positions + 1) % pooling.ratio == 0
        rows, positions = rows[last], positions[last]
        keys = _pool(waiting, rows, positions, pooling, width)
        if not pooling.transforms_first:
            keys = _transform(keys[:, None], positions + 1 - pooling.ratio, spec.key)[:, 0]
    _store(cache, rows, positions, keys.to(x.dtype))
    if q is None:
        return None
    return _transform(q, (tokens.lengths - 1).clamp(min=0), spec.query).to(q.dtype)


def _transform(x: Tensor, positions: Tensor, transform: HeadTransform) -> Tensor:
    x, width = x.to(torch.float32, copy=True), x.shape[2]
    if transform.norm:
        x = (F.layer_norm if transform.norm == "layer" else F.rms_norm)(
            x, [width], eps=transform.eps
        )
    if transform.weight is not None:
        x *= transform.weight
    if transform.bias is not None:
        x += transform.bias
    if rotary := transform.rotary:
        size = 2 * rotary.table.shape[2]
        apply_rope(
            x.narrow(2, width - size if transform.rotates_last else 0, size), positions, rotary
        )
    return x


def _pool(waiting: PagedCache, rows: Tensor, last: Tensor, pooling: Pooling, width: int) -> Tensor:
    positions = last[:, None] + torch.arange(1 - pooling.window, 1, device=last.device)
    values = _load(waiting, _slots(waiting, rows[:, None], positions.clamp(min=0)))[:, :, 0, 0]
    if pooling.position_bias is None:
        return values.mean(1)
    values, gates = values.chunk(2, dim=2)
    gates = gates + pooling.position_bias.repeat(1 + pooling.overlap, 1)
    if pooling.overlap:
        ratio = pooling.ratio
        values, gates = (
            torch.cat([each[:, :ratio, :width], each[:, ratio:, width:]], 1)
            for each in (values, gates)
        )
    return (values * gates.masked_fill(positions[..., None] < 0, -torch.inf).softmax(1)).sum(1)


def _slots(cache: PagedCache, rows: Tensor, positions: Tensor) -> Tensor:
    pages = cache.page_table[rows, positions // cache.page_size]
    return (pages * cache.page_size + positions % cache.page_size) // cache.tokens_per_entry


def _store(cache: PagedCache, rows: Tensor, positions: Tensor, values: Tensor) -> None:
    data, slots = cache.data, _slots(cache, rows, positions)
    if data.itemsize == 1:
        scales, largest = fp8_range(data.dtype, cache.scales, 1)
        values = (values / scales[0]).clamp_(-largest, largest).to(data.dtype).view(torch.uint8)
        data = data.view(torch.uint8)
    data[slots // data.shape[3], 0, 0, slots % data.shape[3]] = values


def _load(cache: PagedCache, slots: Tensor) -> Tensor:
    """Return the entries in some slots: float32 [*slots.shape, parts, heads, width]."""
    data, (_, parts, _, entries, _) = cache.data, cache.data.shape
    if data.itemsize > 1:
        return data[slots // entries, :, :, slots % entries].float()
    codes = data.view(torch.uint8)[slots // entries, :, :, slots % entries]
    return codes.view(data.dtype).float() * fp8_range(data.dtype, cache.scales, parts)[0]


def pick(
    q: Tensor,
    weights: Tensor | None,
    keys: PagedCache,
    target: PagedCache,
    tokens: TokenRows,
    selection: Selection,
) -> Picks:
    (run, runs), span = Picks.layout(selection, target), selection.span
    lists, of_tokens = q.shape[1] if selection.by_head else 1, target.tokens_per_entry == 1
    candidates = (tokens.lengths - selection.local).clamp(min=0) // span
    passed_over = (candidates - selection.top_k).clamp(min=0)
    # The groups of tokens after the last candidate follow the picks.
    offsets = torch.arange(runs, device=q.device) * (run if of_tokens else span)
    groups = torch.arange(max(int(offsets[-1]) // span + 1, selection.top_k), device=q.device)
    groups = (groups + passed_over[:, None, None]).repeat(1, lists, 1)
    for row in tokens.rows[passed_over > 0].unique().tolist():
        (own,) = ((tokens.rows == row) & (passed_over > 0)).nonzero(as_tuple=True)
        count = int(candidates[own].max())
        positions = torch.arange(0, count * span, 1 if selection.by_head else span, device=q.device)
        cached = _load(keys, _slots(keys, tokens.rows[own[0]], positions))[:, 0, 0]
        for some in own.split(max(MAX_SCORES // (len(cached) * q.shape[1]), 1)):
            scores = q[some].float() @ cached.T
            if selection.by_head:
                scores = scores.unflatten(2, (count, span)).amax(3)
            else:
                gains = 1 if weights is None else weights[some, :, None]
                scores = (scores.relu() * gains).sum(1, keepdim=True)
            unseen = torch.arange(count, device=q.device) >= candidates[some, None, None]
            order = scores.masked_fill(unseen, -torch.inf).argsort(
                dim=2, descending=True, stable=True
            )
            groups[some, :, : selection.top_k] = order[..., : selection.top_k].sort().values
    positions = groups[..., offsets // span] * span + offsets % span
    positions = positions.minimum((tokens.lengths - 1).clamp(min=0)[:, None, None])
    counts = tokens.lengths - passed_over * span if of_tokens else candidates - passed_over
    return Picks(_slots(target, tokens.rows[:, None, None], positions).int(), counts, run)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: Tensor,
    metadata: AttentionMetadata,
    spec: Attention,
    tokens: TokenRows,
    picks: Picks,
) -> Tensor:
    queries, entries = norm_rope(q, k, v, metadata, spec)
    return _write_and_attend(queries, entries, cache, metadata, spec, picks).flatten(1).to(q.dtype)


def attend_latent(
    q: Tensor,
    kv: Tensor,
    cache: Tensor,
    metadata: AttentionMetadata,
    spec: MLA,
    tokens: TokenRows,
    picks: Picks,
) -> Tensor:
    return mla.attend_latent(q, kv, cache, metadata, spec, partial(_write_and_attend, picks=picks))


def _write_and_attend(
    q: Tensor,
    entries: Tensor,
    cache: Tensor,
    metadata: AttentionMetadata,
    spec: Attention,
    picks: Picks,
) -> Tensor:
    write(entries, cache, metadata, spec)
    source = PagedCache(cache, metadata.page_table, scales=spec.cache_scales)
    return _attend(q, [_picked(source, picks)], spec)


def attend_compressed(
    q: Tensor,
    window: PagedCache,
    entries: PagedCache | None,
    spec: CompressedAttention,
    tokens: TokenRows,
    picks: Picks | None,
) -> Tensor:
    lengths, rows = tokens.lengths[:, None], tokens.rows[:, None]

    def at(cache: PagedCache, positions: Tensor) -> _Listed:
        exists = (positions >= 0) & (positions < lengths)
        return cache, _slots(cache, rows, positions * exists)[:, None], exists

    sources = [at(window, lengths + torch.arange(-spec.window, 0, device=q.device))]
    if entries and picks:
        sources.append(_picked(entries, picks))
    elif entries:
        ends = torch.arange(int(lengths.max()) // spec.ratio, device=q.device) + 1
        sources.append(at(entries, ends * spec.ratio - 1))
    out = _attend(q.float(), sources, Attention(spec.scale, q.shape[1], sinks=spec.sinks))
    rotated = out[..., -2 * spec.rotary.table.shape[2] :]
    apply_rope(rotated, (tokens.lengths - 1).clamp(min=0), spec.rotary, sign=-1)
    return out.flatten(1).to(q.dtype)


def _picked(cache: PagedCache, picks: Picks) -> _Listed:
    keys = torch.arange(int(picks.counts.max()), device=picks.slots.device)
    exists = keys < picks.counts[:, None]
    return cache, (picks.slots[..., keys // picks.run] + keys % picks.run) * exists[:, None], exists


def _attend(q: Tensor, sources: list[_Listed], spec: Attention) -> Tensor:
    """Attend with q [T, heads, D] to the entries that each token lists."""
    out, exists = torch.empty_like(q), torch.cat([source[2] for source in sources], 1)
    size = max(MAX_SCORES // max(exists.shape[1] * sources[0][0].data[0, :, :, 0].numel(), 1), 1)
    for kv_head, heads in _head_groups(q.shape[1], sources[0][0].data.shape[2], spec):
        for start in range(0, len(q), size):
            some = slice(start, start + size)
            parts = (_load(c, slots[some, kv_head % slots.shape[1]]) for c, slots, _ in sources)
            kv = torch.cat([part[..., kv_head, :] for part in parts], 1)
            kv = kv.masked_fill(~exists[some, :, None, None], 0)  # Other slots may hold NaN.
            scores = q[some, heads] @ kv[:, :, 0].mT * spec.scale
            scores = F.pad(scores.masked_fill(~exists[some, None], -torch.inf), (0, 1), value=-1e30)
            if spec.sinks is not None:
                scores[..., -1] = spec.sinks[heads]
            out[some, heads] = scores.softmax(2)[..., :-1] @ kv[:, :, -1]
    return out


def _head_groups(heads: int, kv_heads: int, spec: Attention) -> Iterator[tuple[int, slice]]:
    for kv_head in range(kv_heads):
        first = kv_head * spec.group_size - spec.head_offset
        yield kv_head, slice(max(first, 0), min(first + spec.group_size, heads))
