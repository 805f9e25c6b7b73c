"""From the words of layout.py to a tile of weights, without leaving the registers.

The reshapes here only name the bits that each thread already holds; they compile to nothing. The
bit work is the same on every target. NVIDIA GPUs then subtract and multiply two 16-bit floats at a
time where that is exact enough, and everything else goes through float32.
"""

import triton
import triton.language as tl


@triton.jit
def load_tile(
    W: tl.tuple,
    strips: tl.tensor,
    starts: tl.tensor,
    F: tl.constexpr,
    BK: tl.constexpr,
    RAGGED: tl.constexpr,
    DTYPE: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """Columns starts[s] to starts[s] + BK of each strip, as DTYPE [16 S, BK], without `outer`.

    strips  int64 [S], counted over all experts
    starts  int32 [S], multiples of BK; if RAGGED, columns past K give finite values
    """
    S: tl.constexpr = strips.shape[0]
    if F.format == "plain":
        rows = tl.reshape(strips[:, None] * 16 + tl.arange(0, 16)[None, :], (S * 16,))
        k = _per_row(starts // BK)[:, None] * BK + tl.arange(0, BK)[None, :]  # provably aligned
        tile = _load(W[0] + rows[:, None] * F.k + k, k < F.k, RAGGED)
    else:
        BITS: tl.constexpr = 8 if F.format == "int8" or F.format == "fp8" else 4
        STRIP_WORDS: tl.constexpr = (F.k + 31) // 32 * 16 * BITS
        at = starts[:, None] * (BITS // 2) + tl.arange(0, BK * BITS // 2)[None, :]
        words = _load(W[0] + strips[:, None] * STRIP_WORDS + at, at < STRIP_WORDS, RAGGED)
        if F.format == "nvfp4" or F.format == "mxfp4":
            tile = _decode_fp4(words, W, strips, starts, F, BK, RAGGED, DTYPE, ARCH)
        elif F.format == "fp8":
            tile = _decode_fp8(words, W, strips, starts, F, BK, RAGGED, DTYPE, ARCH)
        else:
            tile = _decode_int(words, W, strips, starts, F, BK, RAGGED, DTYPE, ARCH)
    return tile


@triton.jit
def _decode_fp4(
    words: tl.tensor,
    W: tl.tuple,
    strips: tl.tensor,
    starts: tl.tensor,
    F: tl.constexpr,
    BK: tl.constexpr,
    RAGGED: tl.constexpr,
    DTYPE: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    values = fp4_values(words, F, BK)
    pairs = _load_bytes(W[1], strips, starts, F, BK, RAGGED)
    scales = _spread(halves(fp4_scales(pairs, F, ARCH)), BK).to(tl.bfloat16, bitcast=True)
    if ARCH >= 80 and DTYPE == tl.bfloat16:
        tile = multiply(values, scales, ARCH)
    else:
        tile = (_widen(values) * _widen(scales)).to(DTYPE)
    return tile


@triton.jit
def fp4_values(words: tl.tensor, F: tl.constexpr, BK: tl.constexpr) -> tl.tensor:
    """bfloat16 [16 S, BK], each 2 ** -126 times its code's value."""
    w = words.to(tl.uint32, bitcast=True)
    # Three planes are a rotation away. One product moves the fourth's bits by 3, 8 and 14 at once.
    p0 = w & 0x81C081C0
    p1 = ((w >> 3) | (w << 29)) & 0x81C081C0
    p2 = ((w >> 6) | (w << 26)) & 0x81C081C0
    p3 = ((w & 0x001B001B) * 0x4108) & 0x81C081C0
    return _arrange(tl.join(tl.join(p0, p2), tl.join(p1, p3)), F, BK).to(tl.bfloat16, bitcast=True)


@triton.jit
def fp4_scales(pairs: tl.tensor, F: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """The low byte of each half of a word becomes the bits of a bfloat16."""
    if F.format == "nvfp4":
        bits = _mask_or(pairs << 4, 0x0FF00FF0, 0x70007000, ARCH)
    else:
        bits = (pairs << 7) & 0x7F807F80
    return bits


@triton.jit
def int4_values(
    words: tl.tensor, F: tl.constexpr, BK: tl.constexpr, BASE: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    """int16 [16 S, BK], each code or-ed into a half of BASE."""
    planes = tl.join(tl.join(words, words >> 8), tl.join(words >> 4, words >> 12))
    return _arrange(_mask_or(planes, 0x000F000F, BASE, ARCH), F, BK)


@triton.jit
def both_groups(words: tl.tensor) -> tl.tensor:
    """Words of bytes [S, n, 8] to [S, 2 n, 8], each group's in the low bytes of the halves."""
    pairs = tl.permute(tl.join(words, words >> 8), (0, 1, 3, 2))
    return tl.reshape(pairs, (words.shape[0], 2 * words.shape[1], 8))


@triton.jit
def _decode_fp8(
    words: tl.tensor,
    W: tl.tuple,
    strips: tl.tensor,
    starts: tl.tensor,
    F: tl.constexpr,
    BK: tl.constexpr,
    RAGGED: tl.constexpr,
    DTYPE: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    # With its exponent widened by zeros, an E4M3 is a bfloat16 of 2 ** -120 times its value, or a
    # float16 of 2 ** -8 times.
    w = words.to(tl.uint32, bitcast=True)
    both = tl.join(w << 8, w)
    if ARCH >= 80 and DTYPE == tl.bfloat16 and F.group_size == 0:
        planes = (both & 0x80008000) | ((both >> 4) & 0x07F007F0)
        small = _arrange(planes, F, BK).to(DTYPE, bitcast=True)
        tile = multiply(small, tl.full(small.shape, 2.0**120, DTYPE), ARCH)
    else:
        planes = (both & 0x80008000) | ((both >> 1) & 0x3F803F80)
        values = _arrange(planes, F, BK).to(tl.float16, bitcast=True).to(tl.float32)
        if F.group_size == 0:
            tile = values * 256.0
        else:
            tile = values * (_load_scales(W, strips, starts, F, BK, RAGGED).to(tl.float32) * 256.0)
    return tile.to(DTYPE)


@triton.jit
def _decode_int(
    words: tl.tensor,
    W: tl.tuple,
    strips: tl.tensor,
    starts: tl.tensor,
    F: tl.constexpr,
    BK: tl.constexpr,
    RAGGED: tl.constexpr,
    DTYPE: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    # Or-ed into the mantissa of 128 (bfloat16, four bits) or 1024 (float16), a code is added to it.
    NARROW: tl.constexpr = DTYPE == tl.bfloat16 and F.format == "int4"
    FLOAT: tl.constexpr = tl.bfloat16 if NARROW else tl.float16
    BASE: tl.constexpr = 0x43004300 if NARROW else 0x64006400
    if F.format == "int4":
        raised = int4_values(words, F, BK, BASE, ARCH)
    else:
        raised = _arrange(_mask_or(tl.join(words, words >> 8), 0x00FF00FF, BASE, ARCH), F, BK)
    values = raised.to(FLOAT, bitcast=True)

    if not F.zeros:  # a float constant: Triton would send a bit-cast one through shared memory
        MIDDLE: tl.constexpr = (128 if NARROW else 1024) + (8 if F.format == "int4" else 128)
        zeros = tl.full(values.shape, MIDDLE, FLOAT)
    elif F.scattered:
        groups, rows = _scattered(W, strips, starts, F, BK)
        at = (_per_row(strips)[:, None] * ((F.num_groups + 1) // 2) + groups // 2) * 32
        bits = tl.load(W[2] + at + rows * 2 + groups % 2).to(tl.int32) | BASE
        zeros = bits.to(tl.int16).to(FLOAT, bitcast=True)
    else:
        pairs = _mask_or(_load_bytes(W[2], strips, starts, F, BK, RAGGED), 0x00FF00FF, BASE, ARCH)
        zeros = _spread(halves(pairs), BK).to(FLOAT, bitcast=True)
    steps = subtract(values, zeros, ARCH)

    scales = _load_scales(W, strips, starts, F, BK, RAGGED)
    if ARCH >= 80 and FLOAT == DTYPE and scales.dtype == DTYPE:
        tile = multiply(steps, scales, ARCH)
    else:
        tile = (steps.to(tl.float32) * scales.to(tl.float32)).to(DTYPE)
    return tile


@triton.jit
def _load_bytes(
    BYTES: tl.tensor,
    strips: tl.tensor,
    starts: tl.tensor,
    F: tl.constexpr,
    BK: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    """int32 [S, groups, 8]: the low byte of each half is that of row g, and of row g + 8."""
    S: tl.constexpr = strips.shape[0]
    GROUPS: tl.constexpr = (BK + F.group_size - 1) // F.group_size
    PER_WORD: tl.constexpr = 2 if F.group_size < 64 else 1
    STRIP_WORDS: tl.constexpr = (F.num_groups + PER_WORD - 1) // PER_WORD * 8
    first = starts // BK * (GROUPS // PER_WORD * 8) if GROUPS > 1 else starts // F.group_size * 8
    at = first[:, None] + tl.arange(0, GROUPS // PER_WORD * 8)[None, :]
    pointers = BYTES.to(tl.pointer_type(tl.int32)) + strips[:, None] * STRIP_WORDS + at
    words = tl.reshape(_load(pointers, at < STRIP_WORDS, RAGGED), (S, GROUPS // PER_WORD, 8))
    return both_groups(words) if PER_WORD == 2 else words


@triton.jit
def _load_scales(
    W: tl.tuple,
    strips: tl.tensor,
    starts: tl.tensor,
    F: tl.constexpr,
    BK: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    """Float scales [16 S, BK]. They are loaded as words, since narrower loads are not pipelined."""
    S: tl.constexpr = strips.shape[0]
    FLOAT: tl.constexpr = W[1].dtype.element_ty
    if F.scattered:
        groups, rows = _scattered(W, strips, starts, F, BK)
        scales = tl.load(W[1] + (_per_row(strips)[:, None] * F.num_groups + groups) * 16 + rows)
    else:
        GROUPS: tl.constexpr = (BK + F.group_size - 1) // F.group_size
        WORDS: tl.constexpr = FLOAT.primitive_bitwidth // 2
        at = (starts // F.group_size * WORDS)[:, None] + tl.arange(0, GROUPS * WORDS)[None, :]
        pointers = W[1].to(tl.pointer_type(tl.int32)) + strips[:, None] * (F.num_groups * WORDS)
        words = _load(pointers + at, at < F.num_groups * WORDS, RAGGED)
        if FLOAT == tl.float32:
            bits = tl.reshape(words, (S, GROUPS, 8, 2))
        else:
            bits = halves(tl.reshape(words, (S, GROUPS, 8)))
        scales = _spread(bits, BK).to(FLOAT, bitcast=True)
    return scales


@triton.jit
def _scattered(
    W: tl.tuple, strips: tl.tensor, starts: tl.tensor, F: tl.constexpr, BK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Act-order: each element's group [16 S, BK], and each row's place in a group [16 S, 1]."""
    k = _per_row(starts)[:, None] + tl.arange(0, BK)[None, :]
    groups = tl.load(W[3] + _per_row(strips // F.strips)[:, None] * F.k + k, k < F.k, 0)
    rows = tl.arange(0, strips.shape[0] * 16)[:, None]
    return groups, rows % 8 * 2 + rows // 8 % 2


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor, MASKED: tl.constexpr) -> tl.tensor:
    return tl.load(pointers, mask, 0) if MASKED else tl.load(pointers)


@triton.jit
def _per_row(per_strip: tl.tensor) -> tl.tensor:
    S: tl.constexpr = per_strip.shape[0]
    return tl.reshape(tl.broadcast_to(per_strip[:, None], (S, 16)), (S * 16,))


@triton.jit
def halves(words: tl.tensor) -> tl.tensor:
    return tl.join(words.to(tl.int16), (words >> 16).to(tl.int16))


@triton.jit
def _arrange(planes: tl.tensor, F: tl.constexpr, BK: tl.constexpr) -> tl.tensor:
    """Words [S, words, planes...] to their int16 halves [16 S, BK]."""
    S: tl.constexpr = planes.shape[0]
    STEPS: tl.constexpr = BK * 4 // planes.shape[1]  # of 16 columns in a word
    # [strip, unit, g, c, row half, step, plane of the step, half]
    bits = tl.reshape(halves(planes), (S, BK // 16 // STEPS, 8, 4, 2, STEPS, 2, 2))
    if F.run == 2:
        ordered = tl.permute(bits, (0, 4, 2, 1, 5, 6, 3, 7))
    else:
        ordered = tl.permute(bits, (0, 4, 2, 1, 5, 3, 6, 7))
    return tl.reshape(ordered, (S * 16, BK))


@triton.jit
def _spread(values: tl.tensor, BK: tl.constexpr) -> tl.tensor:
    """[S, groups, g, row half] to [16 S, BK]."""
    ROWS: tl.constexpr = values.shape[0] * 16
    GROUPS: tl.constexpr = values.shape[1]
    values = tl.reshape(tl.permute(values, (0, 3, 2, 1)), (ROWS, GROUPS, 1))
    return tl.reshape(tl.broadcast_to(values, (ROWS, GROUPS, BK // GROUPS)), (ROWS, BK))


@triton.jit
def _widen(x: tl.tensor) -> tl.tensor:
    """bfloat16 to float32 by a shift, which keeps subnormals on every target."""
    return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def _mask_or(x: tl.tensor, MASK: tl.constexpr, BITS: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    if ARCH >= 80:  # with two constants, the compiler would spend two instructions
        y = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", [x, MASK, BITS], tl.int32, True, 1
        )
    else:
        y = x & MASK | BITS
    return y


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    # Before Hopper bfloat16 has only the fused form, to which adding -0 does nothing.
    FUSED: tl.constexpr = "{.reg .b32 z; mov.b32 z, 0x80008000; fma.rn.bf16x2 $0, $1, $2, z;}"
    BF16: tl.constexpr = "mul.rn.bf16x2 $0, $1, $2;" if ARCH >= 90 else FUSED
    ASM: tl.constexpr = "mul.rn.f16x2 $0, $1, $2;" if a.dtype == tl.float16 else BF16
    return tl.inline_asm_elementwise(ASM, "=r,r,r", [a, b], a.dtype, True, 2)


@triton.jit
def subtract(a: tl.tensor, b: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """Exact: both are small integers."""
    if ARCH >= 80 and a.dtype == tl.bfloat16:
        ASM: tl.constexpr = "{.reg .b32 m; mov.b32 m, 0xBF80BF80; fma.rn.bf16x2 $0, $2, m, $1;}"
        difference = tl.inline_asm_elementwise(ASM, "=r,r,r", [a, b], a.dtype, True, 2)
    else:
        difference = a - b
    return difference
