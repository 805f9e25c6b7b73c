// The dynamic tile scheduler, in warp 0. It claims work ids from a global atomic counter, publishes
// their work tiles to the other warps, and issues the loads of their weights.
//
// A tile takes half as long as with 16-bit MMAs, so this scheduler works one tile ahead.
#pragma once

#include "producers.cuh"
#include "work_tiles.cuh"

// The weights of a work tile. After the last tile, `strip` is -1.
struct TileWeights { int strip; bool down, read_once; };

INLINE void schedule_tiles(const KernelParams& p, SharedStorage& s, int work_id, int lane) {
  const int chunk_end =
      warp_inclusive_scan(32 * lane < p.num_experts ? s.tile_ends[32 * lane + 31] : 0, lane);
  const int m_tiles = warp_uniform(__shfl_sync(FULL_MASK, chunk_end, 31));
  // The work tiles of the only GEMM, or of up, come first, and then those of a fused down.
  const int num_first = m_tiles * work_per_m_tile(p.gemms[0]);
  const int num_down = is_fused(p) ? m_tiles * work_per_m_tile(p.gemms[1]) : 0;
  PipelineState work, stage;
  // Publishes the work tile of lane 0's `work_id`, and returns where its weights are.
  auto publish = [&]() -> TileWeights {
    const int index = warp_uniform(work_id);
    const bool down = MAY_FUSE && index >= num_first;
    TileCoord coord = {};
    if (index < num_first + num_down)
      coord = locate_tile(p, s, down, index - down * num_first, chunk_end, lane);
    mbarrier_wait(s.work_empty[work.index], work.phase ^ 1);
    publish_tile(p, s, work, coord, lane);
    const int strip = coord.expert * p.gemms[down].num_strips + 16 * coord.n_tile;
    return {warp_uniform(coord.count ? strip : -1), down, bool(warp_uniform(coord.m_tiles == 1))};
  };
  PipelineState previous;
  bool must_signal = false;  // whether the previous tile is one of up, and not yet signalled
  for (TileWeights tile = publish(); tile.strip >= 0;) {
    const GemmParams& g = p.gemms[tile.down];
    // Once the pipeline is full, this warp is idle during the previous tile's epilogue. It then
    // prepares the next tile, which takes an atomic and a load. It must also signal the previous
    // one before it loads more: a tile of down may consume no stage until then.
    const int ahead = min(p.num_stages, g.k_tiles);
    load_weights(p, g, s, stage, tile.strip, 0, ahead, tile.read_once);
    pdl_wait();
    if (lane == 0) work_id = claim_work_id(p, num_first);
    const PipelineState current = work;
    work.advance(WORK_STAGES);
    const TileWeights next = publish();
    if (must_signal) signal_up_tile(p, s, previous, lane);
    load_weights(p, g, s, stage, tile.strip, ahead, g.k_tiles, tile.read_once);
    must_signal = is_fused(p) && !tile.down, previous = current, tile = next;
  }
  if (must_signal) signal_up_tile(p, s, previous, lane);
}
