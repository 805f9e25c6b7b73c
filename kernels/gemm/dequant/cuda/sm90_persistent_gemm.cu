// A persistent, warp-specialized grouped GEMM for Hopper. It has the contract of `grouped_gemm`,
// and reads the packed layout of layout.py.
//
// One block stays on each SM and claims work tiles, of 256 weight rows by up to 160 tokens, until
// none is left. Its warps have three roles, which synchronize only through mbarriers:
//
//   warp 0      is the tile scheduler, and loads each tile's codes and scales by TMA
//   warps 1-3   gather the tile's activations into the same pipeline stages, by cp.async
//   the others  are consumers: each unpacks STRIPS_PER_WARP strips of weights and issues WGMMA.
//               Sixteen warps with one strip hide each other's latency. Large tiles leave registers
//               for only eight, which unpack one strip while the WGMMA of their other one runs
//
// The operands are swapped: the weights are WGMMA's A operand, in registers, and the tokens are its
// N dimension. That N is chosen for each work tile, in units of M_UNIT, which Triton cannot do.
//
// The experts' up and down projections can be fused into one launch. All tiles of up are claimed
// before any of down, and a tile of down waits only for its own expert. So weights keep streaming,
// where two launches would each end with most SMs idle. If down has few tiles and a long K, it uses
// split-K: each split stores its own rows of output, and `moe_sum` adds them up.
//
// An accumulator never leaves its thread, so the order in which tiles are claimed changes no bit.

#include "epilogue.cuh"
#include "mainloop.cuh"
#include "tile_scheduler.cuh"

// Runs the main loop and the epilogue with the narrowest MMA that holds the tile's `count` routes,
// which a binary search over the instantiated widths finds.
template <int LOW = 1, int HIGH = MAX_BLOCK_M / M_UNIT>
INLINE void compute_tile(const KernelParams& p, SharedStorage& s, Consumer& c, PipelineState work,
                         int count, int strip, const EpilogueTerms& terms) {
  if constexpr (constexpr int MID = (LOW + HIGH) / 2; LOW < HIGH) {
    if (count <= MID * M_UNIT) compute_tile<LOW, MID>(p, s, c, work, count, strip, terms);
    else compute_tile<MID + 1, HIGH>(p, s, c, work, count, strip, terms);
  } else {
    constexpr int N = LOW * M_UNIT;
    const WorkTile& tile = s.work[work.index];
    const int k_tiles = p.gemms[is_down(tile)].k_tiles;
    Accumulators<N> acc = {};
    mainloop<N>(p, s, c, k_tiles, acc);
    UNROLL for (auto& of_strip : acc)  // A fence: no accumulator is read before the last wait.
      UNROLL for (float& value : of_strip) asm volatile("" : "+f"(value)::"memory");
    // The second warpgroup falls behind the first, so that one runs MMAs while the other stores.
    if (STRIPS_PER_WARP == 2 && c.warp >= 4) mbarrier_wait(s.first_stored[work.index], work.phase);
    if (is_down(tile)) epilogue<N, NONE>(p, s, tile, count, acc, terms, strip, c.warp, c.lane);
    else epilogue<N, ACTIVATION>(p, s, tile, count, acc, terms, strip, c.warp, c.lane);
  }
}

// The loop of a consumer warp.
INLINE void consume(const KernelParams& p, SharedStorage& s, int warp, int lane) {
  const int first = STRIPS_PER_WARP * warp, rows = CODE_BYTES + lane / 4 * 4;
  Consumer c = {warp, keep(lane), keep<u32>(256 * CODE_UNITS * first + 8 * lane),
                keep<u32>(rows + 4 * SCALE_WORDS * first),
                keep<u32>(rows + SCALE_BYTES + 32 * first),
                {keep(x_offset(lane % 8, lane / 8)), keep(x_offset(lane % 8, lane / 8 + 4))}};
  for (PipelineState work;; work.advance(WORK_STAGES)) {
    mbarrier_wait(s.work_full[work.index], work.phase);
    const WorkTile& tile = s.work[work.index];
    const int count = warp_uniform(tile.count), strip = 16 * warp_uniform(tile.n_tile) + first;
    if (!count) return;
    const GemmParams& g = p.gemms[is_down(tile)];
    if (strip - STRIPS_PER_WARP * (warp % 4) < g.num_strips) {
      compute_tile(p, s, c, work, count, strip, load_terms(g, tile, strip, lane));
    } else {  // The whole warpgroup lies past the weight's last row, and only releases the stages.
      for (int k_tile = 0; k_tile < g.k_tiles; ++k_tile, c.stage.advance(p.num_stages)) {
        mbarrier_wait(s.full[c.stage.index], c.stage.phase);
        __syncwarp();
        mbarrier_arrive(s.empty[c.stage.index], lane == 0);
      }
    }
    mbarrier_arrive(s.first_stored[work.index], lane == 0 && warp < 4);
    mbarrier_arrive(s.work_empty[work.index], lane == 0);
  }
}

extern "C" __global__ __launch_bounds__(128 + 32 * CONSUMER_WARPS, 1)
void sm90_persistent_gemm(const __grid_constant__ KernelParams p) {
  extern __shared__ __align__(1024) char memory[];
  SharedStorage& s = *(SharedStorage*)memory;
  const int warp = warp_uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
  if (threadIdx.x < p.num_stages) {
    mbarrier_init(s.full[threadIdx.x], 1 + 96);  // the thread that issues TMA, and warps 1 to 3
    mbarrier_init(s.empty[threadIdx.x], CONSUMER_WARPS);
  }
  if (warp == 1 && lane < WORK_STAGES) {
    mbarrier_init(s.work_full[lane], 32);
    mbarrier_init(s.first_stored[lane], 4);
    mbarrier_init(s.work_empty[lane], CONSUMER_WARPS);
  }
  if ((warp == 2 || (warp == 3 && is_fused(p))) && lane < 1 + (SCALE_WORDS > 0) + HAS_ZEROS)
    asm volatile("prefetch.tensormap [%0];" ::"l"(&p.gemms[warp - 2].codes + lane));
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  // If the routing is ready, the first weights are loaded while the previous kernel still runs.
  if (!p.routes_ready) pdl_wait();
  const int work_id = first_work_id(p);
  count_m_tiles(p, s, lane);
  __syncthreads();
  if (warp < 4) {  // The producers give their registers to the consumers.
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(STRIPS_PER_WARP == 2 ? 56 : 64));
    if (warp == 0) schedule_tiles(p, s, work_id, lane);
    else gather_activations(p, s, threadIdx.x - 32);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(STRIPS_PER_WARP == 2 ? 224 : 104));
    consume(p, s, warp - 4, lane);
  }
}
