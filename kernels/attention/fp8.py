"""Conversions to and from an FP8 KV cache, by bit operations that every GPU has.

With a zero put in front of its exponent, an E4M3 is a float16 of 2 ** -8 times its value. The
kernels multiply those, and apply the rest of the scale to a tile's scores and to the output.

AMD's E4M3FNUZ has the same bits for half the value, and so twice the scale, provided that nothing
passes 448 and that zero has no sign. The same code therefore serves both types.

Tiles are read as 16-bit pairs of channels, since Hopper cannot transpose bytes on their way out of
shared memory. So a matmul is done in two halves, called planes: the even channels and the odd
ones. Queries and outputs are split likewise. A cache that is not FP8 has one plane, and these
functions leave it unchanged.
"""

import triton
import triton.language as tl

FP8_MAX = tl.constexpr(448.0)
UPCAST_SCALE = tl.constexpr(256.0)
FLOAT16_MAX = tl.constexpr(65504.0)
# For two pairs at once, prmt picks a byte of each and fills the byte above it with its sign.
_UPCAST = "prmt.b32 $0, $1, 0, {}; shl.b32 $0, $0, 7; and.b32 $0, $0, 0xbf80bf80;"
EVEN, ODD = tl.constexpr(_UPCAST.format(0xA280)), tl.constexpr(_UPCAST.format(0xB391))


@triton.jit
def load_kv_scales(
    scales: tl.tensor, kv_heads: tl.tensor, G: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The factors that turn upcast keys and upcast values into their true values."""
    if G.fp8:
        return tl.load(scales + kv_heads) * UPCAST_SCALE, tl.load(
            scales + G.kv_heads + kv_heads
        ) * UPCAST_SCALE
    else:
        return 1.0, 1.0


@triton.jit
def fake_quantize(x: tl.tensor, scale: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """Round x as the cache will: to nearest even, saturated, and scaled as `upcast` gives it."""
    if G.fp8:
        y = x.to(tl.float32) * (1.0 / scale)
        y = tl.minimum(tl.maximum(y, -FP8_MAX / UPCAST_SCALE), FP8_MAX / UPCAST_SCALE)
        # Adding and subtracting `rounder` keeps three mantissa bits, and fewer for subnormals.
        power = (y.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        rounder = tl.maximum(power, 2.0**-14) * (1.5 * 2.0**20)
        x = (y + rounder - rounder).to(tl.float16)  # a zero comes out positive
    return x


@triton.jit
def to_fp8_bytes(x: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """Convert a result of `fake_quantize` to the bytes that the cache holds."""
    if G.fp8:
        bits = x.to(tl.uint16, bitcast=True)
        x = ((bits >> 8 & 0x80) | (bits >> 7 & 0x7F)).to(tl.uint8)
    return x


@triton.jit
def from_fp8_bytes(x: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """The inverse of `to_fp8_bytes`."""
    if G.fp8:
        bits = x.to(tl.uint16)
        x = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True)
    return x


@triton.jit
def upcast(part: tl.tensor, q: tl.tensor, G: tl.constexpr) -> tl.tuple:
    """Convert a loaded tile to planes of a type that can multiply the queries at `q`."""
    if G.fp8:
        if G.ptx:
            even = tl.inline_asm_elementwise(EVEN, "=r,r", [part], tl.float16, True, 2)
            odd = tl.inline_asm_elementwise(ODD, "=r,r", [part], tl.float16, True, 2)
        else:
            even = (part << 8 >> 1 & -0x4080).to(tl.float16, bitcast=True)
            odd = (part >> 1 & -0x4080).to(tl.float16, bitcast=True)
        DTYPE: tl.constexpr = tl.float32 if q.dtype.element_ty == tl.float32 else tl.float16
        return even.to(DTYPE), odd.to(DTYPE)
    else:
        return (part,)


@triton.jit
def cast_queries(q: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """Convert bfloat16 queries to float16, saturating, if they are to multiply an FP8 cache."""
    if G.fp8 and q.dtype == tl.bfloat16:
        q = q.to(tl.float32)
        q = tl.where(tl.abs(q) > FLOAT16_MAX, tl.where(q < 0, -FLOAT16_MAX, FLOAT16_MAX), q)
        q = q.to(tl.float16)
    return q


@triton.jit
def to_planes(x: tl.tensor, G: tl.constexpr) -> tl.tuple:
    """Split x [rows, width] into its planes."""
    if G.fp8:
        return x.reshape(x.shape[0], x.shape[1] // 2, 2).split()
    else:
        return (x,)


@triton.jit
def from_planes(planes: tl.tuple, G: tl.constexpr) -> tl.tensor:
    if G.fp8:
        return tl.interleave(planes[0], planes[1])
    else:
        return planes[0]
