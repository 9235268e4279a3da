// Reading indices. A bad one is a `Fault`.
#pragma once

#include "fault.cuh"

// U8, U32 or I64, told apart by their size.
struct Indices {
  const void *data;
  u64 bytes;

  INLINE i64 operator[](u64 at) const {
    if (bytes == 1) return static_cast<const u8 *>(data)[at];
    return bytes == 4 ? i64(static_cast<const u32 *>(data)[at]) : static_cast<const i64 *>(data)[at];
  }
};
static_assert(sizeof(Indices) == 16);
