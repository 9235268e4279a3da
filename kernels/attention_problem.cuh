// What the attention kernels are given, and the arithmetic that they share.
#pragma once

#include <float.h>

#include "common.cuh"

namespace attention {

// A tensor of (batch, head, position, last axis), with strides in elements. Its rows are dense.
template <typename T> struct View {
  const T *data;
  i64 batch, head, row;

  INLINE const T *at(int b, int h, int position) const { return data + b * batch + h * head + position * row; }
};
static_assert(sizeof(View<f32>) == 32);

// The tiled kernels' score is `gain * dot + bias_gain * bias`. The gain is a power of two, so that a
// multiply-add agrees with the rounded product, or else the cap, which multiplies a tanh. No finite bias
// overflows, since only differences of scores are multiplied by `to_log_2`.
struct Units {
  f32 gain, bias_gain, to_log_2;
};
static_assert(sizeof(Units) == 12);

// `bias.data` is null without a mask. For the tiled kernels all rows start on 16 bytes, and those of `q`,
// `k` and `v` are fewer than 2^31 elements apart.
template <typename T> struct Problem {
  View<T> q, k, v;
  View<f32> bias;
  int bias_columns;  // The last ones stand for any keys after them.
  int heads, group, queries, keys, size;
  int trail, lead;  // Query i sees the keys from i + trail to i + lead.
  f32 scale, softcap;  // The cap is zero without one.
  f32 headroom;  // Weights are at most 2^-headroom, so that no sum of weighted values overflows.
  Units units;
};
static_assert(sizeof(Problem<f32>) == 184);

// What a mask holds for one tile of scores, as bits.
enum Holds : u8 { VISIBLE = 1, HIDDEN = 2, NON_ZERO = 4 };

// `simd::math::tanh`. Unlike `tanhf` it has no branch, of which a tile would need hundreds.
INLINE f32 tanh_of(f32 x) {
  const f32 power = power_of_two(fabsf(x) * (-2 * LOG2_E)), square = x * x;
  const f32 far = copysignf(__fdividef(1 - power, 1 + power), x);
  // Near zero that difference cancels.
  const f32 near = x * fmaf(fmaf(fmaf(fmaf(62.f / 2835, square, -17.f / 315), square, 2.f / 15), square, -1.f / 3), square, 1);
  return fabsf(x) < 0.25f ? near : far;
}

// What turns sums of weighted values, of which the largest is `peak`, into means. Rounding must not
// carry a mean of finite values beyond T.
template <typename T> INLINE f32 within_range(f32 factor, f32 peak) {
  return isfinite(peak) && peak * factor > LARGEST<T> ? LARGEST<T> / peak * (1 - 2 * FLT_EPSILON) : factor;
}

}  // namespace attention
