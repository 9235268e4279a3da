// What the attention kernels are given. Scores are kept in units of log 2.
#pragma once

#include <float.h>

#include "common.cuh"

namespace attention {

constexpr f32 LOG2_E = 1.44269504088896340736f;

// A tensor of (batch, head, position, last axis), with strides in elements. Its rows are dense.
template <typename T> struct View {
  const T *data;
  i64 batch, head, row;

  INLINE const T *at(int b, int h, int position) const { return data + b * batch + h * head + position * row; }
};

// Rows of `q`, `k` and `v` start on 16 bytes. `bias.data` is null without a mask.
template <typename T> struct Problem {
  View<T> q, k, v;
  View<f32> bias;
  int bias_columns;  // One for each key, or one for all.
  int heads, group, queries, keys, size;
  int trail, lead;  // Query i sees the keys from i + trail to i + lead.
  f32 scale, softcap;  // The cap is zero without one.

  // Where the keys end that the queries before `end` see between them.
  INLINE int keys_seen(int end) const { return min(keys, min(end, queries) + lead); }
  INLINE int first_key(int query) const { return max(query + trail, 0); }
};
static_assert(sizeof(Problem<f32>) == 168);

INLINE f32 power_of_two(f32 x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The change of units must not make a finite bias infinite.
INLINE f32 in_units_of_log_2(f32 bias) { return bias > -INFINITY ? fmaxf(bias * LOG2_E, -FLT_MAX) : bias; }

}  // namespace attention
