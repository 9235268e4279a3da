// How a kernel reports what it has found: see `runtime/cuda/fault.rs`.
#pragma once

#include "common.cuh"

enum class Finding : u32 { BadIndex = 1, BadTarget, SkippedSteps, OtherOutput, FullCache, BadLogits };

// In the host's memory. Threads that write at once each tell the truth.
struct Fault {
  volatile i64 index;
  volatile u64 count;
  volatile u32 raised;

  INLINE void raise(Finding of, i64 its_index, u64 its_count) {
    // The first finding is the likeliest cause of the rest.
    if (raised) return;
    index = its_index;
    count = its_count;
    __threadfence_system();
    raised = u32(of);
  }
};
static_assert(sizeof(Fault) == 24);
