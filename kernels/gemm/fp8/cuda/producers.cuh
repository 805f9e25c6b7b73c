// The producers, which fill the pipeline's stages with 128 columns of K each: warp 0 loads weights
// by TMA, and warps 1 to 3 gather quantized activations and their scales by cp.async.
#pragma once

#include "fused_up_down.cuh"

// A stage has the activations' scales after the weights: float [BLOCKS][128 tokens].
static_assert(MAX_BLOCK_M <= 128 && WEIGHT_BYTES + 512 * BLOCKS <= X_OFFSET);

INLINE void tma_load(u32 to, const TensorMap& map, int word, int strip, u64& full, u64 policy) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
               ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;"
               ::"r"(to), "l"(&map), "r"(word), "r"(strip), "r"(smem_address(&full)), "l"(policy)
               : "memory");
}

// Loads 16 strips, for the tiles of K from `k_tile` to `end`. A TMA box is at most 256 words wide,
// so the codes come as two boxes of 64 columns. Columns past K are filled with zeros.
INLINE void load_weights(const KernelParams& p, const GemmParams& g, SharedStorage& s,
                         PipelineState& stage, int strip, int k_tile, int end, bool read_once) {
  u64 normal, evict_first;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(evict_first));
  for (; k_tile < end; ++k_tile, stage.advance(p.num_stages)) {
    mbarrier_wait(s.empty[stage.index], stage.phase ^ 1);
    u32 elected;
    asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p;}"
                 : "=r"(elected));
    if (!elected) continue;
    u64& full = s.full[stage.index];
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                 ::"r"(smem_address(&full)), "n"(WEIGHT_BYTES) : "memory");
    const u32 to = stage_address(p, s, stage), group = k_tile >> g.group_shift;
    UNROLL for (int half = 0; half < 2; ++half)
      tma_load(to + half * CODE_BYTES / 2, g.codes, 512 * k_tile + 256 * half, strip, full,
               read_once ? evict_first : normal);
    if (SCALE_WORDS) tma_load(to + CODE_BYTES, g.scales, SCALE_WORDS * group, strip, full, normal);
  }
}

// If row < rows, copies SIZE bytes from `base` plus `line` cache lines.
template <int SIZE> INLINE void cp_async_if(int row, int rows, u32 to, u64 base, u32 line) {
#define COPY(cache)                                                                    \
  asm volatile("{.reg .pred p; .reg .b64 from; setp.lt.s32 p, %3, %4;"                 \
               "mad.wide.u32 from, %2, 128, %1;"                                       \
               "@p cp.async." cache ".shared.global [%0], [from], %5;}"                \
               ::"r"(to), "l"(base), "r"(line), "r"(row), "r"(rows), "n"(SIZE) : "memory")
  if constexpr (SIZE == 16) COPY("cg");
  else COPY("ca");
#undef COPY
}

// Where a token's scale lies. Of each 16 tokens, a consumer thread finds its four side by side.
INLINE u32 x_scale_offset(int token) {
  return WEIGHT_BYTES + 4 * (token / 16 * 16 + token % 8 / 2 * 4 + token / 8 % 2 * 2 + token % 2);
}

// The loop of warps 1 to 3. Their 96 threads copy 12 rows of 8 chunks in each pass, and each thread
// the scales of up to two tokens. Padding rows keep old bytes: their sums are never stored.
INLINE void gather_activations(const KernelParams& p, SharedStorage& s, u32 thread) {
  constexpr int PASSES = (MAX_BLOCK_M + 11) / 12, SCALE_PASSES = (MAX_BLOCK_M + 95) / 96;
  const int row = thread / 8, chunk = thread % 8;
  pdl_wait();
  asm volatile("griddepcontrol.launch_dependents;");
  PipelineState stage;
  int num_ready = 0;
  for (PipelineState work;; work.advance(WORK_STAGES)) {
    mbarrier_wait(s.work_full[work.index], work.phase);
    const WorkTile& tile = s.work[work.index];
    const int count = warp_uniform(tile.count), left = keep(count - row);
    if (!count) break;
    const GemmParams& g = p.gemms[is_down(tile)];
    if (is_down(tile)) wait_for_up(p, s, warp_uniform(tile.expert), num_ready);
    auto line_of = [&](int token) {
      return token < count ? __umulhi(2 * tile.routes[token], g.route_to_row) * (g.x_stride / 128)
                           : 0;
    };
    u32 lines[PASSES], scale_lines[SCALE_PASSES];
    UNROLL for (int i = 0; i < PASSES; ++i) lines[i] = line_of(12 * i + row);
    UNROLL for (int i = 0; i < SCALE_PASSES; ++i) scale_lines[i] = line_of(96 * i + thread);
    const u32 to_row = keep(x_offset(row, chunk)), to_scale = keep(x_scale_offset(thread));
    for (int k_tile = 0; k_tile < g.k_tiles; ++k_tile, stage.advance(p.num_stages)) {
      const u32 base = stage_address(p, s, stage), to[] = {base + to_row, base + (to_row ^ 64)};
      const u64 codes = u64(g.x) + (128 * k_tile + 16 * chunk);
      const u64 scales = u64(g.x) + (128 * g.k_tiles + 4 * BLOCKS * k_tile);
      mbarrier_wait(s.empty[stage.index], stage.phase ^ 1);
      UNROLL for (int i = 0; i < SCALE_PASSES; ++i)
        UNROLL for (int block = 0; block < BLOCKS; ++block)
          cp_async_if<4>(96 * i + thread, count, base + to_scale + 4 * 96 * i + 512 * block,
                         scales + 4 * block, scale_lines[i]);
      UNROLL for (int i = 0; i < PASSES; ++i) {
        if (i == 2 && 12 * i >= count) break;
        cp_async_if<16>(12 * i, left, to[i % 2] + 12 * 128 * i, codes, lines[i]);
      }
      asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];"
                   ::"r"(smem_address(s.full + stage.index)) : "memory");
    }
  }
  if (is_fused(p)) reset_counters_if_last(p);
  asm volatile("cp.async.wait_all;" ::: "memory");
}
