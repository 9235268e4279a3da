// For kernels over images. Finding a pixel's neighbours takes divisions, so a thread does that once,
// and then serves the same pixel in several planes: channels, or items of a batch.
#pragma once

#include "common.cuh"

// `PLANES` in `dispatch/gpu/mod.rs`.
constexpr u32 PLANES = 16;

// Calls `body` with each number below PLANES and below `left`. Only the last group pays for the checks.
template <typename Body> INLINE void for_each_plane(u64 left, Body body) {
  if (left >= PLANES) {
    UNROLL for (u32 plane = 0; plane < PLANES; plane++) body(plane);
    return;
  }
  UNROLL for (u32 plane = 0; plane < PLANES - 1 && plane < u32(left); plane++) body(plane);
}

// The same, with the address of one pixel in each plane.
template <typename T, typename Body> INLINE void for_each_plane(u64 left, T *pixel, u64 stride, Body body) {
  for_each_plane(left, [&](u32 plane) {
    body(plane, *pixel);
    pixel += stride;
  });
}
