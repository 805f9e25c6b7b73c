// One warp's pass over its KV tiles: their pipelined loads, and the online softmax.
#pragma once

#include "new_tokens.cuh"

// Loads every WARPS-th cached tile of a split into a ring of STAGES buffers, which is the warp's own.
struct TileLoader {
  const DecodeParams& p;
  const Context& context;
  const int* table;
  const char* head;  // the KV head's keys in page 0
  int tile, end_tile;
  int count = 0, pages = 0;  // Lane i has the page of the i-th of 32 tiles.

  static constexpr bool ONE_PAGE = PAGE_SIZE >= TILE_KEYS;  // Otherwise each key looks its page up.

  INLINE void load_pages() {
    const int ahead = tile + WARPS * lane_id();
    if (ONE_PAGE && ahead < end_tile) pages = table[u32(ahead) * TILE_KEYS / PAGE_SIZE];
  }

  // Keys outside the context may hold NaN or have no page, and become zeros.
  INLINE void load_next(u32 buffer) {
    constexpr int WARP_BYTES = 32 * 16;  // A longer key takes several copies.
    constexpr int KEY_LANES = KEY_BYTES < WARP_BYTES ? KEY_BYTES / 16 : 32, PASS_KEYS = 32 / KEY_LANES;
    if (tile < end_tile) {
      const int lane = lane_id();
      const int tile_page = __shfl_sync(FULL_MASK, pages, count);
      const u32 first = tile * TILE_KEYS;
      const char* start = head + tile_page * p.page_stride + first % PAGE_SIZE * KEY_BYTES + 16 * lane;
      asm("" : "+l"(start));  // The copies then add constant offsets to one register.
      buffer += tile_offset(lane / KEY_LANES, lane % KEY_LANES * 16);
      UNROLL for (int i = 0; i < TILE_KEYS; i += PASS_KEYS) {
        const u32 key = first + i + lane / KEY_LANES;
        const bool is_real = key >= context.first_key && key < context.num_cached;
        const char* from = start + i * KEY_BYTES;
        if (!ONE_PAGE)
          from = head + (is_real ? table[key / PAGE_SIZE] : 0) * p.page_stride +
                 key % PAGE_SIZE * KEY_BYTES + lane % KEY_LANES * 16;
        const u32 to = (buffer ^ swizzle(i)) + i * KEY_BYTES;
        UNROLL for (int at = 0; at < KEY_BYTES; at += WARP_BYTES) {
          copy_async(to + at, from + at, is_real);
          copy_async(to + at + TILE_KEYS * KEY_BYTES, from + at + KV_HEADS * HEAD_BYTES, is_real);
        }
      }
    }
    commit_copies();
    tile += WARPS;
    if (++count % 32 == 0) load_pages();
  }
};

// The A fragments of two MMAs, from 32 channels of a tile's keys or, transposed, of its values.
template <bool VALUES> INLINE void load_fragments(u32 tile, int step, uint4 (&a)[2]) {
  const int lane = lane_id(), late = VALUES && !IS_FP8 ? lane / 16 : lane / 8 % 2;
  const int chunk = VALUES && !IS_FP8 ? lane / 8 % 2 : lane / 16;
  const u32 start = tile + tile_offset(8 * late + lane % 8, 16 * chunk);
  auto load = [=](u32 byte) {
    return ldmatrix<VALUES>((start ^ byte % 128) + byte / 128 * 128 + VALUES * TILE_KEYS * KEY_BYTES);
  };
  if (IS_FP8) {
    const uint4 r = load(32 * step);
    UNROLL for (int i = 0; i < 2; ++i) {
      const u32 early = i ? r.z : r.x, late = i ? r.w : r.y;  // keys 0 to 7, and 8 to 15
      if (VALUES) {  // Bytes were transposed in pairs, so rows g and g + 8 get channels 2g and 2g + 1.
        upcast_fp8(__byte_perm(early, 0, 0x3120), a[i].x, a[i].y);
        upcast_fp8(__byte_perm(late, 0, 0x3120), a[i].z, a[i].w);
      } else {
        upcast_fp8(early, a[i].x, a[i].z);
        upcast_fp8(late, a[i].y, a[i].w);
      }
    }
  } else {
    UNROLL for (int i = 0; i < 2; ++i) a[i] = load(64 * step + 32 * i);
  }
}

// A warp's unnormalized output, and each row's maximum and sum, as it leaves them in shared memory.
struct WarpResult {
  float values[ROWS][HEAD_DIM + 4];
  float2 stats[ROWS];
};

// The MMAs compute transposes, scores = K Q' and output = V' P, so that eight rows fill one. Thread
// (g, c) has rows 2c and 2c + 1 of each row tile, for keys or channels g and g + 8.
struct OnlineSoftmax {
  float row_max[ROW_TILES][2], row_sum[ROW_TILES][2];  // The sum is of this thread's keys alone.
  int last_key[ROW_TILES][2];  // the last that the row sees, counted from the first new token
  float acc[ROW_TILES][HEAD_DIM / 16][4];

  static INLINE int row(int row_tile, int i) { return 8 * row_tile + lane_id() % 4 * 2 + i % 2; }

  // One warp of one split begins with the sinks.
  INLINE void init(const DecodeParams& p, const Work& work, const Context& context) {
    UNROLL for (int n = 0; n < ROW_TILES; ++n) {
      UNROLL for (int i = 0; i < 2; ++i) {
        const bool has_sink = HAS_SINKS && work.split == 0 && work.warp == 0 && work.has(row(n, i));
        const float sink = has_sink ? p.sinks[work.head(row(n, i))] * 1.44269504f : INITIAL_MAX;
        row_max[n][i] = fmaxf(sink, INITIAL_MAX);
        row_sum[n][i] = has_sink && lane_id() < 4;
        const int token = work.run * RUN_LEN + min(work.token(row(n, i)), RUN_LEN - 1);
        last_key[n][i] = RUN_LEN == 1 ? 0 : p.seq_lens[token] - 1 - context.num_cached;
      }
      UNROLL for (int i = 0; i < HEAD_DIM / 4; ++i) acc[n][i / 4][i % 4] = 0;
    }
  }

  // `first_key` is the position of the tile's first key, and `end_key` follows its last real one.
  // Both count from the first new token.
  INLINE void update(u32 queries, u32 tile, int first_key, int end_key, float scale) {
    const int lane = lane_id();
    queries += lane % 8 * (2 * QUERY_PITCH) + lane / 8 * 16;
    float dots[ROW_TILES][2][4] = {};  // Two accumulators halve the chain of dependent MMAs.
    UNROLL for (int step = 0; step < HEAD_DIM / 32; ++step) {
      uint4 a[2];
      load_fragments<false>(tile, step, a);
      UNROLL for (int n = 0; n < ROW_TILES; ++n) {
        const uint4 b = ldmatrix<false>(queries + 8 * n * (2 * QUERY_PITCH) + 64 * step);
        mma(dots[n][0], a[0], b.x, b.y);
        mma(dots[n][1], a[1], b.z, b.w);
      }
    }
    u32 probs[ROW_TILES][2];
    UNROLL for (int n = 0; n < ROW_TILES; ++n) {
      float scores[4];
      UNROLL for (int i = 0; i < 4; ++i) {
        const int key = first_key + lane / 4 + i / 2 * 8, age = last_key[n][i % 2] - key;
        const bool is_visible = key < end_key && age >= 0 && (!WINDOW || age < WINDOW);
        scores[i] = is_visible ? (dots[n][0][i] + dots[n][1][i]) * scale : -__int_as_float(0x7F800000);
      }
      UNROLL for (int i = 0; i < 2; ++i) exponentiate(n, i, scores[i], scores[i + 2]);
      UNROLL for (int i = 0; i < 2; ++i)
        probs[n][i] = transpose_8x8(round_pair<MMA_IS_BF16>(scores[2 * i], scores[2 * i + 1]));
    }
    UNROLL for (int step = 0; step < HEAD_DIM / 32; ++step) {
      uint4 a[2];
      load_fragments<true>(tile, step, a);
      UNROLL for (int n = 0; n < ROW_TILES; ++n)
        UNROLL for (int i = 0; i < 2; ++i) mma(acc[n][2 * step + i], a[i], probs[n][0], probs[n][1]);
    }
  }

  // Turns this thread's two scores of a row into probabilities, and rescales the row's state.
  INLINE void exponentiate(int n, int i, float& early, float& late) {
    float new_max = fmaxf(row_max[n][i], fmaxf(early, late));
    UNROLL for (int distance = 4; distance < 32; distance *= 2)
      new_max = fmaxf(new_max, __shfl_xor_sync(FULL_MASK, new_max, distance));
    const float rescale = fast_exp2(row_max[n][i] - new_max);
    early = fast_exp2(early - new_max), late = fast_exp2(late - new_max);
    row_max[n][i] = new_max;
    row_sum[n][i] = row_sum[n][i] * rescale + early + late;
    UNROLL for (int m = 0; m < HEAD_DIM / 16; ++m) acc[n][m][i] *= rescale, acc[n][m][i + 2] *= rescale;
  }

  INLINE void store(WarpResult& to) {
    const int g = lane_id() / 4;
    UNROLL for (int n = 0; n < ROW_TILES; ++n) {
      UNROLL for (int m = 0; m < HEAD_DIM / 16; ++m)
        UNROLL for (int i = 0; i < 4; ++i)
          to.values[row(n, i)][16 * m + (IS_FP8 ? 2 * g + i / 2 : g + i / 2 * 8)] = acc[n][m][i];
      UNROLL for (int i = 0; i < 2; ++i) {
        UNROLL for (int distance = 4; distance < 32; distance *= 2)
          row_sum[n][i] += __shfl_xor_sync(FULL_MASK, row_sum[n][i], distance);
        if (g == 0) to.stats[row(n, i)] = make_float2(row_max[n][i], row_sum[n][i]);
      }
    }
  }
};
