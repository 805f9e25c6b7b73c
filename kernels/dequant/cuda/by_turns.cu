// by_turns: packed weights times tiles of tokens on Hopper, with the contract of `by_tile` and
// the layout of layout.py. hopper.py puts its constants, the `wgmma` overloads and the other files
// of this folder before this one.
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
// A sum never leaves its thread, so the order in which items are drawn changes no bit.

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
              kept<u32>(rows + 4 * SCALE_WORDS * first),
              kept<u32>(rows + SCALE_BYTES + 32 * first)};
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
  if (threadIdx.x < a.stages)
    expect(s.full[threadIdx.x], 1 + 96), expect(s.empty[threadIdx.x], WORKERS);
  if (warp == 1 && lane < SLOTS)
    expect(s.planned[lane], 32), expect(s.stored[lane], 4), expect(s.finished[lane], WORKERS);
  if (warp == 2 && lane < 1 + (SCALE_WORDS > 0) + ZEROS)
    asm volatile("prefetch.tensormap [%0];" ::"l"(&a.codes + lane));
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
