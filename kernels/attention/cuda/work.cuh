// Finds a block's work from the sequences' lengths, so that the grid depends on shapes alone.
#pragma once

#include "common.cuh"

// The KV tiles of a sequence. Tile i holds the cached keys from position 16 i on. The step's own
// keys make one more tile, `new_tile`. A padding sequence has no tiles.
struct Context {
  int num_cached, first_key, first_tile, new_tile, num_tiles;

  INLINE explicit Context(int length) {
    num_cached = max(length - RUN_LEN, 0);
    first_key = WINDOW ? max(num_cached + 1 - WINDOW, 0) : 0;
    first_tile = u32(first_key) / TILE_KEYS;
    new_tile = ceil_div(num_cached, TILE_KEYS);
    num_tiles = length > 0 ? new_tile + 1 - first_tile : 0;
  }
};

// Merging splits takes about a microsecond, which a short context does not win back.
constexpr int MAX_UNSPLIT_TILES = 16, MIN_SPLIT_TILES = 8;

struct Work {
  int warp;
  int run, length, table_row;
  int kv_head, first_row;
  int split, num_splits;
  int first_partial;  // the place of split 0's partial result, with the other splits' after it

  INLINE int token(u32 row) const { return RUN_LEN == 1 ? 0 : (first_row + row) / GROUP; }
  INLINE int head(u32 row) const { return kv_head * GROUP - HEAD_OFFSET + (first_row + row) % GROUP; }
  // Whether the row exists, and this rank holds its head.
  INLINE bool has(u32 row) const {
    const bool exists = RUN_LEN * GROUP % ROWS == 0 || first_row + row < RUN_LEN * GROUP;
    return exists && (HEADS == KV_HEADS * GROUP || u32(head(row)) < HEADS);
  }
};

// Runs share `split_budget` in proportion to their tiles, and lane i works out run i's share. With
// more runs than lanes, none is split. A block without work gets a run that does not exist.
INLINE Work find_work(const DecodeParams& p) {
  auto last_token = [](int run) { return (run + 1) * RUN_LEN - 1; };
  Work work;
  work.warp = __shfl_sync(FULL_MASK, threadIdx.x / 32, 0);  // The compiler then knows it is uniform.
  int head_block;
  if (p.num_runs > 32) {
    work.run = blockIdx.x / HEAD_BLOCKS, head_block = blockIdx.x % HEAD_BLOCKS;
    work.length = p.seq_lens[last_token(work.run)], work.table_row = p.rows[last_token(work.run)];
    work.split = work.first_partial = 0, work.num_splits = 1;
  } else {
    const int lane = lane_id();
    const bool is_run = lane < p.num_runs;
    const int length = is_run ? p.seq_lens[last_token(lane)] : 0;
    const int table_row = is_run ? p.rows[last_token(lane)] : 0;
    const u32 tiles = Context(length).num_tiles;
    const int share = tiles * p.split_budget / max(__reduce_add_sync(FULL_MASK, tiles), 1u);
    const int useful = tiles > MAX_UNSPLIT_TILES ? ceil_div(tiles, MIN_SPLIT_TILES) : 1;
    const int splits = is_run ? max(min(share, useful), 1) : 0;
    int end = splits;
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
      const int earlier = __shfl_up_sync(FULL_MASK, end, distance);
      if (lane >= distance) end += earlier;
    }
    const bool is_before = end * HEAD_BLOCKS <= blockIdx.x;
    work.run = __popc(__ballot_sync(FULL_MASK, is_before));
    work.length = __shfl_sync(FULL_MASK, length, work.run);
    work.table_row = __shfl_sync(FULL_MASK, table_row, work.run);
    work.num_splits = __shfl_sync(FULL_MASK, splits, work.run);
    const u32 index = blockIdx.x - HEAD_BLOCKS * __reduce_add_sync(FULL_MASK, is_before * splits);
    head_block = index / work.num_splits, work.split = index - head_block * work.num_splits;
    const int partials_before = __reduce_add_sync(FULL_MASK, (is_before && splits > 1) * splits);
    work.first_partial = HEAD_BLOCKS * partials_before + head_block * work.num_splits;
  }
  work.kv_head = u32(head_block) / ROW_BLOCKS, work.first_row = u32(head_block) % ROW_BLOCKS * ROWS;
  return work;
}
