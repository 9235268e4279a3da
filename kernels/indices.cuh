// Reading indices, and reporting bad ones: see `runtime/cuda/fault.rs`.
#pragma once

#include "common.cuh"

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

enum class IndexOf : u32 { Embedding = 1, Loss };

// In the host's memory. Threads that write at once each tell the truth.
struct Fault {
  volatile i64 index;
  volatile u64 count;
  volatile u32 raised;

  INLINE void raise(IndexOf of, i64 bad_index, u64 valid_count) {
    index = bad_index;
    count = valid_count;
    __threadfence_system();
    raised = u32(of);
  }
};
static_assert(sizeof(Fault) == 24);
