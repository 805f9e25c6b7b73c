// by_turns: packed weights times tiles of tokens on Hopper, with the contract of `by_tile` and
// the layout of layout.py. hopper.py puts the constants and the `wgmma<N>` overloads before this.
//
// One program stays on each processor and takes items, of 256 rows by up to 160 tokens, until none
// is left. Its warps have three roles, which meet only at barriers in shared memory:
//
//   warp 0      draws the next item, and has the copy engine bring its codes and scales
//   warps 1-3   gather its tokens into the same ring of stages, 64 columns of K to a stage
//   the others  decode and multiply STRIPS strips each. Sixteen warps with one strip hide each
//               other's waits. Tall tiles leave registers for eight, which decode one strip while
//               the product of their other runs
//
// A product is as wide as its item, to the next UNIT of tokens, which Triton cannot express.
// An item's sums never leave one thread, so the order in which items are drawn changes no bit.

using u32 = unsigned;
using u64 = unsigned long long;
#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

constexpr int SLOTS = 4;  // items that are planned and not yet finished
constexpr int WORKERS = 16 / STRIPS;  // warps that multiply
constexpr u32 ALL = 0xFFFFFFFF;
constexpr u32 BASE = BFLOAT ? 0x43004300 : 0x64006400;  // 128 or 1024, to which a code is added
constexpr bool GATED = ACTIVATION == SILU || ACTIVATION == CLAMPED_SWIGLU;
// A stage holds codes, scales, zero points and then the tokens, which start at a multiple of 1024.
constexpr int UNITS = FORMAT == FP8 || FORMAT == INT8 ? 4 : 2;  // of a strip in a stage, each of two words a thread
constexpr int CODE_BYTES = 16 * 256 * UNITS, SCALE_BYTES = 16 * 4 * SCALE_WORDS, ZERO_BYTES = 512 * ZEROS;
constexpr int WEIGHT_BYTES = CODE_BYTES + SCALE_BYTES + ZERO_BYTES;
static_assert(WEIGHT_BYTES <= TOKENS_AT && TOKENS_AT % 1024 == 0);

struct alignas(64) TensorMap { char opaque[128]; };

struct Arguments {
  TensorMap codes, scales, zeros;  // int32 [strips of all experts, words]
  const char* x;
  char* out;
  const float *outer, *bias;
  const int *order, *counts;  // null for a dense layer
  u32* tickets;               // zero between kernels
  int num_tokens, num_experts, routes_per_row, x_stride;  // the stride is in bytes
  int n, steps, strips, outer_period, group_shift;        // 2 ** group_shift steps share a scale
  int sorted_long_ago, height, stages, band;
  float limit;
};

struct Item {
  int expert, span, count;  // a count of 0 ends the program
  int routes[MAX_HEIGHT];
};

struct Shared {
  uint4 staging[WORKERS][32];
  u64 full[MAX_STAGES], empty[MAX_STAGES], planned[SLOTS], stored[SLOTS], finished[SLOTS];
  Item items[SLOTS];
  int counts[MAX_EXPERTS], ends[MAX_EXPERTS];  // routes of an expert; tiles up to and with its own
};
static_assert(sizeof(Shared) <= RING_AT && RING_AT % 1024 == 0);

INLINE u32 address(const void* shared) { return __cvta_generic_to_shared(shared); }
INLINE int uniform(int x) { return __shfl_sync(ALL, x, 0); }  // tells the compiler so
// The compiler would work `x` out anew in every step of a loop, but cannot see through a shuffle.
template <typename T> INLINE T kept(T x) { return __shfl_sync(ALL, x, threadIdx.x % 32); }
INLINE int ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }
INLINE void wait_for_inputs() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

INLINE void expect(u64& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address(&barrier)), "r"(arrivals));
}

INLINE void arrive(u64& barrier, bool condition) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared.b64 _, [%0];}"
               ::"r"(address(&barrier)), "r"(u32(condition)) : "memory");
}

// Waiting for lap -1, that is with parity 1 on a fresh barrier, passes at once.
INLINE void wait(u64& barrier, int parity) {
  asm volatile("{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared.b64 p, [%0], %1;"
               "@!p bra AGAIN;}" ::"r"(address(&barrier)), "r"(parity) : "memory");
}

// A place in a ring. Every role keeps its own, and all pass the same places in the same order.
struct Place {
  int index = 0, lap = 0;
  INLINE void advance(int size) {
    if (++index == size) index = 0, lap ^= 1;
  }
};

INLINE u32 stage_address(const Arguments& a, Shared& s, Place stage) {
  return address(&s) + RING_AT + stage.index * (TOKENS_AT + 128 * a.height);
}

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
    asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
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

INLINE void list_routes(const Arguments& a, Item& item, int expert, int first, int count, int lane) {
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
  asm volatile("{.reg .pred p; setp.lt.s32 p, %3, %4; @p cp.async.cg.shared.global [%0], [%1], 16, %2;}"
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
    if (!count) return;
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
}

// ---- The other warps: decoding, as in decode.py, and products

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

// Both floats of `pair` with one of the two in `rows`. Volatile, so that it stays behind the wait
// for the product that still reads its register.
#define WITH_ROW(operation, pair, rows, row)                                                     \
  if (row == 0)                                                                                  \
    asm volatile("{.reg .b16 a, b; .reg .b32 r; mov.b32 {a, b}, %1; mov.b32 r, {a, a};"          \
                 operation FLOAT "x2 %0, %0, r;}" : "+r"(pair) : "r"(rows));                     \
  else                                                                                           \
    asm volatile("{.reg .b16 a, b; .reg .b32 r; mov.b32 {a, b}, %1; mov.b32 r, {b, b};"          \
                 operation FLOAT "x2 %0, %0, r;}" : "+r"(pair) : "r"(rows));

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

INLINE void decode(const Packed& p, u32 (&weights)[4][4]) {
  UNROLL for (int quarter = 0; quarter < 4; ++quarter) {
    const u32 scales = scales_of(p, quarter);
    const bool second_group = SCALE_WORDS == 16 && quarter >= 2;
    const u32 zeros = ZEROS ? integers(p.zeros >> 8 * second_group) : 0;
    UNROLL for (int i = 0; i < 4; ++i) {
      u32 pair = plane(p.codes[quarter * UNITS / 4][i % 2], quarter % (4 / UNITS) * 2 + i / 2);
      if (ZEROS) {
        WITH_ROW("sub.rn.", pair, zeros, i % 2)
      } else if (FORMAT == INT4 || (FORMAT == INT8 && !BFLOAT)) {
        pair = subtract(pair, BASE + (FORMAT == INT4 ? 0x00080008 : 0x00800080));
      }
      WITH_ROW("mul.rn.", pair, scales, i % 2)
      weights[quarter][i] = pair;
    }
  }
}

template <int PENDING> INLINE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Stores that never happen. They show ptxas where the life of a product's operand ends, in the
// loop's next turn. Otherwise it sets 16 registers aside for each width, and then runs out.
INLINE void hold(const u32 (&weights)[4][4], int positive) {
  if (positive < 0)
    UNROLL for (auto& w : weights)
      asm volatile("st.volatile.shared.v4.u32 [%4], {%0, %1, %2, %3};"
                   ::"r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "r"(positive));
}

template <int N> using Sums = float[STRIPS][N / 2];

template <int N>
INLINE void multiply(const Arguments& a, Shared& s, Worker& w, Sums<N>& sums) {
  Place& stage = w.stage;
  int previous = 0, step = 0;
  u32 weights[STRIPS][4][4] = {};
  do {
    const u32 from = stage_address(a, s, stage), tokens = (from + TOKENS_AT) / 16 + (1 << 16);
    wait(s.full[stage.index], stage.lap);
    Packed strips[STRIPS];
    UNROLL for (int i = 0; i < STRIPS; ++i) strips[i] = load_strip(from, w, i);
    UNROLL for (int i = 0; i < STRIPS; ++i) {
      decode(strips[i], weights[i]);
      asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
      UNROLL for (int quarter = 0; quarter < 4; ++quarter)
        wgmma(sums[i], weights[i][quarter], tokens + 2 * quarter);
      asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
      wait_for_products<STRIPS - 1>();
      if (STRIPS == 1) arrive(s.empty[stage.index], w.lane == 0);
      if (STRIPS == 2 && i == 0)
        hold(weights[STRIPS - 1], a.n), arrive(s.empty[previous], w.lane == 0 && step > 0);
    }
    previous = stage.index, stage.advance(a.stages);
  } while (++step < a.steps);
  if (STRIPS == 2) wait_for_products<0>(), arrive(s.empty[previous], w.lane == 0);
  UNROLL for (auto& strip : sums)
    UNROLL for (float& sum : strip) asm volatile("" : "+f"(sum)::"memory");
}

// ---- The same warps: outputs

struct Terms { float outer[STRIPS][2], bias[STRIPS][2]; };  // of a thread's rows, by strip and row

INLINE Terms load_terms(const Arguments& a, int expert, int strip, int lane) {
  Terms terms;
  UNROLL for (int i = 0; i < 2 * STRIPS; ++i) {
    const int row = 16 * min(strip + i / 2, a.strips - 1) + i % 2 * 8 + lane / 4;
    const int place = a.outer_period > 16 ? row : row & (a.outer_period - 1);
    terms.outer[i / 2][i % 2] = __ldg(a.outer + expert * a.outer_period + place);
    if (BIASED) terms.bias[i / 2][i % 2] = __ldg(a.bias + expert * a.strips * 16 + row);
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
template <int N>
INLINE u32 outputs(const Sums<N>& sums, const Terms& t, int strip, int row, int eighth, float limit) {
  auto value = [&](int row, int token) {
    const float sum = sums[strip][4 * eighth + 2 * row + token];
    return BIASED ? fmaf(sum, t.outer[strip][row], t.bias[strip][row]) : sum * t.outer[strip][row];
  };
  float y[2];
  UNROLL for (int i = 0; i < 2; ++i) {
    y[i] = GATED ? gated(value(0, i), value(1, i), limit) : value(row, i);
    if (ACTIVATION == RELU2) {
      asm("max.NaN.f32 %0, %0, 0.0;" : "+f"(y[i]));
      y[i] *= y[i];
    }
  }
  u32 pair;
  asm("cvt.rn." FLOAT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(y[1]), "f"(y[0]));
  return pair;
}

// Each warp transposes four blocks at a time by itself, and so stores whole 32-byte sectors.
template <int N>
INLINE void store(const Arguments& a, Shared& s, const Item& item, int count, const Sums<N>& sums,
                  const Terms& terms, int strip, int warp, int lane) {
  constexpr int ROWS = GATED ? 1 : 2, ACROSS = STRIPS * ROWS, TOKENS = 32 / ACROSS;
  const int block = lane % 4, token = block / ACROSS * 8 + lane / 4;
  const int column = 8 * (ROWS * strip + block % ACROSS);
  const int limit = column < a.n ? count - token : 0;
  // Rotating a block's tokens keeps both the writes and the reads free of bank conflicts.
  const int written = lane / 8 * 8 + (lane + lane / 8 * 2) % 8;
  const int read = block * 8 + (lane / 4 + 2 * block) % 8;
  constexpr int TURNS = (N + TOKENS - 1) / TOKENS;
  const u64 out = kept(u64(a.out + 2 * column));
  u32 route;
  uint4 y;
  UNROLL for (int turn = 0; turn <= TURNS; ++turn) {  // each stores what the one before has read
    const u32 staging = address(s.staging[warp]);
    if (turn < TURNS) {
      u32 blocks[4];
      UNROLL for (int i = 0; i < 4; ++i)
        blocks[i] = outputs<N>(sums, terms, i % ACROSS / ROWS, i % ROWS,
                               min(TOKENS / 8 * turn + i / ACROSS, N / 8 - 1), a.limit);
      __syncwarp();
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                   ::"r"(staging + 16 * written), "r"(blocks[0]), "r"(blocks[1]), "r"(blocks[2]),
                   "r"(blocks[3]) : "memory");
    }
    if (turn > 0)
      asm volatile("{.reg .pred p; .reg .b64 to; setp.lt.s32 p, %7, %8; mad.wide.u32 to, %5, %6, %4;"
                   "@p st.global.v4.u32 [to], {%0, %1, %2, %3};}" ::"r"(y.x), "r"(y.y), "r"(y.z), "r"(y.w),
                   "l"(out), "r"(route), "r"(2 * a.n), "r"(TOKENS * (turn - 1)), "r"(limit) : "memory");
    __syncwarp();
    if (turn < TURNS) {
      asm volatile("ld.volatile.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(y.x), "=r"(y.y), "=r"(y.z), "=r"(y.w) : "r"(staging + 16 * read) : "memory");
      route = load_word(address(item.routes + TOKENS * turn + token));
    }
  }
}

// Finds the narrowest product that holds the item's routes.
template <int LOW = 1, int HIGH = MAX_HEIGHT / UNIT>
INLINE void finish(const Arguments& a, Shared& s, Worker& w, Place slot, int count, int strip,
                   const Terms& terms) {
  if constexpr (constexpr int MIDDLE = (LOW + HIGH) / 2; LOW < HIGH) {
    if (count <= MIDDLE * UNIT) finish<LOW, MIDDLE>(a, s, w, slot, count, strip, terms);
    else finish<MIDDLE + 1, HIGH>(a, s, w, slot, count, strip, terms);
  } else {
    Sums<LOW * UNIT> sums = {};
    multiply<LOW * UNIT>(a, s, w, sums);
    // The second group falls behind the first, so that one multiplies while the other stores.
    if (STRIPS == 2 && w.warp >= 4) wait(s.stored[slot.index], slot.lap);
    store<LOW * UNIT>(a, s, s.items[slot.index], count, sums, terms, strip, w.warp, w.lane);
  }
}

INLINE void work(const Arguments& a, Shared& s, int warp, int lane) {
  const int first = STRIPS * warp, rows = CODE_BYTES + lane / 4 * 4;
  Worker w = {warp, kept(lane), kept<u32>(256 * UNITS * first + 8 * lane),
              kept<u32>(rows + 4 * SCALE_WORDS * first), kept<u32>(rows + SCALE_BYTES + 32 * first)};
  for (Place slot;; slot.advance(SLOTS)) {
    wait(s.planned[slot.index], slot.lap);
    const Item& item = s.items[slot.index];
    const int count = uniform(item.count), strip = 16 * uniform(item.span) + first;
    if (!count) return;
    if (strip - STRIPS * (warp % 4) < a.strips) {
      finish(a, s, w, slot, count, strip, load_terms(a, item.expert, strip, lane));
    } else {
      for (int step = 0; step < a.steps; ++step, w.stage.advance(a.stages)) {
        wait(s.full[w.stage.index], w.stage.lap);
        __syncwarp();
        arrive(s.empty[w.stage.index], lane == 0);
      }
    }
    arrive(s.stored[slot.index], lane == 0 && warp < 4);
    arrive(s.finished[slot.index], lane == 0);
  }
}

extern "C" __global__ __launch_bounds__(128 + 32 * WORKERS, 1)
 void by_turns(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) char memory[];
  Shared& s = *(Shared*)memory;
  const int warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
  if (threadIdx.x < a.stages) expect(s.full[threadIdx.x], 1 + 96), expect(s.empty[threadIdx.x], WORKERS);
  if (warp == 1 && lane < SLOTS)
    expect(s.planned[lane], 32), expect(s.stored[lane], 4), expect(s.finished[lane], WORKERS);
  if (warp == 2 && lane < 1 + (SCALE_WORDS > 0) + ZEROS) asm volatile("prefetch.tensormap [%0];" ::"l"(&a.codes + lane));
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  __syncthreads();
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(STRIPS == 2 ? 56 : 64));
    if (warp == 0) plan(a, s, lane);
    else gather(a, s, threadIdx.x - 32);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(STRIPS == 2 ? 224 : 104));
    work(a, s, warp - 4, lane);
  }
}
