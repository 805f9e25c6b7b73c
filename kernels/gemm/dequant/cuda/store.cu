// From sums to outputs: the outer scale, the bias, the activation and the transposition.

struct Terms { float outer[STRIPS][2], bias[STRIPS][2]; };  // of a thread's rows, by strip and row

INLINE Terms load_terms(const Product& p, const Item& item, int strip, int lane) {
  const int expert = item.expert;
  Terms terms;
  UNROLL for (int i = 0; i < 2 * STRIPS; ++i) {
    const int row = 16 * min(strip + i / 2, p.strips - 1) + i % 2 * 8 + lane / 4;
    const int place = p.outer_period > 16 ? row : row & (p.outer_period - 1);
    terms.outer[i / 2][i % 2] = __ldg(p.outer + expert * p.outer_period + place);
    if (BIASED)
      terms.bias[i / 2][i % 2] = item.part ? 0 : __ldg(p.bias + expert * p.strips * 16 + row);
  }
  return terms;
}

INLINE float gated(float gate, float up, float limit) {
  float slope = -1.4426950408889634f, sigmoid;
  if (ACTIVATION == CLAMPED_SWIGLU) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(gate) : "f"(limit));
    up = fminf(fmaxf(up, -limit), limit) + 1, slope *= 1.702f;
  }
  asm("ex2.approx.ftz.f32 %0, %1; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;"
      : "=f"(sigmoid) : "f"(gate * slope));
  return gate * sigmoid * up;
}

// A thread's two outputs in a block of 8 rows by 8 tokens. A gated strip has only one such row.
template <int N, int ACT>
INLINE u32 outputs(const Sums<N>& sums, const Terms& t, int strip, int row, int eighth,
                   float limit) {
  auto value = [&](int row, int token) {
    const float sum = sums[strip][4 * eighth + 2 * row + token];
    const float outer = t.outer[strip][row] * (1 / SHRUNK);
    return BIASED ? fmaf(sum, outer, t.bias[strip][row]) : sum * outer;
  };
  float y[2];
  UNROLL for (int i = 0; i < 2; ++i) {
    y[i] = GATED<ACT> ? gated(value(0, i), value(1, i), limit) : value(row, i);
    if (ACT == RELU2) {
      asm("max.NaN.f32 %0, %0, 0.0;" : "+f"(y[i]));
      y[i] *= y[i];
    }
  }
  u32 pair;
  asm("cvt.rn." FLOAT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(y[1]), "f"(y[0]));
  return pair;
}

// Each warp transposes four blocks at a time by itself, and so stores whole 32-byte sectors.
template <int N, int ACT>
INLINE void store(const Arguments& a, Shared& s, const Item& item, int count, const Sums<N>& sums,
                  const Terms& terms, int strip, int warp, int lane) {
  const Product& p = a.products[ACT != ACTIVATION];
  constexpr int ROWS = GATED<ACT> ? 1 : 2, ACROSS = STRIPS * ROWS, TOKENS = 32 / ACROSS;
  const int block = lane % 4, token = block / ACROSS * 8 + lane / 4;
  const int column = 8 * (ROWS * strip + block % ACROSS);
  const int limit = column < p.n ? count - token : 0;
  // Rotating a block's tokens keeps both the writes and the reads free of bank conflicts.
  const int written = lane / 8 * 8 + (lane + lane / 8 * 2) % 8;
  const int read = block * 8 + (lane / 4 + 2 * block) % 8;
  constexpr int TURNS = (N + TOKENS - 1) / TOKENS;
  const u32 rows_before = ACT != ACTIVATION ? item.part * a.num_routes : 0;
  const u64 out = kept(u64(p.out) + u64(rows_before) * (2 * p.n) + 2 * column);
  u32 route;
  uint4 y;
  UNROLL for (int turn = 0; turn <= TURNS; ++turn) {  // each stores what the one before has read
    const u32 staging = address(s.staging[warp]);
    if (turn < TURNS) {
      u32 blocks[4];
      UNROLL for (int i = 0; i < 4; ++i)
        blocks[i] = outputs<N, ACT>(sums, terms, i % ACROSS / ROWS, i % ROWS,
                                    min(TOKENS / 8 * turn + i / ACROSS, N / 8 - 1), a.limit);
      __syncwarp();
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                   ::"r"(staging + 16 * written), "r"(blocks[0]), "r"(blocks[1]), "r"(blocks[2]),
                   "r"(blocks[3]) : "memory");
    }
    if (turn > 0)
      asm volatile("{.reg .pred p; .reg .b64 to; setp.lt.s32 p, %7, %8;"
                   "mad.wide.u32 to, %5, %6, %4; @p st.global.v4.u32 [to], {%0, %1, %2, %3};}"
                   ::"r"(y.x), "r"(y.y), "r"(y.z), "r"(y.w), "l"(out), "r"(route), "r"(2 * p.n),
                   "r"(TOKENS * (turn - 1)), "r"(limit) : "memory");
    __syncwarp();
    if (turn < TURNS) {
      asm volatile("ld.volatile.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(y.x), "=r"(y.y), "=r"(y.z), "=r"(y.w)
                   : "r"(staging + 16 * read) : "memory");
      route = load_word(address(item.routes + TOKENS * turn + token));
    }
  }
}
