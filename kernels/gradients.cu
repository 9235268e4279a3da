// Work on all of a model's gradients at once. The first address of an entry is the gradient.
#include "fault.cuh"
#include "reduce.cuh"
#include "table.cuh"

// One sum for each block. F64 holds the square of any finite F32.
KERNEL gradients_squares(const __grid_constant__ Table table, u32 runs, f64 *sums) {
  const Entry entry = table.of_block();
  const u64 stride = u64(blockDim.x) * LANES, first = (blockIdx.x - entry.first_block) * stride * runs;
  const u64 end = min(entry.count, first + stride * runs);
  f64 sum = 0;
  with_kind(entry, [&](auto like) {
    using T = decltype(like);
    for (u64 start = first + threadIdx.x * LANES; start < end; start += stride) {
      const auto values = Packet<T, LANES>::load(entry.at<const T>(0, start), end - start);
      UNROLL for (u32 i = 0; i < LANES; i++) {
        const f64 value = widen(values.lane[i]);
        sum = fma(value, value, sum);
      }
    }
  });
  sum = team_sum(sum, blockDim.x);
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

// One block.
KERNEL gradients_norm(const f64 *sums, u64 count, f32 *norm) {
  f64 sum = 0;
  for (u64 index = threadIdx.x; index < count; index += blockDim.x) sum += sums[index];
  sum = team_sum(sum, blockDim.x);
  if (threadIdx.x == 0) *norm = f32(sqrt(sum));
}

// The second address is the result. `clipping_factor` in Rust is the same arithmetic.
KERNEL gradients_clip(const __grid_constant__ Table table, const f32 *norm, f32 limit) {
  const Entry entry = table.of_block();
  const u64 start = first_element(entry);
  if (start >= entry.count) return;
  const f32 ratio = limit / (*norm + 1e-6f), factor = ratio > 1 ? 1 : ratio;
  with_kind(entry, [&](auto like) {
    using T = decltype(like);
    auto values = Packet<T, LANES>::load(entry.at<const T>(0, start), entry.count - start);
    UNROLL for (u32 i = 0; i < LANES; i++) values.lane[i] = narrow<T>(widen(values.lane[i]) * factor);
    values.store(entry.at<T>(1, start), entry.count - start);
  });
}

// The second address is the F32 sum.
KERNEL gradients_add(const __grid_constant__ Table table) {
  const Entry entry = table.of_block();
  const u64 start = first_element(entry);
  if (start >= entry.count) return;
  auto sums = Packet<f32, LANES>::load(entry.at<f32>(1, start), entry.count - start);
  with_kind(entry, [&](auto like) {
    using T = decltype(like);
    const auto values = Packet<T, LANES>::load(entry.at<const T>(0, start), entry.count - start);
    UNROLL for (u32 i = 0; i < LANES; i++) sums.lane[i] += widen(values.lane[i]);
  });
  sums.store(entry.at<f32>(1, start), entry.count - start);
}

// Turns the distance between a block's two outputs into a norm that clips nothing, or into NaN.
KERNEL gradients_verdict(f32 *distance, Fault *fault) {
  const bool differs = *distance > 0;
  if (differs) fault->raise(Finding::OtherOutput, 0, 0);
  *distance = differs ? nanf("") : 0;
}
