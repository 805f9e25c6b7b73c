// Numbers and claims the work tiles of a batch, and maps a number to its expert, rows and routes.
#pragma once

#include "pipeline.cuh"

INLINE bool sorts_routes(const KernelParams& p) {
  return MAY_FUSE && STRIPS_PER_WARP == 1 && p.topk_ids;
}

INLINE int warp_inclusive_scan(int x, int lane) {
  UNROLL for (int d = 1; d < 32; d *= 2) {
    const int below = __shfl_up_sync(FULL_MASK, x, d);
    if (lane >= d) x += below;
  }
  return x;
}

// A counting sort with one thread for each route, which saves a small batch the launch of
// `moe_sort`. Blocks may order an expert's routes differently. That does no harm, since they all
// fit one work tile: see `needs_sorting` in sm90_persistent_gemm.py.
INLINE void sort_routes(const KernelParams& p, SharedStorage& s) {
  static_assert(STRIPS_PER_WARP == 2 || MAX_UNSORTED <= 128 + 32 * CONSUMER_WARPS);
  int expert = threadIdx.x < p.num_routes ? __ldcg(p.topk_ids + threadIdx.x) : -1;
  for (int e = threadIdx.x; e < p.num_experts; e += blockDim.x) s.counts[e] = 0;
  if (threadIdx.x == 0) s.num_sorted = 0;
  __syncthreads();
  if (p.expert_map && expert >= 0) expert = p.expert_map[expert];
  const int rank = u32(expert) < p.num_experts ? atomicAdd(s.counts + expert, 1) : -1;
  __syncthreads();
  if (rank == 0) s.route_starts[expert] = atomicAdd(&s.num_sorted, s.counts[expert]);
  __syncthreads();
  if (rank >= 0) s.sorted_routes[s.route_starts[expert] + rank] = threadIdx.x;
}

// Fills `counts` and `tile_ends`. All warps take part, since no load can start before this ends.
INLINE void count_m_tiles(const KernelParams& p, SharedStorage& s, int lane) {
  if (sorts_routes(p)) sort_routes(p, s);
  for (int e = threadIdx.x; e - lane < p.num_experts; e += blockDim.x) {
    if (e >= p.num_experts) s.counts[e] = 0;
    else if (!sorts_routes(p))
      s.counts[e] = p.expert_counts ? __ldcg(p.expert_counts + e) : p.num_tokens;
    s.tile_ends[e] = warp_inclusive_scan(ceil_div(s.counts[e], p.block_m), lane);
  }
}

// In a fused launch, blocks wait for each other's tiles. A block that is not yet resident must
// therefore own none, so even the first work id is claimed from the counter.
INLINE int first_work_id(const KernelParams& p) {
  return is_fused(p) && threadIdx.x == 0 ? atomicInc(&p.counters->next_work_id, FULL_MASK)
                                         : blockIdx.x;
}

// An unfused launch claims once after each tile, so the last claim wraps the counter to zero.
INLINE int claim_work_id(const KernelParams& p, int num_tiles) {
  const u32 claimed = atomicInc(&p.counters->next_work_id, is_fused(p) ? FULL_MASK : num_tiles - 1);
  return is_fused(p) ? claimed : gridDim.x + claimed;
}

// A work tile has its expert's routes from `first` to `first + count`. The expert has `m_tiles`.
struct TileCoord { int is_down, expert, n_tile, k_split, first, count, m_tiles; };

INLINE int work_per_m_tile(const GemmParams& g) { return ceil_div(g.num_strips, 16) * g.k_splits; }

// Locates work tile `index` of one GEMM, by two warp-wide searches: over chunks of 32 experts, and
// then within the chunk. In lane i, `chunk_end` counts the tiles of M of the first i + 1 chunks.
INLINE TileCoord locate_tile(const KernelParams& p, SharedStorage& s, bool down, int index,
                             int chunk_end, int lane) {
  const GemmParams& g = p.gemms[down];
  const int per_m_tile = work_per_m_tile(g), work_end = chunk_end * per_m_tile;
  const int chunk = __popc(__ballot_sync(FULL_MASK, work_end <= index));
  if (chunk) index -= __shfl_sync(FULL_MASK, work_end, chunk - 1);
  const int before =
      __popc(__ballot_sync(FULL_MASK, s.tile_ends[32 * chunk + lane] * per_m_tile <= index));
  const int expert = 32 * chunk + before, routes = s.counts[expert];
  const int start = before ? s.tile_ends[expert - 1] : 0, m_tiles = s.tile_ends[expert] - start;
  const u32 within = index - start * per_m_tile;
  TileCoord c = {down, expert, int(within), 0, 0, routes, m_tiles};
  if (m_tiles > 1) {
    // Grouped ordering: group_m tiles of M read the same weights together, so that L2 serves all
    // but one.
    const u32 first_m = within / (g.group_m * per_m_tile) * g.group_m;
    const u32 group_size = min(m_tiles - first_m, g.group_m);
    const u32 in_group = within - first_m * per_m_tile;
    // An expert's routes are spread evenly over its tiles, in units of M_UNIT.
    const u32 m_tile = first_m + in_group % group_size, units = ceil_div(routes, M_UNIT);
    const u32 each = units / m_tiles, extra = units % m_tiles;
    c.n_tile = in_group / group_size, c.first = (m_tile * each + min(m_tile, extra)) * M_UNIT;
    c.count = min(int(each + (m_tile < extra)) * M_UNIT, routes - c.first);
  }
  if (down && g.k_splits > 1) c.k_split = c.n_tile % u32(g.k_splits), c.n_tile /= u32(g.k_splits);
  return c;
}

// Writes a work tile and its routes into the pipeline, for the other warps.
INLINE void publish_tile(const KernelParams& p, SharedStorage& s, PipelineState work,
                         const TileCoord& c, int lane) {
  WorkTile& tile = s.work[work.index];
  tile.is_down = c.is_down, tile.expert = c.expert, tile.count = c.count;
  tile.n_tile = c.n_tile, tile.k_split = c.k_split;
  for (int i = lane; i < c.count; i += 32) {
    if (sorts_routes(p)) tile.routes[i] = s.sorted_routes[s.route_starts[c.expert] + c.first + i];
    else if (!p.sorted_routes) tile.routes[i] = c.first + i;
    else asm volatile("cp.async.ca.shared.global [%0], [%1], 4;"
                      ::"r"(smem_address(tile.routes + i)),
                      "l"(p.sorted_routes + u64(c.expert) * p.num_tokens + c.first + i) : "memory");
  }
  asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];"
               ::"r"(smem_address(s.work_full + work.index)) : "memory");
  mbarrier_arrive(s.work_full[work.index], true);
}
