// The epilogue: applies alpha, the bias and the activation, and stores the transposed result.
#pragma once

#include "activation.cuh"
#include "mainloop.cuh"

// The alpha and bias of a thread's rows, by strip and row.
struct EpilogueTerms { float alpha[STRIPS_PER_WARP][2], bias[STRIPS_PER_WARP][2]; };

INLINE EpilogueTerms load_terms(const GemmParams& g, const WorkTile& tile, int strip, int lane) {
  const int expert = tile.expert;
  EpilogueTerms terms;
  UNROLL for (int i = 0; i < 2 * STRIPS_PER_WARP; ++i) {
    const int row = 16 * min(strip + i / 2, g.num_strips - 1) + i % 2 * 8 + lane / 4;
    const int in_period = g.alpha_period > 16 ? row : row & (g.alpha_period - 1);
    terms.alpha[i / 2][i % 2] = __ldg(g.alpha + expert * g.alpha_period + in_period);
    if (HAS_BIAS)  // Only the first split of K adds it.
      terms.bias[i / 2][i % 2] =
          tile.k_split ? 0 : __ldg(g.bias + expert * g.num_strips * 16 + row);
  }
  return terms;
}

// Computes a thread's two outputs in a matrix of 8 rows by 8 tokens, the `n8`-th along the tokens.
// A strip has two rows of such matrices, and a gated strip gives only one.
template <int N, int ACT>
INLINE u32 output_pair(const Accumulators<N>& acc, const EpilogueTerms& t, int strip, int row,
                       int n8, float limit) {
  auto value = [&](int row, int token) {
    const float sum = acc[strip][4 * n8 + 2 * row + token];
    const float alpha = t.alpha[strip][row] * (1 / UNPACK_SCALE);
    return HAS_BIAS ? fmaf(sum, alpha, t.bias[strip][row]) : sum * alpha;
  };
  float y[2];
  UNROLL for (int i = 0; i < 2; ++i) {
    y[i] = GATED<ACT> ? swiglu(value(0, i), value(1, i), limit) : value(row, i);
    if (ACT == RELU2) y[i] = relu2(y[i]);
  }
  u32 pair;
  asm("cvt.rn." DTYPE "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(y[1]), "f"(y[0]));
  return pair;
}

// Each warp transposes four 8 x 8 matrices at a time through shared memory, with `stmatrix`, and so
// stores whole 32-byte sectors.
template <int N, int ACT>
INLINE void epilogue(const KernelParams& p, SharedStorage& s, const WorkTile& tile, int count,
                     const Accumulators<N>& acc, const EpilogueTerms& terms, int strip, int warp,
                     int lane) {
  const GemmParams& g = p.gemms[ACT != ACTIVATION];
  constexpr int ROWS = GATED<ACT> ? 1 : 2, ACROSS = STRIPS_PER_WARP * ROWS, TOKENS = 32 / ACROSS;
  const int matrix = lane % 4, token = matrix / ACROSS * 8 + lane / 4;
  const int column = 8 * (ROWS * strip + matrix % ACROSS);
  const int limit = column < g.n ? count - token : 0;
  // Rotating a matrix's tokens keeps both the writes and the reads free of bank conflicts.
  const int written = lane / 8 * 8 + (lane + lane / 8 * 2) % 8;
  const int read = matrix * 8 + (lane / 4 + 2 * matrix) % 8;
  constexpr int PASSES = (N + TOKENS - 1) / TOKENS;
  const u32 rows_before = ACT != ACTIVATION ? tile.k_split * p.num_routes : 0;
  const u64 out = keep(u64(g.out) + u64(rows_before) * (2 * g.n) + 2 * column);
  u32 route;
  uint4 y;
  // The loop is software-pipelined: each pass stores what the previous one has read back.
  UNROLL for (int pass = 0; pass <= PASSES; ++pass) {
    const u32 staging = smem_address(s.epilogue[warp]);
    if (pass < PASSES) {
      u32 matrices[4];
      UNROLL for (int i = 0; i < 4; ++i)
        matrices[i] = output_pair<N, ACT>(acc, terms, i % ACROSS / ROWS, i % ROWS,
                                          min(TOKENS / 8 * pass + i / ACROSS, N / 8 - 1),
                                          p.swiglu_limit);
      __syncwarp();
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                   ::"r"(staging + 16 * written), "r"(matrices[0]), "r"(matrices[1]),
                   "r"(matrices[2]), "r"(matrices[3]) : "memory");
    }
    if (pass > 0)
      asm volatile("{.reg .pred p; .reg .b64 to; setp.lt.s32 p, %7, %8;"
                   "mad.wide.u32 to, %5, %6, %4; @p st.global.v4.u32 [to], {%0, %1, %2, %3};}"
                   ::"r"(y.x), "r"(y.y), "r"(y.z), "r"(y.w), "l"(out), "r"(route), "r"(2 * g.n),
                   "r"(TOKENS * (pass - 1)), "r"(limit) : "memory");
    __syncwarp();
    if (pass < PASSES) {
      asm volatile("ld.volatile.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(y.x), "=r"(y.y), "=r"(y.z), "=r"(y.w)
                   : "r"(staging + 16 * read) : "memory");
      route = load_word(smem_address(tile.routes + TOKENS * pass + token));
    }
  }
}
