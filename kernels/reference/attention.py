"""Paged attention in plain torch, a sequence at a time.

It works in float32, which is also the quick way on a CPU without 16-bit matrix instructions.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from nibble.kernels.specs import Attention, AttentionMetadata, Rotary

# Queries are taken in blocks, so that a long prompt's mask or scores stay small.
MAX_SCORES = 1 << 25
MAX_QUERIES = 256
FP8_LARGEST = 448.0


def attend(
    q: Tensor, k: Tensor, v: Tensor, cache: Tensor, paging: AttentionMetadata, spec: Attention
) -> Tensor:
    heads = q.shape[1]
    if q.numel() == 0:
        return q.flatten(1)
    both = torch.cat([_norm(q, spec.q_norm, spec), _norm(k, spec.k_norm, spec)], dim=1).float()
    if spec.rotary:
        _turn(both[..., : 2 * spec.rotary.table.shape[2]], paging.positions, spec.rotary)
    entries = torch.stack([both[:, heads:].to(v.dtype), v], dim=1)
    return _write_and_attend(both[:, :heads], entries, cache, paging, spec).flatten(1).to(q.dtype)


def attend_latent(
    q: Tensor, latent: Tensor, cache: Tensor, paging: AttentionMetadata, spec: Attention
) -> Tensor:
    rank = q.shape[2] - (2 * spec.rotary.table.shape[2] if spec.rotary else 0)
    if q.numel() == 0:
        return q[..., :rank]
    both = torch.cat([q, latent[:, None]], dim=1).float()
    if spec.rotary:
        _turn(both[..., rank:], paging.positions, spec.rotary)
    entries = both[:, None, -1:].to(latent.dtype)
    spec = replace(spec, group_size=q.shape[1], head_offset=0)
    out = _write_and_attend(both[:, :-1], entries, cache, paging, spec)
    return out[..., :rank].to(q.dtype).contiguous()


def _norm(x: Tensor, weight: Tensor | None, spec: Attention) -> Tensor:
    if weight is None:
        return x
    return F.rms_norm(x.float(), weight.shape, weight.float(), spec.norm_eps)


def _turn(x: Tensor, positions: Tensor, rotary: Rotary) -> None:
    """Rotates all channels of x [T, heads, 2 * pairs] in place."""
    cos, sin = rotary.table.index_select(0, positions).chunk(2, dim=1)
    first, second = (x[..., 0::2], x[..., 1::2]) if rotary.interleaved else x.chunk(2, dim=2)
    carried = first * sin
    first.mul_(cos).addcmul_(second, sin, value=-1)
    second.mul_(cos).add_(carried)


def _write_and_attend(
    q: Tensor, entries: Tensor, cache: Tensor, paging: AttentionMetadata, spec: Attention
) -> Tensor:
    starts, page_size = paging.query_start_loc.tolist(), cache.shape[3]
    slots = paging.slot_mapping[: starts[-1]]
    entries, fp8 = entries[: starts[-1]], cache.dtype if cache.itemsize == 1 else None
    if fp8:
        scales, largest = _fp8_range(fp8, spec, cache.shape[1])
        entries = (entries / scales).clamp_(-largest, largest).to(fp8).view(torch.uint8)
        cache = cache.view(torch.uint8)  # torch does not index FP8 on every device
    cache[slots // page_size, :, :, slots % page_size] = entries

    out = torch.zeros_like(q)
    sequences = zip(
        starts, starts[1:], paging.seq_lens.tolist(), paging.rows.tolist(), strict=False
    )
    for start, end, length, row in sequences:
        if start == end:
            continue
        first = _first_key(length - (end - start), spec)
        pages = paging.page_table[row, first // page_size : -(-length // page_size)]
        held = cache.index_select(0, pages).permute(1, 2, 0, 3, 4)
        held = held.view(fp8) if fp8 else held
        held = held.to(torch.float32, memory_format=torch.contiguous_format).flatten(2, 3)
        if fp8:
            held *= scales[..., None]
        held = held.narrow(2, first % page_size, length - first)
        _attend_sequence(q[start:end], held, out[start:end], spec)
    return out


def _fp8_range(dtype: torch.dtype, spec: Attention, parts: int) -> tuple[Tensor, float]:
    """The scales [parts, kv_heads, 1] for a cache of this type, and the most that it holds."""
    assert spec.cache_scales is not None
    stretch = 2 if dtype == torch.float8_e4m3fnuz else 1  # its bits stand for half as much
    return spec.cache_scales[:parts, :, None] * stretch, FP8_LARGEST / stretch


def _first_key(position: int, spec: Attention) -> int:
    return max(0, position + 1 - spec.window) if spec.window else 0


def _attend_sequence(q: Tensor, held: Tensor, out: Tensor, spec: Attention) -> None:
    """q [n, heads, D] are the last tokens of held [keys and values, kv_heads, length, D]."""
    (count, heads, dim), (_, kv_heads, length, _) = q.shape, held.shape
    if kv_heads > 1 and (spec.head_offset or heads != kv_heads * spec.group_size):
        owners = (torch.arange(heads, device=q.device) + spec.head_offset) // spec.group_size
        held, kv_heads = held[:, owners], heads
    if count == 1 and spec.sinks is None:  # a group's heads pass as the queries of one head
        grouped = q.reshape(1, kv_heads, -1, dim)
        mixed = F.scaled_dot_product_attention(grouped, held[:1], held[-1:], scale=spec.scale)
        out[:] = mixed.reshape(q.shape)
        return
    step = max(1, min(MAX_QUERIES, MAX_SCORES // (heads * length)))
    for start in range(0, count, step):
        block, position = q[start : start + step], length - count + start
        seen = held[:, :, _first_key(position, spec) : position + len(block)]
        out[start : start + step] = _attend_block(block, seen, spec)


def _attend_block(q: Tensor, held: Tensor, spec: Attention) -> Tensor:
    (count, heads, _), length = q.shape, held.shape[2]
    visible = torch.ones(count, length, dtype=torch.bool, device=q.device).tril_(length - count)
    if spec.window:
        visible.triu_(length - count + 1 - spec.window)
    mask = visible
    if spec.sinks is not None:  # one more key and value, both zero, whose bias is the sink
        held = F.pad(held, (0, 0, 0, 1))
        mask = q.new_empty(1, heads, count, length + 1)
        mask[..., :-1] = torch.where(visible, 0.0, -torch.inf)
        mask[..., -1] = spec.sinks[:, None]
    mixed = F.scaled_dot_product_attention(
        q.transpose(0, 1)[None], held[:1], held[-1:], mask, scale=spec.scale, enable_gqa=True
    )
    return mixed[0].transpose(0, 1)
