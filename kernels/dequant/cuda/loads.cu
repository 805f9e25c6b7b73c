// The two roles of by_turns that fill the ring of stages.

// ---- Warp 0: items and weights

INLINE int count_tiles(const Arguments& a, Shared& s, int lane) {
  for (int e = lane; e < a.num_experts; e += 32)
    s.counts[e] = a.counts ? __ldcg(a.counts + e) : a.num_tokens;
  int total = 0;
  for (int e = lane; e - lane < a.num_experts; e += 32) {
    int end = e < a.num_experts ? ceil_div(s.counts[e], a.height) : 0;
    UNROLL for (int d = 1; d < 32; d *= 2) {
      int below = __shfl_up_sync(ALL, end, d);
      if (lane >= d) end += below;
    }
    s.ends[e] = total + end;
    total += __shfl_sync(ALL, end, 31);
  }
  __syncwarp();
  return total;
}

INLINE void copy_box(u32 to, const TensorMap& map, int word, int strip, u64& full, u64 policy) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
               ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;"
               ::"r"(to), "l"(&map), "r"(word), "r"(strip), "r"(address(&full)), "l"(policy)
               : "memory");
}

INLINE void load_weights(const Arguments& a, Shared& s, Place& stage, int strip, bool read_once) {
  u64 usual, once;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(usual));
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(once));
  for (int step = 0; step < a.steps; ++step, stage.advance(a.stages)) {
    wait(s.empty[stage.index], stage.lap ^ 1);
    u32 elected;
    asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p;}"
                 : "=r"(elected));
    if (!elected) continue;
    u64& full = s.full[stage.index];
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                 ::"r"(address(&full)), "n"(WEIGHT_BYTES) : "memory");
    const u32 to = stage_address(a, s, stage), group = step >> a.group_shift;
    copy_box(to, a.codes, 64 * UNITS * step, strip, full, read_once ? once : usual);
    if (SCALE_WORDS) copy_box(to + CODE_BYTES, a.scales, SCALE_WORDS * group, strip, full, usual);
    if (ZEROS) copy_box(to + CODE_BYTES + SCALE_BYTES, a.zeros, 8 * group, strip, full, usual);
  }
}

INLINE void list_routes(const Arguments& a, Item& item, int expert, int first, int count,
                        int lane) {
  for (int i = lane; i < count; i += 32) {
    if (!a.order) item.routes[i] = first + i;
    else asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(address(item.routes + i)),
                      "l"(a.order + u64(expert) * a.num_tokens + first + i) : "memory");
  }
}

INLINE void plan(const Arguments& a, Shared& s, int lane) {
  // Otherwise the first weights are on their way while the kernel before still runs.
  if (!a.sorted_long_ago) wait_for_inputs();
  const int spans = ceil_div(a.strips, 16), num_items = uniform(count_tiles(a, s, lane)) * spans;
  Place slot, stage;
  for (int number = blockIdx.x, expert = 0;; slot.advance(SLOTS)) {
    wait(s.finished[slot.index], slot.lap ^ 1);
    Item& item = s.items[slot.index];
    if (number >= num_items) {
      item.count = 0;
      return arrive(s.planned[slot.index], true);
    }
    for (int passed = 32; passed == 32; expert += passed) {
      bool before = expert + lane < a.num_experts && s.ends[expert + lane] * spans <= number;
      passed = __popc(__ballot_sync(ALL, before));
    }
    // A band of token tiles meets each span of rows together, so that L2 serves all but one.
    const int start = expert ? s.ends[expert - 1] : 0, tiles = s.ends[expert] - start;
    const u32 within = number - start * spans, band = within / (a.band * spans) * a.band;
    const u32 wide = min(tiles - band, a.band), place = within - band * spans;
    const u32 span = place / wide, tile = band + place % wide;
    // An expert's tiles share its routes evenly.
    const u32 units = ceil_div(s.counts[expert], UNIT), each = units / tiles, more = units % tiles;
    const int first = (tile * each + min(tile, more)) * UNIT;
    const int count = min(int(each + (tile < more)) * UNIT, s.counts[expert] - first);
    item.expert = expert, item.span = span, item.count = count;
    list_routes(a, item, expert, first, count, lane);
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];"
                 ::"r"(address(s.planned + slot.index)) : "memory");
    arrive(s.planned[slot.index], true);

    load_weights(a, s, stage, uniform(expert * a.strips + 16 * span), uniform(tiles == 1));
    wait_for_inputs();
    // One ticket is drawn after each item, so the last leaves the counter at zero again.
    if (lane == 0) number = gridDim.x + atomicInc(a.tickets, num_items - 1);
    number = uniform(number);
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
  const u32 reciprocal = ceil_div(1u << 31, a.routes_per_row);
  wait_for_inputs();
  asm volatile("griddepcontrol.launch_dependents;");
  Place stage;
  for (Place slot;; slot.advance(SLOTS)) {
    wait(s.planned[slot.index], slot.lap);
    const Item& item = s.items[slot.index];
    const int count = uniform(item.count), left = kept(count - row);
    if (!count) break;
    u64 sources[PASSES];
    UNROLL for (int i = 0; i < PASSES; ++i) {
      const u32 token = 12 * i < left ? __umulhi(2 * item.routes[12 * i + row], reciprocal) : 0;
      sources[i] = u64(a.x) + u64(token) * u32(a.x_stride) + 16 * chunk;
    }
    // Rows past the count cost the least power as zeros. Their sums are never stored.
    const u32 idle = kept(row < -u32(count) % UNIT ? token_at(count + row, chunk) : 0);
    const u32 to_row = kept(token_at(row, chunk));
    // A copy is slow to read its address, so the registers that hold one seldom change.
    for (int step = 0; step < a.steps; step += 4) {
      UNROLL for (int ahead = 0; ahead < 4; ++ahead, stage.advance(a.stages)) {
        if (ahead > 0 && step + ahead == a.steps) break;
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
  asm volatile("cp.async.wait_all;" ::: "memory");
}
