// The two roles of sm90_persistent_gemm that fill the ring of stages.

// ---- Warp 0: weights

INLINE void copy_box(u32 to, const TensorMap& map, int word, int strip, u64& full, u64 policy) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
               ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;"
               ::"r"(to), "l"(&map), "r"(word), "r"(strip), "r"(address(&full)), "l"(policy)
               : "memory");
}

INLINE void load_weights(const Arguments& a, const Product& p, Shared& s, Place& stage, int strip,
                         int step, int end, bool read_once) {
  u64 usual, once;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(usual));
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(once));
  for (; step < end; ++step, stage.advance(a.stages)) {
    wait(s.empty[stage.index], stage.lap ^ 1);
    u32 elected;
    asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p;}"
                 : "=r"(elected));
    if (!elected) continue;
    u64& full = s.full[stage.index];
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                 ::"r"(address(&full)), "n"(WEIGHT_BYTES) : "memory");
    const u32 to = stage_address(a, s, stage), group = step >> p.group_shift;
    copy_box(to, p.codes, 64 * UNITS * step, strip, full, read_once ? once : usual);
    if (SCALE_WORDS) copy_box(to + CODE_BYTES, p.scales, SCALE_WORDS * group, strip, full, usual);
    if (ZEROS) copy_box(to + CODE_BYTES + SCALE_BYTES, p.zeros, 8 * group, strip, full, usual);
  }
}

// ---- Warps 1 to 3: tokens, in rows of 128 bytes that are swizzled as the tensor cores want

INLINE u32 token_at(int row, int chunk) { return TOKENS_AT + 128 * row + 16 * (chunk ^ row % 8); }

// If row < rows, sixteen bytes, of which those past `size` are zeros. Were the comparison outside,
// the compiler would keep the results of all, in more predicates than there are.
INLINE void copy_chunk(int row, int rows, u32 to, u64 from, int size) {
  asm volatile("{.reg .pred p; setp.lt.s32 p, %3, %4;"
               "@p cp.async.cg.shared.global [%0], [%1], 16, %2;}"
               ::"r"(to), "l"(from), "r"(size), "r"(row), "r"(rows) : "memory");
}

INLINE void gather(const Arguments& a, Shared& s, u32 thread) {
  constexpr int PASSES = (MAX_HEIGHT + 11) / 12;
  const int row = thread / 8, chunk = thread % 8;
  pdl_wait();
  asm volatile("griddepcontrol.launch_dependents;");
  Place stage;
  int ready = 0;
  for (Place slot;; slot.advance(SLOTS)) {
    wait(s.planned[slot.index], slot.lap);
    const Item& item = s.items[slot.index];
    const int count = uniform(item.count), left = kept(count - row);
    if (!count) break;
    const Product& p = a.products[is_second(item)];
    if (is_second(item)) await_expert(a, s, uniform(item.expert), ready);
    const char* x = p.x + 128 * item.part * p.steps + 16 * chunk;
    u64 sources[PASSES];
    UNROLL for (int i = 0; i < PASSES; ++i) {
      const u32 token = 12 * i < left ? __umulhi(2 * item.routes[12 * i + row], p.row_of_route) : 0;
      sources[i] = u64(x) + u64(token) * p.x_stride;
    }
    // Rows past the count cost the least power as zeros. Their sums are never stored.
    const u32 idle = kept(row < -u32(count) % UNIT ? token_at(count + row, chunk) : 0);
    const u32 to_row = kept(token_at(row, chunk));
    // A copy is slow to read its address, so the registers that hold one seldom change.
    for (int step = 0; step < p.steps; step += 4) {
      UNROLL for (int ahead = 0; ahead < 4; ++ahead, stage.advance(a.stages)) {
        if (ahead > 0 && step + ahead == p.steps) break;
        const u32 base = stage_address(a, s, stage), to[] = {base + to_row, base + (to_row ^ 64)};
        wait(s.empty[stage.index], stage.lap ^ 1);
        copy_chunk(0, idle, base + idle, sources[0], 0);
        UNROLL for (int i = 0; i < PASSES; ++i) {
          if ((i == 2 || i == 8) && 12 * i >= count) break;
          copy_chunk(12 * i, left, to[i % 2] + 12 * 128 * i, sources[i] + 128 * ahead, 16);
        }
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];"
                     ::"r"(address(s.full + stage.index)) : "memory");
      }
      UNROLL for (u64& source : sources) asm volatile("add.u64 %0, %0, 512;" : "+l"(source));
    }
  }
  if (is_pair(a)) leave(a);
  asm volatile("cp.async.wait_all;" ::: "memory");
}
