"""Paged attention in plain torch, a sequence at a time.

It works in float32, which is also the quick way on a CPU without 16-bit matrix instructions.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from nibble.kernels.specs import Attention, AttentionMetadata, Rotary

# Queries are taken in blocks, so that a long prompt's mask or scores stay small.
MAX_SCORES = 1 << 25
MAX_QUERIES = 256
FP8_MAX = 448.0


def attend(
    q: Tensor, k: Tensor, v: Tensor, cache: Tensor, metadata: AttentionMetadata, spec: Attention
) -> Tensor:
    if q.numel() == 0:
        return q.flatten(1)
    queries, entries = norm_rope(q, k, v, metadata, spec)
    return write_and_attend(queries, entries, cache, metadata, spec).flatten(1).to(q.dtype)


def norm_rope(
    q: Tensor, k: Tensor, v: Tensor, metadata: AttentionMetadata, spec: Attention
) -> tuple[Tensor, Tensor]:
    """Return the queries in float32, and the entries to cache, after their norms and RoPE."""
    heads = q.shape[1]
    qk = torch.cat([_norm(q, spec.q_norm, spec), _norm(k, spec.k_norm, spec)], dim=1).float()
    if spec.rotary:
        apply_rope(qk[..., : 2 * spec.rotary.table.shape[2]], metadata.positions, spec.rotary)
    return qk[:, :heads], torch.stack([qk[:, heads:].to(v.dtype), _values(v, spec)], dim=1)


def write_kv(
    k: Tensor, v: Tensor, cache: Tensor, metadata: AttentionMetadata, spec: Attention
) -> None:
    k = _norm(k, spec.k_norm, spec).to(torch.float32, copy=True)
    if spec.rotary:
        apply_rope(k[..., : 2 * spec.rotary.table.shape[2]], metadata.positions, spec.rotary)
    write(torch.stack([k.to(v.dtype), _values(v, spec)], dim=1), cache, metadata, spec)


def _norm(x: Tensor, weight: Tensor | None, spec: Attention) -> Tensor:
    if weight is None:
        return x
    return F.rms_norm(x.float(), weight.shape, weight.float(), spec.norm_eps)


def _values(v: Tensor, spec: Attention) -> Tensor:
    if not spec.value_norm:
        return v
    return F.rms_norm(v.float(), v.shape[2:], eps=spec.norm_eps).to(v.dtype)


def apply_rope(x: Tensor, positions: Tensor, rotary: Rotary, sign: int = 1) -> None:
    """Rotate all channels of x [T, heads, 2 * pairs] in place, or with a `sign` of -1 back."""
    cos, sin = rotary.table.index_select(0, positions).chunk(2, dim=1)
    first, second = (x[..., 0::2], x[..., 1::2]) if rotary.interleaved else x.chunk(2, dim=2)
    first_sin = first * sin
    first.mul_(cos).addcmul_(second, sin, value=-sign)
    second.mul_(cos).add_(first_sin, alpha=sign)


def write(entries: Tensor, cache: Tensor, metadata: AttentionMetadata, spec: Attention) -> None:
    count, page_size = int(metadata.query_start_loc[-1]), cache.shape[3]
    slots, entries = metadata.slot_mapping[:count], entries[:count]
    if cache.itemsize == 1:
        scales, largest = fp8_range(cache.dtype, spec.cache_scales, cache.shape[1])
        entries = (entries / scales).clamp_(-largest, largest).to(cache.dtype).view(torch.uint8)
        cache = cache.view(torch.uint8)  # torch does not index FP8 on every device
    cache[slots // page_size, :, :, slots % page_size] = entries


def write_and_attend(
    q: Tensor, entries: Tensor, cache: Tensor, metadata: AttentionMetadata, spec: Attention
) -> Tensor:
    """Cache `entries` [T, parts, kv_heads, D], and attend with q [T, heads, D] in float32."""
    write(entries, cache, metadata, spec)
    starts, page_size = metadata.query_start_loc.tolist(), cache.shape[3]
    fp8 = cache.dtype if cache.itemsize == 1 else None
    if fp8:
        scales, cache = (
            fp8_range(fp8, spec.cache_scales, cache.shape[1])[0],
            cache.view(torch.uint8),
        )
    out = torch.zeros_like(q)
    sequences = zip(
        starts, starts[1:], metadata.seq_lens.tolist(), metadata.rows.tolist(), strict=False
    )
    for start, end, length, row in sequences:
        if start == end:
            continue
        first = _first_key(length - (end - start), spec)
        pages = metadata.page_table[row, first // page_size : -(-length // page_size)]
        kv = cache.index_select(0, pages).permute(1, 2, 0, 3, 4)
        kv = kv.view(fp8) if fp8 else kv
        kv = kv.to(torch.float32, memory_format=torch.contiguous_format).flatten(2, 3)
        if fp8:
            kv *= scales[..., None]
        kv = kv.narrow(2, first % page_size, length - first)
        _attend_sequence(q[start:end], kv, out[start:end], spec)
    return out


def fp8_range(dtype: torch.dtype, scales: Tensor | None, parts: int) -> tuple[Tensor, float]:
    """The scales [parts, kv_heads, 1] for a cache of this type, and the most that it holds."""
    assert scales is not None
    factor = 2 if dtype == torch.float8_e4m3fnuz else 1  # The same bits mean half the value.
    return scales[:parts, :, None] * factor, FP8_MAX / factor


def _first_key(position: int, spec: Attention) -> int:
    return max(0, position + 1 - spec.window) if spec.window else 0


def _attend_sequence(q: Tensor, kv: Tensor, out: Tensor, spec: Attention) -> None:
    """Attend with q [n, heads, D], the last n tokens of kv [parts, kv_heads, length, D]."""
    (query_len, heads, dim), (_, kv_heads, length, _) = q.shape, kv.shape
    if kv_heads > 1 and (spec.head_offset or heads != kv_heads * spec.group_size):
        kv_head_ids = (torch.arange(heads, device=q.device) + spec.head_offset) // spec.group_size
        kv, kv_heads = kv[:, kv_head_ids], heads
    if query_len == 1 and spec.sinks is None:  # A group's heads act as one head's queries.
        grouped = q.reshape(1, kv_heads, -1, dim)
        attended = F.scaled_dot_product_attention(grouped, kv[:1], kv[-1:], scale=spec.scale)
        out[:] = attended.reshape(q.shape)
        return
    step = max(1, min(MAX_QUERIES, MAX_SCORES // (heads * length)))
    for start in range(0, query_len, step):
        block, position = q[start : start + step], length - query_len + start
        visible_kv = kv[:, :, _first_key(position, spec) : position + len(block)]
        out[start : start + step] = _attend_block(block, visible_kv, spec)


def _attend_block(q: Tensor, kv: Tensor, spec: Attention) -> Tensor:
    (query_len, heads, _), length = q.shape, kv.shape[2]
    visible = torch.ones(query_len, length, dtype=torch.bool, device=q.device).tril_(
        length - query_len
    )
    if spec.window:
        visible.triu_(length - query_len + 1 - spec.window)
    mask = visible
    if spec.sinks is not None:  # one more key and value, both zero, whose bias is the sink
        kv = F.pad(kv, (0, 0, 0, 1))
        mask = q.new_empty(1, heads, query_len, length + 1)
        mask[..., :-1] = torch.where(visible, 0.0, -torch.inf)
        mask[..., -1] = spec.sinks[:, None]
    attended = F.scaled_dot_product_attention(
        q.transpose(0, 1)[None], kv[:1], kv[-1:], mask, scale=spec.scale, enable_gqa=True
    )
    return attended[0].transpose(0, 1)
