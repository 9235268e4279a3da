// The tensor cores' product of 16-bit values, from capability 8.0.
#pragma once

#include <type_traits>

#include "common.cuh"

// Adds a (16 x 16) times b (16 x 8) to the two columns at `upper` and, eight rows down, at `lower`.
template <typename T> INLINE void mma(f32 *upper, f32 *lower, uint4 a, u32 b0, u32 b1) {
#define MMA(NAME)                                                                 \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." NAME "." NAME ".f32 "     \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"  \
               : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])   \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, f16>) MMA("f16");
  else MMA("bf16");
#undef MMA
}
