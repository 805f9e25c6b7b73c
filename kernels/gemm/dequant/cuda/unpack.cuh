// Dequantizes a strip's words into the MMA's A operand, in registers, as unpack.py does.
#pragma once

#include "common.cuh"

// 128 as bfloat16, or 1024 as float16. An integer code or-ed into its mantissa is added to it.
constexpr u32 MAGIC = IS_BF16 ? 0x43004300 : 0x64006400;
constexpr bool INT4_FMA = FORMAT == INT4 && IS_BF16 && !HAS_ZEROS;  // See `int4_fma`.
constexpr float UNPACK_SCALE = INT4_FMA ? 1.0f / 128 : 1;  // an unpacked weight over its true value

// A strip's codes for 64 columns come in units of 256 bytes.
constexpr int CODE_UNITS = FORMAT == FP8 || FORMAT == INT8 ? 4 : 2;
// One thread's share of those 64 columns: for each unit, a word of each of its two rows.
struct PackedStrip { u32 codes[CODE_UNITS][2], scales[2], zeros; };

INLINE u32 mask_or(u32 x, u32 mask, u32 bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(x) : "r"(mask), "r"(bits));
  return x;
}

// Applies `instruction` to both floats of `pair`. In it, x and y name one half of `x` and of `y`,
// broadcast. It is volatile, so that it stays behind the wait for the WGMMA that reads `pair`.
#define WITH_HALF(instruction, pair, x, y, half)                                             \
  asm volatile("{.reg .b16 x<2>, y<2>; .reg .b32 x, y;"                                      \
               "mov.b32 {x0, x1}, %1; mov.b32 x, {x" #half ", x" #half "};"                  \
               "mov.b32 {y0, y1}, %2; mov.b32 y, {y" #half ", y" #half "};" instruction ";}" \
               : "+r"(pair) : "r"(x), "r"(y))
#define WITH_ROW(instruction, pair, x, y, row)         \
  if (row == 0) WITH_HALF(instruction, pair, x, y, 0); \
  else WITH_HALF(instruction, pair, x, y, 1)

INLINE u32 subtract(u32 a, u32 b) {
  asm("sub.rn." DTYPE "x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

INLINE u32 multiply(u32 a, u32 b) {
  asm("mul.rn." DTYPE "x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Converts the integer code at the bottom of each half to a float that is too large by a constant.
INLINE u32 int_to_float(u32 word) {
  if (FORMAT == INT4) return mask_or(word, 0x000F000F, MAGIC);
  if (!IS_BF16) return mask_or(word, 0x00FF00FF, MAGIC);
  // A bfloat16 has room for seven bits, so the eighth selects what to subtract: 128 or 256.
  return subtract(mask_or(word, 0x007F007F, MAGIC), mask_or(~word, 0x00800080, MAGIC));
}

// Unpacks one plane of a word (see layout.py) to two 16-bit floats, not yet scaled.
INLINE u32 unpack_plane(u32 word, int index) {
  if (FORMAT == FP8) {  // Sign-extend each byte to a half, and shift it into a float's fields.
    asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(index ? 0xB391 : 0xA280));
    return IS_BF16 ? word << 4 & 0x87F087F0 : word << 7 & 0xBF80BF80;
  }
  if (FORMAT == INT4 || FORMAT == INT8) return int_to_float(word >> 2 * CODE_UNITS * index);
  if (index == 3) return (word & 0x001B001B) * 0x4108 & 0x81C081C0;
  return __funnelshift_r(word, word, 3 * index) & 0x81C081C0;
}

// The scales of the thread's two rows, for the 16 columns from 16 * k16.
INLINE u32 scales_of(const PackedStrip& packed, int k16) {
  constexpr u32 FP8_FACTOR = IS_BF16 ? 0x7B807B80 : 0x5C005C00;  // corrects the exponent's bias
  if (FORMAT == FP8 && !SCALE_WORDS) return FP8_FACTOR;
  const u32 word = packed.scales[SCALE_WORDS == 16 ? k16 / 2 : 0];
  if (FORMAT == FP8) return multiply(word, FP8_FACTOR);  // MXFP8, whose scales are stored below 4
  if (FORMAT == NVFP4) return mask_or(k16 % 2 ? word >> 4 : word << 4, 0x0FF00FF0, 0x70007000);
  if (FORMAT == MXFP4) return (k16 / 2 ? word >> 1 : word << 7) & 0x7F807F80;
  return word;
}

// Dequantizes symmetric int4 with one FMA. As a bfloat16, an integer n from 0 to 255 is
// n * 2 ** -133, so either nibble of a low byte is a float without a shift. One rounding then gives
// (code - 8) * scale * UNPACK_SCALE. layout.py has brought the scales below 4.
INLINE u32 int4_fma(u32 word, bool high, u32 scales, int row) {
  const u32 factors = multiply(scales, high ? 0x7C807C80 : 0x7E807E80);  // 2 ** 122, 2 ** 126
  const u32 offsets = multiply(scales, 0xBD80BD80);                      // -8 * UNPACK_SCALE
  u32 pair = word & (high ? 0x00F000F0 : 0x000F000F);
  WITH_ROW("fma.rn.bf16x2 %0, %0, x, y", pair, factors, offsets, row);
  return pair;
}

// Dequantizes the thread's share of 16 rows by 64 columns: four A fragments, of 16 columns each.
INLINE void unpack(const PackedStrip& packed, u32 (&weights)[4][4]) {
  UNROLL for (int k16 = 0; k16 < 4; ++k16) {
    const u32 scales = scales_of(packed, k16);
    const bool second_group = SCALE_WORDS == 16 && k16 >= 2;
    const u32 zeros = HAS_ZEROS ? int_to_float(packed.zeros >> 8 * second_group) : 0;
    UNROLL for (int i = 0; i < 4; ++i) {
      const u32 word = packed.codes[k16 * CODE_UNITS / 4][i % 2];
      if (INT4_FMA) {
        weights[k16][i] = int4_fma(word >> k16 % 2 * 8, i / 2, scales, i % 2);
        continue;
      }
      u32 pair = unpack_plane(word, k16 % (4 / CODE_UNITS) * 2 + i / 2);
      if (HAS_ZEROS) {
        WITH_ROW("sub.rn." DTYPE "x2 %0, %0, x", pair, zeros, 0, i % 2);
      } else if (FORMAT == INT4 || (FORMAT == INT8 && !IS_BF16)) {
        pair = subtract(pair, MAGIC + (FORMAT == INT4 ? 0x00080008 : 0x00800080));
      }
      WITH_ROW("mul.rn." DTYPE "x2 %0, %0, x", pair, scales, 0, i % 2);
      weights[k16][i] = pair;
    }
  }
}
