// Split-KV decode attention for small batches, with QK norm, RoPE and the cache write.
//
// Each sequence has a run of RUN_LEN new tokens: one, or the drafts that a step verifies. They attend
// to its cached keys and, as far as each one's `seq_lens` reaches, to each other.
// A block takes one split of one sequence's KV tiles, for ROWS rows of one KV head. Its warps take
// the tiles in turn, and meet only twice: when the queries are staged, and to merge their results.
//
// With few sequences, the time goes to chains of dependent loads. So a block finds its work and fills
// its pipeline before the PDL wait, and the kernel just before this one must not write the cache.
//
// On an H100, these lost or gained nothing: prefetching later tiles into L2, letting the next kernel
// start only after the main loop, and padding the tiles instead of swizzling them.
#include "mainloop.cuh"
#include "merge.cuh"

struct Shared {
  union alignas(128) {
    char ring[STAGES][TILE_BYTES];
    WarpResult result;
  } warps[WARPS];
  char new_tile[TILE_BYTES];
  u16 queries[ROWS][QUERY_PITCH];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// The rows past the step's tokens get probabilities of zero, which must not meet a NaN.
INLINE void clear_unused_values(Shared& s) {
  constexpr int USED = NewTokens::WARP_TOKENS * WARPS, CHUNKS = (TILE_KEYS - USED) * KEY_BYTES / 16;
  uint4* unused = (uint4*)(s.new_tile + (TILE_KEYS + USED) * KEY_BYTES);
  UNROLL for (int first = 0; first < CHUNKS; first += THREADS)
    if (first + threadIdx.x < CHUNKS) unused[first + threadIdx.x] = {};
}

INLINE Piece merge_warps(const Shared& s, u32 index) {
  const u32 row = index / ROW_PIECES;
  Piece parts[WARPS];
  UNROLL for (int warp = 0; warp < WARPS; ++warp) {
    const WarpResult& result = s.warps[warp].result;
    const float2 stats = result.stats[row];
    parts[warp] = {((const float4*)result.values[row])[index % ROW_PIECES], stats.x, stats.y};
  }
  return sum_of(parts, max_of(parts));
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
sm90_decode(const __grid_constant__ DecodeParams p) {
  extern __shared__ __align__(128) uint4 shared_memory[];
  Shared& s = *reinterpret_cast<Shared*>(shared_memory);
  const Work work = find_work(p);
  if (work.run >= p.num_runs) return;
  const Context context(work.length);
  const int begin = context.first_tile + u32(context.num_tiles * work.split) / work.num_splits;
  const int end = context.first_tile + u32(context.num_tiles * (work.split + 1)) / work.num_splits;

  const u32 ring = smem_address(s.warps[work.warp].ring);
  TileLoader loader{p, context, p.page_table + i64(work.table_row) * p.row_stride,
                    p.cache + work.kv_head * HEAD_BYTES, begin + work.warp, min(end, context.new_tile)};
  loader.load_pages();
  const float k_scale = IS_FP8 ? p.cache_scales[work.kv_head] : 1;
  const float v_scale = IS_FP8 ? p.cache_scales[KV_HEADS + work.kv_head] : 1;
  NewTokens tokens{work};
  tokens.prepare(p);
  const CacheWriter writer(p, work);
  _Pragma("unroll 1") for (int stage = 0; stage < STAGES; ++stage)
    loader.load_next(ring + stage * TILE_BYTES);
  OnlineSoftmax softmax;
  softmax.init(p, work, context);
  clear_unused_values(s);
  const Slice slice(work);

  pdl_wait();
  pdl_launch_dependents();
  tokens.stage(p, k_scale, v_scale, s.queries, s.new_tile);
  __syncthreads();

  int stage = 0;
  _Pragma("unroll 1") for (int tile = begin + work.warp; tile < end; tile += WARPS) {
    const u32 buffer = ring + stage * TILE_BYTES;
    const bool is_new = tile == context.new_tile;
    wait_for_copies<STAGES - 1>();
    __syncwarp();
    softmax.update(smem_address(s.queries), is_new ? smem_address(s.new_tile) : buffer,
                   is_new ? 0 : tile * TILE_KEYS - context.num_cached, is_new ? RUN_LEN : 0,
                   p.scale * k_scale);
    __syncwarp();
    loader.load_next(buffer);
    stage = stage + 1 < STAGES ? stage + 1 : 0;
  }
  softmax.store(s.warps[work.warp].result);
  __syncthreads();

  _Pragma("unroll 1") for (u32 index = threadIdx.x; index < PIECES; index += THREADS) {
    if (!work.has(index / ROW_PIECES)) continue;
    const Piece piece = merge_warps(s, index);
    if (work.num_splits == 1) store_output(p, work, index, piece, v_scale);
    else publish(p, work, index, piece);
  }
  if (work.num_splits > 1) merge_splits(p, work, slice, v_scale);
  writer.write(p, work, s.new_tile);
}
