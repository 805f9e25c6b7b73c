// The activations of an epilogue, as in gemm/epilogue.py.
#pragma once

#include "common.cuh"

template <int ACT> constexpr bool GATED = ACT != NONE && ACT != RELU2;

INLINE float swiglu(float gate, float up, float limit) {
  float slope = -1.4426950408889634f, sigmoid;
  if (ACTIVATION == CLAMPED_SWIGLU) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(gate) : "f"(limit));
    up = fminf(fmaxf(up, -limit), limit) + 1, slope *= 1.702f;
  }
  if (ACTIVATION == CLAMPED_SILU) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(gate) : "f"(limit));
    up = fminf(fmaxf(up, -limit), limit);
  }
  float x = gate;
  if (ACTIVATION == GELU_TANH) x += 0.044715f * gate * gate * gate, slope *= 1.5957691216057308f;
  asm("ex2.approx.ftz.f32 %0, %1; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;"
      : "=f"(sigmoid) : "f"(x * slope));
  if (ACTIVATION == LIMITED_SILU) {
    float silu = gate * sigmoid;
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(silu) : "f"(limit));
    return silu * fminf(fmaxf(up, -limit), limit);
  }
  return gate * sigmoid * up;
}

INLINE float relu2(float x) {
  asm("max.NaN.f32 %0, %0, 0.0;" : "+f"(x));
  return x * x;
}
