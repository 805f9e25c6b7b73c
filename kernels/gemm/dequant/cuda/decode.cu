// From a strip's words in a stage to the tensor core's operand, as in decode.py.

constexpr bool FUSED = FORMAT == INT4 && BFLOAT && !ZEROS;  // see `fused`
constexpr float SHRUNK = FUSED ? 1.0f / 128 : 1;            // a decoded weight over its value

// What one thread has of a strip in a stage: for each unit, a word of each of its two rows.
struct Packed { u32 codes[UNITS][2], scales[2], zeros; };

INLINE u32 load_word(u32 from) {
  u32 word;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word) : "r"(from));
  return word;
}

struct Worker {
  int warp, lane;
  u32 codes, scales, zeros;  // where in a stage the thread's words of its first strip lie
  u32 tokens[2];             // and the rows that it names to `ldmatrix`, for each half of a step
  Place stage;
};

INLINE Packed load_strip(u32 stage, const Worker& w, int strip) {
  Packed p;
  UNROLL for (int unit = 0; unit < UNITS; ++unit)
    asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(p.codes[unit][0]), "=r"(p.codes[unit][1])
                 : "r"(stage + w.codes + 256 * (UNITS * strip + unit)));
  UNROLL for (int i = 0; i < SCALE_WORDS / 8; ++i)
    p.scales[i] = load_word(stage + w.scales + 4 * SCALE_WORDS * strip + 32 * i);
  if (ZEROS) p.zeros = load_word(stage + w.zeros + 32 * strip);
  return p;
}

INLINE u32 mask_or(u32 x, u32 mask, u32 bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(x) : "r"(mask), "r"(bits));
  return x;
}

// Both floats of `pair` with one of the two in `x` and in `y`, by those names in `instruction`.
// Volatile, so that it stays behind the wait for the product that still reads its register.
#define WITH_HALF(instruction, pair, x, y, half)                                             \
  asm volatile("{.reg .b16 x<2>, y<2>; .reg .b32 x, y;"                                      \
               "mov.b32 {x0, x1}, %1; mov.b32 x, {x" #half ", x" #half "};"                  \
               "mov.b32 {y0, y1}, %2; mov.b32 y, {y" #half ", y" #half "};" instruction ";}" \
               : "+r"(pair) : "r"(x), "r"(y))
#define WITH_ROW(instruction, pair, x, y, row)         \
  if (row == 0) WITH_HALF(instruction, pair, x, y, 0); \
  else WITH_HALF(instruction, pair, x, y, 1)

INLINE u32 subtract(u32 a, u32 b) {
  asm("sub.rn." FLOAT "x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// The integer codes at the bottom of both halves, as floats that are too large by a constant.
INLINE u32 integers(u32 word) {
  if (FORMAT == INT4) return mask_or(word, 0x000F000F, BASE);
  if (!BFLOAT) return mask_or(word, 0x00FF00FF, BASE);
  // A bfloat16 has room for seven bits, so the eighth picks what to take away: 128 or 256.
  return subtract(mask_or(word, 0x007F007F, BASE), mask_or(~word, 0x00800080, BASE));
}

INLINE u32 plane(u32 word, int index) {
  if (FORMAT == FP8) {  // each byte with its sign spread over the one above, moved into a float
    asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(index ? 0xB391 : 0xA280));
    return BFLOAT ? word << 4 & 0x87F087F0 : word << 7 & 0xBF80BF80;
  }
  if (FORMAT == INT4 || FORMAT == INT8) return integers(word >> 2 * UNITS * index);
  if (index == 3) return (word & 0x001B001B) * 0x4108 & 0x81C081C0;
  return __funnelshift_r(word, word, 3 * index) & 0x81C081C0;
}

// The scales of both rows for the columns from 16 * quarter.
INLINE u32 scales_of(const Packed& p, int quarter) {
  if (FORMAT == FP8) return BFLOAT ? 0x7B807B80 : 0x5C005C00;  // undoes the exponent's other bias
  const u32 word = p.scales[SCALE_WORDS == 16 ? quarter / 2 : 0];
  if (FORMAT == NVFP4) return mask_or(quarter % 2 ? word >> 4 : word << 4, 0x0FF00FF0, 0x70007000);
  if (FORMAT == MXFP4) return (quarter / 2 ? word >> 1 : word << 7) & 0x7F807F80;
  return word;
}

INLINE u32 times(u32 a, u32 b) {
  asm("mul.rn." FLOAT "x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// The bits 0 to 255 are the bfloat16 of so many times 2 ** -133. So either nibble of a low byte is
// a float where it lies, and one rounding makes it (code - 8) * scale * SHRUNK. Scales are below 4.
INLINE u32 fused(u32 word, bool high, u32 scales, int row) {
  const u32 factors = times(scales, high ? 0x7C807C80 : 0x7E807E80);  // 2 ** 122, 2 ** 126
  const u32 offsets = times(scales, 0xBD80BD80);                      // -8 * SHRUNK
  u32 pair = word & (high ? 0x00F000F0 : 0x000F000F);
  WITH_ROW("fma.rn.bf16x2 %0, %0, x, y", pair, factors, offsets, row);
  return pair;
}

INLINE void decode(const Packed& p, u32 (&weights)[4][4]) {
  UNROLL for (int quarter = 0; quarter < 4; ++quarter) {
    const u32 scales = scales_of(p, quarter);
    const bool second_group = SCALE_WORDS == 16 && quarter >= 2;
    const u32 zeros = ZEROS ? integers(p.zeros >> 8 * second_group) : 0;
    UNROLL for (int i = 0; i < 4; ++i) {
      const u32 word = p.codes[quarter * UNITS / 4][i % 2];
      if (FUSED) {
        weights[quarter][i] = fused(word >> quarter % 2 * 8, i / 2, scales, i % 2);
        continue;
      }
      u32 pair = plane(word, quarter % (4 / UNITS) * 2 + i / 2);
      if (ZEROS) {
        WITH_ROW("sub.rn." FLOAT "x2 %0, %0, x", pair, zeros, 0, i % 2);
      } else if (FORMAT == INT4 || (FORMAT == INT8 && !BFLOAT)) {
        pair = subtract(pair, BASE + (FORMAT == INT4 ? 0x00080008 : 0x00800080));
      }
      WITH_ROW("mul.rn." FLOAT "x2 %0, %0, x", pair, scales, 0, i % 2);
      weights[quarter][i] = pair;
    }
  }
}
