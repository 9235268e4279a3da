// Many tensors in one launch: see `dispatch/gpu/table.rs`.
#pragma once

#include "common.cuh"

constexpr u32 MAX_TENSORS = 80;

struct Entry {
  void *address[4];
  u64 count;
  u32 first_block;
  FloatKind kind;

  template <typename T> INLINE T *at(u32 which, u64 index) const { return static_cast<T *>(address[which]) + index; }
};
static_assert(sizeof(Entry) == 48);

// Passed by value, so that a step uploads nothing. A kernel's parameters hold 4 KiB.
struct Table {
  Entry entry[MAX_TENSORS];
  u64 size;

  // Each block serves one tensor.
  INLINE Entry of_block() const {
    u32 low = 0;
    for (u32 high = size; high - low > 1;) {
      u32 middle = (low + high) / 2;
      (entry[middle].first_block <= blockIdx.x ? low : high) = middle;
    }
    return entry[low];
  }
};
static_assert(sizeof(Table) == 3848);

// The elements that a thread takes at a time.
constexpr u32 LANES = 8;

// Where they start, if each block takes one run of them.
INLINE u64 first_element(const Entry &entry) {
  return (u64(blockIdx.x - entry.first_block) * blockDim.x + threadIdx.x) * LANES;
}

// Calls `body` with a value of the entry's type.
template <typename Body> INLINE void with_kind(const Entry &entry, Body body) {
  if (entry.kind == FloatKind::F32) body(f32{});
  else if (entry.kind == FloatKind::F16) body(f16{});
  else body(bf16{});
}
