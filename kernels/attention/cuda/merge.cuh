// Merges partial results: first those of a block's warps, and then those of a sequence's splits.
//
// The splits merge all to all. Each publishes its whole result, and then merges one slice of all the
// splits' results. There is no counter and no fence, since the data is its own flag: a word is
// published as its complement, and zero means "not yet". The one float that this cannot express is
// a NaN which no arithmetic gives. Each word has one reader, which sets it to zero again.
//
// A block therefore waits for the other splits of its head, which are its neighbours in the grid.
// Blocks start in order, and a head has no more splits than the GPU has SMs, so they all get to run.
#pragma once

#include "work.cuh"

// A piece is four channels of one row.
constexpr int ROW_PIECES = HEAD_DIM / 4, PIECES = ROWS * ROW_PIECES;
constexpr int LANE_SPLITS = 4;  // A lane reads a piece of so many splits, and a warp of up to 128.
constexpr int MAX_POLLS = 1 << 25;  // After some tens of seconds, an error is better than a hang.

struct Piece {
  float4 values;  // They are not yet divided by row_sum.
  float row_max, row_sum;
};

template <int N> INLINE float max_of(const Piece (&parts)[N]) {
  float row_max = parts[0].row_max;
  UNROLL for (int i = 1; i < N; ++i) row_max = fmaxf(row_max, parts[i].row_max);
  return row_max;
}

template <int N> INLINE Piece sum_of(const Piece (&parts)[N], float row_max) {
  Piece sum{{}, row_max, 0};
  UNROLL for (int i = 0; i < N; ++i) {
    const float weight = fast_exp2(parts[i].row_max - row_max);
    sum.values.x += weight * parts[i].values.x, sum.values.y += weight * parts[i].values.y;
    sum.values.z += weight * parts[i].values.z, sum.values.w += weight * parts[i].values.w;
    sum.row_sum += weight * parts[i].row_sum;
  }
  return sum;
}

INLINE void store_output(const DecodeParams& p, const Work& work, u32 index, const Piece& piece,
                         float v_scale) {
  const u32 row = index / ROW_PIECES;
  const i64 head = i64(work.run * RUN_LEN + work.token(row)) * HEADS + work.head(row);
  const float scale = __fdividef(v_scale, fmaxf(piece.row_sum, 1e-30f));  // Padding has no keys.
  const float4 y = piece.values;
  ((uint2*)p.out)[head * ROW_PIECES + index % ROW_PIECES] = make_uint2(
      round_pair<IS_BF16>(y.x * scale, y.y * scale), round_pair<IS_BF16>(y.z * scale, y.w * scale));
}

// One piece of one split's result in global memory.
struct Mailbox {
  uint4* values;
  uint2* stats;

  INLINE Mailbox(const DecodeParams& p, const Work& work, int split, int index) {
    const int place = (work.first_partial + split) * PIECES + index;
    values = p.partial_values + place, stats = p.partial_stats + place;
  }

  INLINE void write(uint4 v, uint2 s) const {
    asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%2, %3, %4, %5};"
                 "st.relaxed.gpu.global.v2.u32 [%1], {%6, %7};"
                 :: "l"(values), "l"(stats), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"(s.x), "r"(s.y));
  }

  INLINE void read(uint4& v, uint2& s, bool is_wanted) const {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %8, 0;"
                 "@p ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%6];"
                 "@p ld.relaxed.gpu.global.v2.u32 {%4, %5}, [%7];}"
                 : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w), "+r"(s.x), "+r"(s.y)
                 : "l"(values), "l"(stats), "r"(u32(is_wanted)));
  }
};

INLINE u32 encode(float x) { return ~__float_as_uint(x); }
INLINE float decode(u32 word) { return __uint_as_float(~word); }

INLINE void publish(const DecodeParams& p, const Work& work, u32 index, const Piece& piece) {
  const float4 v = piece.values;
  Mailbox(p, work, work.split, index)
      .write(make_uint4(encode(v.x), encode(v.y), encode(v.z), encode(v.w)),
             make_uint2(encode(piece.row_max), encode(piece.row_sum)));
}

// Waits for one piece of LANE_SPLITS splits, from `first_split` on. Absent splits give empty pieces.
INLINE void receive(const DecodeParams& p, const Work& work, int index, int first_split, bool is_real,
                    Piece (&parts)[LANE_SPLITS]) {
  uint4 v[LANE_SPLITS];
  uint2 s[LANE_SPLITS];
  bool is_missing[LANE_SPLITS], any_missing = true;
  auto exists = [&](int i) { return is_real && first_split + i < work.num_splits; };
  UNROLL for (int i = 0; i < LANE_SPLITS; ++i) {
    v[i] = make_uint4(encode(0), encode(0), encode(0), encode(0));
    s[i] = make_uint2(encode(INITIAL_MAX), encode(0));
    is_missing[i] = exists(i);
  }
  _Pragma("unroll 1") for (int polls = 0; any_missing; ++polls) {
    if (polls == MAX_POLLS) __trap();
    UNROLL for (int i = 0; i < LANE_SPLITS; ++i)
      Mailbox(p, work, first_split + i, index).read(v[i], s[i], is_missing[i]);
    any_missing = false;
    UNROLL for (int i = 0; i < LANE_SPLITS; ++i) {
      is_missing[i] = min(min(min(v[i].x, v[i].y), min(v[i].z, v[i].w)), min(s[i].x, s[i].y)) == 0;
      any_missing |= is_missing[i];
    }
  }
  UNROLL for (int i = 0; i < LANE_SPLITS; ++i) {
    if (exists(i)) Mailbox(p, work, first_split + i, index).write({}, {});
    parts[i] = {{decode(v[i].x), decode(v[i].y), decode(v[i].z), decode(v[i].w)},
                decode(s[i].x), decode(s[i].y)};
  }
}

// The pieces that a block merges. A warp takes `1 << shift` at a time, each with several lanes.
struct Slice {
  int begin, end, shift;

  INLINE explicit Slice(const Work& work) {
    begin = u32(PIECES * work.split) / work.num_splits;
    end = u32(PIECES * (work.split + 1)) / work.num_splits;
    shift = __clz(ceil_div(work.num_splits, LANE_SPLITS) - 1) - 27;
  }
};

INLINE void merge_splits(const DecodeParams& p, const Work& work, const Slice& slice, float v_scale) {
  const int width = 1 << slice.shift, first_split = (lane_id() >> slice.shift) * LANE_SPLITS;
  for (int first = slice.begin + work.warp * width; first < slice.end; first += WARPS * width) {
    const u32 index = first + (lane_id() & (width - 1));
    const bool is_real = index < slice.end && work.has(index / ROW_PIECES);
    Piece parts[LANE_SPLITS];
    receive(p, work, index, first_split, is_real, parts);
    float row_max = max_of(parts);
    _Pragma("unroll 1") for (int distance = width; distance < 32; distance *= 2)
      row_max = fmaxf(row_max, __shfl_xor_sync(FULL_MASK, row_max, distance));
    Piece sum = sum_of(parts, row_max);
    _Pragma("unroll 1") for (int distance = width; distance < 32; distance *= 2) {
      auto add = [=](float& x) { x += __shfl_xor_sync(FULL_MASK, x, distance); };
      add(sum.values.x), add(sum.values.y), add(sum.values.z), add(sum.values.w), add(sum.row_sum);
    }
    if (is_real && first_split == 0) store_output(p, work, index, sum, v_scale);
  }
}
