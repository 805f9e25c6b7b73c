// Synchronization between blocks in a fused launch: an expert's down projection waits for its up
// projection, and the last warp to exit resets the counters.
#pragma once

#include "activation.cuh"
#include "pipeline.cuh"

// Waits until a work tile of up is stored, and adds its 16-byte chunks to its expert's counter.
INLINE void signal_up_tile(const KernelParams& p, SharedStorage& s, PipelineState work, int lane) {
  mbarrier_wait(s.work_empty[work.index], work.phase);
  const WorkTile& tile = s.work[work.index];
  constexpr int CHUNKS = GATED<ACTIVATION> ? 16 : 32;
  const int chunks = min(CHUNKS, p.gemms[0].n / 8 - CHUNKS * tile.n_tile);
  if (lane == 0)
    asm volatile("red.release.gpu.global.add.u32 [%0], %1;"
                 ::"l"(p.counters->up_chunks + tile.expert), "r"(tile.count * chunks) : "memory");
  __syncwarp();
}

// Spins until the expert's up projection is complete. The first `num_ready` experts are known to
// be, and each poll reads the next 32 counters.
INLINE void wait_for_up(const KernelParams& p, SharedStorage& s, int expert, int& num_ready) {
  while (num_ready <= expert) {
    const int e = min(num_ready + int(threadIdx.x % 32), p.num_experts - 1);
    u32 chunks;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"
                 : "=r"(chunks) : "l"(p.counters->up_chunks + e) : "memory");
    const u32 complete = __ballot_sync(FULL_MASK, chunks == u32(s.counts[e]) * (p.gemms[0].n / 8));
    __syncwarp();
    num_ready += __clz(__brev(~complete));
  }
}

// Each of the three activation producers of each block calls this as it exits. When the last one
// does, every work id has been claimed, and every signal has been seen by a tile that needed it.
INLINE void reset_counters_if_last(const KernelParams& p) {
  const u32 lane = threadIdx.x % 32, last = 3 * gridDim.x - 1;
  u32 earlier = 0;
  if (lane == 0)
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier) : "l"(&p.counters->exited_warps), "r"(last) : "memory");
  if (warp_uniform(earlier) != last) return;
  __syncwarp();
  p.counters->next_work_id = 0;
  for (int e = lane; e < p.num_experts; e += 32) p.counters->up_chunks[e] = 0;
}
