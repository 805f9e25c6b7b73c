// sm90_persistent_gemm: packed weights times tiles of tokens on Hopper, with the contract of `grouped_gemm` and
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
// The experts' `up` and `down` can share a launch, as a pair. All items of the first are drawn
// before any of the second, which wait only for their own expert. So weights keep streaming where
// two launches would each end with most processors idle. Where the second has few, long items, its
// K is cut into parts, each with its own rows of output, which the sum of the routes adds up.
//
// A product is as wide as its item, to the next UNIT of tokens, which Triton cannot express.
// A sum never leaves its thread, so the order in which items are drawn changes no bit.

// Finds the narrowest product that holds the item's routes.
template <int LOW = 1, int HIGH = MAX_HEIGHT / UNIT>
INLINE void finish(const Arguments& a, Shared& s, Worker& w, Place slot, int count, int strip,
                   const Terms& terms) {
  if constexpr (constexpr int MIDDLE = (LOW + HIGH) / 2; LOW < HIGH) {
    if (count <= MIDDLE * UNIT) finish<LOW, MIDDLE>(a, s, w, slot, count, strip, terms);
    else finish<MIDDLE + 1, HIGH>(a, s, w, slot, count, strip, terms);
  } else {
    constexpr int N = LOW * UNIT;
    const Item& item = s.items[slot.index];
    const int steps = a.products[is_second(item)].steps;
    Sums<N> sums = {};
    multiply<N>(a, s, w, steps, sums);
    UNROLL for (auto& strip : sums)  // no sum is read before the last wait
      UNROLL for (float& sum : strip) asm volatile("" : "+f"(sum)::"memory");
    // The second group falls behind the first, so that one multiplies while the other stores.
    if (STRIPS == 2 && w.warp >= 4) wait(s.stored[slot.index], slot.lap);
    if (is_second(item)) store<N, NONE>(a, s, item, count, sums, terms, strip, w.warp, w.lane);
    else store<N, ACTIVATION>(a, s, item, count, sums, terms, strip, w.warp, w.lane);
  }
}

INLINE void work(const Arguments& a, Shared& s, int warp, int lane) {
  const int first = STRIPS * warp, rows = CODE_BYTES + lane / 4 * 4;
  Worker w = {warp, kept(lane), kept<u32>(256 * UNITS * first + 8 * lane),
              kept<u32>(rows + 4 * SCALE_WORDS * first),
              kept<u32>(rows + SCALE_BYTES + 32 * first),
              {kept(token_at(lane % 8, lane / 8)), kept(token_at(lane % 8, lane / 8 + 4))}};
  for (Place slot;; slot.advance(SLOTS)) {
    wait(s.planned[slot.index], slot.lap);
    const Item& item = s.items[slot.index];
    const int count = uniform(item.count), strip = 16 * uniform(item.span) + first;
    if (!count) return;
    const Product& p = a.products[is_second(item)];
    if (strip - STRIPS * (warp % 4) < p.strips) {
      finish(a, s, w, slot, count, strip, load_terms(p, item, strip, lane));
    } else {
      for (int step = 0; step < p.steps; ++step, w.stage.advance(a.stages)) {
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
void sm90_persistent_gemm(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) char memory[];
  Shared& s = *(Shared*)memory;
  const int warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
  if (threadIdx.x < a.stages)
    expect(s.full[threadIdx.x], 1 + 96), expect(s.empty[threadIdx.x], WORKERS);
  if (warp == 1 && lane < SLOTS)
    expect(s.planned[lane], 32), expect(s.stored[lane], 4), expect(s.finished[lane], WORKERS);
  if ((warp == 2 || (warp == 3 && is_pair(a))) && lane < 1 + (SCALE_WORDS > 0) + ZEROS)
    asm volatile("prefetch.tensormap [%0];" ::"l"(&a.products[warp - 2].codes + lane));
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  // Otherwise the first weights are on their way while the kernel before still runs.
  if (!a.sorted_long_ago) pdl_wait();
  const int ticket = first_ticket(a);
  count_tiles(a, s, lane);
  __syncthreads();
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(STRIPS == 2 ? 56 : 64));
    if (warp == 0) plan(a, s, ticket, lane);
    else gather(a, s, threadIdx.x - 32);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(STRIPS == 2 ? 224 : 104));
    work(a, s, warp - 4, lane);
  }
}
