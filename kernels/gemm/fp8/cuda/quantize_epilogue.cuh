// The epilogue of an up projection that quantizes its output for the down projection, into the rows
// of activations.py. Blocks of OUT_BLOCK outputs share a scale.
#pragma once

#include "epilogue.cuh"

// The kernel's argument. sm90_gemm.py declares the same struct in Python.
struct Fp8Params {
  KernelParams base;
  const float* out_scales;  // each expert's static scale, or null for dynamic ones
  u32 out_stride;           // in bytes
};
#include "check_fp8_params.cuh"  // Generated: asserts that each field lies where Python puts it.

// A unit is 16 outputs. A warp has one of a gated weight, and otherwise two.
constexpr int UNITS = GATED<ACTIVATION> ? 1 : 2, TILE_UNITS = UNITS * CONSUMER_WARPS;

struct Fp8Storage {
  SharedStorage base;
  alignas(16) unsigned short largest[128][TILE_UNITS];  // the bits of each unit's largest magnitude
};
static_assert(sizeof(Fp8Storage) <= STAGES_OFFSET);

INLINE void sync_consumers() { asm volatile("bar.sync 1, 256;" ::: "memory"); }

// The largest of the magnitudes in `pairs`, as the bits of a 16-bit float. A NaN is the largest.
template <int COUNT> INLINE u32 largest_magnitude(const u32* pairs) {
  u32 largest = 0;
  UNROLL for (int i = 0; i < COUNT; ++i)
    asm("max.u16x2 %0, %0, %1;" : "+r"(largest) : "r"(pairs[i] & 0x7FFF7FFF));
  return max(largest & 0xFFFF, largest >> 16);
}

// Quantizes a unit, in the weights' order: word c has columns 2 c, 2 c + 8, 2 c + 1 and 2 c + 9.
INLINE uint4 quantize_unit(const u32 (&pairs)[8], float reciprocal) {
  u32 words[4];
  UNROLL for (int c = 0; c < 4; ++c) {
    auto value = [&](int plane, int half) {
      return to_float(pairs[4 * plane + c], half, IS_BF16) * reciprocal;
    };
    asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
        "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high};}"
        : "=r"(words[c]) : "f"(value(0, 0)), "f"(value(1, 0)), "f"(value(0, 1)), "f"(value(1, 1)));
  }
  return {words[0], words[1], words[2], words[3]};
}

// Each warp transposes its outputs with `stmatrix`, so that a lane has whole units of one token in
// each pass. The warps then exchange the units' largest magnitudes through shared memory.
template <int N>
INLINE void quantize_epilogue(const Fp8Params& params, Fp8Storage& s, const WorkTile& tile,
                              int count, const Accumulators<N>& acc, const EpilogueTerms& terms,
                              int warp, int lane) {
  constexpr int PASSES = (N + 31) / 32, BLOCK_UNITS = OUT_BLOCK / 16;
  const GemmParams& g = params.base.gemms[0];
  const int first_unit = UNITS * warp, column = 16 * (TILE_UNITS * tile.n_tile + first_unit);
  const u32 staging = smem_address(s.base.epilogue[warp] + lane);
  u32 y[PASSES][UNITS][8];
  UNROLL for (int pass = 0; pass < PASSES; ++pass) {
    UNROLL for (int eighth = 0; eighth < 2 * UNITS; ++eighth) {
      u32 matrices[4], *to = y[pass][eighth / 2] + eighth % 2 * 4;
      UNROLL for (int i = 0; i < 4; ++i)
        matrices[i] = output_pair<N, ACTIVATION>(acc, terms, eighth / UNITS, eighth % UNITS,
                                                 min(4 * pass + i, N / 8 - 1),
                                                 params.base.swiglu_limit);
      __syncwarp();
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                   ::"r"(staging), "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]),
                   "r"(matrices[3]) : "memory");
      __syncwarp();
      asm volatile("ld.volatile.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(staging) : "memory");
      if (column + 8 * eighth >= g.n) to[0] = to[1] = to[2] = to[3] = 0;  // the padding of K
    }
  }
  if (!params.out_scales) {
    sync_consumers();  // All warps have read the previous tile's magnitudes.
    UNROLL for (int pass = 0; pass < PASSES; ++pass)
      UNROLL for (int unit = 0; unit < UNITS; ++unit)
        s.largest[32 * pass + lane][first_unit + unit] = largest_magnitude<8>(y[pass][unit]);
    sync_consumers();
  }
  const int padded_n = (g.n + 127) / 128 * 128;
  UNROLL for (int pass = 0; pass < PASSES; ++pass) {
    const int token = 32 * pass + lane;
    if (token >= count || column >= padded_n) continue;
    float scale;
    if (params.out_scales) {
      scale = __ldg(params.out_scales + tile.expert);
    } else {
      const auto* block = (const u32*)(s.largest[token] + first_unit / BLOCK_UNITS * BLOCK_UNITS);
      scale = to_float(largest_magnitude<BLOCK_UNITS / 2>(block), 0, IS_BF16) * (1.0f / 448);
      asm("max.NaN.f32 %0, %0, 0f00800000;" : "+f"(scale));  // at least 2 ** -126
    }
    float reciprocal;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(scale));
    char* const row = g.out + u64(tile.routes[token]) * params.out_stride;
    UNROLL for (int unit = 0; unit < UNITS; ++unit)
      ((uint4*)(row + column))[unit] = quantize_unit(y[pass][unit], reciprocal);
    if (first_unit % BLOCK_UNITS == 0)
      ((float*)(row + padded_n))[column / (16 * BLOCK_UNITS)] = scale;
  }
  __syncwarp();
}
