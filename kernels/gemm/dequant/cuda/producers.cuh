// The producers, which fill the pipeline's stages: warp 0 loads weights by TMA, and warps 1 to 3
// gather activations by cp.async.
#pragma once

#include "fused_up_down.cuh"

INLINE void tma_load(u32 to, const TensorMap& map, int word, int strip, u64& full, u64 policy) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
               ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;"
               ::"r"(to), "l"(&map), "r"(word), "r"(strip), "r"(smem_address(&full)), "l"(policy)
               : "memory");
}

// Loads 16 strips, for the tiles of K from `k_tile` to `end`. Codes that no other work tile reads
// are the first to be evicted from L2.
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
    tma_load(to, g.codes, 64 * CODE_UNITS * k_tile, strip, full, read_once ? evict_first : normal);
    if (SCALE_WORDS) tma_load(to + CODE_BYTES, g.scales, SCALE_WORDS * group, strip, full, normal);
    if (HAS_ZEROS) tma_load(to + CODE_BYTES + SCALE_BYTES, g.zeros, 8 * group, strip, full, normal);
  }
}

// If row < rows, copies 16 bytes, of which those past `size` are zeros. The comparison is inside
// the asm, because the compiler would otherwise keep all results, in more predicates than exist.
INLINE void cp_async_if(int row, int rows, u32 to, u64 from, int size) {
  asm volatile("{.reg .pred p; setp.lt.s32 p, %3, %4;"
               "@p cp.async.cg.shared.global [%0], [%1], 16, %2;}"
               ::"r"(to), "l"(from), "r"(size), "r"(row), "r"(rows) : "memory");
}

// The loop of warps 1 to 3. Their 96 threads copy 12 rows of 8 chunks in each pass.
INLINE void gather_activations(const KernelParams& p, SharedStorage& s, u32 thread) {
  constexpr int PASSES = (MAX_BLOCK_M + 11) / 12;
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
    const char* x = g.x + 128 * tile.k_split * g.k_tiles + 16 * chunk;
    u64 sources[PASSES];
    UNROLL for (int i = 0; i < PASSES; ++i) {
      const u32 x_row = 12 * i < left ? __umulhi(2 * tile.routes[12 * i + row], g.route_to_row) : 0;
      sources[i] = u64(x) + u64(x_row) * g.x_stride;
    }
    // Padding rows are zeroed, which draws the least power. Their accumulators are never stored.
    const u32 padding = keep(row < -u32(count) % M_UNIT ? x_offset(count + row, chunk) : 0);
    const u32 to_row = keep(x_offset(row, chunk));
    // cp.async is slow to read its address registers, so they change only every fourth tile of K.
    for (int k_tile = 0; k_tile < g.k_tiles; k_tile += 4) {
      UNROLL for (int ahead = 0; ahead < 4; ++ahead, stage.advance(p.num_stages)) {
        if (ahead > 0 && k_tile + ahead == g.k_tiles) break;
        const u32 base = stage_address(p, s, stage), to[] = {base + to_row, base + (to_row ^ 64)};
        mbarrier_wait(s.empty[stage.index], stage.phase ^ 1);
        cp_async_if(0, padding, base + padding, sources[0], 0);
        UNROLL for (int i = 0; i < PASSES; ++i) {
          if ((i == 2 || i == 8) && 12 * i >= count) break;
          cp_async_if(12 * i, left, to[i % 2] + 12 * 128 * i, sources[i] + 128 * ahead, 16);
        }
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];"
                     ::"r"(smem_address(s.full + stage.index)) : "memory");
      }
      UNROLL for (u64& source : sources) asm volatile("add.u64 %0, %0, 512;" : "+l"(source));
    }
  }
  if (is_fused(p)) reset_counters_if_last(p);
  asm volatile("cp.async.wait_all;" ::: "memory");
}
