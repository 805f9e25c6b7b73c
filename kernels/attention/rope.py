"""QK norm and rotary position embedding (RoPE) of a head, as one formula:

    y = (x * x_factor + partner * partner_factor) / rms(x)

A channel's partner is the other channel of its RoPE pair, and the factors are the norm's weight
times the cosine and the signed sine. Loading the factors, loading x and applying the formula are
separate functions, so that a kernel can load the factors before its PDL wait.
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
def load_rope_factors(
    cos_sin: tl.tensor, positions: tl.tensor, norm: tl.tensor, SPAN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Load both factors for positions [rows, 1]. `cos_sin` and `norm` may be None."""
    channels = tl.arange(0, SPAN.block)[None, :]
    x_factor = tl.full([1, SPAN.block], 1, tl.float32)
    partner_factor = x_factor
    if norm is not None:
        norm += tl.zeros_like(positions)  # loaded as one row, it would have to pass between warps
        x_factor = tl.load(norm + channels, channels < SPAN.width, 0.0).to(tl.float32)
    if SPAN.pairs > 0:
        partners, pairs, first = _pairing(SPAN)
        rotated = channels < 2 * SPAN.pairs
        if norm is not None:
            partner_factor = tl.load(norm + partners, rotated, 0.0).to(tl.float32)
        cosines = cos_sin + positions.to(tl.int64) * (2 * SPAN.pairs) + pairs
        x_factor *= tl.load(cosines, rotated, 1.0)
        partner_factor *= tl.where(first, -1.0, 1.0) * tl.load(cosines + SPAN.pairs, rotated, 0.0)
    return x_factor, partner_factor


@triton.jit
def load_heads(
    rows: tl.tensor, valid: tl.tensor, SPAN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Load x and its partners from pointers [rows, 1], with zeros where not `valid`."""
    channels = tl.arange(0, SPAN.block)[None, :]
    x = tl.load(rows + channels, valid & (channels < SPAN.width), 0.0)
    partner = x
    if SPAN.pairs > 0:
        partners, _, _ = _pairing(SPAN)
        partner = tl.load(rows + partners, valid & (channels < 2 * SPAN.pairs), 0.0)
    return x, partner


@triton.jit
def apply_norm_rope(
    heads: tl.tuple,
    factors: tl.tuple,
    norm: tl.tensor,
    eps: float,
    SPAN: tl.constexpr,
) -> tl.tensor:
    """Apply the formula to the results of `load_heads` and `load_rope_factors`."""
    x = heads[0].to(tl.float32)
    y = x * factors[0]
    if SPAN.pairs > 0:
        y += heads[1].to(tl.float32) * factors[1]
    if norm is not None or SPAN.normalized:
        y *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) * (1.0 / SPAN.width) + eps)
    return y.to(heads[0].dtype)


@triton.jit
def load_with_norm_rope(
    rows: tl.tensor,
    valid: tl.tensor,
    cos_sin: tl.tensor,
    positions: tl.tensor,
    norm: tl.tensor,
    eps: float,
    SPAN: tl.constexpr,
) -> tl.tensor:
    heads = load_heads(rows, valid, SPAN)
    return apply_norm_rope(
        heads, load_rope_factors(cos_sin, positions, norm, SPAN), norm, eps, SPAN
    )
