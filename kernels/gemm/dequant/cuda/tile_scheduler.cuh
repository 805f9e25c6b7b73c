// The dynamic tile scheduler, in warp 0. It claims work ids from a global atomic counter, publishes
// their work tiles to the other warps, and issues the loads of their weights.
#pragma once

#include "producers.cuh"
#include "work_tiles.cuh"

INLINE void schedule_tiles(const KernelParams& p, SharedStorage& s, int work_id, int lane) {
  const int chunk_end =
      warp_inclusive_scan(32 * lane < p.num_experts ? s.tile_ends[32 * lane + 31] : 0, lane);
  const int m_tiles = __shfl_sync(FULL_MASK, chunk_end, 31);
  // The work tiles of the only GEMM, or of up, come first, and then those of a fused down.
  const int num_first = m_tiles * work_per_m_tile(p.gemms[0]);
  const int num_down = is_fused(p) ? m_tiles * work_per_m_tile(p.gemms[1]) : 0;
  // The counter's atomic takes longer than loading a tile with a short K, so one atomic then claims
  // two tiles: work id `num_first + i` stands for down's tiles 2 i and 2 i + 1.
  const bool claim_two = p.gemms[1].k_tiles <= 4 && num_down >= 8 * gridDim.x;
  PipelineState work, stage, previous;
  // `must_signal` says that the previous tile was one of up, and has not been signalled yet.
  for (bool claimed = true, must_signal = false;; previous = work, work.advance(WORK_STAGES)) {
    work_id = warp_uniform(work_id);
    if (claimed && claim_two && work_id > num_first) work_id += work_id - num_first;
    if (work_id >= num_first + num_down) {
      mbarrier_wait(s.work_empty[work.index], work.phase ^ 1);
      publish_tile(p, s, work, {}, lane);
      if (must_signal) signal_up_tile(p, s, previous, lane);
      return;
    }
    const bool down = MAY_FUSE && work_id >= num_first;
    const TileCoord coord = locate_tile(p, s, down, work_id - down * num_first, chunk_end, lane);
    mbarrier_wait(s.work_empty[work.index], work.phase ^ 1);
    publish_tile(p, s, work, coord, lane);

    const GemmParams& g = p.gemms[down];
    const int strip = warp_uniform(coord.expert * g.num_strips + 16 * coord.n_tile);
    const bool read_once = warp_uniform(coord.m_tiles == 1);
    const int start = warp_uniform(coord.k_split * g.k_tiles), end = start + g.k_tiles;
    // A tile of down may depend on the previous tile. Until that is signalled no stage is consumed,
    // so loading more than the pipeline holds would deadlock.
    const int ahead = down && must_signal ? min(start + p.num_stages, end) : end;
    load_weights(p, g, s, stage, strip, start, ahead, read_once);
    if (ahead < end) {
      signal_up_tile(p, s, previous, lane), must_signal = false;
      load_weights(p, g, s, stage, strip, ahead, end, read_once);
    }
    pdl_wait();
    claimed = !(claim_two && down && claimed);
    if (!claimed) ++work_id;
    else if (lane == 0) work_id = claim_work_id(p, num_first);
    if (must_signal) signal_up_tile(p, s, previous, lane);
    must_signal = is_fused(p) && !down;
  }
}
