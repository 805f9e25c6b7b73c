// A persistent, warp-specialized W8A8 grouped GEMM for Hopper, with the contract of
// `fp8_grouped_gemm`.
//
// It is dequant/cuda/sm90_persistent_gemm.cu with other operands, and shares that kernel's
// pipelines, work tiles, 16-bit epilogue and fusion of the experts' up and down projections.
// The headers of this folder take the place of that folder's headers of the same name.
//
// A work tile is 256 weight rows by up to MAX_BLOCK_M tokens, and a stage has 128 columns of K.
// Eight consumer warps take two strips each. A thread keeps the sums of both, the product that is
// being promoted and its tokens' scales in registers, which is what limits MAX_BLOCK_M.
//
// Three ideas gained nothing in the prefill of Qwen3-30B-A3B on an H100: clusters of two blocks
// that multicast their weights, prefetching the next tile's weights into L2, and applying the
// weights' scales while the MMAs run rather than after them.

#include "quantize_epilogue.cuh"
#include "tile_scheduler.cuh"

// Reads the lane's number afresh, so that it takes no register during the main loop.
INLINE int lane_id() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  __builtin_assume(lane >= 0 && lane < 32);
  return lane;
}

// Runs the main loop and the epilogue with the narrowest MMA that holds the tile's `count` routes.
template <int LOW = 1, int HIGH = MAX_BLOCK_M / M_UNIT>
INLINE void compute_tile(const Fp8Params& params, Fp8Storage& s, Consumer& c, const WorkTile& tile,
                         int count) {
  if constexpr (constexpr int MID = (LOW + HIGH) / 2; LOW < HIGH) {
    if (count <= MID * M_UNIT) compute_tile<LOW, MID>(params, s, c, tile, count);
    else compute_tile<MID + 1, HIGH>(params, s, c, tile, count);
  } else {
    constexpr int N = LOW * M_UNIT;
    const KernelParams& p = params.base;
    const int warp = warp_uniform(threadIdx.x / 32 - 4), lane = lane_id();
    const int strip = 16 * warp_uniform(tile.n_tile) + 2 * warp;
    const EpilogueTerms terms = load_terms(p.gemms[is_down(tile)], tile, strip, lane);
    Accumulators<N> acc = {};
    mainloop<N>(p, s.base, c, p.gemms[is_down(tile)].k_tiles, acc);
    if (is_down(tile)) epilogue<N, NONE>(p, s.base, tile, count, acc, terms, strip, warp, lane_id());
    else if constexpr (OUT_BLOCK > 0)
      quantize_epilogue<N>(params, s, tile, count, acc, terms, warp, lane_id());
    else epilogue<N, ACTIVATION>(p, s.base, tile, count, acc, terms, strip, warp, lane_id());
  }
}

// The loop of a consumer warp.
INLINE void consume(const Fp8Params& params, Fp8Storage& s, int warp, int lane) {
  constexpr int ROW_PAIR_BYTES = SCALE_WORDS / BLOCKS / 2;
  Consumer c = {keep<u32>(2048 * warp + 8 * lane),
                keep<u32>(CODE_BYTES + 8 * SCALE_WORDS * warp + lane / 4 * ROW_PAIR_BYTES),
                keep<u32>(WEIGHT_BYTES + lane % 4 * 16)};
  for (PipelineState work;; work.advance(WORK_STAGES)) {
    mbarrier_wait(s.base.work_full[work.index], work.phase);
    const WorkTile& tile = s.base.work[work.index];
    const int count = warp_uniform(tile.count);
    if (!count) return;
    compute_tile(params, s, c, tile, count);
    arrive_for_warp(s.base.work_empty[work.index]);
  }
}

extern "C" __global__ __launch_bounds__(128 + 32 * CONSUMER_WARPS, 1)
void sm90_fp8_gemm(const __grid_constant__ Fp8Params params) {
  extern __shared__ __align__(1024) char memory[];
  const KernelParams& p = params.base;
  Fp8Storage& storage = *(Fp8Storage*)memory;
  SharedStorage& s = storage.base;
  const int warp = warp_uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
  if (threadIdx.x < p.num_stages) {
    mbarrier_init(s.full[threadIdx.x], 1 + 96);  // the thread that issues TMA, and warps 1 to 3
    mbarrier_init(s.empty[threadIdx.x], CONSUMER_WARPS);
  }
  if (warp == 1 && lane < WORK_STAGES) {
    mbarrier_init(s.work_full[lane], 32);
    mbarrier_init(s.work_empty[lane], CONSUMER_WARPS);
  }
  if ((warp == 2 || (warp == 3 && is_fused(p))) && lane < 1 + (SCALE_WORDS > 0))
    asm volatile("prefetch.tensormap [%0];" ::"l"(&p.gemms[warp - 2].codes + lane));
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  // The kernel before this one made the activations, and the routes were sorted before that. So the
  // routes may be read, and the first weights loaded, while it still runs.
  const int work_id = first_work_id(p);
  count_m_tiles(p, s, lane);
  __syncthreads();
  if (warp < 4) {  // The producers give their registers to the consumers.
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp == 0) schedule_tiles(p, s, work_id, lane);
    else gather_activations(p, s, threadIdx.x - 32);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    consume(params, storage, warp - 4, lane);
  }
}
