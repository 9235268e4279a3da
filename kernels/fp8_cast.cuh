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

// Values as whole words, which the compiler would otherwise take apart where two paths meet.
template <typename T, u32 N> using Words = Packet<u32, N * sizeof(T) / sizeof(u32)>;

template <typename T, u32 N, typename Value> INLINE Words<T, N> words_of(Value value) {
  Packet<T, N> values;
  UNROLL for (u32 i = 0; i < N; i++) values.lane[i] = value(i);
  return reinterpret_cast<const Words<T, N> &>(values);
}

template <typename T, u32 N> __device__ __noinline__ Words<T, N> scale_back_large(Packet<f32, N> decoded, f32 inverse) {
  return words_of<T, N>([&](u32 i) { return scale_back<T>(decoded.lane[i], inverse); });
}

// `scale_back` of each. Nearly every block is far from the end of T's range, and needs only a product.
template <typename T, u32 N> INLINE Packet<T, N> scale_back(const Codec &codec, const Packet<f32, N> &decoded, f32 inverse) {
  const Words<T, N> words = codec.max * fabsf(inverse) > LARGEST<T>
                                ? scale_back_large<T, N>(decoded, inverse)
                                : words_of<T, N>([&](u32 i) { return narrow<T>(decoded.lane[i] * inverse); });
  return reinterpret_cast<const Packet<T, N> &>(words);
}
