// What follows each collective: see `distributed/cuda/aborts.rs`.
#include "common.cuh"

// `aborts` is in the host's memory, so only one thread of each block reads it. Bytes of 0xff are NaN
// in every float dtype.
extern "C" __global__ void void_if_aborted(const volatile u32 *aborts, u32 before,
                                           unsigned char *result, u64 bytes) {
  __shared__ bool is_aborted;
  if (threadIdx.x == 0) is_aborted = *aborts != before;
  __syncthreads();
  if (!is_aborted) return;
  for (u64 at = thread_index(); at < bytes; at += u64(gridDim.x) * blockDim.x) result[at] = 0xff;
}
