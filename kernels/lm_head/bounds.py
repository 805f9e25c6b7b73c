"""An int8 copy of the LM head, and the bounds on every logit that it gives.

A row w of the head and a hidden state x are split as follows, where `e` and `d` are what rounding
leaves, `q` is int8 and `z` is a 16-bit integer:

    w = scale * q + e
    x = step * z + d
    w . x = scale * step * (q . z)  +  e . x  +  scale * (q . d)

The first term is the estimate. `q . z` is summed in integers, so it is exact. By the Cauchy-Schwarz
inequality, the other terms and every float32 rounding, those of the 16-bit head included, are at
most |x| times a constant of the row: its `radius`. Rounding to 16 bits keeps order, so the rounded
bounds enclose the rounded logit.

Subtracting the mean row and scaling the columns were tried. Neither narrowed Granite's survivors.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.kernels.runtime.launch import (
    cdiv,
    launch_kernel,
    next_power_of_2,
    nvidia_arch,
    pdl_options,
    pdl_wait,
)

# On an H100 this reads 151,936 x 2048 and 201,088 x 2880 at the memory's full rate.
_TILE = {"BLOCK_N": 64, "BLOCK_K": 256, "num_warps": 4}
_VALUES_AT_ONCE = 1 << 23  # The copy is made in pieces, since they are widened to float32.
_MAX_Z = tl.constexpr(127 * 256)  # z is multiplied as two signed bytes.
_TINY = tl.constexpr(2.0**-40)  # A floor for scales and norms, which covers every underflow.


class Int8Copy(NamedTuple):
    codes: Tensor  # int8 [N, K]
    scale: Tensor  # float32 [N]
    radius: Tensor  # float32 [N]


def quantize(weight: Tensor) -> Int8Copy:
    """Make the copy of a 16-bit head [N, K]."""
    n, k = weight.shape
    codes = torch.empty_like(weight, dtype=torch.int8)
    scale, radius = (weight.new_empty(n, dtype=torch.float32) for _ in range(2))
    rows = cdiv(_VALUES_AT_ONCE, k)
    for start in range(0, n, rows):
        part = slice(start, start + rows)
        exact = weight[part].float()
        scale[part] = (exact.abs().amax(1) / 127).clamp(min=_TINY.value)
        codes[part] = (exact / scale[part, None]).round()
        radius[part] = _radius(exact, codes[part] * scale[part, None])
    return Int8Copy(codes, scale, radius)


def _radius(exact: Tensor, rounded: Tensor) -> Tensor:
    """The most by which each row's logit can differ from its estimate, for |x| = 1."""
    k = exact.shape[1]
    from_e, size = (exact - rounded).norm(dim=1), rounded.norm(dim=1)
    # Each element of d is about half a step at most, and |x| is at least _MAX_Z steps.
    from_d = size * (0.52 * k**0.5 / _MAX_Z.value)
    # Tensor cores truncate, so a float32 sum is allowed four times the usual error for each term.
    # 16 more terms stand for the single operations around the sums.
    sum_error = (k + 16) * 2.0**-22
    # The last factor covers the norms here and |x|, which are float32 sums too.
    return (from_e + from_d + (from_e + size) * sum_error) * (1 + sum_error) + _TINY.value


def bound_logits(x: Tensor, copy: Int8Copy) -> tuple[Tensor, Tensor]:
    """Return a lower and an upper bound [S, N] on the logits of x [S, K], in x's dtype.

    A bound that is not finite, or is near float32's limit, says nothing about its logit.
    """
    (n, k), num_seqs, pdl = copy.codes.shape, len(x), pdl_options(x.device)
    z, stats = copy.codes.new_empty(num_seqs, 2, k), copy.scale.new_empty(num_seqs, 2)
    arguments = x, z, stats, k, next_power_of_2(k)
    launch_kernel(_quantize_hidden, (num_seqs,), *arguments, num_warps=8, **pdl)
    lower, upper = x.new_empty(num_seqs, n), x.new_empty(num_seqs, n)
    launch_kernel(
        _bound_logits,
        (cdiv(n, _TILE["BLOCK_N"]),),
        *(copy.codes, copy.scale, copy.radius, z, stats, lower, upper, num_seqs, n, k),
        SEQS=max(next_power_of_2(num_seqs), 8),
        num_stages=4 if nvidia_arch(x.device) else 2,  # AMD's cards have less shared memory.
        **_TILE,
        **pdl,
    )
    return lower, upper


@triton.jit
def _quantize_hidden(
    x: tl.tensor,
    z: tl.tensor,
    stats: tl.tensor,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Write z's high and low bytes to z [S, 2, K], and the step and |x| to stats [S, 2]."""
    seq, k = tl.program_id(0), tl.arange(0, BLOCK)
    pdl_wait(PDL)
    values = tl.load(x + seq * K + k, k < K, 0.0).to(tl.float32)
    step = tl.maximum(tl.max(tl.abs(values)), _TINY) / _MAX_Z
    rounded = tl.floor(values / step + 0.5).to(tl.int32)
    high = (rounded + 128) >> 8
    tl.store(z + 2 * seq * K + k, high.to(tl.int8), k < K)
    tl.store(z + (2 * seq + 1) * K + k, (rounded - 256 * high).to(tl.int8), k < K)
    tl.store(stats + 2 * seq, step)
    # If x is not finite, neither is its norm, and so neither is any bound.
    tl.store(stats + 2 * seq + 1, tl.sqrt(tl.sum(values * values)) + _TINY)


@triton.jit(do_not_specialize=["num_seqs", "n"])
def _bound_logits(
    codes: tl.tensor,
    scale: tl.tensor,
    radius: tl.tensor,
    z: tl.tensor,
    stats: tl.tensor,
    lower: tl.tensor,
    upper: tl.tensor,
    num_seqs: tl.tensor,
    n: tl.tensor,
    K: tl.constexpr,
    SEQS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """An int8 GEMM of BLOCK_N rows with both bytes of each z, whose epilogue makes the bounds."""
    rows = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    seqs, columns = tl.arange(0, SEQS)[None, :], tl.arange(0, 2 * SEQS)[None, :]
    scales, radii = tl.load(scale + rows, rows < n), tl.load(radius + rows, rows < n)
    pdl_wait(PDL)
    steps = tl.load(stats + 2 * seqs, seqs < num_seqs)
    norms = tl.load(stats + 2 * seqs + 1, seqs < num_seqs)
    sums = tl.zeros((BLOCK_N, 2 * SEQS), tl.int32)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        q = tl.load(codes + rows.to(tl.int64) * K + k, (rows < n) & (k < K), 0)
        live = (columns < 2 * num_seqs) & (k[:, None] < K)
        sums = tl.dot(q, tl.load(z + columns * K + k[:, None], live, 0), sums, out_dtype=tl.int32)
    high, low = tl.split(tl.reshape(sums.to(tl.float32), (BLOCK_N, SEQS, 2)))
    estimate = (256 * high + low) * steps * scales
    live = (rows < n) & (seqs < num_seqs)
    tl.store(lower + seqs * n + rows, estimate - radii * norms, live)
    tl.store(upper + seqs * n + rows, estimate + radii * norms, live)
