"""A hyper-connection (mHC) and the norm after it, in two launches. See `HyperConnection`.

The first updates the streams, and multiplies them by the weight with split-K. The second sums the
splits, and makes the block's input while another program runs Sinkhorn's iteration.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.kernels.runtime.launch import (
    cdiv,
    launch_kernel,
    next_power_of_2,
    num_sms,
    nvidia_arch,
    pdl_options,
    pdl_wait,
    warps_for_row,
)
from nibble.kernels.stream_specs import HyperConnection

BLOCK_T = tl.constexpr(32)
BLOCK_K = tl.constexpr(32)
MAX_SPLITS = tl.constexpr(128)


@triton.jit(do_not_specialize=["num_tokens", "steps"])
def update_streams(
    streams: tl.tensor,
    output: tl.tensor,
    mix: tl.tensor,
    weight: tl.tensor,
    updated: tl.tensor,
    partials: tl.tensor,
    num_tokens: int,
    steps: int,
    N: tl.constexpr,
    HIDDEN: tl.constexpr,
    LOGITS: tl.constexpr,
    BLOCK_L: tl.constexpr,
    PRECISION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Program (i, s) takes BLOCK_T tokens, and `steps` tiles of each stream's channels.

    streams, updated  [T, N, HIDDEN]; without `output` [T, HIDDEN], nothing is updated
    mix               float32 [T, N + N * N], post and comb
    partials          float32 [T, splits, BLOCK_L], the logits and then the sum of squares
    """
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    split, logits, real = tl.program_id(1), tl.arange(0, BLOCK_L)[None, :], tokens < num_tokens
    # A tile has the same BLOCK_K channels of every stream, side by side.
    columns = tl.arange(0, N * BLOCK_K)
    ids, total = columns // BLOCK_K, tl.zeros([BLOCK_T, BLOCK_L], tl.float32)
    squares = tl.zeros([BLOCK_T], tl.float32)
    pdl_wait(PDL)
    for step in tl.range(steps, disable_licm=True):
        channels = (split * steps + step) * BLOCK_K + columns % BLOCK_K
        offsets, inside = ids * HIDDEN + channels, channels < HIDDEN
        pointers = weight + logits * (N * HIDDEN) + offsets[:, None]
        weights = tl.load(pointers, (logits < LOGITS) & inside[:, None], 0.0)
        rows, mask = tokens * (N * HIDDEN), real & inside[None, :]
        if output is None:
            tile = tl.load(streams + rows + offsets[None, :], mask, 0.0)
        else:
            factors = (mix + tokens * (N + N * N) + tl.arange(0, N)[None, :])[:, :, None]
            some = (split * steps + step) * BLOCK_K + tl.arange(0, BLOCK_K)[None, None, :]
            which, valid = tokens[:, :, None], real[:, :, None] & (some < HIDDEN)
            added = tl.load(output + which * HIDDEN + some, valid, 0.0)
            mixed = tl.load(factors, real[:, :, None], 0.0) * added.to(tl.float32)
            for i in tl.static_range(N):
                old = tl.load(streams + (which * N + i) * HIDDEN + some, valid, 0.0)
                mixed += tl.load(factors + N + i * N, real[:, :, None], 0.0) * old.to(tl.float32)
            tile = mixed.to(added.dtype).reshape(BLOCK_T, N * BLOCK_K)
            tl.store(updated + rows + offsets[None, :], tile, mask)
        values = tile.to(tl.float32)
        squares += tl.sum(values * values, 1)
        total = tl.dot(values, weights, total, input_precision=PRECISION)
    total = tl.where(logits == LOGITS, squares[:, None], total)
    tl.store(partials + (tokens * tl.num_programs(1) + split) * BLOCK_L + logits, total, real)


@triton.jit
def _logits(
    partials: tl.tensor,
    valid: tl.tensor,
    index: tl.tensor,
    inv_rms: tl.tensor,
    scale: tl.tensor,
    base: tl.tensor,
) -> tl.tensor:
    """Sum the logits `index` [n] over the splits, whose rows are `partials` [splits, 1]."""
    sums = tl.sum(tl.load(partials + index[None, :], valid, 0.0), 0)
    return sums * inv_rms * tl.load(scale + index) + tl.load(base + index)


@triton.jit(do_not_specialize=["splits"])
def collapse_streams(
    streams: tl.tensor,
    partials: tl.tensor,
    scale: tl.tensor,
    base: tl.tensor,
    norm: tl.tensor,
    x: tl.tensor,
    mix: tl.tensor,
    splits: int,
    norm_eps: float,
    eps: float,
    N: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    LOGITS: tl.constexpr,
    BLOCK_L: tl.constexpr,
    ITERATIONS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Program (t, 0) writes token t's row of x [T, HIDDEN], and program (t, 1) its row of `mix`."""
    token, ids = tl.program_id(0).to(tl.int64), tl.arange(0, N)
    rows, channels = tl.arange(0, MAX_SPLITS)[:, None], tl.arange(0, BLOCK)
    partials, valid = partials + (token * splits + rows) * BLOCK_L, rows < splits
    pdl_wait(PDL)
    inv_rms = tl.rsqrt(tl.sum(tl.load(partials + LOGITS, valid, 0.0)) / (N * HIDDEN) + norm_eps)
    if tl.program_id(1) == 0:
        pointers = streams + (token * N + ids[:, None]) * HIDDEN + channels[None, :]
        values = tl.load(pointers, channels[None, :] < HIDDEN, 0.0).to(tl.float32)
        gamma = tl.load(norm + channels, channels < HIDDEN, 0.0).to(tl.float32)
        pre = tl.sigmoid(_logits(partials, valid, ids, inv_rms, scale, base)) + eps
        total = tl.sum(values * pre[:, None], 0)
        total *= tl.rsqrt(tl.sum(total * total) * (1.0 / HIDDEN) + norm_eps)
        tl.store(x + token * HIDDEN + channels, total * gamma, channels < HIDDEN)
    elif LOGITS > N:
        post = 2 * tl.sigmoid(_logits(partials, valid, N + ids, inv_rms, scale, base))
        pairs = tl.arange(0, N * N)
        comb = _logits(partials, valid, 2 * N + pairs, inv_rms, scale, base).reshape(N, N)
        comb = tl.exp(comb - tl.max(comb, 1, keep_dims=True))
        comb = comb / tl.sum(comb, 1, keep_dims=True) + eps
        comb /= tl.sum(comb, 0, keep_dims=True) + eps
        for _ in range(ITERATIONS - 1):
            comb /= tl.sum(comb, 1, keep_dims=True) + eps
            comb /= tl.sum(comb, 0, keep_dims=True) + eps
        tl.store(mix + token * (N + N * N) + ids, post)
        tl.store(mix + token * (N + N * N) + N + pairs, comb.reshape(N * N))


def hyper_connect(
    streams: Tensor, output: Tensor | None, mix: Tensor | None, spec: HyperConnection
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the next block's input, the updated streams, and the `mix` for that block's output."""
    (num_tokens, count, hidden), logits = streams.shape, len(spec.weight)
    updated = streams if output is None else torch.empty_like(streams)
    blocks, tiles = cdiv(num_tokens, BLOCK_T.value), cdiv(hidden, BLOCK_K.value)
    steps = cdiv(tiles, min(cdiv(4 * num_sms(streams.device), blocks), MAX_SPLITS.value))
    splits, block_l = cdiv(tiles, steps), max(next_power_of_2(logits + 1), 16)
    partials = streams.new_empty(num_tokens, splits, block_l, dtype=torch.float32)
    sizes = {"N": count, "HIDDEN": hidden, "LOGITS": logits, "BLOCK_L": block_l}
    options = sizes | pdl_options(streams.device) | {"num_stages": 1}
    launch_kernel(
        update_streams,
        (blocks, splits),
        *(streams, None if output is None else output.contiguous(), mix, spec.weight),
        *(updated, partials, num_tokens, steps),
        # TF32 holds 16-bit streams exactly, and rounds the weight as DeepGEMM's kernel does.
        PRECISION="tf32" if nvidia_arch(streams.device) and streams.itemsize == 2 else "ieee",
        **options,
    )
    x, block = streams.new_empty(num_tokens, hidden), next_power_of_2(hidden)
    next_mix = partials.new_empty(num_tokens, logits - count)
    launch_kernel(
        collapse_streams,
        (num_tokens, 1 + (logits > count)),
        *(updated, partials, spec.scale, spec.base, spec.norm, x, next_mix, splits),
        *(float(spec.norm_eps), float(spec.eps)),
        BLOCK=block,
        ITERATIONS=spec.sinkhorn_iterations,
        num_warps=warps_for_row(block),
        **options,
    )
    return x, updated, next_mix
