"""Transforms queries and keys, pools the keys of a finished group, and writes them to a cache."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.kernels.attention.fp8 import UPCAST_SCALE, fake_quantize, to_fp8_bytes
from nibble.kernels.attention.softmax import INITIAL_MAX
from nibble.kernels.attention.sparse.paging import Paging, cache_arguments, entry_offset
from nibble.kernels.runtime.launch import (
    cdiv,
    launch_kernel,
    next_power_of_2,
    pdl_options,
    pdl_wait,
)
from nibble.kernels.sparse_specs import EntryWriter, HeadTransform, PagedCache, Pooling, TokenRows

TILE_ELEMENTS = 4096  # of the heads or tokens that a program holds at once


@dataclass(frozen=True)
class Head:
    """The compile-time constants of a `HeadTransform`."""

    width: int
    normed: bool
    centered: bool
    eps: float
    pairs: int
    first_rotated: int
    interleaved: bool

    @classmethod
    def of(cls, transform: HeadTransform, width: int) -> "Head":
        rotary, norm = transform.rotary, transform.norm
        pairs = rotary.table.shape[2] if rotary else 0
        first = width - 2 * pairs if transform.rotates_last else 0
        rope = pairs, first, bool(rotary and rotary.interleaved)
        return cls(width, norm is not None, norm == "layer", float(transform.eps), *rope)

    @property
    def block(self) -> int:
        return next_power_of_2(self.width)


@dataclass(frozen=True)
class Pool:
    """The compile-time constants of a `Pooling`."""

    ratio: int
    window: int
    num_values: int  # of a token
    transforms_first: bool
    rows: int  # the tokens that are pooled at once

    @classmethod
    def of(cls, pooling: Pooling, head: Head) -> "Pool":
        rows = min(pooling.window, max(TILE_ELEMENTS // head.block, 1))
        values = head.width * (1 + pooling.overlap)
        return cls(pooling.ratio, pooling.window, values, pooling.transforms_first, rows)


@triton.jit
def rotate(
    x: tl.tensor,
    channels: tl.tensor,
    cos_sin: tl.tensor,
    positions: tl.tensor,
    H: tl.constexpr,
    SIGN: tl.constexpr = 1.0,
) -> tl.tensor:
    """Apply RoPE, or with a SIGN of -1 undo it, to the `channels` [1, n] of x [rows, n]."""
    index = channels - H.first_rotated
    rotated = (index >= 0) & (index < 2 * H.pairs)
    if H.interleaved:
        first, pairs = index % 2 == 0, index // 2
        even, odd = x.reshape(x.shape[0], x.shape[1] // 2, 2).split()
        partner = tl.interleave(odd, even)
    else:
        first = index < H.pairs
        pairs = tl.where(first, index, index - H.pairs)
        partners = tl.where(rotated, channels + tl.where(first, H.pairs, -H.pairs), channels)
        partner = tl.gather(x, partners.broadcast_to(x.shape), 1)
    cosines = cos_sin + positions.to(tl.int64) * (2 * H.pairs) + pairs
    sines = tl.load(cosines + H.pairs, rotated, 0.0) * tl.where(first, -SIGN, SIGN)
    return x * tl.load(cosines, rotated, 1.0) + partner * sines


@triton.jit
def _transform(
    x: tl.tensor,
    position: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    cos_sin: tl.tensor,
    H: tl.constexpr,
) -> tl.tensor:
    """Apply a `HeadTransform` to x, float32 [rows, H.block], whose padding channels are zero."""
    channels = tl.arange(0, H.block)[None, :]
    inside = channels < H.width
    if H.centered:
        x = tl.where(inside, x - tl.sum(x, 1, keep_dims=True) * (1.0 / H.width), 0.0)
    if H.normed:
        x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) * (1.0 / H.width) + H.eps)
    if weight is not None:
        x *= tl.load(weight + channels, inside, 0.0).to(tl.float32)
    if bias is not None:
        x += tl.load(bias + channels, inside, 0.0).to(tl.float32)
    if H.pairs > 0:
        x = rotate(x, channels, cos_sin, position, H)
    return x


@triton.jit
def _pool(
    waiting: tl.tensor,
    table_row: tl.tensor,
    length: tl.tensor,
    position_bias: tl.tensor,
    POOL: tl.constexpr,
    H: tl.constexpr,
    W: tl.constexpr,
) -> tl.tensor:
    """Pool the last POOL.window tokens into [1, H.block], by an online softmax for each channel."""
    channels = tl.arange(0, H.block)[None, :]
    largest = tl.full([1, H.block], INITIAL_MAX, tl.float32)
    total, weighted = tl.zeros_like(largest), tl.zeros_like(largest)
    for start in range(0, POOL.window, POOL.rows):
        index = start + tl.arange(0, POOL.rows)[:, None]
        positions = length - POOL.window + index  # The first group has none before it.
        columns, valid = index // POOL.ratio * H.width + channels, channels < H.width
        pointers = waiting + entry_offset(table_row, tl.maximum(positions, 0), W) + columns
        values = tl.load(pointers, valid, 0.0).to(tl.float32)
        gates = tl.zeros(values.shape, tl.float32)
        if position_bias is not None:
            gates = tl.load(pointers + POOL.num_values, valid, 0.0).to(tl.float32)
            biases = position_bias + index % POOL.ratio * POOL.num_values + columns
            gates += tl.load(biases, valid, 0.0)
        gates = tl.where(positions >= 0, gates, -float("inf"))
        new_largest = tl.maximum(largest, tl.max(gates, 0, keep_dims=True))
        weights, rescale = tl.exp(gates - new_largest), tl.exp(largest - new_largest)
        total = total * rescale + tl.sum(weights, 0, keep_dims=True)
        weighted = weighted * rescale + tl.sum(weights * values, 0, keep_dims=True)
        largest = new_largest
    return weighted / total


@triton.jit(do_not_specialize=["rows", "lengths", "table_stride", "waiting_stride"])
def write_entries_kernel(
    x: tl.tensor,
    x_stride: int,
    q: tl.tensor,
    q_stride: int,
    q_out: tl.tensor,
    k_weight: tl.tensor,
    k_bias: tl.tensor,
    k_cos_sin: tl.tensor,
    q_weight: tl.tensor,
    q_bias: tl.tensor,
    q_cos_sin: tl.tensor,
    position_bias: tl.tensor,
    scales: tl.tensor,
    cache: tl.tensor,
    page_table: tl.tensor,
    table_stride: int,
    waiting: tl.tensor,
    waiting_table: tl.tensor,
    waiting_stride: int,
    rows: tl.tensor,
    lengths: tl.tensor,
    HEADS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    K: tl.constexpr,
    Q: tl.constexpr,
    POOL: tl.constexpr,
    P: tl.constexpr,
    W: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Program (t, 0) caches token t's key, and programs (t, 1...) transform its queries.

    x [T, token width] and q [T, HEADS, Q.width] may have strided tokens; q_out is contiguous.
    With pooling, x goes to the cache `waiting`, and a group's last token writes the entry.
    Without `cache`, that is left for a second launch.
    """
    token, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    channels = tl.arange(0, K.block)[None, :]
    inside = channels < K.width
    pdl_wait(PDL)
    length, row = tl.load(lengths + token), tl.load(rows + token).to(tl.int64)
    position = tl.maximum(length - 1, 0)
    if part > 0:
        if q is not None:
            heads = (part - 1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
            offsets, valid = heads * Q.width + channels, (heads < HEADS) & inside
            queries = tl.load(q + token * q_stride + offsets, valid, 0.0).to(tl.float32)
            queries = _transform(queries, position, q_weight, q_bias, q_cos_sin, Q)
            tl.store(q_out + token * (HEADS * Q.width) + offsets, queries, valid)
    elif length > 0:
        x += token * x_stride
        key, finished = tl.load(x + channels, inside, 0.0).to(tl.float32), length > 0
        if waiting is None:
            key = _transform(key, position, k_weight, k_bias, k_cos_sin, K)
        else:
            waiting_row = waiting_table + row * waiting_stride
            target = waiting + entry_offset(waiting_row, position, W)
            if POOL.transforms_first:
                key = _transform(key, position, k_weight, k_bias, k_cos_sin, K)
            tl.store(target + channels, key, inside)
            for start in range(K.width, W.width, K.width):
                tl.store(target + start + channels, tl.load(x + start + channels, inside), inside)
            finished = length % POOL.ratio == 0
            if cache is not None:  # noqa: SIM102 (The outer test is at compile time.)
                if finished:
                    tl.debug_barrier()  # Other threads read what was just stored.
                    key = _pool(waiting, waiting_row, length, position_bias, POOL, K, W)
                    if not POOL.transforms_first:
                        key = _transform(key, length - POOL.ratio, k_weight, k_bias, k_cos_sin, K)
        if cache is not None:
            entry = key.to(x.dtype.element_ty)
            if P.fp8:
                entry = to_fp8_bytes(fake_quantize(entry, tl.load(scales) * UPCAST_SCALE, P), P)
            offset = entry_offset(page_table + row * table_stride, position, P)
            tl.store(cache + offset + channels, entry, inside & finished)


def write_entries(
    x: Tensor,
    q: Tensor | None,
    cache: PagedCache,
    waiting: PagedCache | None,
    tokens: TokenRows,
    spec: EntryWriter,
) -> Tensor | None:
    """Cache the keys of x [T, token width], and return q [T, heads, width] transformed."""
    key, query = Head.of(spec.key, cache.width), Head.of(spec.query, cache.width)
    pooling = spec.pooling
    q_out = None if q is None else torch.empty(q.shape, dtype=q.dtype, device=q.device)

    def launch(q: Tensor | None, target: PagedCache | None) -> None:
        heads = 0 if q is None else q.shape[1]
        block_h = min(next_power_of_2(max(heads, 1)), max(TILE_ELEMENTS // key.block, 1))
        launch_kernel(
            write_entries_kernel,
            (len(x), 1 + cdiv(heads, block_h)),
            *(x, x.stride(0), q, 0 if q is None else q.stride(0), q_out),
            *(*_parameters(spec.key), *_parameters(spec.query)),
            *(pooling.position_bias if pooling else None, cache.scales),
            *(*cache_arguments(target), *cache_arguments(waiting), tokens.rows, tokens.lengths),
            HEADS=heads,
            BLOCK_H=block_h,
            K=key,
            Q=query,
            POOL=pooling and Pool.of(pooling, key),
            P=Paging.of(cache),
            W=waiting and Paging.of(waiting),
            num_stages=1,
            **pdl_options(x.device),
        )

    if pooling and not tokens.decode_only:  # A group's other tokens may be this step's.
        launch(None, None)
    launch(q, cache)
    return q_out


def _parameters(transform: HeadTransform) -> tuple[Tensor | None, ...]:
    return transform.weight, transform.bias, transform.rotary.table if transform.rotary else None
