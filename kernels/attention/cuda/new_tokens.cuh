// Applies QK norm and RoPE to the step's tokens, stages them in shared memory, and caches them.
//
// A warp takes one head of one token at a time, and lane l has channels l, l + 32 and so on. The
// formula is that of ../rope.py: y = (x * x_factor + partner * partner_factor) / rms(x).
#pragma once

#include "work.cuh"

constexpr int LANE_CHANNELS = HEAD_DIM / 32;
constexpr int QUERY_PITCH = HEAD_DIM + 8;

// The reciprocal of the root mean square of a head, whose channels the warp's lanes hold.
INLINE float inverse_rms(const u16 (&x)[LANE_CHANNELS], float eps) {
  float squares = 0;
  UNROLL for (int i = 0; i < LANE_CHANNELS; ++i) squares += to_float(x[i]) * to_float(x[i]);
  UNROLL for (int distance = 16; distance > 0; distance /= 2)
    squares += __shfl_xor_sync(FULL_MASK, squares, distance);
  return rsqrtf(squares * (1.0f / HEAD_DIM) + eps);
}

INLINE void normalize(u16 (&x)[LANE_CHANNELS], float eps) {
  const float scale = inverse_rms(x, eps);
  UNROLL for (int i = 0; i < LANE_CHANNELS; ++i) x[i] = round_pair<IS_BF16>(to_float(x[i]) * scale, 0);
}

struct Head {
  const u16* source;
  float x_factor[LANE_CHANNELS], partner_factor[LANE_CHANNELS];
  u16 x[LANE_CHANNELS], partner[LANE_CHANNELS];

  static INLINE bool is_rotated(int channel) { return 2 * PAIRS == HEAD_DIM || channel < 2 * PAIRS; }
  static INLINE bool is_first(int channel) { return INTERLEAVED ? channel % 2 == 0 : channel < PAIRS; }
  static INLINE int partner_of(int channel) {
    if (!is_rotated(channel)) return channel;
    return INTERLEAVED ? channel ^ 1 : is_first(channel) ? channel + PAIRS : channel - PAIRS;
  }

  static INLINE float weight(const void* norm, int channel) {
    if (!HAS_NORM) return 1;
    return NORM_IS_FP32 ? ((const float*)norm)[channel] : to_float(((const u16*)norm)[channel]);
  }

  INLINE void load_factors(const DecodeParams& p, const void* norm, int position) {
    const float* cosines = p.cos_sin + i64(position) * (2 * PAIRS);
    UNROLL for (int i = 0; i < LANE_CHANNELS; ++i) {
      const int channel = 32 * i + lane_id(), other = partner_of(channel);
      const int pair = INTERLEAVED ? channel / 2 : min(channel, other);
      const float cos = is_rotated(channel) ? cosines[pair] : 1;
      const float sin = is_rotated(channel) ? cosines[PAIRS + pair] : 0;
      x_factor[i] = weight(norm, channel) * cos;
      partner_factor[i] = weight(norm, other) * (is_first(channel) ? -sin : sin);
    }
  }

  INLINE void load() {
    UNROLL for (int i = 0; i < LANE_CHANNELS; ++i) {
      x[i] = source[32 * i + lane_id()];
      partner[i] = source[partner_of(32 * i + lane_id())];
    }
  }

  // Replaces x with the formula's result.
  INLINE void apply(float eps) {
    const float scale = HAS_NORM ? inverse_rms(x, eps) : 1;
    UNROLL for (int i = 0; i < LANE_CHANNELS; ++i) {
      float y = to_float(x[i]) * x_factor[i];
      if (PAIRS) y += to_float(partner[i]) * partner_factor[i];
      x[i] = round_pair<IS_BF16>(y * scale, 0);
    }
  }
};

// A warp's share of the block's queries, and of the new keys and values. Where a row or a token does
// not exist, the warp works on another and drops the result. With no branches, all loads are in
// flight together, and the norms' reductions overlap.
struct NewTokens {
  static constexpr int WARP_ROWS = (ROWS + WARPS - 1) / WARPS;
  static constexpr int WARP_TOKENS = (RUN_LEN + WARPS - 1) / WARPS;

  const Work& work;
  Head queries[WARP_ROWS], keys[WARP_TOKENS];
  const u16* value_sources[WARP_TOKENS];

  INLINE int index(int i) const { return WARPS * i + work.warp; }
  INLINE bool has_row(int row) const { return row < ROWS && work.has(row); }

  // Does all that does not depend on the kernel before.
  INLINE void prepare(const DecodeParams& p) {
    auto position = [&](int token) { return work.length > 0 ? p.positions[token] : 0; };
    UNROLL for (int i = 0; i < WARP_ROWS; ++i) {
      const int token = work.run * RUN_LEN + (has_row(index(i)) ? work.token(index(i)) : 0);
      const int head = has_row(index(i)) ? work.head(index(i)) : 0;
      queries[i].source = p.q + i64(token) * p.q_token_stride + i64(head) * p.q_head_stride;
      queries[i].load_factors(p, p.q_norm, position(token));
    }
    UNROLL for (int i = 0; i < WARP_TOKENS; ++i) {
      const i64 token = work.run * RUN_LEN + min(index(i), RUN_LEN - 1), head = work.kv_head;
      keys[i].source = p.k + token * p.k_token_stride + head * p.k_head_stride;
      value_sources[i] = p.v + token * p.v_token_stride + head * p.v_head_stride;
      keys[i].load_factors(p, p.k_norm, position(token));
    }
  }

  INLINE void stage(const DecodeParams& p, float k_scale, float v_scale,
                    u16 (&staged_queries)[ROWS][QUERY_PITCH], char* new_tile) {
    u16 values[WARP_TOKENS][LANE_CHANNELS];
    UNROLL for (int i = 0; i < WARP_ROWS; ++i) queries[i].load();
    UNROLL for (int i = 0; i < WARP_TOKENS; ++i) {
      keys[i].load();
      UNROLL for (int j = 0; j < LANE_CHANNELS; ++j) values[i][j] = value_sources[i][32 * j + lane_id()];
    }
    UNROLL for (int i = 0; i < WARP_ROWS; ++i) queries[i].apply(p.eps);
    UNROLL for (int i = 0; i < WARP_TOKENS; ++i) keys[i].apply(p.eps);
    if (VALUE_NORM) UNROLL for (int i = 0; i < WARP_TOKENS; ++i) normalize(values[i], p.eps);
    UNROLL for (int i = 0; i < WARP_ROWS; ++i)
      if (ROWS % WARPS == 0 || index(i) < ROWS) store_query(queries[i].x, staged_queries[index(i)]);
    UNROLL for (int i = 0; i < WARP_TOKENS; ++i) {
      if (RUN_LEN > 1) move_nan_to_key(keys[i].x, values[i]);
      store_entry(keys[i].x, k_scale, new_tile, index(i));
      store_entry(values[i], v_scale, new_tile + TILE_KEYS * KEY_BYTES, index(i));
    }
  }

  // The tokens before a draft give its value a probability of zero, which must not meet a NaN or an
  // infinity. A NaN in the key reaches only the tokens that see it. FP8 saturates an infinity.
  static INLINE void move_nan_to_key(u16 (&key)[LANE_CHANNELS], u16 (&value)[LANE_CHANNELS]) {
    constexpr int INFINITY_BITS = IS_BF16 ? 0x7F80 : 0x7C00, NAN_BITS = 0x7FFF;
    UNROLL for (int i = 0; i < LANE_CHANNELS; ++i)
      if ((value[i] & 0x7FFF) >= INFINITY_BITS + IS_FP8) key[i] = NAN_BITS, value[i] = 0;
  }

  // With an FP8 cache, thread c of an MMA's quad has channels 4c to 4c + 3 of each 16 in a key. The
  // MMA takes them for 2c, 2c + 1, 2c + 8 and 2c + 9, so the query's channels move there.
  static INLINE void store_query(const u16 (&x)[LANE_CHANNELS], u16* to) {
    const int lane = lane_id();
    const int place = IS_FP8 ? (lane & 17) | (lane & 12) >> 1 | (lane & 2) << 2 : lane;
    UNROLL for (int i = 0; i < LANE_CHANNELS; ++i)
      to[32 * i + place] = IS_FP8 && IS_BF16 ? to_saturated_half(to_float(x[i])) : x[i];
  }

  // A token attends to its own key and value as the cache rounds them.
  static INLINE void store_entry(const u16 (&x)[LANE_CHANNELS], float scale, char* tile, int key) {
    UNROLL for (int i = 0; i < LANE_CHANNELS; ++i) {
      char* to = tile + tile_offset(key, (32 * i + lane_id()) * (IS_FP8 ? 1 : 2));
      if (IS_FP8) *to = to_saturated_fp8(to_float(x[i]) * (1 / scale));
      else *(u16*)to = x[i];
    }
  }
};

// Copies the staged keys and values to their slots, 16 bytes for each thread at a time. The last
// threads do it, since they have the least to merge.
struct CacheWriter {
  static constexpr int KEY_CHUNKS = KEY_BYTES / 16, CHUNKS = 2 * RUN_LEN * KEY_CHUNKS;
  static constexpr int PASSES = (CHUNKS + THREADS - 1) / THREADS;

  int slots[PASSES];

  static INLINE u32 chunk(int pass) { return THREADS * pass + THREADS - 1 - threadIdx.x; }
  static INLINE u32 token(int pass) { return chunk(pass) / (2 * KEY_CHUNKS); }

  INLINE CacheWriter(const DecodeParams& p, const Work& work) {
    const bool writes = work.split == 0 && work.first_row == 0 && work.length > 0;
    UNROLL for (int pass = 0; pass < PASSES; ++pass) {
      const int* slot = p.slot_mapping + work.run * RUN_LEN + token(pass);
      slots[pass] = writes && token(pass) < RUN_LEN ? *slot : -1;
    }
  }

  INLINE void write(const DecodeParams& p, const Work& work, const char* new_tile) const {
    UNROLL for (int pass = 0; pass < PASSES; ++pass) {
      if (slots[pass] < 0) continue;
      const u32 slot = slots[pass], is_value = chunk(pass) / KEY_CHUNKS % 2;
      char* head = p.cache + slot / PAGE_SIZE * p.page_stride +
                   (is_value * KV_HEADS + work.kv_head) * HEAD_BYTES;
      const u32 byte = chunk(pass) % KEY_CHUNKS * 16;
      const char* from = new_tile + tile_offset(is_value * TILE_KEYS + token(pass), byte);
      *(uint4*)(head + slot % PAGE_SIZE * KEY_BYTES + byte) = *(const uint4*)from;
    }
  }
};
