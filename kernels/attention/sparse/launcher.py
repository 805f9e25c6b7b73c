"""Launches sparse attention for grouped heads, for MLA, and for compressed entries."""

import functools
import math

import torch
from torch import Tensor

from nibble.kernels.attention import paged
from nibble.kernels.attention.geometry import Geometry, Span, describe
from nibble.kernels.attention.mla import launcher as mla
from nibble.kernels.attention.sparse.entries import Head
from nibble.kernels.attention.sparse.gathered import Source, attend_gathered
from nibble.kernels.attention.sparse.merge import merge_splits
from nibble.kernels.attention.sparse.paging import Paging, cache_arguments
from nibble.kernels.attention.tiles import Tiles
from nibble.kernels.runtime.launch import (
    cdiv,
    launch_kernel,
    next_power_of_2,
    num_sms,
    nvidia_arch,
    pdl_options,
)
from nibble.kernels.runtime.target import HOPPER, Target, target
from nibble.kernels.sparse_specs import (
    CompressedAttention,
    HeadTransform,
    PagedCache,
    Picks,
    TokenRows,
)
from nibble.kernels.specs import MLA, Attention, AttentionMetadata

Partials = tuple[Tensor, Tensor]  # each split's output, and its logsumexp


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
    """Do what `paged.attend` does, but attend to the picks alone."""
    geometry, source = describe(q.shape[1], cache, spec), PagedCache(cache, metadata.page_table)
    queries = paged.prepare(q, k, v, cache, metadata, spec)
    sources = tokens, source, picks
    return _merge(
        _attend(queries, None, spec.sinks, spec.cache_scales, geometry, q.dtype, *sources)
    )


def attend_latent(
    q: Tensor,
    kv: Tensor,
    cache: Tensor,
    metadata: AttentionMetadata,
    spec: MLA,
    tokens: TokenRows,
    picks: Picks,
) -> Tensor:
    """Do what `mla.attend_latent` does, but attend to the picks alone, in the absorbed form."""
    q_latent, q_pe, geometry = mla.prepare_absorbed(q, kv, cache, metadata, spec)
    sources = tokens, PagedCache(cache, metadata.page_table), picks
    partials = _attend(q_latent, q_pe, None, spec.cache_scales, geometry, q.dtype, *sources)
    return _merge(partials, value_up=spec.kv_up[:, spec.nope_dim :])


def attend_compressed(
    q: Tensor,
    window: PagedCache,
    entries: PagedCache | None,
    spec: CompressedAttention,
    tokens: TokenRows,
    picks: Picks | None,
) -> Tensor:
    """Attend to the window, and to the picked entries or, without picks, to all of them."""
    heads, fp8 = q.shape[1], window.data.itemsize == 1
    geometry = Geometry(
        *(heads, 1, heads, 0, Span(window.width, planes=1 + fp8), Span(0)),
        latent=True,
        window=spec.window,
        page_size=window.page_size,
        page_stride=window.data.stride(0),
        scale=spec.scale * math.log2(math.e),
        eps=0.0,
        fp8=fp8,
        ptx=fp8 and nvidia_arch(q.device) > 0,
    )
    sources = tokens, entries, picks, spec.ratio, window
    partials = _attend(q, None, spec.sinks, window.scales, geometry, q.dtype, *sources)
    rope = HeadTransform(rotary=spec.rotary, rotates_last=True)
    return _merge(partials, undo=rope, lengths=tokens.lengths)


@functools.cache
def _choose_tiles(geometry: Geometry, dtype: torch.dtype, card: Target, many: bool) -> Tiles:
    """Choose tiles as the dense decode kernels do for such heads. `many` tokens fill the GPU."""
    block, block_m = geometry.main.block, 16 if geometry.group <= 16 else 32
    if dtype == torch.float32:
        return Tiles(16, 16, 4, 1, 2)
    if card.nvidia_arch >= 80 and block <= 256:
        return Tiles(block_m, min(64, 16384 // geometry.token_elements), 4, 3, 2)
    if many and card.arch.name == HOPPER and geometry.group >= 64 and not geometry.fp8:
        return Tiles(64, 64, 8, 2)  # WGMMA needs 64 rows, and these heads then share one gather.
    if card.has_async_mma:
        return Tiles(block_m, 64, 8, 3)
    return Tiles(16, 32 if block <= 256 else 16, 4, 2, 2)


def _merge_rows(dtype: torch.dtype, device: torch.device) -> int:
    """The partials that the merge takes at once, and so the most splits."""
    return 32 if target(device).has_async_mma and dtype.itemsize == 2 else 16


def _attend(
    q: Tensor,
    q_pe: Tensor | None,
    sinks: Tensor | None,
    scales: Tensor | None,
    geometry: Geometry,
    dtype: torch.dtype,
    tokens: TokenRows,
    cache: PagedCache | None,
    picks: Picks | None,
    ratio: int = 1,
    window: PagedCache | None = None,
) -> Partials:
    (num_tokens, heads, width), device = q.shape, q.device
    tiles = _choose_tiles(geometry, dtype, target(device), num_tokens >= num_sms(device))
    data, index, index_stride = cache_arguments(cache)
    most_keys = geometry.window
    if picks:
        index, index_stride = picks.slots, picks.slots.shape[2]
        most_keys += index_stride * picks.run
    elif cache:
        most_keys += cache.page_table.shape[1] * cache.page_size // ratio
    programs = num_tokens * geometry.kv_heads * cdiv(geometry.group, tiles.block_m)
    room = max(tiles.programs_per_sm * num_sms(device) // programs, 1)
    useful = next_power_of_2(cdiv(most_keys, tiles.block_n))
    splits = min(1 << (room.bit_length() - 1), useful, _merge_rows(dtype, device))
    partials = q.new_empty(num_tokens, splits, heads, width, dtype=dtype)
    partial_lse = q.new_empty(num_tokens, splits, heads, dtype=torch.float32)
    launch_kernel(
        attend_gathered,
        (programs, splits),
        *(q, q_pe, sinks, scales, data, index, index_stride, picks and picks.counts),
        *(*cache_arguments(window), tokens.rows, tokens.lengths, partials, partial_lse),
        LISTS=picks.slots.shape[1] if picks else 1,
        S=cache and Source(Paging.of(cache), picks.run if picks else 0, ratio),
        W=window and Source(Paging.of(window)),
        G=geometry,
        **tiles.options,
        **pdl_options(device),
    )
    return partials, partial_lse


def _project(latents: Tensor, value_up: Tensor) -> Tensor:
    """Map each head's latent [T, heads, width] to its value, and return [T, heads * value_dim]."""
    out = latents.new_empty(len(latents), *value_up.shape[:2])
    torch.bmm(latents.transpose(0, 1), value_up.mT, out=out.transpose(0, 1))
    return out.flatten(1)


def _merge(
    partials: Partials,
    value_up: Tensor | None = None,
    undo: HeadTransform | None = None,
    lengths: Tensor | None = None,
) -> Tensor:
    values = partials[0]
    (num_tokens, splits, heads, width), device = values.shape, values.device
    if splits == 1 and undo is None:
        return values.flatten(1) if value_up is None else _project(values[:, 0], value_up)
    out_width = width if value_up is None else value_up.shape[1]
    rows = _merge_rows(values.dtype, device)
    block_out = min(max(next_power_of_2(width), 16), 128) if value_up is None else rows
    out = values.new_empty(num_tokens, heads * out_width)
    blocks = heads * cdiv(out_width, block_out)
    programs = (4 if value_up is None else 1) * num_sms(device)
    launch_kernel(
        merge_splits,
        (blocks, min(cdiv(num_tokens * splits, rows), max(programs // blocks, 1))),
        *(*partials, value_up, 0 if value_up is None else value_up.stride(0)),
        *(undo.rotary.table if undo and undo.rotary else None, lengths, out, num_tokens, splits),
        HEADS=heads,
        WIDTH=width,
        BLOCK=max(next_power_of_2(width), 16),
        OUT=out_width,
        BLOCK_OUT=block_out,
        ROWS=rows,
        H=undo and Head.of(undo, width),
        num_warps=8 if value_up is not None and rows > 16 else 4,
        num_stages=2 if values.itemsize == 2 else 1,
        **pdl_options(device),
    )
    return out
