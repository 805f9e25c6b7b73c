// The loops over K, which decode each stage's weights and multiply them by its tokens.

template <int N> using Sums = float[STRIPS][N / 2];

template <int N>
INLINE void start_product(float (&sums)[N / 2], u32 (&weights)[4][4], u32 stage) {
  const u32 tokens = (stage + TOKENS_AT) / 16 + (1 << 16);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  UNROLL for (int quarter = 0; quarter < 4; ++quarter)
    wgmma(sums, weights[quarter], tokens + 2 * quarter);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PENDING> INLINE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// For eight tokens `mma` takes fewer instructions than `wgmma`, and no warp waits for another. At
// sixteen it gained nothing on an H100, as every warp reads the tokens for itself.
INLINE void eight_tokens(const Worker& w, const Packed& strip, u32 stage, float (&sums)[4]) {
  u32 weights[4][4], tokens[2][4];
  UNROLL for (int i = 0; i < 2; ++i)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(tokens[i][0]), "=r"(tokens[i][1]), "=r"(tokens[i][2]), "=r"(tokens[i][3])
                 : "r"(stage + w.tokens[i]));
  decode(strip, weights);
  UNROLL for (int quarter = 0; quarter < 4; ++quarter) {
    const u32 *m = weights[quarter], *t = tokens[quarter / 2] + quarter % 2 * 2;
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." FLOAT "." FLOAT ".f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3]), "r"(t[0]), "r"(t[1]));
  }
}

// Every instruction in the inner loop costs time, so it stops at the ring's end; the outer wraps.
template <int N>
INLINE void multiply(const Arguments& a, Shared& s, Worker& w, int steps, float (&sums)[1][N / 2]) {
  do {
    const int run = min(steps, a.stages - w.stage.index);
    u32 from = stage_address(a, s, w.stage);
    u64 *full = s.full + w.stage.index, *empty = s.empty + w.stage.index, *const end = full + run;
    _Pragma("unroll 1") do {
      wait(*full, w.stage.lap);
      const Packed strip = load_strip(from, w, 0);
      if constexpr (N == 8) {
        eight_tokens(w, strip, from, sums[0]);
      } else {
        u32 weights[4][4];
        decode(strip, weights);
        start_product<N>(sums[0], weights, from);
        wait_for_products<0>();
      }
      arrive(*empty++, w.lane == 0);
      from += stage_bytes(a);
    } while (address(++full) != address(end));
    steps -= run, w.stage.index += run - 1, w.stage.advance(a.stages);
  } while (steps > 0);
}

// Stores that never happen. They show ptxas where the life of a product's operand ends, in the
// loop's next turn. Otherwise it sets 16 registers aside for each width, and then runs out.
INLINE void hold(const u32 (&weights)[4][4], int positive) {
  if (positive < 0)
    UNROLL for (auto& w : weights)
      asm volatile("st.volatile.shared.v4.u32 [%4], {%0, %1, %2, %3};"
                   ::"r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "r"(positive));
}

// With two strips, each is decoded while the other's product runs.
template <int N>
INLINE void multiply(const Arguments& a, Shared& s, Worker& w, int steps, float (&sums)[2][N / 2]) {
  int previous = 0, step = 0;
  u32 weights[2][4][4] = {};
  do {
    const u32 from = stage_address(a, s, w.stage);
    wait(s.full[w.stage.index], w.stage.lap);
    const Packed strips[] = {load_strip(from, w, 0), load_strip(from, w, 1)};
    UNROLL for (int i = 0; i < 2; ++i) {
      decode(strips[i], weights[i]);
      start_product<N>(sums[i], weights[i], from);
      wait_for_products<1>();
      if (i == 0) hold(weights[1], a.stages), arrive(s.empty[previous], w.lane == 0 && step > 0);
    }
    previous = w.stage.index, w.stage.advance(a.stages);
  } while (++step < steps);
  wait_for_products<0>(), arrive(s.empty[previous], w.lane == 0);
}
