// Shared memory, and the two mbarrier pipelines in it: one of work tiles, and one of stages that
// each hold the weights and activations for 64 columns of K.
#pragma once

#include "params.cuh"
#include "unpack.cuh"

constexpr int CONSUMER_WARPS = 16 / STRIPS_PER_WARP;
constexpr int WORK_STAGES = 4;  // work tiles that are scheduled and not yet finished

// A stage holds the codes, scales and zero points of 16 strips, and from X_OFFSET the activations.
constexpr int CODE_BYTES = 16 * 256 * CODE_UNITS, SCALE_BYTES = 16 * 4 * SCALE_WORDS;
constexpr int ZERO_BYTES = 16 * 32 * HAS_ZEROS;
constexpr int WEIGHT_BYTES = CODE_BYTES + SCALE_BYTES + ZERO_BYTES;
static_assert(WEIGHT_BYTES <= X_OFFSET && X_OFFSET % 1024 == 0);

// 256 rows of one expert's weight, times `count` of its routes, over one split of K.
struct WorkTile {
  int is_down, expert, n_tile, k_split, count;  // A count of 0 tells the warps to exit.
  int routes[MAX_BLOCK_M];
};

// The stages follow this struct, from STAGES_OFFSET.
struct SharedStorage {
  uint4 epilogue[CONSUMER_WARPS][32];
  u64 full[MAX_STAGES], empty[MAX_STAGES];
  // A work tile is published; the first consumer warpgroup has stored it; all consumers have.
  u64 work_full[WORK_STAGES], first_stored[WORK_STAGES], work_empty[WORK_STAGES];
  WorkTile work[WORK_STAGES];
  // Each expert's number of routes, and the inclusive scan of tiles of M within each 32 experts.
  int counts[MAX_EXPERTS], tile_ends[MAX_EXPERTS];
  // For routes that the kernel sorts itself: the list, and each expert's offset in it.
  short sorted_routes[MAX_UNSORTED], route_starts[MAX_EXPERTS];
  int num_sorted;
};
static_assert(sizeof(SharedStorage) <= STAGES_OFFSET && STAGES_OFFSET % 1024 == 0);

INLINE void mbarrier_init(u64& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(smem_address(&barrier)), "r"(arrivals));
}

INLINE void mbarrier_arrive(u64& barrier, bool condition) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared.b64 _, [%0];}"
               ::"r"(smem_address(&barrier)), "r"(u32(condition)) : "memory");
}

// On a fresh barrier, a wait for phase 1 returns at once. Producers start that way.
INLINE void mbarrier_wait(u64& barrier, int phase) {
  asm volatile("{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared.b64 p, [%0], %1;"
               "@!p bra AGAIN;}" ::"r"(smem_address(&barrier)), "r"(phase) : "memory");
}

// A position in a pipeline. Each role keeps its own, and all pass the stages in the same order.
struct PipelineState {
  int index = 0, phase = 0;
  INLINE void advance(int num_stages) {
    if (++index == num_stages) index = 0, phase ^= 1;
  }
};

INLINE bool is_down(const WorkTile& tile) { return MAY_FUSE && warp_uniform(tile.is_down); }

INLINE int stage_bytes(const KernelParams& p) { return X_OFFSET + 128 * p.block_m; }

INLINE u32 stage_address(const KernelParams& p, SharedStorage& s, PipelineState stage) {
  return smem_address(&s) + STAGES_OFFSET + stage.index * stage_bytes(p);
}

// Where a 16-byte chunk of activations lies in a stage. Rows have WGMMA's 128-byte swizzle.
INLINE u32 x_offset(int row, int chunk) { return X_OFFSET + 128 * row + 16 * (chunk ^ row % 8); }
