"""A head's RMS norm and rotation, as one formula:

    y = (x * own + partner * other) / rms(x)

A channel's partner is the other one of its pair. The three steps are apart so that a kernel can
get the factors before its inputs exist, and have all of its loads in flight at once.
"""

import triton
import triton.language as tl


@triton.jit
def _pairing(SPAN: tl.constexpr) -> tuple[tl.tensor, ...]:
    """For each channel: its partner, its pair, and whether it is the pair's first."""
    channels = tl.arange(0, SPAN.block)[None, :]
    if SPAN.interleaved:
        partners, pairs, first = channels ^ 1, channels // 2, channels % 2 == 0
    else:
        first = channels < SPAN.pairs
        shift = tl.where(first, 0, SPAN.pairs)
        partners, pairs = channels + (SPAN.pairs - 2 * shift), channels - shift
    return partners, pairs, first


@triton.jit
def load_factors(
    table: tl.tensor, positions: tl.tensor, norm: tl.tensor, SPAN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`own` and `other` for positions [rows, 1]. `table` and `norm` may be None."""
    channels = tl.arange(0, SPAN.block)[None, :]
    own = tl.full([1, SPAN.block], 1, tl.float32)
    other = own
    if norm is not None:
        norm += tl.zeros_like(positions)  # loaded as one row, it would have to pass between warps
        own = tl.load(norm + channels, channels < SPAN.width, 0.0).to(tl.float32)
    if SPAN.pairs > 0:
        partners, pairs, first = _pairing(SPAN)
        turned = channels < 2 * SPAN.pairs
        if norm is not None:
            other = tl.load(norm + partners, turned, 0.0).to(tl.float32)
        cosines = table + positions.to(tl.int64) * (2 * SPAN.pairs) + pairs
        own *= tl.load(cosines, turned, 1.0)
        other *= tl.where(first, -1.0, 1.0) * tl.load(cosines + SPAN.pairs, turned, 0.0)
    return own, other


@triton.jit
def load_heads(rows: tl.tensor, real: tl.tensor, SPAN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """`x` and `partner` from pointers [rows, 1], and zeros where not `real`."""
    channels = tl.arange(0, SPAN.block)[None, :]
    x = tl.load(rows + channels, real & (channels < SPAN.width), 0.0)
    partner = x
    if SPAN.pairs > 0:
        partners, _, _ = _pairing(SPAN)
        partner = tl.load(rows + partners, real & (channels < 2 * SPAN.pairs), 0.0)
    return x, partner


@triton.jit
def prepare(
    heads: tl.tuple,
    factors: tl.tuple,
    norm: tl.tensor,
    eps: float,
    SPAN: tl.constexpr,
) -> tl.tensor:
    x = heads[0].to(tl.float32)
    y = x * factors[0]
    if SPAN.pairs > 0:
        y += heads[1].to(tl.float32) * factors[1]
    if norm is not None:
        y *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) * (1.0 / SPAN.width) + eps)
    return y.to(heads[0].dtype)


@triton.jit
def load_prepared(
    rows: tl.tensor,
    real: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    norm: tl.tensor,
    eps: float,
    SPAN: tl.constexpr,
) -> tl.tensor:
    heads = load_heads(rows, real, SPAN)
    return prepare(heads, load_factors(table, positions, norm, SPAN), norm, eps, SPAN)
