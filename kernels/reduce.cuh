// Reductions over a team: a power of two of neighbouring threads in one block. The order of the
// operations is fixed, so every run gives the same bits.
#pragma once

#include "common.cuh"

constexpr u32 MAX_TEAM = 512;

// Every thread of the block must call this, and each gets its own team's result.
template <typename T, typename Join> INLINE T team_reduce(T value, u32 team_size, Join join) {
  for (u32 distance = min(team_size, WARP) / 2; distance; distance /= 2)
    value = join(value, __shfl_xor_sync(WHOLE_WARP, value, distance));
  if (team_size <= WARP) return value;

  __shared__ T of_warp[MAX_TEAM / WARP];
  __syncthreads();  // The last reduction may still be reading.
  if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = value;
  __syncthreads();
  const u32 first = (threadIdx.x & ~(team_size - 1)) / WARP;
  value = of_warp[first];
  for (u32 warp = 1; warp < team_size / WARP; warp++) value = join(value, of_warp[first + warp]);
  return value;
}

template <typename T> INLINE T team_sum(T value, u32 team_size) {
  return team_reduce(value, team_size, [](T a, T b) { return a + b; });
}

// It passes over NaN.
INLINE f32 team_max(f32 value, u32 team_size) {
  return team_reduce(value, team_size, [](f32 a, f32 b) { return fmaxf(a, b); });
}
