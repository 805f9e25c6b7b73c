"""Loads the packed words of layout.py, and dequantizes them in registers into an MMA operand.

The reshapes here only relabel the bits that each thread already holds, and compile to nothing. The
bit operations are the same on every target. NVIDIA GPUs then subtract and multiply two 16-bit
floats at a time where that is exact enough, and everything else goes through float32.
"""

import triton
import triton.language as tl


@triton.jit
def load_tile(
    W: tl.tuple,
    strips: tl.tensor,
    starts: tl.tensor,
    LAYOUT: tl.constexpr,
    BK: tl.constexpr,
    RAGGED: tl.constexpr,
    DTYPE: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """Dequantize BK columns of each strip to DTYPE [16 STRIPS, BK], without applying `alpha`.

    W       `PackedWeight.pointers`: codes, scales, zero points, group index, alpha and bias
    strips  int64 [STRIPS], counted over all experts
    starts  int32 [STRIPS], each strip's first column, a multiple of BK. If RAGGED, the columns may
            pass K, and give finite values there

    Row-major MXFP4 gives its codes and scales instead, which `tl.dot_scaled` converts.
    """
    CODES = W[0]
    STRIPS: tl.constexpr = strips.shape[0]
    if LAYOUT.format == "plain":
        rows = tl.reshape(strips[:, None] * 16 + tl.arange(0, 16)[None, :], (STRIPS * 16,))
        k = _per_row(starts // BK)[:, None] * BK + tl.arange(0, BK)[None, :]  # provably aligned
        tile = _load(CODES + rows[:, None] * LAYOUT.k + k, k < LAYOUT.k, RAGGED)
    elif LAYOUT.k_run == 0:
        tile = _load_mxfp4(W, strips, starts, LAYOUT, BK, RAGGED)
    else:
        BITS: tl.constexpr = 8 if LAYOUT.format == "int8" or LAYOUT.format == "fp8" else 4
        STRIP_WORDS: tl.constexpr = (LAYOUT.k + 31) // 32 * 16 * BITS
        offsets = starts[:, None] * (BITS // 2) + tl.arange(0, BK * BITS // 2)[None, :]
        words = _load(
            CODES + strips[:, None] * STRIP_WORDS + offsets, offsets < STRIP_WORDS, RAGGED
        )
        if LAYOUT.format == "nvfp4" or LAYOUT.format == "mxfp4":
            tile = _dequantize_fp4(words, W, strips, starts, LAYOUT, BK, RAGGED, DTYPE, ARCH)
        elif LAYOUT.format == "fp8":
            tile = _dequantize_fp8(words, W, strips, starts, LAYOUT, BK, RAGGED, DTYPE, ARCH)
        else:
            tile = _dequantize_int(words, W, strips, starts, LAYOUT, BK, RAGGED, DTYPE, ARCH)
    return tile


@triton.jit
def _load_mxfp4(
    W: tl.tuple,
    strips: tl.tensor,
    starts: tl.tensor,
    LAYOUT: tl.constexpr,
    BK: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tuple:
    """Load row-major codes [16 STRIPS, BK / 2] and scales [16 STRIPS, BK / 32], as bytes."""
    BYTES: tl.constexpr = LAYOUT.num_groups * 16
    GROUPS: tl.constexpr = (LAYOUT.num_groups + 7) // 8 * 8
    rows = strips[:, None] * 16 + tl.arange(0, 16)[None, :]
    rows = tl.reshape(rows, (strips.shape[0] * 16,))[:, None]
    steps = _per_row(starts // BK)[:, None]
    k = steps * (BK // 2) + tl.arange(0, BK // 2)[None, :]
    groups = steps * (BK // 32) + tl.arange(0, BK // 32)[None, :]
    codes = _load(W[0] + rows * BYTES + k, k < BYTES, RAGGED)
    return codes, _load(W[1] + rows * GROUPS + groups, groups < GROUPS, RAGGED)


@triton.jit
def _dequantize_fp4(
    words: tl.tensor,
    W: tl.tuple,
    strips: tl.tensor,
    starts: tl.tensor,
    LAYOUT: tl.constexpr,
    BK: tl.constexpr,
    RAGGED: tl.constexpr,
    DTYPE: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    values = _fp4_values(words, LAYOUT, BK)
    SCALES = W[1]
    pairs = _load_bytes(SCALES, strips, starts, LAYOUT, BK, RAGGED)
    scales = _broadcast_groups(_halves(_fp4_scales(pairs, LAYOUT, ARCH)), BK).to(
        tl.bfloat16, bitcast=True
    )
    if ARCH >= 80 and DTYPE == tl.bfloat16:
        tile = _multiply(values, scales, ARCH)
    else:
        tile = _narrow(_widen(values) * _widen(scales), DTYPE)
    return tile


@triton.jit
def _fp4_values(words: tl.tensor, LAYOUT: tl.constexpr, BK: tl.constexpr) -> tl.tensor:
    """Unpack E2M1 codes to bfloat16 [16 STRIPS, BK], each 2 ** -126 times its code's value."""
    w = words.to(tl.uint32, bitcast=True)
    # Three planes need only a rotation. One multiply shifts the fourth's bits by 3, 8 and 14.
    p0 = w & 0x81C081C0
    p1 = ((w >> 3) | (w << 29)) & 0x81C081C0
    p2 = ((w >> 6) | (w << 26)) & 0x81C081C0
    p3 = ((w & 0x001B001B) * 0x4108) & 0x81C081C0
    return _to_tile(tl.join(tl.join(p0, p2), tl.join(p1, p3)), LAYOUT, BK).to(
        tl.bfloat16, bitcast=True
    )


@triton.jit
def _fp4_scales(pairs: tl.tensor, LAYOUT: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """Expand the scale in the low byte of each half of a word to the bits of a bfloat16."""
    if LAYOUT.format == "nvfp4":
        bits = _mask_or(pairs << 4, 0x0FF00FF0, 0x70007000, ARCH)
    else:
        bits = (pairs << 7) & 0x7F807F80
    return bits


@triton.jit
def _int4_values(
    words: tl.tensor,
    LAYOUT: tl.constexpr,
    BK: tl.constexpr,
    MAGIC: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """Unpack int4 codes to int16 [16 STRIPS, BK], each or-ed into a half of MAGIC."""
    planes = tl.join(tl.join(words, words >> 8), tl.join(words >> 4, words >> 12))
    return _to_tile(_mask_or(planes, 0x000F000F, MAGIC, ARCH), LAYOUT, BK)


@triton.jit
def _split_groups(words: tl.tensor) -> tl.tensor:
    """Split words of two groups into a word for each, with its values in the halves' low bytes."""
    pairs = tl.permute(tl.join(words, words >> 8), (0, 1, 3, 2))
    return tl.reshape(pairs, (words.shape[0], 2 * words.shape[1], 8))


@triton.jit
def _dequantize_fp8(
    words: tl.tensor,
    W: tl.tuple,
    strips: tl.tensor,
    starts: tl.tensor,
    LAYOUT: tl.constexpr,
    BK: tl.constexpr,
    RAGGED: tl.constexpr,
    DTYPE: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    # With its exponent widened by zeros, an E4M3 is a bfloat16 of 2 ** -120 times its value, or a
    # float16 of 2 ** -8 times.
    w = words.to(tl.uint32, bitcast=True)
    both = tl.join(w << 8, w)
    MXFP8: tl.constexpr = LAYOUT.group_size == 32 and LAYOUT.scale_dtype == "bfloat16"
    if ARCH >= 80 and DTYPE == tl.bfloat16 and (LAYOUT.group_size == 0 or MXFP8):
        planes = (both & 0x80008000) | ((both >> 4) & 0x07F007F0)
        small = _to_tile(planes, LAYOUT, BK).to(DTYPE, bitcast=True)
        factors = tl.full(small.shape, 2.0**120, DTYPE)
        if MXFP8:  # layout.py has brought the scales below 4.
            factors = _multiply(_load_scales(W, strips, starts, LAYOUT, BK, RAGGED), factors, ARCH)
        tile = _multiply(small, factors, ARCH)
    else:
        planes = (both & 0x80008000) | ((both >> 1) & 0x3F803F80)
        values = _to_tile(planes, LAYOUT, BK).to(tl.float16, bitcast=True).to(tl.float32)
        if LAYOUT.group_size == 0:
            tile = _narrow(values * 256.0, DTYPE)
        else:
            tile = values * (
                _load_scales(W, strips, starts, LAYOUT, BK, RAGGED).to(tl.float32) * 256.0
            )
    return tile.to(DTYPE)


@triton.jit
def _dequantize_int(
    words: tl.tensor,
    W: tl.tuple,
    strips: tl.tensor,
    starts: tl.tensor,
    LAYOUT: tl.constexpr,
    BK: tl.constexpr,
    RAGGED: tl.constexpr,
    DTYPE: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    # A code that is or-ed into the mantissa of MAGIC is added to it. MAGIC is 128 as a bfloat16,
    # which has room for four bits, or 1024 as a float16.
    ZEROS = W[2]
    AS_BF16: tl.constexpr = DTYPE == tl.bfloat16 and LAYOUT.format == "int4"
    FLOAT: tl.constexpr = tl.bfloat16 if AS_BF16 else tl.float16
    MAGIC: tl.constexpr = 0x43004300 if AS_BF16 else 0x64006400
    if LAYOUT.format == "int4":
        biased = _int4_values(words, LAYOUT, BK, MAGIC, ARCH)
    else:
        biased = _to_tile(_mask_or(tl.join(words, words >> 8), 0x00FF00FF, MAGIC, ARCH), LAYOUT, BK)
    values = biased.to(FLOAT, bitcast=True)

    if not LAYOUT.has_zeros:  # Triton would send a bit-cast constant through shared memory.
        MIDDLE: tl.constexpr = (128 if AS_BF16 else 1024) + (8 if LAYOUT.format == "int4" else 128)
        zeros = tl.full(values.shape, MIDDLE, FLOAT)
    elif LAYOUT.act_order:
        groups, rows = _act_order_groups(W, strips, starts, LAYOUT, BK)
        offsets = (_per_row(strips)[:, None] * ((LAYOUT.num_groups + 1) // 2) + groups // 2) * 32
        bits = tl.load(ZEROS + offsets + rows * 2 + groups % 2).to(tl.int32) | MAGIC
        zeros = bits.to(tl.int16).to(FLOAT, bitcast=True)
    else:
        pairs = _mask_or(
            _load_bytes(ZEROS, strips, starts, LAYOUT, BK, RAGGED), 0x00FF00FF, MAGIC, ARCH
        )
        zeros = _broadcast_groups(_halves(pairs), BK).to(FLOAT, bitcast=True)
    centered = _subtract(values, zeros, ARCH)

    scales = _load_scales(W, strips, starts, LAYOUT, BK, RAGGED)
    if ARCH >= 80 and FLOAT == DTYPE and scales.dtype == DTYPE:
        tile = _multiply(centered, scales, ARCH)
    else:
        tile = (centered.to(tl.float32) * scales.to(tl.float32)).to(DTYPE)
    return tile


@triton.jit
def _load_bytes(
    BYTES: tl.tensor,
    strips: tl.tensor,
    starts: tl.tensor,
    LAYOUT: tl.constexpr,
    BK: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    """Load FP4 scales or zero points as int32 [STRIPS, groups, 8].

    The low bytes of a word's halves are those of rows g and g + 8.
    """
    STRIPS: tl.constexpr = strips.shape[0]
    GROUPS: tl.constexpr = (BK + LAYOUT.group_size - 1) // LAYOUT.group_size
    PER_WORD: tl.constexpr = 2 if LAYOUT.group_size < 64 else 1
    STRIP_WORDS: tl.constexpr = (LAYOUT.num_groups + PER_WORD - 1) // PER_WORD * 8
    first = (
        starts // BK * (GROUPS // PER_WORD * 8) if GROUPS > 1 else starts // LAYOUT.group_size * 8
    )
    offsets = first[:, None] + tl.arange(0, GROUPS // PER_WORD * 8)[None, :]
    pointers = BYTES.to(tl.pointer_type(tl.int32)) + strips[:, None] * STRIP_WORDS + offsets
    words = tl.reshape(
        _load(pointers, offsets < STRIP_WORDS, RAGGED), (STRIPS, GROUPS // PER_WORD, 8)
    )
    return _split_groups(words) if PER_WORD == 2 else words


@triton.jit
def _load_scales(
    W: tl.tuple,
    strips: tl.tensor,
    starts: tl.tensor,
    LAYOUT: tl.constexpr,
    BK: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    """Load float scales [16 STRIPS, BK], as words: Triton does not pipeline narrower loads."""
    STRIPS: tl.constexpr = strips.shape[0]
    SCALES = W[1]
    FLOAT: tl.constexpr = SCALES.dtype.element_ty
    if LAYOUT.act_order:
        groups, rows = _act_order_groups(W, strips, starts, LAYOUT, BK)
        scales = tl.load(
            SCALES + (_per_row(strips)[:, None] * LAYOUT.num_groups + groups) * 16 + rows
        )
    else:
        GROUPS: tl.constexpr = (BK + LAYOUT.group_size - 1) // LAYOUT.group_size
        WORDS: tl.constexpr = FLOAT.primitive_bitwidth // 2
        offsets = (starts // LAYOUT.group_size * WORDS)[:, None] + tl.arange(0, GROUPS * WORDS)[
            None, :
        ]
        pointers = SCALES.to(tl.pointer_type(tl.int32)) + strips[:, None] * (
            LAYOUT.num_groups * WORDS
        )
        words = _load(pointers + offsets, offsets < LAYOUT.num_groups * WORDS, RAGGED)
        if FLOAT == tl.float32:
            bits = tl.reshape(words, (STRIPS, GROUPS, 8, 2))
        else:
            bits = _halves(tl.reshape(words, (STRIPS, GROUPS, 8)))
        scales = _broadcast_groups(bits, BK).to(FLOAT, bitcast=True)
    return scales


@triton.jit
def _act_order_groups(
    W: tl.tuple, strips: tl.tensor, starts: tl.tensor, LAYOUT: tl.constexpr, BK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each element's group [16 STRIPS, BK], and each row's offset in a group's scales."""
    GROUP_INDEX = W[3]
    k = _per_row(starts)[:, None] + tl.arange(0, BK)[None, :]
    groups = tl.load(
        GROUP_INDEX + _per_row(strips // LAYOUT.num_strips)[:, None] * LAYOUT.k + k, k < LAYOUT.k, 0
    )
    rows = tl.arange(0, strips.shape[0] * 16)[:, None]
    return groups, rows % 8 * 2 + rows // 8 % 2


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor, MASKED: tl.constexpr) -> tl.tensor:
    return tl.load(pointers, mask, 0) if MASKED else tl.load(pointers)


@triton.jit
def _per_row(per_strip: tl.tensor) -> tl.tensor:
    STRIPS: tl.constexpr = per_strip.shape[0]
    return tl.reshape(tl.broadcast_to(per_strip[:, None], (STRIPS, 16)), (STRIPS * 16,))


@triton.jit
def _halves(words: tl.tensor) -> tl.tensor:
    return tl.join(words.to(tl.int16), (words >> 16).to(tl.int16))


@triton.jit
def _to_tile(planes: tl.tensor, LAYOUT: tl.constexpr, BK: tl.constexpr) -> tl.tensor:
    """Rearrange planes [STRIPS, words, ...] into a tile of their int16 halves, [16 STRIPS, BK]."""
    STRIPS: tl.constexpr = planes.shape[0]
    STEPS: tl.constexpr = BK * 4 // planes.shape[1]  # of 16 columns in a word
    # [strip, unit, g, c, row half, step, plane of the step, half]
    bits = tl.reshape(_halves(planes), (STRIPS, BK // 16 // STEPS, 8, 4, 2, STEPS, 2, 2))
    if LAYOUT.k_run == 2:
        ordered = tl.permute(bits, (0, 4, 2, 1, 5, 6, 3, 7))
    else:
        ordered = tl.permute(bits, (0, 4, 2, 1, 5, 3, 6, 7))
    return tl.reshape(ordered, (STRIPS * 16, BK))


@triton.jit
def _broadcast_groups(values: tl.tensor, BK: tl.constexpr) -> tl.tensor:
    """Broadcast each group's value, [STRIPS, groups, g, row half], to [16 STRIPS, BK]."""
    ROWS: tl.constexpr = values.shape[0] * 16
    GROUPS: tl.constexpr = values.shape[1]
    values = tl.reshape(tl.permute(values, (0, 3, 2, 1)), (ROWS, GROUPS, 1))
    return tl.reshape(tl.broadcast_to(values, (ROWS, GROUPS, BK // GROUPS)), (ROWS, BK))


@triton.jit
def _widen(x: tl.tensor) -> tl.tensor:
    """Convert bfloat16 to float32 by a shift, which keeps subnormals on every target."""
    return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def _narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Convert float32 values that bfloat16 holds exactly. An MI300X would round in five steps."""
    if DTYPE == tl.bfloat16:
        y = (x.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16).to(DTYPE, bitcast=True)
    else:
        y = x.to(DTYPE)
    return y


@triton.jit
def _mask_or(x: tl.tensor, MASK: tl.constexpr, BITS: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    if ARCH >= 80:  # With two constants, the compiler would spend two instructions.
        y = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", [x, MASK, BITS], tl.int32, True, 1
        )
    else:
        y = x & MASK | BITS
    return y


@triton.jit
def _multiply(a: tl.tensor, b: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    # Before Hopper, bfloat16 has an FMA but no multiply. Adding -0 changes no value.
    FUSED: tl.constexpr = "{.reg .b32 z; mov.b32 z, 0x80008000; fma.rn.bf16x2 $0, $1, $2, z;}"
    BF16: tl.constexpr = "mul.rn.bf16x2 $0, $1, $2;" if ARCH >= 90 else FUSED
    ASM: tl.constexpr = "mul.rn.f16x2 $0, $1, $2;" if a.dtype == tl.float16 else BF16
    return tl.inline_asm_elementwise(ASM, "=r,r,r", [a, b], a.dtype, True, 2)


@triton.jit
def _subtract(a: tl.tensor, b: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """Subtract 16-bit floats. The result is exact, since both are small integers."""
    if ARCH >= 80 and a.dtype == tl.bfloat16:
        ASM: tl.constexpr = "{.reg .b32 m; mov.b32 m, 0xBF80BF80; fma.rn.bf16x2 $0, $2, m, $1;}"
        difference = tl.inline_asm_elementwise(ASM, "=r,r,r", [a, b], a.dtype, True, 2)
    else:
        difference = a - b
    return difference
