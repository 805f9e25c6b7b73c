"""An FP8 cache's way in and out of the kernels, by bit operations that every GPU has.

With a zero put in front of its exponent, an E4M3 is a float16 of 2 ** -8 times its value. The
kernels multiply those, and apply the rest of the scale to a tile's scores and to the result.

AMD's E4M3FNUZ is the same bits at half the value, so with twice the scale, provided that nothing
passes 448 and that zero has no sign. One code therefore serves both types.

Tiles are read as 16-bit pairs of channels, since Hopper cannot transpose bytes on their way out of
shared memory. So the products take two planes, the even channels and the odd ones, and queries and
results are split likewise. Any other cache has one plane, and passes through here unchanged.
"""

import triton
import triton.language as tl

LARGEST = tl.constexpr(448.0)
UNIT = tl.constexpr(256.0)
FLOAT16_MAX = tl.constexpr(65504.0)
# For two pairs at once. prmt picks a byte of each, and fills the byte above it with its sign.
_WIDEN = "prmt.b32 $0, $1, 0, {}; shl.b32 $0, $0, 7; and.b32 $0, $0, 0xbf80bf80;"
EVEN, ODD = tl.constexpr(_WIDEN.format(0xA280)), tl.constexpr(_WIDEN.format(0xB391))


@triton.jit
def load_units(scales: tl.tensor, kv_heads: tl.tensor, G: tl.constexpr) -> tuple[tl.tensor, ...]:
    """What 1 stands for in a widened key, and in a widened value."""
    if G.fp8:
        return tl.load(scales + kv_heads) * UNIT, tl.load(scales + G.kv_heads + kv_heads) * UNIT
    else:
        return 1.0, 1.0


@triton.jit
def as_cached(x: tl.tensor, unit: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """What widening will give for x: rounded to nearest even, and saturated."""
    if G.fp8:
        y = x.to(tl.float32) * (1.0 / unit)
        y = tl.minimum(tl.maximum(y, -LARGEST / UNIT), LARGEST / UNIT)
        # A sum with this keeps three bits after the first, and fewer below the normal numbers.
        power = (y.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        large = tl.maximum(power, 2.0**-14) * (1.5 * 2.0**20)
        x = (y + large - large).to(tl.float16)  # a zero comes out positive
    return x


@triton.jit
def narrow(x: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """The bytes for a result of `as_cached`."""
    if G.fp8:
        bits = x.to(tl.uint16, bitcast=True)
        x = ((bits >> 8 & 0x80) | (bits >> 7 & 0x7F)).to(tl.uint8)
    return x


@triton.jit
def widen(part: tl.tensor, q: tl.tensor, G: tl.constexpr) -> tl.tuple:
    """The planes of a tile's part, for the queries at `q`. FP8 comes as int16 pairs."""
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
def as_queries(q: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """In a type that can multiply widened keys."""
    if G.fp8 and q.dtype == tl.bfloat16:
        q = q.to(tl.float32)
        q = tl.where(tl.abs(q) > FLOAT16_MAX, tl.where(q < 0, -FLOAT16_MAX, FLOAT16_MAX), q)
        q = q.to(tl.float16)
    return q


@triton.jit
def to_planes(x: tl.tensor, G: tl.constexpr) -> tl.tuple:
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
