// What the kernels of a cast are told, and what they share.
#pragma once
#include "fp8_codec.cuh"
#include "philox.cuh"

constexpr u64 STOCHASTIC_STREAM = ~u64(0);

// `Recipe` in src/fp8/cast/mod.rs.
struct Recipe {
  enum Direction : u32 { Nearest, TowardZero, Stochastic };
  u64 seed;
  Direction direction;
  Codec codec;
  ScaleRule rule;
};
static_assert(sizeof(Recipe) == 120);

// `Tally` in src/fp8/report.rs.
struct Tally {
  f64 signal, noise;
  u64 max_error, saturated, zeroed;
};
static_assert(sizeof(Tally) == 40);

// Those that are not wanted are null. `values` may be the input itself.
template <typename T> struct Outputs {
  T *values;
  u8 *codes;
  f32 *scale_inv, *tensor_scale;
  Tally *tally;
};
static_assert(sizeof(Outputs<f32>) == 40);

template <typename T, u32 N> __device__ __noinline__ Packet<T, N> scale_back_large(Packet<f32, N> decoded, f32 inverse) {
  Packet<T, N> values;
  UNROLL for (u32 i = 0; i < N; i++) values.lane[i] = scale_back<T>(decoded.lane[i], inverse);
  return values;
}

// `scale_back` of each. Nearly every block is far from the end of T's range, and needs only a product.
template <typename T, u32 N> INLINE Packet<T, N> scale_back(const Codec &codec, const Packet<f32, N> &decoded, f32 inverse) {
  if (codec.max * fabsf(inverse) > LARGEST<T>) return scale_back_large<T, N>(decoded, inverse);
  Packet<T, N> values;
  UNROLL for (u32 i = 0; i < N; i++) values.lane[i] = narrow<T>(decoded.lane[i] * inverse);
  return values;
}
